"""Runs generated code between guard pages and on poisoned memory, over far more than the tests do.

python -m tests.checks.check_kernels [--only cases operators graphs models] [--graphs 300]

HYBRID_CPU chooses the instruction set. Each sample has a process of its own, so a crash names its sample.
"""

import argparse
import sys
from contextlib import suppress
from functools import partial

import numpy as np

import hybrid
from graph.errors import ShapeError
from tests import models
from tests.graph_generator import Generator
from tests.safety.fences import Fenced
from tests.safety.isolation import each_in_a_fork
from tests.safety.kernel_cases import CASES, ODD
from tests.safety.operator_cases import operator_cases, with_open_sizes
from tests.safety.test_guard_pages import check_case


def check_operator(sample):
    """With the sizes that it declares, and with open ones."""
    for model in (sample.model, with_open_sizes(sample.model)):
        Fenced(model).run(sample.values)


def check_graph(seed):
    generator = Generator(seed)
    graph = generator.graph(f"{seed} {step}" for step in range(3 + seed % 10))
    try:
        fenced = Fenced(graph)
    except ShapeError:  # a few can never run
        return
    for run in range(5):
        with suppress(hybrid.NodeError):
            fenced.run(generator.feeds(seed * 5 + run))


def check_minilm(name):
    fenced, rng = Fenced(models.minilm(name)), np.random.default_rng(0)
    for shape in [(1, 1), (1, 7), (3, 17), (2, 65), (1, 131)]:
        ids = rng.integers(0, 30_000, shape)
        fenced.run({"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": ids % 2})


def check_silero():
    fenced, rng = Fenced(models.silero()), np.random.default_rng(0)
    for rows, samples, rate in [(1, 576, 16_000), (3, 288, 8_000), (17, 576, 16_000)]:
        audio, state = (rng.standard_normal(shape, "f") for shape in ((rows, samples), (2, rows, 128)))
        fenced.run({"input": audio, "state": state, "sr": np.array(rate)})


def main():
    groups = {
        "cases": lambda: ((name, partial(check_case, name, 42, len(ODD))) for name in CASES),
        "operators": lambda: ((name, partial(check_operator, each)) for name, each in operator_cases()),
        "graphs": lambda: ((f"graph {seed}", partial(check_graph, seed)) for seed in range(args.graphs)),
        "models": lambda: [
            ("silero", check_silero),
            *((n, partial(check_minilm, f"onnx/{n}.onnx")) for n in ("model", "model_quantized")),
        ],
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=groups, default=groups)
    parser.add_argument("--graphs", type=int, default=300, help="how many random graphs")
    args = parser.parse_args()
    check_case("rows", 1)  # so that each process starts with the compiler ready
    sys.exit(sum(each_in_a_fork(groups[name]()) for name in args.only) > 0)


if __name__ == "__main__":
    main()
