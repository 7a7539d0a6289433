"""SmolLM2 in one process with two threads, and sharded over two ranks with a thread each. Linux only.

python tests/benchmarks/export_smollm.py      # once
python -m tests.benchmarks.sharded
"""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import hybrid
from tests.benchmarks.sources import CACHE
from tests.scaling.launch import ROOT, on_ranks

CACHES, HEADS, HEAD_SIZE = 60, 3, 64
TOKENS = 64
PROMPT = "<|im_start|>user\nWhat is a comet?<|im_end|>\n<|im_start|>assistant\n"


def encoded(text):
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    vocabulary = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")
    return list(Tokenizer.from_file(vocabulary).compile().encode(text).ids)


def generate(network, prompt):
    stream = network.stream(
        carry={f"present_{k}": f"past_{k}" for k in range(CACHES)},
        initial={f"past_{k}": np.zeros((1, HEADS, 0, HEAD_SIZE)) for k in range(CACHES)},
    )
    tokens, seconds, new = [], [], prompt
    for _ in range(TOKENS):
        end = len(prompt) + len(tokens)
        start = time.perf_counter()
        logits = stream.run_sync({"input_ids": [new], "position_ids": [list(range(end - len(new), end))]})
        seconds.append(time.perf_counter() - start)
        tokens += (new := [int(logits["logits"][0, -1].argmax())])
    return tokens, statistics.median(seconds[1:])


def measure(sharded, prompt):
    options = {"shard": True, "threads": 1, "rank_timeout": 1800} if sharded else {"threads": 2}
    network = hybrid.load(CACHE / "smollm2" / "model.onnx", **options)
    if sharded:  # as `mpiexec -bind-to core` does
        os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[hybrid.collectives.rank()]])
    generate(network, prompt)
    tokens, seconds = generate(network, prompt)
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    report = {
        "who": f"rank {hybrid.collectives.rank()} of 2" if sharded else "one process",
        "tokens": tokens,
        "ms": seconds * 1e3,
        "resident": int(status["VmRSS"].split()[0]) / 1024,
        "collectives": sum(task.executor == "collective" for task in network.model.tasks),
    }
    sys.stdout.write(json.dumps(report) + "\n")


def launch(prompt):
    command = ["-m", "tests.benchmarks.sharded"]
    alone = subprocess.run(
        [sys.executable, *command, "alone", prompt], cwd=ROOT, capture_output=True, text=True
    )
    reports = []
    for done in (alone, on_ranks(2, *command, "sharded", prompt, timeout=1800)):
        if done.returncode:
            sys.exit(done.stderr)
        reports += sorted(map(json.loads, done.stdout.splitlines()), key=lambda report: report["who"])
    return reports


def main():
    prompt = json.dumps(encoded(PROMPT))
    launch(prompt)  # fills the compile cache: a process that has built a stream's plan holds the graph too
    reports = launch(prompt)
    print("| | ms a token | Resident MiB | Collectives a token | Same tokens |\n|---|---|---|---|---|")
    for r in reports:
        same = sum(np.equal(r["tokens"], reports[0]["tokens"]))
        print(
            f"| {r['who']} | {r['ms']:.1f} | {r['resident']:.0f} | {r['collectives']} | {same} of {TOKENS} |"
        )
    sys.exit(any(r["tokens"] != reports[0]["tokens"] for r in reports))


if __name__ == "__main__":
    measure(sys.argv[1] == "sharded", json.loads(sys.argv[2])) if sys.argv[1:] else main()
