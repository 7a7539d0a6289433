"""Overlap, failure, cancellation and the lifetime of values."""

import asyncio
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import hybrid
from tests.runtime.support import (
    PATIENCE,
    assert_close,
    begin,
    counting_loop,
    floats,
    heavy,
    heavy_in_numpy,
    on_host,
    uncached,
)

LARGE = 100_000


async def test_independent_tasks_overlap():
    meeting = threading.Barrier(2, timeout=PATIENCE)

    def meet(x):
        meeting.wait()
        return x

    b, x = begin(LARGE)
    network = uncached(b.build(y=on_host(x, kernel=meet) + on_host(x, kernel=meet)))
    assert_close((await network.run({"x": floats(LARGE)}))["y"], 2 * floats(LARGE))


async def test_only_tiny_host_work_stays_on_the_thread_of_the_loop():
    threads = []
    b, x = begin("n")
    network = uncached(b.build(y=on_host(x, kernel=lambda x: threads.append(threading.get_ident()) or x)))
    await network.run({"x": floats(4)})
    await network.run({"x": floats(LARGE)})
    network.run_sync({"x": floats(LARGE)})
    assert [thread == threading.get_ident() for thread in threads] == [True, False, True]


async def test_run_always_yields(load):
    b, x = begin(1)
    network, turns = load(b.build(y=-x)), []
    asyncio.get_running_loop().call_soon(turns.append, "turned")
    await network.run({"x": floats(1)})
    assert turns


async def test_a_failure_stops_pending_work_and_waits_for_what_has_started():
    started, failed, log = threading.Event(), threading.Event(), []

    def fail(x):
        started.wait(PATIENCE)
        failed.set()
        raise ValueError("no good")

    def slow(x):
        started.set()
        failed.wait(PATIENCE)
        threading.Event().wait(0.2)
        log.append("slow")
        return x

    b, x = begin(LARGE)
    later = on_host(on_host(x, kernel=slow), kernel=lambda x: log.append("later") or x)
    network = uncached(b.build(p=on_host(x, kernel=fail, name="bad"), q=later))
    with pytest.raises(hybrid.NodeError, match="probe 'bad': no good") as caught:
        await network.run({"x": floats(LARGE)})
    assert isinstance(caught.value.__cause__, ValueError)
    assert log == ["slow"] and asyncio.all_tasks() == {asyncio.current_task()}


async def test_an_endless_loop_lets_the_event_loop_turn_and_can_be_cancelled(load):
    network = load(counting_loop())
    for _ in range(3):  # short runs must not teach it that the next one is short
        await network.run({"x": 0, "trips": 1})
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0.05):
            await network.run({"x": 0, "trips": 2**62})
    assert asyncio.all_tasks() == {asyncio.current_task()}
    assert (await network.run({"x": 0, "trips": 1}))["y"] == 1


def test_ctrl_c_stops_an_endless_loop(load):
    network = load(counting_loop())
    timer = threading.Timer(0.05, signal.pthread_kill, [threading.main_thread().ident, signal.SIGINT])
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            network.run_sync({"x": 0, "trips": 2**62})
    finally:
        timer.join()
        signal.signal(signal.SIGINT, previous)
    assert network.run_sync({"x": 0, "trips": 1})["y"] == 1


def test_a_value_is_freed_after_its_last_use():
    made, alive = [], []

    def step(x):
        alive.append(sum(reference() is not None for reference in made))
        y = x + 1
        made.append(weakref.ref(y))
        return y

    b, x = begin(4)
    for _ in range(5):
        x = on_host(x, kernel=step)
    uncached(b.build(y=x)).run_sync({"x": floats(4)})
    assert alive == [0, 1, 1, 1, 1]


@pytest.mark.parametrize("mixed", [False, True])
def test_concurrent_runs_from_tasks_loops_and_threads_are_right(mixed):
    b, x = begin("n", 64)
    network = uncached(b.build(y=heavy(on_host(-x) if mixed else -x)))
    requests = [floats(rows, 64, seed=rows) for rows in (1, 700, 3, 90, 0, 300)]

    async def gathered():
        return await asyncio.gather(*(network.run({"x": x}) for x in requests))

    with ThreadPoolExecutor(4) as pool:
        jobs = [pool.submit(asyncio.run, gathered()) for _ in range(2)]
        jobs += [pool.submit(lambda: [network.run_sync({"x": x}) for x in requests]) for _ in range(2)]
    for job in jobs:
        for x, outputs in zip(requests, job.result(), strict=True):
            assert_close(outputs["y"], heavy_in_numpy(-x))
