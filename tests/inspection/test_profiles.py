import asyncio
import json
from itertools import pairwise

import numpy as np
import pytest

import hybrid
from hybrid.inspection import analyze
from tests.inspection.graphs import countdown, cut_in_three, parsed, two_layers, weights


def test_kernels_are_traced_to_the_nodes_fused_in_them():
    network = hybrid.load(two_layers())
    profile = network.profile({"x": weights(50, 32)}, runs=3)
    region, *kernels = profile.rows()
    assert [(row["nodes"], row["flops"], row["calls"]) for row in kernels] == [
        (["up", "relu"], 50 * 64 * (2 * 32 + 1), 1),
        (["down"], 2 * 50 * 64 * 16, 1),
    ]
    assert profile.flops == region["flops"] == analyze(network).flops(batch=50)
    assert 0 < sum(row["seconds"] for row in kernels) < region["seconds"] < profile.seconds
    assert kernels[0]["gflops"] == pytest.approx(kernels[0]["flops"] / kernels[0]["seconds"] / 1e9)
    assert "up and 1 more" in str(profile)


def test_a_profiled_network_keeps_its_own_path_and_state():
    b = hybrid.GraphBuilder()
    total = b.variable("total", 0.0)
    total.assign(total.value + b.input("x", np.float32, ["n"]).sum())
    network = hybrid.load(b.build(total=total.value))
    plan = network.model.plan
    network.profile({"x": [1, 2]})
    assert network.model.plan is plan and network.run_sync({"x": [4]})["total"] == 4


@pytest.mark.parametrize("executor", ["native", "host"])
def test_work_in_loops_and_branches_is_counted_each_time(executor):
    profile = hybrid.load(countdown(), executor=executor).profile(
        {"x": np.full(100, 9.0), "steps": 5}, runs=2
    )
    leaves = [row for row in profile.rows() if row["own_seconds"] == row["seconds"]]
    calls = {node: row["calls"] for row in leaves if row["flops"] for node in row["nodes"]}
    assert [calls[node] for node in ("log", "scale", "keep")] == [5, 4, 1]
    assert profile.flops == pytest.approx(3 * 5 * 100, abs=20)  # a few more test the counter


def test_plans_that_are_built_on_first_sight_are_timed_too():
    b = hybrid.GraphBuilder()
    graph = b.build(y=b.op.MatMul(b.input("x", np.float32, None), weights(32, 32), name="product"))
    profile = hybrid.load(graph).profile({"x": weights(10, 32)}, runs=1)
    assert [row["executor"] for row in profile.rows()][:2] == ["deferred", "native"]
    assert profile.rows()[-1]["nodes"] == ["product"] and profile.flops == 2 * 10 * 32 * 32
    assert "deferred" in profile.page().html


def test_coroutines_are_timed_as_tasks():
    async def fetch(x):
        await asyncio.sleep(0.002)
        return x

    model = parsed("g (float[n] x) => (float[n] y) { [wait] y = app.Fetch(x) }")
    (row,) = hybrid.load(model, ops={"app::Fetch": fetch}).profile({"x": [1.0]}, runs=1).rows()
    assert (row["executor"], row["nodes"]) == ("python", ["wait"]) and row["seconds"] >= 0.001


def test_the_events_of_a_trace_nest(tmp_path):
    profile = hybrid.load(cut_in_three()).profile({"x": weights(40, 8, 8)}, runs=2)
    profile.save(tmp_path / "trace.json")
    events = [e for e in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if e["ph"] == "X"]
    spans = {
        kind: [(round(e["ts"] * 1e3), round((e["ts"] + e["dur"]) * 1e3)) for e in events if e["cat"] == kind]
        for kind in ("task", "kernel")
    }
    assert all(a[1] <= b[0] for each in spans.values() for a, b in pairwise(each))
    assert all(any(a <= start and end <= b for a, b in spans["task"]) for start, end in spans["kernel"])
    assert {"mix", "spread"} <= {e["name"] for e in events} and any(
        e["args"]["executor"] == "host" and e["args"]["nodes"] == ["volume"] for e in events
    )


def test_bad_requests_are_refused():
    network = hybrid.load(two_layers())
    with pytest.raises(hybrid.OptionError, match="runs"):
        network.profile({"x": weights(1, 32)}, runs=0)
    with pytest.raises(hybrid.InputError, match="missing input 'x'"):
        network.profile({})
