"""Dense convolution with fewer products, a block of patches at a time so that nothing leaves the cache.

A patch mixes neighbouring inputs, so a huge or infinite one would spoil results that never see it. The
kernel therefore runs only after `guard` has found the input to be of even magnitude.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

from attrs import define, frozen

from executors.native.kernels.blocked import Blocked
from executors.native.kernels.contraction import even_share, inside
from executors.native.kernels.loops import nested, traverse
from executors.native.kernels.panel import multiplier
from executors.native.kernels.step import Bindings, Code
from executors.native.kernels.tile import LINE, Tile
from executors.native.kernels.toom_cook import Filtering, separably
from executors.native.llvm.function import Function, Module
from executors.native.llvm.values import F32, I64, PTR, Reg
from executors.native.scalars import THREAD, THREADS, Buffer, Scalar, load, typical
from executors.native.statements import Axes, Block, dense_offset, volume
from graph import dims
from graph.dims import Dim, Symbol

EVEN = Symbol("@even", 0, 1)
IMAGE, SEGMENT = Symbol("@image"), Symbol("@segment")
BLOCK_BYTES = 128 << 10  # of transformed inputs
CACHED_BYTES = 1 << 20
SUMS_BYTES = 32 << 10


@frozen
class Axis:
    """A spatial axis. With dilation, a patch takes every `gap`th position, and `gap` patches interleave.

    A long filter is cut into `segments`, which count as more channels.
    """

    number: int
    filtering: Filtering
    segments: int
    gap: int
    before: Dim
    inputs: Dim
    outputs: Dim

    def symbol(self, role: str) -> Symbol:
        return Symbol(f"@{role}{self.number}")

    @property
    def patches(self) -> Axes:
        spans = dims.ceildiv(self.outputs, self.filtering.outputs * self.gap)
        return ((self.symbol("span"), spans), *([(self.symbol("phase"), self.gap)] if self.gap > 1 else []))

    @property
    def output(self) -> Dim:
        """The position of member `@member` of a patch."""
        first = self.symbol("span") * self.filtering.outputs + self.symbol("member")
        return first * self.gap + (self.symbol("phase") if self.gap > 1 else 0)

    @property
    def input(self) -> Dim:
        segment = SEGMENT * self.filtering.taps * self.gap if self.segments > 1 else 0
        return self.output + segment - self.before


@define(eq=False)
class Winograd(Blocked):
    """`source` loads the first channel at `IMAGE` and each axis's `input`. A panel of `packed` holds every point."""

    tile: Tile
    source: Scalar
    packed: Buffer
    images: Dim
    axes: Sequence[Axis]
    channels: int
    columns: int
    guard: Block  # binds `EVEN`

    @property
    def _segments(self) -> int:
        return max(axis.segments for axis in self.axes)

    @property
    def depth(self) -> int:
        return self.channels * self._segments

    @property
    def width(self) -> Dim:
        return self.columns

    @property
    def label(self) -> str:
        return f"winograd [{self.result.size // self.columns}, {self._points} x {self.depth}, {self.columns}]"

    def operands(self) -> list[Scalar]:
        return [self.source, load(self.packed, 0)]

    def finish(self) -> None:
        self.scratch = Buffer(self.tile.dtype, (THREADS, self._points, self._plane))

    @property
    def _points(self) -> int:
        return math.prod(axis.filtering.points for axis in self.axes)

    @property
    def _patches(self) -> Axes:
        return ((IMAGE, self.images), *(each for axis in self.axes for each in axis.patches))

    @property
    def _block(self) -> int:
        """Patches in a block."""
        wanted = min(max(BLOCK_BYTES // (self._points * self.depth * 4), 12), 48)
        return -(-wanted // self.tile.rows) * self.tile.rows

    @property
    def _plane(self) -> int:
        """Elements for one point of a block, in an odd number of cache lines to spread over the cache's sets."""
        return (-(-self._block * self.depth * 4 // LINE) | 1) * LINE // 4

    @property
    def _blocks(self) -> Dim:
        return dims.ceildiv(volume(self._patches), self._block)

    @property
    def _panels(self) -> int:
        return -(-self.columns // self.tile.columns)

    @property
    def items(self) -> Dim:
        return self._blocks * self._panels

    @property
    def cycles(self) -> Dim:
        patches, lanes = volume(self._patches), self.tile.lanes
        fetch = 4 if typical(self.packed.size) * 4 < CACHED_BYTES else 12  # in patches, to read the weights
        products = (patches + fetch) * self.depth * self._panels * self.tile.vectors // 2
        return (
            self._points * (products + patches * (4 * (self.depth + self.columns) // lanes + 4))
            + self.epilogue_cycles
        )

    def emit(self, code: Code, begin: Reg, end: Reg) -> None:
        f, tile, points, block = code.f, self.tile, self._points, self._block
        assert self.scratch is not None
        together = min(max(SUMS_BYTES // (points * block * tile.columns * 4), 1), self._panels)
        stride = together * tile.columns
        sums_plane = block * stride + LINE // 4
        sums, table = f.reserve(points * sums_plane * 4), f.reserve(points * block * 8)
        planes = code.pointer(self.scratch).at(code.dim(THREAD) * (points * self._plane), F32)
        with f.range(0, points) as point, f.range(0, block) as row:
            f.store(
                table.at(point * block + row, PTR), planes.at(point * self._plane + row * self.depth, F32)
            )
        size = self.depth * tile.step_bytes
        position = f.cell(begin)
        with f.forever() as proceed:
            item = position.get()
            proceed(item < end)
            number, first = item // self._panels, item % self._panels
            last = (first + (end - item)).min(self._panels)
            position.set(item + (last - first))
            patch, count = even_share(code, volume(self._patches), tile.rows, self._blocks, number)
            stop = patch + count
            with traverse(code, self._patches, patch, stop) as (at, flat), f.range(0, self._segments) as k:
                place = planes.at((flat - patch) * self.depth + k * self.channels, F32)
                self._transform_input(code, {**at, SEGMENT: k}, place)
            with f.range(first, last, together) as start:
                limit = last.min(start + together)
                with f.range(start, limit) as index, f.range(0, points) as point:
                    panel = code.pointer(self.packed).at((index * points + point) * size)
                    place = sums.at(point * sums_plane + (index - start) * tile.columns, F32)
                    rows = table.at(point * block, PTR), count
                    multiply = multiplier(f.module, tile, has_taps=False)
                    f.call(multiply, *rows, self.depth, panel, panel.at(size), place, stride)
                span = start * tile.columns, (limit * tile.columns).min(self.columns)
                with traverse(code, self._patches, patch, stop) as (at, flat):
                    self._finish_patch(
                        code, at, sums.at((flat - patch) * stride, F32), sums_plane, stride, *span
                    )

    def _members(self, size: str) -> Axes:
        return tuple((axis.symbol("member"), getattr(axis.filtering, size)) for axis in self.axes)

    def _transform_input(self, code: Code, at: Bindings, place: Reg) -> None:
        f, members = code.f, self._members("points")
        table, zeros = f.reserve(self._points * 8), f.symbol(f.module.constant(bytes(self.channels * 4)))
        with nested(code, members, at) as here:
            address = code.pointer(self.source.buffer).at(code.dim(self.source.offset, here), F32)
            present = inside(code, [(axis.input, axis.inputs) for axis in self.axes], here)
            f.store(table.at(code.dim(dense_offset(members), here), PTR), present.select(address, zeros))
        filterings = tuple(axis.filtering for axis in self.axes)
        function = f.module.shared(("inputs", filterings), partial(_input_function, f.module, filterings))
        f.call(function, table, self.channels, place, self._plane)

    def _finish_patch(
        self, code: Code, at: Bindings, sums: Reg, plane: int, stride: int, start: Reg, stop: Reg
    ) -> None:
        f, members = code.f, self._members("outputs")
        results = f.reserve(math.prod(axis.filtering.outputs for axis in self.axes) * stride * 4)
        filterings = tuple(axis.filtering for axis in self.axes)
        function = f.module.shared(("results", filterings), partial(_result_function, f.module, filterings))
        f.call(function, sums, plane, stop - start, results, stride)
        row: Dim = IMAGE
        for axis in self.axes:
            row = row * axis.outputs + axis.output
        with (
            nested(code, members, at) as here,
            f.when(inside(code, [(a.output, a.outputs) for a in self.axes], here)),
        ):
            line = results.at(code.dim(dense_offset(members) * stride, here), F32)
            self.emit_epilogue(code, line, stride, code.dim(row, here), None, start, stop, self.tile.columns)


def _input_function(module: Module, filterings: Sequence[Filtering]) -> Function:
    """`(table of addresses, channels, place, elements between points)`. The last vector overlaps the one before."""
    f, lanes = Function(module, [PTR, I64, PTR, I64]), module.target.lanes
    table, depth, place, plane = f.args
    with f.range(0, depth, lanes) as start:
        channel = start.min(depth - lanes)

        def read(k: int) -> Reg:
            return f.load(f.load(table.at(k, PTR), PTR).at(channel, F32), F32, lanes)

        address = place.at(channel, F32)
        for value in separably(
            [each.inputs for each in filterings], [each.points for each in filterings], read
        ):
            f.store(address, value)
            address = address.at(plane, F32)
    return f


def _result_function(module: Module, filterings: Sequence[Filtering]) -> Function:
    """`(sums, elements between points, columns, place, elements between results)`"""
    f, lanes = Function(module, [PTR, I64, I64, PTR, I64]), module.target.lanes
    sums, plane, columns, place, stride = f.args
    with f.range(0, columns, lanes) as column:
        source, address = f.cell(sums.at(column, F32)), place.at(column, F32)

        def read(k: int) -> Reg:
            here = source.get()
            source.set(here.at(plane, F32))
            return f.load(here, F32, lanes)

        values = separably([each.results for each in filterings], [each.points for each in filterings], read)
        for value in values:
            f.store(address, value)
            address = address.at(stride, F32)
    return f
