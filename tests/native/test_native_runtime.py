"""Regions under many threads and loops, and what a run leaves behind when it stops early."""

import asyncio
import ctypes
import gc
import sys
import textwrap
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache

import numpy as np
import pytest

from executors.native.completion import mailbox
from executors.native.patience import MAX_LONE_CYCLES, patience_after
from executors.native.pool import cores
from executors.native.runtime.layout import TINY, Pool
from executors.native.runtime.workers import SPIN_NANOSECONDS
from graph.errors import NodeError
from tests.children import python
from tests.native.harness import LAST, native, whole

PATIENCE = 60  # seconds, after which a run counts as lost
W = whole("float32", 64, 64)


@cache
def counting():
    """Adds `(x @ W)[rows]` to itself for each trip. One output is made on entry and the other at the end."""

    def write(b, trips, x, rows):
        total = b.fori_loop(0, trips, lambda i, s: s + ((x + i % 2) @ W)[rows], x[rows] * 0)
        return x + 1, total

    return native(write, "int64", "float32 a 64", "int64 n").region()


def request(trips=2, size=300, seed=0, row=0):
    return np.array(trips), whole("float32", size, 64, seed=seed), np.array([row, -1])


def assert_right(arrays, outputs):
    trips, x, rows = arrays
    np.testing.assert_array_equal(outputs[0], x + 1)
    np.testing.assert_array_equal(outputs[1], x[rows] @ W * trips + W.sum(0) * (trips // 2))


def active_runs():
    return int(counting()._runtime.pool[Pool.ACTIVE])


async def endless(count):
    """Starts runs that never end, and waits until the workers have taken those that they can."""
    tasks = [asyncio.create_task(counting().run(request(LAST))) for _ in range(count)]
    async with asyncio.timeout(PATIENCE):
        while active_runs() < min(count, cores()):
            await asyncio.sleep(0.001)
    return tasks


async def cancel(tasks):
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks, timeout=PATIENCE)
    assert all(task.cancelled() for task in tasks)


def test_many_threads_and_loops_share_one_region():
    region = counting()

    async def one(arrays):
        assert_right(arrays, await region.run(arrays))

    async def many(requests):
        await asyncio.wait_for(asyncio.gather(*map(one, requests)), PATIENCE)

    def client(number):
        requests = [request(k % 4, [1, 40, 700][k % 3], seed=100 * number + k) for k in range(40)]
        if number % 2:
            asyncio.run(many(requests))
        for arrays in requests:
            assert_right(arrays, region.run_sync(arrays))

    with ThreadPoolExecutor(10) as threads:
        list(threads.map(client, range(10)))
    assert active_runs() == 0


async def test_no_run_is_lost_while_workers_fall_asleep():
    arrays = request(size=100)
    async with asyncio.timeout(PATIENCE):
        for pause in np.linspace(0.5, 2, 400) * SPIN_NANOSECONDS:
            end = time.monotonic_ns() + pause
            while time.monotonic_ns() < end:
                pass
            assert_right(arrays, await counting().run(arrays))


async def test_a_run_that_looked_tiny_starts_over_on_a_worker():
    arrays = request(trips=5001, size=1)
    task = asyncio.create_task(counting().run(arrays))
    await asyncio.sleep(0)
    assert not task.done()
    assert_right(arrays, await task)


@pytest.mark.parametrize(
    ("estimate", "cycles", "seconds", "expected"),
    [
        (1000, 1000, 1.0, TINY),
        (10**6, 10**6, 2**-12, 2_048_000),
        (10**6, 10**6, 0.1, TINY),  # far slower than its sizes foretold
        (10**8, 10**8, 0.001, MAX_LONE_CYCLES),
        (1000, 10**7, 0.005, 0),  # a long loop
    ],
)
def test_patience_follows_the_measured_pace(estimate, cycles, seconds, expected):
    assert patience_after(estimate, cycles, seconds) == expected


async def test_only_one_run_borrows_the_loop_in_a_turn(monkeypatch):
    region, arrays = counting(), request(size=3000)
    monkeypatch.setattr(region, "_patience", MAX_LONE_CYCLES)
    monkeypatch.setattr("executors.native.region.patience_after", lambda *_: MAX_LONE_CYCLES)
    tasks = [asyncio.create_task(region.run(arrays, True)) for _ in range(3)]
    await asyncio.sleep(0)
    assert len(mailbox(asyncio.get_running_loop()).pending) == 2
    for task in tasks:
        assert_right(arrays, await task)
    endless = asyncio.create_task(region.run(request(LAST), True))
    await asyncio.sleep(0)
    await cancel([endless])


async def test_cancelling_queued_and_running_work():
    running = await endless(cores())
    arrays = request(size=3000)  # too large to run in place, however wide the vectors are
    first, second, third, last = (asyncio.create_task(counting().run(arrays)) for _ in range(4))
    await asyncio.sleep(0)
    await cancel([first, third, last])
    added = asyncio.create_task(counting().run(arrays))
    await cancel(running)
    for task in (second, added):
        assert_right(arrays, await asyncio.wait_for(task, PATIENCE))
    assert active_runs() == 0


async def test_a_task_outlasts_its_worker_however_often_it_is_cancelled():
    (task,) = await endless(1)
    while task.cancel():
        await asyncio.sleep(0)
    assert task.cancelled() and active_runs() == 0


async def test_cancelling_at_any_moment():
    arrays = request(size=100)
    for delay in range(200):
        task = asyncio.create_task(counting().run(arrays))
        for _ in range(delay % 40):
            await asyncio.sleep(0)
        task.cancel()
        with suppress(asyncio.CancelledError):
            assert_right(arrays, await task)
    assert active_runs() == 0


async def test_an_interrupt_just_after_posting_withdraws_the_run():
    region = counting().program.link(2)
    region.run_sync(request())
    (context,) = region._idle
    begin = context.begin

    def interrupted(arrays):
        begin(arrays)
        while not active_runs():
            time.sleep(0.001)
        raise KeyboardInterrupt

    context.begin, problems = interrupted, []
    asyncio.get_running_loop().set_exception_handler(lambda loop, problem: problems.append(problem))
    with pytest.raises(KeyboardInterrupt):
        await region.run(request(LAST))
    async with asyncio.timeout(PATIENCE):
        while active_runs():
            await asyncio.sleep(0.001)
    assert_right(request(), await region.run(request()))
    assert not problems


def fail_in_place(region, arrays):
    with pytest.raises(NodeError):
        region.run_sync((*arrays[:2], np.array([LAST])))


def fail_on_a_worker(region, arrays):
    with pytest.raises(NodeError):
        asyncio.run(region.run((*arrays[:2], np.array([LAST]))))


def decline(region, arrays):
    assert region.run_sync((*arrays[:2], None)) is None


def time_out(region, arrays):
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(region.run((np.array(LAST), *arrays[1:])), 0.002))


