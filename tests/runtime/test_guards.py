"""Requests that break a plan's assumptions get a more general plan."""

import threading

import numpy as np
import pytest

import hybrid
from hybrid.builder import HybridModelBuilder
from hybrid.model import Variant
from hybrid.scheduler import PlanLinker
from tests.runtime.support import assert_close, floats, heavy, heavy_in_numpy, on_host, parse, uncached

ADD = "g (float[n] x, float[m] z) => (float[k] y) { y = Add(x, z) }"
GENERAL = Variant(trust_names=False, optimistic=False)


@pytest.fixture
def builds(monkeypatch, tmp_path):
    """The variant and the thread of each build."""
    monkeypatch.setenv("HYBRID_CACHE_DIR", str(tmp_path))
    seen, build = [], HybridModelBuilder.build

    def recording(self):
        seen.append((self.variant, threading.current_thread()))
        return build(self)

    monkeypatch.setattr(HybridModelBuilder, "build", recording)
    return seen


def test_a_size_never_seen_builds_nothing(load, builds):
    network = load(parse(ADD))
    for size in (1, 0, 7, 1000):
        assert_close(network.run_sync({"x": floats(size), "z": floats(size)})["y"], 2 * floats(size))
    assert len(builds) == 1


def test_a_broadcast_that_stretches_gets_a_general_plan_and_both_are_kept(load, builds):
    network = load(parse(ADD))
    for sizes in [(3, 1), (3, 3), (1, 4), (2, 2)]:
        x, z = map(floats, sizes)
        assert_close(network.run_sync({"x": x, "z": z})["y"], x + z)
    assert [variant for variant, _ in builds] == [Variant(), GENERAL]


def test_names_that_lie_get_a_plan_that_is_still_optimistic(load, builds):
    network = load(parse("g (float[n] x, float[n] z) => (float[k] y) { y = Concat <axis = 0> (x, z) }"))
    assert network.run_sync({"x": [1], "z": [2, 3]})["y"].tolist() == [1, 2, 3]
    assert [variant for variant, _ in builds] == [Variant(), Variant(trust_names=False)]


def test_a_request_that_no_plan_can_take_compiles_nothing(load, builds):
    network = load(parse(ADD))
    with pytest.raises(hybrid.SizeMismatchError, match=r"Add 'y'.*'x' is float32\[3\], 'z' is float32\[2\]"):
        network.run_sync({"x": floats(3), "z": floats(2)})
    assert len(builds) == 1


async def test_a_guard_that_fails_mid_run_is_built_for_off_the_loop(load, builds):
    b = hybrid.GraphBuilder()
    x = b.input("x", np.float32, ["n"])
    network = load(b.build(y=x[x > 0] + x))
    assert (await network.run({"x": [1, 2]}))["y"].tolist() == [2, 4]
    assert (await network.run({"x": [-1, 5, -2]}))["y"].tolist() == [4, 10, 3]
    ((variant, thread),) = builds[1:]
    assert variant == GENERAL and thread is not threading.current_thread()
    with pytest.raises(hybrid.NodeError, match="do not broadcast"):
        await network.run({"x": [1, 5, -2]})


async def test_what_follows_an_unknown_rank_is_built_once_for_each_rank(monkeypatch):
    built, specialize = [], PlanLinker.specialize
    monkeypatch.setattr(PlanLinker, "specialize", lambda *args: built.append(args) or specialize(*args))
    b = hybrid.GraphBuilder()
    network = hybrid.load(b.build(y=b.op.Tanh(b.input("x", np.float32, None) @ floats(8, 8)) * 2 + 1))
    assert [p.executor for p in network.model.partitions] == ["deferred"]
    for shape in [(8,), (2, 8), (5, 8), (8,), (2, 3, 8)]:
        assert_close((await network.run({"x": floats(*shape)}))["y"], heavy_in_numpy(floats(*shape)))
    assert len(built) == 3
    with pytest.raises(hybrid.NodeError, match="cannot contract 7 with 8"):
        network.run_sync({"x": floats(7)})


def test_a_deferred_partition_sees_outer_sizes_and_has_guards_of_its_own():
    b = hybrid.GraphBuilder()
    x, z = b.input("x", np.float32, ["n", 8]), b.input("z", np.float32, ["m", 8])
    network = uncached(b.build(y=(on_host(z, known_rank=False) + heavy(x)).reshape(x.shape[0], -1)))
    for rows in (3, 1):
        outputs = network.run_sync({"x": floats(3, 8), "z": floats(rows, 8)})
        assert_close(outputs["y"], floats(rows, 8) + heavy_in_numpy(floats(3, 8)))


def test_an_operator_that_needs_a_value_is_expanded_by_the_run(load):
    text = """g (float[a, b] x, int64[1] axes) => (float[c] y) {
        total = ReduceSum <keepdims = 0> (x, axes)
        y = Exp(total)
    }"""
    network = load(parse(text))
    for axis in (0, 1):
        assert_close(
            network.run_sync({"x": floats(2, 3), "axes": [axis]})["y"], np.exp(floats(2, 3).sum(axis))
        )
    with pytest.raises(hybrid.NodeError, match="ReduceSum 'total'"):
        network.run_sync({"x": floats(2, 3), "axes": [2]})


def test_a_long_chain_of_unknown_ranks_does_not_exhaust_the_stack():
    b = hybrid.GraphBuilder()
    x, axes = b.input("x", np.float32, ["n"]), b.input("axes", np.int64, [1])
    for _ in range(250):
        x = b.op.ReduceMax(x, axes)
    assert uncached(b.build(y=-x)).run_sync({"x": [1, 2], "axes": [0]})["y"].tolist() == [-2]
