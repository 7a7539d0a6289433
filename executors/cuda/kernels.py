"""What a nest becomes on the GPU, and the product that goes to cuBLAS.

Both kinds of generated kernel take their geometry from the launch, so one text serves every size.
"""

from __future__ import annotations

from contextlib import nullcontext
from itertools import accumulate

from attrs import Factory, define

from executors.cuda.code import KernelCode, Thread
from executors.cuda.program import Grid
from executors.native.kernels.arithmetic import KINDS
from executors.native.kernels.loops import nested, perform, unflatten
from executors.native.kernels.nest import combine
from executors.native.kernels.step import Bindings
from executors.native.llvm.function import Cell
from executors.native.llvm.values import F32, F64, I64, U64, Reg
from executors.native.scalars import Buffer, Scalar
from executors.native.statements import Axes, Kernel, Stage, Store, targets, volume
from graph import dims
from graph.dims import Dim, Symbol
from graph.primitives.reduction import identity

PART = Symbol("@part")
WARP = 32
RUN = 64  # additions into one float32 before it joins a float64 total
LONG = 16384  # elements of a reduction, below which no thread's sum needs that


@define(eq=False)
class Threaded(Kernel):
    """Stages whose first axes are the `outer` ones, and are independent. The `unstored` buffers need no memory."""

    outer: Axes
    stages: list[Stage]
    grid: Grid
    unstored: set[Buffer] = Factory(set)

    @property
    def label(self) -> str:
        return f"{type(self).__name__.lower()} {[extent for _, extent in self.stages[0].axes]}"

    def sources(self) -> list[Scalar]:
        return [x for stage in self.stages for x in stage.sources]

    def reads(self) -> list[Buffer]:
        return [buffer for buffer in super().reads() if buffer not in self.unstored]

    def writes(self) -> list[Buffer]:
        return [buffer for buffer in targets(self.stages) if buffer not in self.unstored]

    def inner(self, stage: Stage) -> Axes:
        return stage.axes[len(self.outer) :]

    @property
    def items(self) -> Dim:
        return volume(self.outer)

    @property
    def length(self) -> Dim:
        """The elements that the threads of one item share."""
        return 1

    def thread(self, code: KernelCode, bindings: Bindings, values: dict[Scalar, Reg]) -> Thread:
        return Thread(code, bindings, written=frozenset(self.writes()), values=values)

    def write(self, code: KernelCode) -> None:
        raise NotImplementedError


def _start(code: KernelCode, store: Store) -> Cell:
    dtype = store.value.dtype
    return code.f.cell(code.f.const(identity(store.kind or "", dtype), KINDS[dtype]))


@define(eq=False)
class Map(Threaded):
    """A thread for each item. It visits the inner axes in order, as scatters and running sums need."""

    ordered: bool = False  # a scatter, which alone writes elements that have been written before

    @property
    def items(self) -> Dim:
        return volume(self.outer) * dims.at_least(volume(self.inner(self.stages[0])), 1)

    def write(self, code: KernelCode, first: Dim = 0) -> None:
        """`first` is the thread of the launch that takes its first item."""
        (stage,), thread = self.stages, code.place("ctaid.x") * code.place("ntid.x") + code.place("tid.x")
        item = thread - code.size(first)
        with code.f.when(item.bits(U64) < code.size(self.items).bits(U64)):
            totals = {store: _start(code, store) for store in stage.stores if store.running}
            with nested(code, self.inner(stage), unflatten(code, self.outer, item)) as bindings:
                point = self.thread(code, bindings, {})
                perform(point, [store for store in stage.stores if not store.running], self.unstored)
                for store, total in totals.items():
                    total.set(combine(store, total.get(), point.value(store.value)))
                    if store.target.buffer not in self.unstored:
                        point.store(store.target, total.get())


@define(eq=False)
class Bundle(Kernel):
    """Maps that do not depend on each other, in one launch. Each has whole warps to itself."""

    maps: list[Map]
    grid: Grid = Grid.POINTS
    length: Dim = 1

    @property
    def label(self) -> str:
        return " and ".join(each.label for each in self.maps)

    def reads(self) -> list[Buffer]:
        return [buffer for each in self.maps for buffer in each.reads()]

    def writes(self) -> list[Buffer]:
        return [buffer for each in self.maps for buffer in each.writes()]

    def _starts(self) -> list[Dim]:
        rooms = (dims.ceildiv(each.items, WARP) * WARP for each in self.maps)
        return list(accumulate(rooms, initial=0))

    @property
    def items(self) -> Dim:
        return self._starts()[-2] + self.maps[-1].items

    def write(self, code: KernelCode) -> None:
        for each, first in zip(self.maps, self._starts(), strict=False):
            each.write(code, first)


