"""Memory goes back to the system after a huge request, and everything does after a network is closed."""

import asyncio
import gc
import os
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import hybrid
from executors.native import sweeper
from tests.runtime.support import PATIENCE, begin, floats, heavy
from tests.safety.fences import FencedAllocator
from tests.safety.isolation import MB, isolated, status

LOADS = int(os.environ.get("HYBRID_TEST_LOADS", "1000"))


def layers():
    """Its scratch memory, and each of its outputs, is as large as its input."""
    b, x = begin("n", 64)
    y = heavy(heavy(x))
    return b.build(y=heavy(y), z=y + 1, kept=x[x > 0])


def threads_woken():
    """How often the other threads of this process have gone to sleep."""
    tasks = (task for task in Path("/proc/self/task").iterdir() if int(task.name) != os.getpid())
    lines = (line for task in tasks for line in (task / "status").read_text().splitlines())
    return sorted(line for line in lines if line.startswith("voluntary"))


def after_a_huge_request(is_busy):
    sweeper.PERIOD = 0.05
    network, small = hybrid.load(layers()), {"x": floats(500, 64)}
    expected = network.run_sync(small)["y"]

    def until_it_is_back():
        deadline = time.monotonic() + PATIENCE
        while status("VmRSS") > before + 8 * MB:
            assert time.monotonic() < deadline, f"{(status('VmRSS') - before) // MB} MB stay"
            if is_busy:
                np.testing.assert_array_equal(network.run_sync(small)["y"], expected)
            else:
                time.sleep(0.01)

    # The C library keeps freed blocks of up to 32 MB, and the process keeps dead outputs of up to 64 MB.
    for rows in (300_000, 100_000, 30_000):
        huge = {"x": np.ones((rows, 64), "f")}
        before = status("VmRSS")
        outputs = asyncio.run(network.run(huge)) if is_busy else network.run_sync(huge)
        assert status("VmRSS") > before + 2 * huge["x"].nbytes
        time.sleep(4 * sweeper.PERIOD * (rows == 100_000))  # these outputs die after the last sweep
        del outputs
        until_it_is_back()
    time.sleep(10 * sweeper.PERIOD)
    woken = threads_woken()
    time.sleep(5 * sweeper.PERIOD)
    assert threads_woken() == woken and network.stats().scratch_bytes < MB


@pytest.mark.parametrize("is_busy", [False, True], ids=["idle", "serving small requests"])
def test_memory_comes_back_after_one_huge_request(is_busy):
    isolated(after_a_huge_request, is_busy)


def test_sweeps_leave_steady_runs_their_memory():
    scratch, allocator = hybrid.Scratch(), FencedAllocator()
    network = hybrid.load(layers(), scratch=scratch, allocator=allocator)
    for size in (3000, 1000, 1):
        network.run_sync({"x": floats(size, 64)})
    blocks, sweep = dict(allocator.blocks), scratch._store.sweep
    for rows in (3000, 1000, 2000):
        sweep()
        for size in (rows, 1):
            network.run_sync({"x": floats(size, 64)})
    assert blocks and allocator.blocks.keys() == blocks.keys()
    sweep()
    sweep()
    assert not allocator.blocks and scratch.nbytes == 0


def load_and_close():
    b, x = begin("n", 64)
    graphs = [layers(), b.build(y=heavy(b.python(np.negative, heavy(x), signature="T[...] -> T[...]")))]
    feeds = {"x": floats(2000, 64)}

    async def serve(network):
        async with network:
            await network.run(feeds)

    def cycle(number):
        load = partial(hybrid.load, graphs[number % 2])
        if number % 4 == 0:
            with load(affinity=[*os.sched_getaffinity(0)]) as network:
                network.run_sync(feeds)
        elif number % 4 == 1:
            asyncio.run(serve(load()))
        elif number % 4 == 2:
            load().run_sync(feeds)  # and never closed
        else:
            with load() as network:
                network.submit(feeds).result()

    def usage(cycles):
        for number in range(cycles):
            cycle(number)
        gc.collect()
        mappings = Path("/proc/self/maps").read_text().count("\n")
        return np.array([status("VmRSS") / MB, mappings, len(os.listdir("/proc/self/fd")), status("Threads")])

    before = usage(100)
    grown = usage(LOADS) - before
    print("MB, mappings, descriptors and threads:", before, "and then", grown, "more")
    assert all(grown <= [0.05 * before[0], 20, 0, 2]), grown


def test_nothing_stays_after_a_thousand_loads_and_closes():
    print(isolated(load_and_close))
