"""Python functions as nodes, and the order in which they run."""

import asyncio
import contextvars
import threading

import numpy as np
import pytest

import hybrid
from tests.runtime.support import PATIENCE, assert_close, begin, floats, heavy, heavy_in_numpy, parse

SAME = "T[...] -> T[...]"
USER = contextvars.ContextVar("user", default="nobody")
FETCH = parse("g (int64[n] ids) => (float[n, 2] y) { rows = app.Fetch <scale = 3> (ids)  y = Neg(rows) }")


async def double(x):
    await asyncio.sleep(0)
    return x * 2


def logger(log, label):
    async def step(x):
        log.append(f"{label} starts")
        await asyncio.sleep(0.002)
        log.append(f"{label} ends")
        return x

    return step


def one_at_a_time(*labels):
    return [f"{label} {event}" for label in labels for event in ("starts", "ends")]


@pytest.mark.parametrize("signature", [None, "int64[n] -> float32[n, 2]", "int64[n] -> float32[k, j]"])
async def test_ops_supply_an_operator_of_an_onnx_model(load, signature):
    async def fetch(ids, scale):
        return np.stack([ids, ids * scale], 1).astype(np.float32)

    network = load(FETCH, ops={"app::Fetch": hybrid.op(fetch, signature) if signature else fetch})
    assert (await network.run({"ids": [1, 2]}))["y"].tolist() == [[-1, -3], [-2, -6]]
    assert network.run_sync({"ids": [5]})["y"].tolist() == [[-5, -15]]
    assert (await asyncio.wrap_future(network.submit({"ids": [5]})))["y"].tolist() == [[-5, -15]]


def test_a_cached_plan_takes_the_functions_of_each_load():
    def network(k, **options):
        b, x = begin(2)
        return hybrid.load(b.build(y=b.python(lambda x: x + k, b.python(lambda x: x * k, x))), **options)

    built = []
    assert network(2).run_sync({"x": [1, 2]})["y"].tolist() == [4, 6]
    assert network(3, progress=lambda *counts: built.append(counts)).run_sync({"x": [1, 2]})["y"][1] == 9
    assert not built


async def test_functions_are_bound_to_a_plan_that_a_child_built():
    b, x = begin(2)
    network = await hybrid.load_async(
        b.build(y=b.python(lambda x: x + 1, b.python(double, x, signature=SAME)))
    )
    assert (await network.run({"x": [1, 2]}))["y"].tolist() == [3, 5]


@pytest.mark.parametrize("signature", [None, SAME])
async def test_functions_run_in_loop_bodies_and_branches(load, signature):
    b, x = begin("n")

    def body(i, x):
        return b.cond(i < 3, lambda: b.python(double, x, signature=signature), lambda: x + 1)

    network = load(b.build(y=b.fori_loop(0, 5, body, x)))
    assert (await network.run({"x": [1, 2]}))["y"].tolist() == [10, 18]


async def test_a_result_may_bind_a_size_and_feed_native_code():
    b, x = begin("n", 64)
    kept, count = b.python(
        lambda x: (x[x[:, 0] > 0], 7), x, signature="float32[n, 64] -> float32[k, 64], int32[]"
    )
    network, data = hybrid.load(b.build(y=heavy(kept), count=count)), floats(9, 64)
    outputs = await network.run({"x": data})
    assert_close(outputs["y"], heavy_in_numpy(data[data[:, 0] > 0]))
    assert (outputs["count"], outputs["count"].dtype) == (7, np.int32)
    assert [p.executor for p in network.model.partitions] == ["python", "native"]


async def test_where_functions_run_and_what_they_see():
    seen = {}

    async def coroutine(x):
        seen["coroutine"] = USER.get(), asyncio.get_running_loop(), x.flags.writeable
        return x

    def plain(x):
        seen["plain"] = USER.get(), threading.current_thread() is threading.main_thread()
        return x

    b, x = begin(1)
    network, data = hybrid.load(b.build(p=b.python(coroutine, x), q=b.python(plain, x))), floats(1)
    USER.set("ada")
    outputs = await network.run({"x": data})
    assert seen == {"coroutine": ("ada", asyncio.get_running_loop(), False), "plain": ("ada", False)}
    assert all(y.flags.writeable and not np.shares_memory(y, data) for y in outputs.values())
    network.run_sync({"x": data})
    assert seen["coroutine"][0] == seen["plain"][0] == "ada"


async def test_independent_nodes_overlap():
    coroutines, threads = asyncio.Barrier(20), threading.Barrier(20, timeout=PATIENCE)

    async def meet(x):
        return await coroutines.wait()

    b, x = begin()
    functions = [meet, lambda x: threads.wait()] * 20
    network = hybrid.load(b.build(y=sum(b.python(f, x, signature="_ -> int64[]") for f in functions)))
    assert (await asyncio.wait_for(network.run({"x": 0}), PATIENCE))["y"] == 2 * sum(range(20))