@define(eq=False)
class Reduction(Threaded):
    """A power of two of *lanes* share each item, and combine what they found in shared memory.

    Threads beyond the last item repeat it, so that all reach every barrier. With several `parts`, the
    first outer axis is `PART`, and each part takes its share of the inner axes.
    """

    parts: Dim = 1

    @property
    def length(self) -> Dim:
        return dims.ceildiv(dims.maximum(*(volume(self.inner(stage)) for stage in self.stages)), self.parts)

    def _lanes(self, code: KernelCode) -> tuple[Reg, Reg]:
        """This thread's lane, and how many there are."""
        axis = "x" if self.grid == Grid.ROWS else "y"
        return code.place(f"tid.{axis}"), code.place(f"ntid.{axis}")

    def write(self, code: KernelCode) -> None:
        axis = "y" if self.grid == Grid.ROWS else "x"
        item = code.place("ctaid.x") * code.place(f"ntid.{axis}") + code.place(f"tid.{axis}")
        outer = unflatten(code, self.outer, item.min(code.dim(self.items) - 1))
        results: dict[Scalar, Reg] = {}  # of the stores that have one value for the item
        for position, stage in enumerate(self.stages):
            once, finished = self.thread(code, outer, results), list(stage.stores)
            if self.inner(stage):
                totals = self._sweep(code, stage, outer, results)
                finished = list(totals)
                results.update({s.target: self._across_lanes(code, s, total) for s, total in totals.items()})
                if not totals and position + 1 < len(self.stages):
                    code.barrier()  # other lanes may read what this one stored
            else:
                perform(once, stage.stores, targets([stage]))
            with code.f.when(self._lanes(code)[0].eq(0)):
                for store in finished:
                    if store.target.buffer not in self.unstored:
                        once.store(store.target, results[store.target])

    def _sweep(
        self, code: KernelCode, stage: Stage, outer: Bindings, results: dict[Scalar, Reg]
    ) -> dict[Store, Reg]:
        """Visits this lane's share of the inner axes, and gives its total for each reducing store."""
        f, inner, (lane, lanes) = code.f, self.inner(stage), self._lanes(code)
        first, step = outer.get(PART, 0) * lanes + lane, code.dim(self.parts) * lanes
        stop, totals = code.dim(volume(inner)), {s: _start(code, s) for s in stage.stores if s.kind}
        sums = [s for s, cell in totals.items() if (s.kind, cell.kind) == ("sum", F32)]
        wide = {s: f.cell(f.const(0, F64)) for s in sums if dims.bounds(volume(inner))[1] > LONG}
        with f.when(first < stop):  # the loads of an empty tensor may point anywhere
            with f.range(first, stop, step * RUN) if wide else nullcontext(first) as start:
                with f.range(start, stop.min(start + step * RUN) if wide else stop, step) as flat:
                    point = self.thread(code, {**outer, **unflatten(code, inner, flat)}, dict(results))
                    perform(point, [store for store in stage.stores if not store.kind], self.unstored)
                    for store, total in totals.items():
                        total.set(combine(store, total.get(), point.value(store.value)))
                for store, total in wide.items():
                    total.set(total.get() + totals[store].get().to(F64))
                    totals[store].set(0)
        return {store: wide.get(store, total).get().to(total.kind) for store, total in totals.items()}

    def _across_lanes(self, code: KernelCode, store: Store, total: Reg) -> Reg:
        f, kind, (lane, lanes) = code.f, total.kind, self._lanes(code)
        own = code.shared().at(code.place("tid.y") * code.place("ntid.x") + code.place("tid.x"), I64)
        apart = 1 if self.grid == Grid.ROWS else code.place("ntid.x")
        f.store(own, total)
        code.barrier()
        distance = f.cell(lanes >> 1)
        with f.forever() as proceed:
            half = distance.get()
            proceed(half > 0)
            with f.when(lane < half):
                f.store(own, combine(store, f.load(own, kind), f.load(own.at(half * apart, I64), kind)))
            code.barrier()  # last, so that the lanes have met again before they go round
            distance.set(half >> 1)
        result = f.load(own.at(-lane * apart, I64), kind)
        code.barrier()
        return result


@define(eq=False)
class Product(Kernel):
    """`result[leading, column]` sums `left` times `right` over the depth. All three are plain views."""

    left: Scalar
    right: Scalar
    result: Buffer
    leading: Axes
    depth: tuple[Symbol, Dim]
    columns: tuple[Symbol, Dim]

    @property
    def label(self) -> str:
        return f"cuBLAS product [{volume(self.leading)}, {self.depth[1]}, {self.columns[1]}]"

    def sources(self) -> list[Scalar]:
        return [self.left, self.right]

    def writes(self) -> list[Buffer]:
        return [self.result]
