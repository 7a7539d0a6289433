"""The one contraction, behind matrix products and convolutions.

An item is one panel of columns for one block of rows. A thread takes neighbouring panels together,
so that it fills the table of row addresses once and runs the epilogue along whole cache lines.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import product
from typing import TYPE_CHECKING, Any

from attrs import define

from executors.native.kernels.arithmetic import KINDS
from executors.native.kernels.blocked import Blocked
from executors.native.kernels.loops import Point, nested, transposed, traverse, unflatten
from executors.native.kernels.panel import multiplier, widener
from executors.native.kernels.step import Bindings, Code
from executors.native.kernels.tile import Tile
from executors.native.llvm.values import BIT, I32, PTR, U64, Reg
from executors.native.scalars import (
    THREAD,
    THREADS,
    Buffer,
    Scalar,
    axis_symbol,
    coefficient,
    literal,
    load,
    loads,
    typical,
)
from executors.native.statements import Axes, dense_offset, volume
from graph import dims
from graph.dims import Dim, Symbol

if TYPE_CHECKING:
    from executors.native.kernels.winograd import Winograd

BLOCK_BYTES = 160 << 10  # of the left operand in one block of rows, which should stay in the L2 cache
MIN_BLOCK_ROWS = 72
BLOCK_COLUMNS = 64
MAX_TABLE = 4096
MAX_UNROLLED_TAPS = 12
COLUMN = axis_symbol(0)
# Multiplies a block of rows: takes the tile, the panel, the next panel, the sums and their stride.
Multiply = Callable[[Tile, Reg, Reg, Reg, int], None]


def inside(code: Code, limits: Sequence[tuple[Dim, Dim]], bindings: Bindings) -> Reg:
    """Whether each position is within its size."""
    result = code.f.const(1, BIT)
    for position, size in limits:
        result &= code.dim(position, bindings).bits(U64) < code.dim(size).bits(U64)
    return result


def even_share(code: Code, total: Dim, unit: int, shares: Dim, share: Reg) -> tuple[Reg, Reg]:
    """The start and length of one of several nearly equal shares, each starting at a multiple of `unit`."""
    units, count = code.dim(dims.ceildiv(total, unit)), code.dim(shares).max(1)
    start = share * units // count * unit
    return start, code.dim(total).min((share + 1) * units // count * unit) - start


@define(eq=False)
class Contraction(Blocked):
    """`result[batch, rows, group, column]` sums `left` times `right` over the taps and the depth.

    `left` loads the first element of a row for one tap, and the depth follows it in memory, group after
    group. A tap that breaks one of `limits` reads zeros. `right` is written in the batch, the taps,
    `step` and `COLUMN`. It is packed panel by panel as the kernel runs, unless `packed` holds it all.
    """

    tile: Tile
    left: Scalar
    right: Scalar
    batch: Axes
    rows: Axes
    taps: Axes
    depth: Dim
    step: Symbol
    columns: Dim
    groups: int = 1
    limits: Sequence[tuple[Dim, Dim]] = ()
    packed: Buffer | None = None
    shortcut: Winograd | None = None  # another way to the same result, which pays at some sizes
    blocking: tuple[int, int] | None = (
        None  # the most rows in a block, and the multiple at which blocks start
    )

    @property
    def width(self) -> Dim:
        return self.columns * self.groups

    @property
    def label(self) -> str:
        return (
            f"contraction [{volume(self.batch + self.rows)}, {volume(self.taps) * self.depth}, {self.width}]"
        )

    def operands(self) -> list[Scalar]:
        return [self.left, self.right if self.packed is None else load(self.packed, 0)]

    def finish(self) -> None:
        if self.packed is None or self.tile != self.tile.widened:
            panels = self.panels if self.blocking else 1
            shape = THREADS, panels, self._tap_count, self.depth, self.tile.columns
            self.scratch = Buffer(self.tile.dtype, shape)

    @property
    def _tap_count(self) -> int:
        return literal(volume(self.taps))

    @property
    def _block_rows(self) -> int:
        if self.blocking:
            return self.blocking[0]
        reach = max(typical(self.depth), 1) * min(self._tap_count, 3) * self.left.dtype.itemsize
        wanted = min(
            max(BLOCK_BYTES // reach, MIN_BLOCK_ROWS),
            96 if self.packed else 144,
            MAX_TABLE // self._tap_count,
        )
        return max(wanted // self.tile.rows, 1) * self.tile.rows

    @property
    def row_blocks(self) -> Dim:
        return dims.ceildiv(volume(self.rows), self._block_rows)

    @property
    def panels(self) -> Dim:
        return dims.ceildiv(self.columns, self.tile.columns)

    @property
    def items(self) -> Dim:
        return volume(self.batch) * self.row_blocks * self.groups * self.panels

    @property
    def cycles(self) -> Dim:
        tile = self.tile
        vectors = volume(self.batch) * self.groups * self.panels * tile.vectors * self._tap_count * self.depth
        return vectors * (volume(self.rows) + 3) // (2 * tile.group) + self.epilogue_cycles

    def row_range(self, code: Code, block: Reg) -> tuple[Reg, Reg]:
        """The first row of a block, and how many it has."""
        unit = self.blocking[1] if self.blocking else self.tile.rows
        return even_share(code, volume(self.rows), unit, self.row_blocks, block)

    def emit(self, code: Code, begin: Reg, end: Reg, stale: Reg | None = None) -> None:
        """With `blocking`, a thread keeps every panel that it packs, and packs again only if they are `stale`."""
        f, tile = code.f, self.tile
        together = -(-BLOCK_COLUMNS // tile.columns)
        table = f.reserve(self._block_rows * self._tap_count * 8)
        sums = f.reserve(self._block_rows * together * tile.columns * tile.dtype.itemsize)
        zeros = f.module.constant(bytes(literal(self.depth) * tile.dtype.itemsize)) if self.limits else None
        height, panels, columns = map(code.dim, (volume(self.rows), self.panels, self.columns))
        block, group, panel = Symbol("@block"), Symbol("@group"), Symbol("@panel")
        axes = (*self.batch, (block, self.row_blocks), (group, self.groups), (panel, self.panels))
        position = f.cell(begin)
        with f.forever() as proceed:
            item = position.get()
            proceed(item < end)
            at = unflatten(code, axes, item)
            last = panels.min(at[panel] + (end - item))
            position.set(item + (last - at[panel]))
            row, rows = self.row_range(code, at[block])
            self._fill_table(code, table, at, at[group] * code.dim(self.depth), row, rows, zeros)
            multiply = self._multiplying(code, table, rows, f.symbol(zeros) if zeros else f.const(0, PTR))
            with f.range(at[panel], last, together) as first:
                stop = last.min(first + together)
                with f.range(first, stop) as index:
                    place = sums.at((index - first) * tile.columns, KINDS[tile.dtype])
                    panels_here = self._panel(code, at, at[group], index, stale)
                    self._widening(code, multiply, rows, *panels_here, place, together * tile.columns)
                start, offset = first * tile.columns, at[group] * columns
                flat = code.dim(dense_offset(self.batch), at) * height + row
                span = offset + start, offset + columns.min(stop * tile.columns)
                self.emit_epilogue(code, sums, together * tile.columns, flat, rows, *span, self._aligned_to)

    @property
    def _aligned_to(self) -> int:
        return math.gcd(self.tile.columns, *(scale for _, scale in dims.terms_of(self.columns)))

    def _multiplying(self, code: Code, table: Reg, rows: Reg, zeros: Reg) -> Multiply:
        f, taps = code.f, (self._tap_count, zeros) if self.taps else ()
        steps = code.dim(dims.ceildiv(self.depth, self.tile.group))

        def multiply(tile: Tile, panel: Reg, following: Reg, sums: Reg, stride: int) -> None:
            function = multiplier(f.module, tile, has_taps=bool(taps))
            f.call(function, table, rows, steps, panel, following, sums, stride, *taps)

        return multiply

    def _widening(self, code: Code, multiply: Multiply, rows: Reg, panel: Reg, *rest: Any) -> None:
        """Narrow weights are widened in registers for a few rows, and once into scratch memory for many."""
        f, tile = code.f, self.tile

        def widen_first() -> None:
            place = self._own_scratch(code)
            f.call(widener(f.module, tile), panel, code.dim(self._steps), place)
            multiply(tile.widened, place, *rest)

        few = f.const(1, BIT) if tile == tile.widened else rows <= tile.direct_rows
        f.either(few, lambda: multiply(tile.direct, panel, *rest), widen_first)

    def _own_scratch(self, code: Code) -> Reg:
        assert self.scratch is not None
        share = code.dim(THREAD * dims.product(self.scratch.shape[1:]))
        return code.pointer(self.scratch).at(share, KINDS[self.tile.dtype])

    @property
    def _steps(self) -> Dim:
        """In a panel."""
        return dims.ceildiv(self.depth, self.tile.group) * self._tap_count

    def _panel(self, code: Code, at: Bindings, group: Reg, index: Reg, stale: Reg | None) -> tuple[Reg, Reg]:
        """The address of a panel, and of the one to prefetch."""
        tile = self.tile
        size = code.dim(tile.bytes_for(self._steps))
        if self.packed is not None:
            panel = code.pointer(self.packed).at((group * code.dim(self.panels) + index) * size)
            return panel, panel.at(size)
        assert self.scratch is not None
        kept = code.dim(dims.at_least(self.row_blocks, 2))  # with one block, no panel is used again
        place = code.dim(THREAD) if stale is None else code.dim(THREAD * self.panels) + index * kept
        panel = code.pointer(self.scratch).at(place * size)
        with code.f.when(code.f.const(1, BIT) if stale is None else stale):
            self._pack(code, panel, at, group * code.dim(self.columns), index * tile.columns)
        return panel, panel if stale is None else panel.at(size * kept)

    def _fill_table(
        self, code: Code, table: Reg, at: Bindings, shift: Reg, row: Reg, rows: Reg, zeros: str | None
    ) -> None:
        f, kind = code.f, KINDS[self.left.dtype]
        unrolled = self.taps if self._tap_count <= MAX_UNROLLED_TAPS else ()
        with (
            traverse(code, self.rows, row, row + rows) as (position, flat),
            nested(code, () if unrolled else self.taps, {**at, **position}) as outer,
        ):
            for tap in product(*(range(literal(size)) for _, size in unrolled)):
                fixed: dict[Symbol, Dim] = {symbol: k for (symbol, _), k in zip(unrolled, tap, strict=True)}
                address = code.pointer(self.left.buffer).at(shift, kind)
                address = address.at(code.dim(dims.substitute(self.left.offset, fixed), outer), kind)
                if zeros is not None:
                    limits = [(dims.substitute(place, fixed), size) for place, size in self.limits]
                    address = inside(code, limits, outer).select(address, f.symbol(zeros))
                entry = code.dim(dims.substitute(dense_offset(self.taps), fixed), outer)
                f.store(table.at((flat - row) * self._tap_count, PTR).at(entry, PTR), address)

    def _pack(self, code: Code, panel: Reg, at: Bindings, offset: Reg, start: Reg) -> None:
        f, tile, kind = code.f, self.tile, KINDS[self.tile.dtype]
        steps = (*self.taps, (self.step, self.depth))
        left = code.dim(self.columns) - start
        whole_vectors = isinstance(self.depth, int) and self.depth % tile.lanes == 0
        strides = {coefficient(x.offset, self.step) for x in loads([self.right])} - {0}
        if whole_vectors and not self.taps and strides == {1}:
            self._pack_transposed(code, panel, at, offset + start, left)
            return

        def copy(*, masked: bool) -> None:
            with nested(code, steps, at) as bindings:
                place = panel.at(code.dim(dense_offset(steps), bindings) * tile.columns, kind)
                with f.range(0, tile.columns, tile.lanes) as column:
                    mask = f.vector(range(tile.lanes), I32) < (left - column).to(I32) if masked else None
                    point = Point(
                        code, {**bindings, COLUMN: offset + start + column}, COLUMN, tile.lanes, mask
                    )
                    f.store(place.at(column, kind), point.value(self.right).splat(tile.lanes))

        whole = f.const(1, BIT) if self._aligned_to == tile.columns else left >= tile.columns
        f.either(whole, lambda: copy(masked=False), lambda: copy(masked=True))

    def _pack_transposed(self, code: Code, panel: Reg, at: Bindings, start: Reg, left: Reg) -> None:
        """Each column lies in a line. Those past the last one repeat it."""
        f, tile, kind = code.f, self.tile, KINDS[self.tile.dtype]
        with (
            f.range(0, tile.columns, tile.lanes) as column,
            f.range(0, code.dim(self.depth), tile.lanes) as step,
        ):
            columns = (start + (column + k).min(left - 1) for k in range(tile.lanes))
            points = (
                Point(code, {**at, COLUMN: each, self.step: step}, self.step, tile.lanes) for each in columns
            )
            for k, line in enumerate(
                transposed([point.value(self.right).splat(tile.lanes) for point in points])
            ):
                f.store(panel.at(step * tile.columns + column, kind).at(k * tile.columns, kind), line)
