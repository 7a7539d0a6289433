"""Closing, loading, submitting and mapping: no task, thread or process outlives the call that started it."""

import asyncio
import gc
import random
import subprocess
import threading
import time
import weakref
from concurrent.futures import CancelledError
from contextlib import aclosing

import numpy as np
import pytest

import hybrid
from tests.runtime.support import PATIENCE, assert_close, begin, counting_loop, floats, heavy, heavy_in_numpy

ENDLESS = {"x": 0, "trips": 2**62}
SAME = "T[...] -> T[...]"


def napping(log):
    async def nap(x):
        log.append("starts")
        await asyncio.sleep(float(x))
        log.append("ends")
        return x

    b, x = begin()
    return hybrid.load(b.build(y=b.python(nap, x, signature=SAME)))


def no_other_tasks():
    return asyncio.all_tasks() == {asyncio.current_task()}


async def test_aclose_waits_for_runs_in_flight_and_refuses_new_ones():
    log = []
    network = napping(log)
    own, submitted = asyncio.create_task(network.run({"x": 0.02})), network.submit({"x": 0.03})
    await asyncio.sleep(0)
    await network.aclose()
    assert log.count("ends") == 2 and network.stats().in_flight == 0
    assert (await own)["y"] > 0 and submitted.result(PATIENCE)["y"] > 0
    for call in (network.run_sync, network.submit):
        with pytest.raises(hybrid.ClosedError, match="the network is closed"):
            call({"x": 0})
    with pytest.raises(hybrid.ClosedError):
        await network.run({"x": 0})


async def test_a_cancelled_aclose_stops_the_runs_but_not_their_callers():
    network = hybrid.load(counting_loop())

    async def caller():
        with pytest.raises(hybrid.ClosedError):
            await network.run(ENDLESS)
        return asyncio.current_task().cancelling()

    own, submitted = asyncio.create_task(caller()), network.submit(ENDLESS)
    await asyncio.sleep(0)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(network.aclose(), 0.03)
    assert await own == 0 and isinstance(submitted.exception(PATIENCE), hybrid.ClosedError)
    assert network.stats().in_flight == 0 and no_other_tasks()


async def test_cancelling_a_submitted_future_stops_its_run():
    network = hybrid.load(counting_loop())
    assert network.submit({"x": 0, "trips": 1}).result(PATIENCE)["y"] == 1
    assert isinstance(network.submit({}).exception(PATIENCE), hybrid.InputError)
    for delay in (0, 0.01):
        future = network.submit(ENDLESS)
        time.sleep(delay)
        assert future.cancel()
        with pytest.raises(CancelledError):
            future.result()
    await asyncio.wait_for(network.aclose(), PATIENCE)
    assert network.stats().failures == 3


async def test_cancelling_load_async_ends_the_process_that_builds(monkeypatch):
    children, popen = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: children.append(popen(*a, **k)) or children[-1])
    b, x = begin(3, 7)
    loading = asyncio.create_task(hybrid.load_async(b.build(never_built=heavy(x))))
    async with asyncio.timeout(PATIENCE):
        while not children:
            await asyncio.sleep(0.001)
    loading.cancel()
    await asyncio.wait([loading])
    assert loading.cancelled() and children[0].returncode is not None


async def test_a_large_input_is_converted_off_the_loop():
    threads = []

    class Lazy:
        shape = (100_000,)

        def __array__(self, dtype=None, copy=None):
            threads.append(threading.current_thread())
            return np.ones(self.shape)

    b, x = begin("n")
    assert (await hybrid.load(b.build(y=x.sum())).run({"x": Lazy()}))["y"] == 100_000
    assert threading.current_thread() not in threads


async def test_map_keeps_order_and_bounds_what_it_reads():
    log, delays = [], [0.02, 0, 0.01, 0, 0, 0.005]
    results = [outputs["y"] async for outputs in napping(log).map(({"x": x} for x in delays), concurrency=3)]
    assert_close(results, delays)
    assert np.cumsum([1 if event == "starts" else -1 for event in log]).max() == 3


