"""State carried from step to step, and caches that grow in place."""

import asyncio

import numpy as np
import pytest

import hybrid
from tests.runtime.support import assert_close, begin, floats

CACHE = {"carry": {"present": "past"}, "initial": {"past": np.zeros((2, 0, 8), np.float32)}}


def accumulator(step=lambda b, x: x):
    b, x = begin(2)
    total = b.input("total", np.float32, [2]) * b.input("decay", np.float32, []) + step(b, x)
    network = hybrid.load(b.build(y=-total, following=total))
    return network.stream({"following": "total"}, {"total": [0, 0]}, fixed={"decay": 2})


def attention():
    """`pick` fails after the cache has been written, if it is out of range."""
    b, x = begin(2, "new", 8)
    past = b.input("past", np.float32, [2, "old", 8])
    present = b.op.Concat(past, b.op.Tanh(x), axis=1)
    y = b.op.Softmax(x @ present.transpose(0, 2, 1)) @ present
    return b.build(y=y[b.input("pick", np.int64, [])], before=past.sum(1), present=present)


async def test_state_reset_and_fork():
    stream = accumulator()
    first = await stream.run({"x": [1, 2]})
    assert list(first) == ["y"]
    fork, state = stream.fork(), stream.state
    assert stream.run_sync({"x": [1, 1]})["y"].tolist() == [-3, -5]
    assert (await fork.run({"x": [0, 0]}))["y"].tolist() == [-2, -4]
    assert state["total"].tolist() == [1, 2] and not state["total"].flags.writeable
    stream.reset()
    assert stream.state["total"].tolist() == [0, 0] and fork.state["total"].tolist() == [2, 4]


async def test_overlapping_steps_run_in_order_and_bad_ones_leave_no_trace():
    async def slow(x):
        await asyncio.sleep(x[1] / 1000)
        return x / int(x[0]) * x[0] if x[0] else 1 // 0

    stream = accumulator(lambda b, x: b.python(slow, x, signature="T[n] -> T[n]"))
    feeds = [[1, 9], [0, 3], [7, 9000], [7, 0], [2, 0], [3, 1]]
    steps = [asyncio.create_task(stream.run({"x": x})) for x in feeds]
    await asyncio.wait(steps[:2])
    with pytest.raises(hybrid.HybridError, match="await `run` here"):
        stream.run_sync({"x": [1, 1]})
    with pytest.raises(hybrid.HybridError, match="in flight"):
        stream.reset()
    steps[3].cancel()
    steps[2].cancel()
    await asyncio.wait(steps)
    assert isinstance(steps[1].exception(), hybrid.NodeError)
    assert stream.state["total"].tolist() == [(1 * 2 + 2) * 2 + 3, 9 * 4 + 1]


async def test_a_cache_grows_in_place(load):
    network = load(attention())
    stream, past, moves = network.stream(**CACHE), CACHE["initial"]["past"], 0
    for step in range(60):
        feeds, before = {"x": floats(2, 1 + step % 3, 8, seed=step), "pick": 1}, stream.state["past"]
        if step % 7 == 3:
            with pytest.raises(hybrid.NodeError, match="out of range"):
                await stream.run({"x": floats(2, 2, 8), "pick": 2})
        outputs = await stream.run(feeds) if step % 2 else stream.run_sync(feeds)
        expected = network.run_sync(feeds | {"past": past})
        assert_close(before, past)
        past = expected.pop("present")
        assert list(outputs) == list(expected)
        for name, value in expected.items():
            assert_close(outputs[name], value)
        moves += not np.shares_memory(before, stream.state["past"])
    assert_close(stream.state["past"], past)
    assert moves <= 5 and network.stats().compiles == 2


async def test_forks_of_a_growing_cache_do_not_write_over_each_other():
    stream = hybrid.load(attention()).stream(**CACHE, fixed={"pick": 0})
    xs = [floats(2, 1, 8, seed=seed) for seed in range(3)]
    await stream.run({"x": xs[0]})
    fork = stream.fork()
    await asyncio.gather(fork.run({"x": xs[1]}), stream.run({"x": xs[2]}))
    assert_close(fork.state["past"], np.tanh(np.concatenate(xs[:2], 1)))
    assert_close(stream.state["past"], np.tanh(np.concatenate(xs[::2], 1)))


async def test_a_cache_may_be_all_that_a_step_gives_and_stays_within_its_range(load):
    b, x = begin("new")
    graph = b.build(present=b.op.Concat(b.input("past", np.float32, ["old"]), x, axis=0))
    stream = load(graph, input_shape_range={"old": (0, 3)}).stream({"present": "past"}, {"past": []})
    assert [await stream.run({"x": [k, k]}) for k in (1, 2)] == [{}, {}]
    with pytest.raises(hybrid.ShapeRangeError):
        await stream.run({"x": [3]})
    assert stream.state["past"].tolist() == [1, 1, 2, 2]


async def test_mistakes_are_explained():
    network = hybrid.load(attention())
    with pytest.raises(hybrid.OptionError, match="did you mean 'present'"):
        network.stream({"presnt": "past"}, CACHE["initial"])
    with pytest.raises(hybrid.OptionError, match="one initial value"):
        network.stream(CACHE["carry"], {})
    with pytest.raises(hybrid.OptionError, match="output 'before' is"):
        network.stream({"before": "past"}, CACHE["initial"])
    with pytest.raises(hybrid.InputError, match=r"supplies \['past'\]"):
        await network.stream(**CACHE).run({"x": floats(2, 1, 8), "pick": 0, "past": floats(2, 1, 8)})