async def test_a_node_overlaps_with_native_work_and_its_failure_stops_that():
    async def fail(x):
        await asyncio.sleep(0.01)
        raise KeyError("gone")

    b, x = begin()
    endless = b.fori_loop(0, 2**62, lambda i, x: b.op.Cos(x), x)
    network = hybrid.load(b.build(p=endless, q=b.python(fail, x, name="lookup")))
    with pytest.raises(hybrid.NodeError, match="'lookup': KeyError: 'gone'") as caught:
        await asyncio.wait_for(network.run({"x": 0}), PATIENCE)
    assert isinstance(caught.value.__cause__, KeyError)
    assert asyncio.all_tasks() == {asyncio.current_task()}


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x[:1], r"returned float32\[1\], but declares float32\[3\]"),
        (lambda x: x[None], r"returned float32\[1, 3\]"),
        (lambda x: x.astype(np.float64), "returned float64"),
        (lambda x: (x, x), "returned 2 values, not 1"),
        (lambda x: None, "returned NoneType"),
        (lambda x: x.fill(0), "read-only"),
        (lambda x: next(iter(())), "StopIteration"),
    ],
)
async def test_a_bad_result_is_a_node_error(function, message):
    b, x = begin("n")
    network = hybrid.load(b.build(y=b.python(function, x, signature=SAME)))
    with pytest.raises(hybrid.NodeError, match=message):
        await network.run({"x": floats(3)})


def test_bad_descriptions_are_refused():
    b, x = begin("n")
    with pytest.raises(hybrid.OptionError, match="bad signature"):
        hybrid.op(double, "float32[n] -> flaot32[n]")
    with pytest.raises(hybrid.ModelError, match=r"asks for int64\[n\], not float32\[n\]"):
        b.python(double, x, signature="int64[n] -> int64[n]")
    with pytest.raises(hybrid.OptionError, match="did you mean 'app::Fetch'"):
        hybrid.load(FETCH, ops={"app::Fetc": double})
    with pytest.raises(hybrid.OptionError, match="enable_single_stream"):
        hybrid.load(FETCH, enable_single_stream="invalid")


async def test_a_function_is_called_once_where_a_later_assumption_would_fail():
    calls = []
    b, x = begin("n")
    first = b.python(lambda x: calls.append(1) or x[:1], x, signature="T[n] -> T[k]")
    network = hybrid.load(b.build(y=first + x))
    assert (await network.run({"x": [1, 2]}))["y"].tolist() == [2, 3] and calls == [1]


async def test_a_group_orders_its_members_through_calls_and_loops():
    log = []
    inner, z = begin(1)
    both = [inner.python(logger(log, g), z, signature=SAME, group=g) for g in ("db", "other")]
    callee = inner.build(y=both[0] + both[1])
    b, x = begin(1)
    first = b.python(logger(log, "first"), x, group="db")
    called = b.call(callee, x)
    looped = b.fori_loop(0, 2, lambda i, x: b.python(logger(log, "body"), x, signature=SAME, group="db"), x)
    await hybrid.load(b.build(p=looped, q=called, r=first)).run({"x": [1]})
    assert [entry for entry in log if "other" not in entry] == one_at_a_time("first", "db", "body", "body")
    assert log.index("other starts") < log.index("first ends")


async def test_a_control_edge_delays_a_node_and_keeps_an_effect_alive(load):
    log = []
    b, x = begin(1)
    written = b.python(logger(log, "write"), x)
    read = b.python(logger(log, "read"), b.after(x, written), signature=SAME)
    noted = b.python(lambda x: log.append("note"), read, signature="_ ->")
    b.python(logger(log, "unused"), x)
    assert (await load(b.build(y=b.after(x + 1, noted))).run({"x": [1]}))["y"] == 2
    assert log == [*one_at_a_time("write", "read"), "note"]


async def test_a_single_stream_runs_nodes_in_turn_by_inherited_priority():
    log = []
    b, x = begin(1)
    low = b.python(logger(log, "low"), x, priority=-1)
    plain = b.python(logger(log, "plain"), x)
    high = b.python(logger(log, "high"), b.python(logger(log, "feeder"), x), priority=5)
    await hybrid.load(b.build(p=low, q=plain, r=high), enable_single_stream="true").run({"x": [1]})
    assert log == one_at_a_time("feeder", "high", "plain", "low")


def test_a_function_may_fill_the_same_buffer_in_each_call():
    buffer = np.zeros(2, np.float32)

    def fill(i):
        buffer[:] = i
        return buffer

    b = hybrid.GraphBuilder()
    filler = hybrid.op(fill, "int64[] -> float32[2]")
    _, rows = b.loop(lambda i, state: (True, state, b.python(filler, i)), 0, b.input("n", np.int64, []))
    assert hybrid.load(b.build(y=rows)).run_sync({"n": 3})["y"].tolist() == [[0, 0], [1, 1], [2, 2]]
