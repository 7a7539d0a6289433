"""A contraction that makes two multiplications in the place of three, for processors with adders to spare.

Winograd's inner product gives `x0*w0 + x1*w1` as `(x0 + w1) * (x1 + w0)`, less two cross terms of which one
belongs to the row and one to the column. With every third step left plain, adders and multipliers are equally busy.

Adding inputs to weights is accurate only if they are of one size. The weights are balanced beforehand, and each row
is copied with the norm of a column. A row that is not finite, or that a few elements dominate, is multiplied plainly
and scaled by powers of two alone, which round nothing. No row affects another.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from attrs import define, evolve, field

from executors.native.kernels.balance import LANES, Balanced
from executors.native.kernels.contraction import Contraction, Multiply
from executors.native.kernels.loops import Point
from executors.native.kernels.panel import multiplier
from executors.native.kernels.row_copies import CROSS_TERM, FACTOR, IS_PAIRED, PLACE, RowCopier
from executors.native.kernels.step import Code
from executors.native.kernels.tile import Tile
from executors.native.llvm.values import F32, I32, I64, PTR, Operand, Reg
from executors.native.scalars import THREADS, Buffer, Scalar, literal, load
from executors.native.statements import volume
from graph.dims import Dim, bounds, minimum
from graph.types import FLOAT32, Array

# Below these, copying the rows costs what pairing saves.
MIN_DEPTH, MIN_COLUMNS, MIN_WEIGHTS = 96, 64, 96 * 96
MIN_PADDED_WEIGHTS = (
    256 * 256
)  # small windows often see padding alone, which only the plain contraction skips
BLOCK_BYTES = 256 << 10


def pays(kernel: Contraction, depth: int, columns: int, most_results: float) -> bool:
    """`most_results` is over all the products with these weights, which agree so as to share one copy."""
    tile, least = kernel.tile, MIN_PADDED_WEIGHTS if kernel.limits else MIN_WEIGHTS
    large = depth >= MIN_DEPTH and columns >= MIN_COLUMNS and depth * columns >= least
    tall = bounds(volume(kernel.rows))[1] > tile.rows or most_results > tile.rows * columns
    return large and tall and kernel.groups == 1 and tile.target.spare_adders and tile.dtype == FLOAT32


def paired_tile(tile: Tile, columns: int) -> Tile:
    """A step of a pair needs twice the registers for weights, so the tile is smaller."""
    vectors = min((3, 2), key=lambda count: -columns % (count * tile.lanes))
    return evolve(tile, rows=6 if vectors == 3 else 8, vectors=vectors)


def factor_table(weights: Balanced, depth: int) -> Array:
    """Each step's factor, then its lane in the vector that it comes from, each column's factor and its cross term."""
    lanes = (weights.order % depth % LANES).astype(np.int32).view(FLOAT32)
    return np.concatenate([weights.by_step, lanes, weights.by_column, weights.cross_terms])


@define(eq=False)
class PairedContraction(Contraction):
    """`packed` holds a balanced matrix, and `factors` its `factor_table`. It has one group."""

    factors: Buffer = field(kw_only=True)

    @property
    def label(self) -> str:
        return f"{super().label}, paired"

    def operands(self) -> list[Scalar]:
        return [*super().operands(), load(self.factors, 0)]

    def finish(self) -> None:
        self.scratch = Buffer(FLOAT32, (THREADS, self._widened_size + self._block_rows * self._copier.stride))

    @property
    def _widened_size(self) -> int:
        return 0 if self.tile == self.tile.widened else self._steps * self.tile.columns

    @property
    def _length(self) -> int:
        return literal(self.depth) * self._tap_count

    @property
    def _copier(self) -> RowCopier:
        """A single tile waits for its weights however it multiplies. Widening in registers needs the adders too."""
        few = self.tile.rows if self.tile == self.tile.widened else self.tile.direct_rows
        return RowCopier(literal(self.depth), self._tap_count, few + 1)

    @property
    def _steps(self) -> int:
        return self._copier.steps

    @property
    def _block_rows(self) -> int:
        return min(super()._block_rows, max(BLOCK_BYTES // (4 * self._length) // 24 * 24, 48))

    @property
    def cycles(self) -> Dim:
        saved = self.panels * self.tile.vectors * self._length // 7
        return super().cycles + (self._copy_cycles - saved) * volume(self.rows) + saved

    @property
    def _copy_cycles(self) -> int:
        return self._length // 4 + 30

    @property
    def setup_cycles(self) -> Dim:
        return self._copy_cycles * minimum(volume(self.rows), self._block_rows)

    def _copies(self, code: Code) -> Reg:
        return self._own_scratch(code).at(self._widened_size, F32)

    def _multiplying(self, code: Code, table: Reg, rows: Reg, zeros: Reg) -> Multiply:
        f, copier = code.f, self._copier.function(code.f.module)
        order = f.reserve(self._block_rows * 8)
        paired = f.call(
            copier, table, rows, code.pointer(self.factors), self._copies(code), order, result=I64
        )

        def multiply(tile: Tile, panel: Reg, following: Reg, sums: Reg, stride: int) -> None:
            parts: Sequence[tuple[Tile, Operand, Reg]] = (
                (evolve(tile, paired=True), 0, paired),
                (tile, paired, rows - paired),
            )
            for each, first, count in parts[tile != tile.widened :]:
                with f.when(count > 0):
                    function, place = multiplier(f.module, each, has_taps=False), sums.at(first * stride, F32)
                    f.call(
                        function, order.at(first, PTR), count, self._steps, panel, following, place, stride
                    )

        return multiply

    def _reader(
        self, code: Code, block: Reg, stride: int, row: Reg, start: Reg
    ) -> Callable[[Point, Reg], Reg]:
        f, header = code.f, self._copies(code).at(row * self._copier.stride, F32)
        read = super()._reader(code, block, stride, f.load(header.at(PLACE, I32), I32).to(I64), start)
        factor, cross, is_paired = (f.load(header.at(k, F32), F32) for k in (FACTOR, CROSS_TERM, IS_PAIRED))
        factors = code.pointer(self.factors).at(2 * self._length, F32)

        def restored(point: Point, column: Reg) -> Reg:
            scale, other = (
                f.load(factors.at(column + shift, F32), F32, point.lanes, point.mask)
                for shift in (0, literal(self.columns))
            )
            return (read(point, column) - (other * is_paired + cross)) * (factor * scale)

        return restored
