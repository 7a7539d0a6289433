"""Random graphs give the same results compiled as on the unoptimised host path, in the shapes inferred.

HYBRID_TEST_EXAMPLES sets how many graphs there are, and HYBRID_TEST_SEED which.
"""

import os
from contextlib import suppress
from unittest.mock import patch

import numpy as np
from hypothesis import HealthCheck, Phase, given, note, seed, settings
from hypothesis import strategies as st

import hybrid
from executors.native import accepts
from graph import tracer
from graph.errors import GuardFailure
from graph.lower import interpret, lower
from tests.graph_generator import Generator
from tests.native.harness import Native, guarded, other_targets
from tests.operators.lowered_runner import run_lowered

EXAMPLES = int(os.environ.get("HYBRID_TEST_EXAMPLES", "25"))
SUMS = ("matmul", "conv", "reduce", "accumulate")
RUNS = 5


class UnfitError(Exception):
    """The run is too large, or float32 cannot hold its partial sums exactly.

    A convolution needs bits to spare, for its error of a few ULP to stay well below a half.
    """


def exact_results(graph, arrays):
    """The host's results, or None if it refuses the arrays."""
    run_kernel = tracer.run_kernel

    def watched(op, operands, attributes):
        results = measured = run_kernel(op, operands, attributes)
        if results[0].size > 2_000_000:
            raise UnfitError
        if results[0].dtype.kind == "f":
            if op.name in SUMS:
                measured = run_kernel(op, list(map(_magnitudes, operands)), attributes)
            if _magnitudes(measured[0]).max(initial=0) >= (2**16 if op.name == "conv" else 2**24):
                raise UnfitError
        return results

    with patch.object(tracer, "run_kernel", watched), suppress(hybrid.NodeError):
        return interpret(graph, arrays)


def _magnitudes(x):
    return np.where(np.isfinite(x), abs(x), 0)


def assert_agrees(generator, graph, actual, expected):
    for name, got, right in zip(graph.output_names, actual, expected, strict=True):
        if name in generator.rounded:
            # Both sides round each term of one sum, two exponentials by up to 4 ULP, and a quotient.
            ulps = 2 * (right.shape[generator.rounded[name]] + 10)
            limits = np.finfo(np.float32)
            np.testing.assert_allclose(got, right, ulps * limits.eps, limits.tiny, err_msg=name, strict=True)
        else:
            np.testing.assert_array_equal(got, right, name, strict=True)


def check_graph(first, steps, target, **options):
    generator = Generator(first)
    graph = generator.graph(f"{first} {position} {step}" for position, step in enumerate(steps))
    runs = []
    for run in range(RUNS):
        feeds = generator.feeds(first * RUNS + run)
        arrays = [feeds[parameter.name] for parameter in graph.parameters]
        with suppress(UnfitError):
            runs.append((feeds, arrays, exact_results(graph, arrays)))
    if all(expected is None for *_, expected in runs):
        return False
    note(str(graph))
    plans = [lower(graph, optimistic=optimistic) for optimistic in (True, False)]
    is_native = all(accepts(node) for plan in plans for node in plan.nodes)
    region = Native(graph, other_targets().get(target)) if is_native and target else None
    with hybrid.load(graph, **options) as network:
        for feeds, arrays, expected in runs:
            note(str({name: data.shape for name, data in feeds.items()}))
            placed = {name: guarded(data) for name, data in feeds.items()}
            if expected is None:
                # Compiled code need not notice a fault in an element that no output reads.
                with suppress(hybrid.HybridError):
                    network.run_sync(placed)
                continue
            with suppress(GuardFailure):
                assert_agrees(generator, graph, run_lowered(plans[0], arrays), expected)
            assert_agrees(generator, graph, run_lowered(plans[1], arrays), expected)
            assert_agrees(generator, graph, network.run_sync(placed).values(), expected)
            if region is not None:
                assert_agrees(generator, graph, region.run(*arrays), expected)
    return True


def test_compiled_graphs_agree_with_the_host():
    compared = []

    @seed(int(os.environ.get("HYBRID_TEST_SEED", "0")))
    @settings(
        max_examples=EXAMPLES,
        deadline=None,
        database=None,
        phases=[Phase.generate, Phase.shrink],
        suppress_health_check=list(HealthCheck),
    )
    @given(
        st.integers(0, 2**32),
        st.lists(st.integers(0, 2**16), min_size=3, max_size=12),
        st.sampled_from([None, None, "host", "wide", "narrow", "sse2"]),
    )
    def check(first, steps, target):
        compared.append(check_graph(first, steps, target))

    check()
    assert sum(compared) > len(compared) / 2, "most graphs should have a run that the host accepts"


def test_a_loop_without_trips_whose_first_branch_would_fail(monkeypatch):
    monkeypatch.setitem(globals(), "note", print)
    assert check_graph(4037750150, [40822, 19449, 15259, 61094, 43395, 26445, 6908, 13733], None)
