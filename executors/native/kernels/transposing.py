"""A map whose operand lies across its result, as in a transpose or a change of layout.

Vectors along either one would touch a new cache line for each element of the other. So a band of
the operand is transposed in registers onto the stack, and the map reads that.
"""

from __future__ import annotations

from attrs import define

from executors.native.kernels.arithmetic import KINDS
from executors.native.kernels.loops import Point, Sweep, effort, literal_factor, perform, transposed, traverse
from executors.native.kernels.nest import Nest
from executors.native.kernels.step import Bindings, Code
from executors.native.llvm.values import I32, Reg
from executors.native.scalars import Buffer, Scalar, coefficient, loads
from executors.native.statements import Axes, Kernel, volume
from graph import dims
from graph.dims import Dim, Symbol

BAND, PIECE = Symbol("@band"), Symbol("@piece")
BAND_SIZE, PIECE_SIZE = 32, 128
MIN_EXTENT = 8


@define(eq=False)
class Transposing(Kernel):
    """The loads in `crossed` are contiguous along `across`. The stores are along the last axis."""

    nest: Nest
    across: tuple[Symbol, Dim]
    crossed: list[Scalar]

    @classmethod
    def of(cls, nest: Nest) -> Transposing | None:
        """The nest is finished."""
        stage = nest.stages[0]
        if not nest.is_map or len(stage.axes) < 2 or dims.bounds(stage.axes[-1][1])[1] < MIN_EXTENT:
            return None
        views = [
            x for x in loads(stage.sources) if x.is_view and x.buffer not in {*nest.writes(), *nest.private}
        ]
        strided = [x for x in views if coefficient(x.offset, stage.axes[-1][0]) not in (0, 1, -1, 2)]
        for axis in reversed(stage.axes[:-1]):
            crossed = [x for x in strided if coefficient(x.offset, axis[0]) == 1 and x.dtype.itemsize >= 4]
            if 0 < len(crossed) <= 4 and dims.bounds(axis[1])[1] >= MIN_EXTENT:
                return cls(nest, axis, crossed, origin=nest.origin)
        return None

    @property
    def label(self) -> str:
        return f"transposing {self.nest.label}"

    def reads(self) -> list[Buffer]:
        return self.nest.reads()

    def writes(self) -> list[Buffer]:
        return self.nest.writes()

    @property
    def _outer(self) -> Axes:
        *others, (_, length) = self.nest.stages[0].axes
        blocks = (BAND, dims.ceildiv(self.across[1], BAND_SIZE)), (PIECE, dims.ceildiv(length, PIECE_SIZE))
        return (*(axis for axis in others if axis != self.across), *blocks)

    @property
    def items(self) -> Dim:
        return volume(self._outer)

    @property
    def cycles(self) -> Dim:
        stage = self.nest.stages[0]
        return volume(stage.axes) * (effort(stage.scalars) + 6 * len(self.crossed)) // 16

    def emit(self, code: Code, begin: Reg, end: Reg) -> None:
        f, stage = code.f, self.nest.stages[0]
        (axis, length), (across, height) = stage.axes[-1], self.across
        bands = {x: f.reserve(BAND_SIZE * PIECE_SIZE * x.dtype.itemsize) for x in self.crossed}
        sweep = Sweep.over(code, axis, length, stage.scalars, self.writes(), given=self.crossed)
        with traverse(code, self._outer, begin, end) as (at, _):
            top, start = at[BAND] * BAND_SIZE, at[PIECE] * PIECE_SIZE
            rows, stop = (code.dim(height) - top).min(BAND_SIZE), code.dim(length).min(start + PIECE_SIZE)
            for x, band in bands.items():
                self._fill(code, at, x, band, top, rows, start, stop)
            with f.range(0, rows) as row:

                def body(point: Point) -> None:
                    for x, band in bands.items():
                        place = band.at(row * PIECE_SIZE - start + point.bindings[axis], KINDS[x.dtype])
                        point.values[x] = f.load(place, KINDS[x.dtype], point.lanes, point.mask)
                    perform(point, stage.stores, self.nest.private)

                sweep.run(start, stop, {**at, across: top + row}, body, multiple=literal_factor(length))

    def _fill(
        self, code: Code, at: Bindings, x: Scalar, band: Reg, top: Reg, rows: Reg, start: Reg, stop: Reg
    ) -> None:
        """Columns past the last one repeat it."""
        f, kind, axis, across = code.f, KINDS[x.dtype], self.nest.stages[0].axes[-1][0], self.across[0]
        lanes = min(f.target.lanes, 8) * 4 // x.dtype.itemsize
        with f.range(start, stop, lanes) as column, f.range(0, rows, lanes) as row:
            mask = f.vector(range(lanes), I32) < (rows - row).to(I32)
            places = ({**at, axis: (column + k).min(stop - 1), across: top + row} for k in range(lanes))
            lines = [Point(code, place, across, lanes, mask).value(x) for place in places]
            for k, line in enumerate(transposed(lines)):
                f.store(band.at(row * PIECE_SIZE + column - start, kind).at(k * PIECE_SIZE, kind), line)
