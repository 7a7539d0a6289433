"""Requests merged into batches, and the models for which that is refused."""

import asyncio

import numpy as np
import pytest

import hybrid
from tests.runtime.support import PATIENCE, assert_close, begin, floats, heavy

ROWS = {"x": 0}


def of_x(function, shape=("n", 4), **options):
    b, x = begin(*shape)
    return hybrid.load(b.build(y=function(b, x)), **options)


def gated(gate, sizes):
    async def hold(x):
        sizes.append(len(x))
        await gate.wait()
        return x

    return of_x(lambda b, x: b.python(hold, x, signature="T[n, k] -> T[n, k]", rowwise=True))


async def until(condition):
    async with asyncio.timeout(PATIENCE):
        while not condition():
            await asyncio.sleep(0)


async def agrees(network, requests, **settings):
    """Checks every answer against that of a run alone, and gives the number of batches."""
    async with hybrid.Batcher(network, **settings) as batcher:
        answers = await asyncio.gather(*map(batcher.run, requests))
    for feeds, outputs in zip(requests, answers, strict=True):
        expected = network.run_sync(feeds)
        assert list(outputs) == list(expected)
        for name, value in outputs.items():
            assert_close(value, expected[name])
            assert value.flags.writeable and value.flags.c_contiguous and value.flags.owndata
    return batcher.stats().batches


KEEP_ROWS = {
    "transposed": lambda b, x: (x @ floats(4, 3)).T,
    "flattened": lambda b, x: x.reshape(-1),
    "merged and split": lambda b, x: (x.T.reshape(-1, 1) @ floats(1, 2)).reshape(4, -1, 2),
    "top": lambda b, x: b.op.TopK(x, [2], outputs=2)[0],
    "gathered": lambda b, x: b.op.GatherElements(x, x.argmax(1, keepdims=True), axis=1),
    "scattered": lambda b, x: b.op.ScatterElements(x, x.argmax(1, keepdims=True), x[:, :1] * 9, axis=1),
    "convolved": lambda b, x: b.op.Conv(x[:, None], floats(2, 1, 3), pads=[1, 1]),
    "filled": lambda b, x: b.op.Concat(b.constant([[1.0]]).expand(x.shape[0], 1), x, axis=1),
    "scanned": lambda b, x: b.scan(lambda s, c: (s + c, s * c), x[:, 0], x.T)[1],
    "shared": lambda b, x: b.constant([1.0, 2.0]) * x.shape[1],
}
MIX_ROWS = {
    "ReduceMean": lambda b, x: x - x.mean(0),
    "Softmax": lambda b, x: b.op.Softmax(x, axis=0),
    "CumSum": lambda b, x: b.op.CumSum(x, 0),
    "DynamicQuantizeLinear": lambda b, x: b.op.DynamicQuantizeLinear(x, outputs=3)[0],
    "MatMul": lambda b, x: x @ x.T,
    "Slice": lambda b, x: x[::-1],
    "Gather": lambda b, x: x[x.argmax(1)],
    "Gather.* number of rows": lambda b, x: x * x.shape[0],
    "Cast.* position of a row": lambda b, x: x + b.op.Range(0, x.shape[0], 1)[:, None],
    "Reshape": lambda b, x: x.reshape(4, -1),
    "Compress": lambda b, x: x[x[:, 0] > 0],
    "Conv": lambda b, x: b.op.Conv(x.T[None], floats(2, 4, 3), pads=[1, 1]),
    "RandomNormalLike": lambda b, x: b.op.RandomNormalLike(x),
    "python": lambda b, x: b.python(np.sort, x, signature="T[...] -> T[...]"),
    "ReduceSum.* in body": lambda b, x: b.fori_loop(0, 2, lambda i, x: x / x.sum(), x),
    "output 'y'": lambda b, x: b.op.Concat(x, x, axis=0),
}


@pytest.mark.parametrize("kind", KEEP_ROWS)
async def test_outputs_are_split_along_the_axis_that_the_rows_reach(kind):
    requests = [{"x": floats(rows, 4, seed=seed)} for seed, rows in enumerate((1, 3, 1, 2))]
    assert await agrees(of_x(KEEP_ROWS[kind], executor="host"), requests, axes=ROWS) == 1


@pytest.mark.parametrize("culprit", MIX_ROWS)
async def test_a_model_that_mixes_rows_is_refused_by_the_name_of_the_node(culprit):
    with pytest.raises(hybrid.ModelError, match=f"cannot batch this model: ({culprit})"):
        await hybrid.Batcher(of_x(MIX_ROWS[culprit], executor="host"), ROWS).__aenter__()


async def test_only_equal_shapes_and_equal_shared_inputs_meet():
    b, x = begin("n", "k")
    network = hybrid.load(b.build(y=x * b.input("scale", np.float32, [])))
    requests = [{"x": floats(1, 2 + k % 2, seed=k), "scale": k % 3} for k in range(12)]
    assert await agrees(network, [*requests, {"x": floats(0, 2), "scale": 1}], axes=ROWS) == 6


async def test_batches_respect_max_batch_and_the_range_of_the_model():
    requests = [{"x": floats(1, 4, seed=k)} for k in range(12)]
    assert await agrees(of_x(lambda b, x: -x), requests, axes=ROWS, max_batch=4) == 3
    assert await agrees(of_x(lambda b, x: -x, input_shape_range="x:[1~3, 4]"), requests, axes=ROWS) == 4


