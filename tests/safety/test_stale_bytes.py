"""Nothing that a caller can reach shows bytes from an earlier run, or from another caller's."""

import asyncio
from contextlib import suppress

import numpy as np
import pytest

import hybrid
from executors.native.driver import Driver
from executors.native.kernels.nest import Nest
from executors.native.kernels.selection import Join
from tests.native.harness import graph_of, whole
from tests.runtime.support import ORACLE, begin
from tests.safety.fences import POISONS, Fenced, poisoned

SECRET = np.float32(1234.5678)
W = whole("float32", 37, 37)


def lookups(b, x, rows, divisors, trips):
    """It can fail or be cancelled between its outputs, of which one has a size that depends on data."""
    hidden = b.op.Pad(x @ W, np.array([1, 0, 2, 0]))
    picked = hidden[rows] @ W
    shares = picked.astype("int32") // divisors[:, None]
    total = b.fori_loop(0, trips, lambda i, total: b.op.Max(total @ W * 0, picked), picked)
    return hidden, picked, shares, total, picked[picked > 0]


LOOKUPS = graph_of(lookups, "float32 n 37", "int64 m", "int32 m", "int64")


def request(n=300, *, x=None, row=0, divisor=1, trips=2):
    rows, divisors = np.arange(n), np.ones(n, np.int32)
    rows[n // 2], divisors[n // 2] = row, divisor
    x = whole("float32", n, 37) if x is None else np.full((n, 37), x)
    return {"x0": x, "x1": rows, "x2": divisors, "x3": np.array(trips)}


def reachable(array):
    """The bytes of the array that owns its memory."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    with suppress(TypeError):  # None, or a capsule
        return bytes(memoryview(array.base))
    return array.tobytes()


async def cancelled(run):
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(run, 0.05)


@pytest.mark.parametrize("executor", ["native", "host"])
async def test_outputs_do_not_depend_on_earlier_runs_however_those_ended(executor):
    network, oracle = hybrid.load(LOOKUPS, executor=executor), hybrid.load(LOOKUPS, **ORACLE)
    addresses, is_recycled = set(), False
    for n, secret in [(299, SECRET), (257, np.float32("nan")), (61, SECRET), (300, np.float32("inf"))]:
        for y in network.run_sync(request(x=secret)).values():
            y.view(np.uint8)[...] = 0xFF
            addresses.add(y.ctypes.data)
        for fault in ({"row": 9999}, {"divisor": 0}):
            with pytest.raises(hybrid.NodeError):
                await network.run(request(x=secret, **fault))
        await cancelled(network.run(request(x=secret, trips=2**62)))
        for name, right in oracle.run_sync(request(n)).items():
            y = network.run_sync(request(n))[name]
            np.testing.assert_array_equal(y, right, strict=True)
            assert reachable(y) == y.tobytes()
            is_recycled |= y.ctypes.data in addresses
    assert is_recycled or executor == "host"


@pytest.mark.parametrize("fault", [{"row": 9999}, {"divisor": 0}, {"trips": 2**62}], ids=str)
async def test_a_run_that_stops_early_leaves_nothing_stale_in_the_callers_buffers(fault):
    """Each element is as the caller left it, or as this run computed it."""
    fenced, left = Fenced(LOOKUPS), set()
    shapes = fenced.run(request(33))
    for poison, at_end in POISONS:
        out = {name: poisoned(y.shape, y.dtype, 0x55) for name, y in shapes.items()}
        run = fenced.network(poison, at_end).run(request(33, **fault), out)
        if "trips" in fault:
            await cancelled(run)
        else:
            with pytest.raises(hybrid.NodeError):
                await run
        left.add(b"".join(y.tobytes() for y in out.values()))
    assert len(left) == 1 and set(*left) != {0x55}


def test_poison_shows_a_kernel_that_is_left_out(monkeypatch):
    run = Driver.run

    def skipping(driver, frame, block):
        run(driver, frame, [each for each in block if not isinstance(each, Nest | Join)])

    monkeypatch.setattr(Driver, "run", skipping)
    with pytest.raises(AssertionError, match="depends on what memory held before"):
        Fenced(graph_of(lambda b, x: x + 1, "float32 n")).run({"x0": whole("float32", 9)})


async def test_no_request_of_a_batch_can_reach_another():
    b, x = begin("batch", "length")
    async with hybrid.Batcher(hybrid.load(b.build(y=x * 1.0 + 0)), {"x": 0}, pad={"x": 0}) as batcher:
        inputs = [np.full((1, 4000 + k), value) for k, value in enumerate([SECRET, np.float32(1), SECRET])]
        answers = await asyncio.gather(*(batcher.run({"x": x}) for x in inputs))
        assert batcher.stats().batches == 1
    assert [reachable(outputs["y"]) for outputs in answers] == [x.tobytes() for x in inputs]


def test_the_spare_room_of_a_streams_cache_is_blank():
    b, x = begin("new")
    present = b.op.Concat(b.input("past", np.float32, ["seen"]), x, axis=0)
    network = hybrid.load(b.build(total=present.sum(), present=present))
    for value in (SECRET, SECRET, np.float32(1)):
        stream = network.stream({"present": "past"}, {"past": []})
        for _ in range(3):
            stream.run_sync({"x": np.full(90 if value == SECRET else 60, value)})
        room = reachable(stream.state["past"])
        del stream
        np.full(len(room) // 4, SECRET)  # for the allocator to hand out again
    assert len(room) > 180 * 4 and set(np.frombuffer(room, "f")) == {0, 1}