def close_the_loop(region, arrays):
    loop = asyncio.new_event_loop()
    loop.set_exception_handler(lambda loop, problem: None)
    task = loop.create_task(region.run((np.array(LAST), *arrays[1:])))
    loop.run_until_complete(asyncio.sleep(0.002))
    loop.close()
    assert not task.done()
    asyncio.run(region.run(arrays))  # a new loop clears up after the closed ones


class _MallocInfo(ctypes.Structure):
    _fields_ = (("arena", ctypes.c_size_t * 4), ("mapped", ctypes.c_size_t), ("other", ctypes.c_size_t * 2),
                ("used", ctypes.c_size_t), ("free", ctypes.c_size_t * 2))  # fmt: skip


def allocated_bytes():
    if not hasattr(libc := ctypes.CDLL(None), "mallinfo2"):
        pytest.skip("the C library does not say what is allocated")
    libc.mallinfo2.restype = _MallocInfo
    info = libc.mallinfo2()
    return info.mapped + info.used


@pytest.mark.parametrize("stop", [fail_in_place, fail_on_a_worker, decline, time_out, close_the_loop])
def test_a_run_that_stops_early_leaks_nothing(stop):
    region, arrays = counting().program.link(2), request(size=8000)

    def usage():
        gc.collect()
        region.close()
        return allocated_bytes(), sys.getrefcount(arrays[1])

    stop(region, arrays)
    memory, references = usage()
    for _ in range(4):
        stop(region, arrays)
    assert usage()[0] - memory < arrays[1].nbytes
    assert usage()[1] == references
    assert_right(arrays, region.run_sync(arrays))


def test_outputs_outlive_their_region():
    region, arrays = counting().program.link(2), request(size=8000)
    outputs, gone = region.run_sync(arrays), weakref.ref(region)
    del region
    gc.collect()
    assert gone() is None
    counting().run_sync(request(size=8000, seed=1))
    assert_right(arrays, outputs)


def in_child(script):
    prelude = f"import os, signal, threading\nfrom {__name__} import *\n"
    return python("-c", prelude + textwrap.dedent(script), timeout=PATIENCE).stdout.split()


def test_ctrl_c_stops_a_blocking_run_and_exit_stops_a_posted_one():
    script = """
        signal.signal(signal.SIGINT, signal.default_int_handler)
        region = counting()
        for size in (1, 300):
            try:
                threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
                region.run_sync(request(LAST, size))
            except KeyboardInterrupt:
                print("interrupted", active_runs())
            assert_right(request(), region.run_sync(request()))
        tasks = asyncio.new_event_loop().run_until_complete(endless(cores() + 1))
    """
    assert in_child(script) == ["interrupted", "0"] * 2


def test_a_forked_child_has_its_own_workers_and_locks():
    script = """
        from executors.native.llvm import jit
        from executors.native.runtime.layout import Shelf

        def compile_slowly():
            with jit._lock:
                compiling.set()
                time.sleep(0.1)

        loop, compiling = asyncio.new_event_loop(), threading.Event()
        tasks = loop.run_until_complete(endless(cores()))
        threading.Thread(target=compile_slowly).start()
        compiling.wait()
        counting()._shelf[Shelf.LOCK] = 1
        if not (child := os.fork()):
            signal.alarm(PATIENCE // 2)
            for region in (counting(), counting().program.link(2)):
                assert_right(request(), region.run_sync(request()))
                assert_right(request(), asyncio.run(region.run(request())))
            os._exit(0)
        counting()._shelf[Shelf.LOCK] = 0
        print(os.waitpid(child, 0)[1])
        loop.run_until_complete(cancel(tasks))
    """
    assert in_child(script) == ["0"]
