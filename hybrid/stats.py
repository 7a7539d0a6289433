"""A snapshot of what a network has done."""

from __future__ import annotations

import numpy as np
from attrs import frozen

from hybrid.flights import Flights
from hybrid.scheduler import PlanLinker


@frozen
class Stats:
    runs: int  # that succeeded
    failures: int  # that raised or were cancelled
    in_flight: int
    latency_p50: float | None  # in seconds, of the latest runs that succeeded
    latency_p99: float | None
    compiles: int  # plans built or taken from the cache, the first included
    weight_bytes: int
    scratch_bytes: int  # kept for later runs

    @classmethod
    def of(cls, flights: Flights, linker: PlanLinker) -> Stats:
        seconds = flights.seconds.copy()
        median, tail = np.percentile(seconds, [50, 99]).tolist() if seconds else (None, None)
        ledger, store = linker.ledger, linker.resources and linker.resources.store
        weights, scratch = 0, store.idle_bytes if store else 0
        for scheduler in ledger.linked():
            weights += sum(getattr(data, "nbytes", 0) for data in scheduler.plan.slots)
            for own, idle in (task.memory() for task in scheduler.tasks):
                weights, scratch = weights + own, scratch + idle
        counts = flights.runs, flights.failures, len(flights.active)
        return cls(*counts, median, tail, ledger.compiles, weights, scratch)
