"""Event loops that are dropped, closed under a run, eager, or told to exit."""

import asyncio
import gc
import os
import sys
import threading
import weakref
from contextvars import ContextVar

import numpy as np
import pytest

import hybrid
from tests.runtime.support import PATIENCE, assert_close, begin, counting_loop, floats, heavy, heavy_in_numpy
from tests.safety.isolation import isolated

SAME = "T[...] -> T[...]"
BRIEF = {"x": np.zeros((), "f"), "trips": np.array(100_000)}  # but too long to run in place


def collect_a_run_with_its_network():
    gc.disable()
    loop = asyncio.new_event_loop()
    loop.set_exception_handler(lambda loop, problem: None)
    task = weakref.ref(loop.create_task(hybrid.load(counting_loop()).run(BRIEF | {"trips": np.array(2**62)})))
    loop.call_soon(loop.stop)
    loop.run_forever()
    loop.close()
    del loop
    asyncio.run(hybrid.load(counting_loop()).run(BRIEF))  # which stops the runs of closed loops
    gc.collect()
    assert task() is None


def run_from_a_finalizer():
    class Owner:
        def __init__(self, network):
            self.network, self.cycle = network, self

        def __del__(self):
            print(self.network.run_sync({"x": 0, "trips": 1})["y"])

    Owner(hybrid.load(counting_loop()))
    gc.collect()


def test_generated_code_outlives_every_finalizer_that_can_reach_it():
    isolated(collect_a_run_with_its_network)
    assert isolated(run_from_a_finalizer) == "1.0\n"


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_loops_that_nobody_closes_leak_no_files():
    network = hybrid.load(counting_loop())

    def open_files():
        for _ in range(10):
            asyncio.new_event_loop().run_until_complete(network.run(BRIEF))
        gc.collect()
        return len(os.listdir("/proc/self/fd"))

    assert open_files() >= open_files()


async def test_a_loop_does_not_keep_the_context_of_its_first_request():
    network, payload = hybrid.load(counting_loop()), ContextVar("payload")

    async def handle():
        payload.set(body := np.zeros(1))
        await network.run(BRIEF)
        return weakref.ref(body)

    body = await asyncio.create_task(handle())
    await asyncio.sleep(0)
    gc.collect()
    assert body() is None


def exit_in_an_operator():
    async def leave(x):
        return sys.exit(3) if x else x

    b, x = begin()
    network = hybrid.load(b.build(y=b.python(leave, x, signature=SAME)))
    with pytest.raises(SystemExit, match="3"):
        network.submit({"x": 1}).result(PATIENCE)
    assert network.run_sync({"x": 0})["y"] == 0


def test_an_operator_that_exits_does_not_end_the_background_loop():
    isolated(exit_in_an_operator)


async def test_a_function_that_fails_after_its_run_was_cancelled_is_not_reported():
    started, cancelled, problems = threading.Event(), threading.Event(), []

    def fail(x):
        started.set()
        cancelled.wait(PATIENCE)
        raise ValueError

    asyncio.get_running_loop().set_exception_handler(lambda loop, problem: problems.append(problem))
    b, x = begin()
    task = asyncio.create_task(hybrid.load(b.build(y=b.python(fail, x, signature=SAME))).run({"x": 0}))
    await asyncio.to_thread(started.wait, PATIENCE)
    task.cancel()
    await asyncio.sleep(0.01)
    cancelled.set()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert problems == []


async def test_a_debugging_loop_with_eager_tasks_serves():
    async def echo(x):
        return x

    loop = asyncio.get_running_loop()
    loop.set_debug(True)
    loop.set_task_factory(getattr(asyncio, "eager_task_factory", None))
    b, x = begin("n", 64)
    direct = hybrid.load(b.build(y=heavy(x)))
    branching = hybrid.load(b.build(y=heavy(b.python(echo, x, signature=SAME)), z=heavy(x)))
    requests = [{"x": floats(rows, 64)} for rows in (1, 2, 300, 3)]
    async with hybrid.Batcher(direct, {"x": 0}) as batcher:
        batched = await asyncio.gather(*map(batcher.run, requests))
    for answers in batched, [outputs async for outputs in branching.map(requests)]:
        for request, outputs in zip(requests, answers, strict=True):
            assert_close(outputs["y"], heavy_in_numpy(request["x"]))
