"""What the runtime itself costs: a call, a coroutine node, a cancellation, a load beside a live loop.

    python overheads.py

Each time is the median of several rounds. `lag` is how late a 1 ms timer fires.
"""

import asyncio
import contextlib
import os
import statistics
import tempfile
import time
from time import perf_counter

import numpy as np
from workloads import minilm, sentences

import hybrid

SAME = "T[n] -> T[n]"
X = {"x": np.ones(4, np.float32)}


def network_of(function):
    b = hybrid.GraphBuilder()
    return hybrid.load(b.build(y=function(b, b.input("x", np.float32, ["n"]))))


def report(label, seconds, unit="us"):
    print(f"{label:58}{seconds * {'us': 1e6, 'ms': 1e3}[unit]:10.2f} {unit}", flush=True)


def blocking(network, feeds, calls):
    start = perf_counter()
    for _ in range(calls):
        network.run_sync(feeds)
    return (perf_counter() - start) / calls


async def awaited(network, feeds, calls):
    start = perf_counter()
    for _ in range(calls):
        await network.run(feeds)
    return (perf_counter() - start) / calls


async def calls(label, network, feeds, count, rounds=15):
    pairs = [(blocking(network, feeds, count), await awaited(network, feeds, count)) for _ in range(rounds)]
    for way, times in zip(("run_sync", "await run"), zip(*pairs, strict=True), strict=True):
        report(f"{label}, {way}", statistics.median(times))


async def typical(network, rounds=9):
    return statistics.median([await awaited(network, X, 1) for _ in range(rounds)])


async def lags_during(work):
    task, lags = asyncio.ensure_future(work), []
    while not task.done():
        start = perf_counter()
        await asyncio.sleep(0.001)
        lags.append(perf_counter() - start - 0.001)
    return await task, lags


async def stop_time(network, feeds):
    task = asyncio.create_task(network.run(feeds))
    await asyncio.sleep(0.03)
    start = perf_counter()
    task.cancel()
    await asyncio.wait([task])
    return perf_counter() - start


async def python_nodes():
    async def nothing(x):
        return x

    async def nap(x):
        await asyncio.sleep(0.05)
        return x

    def chain(b, x):
        for _ in range(1000):
            x = b.python(nothing, x, signature=SAME)
        return x

    report("a node in a chain of 1,000 coroutines", await typical(network_of(chain)) / 1000)
    for label, function in (("coroutines", nap), ("plain functions", lambda x: time.sleep(0.05) or x)):
        wide = network_of(lambda b, x, f=function: sum(b.python(f, x, signature=SAME) for _ in range(200)))
        report(f"200 independent {label} that sleep 50 ms", await typical(wide), "ms")


async def loops():
    b = hybrid.GraphBuilder()
    x, trips = b.input("x", np.float32, ["n"]), b.input("trips", np.int64, [])
    network = hybrid.load(b.build(y=b.fori_loop(0, trips, lambda i, y: b.op.Concat(y, x + 1, axis=0), x)))
    for count in (1_000, 10_000, 100_000):
        feeds = {**X, "trips": np.array(count)}
        report(f"a loop that appends, {count:,} trips", min(blocking(network, feeds, 1) for _ in range(9)))
    endless = hybrid.load(b.build(y=b.fori_loop(0, trips, lambda i, y: b.op.Sin(y), x)))

    async def overrun():
        await endless.run({**X, "trips": np.array(1)})
        start = perf_counter()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0.05):
                await endless.run({**X, "trips": np.array(2**62)})
        return perf_counter() - start - 0.05

    results = [await lags_during(overrun()) for _ in range(10)]
    report("an endless loop: past its timeout, worst of 10", max(late for late, _ in results), "ms")
    report("an endless loop: worst lag", max(max(lags) for _, lags in results), "ms")


async def main():
    for state in ("cold", "warm"):
        network, lags = await lags_during(hybrid.load_async(minilm()))
        report(f"load_async of MiniLM, {state}: worst lag", max(lags), "ms")
    b = hybrid.GraphBuilder()
    _, lags = await lags_during(hybrid.load_async(b.build(y=b.op.Tanh(b.input("x", np.float32, ["n"])))))
    report("load_async of one node, cold: worst lag", max(lags), "ms")
    await calls("one node", network_of(lambda b, x: -x), X, 2000)
    await calls("one random node", network_of(lambda b, x: b.op.RandomUniformLike(x)), X, 2000)
    rng = np.random.default_rng(0)
    await calls("MiniLM, 12 tokens", network, sentences(rng, 1, 12, 12), 20)
    await python_nodes()
    await loops()
    long = sentences(rng, 64, 256, 256)
    _, lags = await lags_during(network.run(long))
    report("lag at p99 during MiniLM on 64 x 256 tokens", np.percentile(lags, 99), "ms")
    report("cancelling that run, worst of 10", max([await stop_time(network, long) for _ in range(10)]), "ms")
    await asyncio.sleep(0.05)
    start = time.process_time()
    await asyncio.sleep(1)
    report("CPU time in an idle second", time.process_time() - start, "ms")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["HYBRID_CACHE_DIR"] = folder
        asyncio.run(main())
