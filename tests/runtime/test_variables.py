"""State that a network keeps between runs."""

import asyncio

import numpy as np
import pytest

import hybrid


def counter():
    b = hybrid.GraphBuilder("counter")
    total = b.variable("total", 0)
    total.assign(total.value + b.input("step", np.int64, []))
    return b.build(y=total.value)


def slow_counter():
    """Adds one to its variable on each trip, and then looks up an element."""
    b = hybrid.GraphBuilder()
    total = b.variable("total", 0.0)
    b.fori_loop(0, b.input("trips", np.int64, []), lambda i, _: total.assign(total.value + 1), None)
    return b.build(y=total.value, item=b.constant([1, 2])[b.input("k", np.int64, [], default=0)])


def test_a_variable_persists_in_each_network_apart(load):
    first, second = load(counter()), load(counter())
    assert [first.run_sync({"step": 2})["y"] for _ in range(3)] == [2, 4, 6]
    assert first.variables == {"total": 6} and second.variables == {"total": 0}


def test_assignments_cross_branches_loops_and_calls(load):
    b, callee = hybrid.GraphBuilder(), counter()
    evens = b.variable("total", 0)

    def body(i, last):
        b.cond(i % 2 == 0, lambda: evens.assign(evens.value + 1), lambda: None)
        return b.call(callee, i)

    last = b.fori_loop(0, b.input("n", np.int64, []), body, 0)
    network = load(b.build(last=last, again=b.call(callee, step=100)))
    assert network.run_sync({"n": 5}) == {"last": 10, "again": 110}
    assert network.run_sync({"n": 0}) == {"last": 0, "again": 210}
    assert network.variables == {"total": 3, "total'": 210}


def test_a_variable_aliases_neither_the_input_nor_the_output_wired_to_it(load):
    inner = hybrid.GraphBuilder()
    wire = inner.build(y=inner.input("x", np.float32, [2]))
    b = hybrid.GraphBuilder()
    kept = b.variable("kept", [0.0, 0.0])
    kept.assign(b.call(wire, b.input("x", np.float32, [2])))
    network, x = load(b.build(y=kept.value)), np.float32([1, 2])
    network.run_sync({"x": x})["y"][:] = x[:] = 9
    assert network.variables["kept"].tolist() == [1, 2]


def test_a_variable_changes_size_only_along_open_axes(load):
    b = hybrid.GraphBuilder()
    x = b.input("x", np.float32, ["n"])
    history, pair = b.variable("history", np.float32([]), shape=[None]), b.variable("pair", [0.0, 0.0])
    history.assign(b.op.Concat(history.value, x, axis=0))
    pair.assign(x)
    network = load(b.build(y=history.value))
    network.run_sync({"x": [1, 2]})
    with pytest.raises(hybrid.NodeError, match="'pair' has size 3 on axis 0"):
        network.run_sync({"x": [0, 0, 0]})
    assert network.run_sync({"x": [3, 4]})["y"].tolist() == [1, 2, 3, 4]


def test_an_unknown_variable_or_a_value_of_another_type_is_refused():
    b = hybrid.GraphBuilder()
    total = b.variable("total", 0)
    with pytest.raises(hybrid.ModelError, match="no variable 'totl'"):
        b.assign("totl", 1)
    for value in (b.constant(1.5), 1.5, [1, 2]):
        with pytest.raises(hybrid.ModelError, match="int64"):
            total.assign(value)


async def test_concurrent_runs_take_turns_in_order(load):
    network = load(slow_counter())
    results = await asyncio.gather(*(network.run({"trips": 100}) for _ in range(5)))
    assert [outputs["y"] for outputs in results] == [100, 200, 300, 400, 500]


async def test_a_failed_or_cancelled_run_commits_nothing(load):
    network = load(slow_counter())
    with pytest.raises(hybrid.NodeError):
        await network.run({"trips": 3, "k": 2})
    endless, queued, last = (asyncio.create_task(network.run({"trips": n})) for n in (2**62, 5, 1))
    await asyncio.sleep(0.01)
    with pytest.raises(hybrid.HybridError, match="would block the event loop"):
        network.run_sync({"trips": 1})
    queued.cancel()
    await asyncio.sleep(0.01)
    assert not last.done()
    endless.cancel()
    assert (await last)["y"] == 1
    assert network.run_sync({"trips": 1})["y"] == 2