async def test_large_batches_are_stacked_in_a_thread():
    requests = [{"x": floats(1, 200_000, seed=k)} for k in range(3)]
    assert await agrees(of_x(lambda b, x: -x, ("n", "k")), requests, axes=ROWS) == 1


async def test_similar_lengths_are_padded_and_trimmed():
    network = of_x(lambda b, x: x[:, :, None] * x.sum(1)[:, None, None] * x[:, None, :], ("n", "k"))
    requests = [{"x": floats(1, length, seed=length)} for length in (20, 100, 21, 98, 19)]
    assert await agrees(network, requests, axes=ROWS, pad={"x": 0}) == 2
    assert await agrees(network, requests, axes=ROWS, pad={"x": 0}, example=requests[0]) == 2


@pytest.mark.parametrize("function", [lambda b, x: x.mean(1), lambda b, x: x.max(1), lambda b, x: x[:, ::-1]])
async def test_padding_that_is_not_inert_is_refused(function):
    with pytest.raises(hybrid.ModelError, match=r"not inert.*output 'y'"):
        await hybrid.Batcher(of_x(function, ("n", "k")), ROWS, pad={"x": 0}).__aenter__()


async def test_a_bad_request_affects_only_itself():
    b = hybrid.GraphBuilder()
    network = hybrid.load(b.build(y=b.constant([10, 11, 12])[b.input("x", np.int64, ["n"])]))
    async with hybrid.Batcher(network, ROWS) as batcher:
        requests = [{"x": [0]}, {"x": [7]}, {"x": [[1]]}, {"z": [1]}, {"x": [2, 1]}]
        answers = await asyncio.gather(*map(batcher.run, requests), return_exceptions=True)
    assert [answers[k]["y"].tolist() for k in (0, 4)] == [[10], [12, 11]]
    assert list(map(type, answers[1:4])) == [hybrid.NodeError, hybrid.InputError, hybrid.InputError]


async def test_a_batch_stops_only_when_all_its_callers_have_left():
    gate, sizes = asyncio.Event(), []
    network = gated(gate, sizes)
    async with hybrid.Batcher(network, ROWS, concurrency=1) as batcher:
        tasks = [asyncio.create_task(batcher.run({"x": floats(1, 4)})) for _ in range(2)]
        await until(lambda: sizes)
        tasks += [asyncio.create_task(batcher.run({"x": floats(1, 4, seed=k)})) for k in range(3)]
        await until(lambda: batcher.stats().queued == 3)
        for task in tasks[:3]:
            task.cancel()
        await until(lambda: len(sizes) == 2)
        tasks[3].cancel()
        await asyncio.wait(tasks[:4])
        gate.set()
        assert_close((await tasks[4])["y"], floats(1, 4, seed=2))
    assert sizes == [2, 2] and network.stats().failures == 1
    assert asyncio.all_tasks() == {asyncio.current_task()}


@pytest.mark.parametrize(("when_full", "answered"), [("wait", 6), ("refuse", 3)])
async def test_the_queue_is_bounded_and_closing_drains_it(when_full, answered):
    gate, sizes = asyncio.Event(), []
    settings = {"max_queue": 2, "concurrency": 1, "when_full": when_full}
    async with hybrid.Batcher(gated(gate, sizes), ROWS, **settings) as batcher:
        tasks = [asyncio.create_task(batcher.run({"x": floats(1, 4)}))]
        await until(lambda: sizes)
        tasks += [asyncio.create_task(batcher.run({"x": floats(1, 4)})) for _ in range(5)]
        await asyncio.sleep(0.01)
        assert batcher.stats().queued == 2
        gate.set()
    answers = await asyncio.gather(*tasks, return_exceptions=True)
    assert list(map(type, answers)) == [dict] * answered + [hybrid.OverloadError] * (6 - answered)
    with pytest.raises(hybrid.ClosedError):
        await batcher.run({"x": floats(1, 4)})


async def test_streams_share_batches():
    b, x = begin("n", 4)
    state = heavy(x + b.input("state", np.float32, ["n", 4]))
    network = hybrid.load(b.build(y=state.sum(1), following=state))
    settings = {"carry": {"following": "state"}, "initial": {"state": np.zeros((1, 4))}}

    async def play(stream, seed):
        return [(await stream.run({"x": x}))["y"] for x in floats(4, 1, 4, seed=seed)]

    async with hybrid.Batcher(network, {"x": 0, "state": 0}) as batcher:
        together = await asyncio.gather(*(play(batcher.stream(**settings), seed) for seed in range(5)))
    assert_close(together, [await play(network.stream(**settings), seed) for seed in range(5)])
    assert batcher.stats().batches == 4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"axes": {"xx": 0}}, "did you mean 'x'"),
        ({"axes": {"x": 1}}, "is fixed"),
        ({"axes": {"x": 3}}, "has no axis 3"),
        ({"axes": {"x": 0}}, "input 'mask' has the size of the batch"),
        ({"axes": {"x": 0, "mask": 0}, "pad": {"x": 0}}, "'mask' needs a value too"),
        ({"axes": {"x": 0, "mask": 0}, "pad": {"x": 0, "mask": 0.5}}, "no value for input mask"),
        ({"axes": {"x": 0, "mask": 0}, "max_batch": 0}, "max_batch must be"),
    ],
)
async def test_bad_settings_are_explained(settings, message):
    b, x = begin("n", 4, "k")
    network = hybrid.load(b.build(y=x * b.input("mask", np.int64, ["n", 1, "k"])), executor="host")
    with pytest.raises(hybrid.OptionError, match=message):
        await hybrid.Batcher(network, **settings).__aenter__()
