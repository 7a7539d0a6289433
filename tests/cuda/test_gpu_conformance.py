"""ONNX's backend tests, the project's own cases and random graphs, each launched, captured and replayed.

HYBRID_TEST_EVERY=1 takes all of the cases, and more graphs. By default it is a sample.
"""

import os

import numpy as np
import pytest

from tests.test_conformance import CASES, DIFFERENT, LEFT_OUT, check_case
from tests.test_generated_graphs import check_graph

EVERY = int(os.environ.get("HYBRID_TEST_EVERY", "60"))
CHOSEN = [case for case in CASES if not case.id.startswith(LEFT_OUT) and case.id not in DIFFERENT][::EVERY]
pytestmark = pytest.mark.usefixtures("cupy")


@pytest.mark.parametrize(("model", "data", "rtol", "atol"), CHOSEN)
def test_case(model, data, rtol, atol):
    check_case(model, [pair for pair in data for _ in range(3)], rtol, atol, device="cuda")


@pytest.mark.parametrize("batch", range(max(60 // EVERY, 1)))
def test_random_graphs(batch, monkeypatch):
    monkeypatch.setattr("tests.test_generated_graphs.note", print)
    rng = np.random.default_rng(batch)
    graphs = [(int(rng.integers(2**32)), rng.integers(0, 2**16, 8).tolist()) for _ in range(8)]
    assert any([check_graph(*graph, None, device="cuda") for graph in graphs])  # noqa: C419  # all must run
