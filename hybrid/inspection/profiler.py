"""Times a model by running a copy of its plan in which every task is wrapped. The plan itself has no hooks.

A first run, which is not timed, warms the caches and counts the FLOPs. Tasks run one at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from time import perf_counter
from typing import Any

from attrs import Factory, define, evolve, frozen

from executors.compiled import RegionTask
from executors.host import Kernel
from executors.native.region import Region
from executors.protocol import Linker, Task, TaskContext, Work
from graph import dims
from graph.analysis import costs
from graph.errors import OptionError
from graph.ir import Constant, Graph, Node, Origin, Result
from graph.types import Array, type_of
from hybrid.executor import HybridModelExecutor
from hybrid.inspection.profiles import Profile, Tally
from hybrid.model import HybridModel, Plan, Source, Variant
from hybrid.options import Options


def profile(model: HybridModel, feeds: Mapping[str, Any], *, runs: int, threads: int | None) -> Profile:
    if not isinstance(runs, int) or runs < 1:
        raise OptionError(f"runs must be an integer of at least 1, not {runs!r}")
    clock = _Clock(Tally("run", "", "run"))
    executor = HybridModelExecutor(clock.wrap_model(model), threads=threads, enable_single_stream=True)
    try:
        executor.run_sync(feeds)
        clock.is_timing = True
        for _ in range(runs):
            start = perf_counter()
            executor.run_sync(feeds)
            clock.current.add(perf_counter() - start)
            clock.settle()
    finally:
        executor.close()
    return Profile(model, clock.current, runs, clock.sizes)


@define(eq=False)
class _Clock:
    current: Tally
    is_timing: bool = False
    sizes: dict[str, int] = Factory(dict)  # the last that each symbol had
    later: list[Callable[[], None]] = Factory(list)  # sums that would add to the time of a task

    def settle(self) -> None:
        for work in self.later:
            work()
        self.later.clear()

    def wrap_model(self, model: HybridModel) -> HybridModel:
        return evolve(model, plan=self.wrap(model.plan), source=_Source(model.source, self))

    def wrap(self, plan: Plan) -> Plan:
        tasks = (
            evolve(
                task, work=_Timed(task.work, task.executor, [plan.nodes[k].origin for k in task.nodes], self)
            )
            for task in plan.tasks
        )
        return evolve(plan, tasks=tuple(tasks))


@frozen
class _Source:
    """Wraps the plans that are built only once a request needs them."""

    inner: Source
    clock: _Clock

    def graph(self) -> Graph:
        return self.inner.graph()

    def build(self, options: Options, variant: Variant) -> HybridModel:
        return self.clock.wrap_model(self.inner.build(options, variant))

    def remember(self, key: object, options: Options, build: Callable[[], Plan]) -> Plan:
        return self.clock.wrap(self.inner.remember(key, options, build))


@frozen
class _Linker:
    """Wraps the plans of subgraphs."""

    inner: Linker
    clock: _Clock

    def link(self, plan: Plan) -> Any:
        return self.inner.link(self.clock.wrap(plan))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)


@frozen(eq=False)
class _Timed(Work):
    inner: Work
    executor: str
    origins: Sequence[Origin]
    clock: _Clock

    def link(self, linker: Linker) -> Task:
        task = self.inner.link(_Linker(linker, self.clock))
        if isinstance(task, RegionTask):
            region: Any = _MeasuredRegion(task.region, self.clock)
            task = evolve(task, region=region)
        return _TimedTask(self, task)


@frozen(eq=False)
class _TimedTask(Task):
    work: _Timed
    inner: Task
    is_bare = False  # so that no request goes straight to the region

    async def run(self, context: TaskContext) -> Sequence[Any]:
        work, clock = self.work, self.work.clock
        outer = clock.current
        if (tally := outer.parts.get(self)) is None:
            name = work.inner.op.name if isinstance(work.inner, Kernel) else type(work.inner).__name__.lower()
            tally = outer.parts[self] = Tally("task", work.executor, name, dict.fromkeys(work.origins, 0))
        clock.current, start = tally, perf_counter()
        try:
            outputs = await self.inner.run(context)
        finally:
            clock.current = outer
        if clock.is_timing:
            tally.add(perf_counter() - start)
            return outputs
        clock.sizes.update((symbol.name, size) for symbol, size in context.sizes.items())
        if isinstance(work.inner, Kernel):
            node = Node(work.inner.op, tuple(map(Constant.of, context.inputs)), work.inner.attributes)
            node.outputs = tuple(Result("", type_of(data), node) for data in outputs)
            tally.work[work.inner.origin] += dims.evaluate(costs.flops(node), context.sizes)
        return outputs

    def close(self) -> None:
        self.inner.close()


@frozen(eq=False)
class _MeasuredRegion:
    inner: Region
    clock: _Clock

    def run_sync(self, arrays: tuple[Any, ...], held: int) -> tuple[Array, ...] | None:
        outputs, counts, sizes = self.inner.measure(arrays)
        task = self.clock.current
        if self.clock.is_timing:
            self.clock.later.append(lambda: self._add_times(task, counts))
        elif outputs is not None:
            self.clock.sizes.update((symbol.name, size) for symbol, size in sizes.items())
            for position in counts[:, 1].nonzero()[0].tolist():
                tally = self._tally(task, position)
                for origin, flops in self.inner.program.sites[position].work:
                    if dims.symbols_in(flops) <= sizes.keys():
                        tally.work[origin] += dims.evaluate(flops, sizes) * int(counts[position, 1])
        return outputs

    async def run(self, arrays: tuple[Any, ...], held: int) -> tuple[Array, ...] | None:
        return self.run_sync(arrays, held)

    def _tally(self, task: Tally, position: int) -> Tally:
        if position not in task.parts:
            site = self.inner.program.sites[position]
            origins = [origin for origin, _ in site.work] or [site.origin]
            task.parts[position] = Tally("kernel", task.executor, site.kernel, dict.fromkeys(origins, 0))
        return task.parts[position]

    def _add_times(self, task: Tally, counts: Array) -> None:
        for position, (nanoseconds, launches) in enumerate(counts.tolist()):
            if launches:
                self._tally(task, position).add(nanoseconds / 1e9, launches)

    def close(self) -> None:
        self.inner.close()
