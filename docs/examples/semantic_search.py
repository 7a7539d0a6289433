"""Semantic search with MiniLM in an asyncio program.

    pip install huggingface_hub "tokenizers>=1"
    python docs/examples/semantic_search.py "how do I keep bread fresh?" "a trip to the moon"

The model, 90 MB, is downloaded on first use.
"""

import asyncio
import sys

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import CompiledTokenizer, Tokenizer

import hybrid

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
INPUTS = ("input_ids", "attention_mask", "token_type_ids")
MAX_TOKENS = 256
DOCUMENTS = [
    "Store a loaf in a paper bag at room temperature, and freeze what you will not eat in two days.",
    "Apollo 11 landed on the lunar surface in July 1969.",
    "An event loop runs one coroutine at a time, and switches at each await.",
    "Tomatoes need six hours of sun and regular watering.",
    "Check the tyre pressure and oil the chain before a long ride.",
]
QUERIES = ["How do I keep bread fresh?", "a trip to the moon", "bicycle maintenance"]


def embedder(path: str) -> hybrid.Graph:
    """MiniLM, then the mean over each sentence's tokens, scaled to unit length, as one graph."""
    b = hybrid.GraphBuilder("embed")
    tokens = {name: b.input(name, np.int64, ["batch", "tokens"]) for name in INPUTS}
    hidden = b.call(hybrid.read_graph(path), **tokens)
    total = (hidden * tokens["attention_mask"][..., None]).sum(1)
    return b.build(embedding=total / b.op.Sqrt((total * total).sum(1, keepdims=True)))


async def embed(network: hybrid.Network, tokenizer: CompiledTokenizer, texts: list[str]) -> np.ndarray:
    rows = [tokenizer.encode(text, padding=None).ids[:MAX_TOKENS] for text in texts]
    ids = np.zeros((len(rows), max(map(len, rows))), np.int64)
    for k, row in enumerate(rows):
        ids[k, : len(row)] = row
    outputs = await network.run(dict(zip(INPUTS, (ids, ids != 0, np.zeros_like(ids)), strict=True)))
    return outputs["embedding"]


async def search(queries: list[str], model: str, vocabulary: str) -> list[tuple[float, str]]:
    """The best document for each query, with its cosine similarity."""
    tokenizer = Tokenizer.from_file(vocabulary).compile()
    graph = await asyncio.to_thread(embedder, model)
    async with await hybrid.load_async(graph, input_shape_range={"tokens": (1, MAX_TOKENS)}) as network:
        index = await embed(network, tokenizer, DOCUMENTS)

        async def answer(query: str) -> tuple[float, str]:
            scores = index @ (await embed(network, tokenizer, [query]))[0]
            return float(scores.max()), DOCUMENTS[scores.argmax()]

        # The queries run at once, each at its own length, on code that was compiled once.
        return await asyncio.gather(*map(answer, queries))


if __name__ == "__main__":
    queries = sys.argv[1:] or QUERIES
    files = (hf_hub_download(REPOSITORY, name) for name in ("onnx/model.onnx", "tokenizer.json"))
    for query, (score, document) in zip(queries, asyncio.run(search(queries, *files)), strict=True):
        print(f"{query}\n  {score:.2f}  {document}")
