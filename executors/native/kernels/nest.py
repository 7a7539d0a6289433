"""The fused element-wise and reduction loop.

It takes one of three forms. A *map* has no reduction. A *column* reduction runs its vectors along
an axis that it keeps. A *row* kernel reduces its innermost axes, and may have several stages, which
it runs one after the other on each row.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

from attrs import Factory, define, evolve

from executors.native.kernels.arithmetic import COMBINERS, KINDS, apply
from executors.native.kernels.loops import Point, Sweep, effort, literal_factor, nested, perform, traverse
from executors.native.kernels.step import Bindings, Code
from executors.native.llvm.function import Cell
from executors.native.llvm.values import F64, Reg
from executors.native.scalars import THREAD, THREADS, Buffer, Scalar, load, positions, rewriter, substitution
from executors.native.statements import Axes, Kernel, Stage, Store, dense_offset, merge_axes, targets, volume
from graph import dims
from graph.dims import Dim, Symbol
from graph.primitives.reduction import identity

PIECE = Symbol("@piece")
PIECE_SIZE = 2048  # elements of the innermost axis in one item
# Additions into one float before it joins a float64 total, which keeps long sums accurate.
RUN, COLUMN_RUN = 256, 32


class _Totals:
    """An accumulator for each reducing store."""

    def __init__(self, code: Code, stores: Sequence[Store], lanes: int, *, wide: bool = False) -> None:
        self.cells: dict[Store, Cell] = {}
        for store in stores:
            kind = KINDS[store.value.dtype]
            kind = F64 if wide and kind.is_float else kind
            self.cells[store] = code.f.cell(
                code.f.const(identity(store.kind or "", store.value.dtype), kind, lanes)
            )

    def add(self, store: Store, value: Reg, mask: Reg | None = None) -> None:
        cell = self.cells[store]
        old = cell.get()
        new = combine(store, old, value.to(cell.kind))
        cell.set(new if mask is None else mask.select(new, old))

    def folded(self, store: Store) -> Reg:
        return self.cells[store].get().fold(lambda a, b: combine(store, a, b))


def combine(store: Store, a: Reg, b: Reg) -> Reg:
    return apply(COMBINERS[store.kind or ""], a.kind, a, b)


def _unless_empty(code: Code, axes: Axes) -> AbstractContextManager[None]:
    """The loads of an empty tensor may point anywhere, so none may move out of a loop that has no trips."""
    size = volume(axes)
    return nullcontext() if dims.bounds(size)[0] > 0 else code.f.when(code.dim(size).ne(0))


def _is_long(axes: Axes, run: int) -> bool:
    return dims.bounds(volume(axes))[1] > 2 * run


@define(eq=False)
class Nest(Kernel):
    """An `ordered` nest is one item, and visits its points in order. Nothing else reads the `private` buffers."""

    stages: list[Stage]
    ordered: bool = False
    private: set[Buffer] = Factory(set)
    _outer: Axes = ()
    by_rows: bool = False

    @property
    def is_map(self) -> bool:
        return not self.ordered and len(self.stages) == 1 and not self.stages[0].reduced

    @property
    def label(self) -> str:
        kind = "map" if self.is_map else "scatter" if self.ordered else "reduction"
        return f"{kind} {[extent for _, extent in self.stages[0].axes]}"

    def sources(self) -> list[Scalar]:
        return [x for stage in self.stages for x in stage.sources]

    def reads(self) -> list[Buffer]:
        return [buffer for buffer in super().reads() if buffer not in self.private]

    def writes(self) -> list[Buffer]:
        return [buffer for buffer in targets(self.stages) if buffer not in self.private]

    def results(self) -> list[Buffer]:
        """What it writes, less the rows that each thread keeps for itself."""
        return [buffer for buffer in self.writes() if THREADS not in buffer.shape]

    def rows(self) -> Axes | None:
        """The outer axes, if this is a row kernel."""
        found = set()
        for stage in self.stages:
            if stage.reduced:
                outer = stage.axes[: -len(stage.reduced)]
                found.add(outer if stage.reduced.isdisjoint(symbol for symbol, _ in outer) else None)
        return found.pop() if len(found) == 1 else None

    def finish(self) -> None:
        rows = self.rows()
        if rows is not None:
            self._finish_rows(rows)
            return
        (stage,) = self.stages
        kept = tuple(axis for axis in stage.axes if axis[0] not in stage.reduced)
        stage, (kept, reduced) = stage.merged(kept, tuple(axis for axis in stage.axes if axis not in kept))
        if self.is_map and len(kept) > 1 and kept[-1][1] in (2, 3) and dims.bounds(kept[-2][1])[1] > 3:
            kept = (*kept[:-2], kept[-1], kept[-2])
        self.stages = [Stage(kept + reduced, stage.stores, frozenset(symbol for symbol, _ in reduced))]
        self._outer = kept[:-1]
        if kept and not self.ordered and (pieces := dims.ceildiv(kept[-1][1], self._piece_size)) != 1:
            self._outer = (
                (*kept[:-1], (PIECE, pieces)) if isinstance(pieces, int) else ((PIECE, pieces), *kept[:-1])
            )

    def _finish_rows(self, rows: Axes) -> None:
        """A private row that a later stage reads needs room only once for each thread."""
        scratch: dict[Scalar, Scalar] = {}
        for position, stage in enumerate(self.stages):
            inner = stage.axes[len(rows) :]
            later = set(Nest(self.stages[position + 1 :]).reads())
            for store in stage.stores:
                if store.target.buffer in self.private & later and inner and not store.kind:
                    size = dims.ceildiv(volume(inner), 32) * 32
                    buffer = Buffer(store.target.dtype, (THREADS, size))
                    scratch[store.target] = load(buffer, THREAD * size + dense_offset(inner))
        stages = [stage.map(rewriter(scratch.get)) for stage in self.stages]
        self._outer, dropped = merge_axes(rows, list(positions(x for stage in stages for x in stage.scalars)))
        self.by_rows, self.stages = True, []
        for stage in stages:
            joined, _ = stage.map(substitution(dropped)).merged(stage.axes[len(rows) :])
            self.stages.append(evolve(joined, axes=self._outer + joined.axes))

    @property
    def _piece_size(self) -> int:
        return 32 if self.stages[0].reduced else PIECE_SIZE

    @property
    def items(self) -> Dim:
        first = self.stages[0]
        if self.ordered:
            return dims.at_least(volume(first.axes), 1)
        kept = tuple(axis for axis in first.axes if axis[0] not in first.reduced)
        return volume(self._outer) * int(volume(kept) != 0)

    @property
    def stored(self) -> Dim:
        if not self.by_rows:
            return 1
        results = self.results()
        stores = [(stage, s) for stage in self.stages for s in stage.stores if s.target.buffer in results]
        if not stores or any(store.kind and not store.running for _, store in stores):
            return 1
        return sum({volume(stage.axes) for stage, _ in stores})

    @property
    def visited(self) -> Dim:
        return sum({volume(stage.axes) for stage in self.stages if stage.reduced})

    @property
    def cycles(self) -> Dim:
        def cost(stage: Stage) -> Dim:
            each = effort(stage.scalars, stage.axes[-1][0] if stage.axes else None)
            return volume(stage.axes) * (each * 8 if stage.stores[0].running else each) // 16

        return sum(map(cost, self.stages)) + volume(self._outer) * 10 * len(self.stages)

    def emit(self, code: Code, begin: Reg, end: Reg) -> None:
        if self.ordered:
            begin, end = code.f.const(0), code.dim(volume(self._outer))
        with traverse(code, self._outer, begin, end) as (bindings, _):
            if self.by_rows:
                results: dict[Scalar, Reg] = {}
                for stage in self.stages:
                    self._row(code, stage, bindings, results)
            else:
                self._vectors(code, self.stages[0], bindings)

    def _sweep(self, code: Code, stage: Stage, axis: tuple[Symbol, Dim]) -> Sweep:
        return Sweep.over(code, *axis, stage.scalars, self.writes())

    def _vectors(self, code: Code, stage: Stage, bindings: Bindings) -> None:
        kept = stage.axes[: len(stage.axes) - len(stage.reduced)]

        def body(point: Point) -> None:
            if stage.reduced:
                self._columns(point, stage)
            else:
                perform(point, stage.stores, self.private)

        if not kept:
            body(Point(code, bindings, written=frozenset(self.writes())))
            return
        sweep, (axis, extent) = self._sweep(code, stage, kept[-1]), kept[-1]
        if self.ordered and any(axis in arg.symbols for arg in stage.stores[0].target.args):
            sweep.lanes = 1  # two lanes might update one element
        start, stop = code.f.const(0), code.dim(extent)
        if PIECE in bindings:
            start = bindings[PIECE] * self._piece_size
            stop = stop.min(start + self._piece_size)
        sweep.run(start, stop, bindings, body, multiple=literal_factor(extent))

    def _columns(self, point: Point, stage: Stage) -> None:
        code, reduced = point.code, stage.axes[-len(stage.reduced) :]
        long = not stage.stores[0].running and _is_long(reduced, COLUMN_RUN)
        long = long and any(store.kind == "sum" for store in stage.stores)
        (axis, extent), totals = reduced[-1], _Totals(code, stage.stores, point.lanes, wide=long)

        def run(bindings: Bindings, start: Reg, stop: Reg, into: _Totals) -> None:
            with code.f.range(start, stop) as index:
                here = evolve(point, bindings={**bindings, axis: index}, values={})
                for store in stage.stores:
                    into.add(store, here.value(store.value))
                    if store.running:
                        here.store(store.target, into.cells[store].get())

        with _unless_empty(code, reduced), nested(code, reduced[:-1], point.bindings) as bindings:
            length = code.dim(extent)
            if not long:
                run(bindings, code.f.const(0), length, totals)
            else:
                with code.f.range(0, length, COLUMN_RUN) as start:
                    partial = _Totals(code, stage.stores, point.lanes)
                    run(bindings, start, length.min(start + COLUMN_RUN), partial)
                    for store in stage.stores:
                        totals.add(store, partial.cells[store].get())
        for store in stage.stores:
            if not store.running:
                point.store(store.target, totals.cells[store].get().to(KINDS[store.value.dtype]))

    def _row(self, code: Code, stage: Stage, outer: Bindings, results: dict[Scalar, Reg]) -> None:
        """`results` holds the one value for this row of each earlier store that has no inner axes."""
        f, inner = code.f, stage.axes[len(self._outer) :]
        once = Point(code, outer, written=frozenset(self.writes()), values=results)
        if not inner:
            perform(once, stage.stores, self.private)
            return
        sweep, (_, extent) = self._sweep(code, stage, inner[-1]), inner[-1]
        reducing, plain = [s for s in stage.stores if s.kind], [s for s in stage.stores if not s.kind]
        running = stage.stores[0].running
        sweep.lanes = 1 if running else sweep.lanes
        span = RUN * sweep.lanes
        long = not running and _is_long(inner, span) and any(store.kind == "sum" for store in reducing)
        totals = _Totals(code, reducing, 1, wide=long)

        def run(bindings: Bindings, start: Reg, stop: Reg) -> None:
            lanes, tail = _Totals(code, reducing, sweep.lanes), _Totals(code, reducing, 1)

            def body(point: Point) -> None:
                perform(point, plain, self.private)
                for store in reducing:
                    (lanes if point.lanes == sweep.lanes else tail).add(
                        store, point.value(store.value), point.mask
                    )
                    if running:
                        point.store(store.target, lanes.cells[store].get())

            sweep.run(start, stop, bindings, body, multiple=literal_factor(extent), values=results)
            for store in reducing:
                total = lanes.folded(store)
                total = total if sweep.masked else combine(store, total, tail.folded(store))
                if long or len(inner) > 1:
                    totals.add(store, total)
                else:
                    totals.cells[store].set(total)

        with _unless_empty(code, inner), nested(code, inner[:-1], outer) as bindings:
            length = code.dim(extent)
            if long:
                with f.range(0, length, span) as start:
                    run(bindings, start, length.min(start + span))
            else:
                run(bindings, f.const(0), length)
        for store in [] if running else reducing:
            total = results[store.target] = totals.folded(store).to(KINDS[store.value.dtype])
            if store.target.buffer not in self.private:
                once.store(store.target, total)
