"""Runs the tasks of a plan as they become ready.

Ready counts and last uses are plain synchronous state. One coroutine drives them for both kinds of
run: in a blocking run no task suspends, so `complete` can step it without an event loop. Under
asyncio a task gets an asyncio task only if it may wait and something else could run meanwhile.
"""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable, Collection, Coroutine, Sequence
from heapq import heappop, heappush
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakSet

from attrs import Factory, define, evolve, frozen

from executors.budget import Budget, default_limit
from executors.protocol import ABORTED, Run, TaskContext, outlast
from graph.dims import Symbol
from graph.errors import ClosedError, GuardFailure, OptionError
from graph.ir import Graph
from graph.types import Type
from hybrid.inputs import fits
from hybrid.model import Plan, Source
from hybrid.options import Options

if TYPE_CHECKING:
    from executors.cuda.memory import GpuResources
    from executors.native.resources import Resources

T = TypeVar("T")


def complete(coroutine: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine that never suspends."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    coroutine.close()
    raise RuntimeError("a task suspended in a blocking run")


class Progress:
    """How far one run of a plan has come. `ready` is a heap of places in `Scheduler.order`."""

    __slots__ = ("awaited", "budget", "readers", "ready", "scheduler", "values")

    def __init__(self, scheduler: Scheduler, arguments: Sequence[Any], budget: Budget) -> None:
        self.scheduler, self.budget = scheduler, budget
        budget.limit = scheduler.max_run_bytes
        self.values = [*arguments, *scheduler.plan.slots[len(arguments) :]]
        self.readers = scheduler.readers.copy()
        self.awaited = scheduler.awaited.copy()
        self.ready = scheduler.first.copy()

    def start(self) -> tuple[int, list[Any]]:
        """Takes a ready task and its inputs, and lets go of those that nothing else will read."""
        index = self.scheduler.order[heappop(self.ready)]
        inputs = []
        for slot in self.scheduler.plan.tasks[index].inputs:
            inputs.append(self.values[slot])
            self.readers[slot] -= 1
            if not self.readers[slot]:
                self.values[slot] = None
        return index, inputs

    def finish(self, index: int, outputs: Sequence[Any]) -> None:
        self.budget.watch(outputs)
        for slot, value in zip(self.scheduler.plan.tasks[index].outputs, outputs, strict=False):
            if self.readers[slot]:
                self.values[slot] = value
        for follower in self.scheduler.followers[index]:
            self.awaited[follower] -= 1
            if not self.awaited[follower]:
                heappush(self.ready, self.scheduler.places[follower])


class _InFlight:
    """The tasks of one run that overlap."""

    def __init__(self) -> None:
        self.indices: dict[asyncio.Task[Sequence[Any]], int] = {}
        self.finished: asyncio.Queue[asyncio.Task[Sequence[Any]]] = asyncio.Queue()

    def start(self, index: int, work: Coroutine[Any, Any, Sequence[Any]]) -> None:
        task = asyncio.create_task(work)
        task.add_done_callback(self.finished.put_nowait)
        self.indices[task] = index

    async def next(self) -> tuple[int, Sequence[Any]]:
        task = await self.finished.get()
        return self.indices.pop(task), task.result()

    async def stop(self) -> None:
        for task in self.indices:
            task.cancel()
        await outlast(self.indices)


def _by_urgency(plan: Plan, followers: Sequence[Sequence[int]]) -> list[int]:
    """By priority, and then as in the plan. A task inherits the priority of those that await it."""
    priorities = [task.priority for task in plan.tasks]
    for index in reversed(range(len(priorities))):
        stated = (priorities[k] for k in (index, *followers[index]))
        priorities[index] = max((priority for priority in stated if priority is not None), default=None)
    return sorted(range(len(priorities)), key=lambda index: -(priorities[index] or 0))


class Scheduler:
    """A plan with its tasks linked. It serves any number of runs at once."""

    def __init__(self, plan: Plan, linker: PlanLinker) -> None:
        self.plan = plan
        self.tasks = [task.work.link(linker) for task in plan.tasks]
        self.readers = plan.readers
        self.awaited = [len(task.after) for task in plan.tasks]
        self.followers: list[list[int]] = [[] for _ in plan.tasks]
        for index, task in enumerate(plan.tasks):
            for earlier in task.after:
                self.followers[earlier].append(index)
        self.order = _by_urgency(plan, self.followers)
        self.places = {index: place for place, index in enumerate(self.order)}
        self.first = [place for place, index in enumerate(self.order) if not self.awaited[index]]
        self.is_serial = linker.options.enable_single_stream
        self.max_run_bytes, self.is_aborted = linker.max_run_bytes, False
        linker.ledger.add(self)

    async def call(self, arguments: Sequence[Any], caller: TaskContext, turn: int = 0) -> list[Any]:
        sizes = caller.sizes.copy()
        self.plan.entry.apply(arguments, sizes)
        return await self.run(arguments, sizes, caller.run, (*caller.place, turn))

    async def run(
        self, arguments: Sequence[Any], sizes: dict[Symbol, int], run: Run, place: tuple[int, ...] = ()
    ) -> list[Any]:
        """The plan's entry must have been applied to `sizes`."""
        progress = Progress(self, arguments, run.budget)
        flying: _InFlight | None = None
        try:
            while not self.is_aborted and (progress.ready or (flying and flying.indices)):
                if flying and not (progress.ready and flying.finished.empty()):
                    progress.finish(*await flying.next())
                    continue
                index, inputs = progress.start()
                task, context = self.tasks[index], TaskContext(run, inputs, sizes, (*place, index))
                if (
                    run.blocking
                    or self.is_serial
                    or not (progress.ready or (flying and flying.indices))
                    or not task.waits(context)
                ):
                    progress.finish(index, await task.run(context))
                else:
                    flying = flying or _InFlight()
                    flying.start(index, task.run(context))
                if run.overdue:
                    await run.pause()
        finally:
            if flying and flying.indices:
                await flying.stop()
        if self.is_aborted:
            raise ClosedError(ABORTED)
        return [progress.values[slot] for slot in self.plan.results]

    def abort(self) -> None:
        self.is_aborted = True
        for task in self.tasks:
            task.abort()

    def close(self) -> None:
        for task in self.tasks:
            task.close()


class _Specialized(Scheduler):
    """The plan of a deferred partition, whose lowering may have given two axes one symbol."""

    async def call(self, arguments: Sequence[Any], caller: TaskContext, turn: int = 0) -> list[Any]:
        if not fits(self.plan.entry.types, arguments, self.plan.entry.symbols):
            raise GuardFailure("axes that were taken to be equal differ")
        return await super().call(arguments, caller, turn)


@define(eq=False)
class Ledger:
    """What one executor has linked."""

    compiles: int = 1
    _is_aborted: bool = False
    _schedulers: WeakSet[Scheduler] = Factory(WeakSet)
    _lock: threading.Lock = Factory(threading.Lock)

    def add(self, scheduler: Scheduler) -> None:
        with self._lock:
            self._schedulers.add(scheduler)
        if self._is_aborted:
            scheduler.abort()

    def abort(self) -> None:
        """Stops every run, also those that wait for a plan."""
        self._is_aborted = True
        for scheduler in self.linked():
            scheduler.abort()

    def linked(self) -> list[Scheduler]:
        with self._lock:
            return list(self._schedulers)


@frozen(eq=False)
class PlanLinker:
    options: Options
    source: Source
    depth: int = 0  # of deferred partitions
    ledger: Ledger = Factory(Ledger)
    resources: Resources | GpuResources | None = None

    @property
    def threads(self) -> int | None:
        return self.options.threads

    @property
    def max_run_bytes(self) -> int:
        return self.options.max_run_bytes or default_limit()

    def link(self, plan: Plan) -> Scheduler:
        return Scheduler(plan, self)

    def function(self, name: str) -> Callable[..., Any]:
        function = dict(self.options.ops)[name].function
        if function is None:
            raise OptionError(f"the model was stored without its function for {name!r}: give it in `ops=`")
        return function

    def specialize(
        self, graph: Graph, types: Sequence[Type], bound: Collection[Symbol], prefix: str, optimistic: bool
    ) -> Scheduler:
        inner = evolve(self, depth=self.depth + 1)

        def build() -> Plan:
            from graph.lower import lower
            from hybrid.planner import GraphPlanner

            settings = self.options.lowering()
            lowered = lower(graph, types, optimistic=optimistic, bound=bound, prefix=prefix, **settings)
            return GraphPlanner.plan_root(lowered, self.options, inner.depth)

        self.ledger.compiles += 1
        key = graph, types, prefix, optimistic, inner.depth
        return _Specialized(self.source.remember(key, self.options, build), inner)
