"""Makes the results of a plan the caller's own."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from executors.budget import Blame, Budget
from executors.protocol import Run
from hybrid.model import Plan
from hybrid.partition import NATIVE, ON_GPU
from hybrid.scheduler import Scheduler


async def hand_over(scheduler: Scheduler, results: list[Any], run: Run) -> list[Any]:
    if scheduler.plan.is_one_region:
        return results
    return await run.compute(partial(_unshared, scheduler.plan, results, run.budget), results)


def _unshared(plan: Plan, results: Sequence[Any], budget: Budget) -> list[Any]:
    """Copies each result that may share memory with an input, a constant or another result."""
    fresh = {slot for task in plan.tasks if task.executor in (NATIVE, *ON_GPU) for slot in task.outputs}
    owned = []
    for slot, value in zip(plan.results, results, strict=True):
        try:
            owned.append(value if slot in fresh else _owned(value, budget))
        except MemoryError:
            with Blame(_producer(plan, slot)):
                raise
        fresh.discard(slot)
    return owned


def _owned(value: Any, budget: Budget) -> Any:
    if isinstance(value, list):
        return [_owned(item, budget) for item in value]
    if isinstance(value, dict):  # an item of ZipMap's result
        return dict(value)
    if value is None:
        return None
    budget.admit(value.nbytes)
    budget.held += value.nbytes
    return np.array(value, order="C")


def _producer(plan: Plan, slot: int) -> object:
    nodes = [node for task in plan.tasks if slot in task.outputs for node in task.nodes]
    return plan.nodes[nodes[-1]].origin if nodes else "the model's boundary"
