"""A small graph with a filter, a loop and a branch, whose sizes and trip count depend on the data."""

from __future__ import annotations

import time
from typing import Any

import numpy as np

from graph.builder import GraphBuilder
from graph.ir import Graph
from graph.types import Array
from hybrid.network import Network

RADIUS = 3.0
FEATURES = 8


def principal_axis() -> Graph:
    """Drops the outliers among some points, and finds the rest's main direction by power iteration."""
    b = GraphBuilder("principal_axis")
    points: Any = b.input("points", np.float32, ["n", FEATURES])
    kept = points[(points * points).sum(1) < RADIUS**2]
    scatter = kept.T @ kept
    start = np.full(FEATURES, FEATURES**-0.5, np.float32)

    def step(i: Any, axis: Any) -> Any:
        stretched = scatter @ axis
        turned = stretched / b.op.Sqrt((stretched * stretched).sum())
        return abs(turned - axis).max() > 1e-6, turned, None

    axis = b.cond(kept.shape[0] > 0, lambda: b.loop(step, start, limit=1000)[0], lambda: start * 0)
    return b.build(kept=kept.shape[0], axis=axis)


def _expected(points: Array) -> Array:
    kept = points[np.linalg.norm(points, axis=1) < RADIUS].astype(np.float64)
    return np.linalg.eigh(kept.T @ kept).eigenvectors[:, -1] if len(kept) else np.zeros(FEATURES)


def show(network: Network) -> None:
    print(network.model, end="\n\n")
    rng = np.random.default_rng(0)
    spread = np.geomspace(2, 0.1, FEATURES)
    print(f"{'points':>8}{'kept':>8}{'time':>12}   largest difference from NumPy")
    for count in (10, 1000, 0, 100_000):
        points = (rng.standard_normal((count, FEATURES)) * spread).astype(np.float32)
        start = time.perf_counter()
        outputs = network.run_sync({"points": points})
        elapsed = time.perf_counter() - start
        error = min(np.abs(outputs["axis"] - sign * _expected(points)).max() for sign in (1, -1))
        print(f"{count:8}{outputs['kept']:8}{elapsed * 1e3:9.3f} ms   {error:.0e}")
    print("\nThe graph was compiled once. Each size ran for the first time.")