async def test_map_does_not_wait_for_a_slow_source_and_cleans_up():
    network = napping([])

    async def source():
        yield {"x": 0}
        yield {"x": 1000}
        await asyncio.Event().wait()

    async with aclosing(network.map(source())) as results:
        assert (await asyncio.wait_for(anext(results), PATIENCE))["y"] == 0
    with pytest.raises(hybrid.InputError):
        await anext(network.map([{}, {"x": 1000}]))
    with pytest.raises(ZeroDivisionError):
        await anext(network.map({"x": 1 // k} for k in [0]))
    assert no_other_tasks() and network.stats().in_flight == 0


def test_stats_count_runs_plans_and_memory():
    b, x = begin("n", 64)
    network = hybrid.load(b.build(y=heavy(heavy(x)) + b.input("bias", np.float32, [], default=0)))
    assert network.stats().latency_p50 is None
    network.run_sync({"x": floats(100, 64)})
    network.run_sync({"x": floats(100, 64), "bias": 1})
    with pytest.raises(hybrid.InputError):
        network.run_sync({})
    stats = network.stats()
    assert (stats.runs, stats.failures, stats.in_flight, stats.compiles) == (2, 1, 0, 2)
    assert 0 < stats.latency_p50 <= stats.latency_p99
    assert stats.weight_bytes >= 64 * 64 * 4 and stats.scratch_bytes >= 100 * 64 * 4
    network.close()
    assert network.stats().scratch_bytes == 0


async def test_a_seed_gives_the_same_draws_by_every_way_in():
    b, x = begin(4)
    graph, feeds = b.build(y=b.op.RandomUniformLike(x) + x), {"x": np.zeros(4, np.float32)}
    first, second = (hybrid.load(graph, seed=3) for _ in range(2))
    draws = [first.run_sync(feeds)["y"].tolist() for _ in range(3)]
    others = [second.run_sync({"x": [0] * 4}), await second.run(feeds), await second.run({"x": [0] * 4})]
    assert [outputs["y"].tolist() for outputs in others] == draws and draws[0] != draws[1]


def test_one_network_serves_uvloop():
    uvloop = pytest.importorskip("uvloop")
    b, x = begin("n", 64)
    network = hybrid.load(b.build(y=heavy(b.python(np.negative, x, signature=SAME, rowwise=True))))

    async def serve():
        async with hybrid.Batcher(network, {"x": 0}) as batcher:
            return await asyncio.gather(*(batcher.run({"x": floats(rows, 64)}) for rows in (900, 1, 2)))

    for outputs in uvloop.run(serve()):
        assert_close(outputs["y"], heavy_in_numpy(-floats(len(outputs["y"]), 64)))


@pytest.mark.parametrize("batched", [False, True])
async def test_random_cancellations_and_failures_leak_nothing_and_corrupt_nothing(batched):
    rng, working = random.Random(batched), set()

    def plain(x):
        working.add(token := object())
        time.sleep(0.001)
        working.remove(token)
        return x

    async def fragile(x):
        await asyncio.sleep(rng.random() / 1000)
        if np.isnan(x).any():
            raise ValueError("bad row")
        return x

    b, x = begin("n", 64)
    left, right = (b.python(f, x, signature=SAME, rowwise=True) for f in (plain, fragile))
    # Small integers keep the arithmetic exact, so any difference is corruption.
    weights = floats(3, 64, 64).round()
    network, sent = hybrid.load(b.build(y=left @ weights[0] + right @ weights[1] + x @ weights[2])), []

    async def attempt(run, seed):
        data = floats(rng.choice([1, 5, 600]), 64, seed=seed).round()
        data[0, 0] = np.nan if rng.random() < 0.2 else 0
        sent.append(weakref.ref(data))
        try:
            async with asyncio.timeout(rng.choice([rng.random() / 200, PATIENCE])):
                np.testing.assert_array_equal((await run({"x": data}))["y"], data @ weights.sum(0))
        except hybrid.NodeError:
            assert np.isnan(data[0, 0])
            return "failed"
        except TimeoutError:
            return "cancelled"
        return "done"

    outcomes = set()
    async with hybrid.Batcher(network, {"x": 0}) as batcher:
        for wave in range(20):
            run = batcher.run if batched else network.run
            outcomes.update(await asyncio.gather(*(attempt(run, 8 * wave + k) for k in range(8))))
    assert outcomes == {"done", "failed", "cancelled"}
    assert no_other_tasks() and not working and network.stats().in_flight == 0
    await asyncio.sleep(0.01)  # a thread of the pool lets go of its job just after it reports
    gc.collect()
    assert not any(reference() is not None for reference in sent)
