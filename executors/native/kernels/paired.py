"""A contraction that makes two multiplications in the place of three, for processors with adders to spare.

Winograd's inner product gives `x0*w0 + x1*w1` as `(x0 + w1) * (x1 + w0)`, less two cross terms of which one
belongs to the row and one to the column. With every third step left plain, adders and multipliers are equally busy.

Adding inputs to weights is accurate only if they are of one size. The weights are balanced beforehand, and each row
is copied with the norm of a column. All factors are powers of two, so scaling rounds nothing. A row that is not
finite, or that a few elements dominate, is multiplied plainly. No row affects another.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from attrs import define, evolve, field

from executors.native.kernels.balance import LANES, NORM, STEPS, Balanced
from executors.native.kernels.contraction import Contraction, Multiply
from executors.native.kernels.loops import Point
from executors.native.kernels.panel import multiplier
from executors.native.kernels.step import Code
from executors.native.kernels.tile import LINE, Tile
from executors.native.llvm.function import Function, Module
from executors.native.llvm.values import F32, I32, I64, PTR, Operand, Reg
from executors.native.scalars import THREADS, Buffer, Scalar, load, typical
from executors.native.statements import volume
from graph.dims import Dim, bounds
from graph.types import FLOAT32, Array

MIN_DEPTH, MIN_COLUMNS, MIN_WEIGHTS = (
    64,
    64,
    96 * 96,
)  # below these, copying the rows costs what pairing saves
MIN_ROWS = 4  # fewer wait for the weights to arrive, however they are multiplied
MIN_SPREAD = 6  # of (sum of magnitudes)² / sum of squares, which counts the elements that matter
BLOCK_BYTES = 256 << 10
# The words that precede each copied row. `PLACE` is its row among the sums, where the paired ones come first.
PLACE, FACTOR, CROSS_TERM, IS_PAIRED = range(4)
HEADER = LINE // 4


def pays(tile: Tile, rows: Dim, depth: int, columns: int) -> bool:
    large = depth >= MIN_DEPTH and columns >= MIN_COLUMNS and depth * columns >= MIN_WEIGHTS
    return large and bounds(rows)[1] >= MIN_ROWS and tile.target.spare_adders and tile.dtype == FLOAT32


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
        self.scratch = Buffer(FLOAT32, (THREADS, self._widened_size + self._block_rows * self._stride))

    @property
    def _widened_size(self) -> int:
        return 0 if self.tile == self.tile.widened else self._steps * self.tile.columns

    @property
    def _length(self) -> int:
        return typical(self.depth) * self._tap_count

    @property
    def _steps(self) -> int:
        return self._length + -self._length % STEPS

    @property
    def _stride(self) -> int:
        """An odd number of cache lines, to spread the rows over the cache's sets."""
        return (1 + -(-self._steps // HEADER) | 1) * HEADER

    @property
    def _block_rows(self) -> int:
        return min(super()._block_rows, max(BLOCK_BYTES // (4 * self._length) // 24 * 24, 48))

    @property
    def cycles(self) -> Dim:
        saved = self.panels * self.tile.vectors * self._length // 7
        return super().cycles + (self._length // 4 + 30 - saved) * volume(self.rows) + saved

    def _copies(self, code: Code) -> Reg:
        return self._own_scratch(code).at(self._widened_size, F32)

    def _multiplying(self, code: Code, table: Reg, rows: Reg, zeros: Reg) -> Multiply:
        # Widening in registers needs the adders too, so it goes with plain products.
        f, least = code.f, MIN_ROWS if self.tile == self.tile.widened else self.tile.direct_rows + 1
        shape = typical(self.depth), self._tap_count, self._stride, least
        copier = f.module.shared(("copier", shape), partial(_write_copier, f.module, *shape))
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
        f, header = code.f, self._copies(code).at(row * self._stride, F32)
        read = super()._reader(code, block, stride, f.load(header.at(PLACE, I32), I32).to(I64), start)
        factor, cross, is_paired = (f.load(header.at(k, F32), F32) for k in (FACTOR, CROSS_TERM, IS_PAIRED))
        factors = code.pointer(self.factors).at(2 * self._length, F32)

        def restored(point: Point, column: Reg) -> Reg:
            scale, other = (
                f.load(factors.at(column + shift, F32), F32, point.lanes, point.mask)
                for shift in (0, typical(self.columns))
            )
            return (read(point, column) - (other * is_paired + cross)) * (factor * scale)

        return restored


def _write_copier(module: Module, depth: int, taps: int, stride: int, least: int) -> Function:
    """`(table, rows, factors, copies, order)` lists the copies in `order`, and gives how many are to be paired."""
    f, lanes = Function(module, [PTR, I64, PTR, PTR, PTR], "i64"), LANES
    table, rows, factors, copies, order = f.args
    vectors = -(-(depth * taps + -(depth * taps) % STEPS) // lanes)
    zero = f.const(0, F32, lanes)

    def each_vector(count: int, visit: Callable[[Reg, int], None]) -> None:
        """Gives the first element and the number of each vector modulo three, to keep three sums."""
        with f.range(0, count // STEPS * STEPS * lanes, STEPS * lanes) as start:
            for k in range(STEPS):
                visit(start + k * lanes, k)
        for k in range(count - count % STEPS, count):
            visit(f.const(k * lanes), k % STEPS)

    def total(parts: Sequence[Reg]) -> Reg:
        return sum(parts[1:], parts[0]).fold(Reg.__add__)

    paired = f.cell(0)
    with f.range(0, rows) as row:
        header = copies.at(row * stride, F32)
        copy = header.at(HEADER, F32)
        sizes, squares = ([f.cell(zero) for _ in range(STEPS)] for _ in range(2))
        for last in range(depth * taps // lanes, vectors):
            f.store(copy.at(last * lanes, F32), zero)
        with f.range(0, taps) as tap:
            source = f.load(table.at(row * taps + tap, PTR), PTR)

            def gather(at: Reg, k: int, mask: Reg | None = None) -> None:
                x = f.load(source.at(at, F32), F32, lanes, mask)
                factor = factors.at(tap * depth + at, F32)
                picks = f.load(factor.at(depth * taps, I32), I32, lanes, mask)
                x = f.call("llvm.x86.avx512.permvar.sf.512", x, picks, result=F32, lanes=lanes)
                x = x if mask is None else mask.select(x, 0)
                x *= f.load(factor, F32, lanes, mask)
                f.store(copy.at(tap * depth + at, F32), x, mask)
                sizes[k].set(sizes[k].get() + abs(x))
                squares[k].set(squares[k].get() + x * x)

            each_vector(depth // lanes, gather)
            if left := depth % lanes:
                gather(f.const(depth - left), 0, f.vector(range(lanes), I32) < left)
        size, square = (total([cell.get() for cell in cells]) for cells in (sizes, squares))
        is_paired = (size * size > square * MIN_SPREAD) & (square > 2.0**-100) & (rows >= least)
        place = is_paired.select(paired.get(), rows - 1 - (row - paired.get()))
        paired.set(paired.get() + is_paired.to(I64))
        f.store(order.at(place, PTR), copy)
        half = ((square.bits(I32) >> 23 & 0xFF) - 127) >> 1  # the pairs hold two thirds of the squares
        f.store(header.at(PLACE, I32), place.to(I32))
        f.store(header.at(FACTOR, I32), (127 - NORM + half) << 23)
        f.store(header.at(IS_PAIRED, F32), is_paired.to(F32))
    # A loop of its own, so that it need not wait for each row's sums.
    with f.range(0, rows) as row:
        header = copies.at(row * stride, F32)
        scale = ((254 << 23) - f.load(header.at(FACTOR, I32), I32)).bits(F32)
        before, products = f.cell(zero), [f.cell(zero) for _ in range(STEPS)]

        def rescale(at: Reg, k: int) -> None:
            x = f.load(header.at(HEADER + at, F32), F32, lanes) * scale
            f.store(header.at(HEADER + at, F32), x)
            products[k].set(
                products[k].get() + x * before.get().shuffle(list(range(lanes - 1, 2 * lanes - 1)), x)
            )
            before.set(x)

        each_vector(vectors, rescale)
        seconds = (f.vector([(k * lanes + j) % STEPS for j in range(lanes)], I32).eq(1) for k in range(STEPS))
        cross = total([second.select(cell.get(), 0) for second, cell in zip(seconds, products, strict=True)])
        f.store(header.at(CROSS_TERM, F32), f.load(header.at(IS_PAIRED, F32), F32).ne(0).select(cross, 0))
    f.ret(paired.get())
    return f
