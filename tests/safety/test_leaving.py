"""Work in flight stops when a closing is cancelled, and does not spoil the interpreter's exit."""

import asyncio
import os
import threading
import time
from concurrent.futures import Future

import numpy as np
import pytest

import hybrid
from tests.runtime.support import PATIENCE, begin, counting_loop, heavy
from tests.safety.isolation import isolated

ENDLESS = {"x": np.zeros((), "f"), "trips": np.array(2**62)}


def in_daemon(function, *arguments):
    outcome = Future()

    def call():
        try:
            outcome.set_result(function(*arguments))
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return outcome


def sleeping():
    async def sleep(x):
        await asyncio.sleep(10_000)

    b, x = begin()
    return b.build(y=b.python(sleep, x + b.input("trips", np.int64, []).astype("f"), signature="T[] -> T[]"))


def idling():
    """A loop whose body has no task at all."""
    b, x = begin()
    return b.build(y=b.loop(lambda i, x: (True, x, ()), x, b.input("trips", np.int64, []))[0])


@pytest.mark.parametrize(
    ("graph", "options"),
    [
        (counting_loop, {}),
        (counting_loop, {"on_start": len}),
        (counting_loop, {"executor": "host"}),
        (idling, {"executor": "host"}),
        (sleeping, {}),
    ],
    ids=["direct", "scheduled", "host", "no task", "coroutine"],
)
async def test_a_cancelled_aclose_stops_run_sync(graph, options):
    network = hybrid.load(graph(), **options)
    runs = [in_daemon(network.run_sync, ENDLESS) for _ in range(3)]
    while network.stats().in_flight < len(runs):
        await asyncio.sleep(0.001)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(network.aclose(), 0.05)
    for run in runs:
        with pytest.raises(hybrid.ClosedError):
            await asyncio.wait_for(asyncio.wrap_future(run), PATIENCE)
    await asyncio.wait_for(network.aclose(), PATIENCE)


def endless_products():
    """Every trip reads the input and the weights, on several threads, so that freeing either would show."""
    b, x = begin("n", 256)
    return b.build(y=b.fori_loop(0, b.input("trips", np.int64, []), lambda i, y: heavy(y + x), x))


def leave_with(way):
    network = hybrid.load(endless_products())
    hosted = hybrid.load(counting_loop(), executor="host")

    def request(trips=2**62):
        return {"x": np.ones((10_000, 256), "f"), "trips": np.array(trips)}

    def serve():
        while True:
            network.run_sync(request(1))

    async def awaiting():
        await asyncio.gather(*(network.run(request()) for _ in range(5)), hosted.run(ENDLESS))

    async def batching():
        async with hybrid.Batcher(network, {"x": 0}) as batcher:
            await asyncio.gather(*(batcher.run(request()) for _ in range(3)))

    async def loading():
        b, x = begin("n", 64)
        for _ in range(30):
            x = b.op.Softmax(heavy(x) + os.getpid())  # which no cache has seen
        await hybrid.load_async(b.build(y=x))

    async def abandoning(work):
        task = asyncio.create_task(work())
        await asyncio.sleep(0.2)
        assert not task.done()

    if way == "run_sync":
        for function, *arguments in [network.run_sync, request()], [hosted.run_sync, ENDLESS], [serve]:
            in_daemon(function, *arguments)
    elif way == "submit":
        hosted.submit(ENDLESS)
        for _ in range(5):
            network.submit(request())
    elif way == "daemon loop":
        for work in awaiting, batching, loading:
            in_daemon(asyncio.run, work())
    else:
        for work in awaiting, loading:
            asyncio.run(abandoning(work))
        loop = asyncio.new_event_loop()
        loop.set_exception_handler(lambda loop, problem: None)
        loop.run_until_complete(abandoning(awaiting))
    while not network.stats().in_flight:
        time.sleep(0.01)
    time.sleep(0.3)


@pytest.mark.parametrize("way", ["run_sync", "submit", "daemon loop", "stopped loop"])
def test_the_interpreter_exits_cleanly_with_work_in_flight(way):
    isolated(leave_with, way)
