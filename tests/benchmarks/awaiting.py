"""What `await run` adds to `run_sync`, for each workload.

    python awaiting.py [WORKLOAD or GROUP ...]

The two take short turns on one network, since the machine drifts by more than the difference.
"""

import asyncio
import statistics
import sys
import time

import numpy as np
from workloads import WORKLOADS

import hybrid

TURNS, TURN_SECONDS = 25, 0.04


async def turn(network, requests, awaits):
    """The median microseconds for a request. The first pass only warms up."""
    passes, deadline = [], time.perf_counter() + TURN_SECONDS
    while len(passes) < 2 or time.perf_counter() < deadline:
        start = time.perf_counter()
        for feeds in requests:
            await network.run(feeds) if awaits else network.run_sync(feeds)
        passes.append((time.perf_counter() - start) / len(requests) * 1e6)
    return statistics.median(passes[1:])


async def main(names):
    print(f"{'':14}{'run_sync µs':>12}{'added µs':>10}{'share':>8}")
    for workload in WORKLOADS:
        if not names or {workload.name, workload.group} & names:
            requests = workload.requests(np.random.default_rng(0))
            with hybrid.load(workload.model(), threads=2) as network:
                pairs = [[await turn(network, requests, awaits) for awaits in (0, 1)] for _ in range(TURNS)]
            blocking, added = (
                statistics.median(a for a, _ in pairs),
                statistics.median(b - a for a, b in pairs),
            )
            print(f"{workload.name:14}{blocking:12.0f}{added:10.0f}{added / blocking:8.1%}", flush=True)


if __name__ == "__main__":
    asyncio.run(main(set(sys.argv[1:])))
