"""What products and windows share: they compute a block of rows and columns on the stack, and then
an epilogue turns that block into the values that are stored."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext

from attrs import define, field

from executors.native.kernels.arithmetic import KINDS
from executors.native.kernels.loops import Point, Sweep, effort, literal_factor, perform, traverse, unflatten
from executors.native.kernels.step import Code
from executors.native.llvm.values import Reg
from executors.native.scalars import Buffer, Scalar, axis_symbol, coefficient, load, loads, typical
from executors.native.statements import Kernel, Stage, Store, dense_offset, targets, volume
from graph import dims
from graph.dims import Dim

MIN_COLUMNS = 4  # with fewer, the epilogue's vectors would be nearly empty


@define(eq=False)
class Blocked(Kernel):
    """`result` is a dense matrix of `width` columns. It is never stored if an epilogue takes its place."""

    result: Buffer
    private: set[Buffer] = field(factory=set, init=False)  # results that only the epilogue reads
    scratch: Buffer | None = field(default=None, init=False)
    _epilogue: Stage | None = field(default=None, init=False)

    @property
    def width(self) -> Dim:
        raise NotImplementedError

    @property
    def stored(self) -> Dim:
        return self.result.size

    def operands(self) -> list[Scalar]:
        raise NotImplementedError

    def sources(self) -> list[Scalar]:
        return [*self.operands(), *(self._epilogue.sources if self._epilogue else ())]

    def reads(self) -> list[Buffer]:
        return [b for b in super().reads() if b is not self.result and b not in self.private]

    def results(self) -> list[Buffer]:
        stored = targets([self._epilogue]) if self._epilogue else [self.result]
        return [buffer for buffer in stored if buffer not in self.private]

    def writes(self) -> list[Buffer]:
        return [*self.results(), *([self.scratch] if self.scratch else [])]

    def share_epilogue(self, other: Blocked) -> None:
        self._epilogue, self.private, self.origin = other._epilogue, other.private, other.origin
        self.finish()

    def attach(self, stage: Stage) -> bool:
        """Takes over a map, if that reads each element of the result once and can follow its columns."""
        seen = [x for x in loads(stage.sources) if x.buffer is self.result]
        if (
            self._epilogue
            or len(seen) != 1
            or not seen[0].is_view
            or dims.bounds(self.width)[1] < MIN_COLUMNS
        ):
            return False
        steps = {symbol: coefficient(seen[0].offset, symbol) for symbol, _ in stage.axes}
        axes = tuple(
            sorted(stage.axes, key=lambda axis: -typical(step) if (step := steps[axis[0]]) is not None else 0)
        )
        cut = next((k for k in range(len(axes)) if volume(axes[k:]) == self.width), None)
        if cut is None or dense_offset(axes) != seen[0].offset or volume(axes) != self.result.size:
            return False
        joined, (_, columns) = stage.merged(axes[:cut], axes[cut:])
        if len(columns) == 1:
            self._epilogue = joined
        return len(columns) == 1

    @property
    def epilogue(self) -> Stage:
        if self._epilogue is not None:
            return self._epilogue
        axes = (axis_symbol(1), self.result.size // self.width), (axis_symbol(0), self.width)
        place = load(self.result, dense_offset(axes))
        return Stage(axes, (Store(place, place),))

    @property
    def epilogue_cycles(self) -> Dim:
        return self.result.size * effort(self.epilogue.scalars, self.epilogue.axes[-1][0]) // 16

    def _reader(
        self, code: Code, block: Reg, stride: int, row: Reg, start: Reg
    ) -> Callable[[Point, Reg], Reg]:
        """Gives the results at a column, in one row of a block."""
        kind = KINDS[self.result.dtype]
        line = block.at(row * stride - start, kind)
        return lambda point, column: code.f.load(line.at(column, kind), kind, point.lanes, point.mask)

    def emit_epilogue(
        self,
        code: Code,
        block: Reg,
        stride: int,
        row: Reg,
        rows: Reg | None,
        start: Reg,
        stop: Reg,
        multiple: int,
    ) -> None:
        """`block` holds `rows` rows from `row`, or just that one, and the columns from `start` to `stop`."""
        stage = self.epilogue
        (taken,) = (x for x in loads(stage.sources) if x.buffer is self.result)
        sweep, axes = Sweep.over(code, *stage.axes[-1], stage.scalars), stage.axes[:-1]
        with (
            nullcontext((unflatten(code, axes, row), row))
            if rows is None
            else traverse(code, axes, row, row + rows) as (bindings, flat)
        ):
            read = self._reader(code, block, stride, flat - row, start)

            def body(point: Point) -> None:
                point.values[taken] = read(point, point.bindings[sweep.axis])
                perform(point, stage.stores, self.private)

            sweep.run(
                start,
                stop,
                bindings,
                body,
                multiple=min(literal_factor(multiple), literal_factor(self.width)),
            )
