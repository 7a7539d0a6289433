"""Generates text token by token with SmolLM2, whose key/value cache grows in place.

pip install huggingface_hub "tokenizers>=1"
python tests/benchmarks/export_smollm.py      # once; its docstring lists what it needs
python docs/examples/generate_text.py ~/.cache/hybrid-benchmarks/smollm2/model.onnx "What is a comet?"
"""

import asyncio
import sys
from collections.abc import AsyncIterator

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import hybrid

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
CACHES, HEADS, HEAD_SIZE = 60, 3, 64
END_OF_TURN = 2


def decoder(path: str) -> hybrid.Graph:
    """From new tokens and the caches to the likeliest next token.

    Only the last row of logits is used. The build moves that selection above the product with the
    vocabulary, so a long prompt computes no other row.
    """
    b = hybrid.GraphBuilder("decoder")
    ids = b.input("ids", np.int64, [1, "tokens"])
    past = [b.input(f"past_{k}", np.float32, [1, HEADS, "past", HEAD_SIZE]) for k in range(CACHES)]
    seen = past[0].shape[2]
    positions = b.op.Range(seen, seen + ids.shape[1], 1)[None]
    logits, *present = b.call(hybrid.read_graph(path), ids, positions, *past)
    return b.build({"next": logits[:, -1:].argmax(2), **{f"present_{k}": x for k, x in enumerate(present)}})


async def load(path: str) -> hybrid.Network:
    graph = await asyncio.to_thread(decoder, path)
    return await hybrid.load_async(graph, input_shape_range={"tokens": (1, 8192)})


async def generate(network: hybrid.Network, prompt: list[int], limit: int) -> AsyncIterator[int]:
    stream = network.stream(
        carry={f"present_{k}": f"past_{k}" for k in range(CACHES)},
        initial={f"past_{k}": np.zeros((1, HEADS, 0, HEAD_SIZE)) for k in range(CACHES)},
    )
    ids = np.array([prompt])
    for _ in range(limit):
        ids = (await stream.run({"ids": ids}))["next"]
        if ids.item() == END_OF_TURN:
            return
        yield ids.item()


async def main(path: str, question: str) -> None:
    vocabulary = await asyncio.to_thread(hf_hub_download, REPOSITORY, "tokenizer.json")
    tokenizer = Tokenizer.from_file(vocabulary).compile()
    prompt = tokenizer.encode(f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n").ids
    async with await load(path) as network:
        async for token in generate(network, list(prompt), limit=120):
            print(tokenizer.decode([token]), end="", flush=True)
        print(f"\n\n{network.stats().latency_p50 * 1e3:.1f} ms a token")


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], " ".join(sys.argv[2:]) or "What is a comet?"))
