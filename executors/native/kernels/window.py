"""The direct window, behind depthwise convolution and pooling.

Vectors run along the channels. Several neighbouring outputs are computed together, so that each
input is loaded once for all the taps that see it.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from attrs import define

from executors.native.kernels.arithmetic import COMBINERS, KINDS, apply
from executors.native.kernels.blocked import Blocked
from executors.native.kernels.contraction import inside
from executors.native.kernels.loops import Point, Sweep, literal_factor, nested, traverse
from executors.native.kernels.step import Bindings, Code
from executors.native.llvm.values import Reg
from executors.native.scalars import Scalar
from executors.native.statements import Axes, dense_offset, volume
from executors.native.target import Target
from graph import dims
from graph.dims import Dim, Symbol
from graph.primitives.reduction import identity

CHANNEL, GROUP = Symbol("@channel"), Symbol("@group")
BLOCK_CHANNELS = 256
MAX_UNROLLED_TAPS = 11


@define(eq=False)
class Window(Blocked):
    """`result[rows, channel]` combines `source`, times `filters` if there are any, over the taps.

    Both load the first channel, and the others follow it in memory. A tap that breaks one of `limits` is left out.
    """

    target: Target
    kind: str
    source: Scalar
    filters: Scalar | None
    rows: Axes
    taps: Axes
    limits: Sequence[tuple[Dim, Dim]]
    channels: Dim

    @property
    def width(self) -> Dim:
        return self.channels

    @property
    def label(self) -> str:
        return f"window [{volume(self.rows)}, {volume(self.taps)}, {self.width}]"

    def operands(self) -> list[Scalar]:
        return [self.source, *([self.filters] if self.filters else [])]

    @property
    def _along(self) -> tuple[Symbol, Dim]:
        return self.rows[-1] if self.rows else (Symbol("@only"), 1)

    @property
    def _together(self) -> int:
        length = self._along[1]
        return -(-length // -(-length // 8)) if isinstance(length, int) and length else 8

    @property
    def _groups(self) -> Axes:
        return (*self.rows[:-1], (GROUP, dims.ceildiv(self._along[1], self._together)))

    @property
    def items(self) -> Dim:
        return volume(self._groups)

    @property
    def cycles(self) -> Dim:
        return self.result.size * volume(self.taps) // self.target.lanes + self.epilogue_cycles

    def emit(self, code: Code, begin: Reg, end: Reg) -> None:
        f, (axis, length), count = code.f, self._along, self._together
        last = self.taps[-1:] if self.taps and dims.bounds(self.taps[-1][1])[1] <= MAX_UNROLLED_TAPS else ()
        # For each distinct input: the outputs that use it, each with its tap, and the limits that it must keep.
        uses: dict[tuple[Dim, tuple[tuple[Dim, Dim], ...]], list[tuple[int, dict[Symbol, Dim]]]] = {}
        moving = {axis, *(symbol for symbol, _ in last)}
        near = [limit for limit in self.limits if not moving.isdisjoint(dims.symbols_in(limit))]
        for output in range(count):
            for tap in [{symbol: k} for symbol, size in last for k in range(dims.bounds(size)[1])] or [{}]:
                shift: dict[Symbol, Dim] = {axis: axis + output, **tap}
                limits = tuple((dims.substitute(place, shift), size) for place, size in near)
                uses.setdefault((dims.substitute(self.source.offset, shift), limits), []).append(
                    (output, dict(tap))
                )
        inputs = [
            (offset, (*limits, (axis + used[0][0], length)), used) for (offset, limits), used in uses.items()
        ]
        stride = min(BLOCK_CHANNELS, -(-dims.bounds(self.channels)[1] // 16) * 16)
        sums, channels = f.reserve(count * stride * self.result.dtype.itemsize), code.dim(self.channels)
        sweep = Sweep(code, CHANNEL, self.target.lanes * 4 // max(self.result.dtype.itemsize, 4), masked=True)
        plan = _Plan(
            self,
            self.taps[: len(self.taps) - len(last)],
            [limit for limit in self.limits if limit not in near],
            inputs,
        )
        with traverse(code, self._groups, begin, end) as (position, _):
            at = {**position, axis: position[GROUP] * count}
            interior = inside(code, [limit for _, limits, _ in inputs for limit in limits], at)
            with f.range(0, channels, stride) as start:
                stop = channels.min(start + stride)

                def compute(*, checked: bool) -> None:
                    def body(point: Point) -> None:
                        for output, total in enumerate(plan.totals(point, count, checked=checked)):
                            f.store(
                                sums.at(point.bindings[CHANNEL] - start + output * stride, total.kind), total
                            )

                    sweep.run(start, stop, at, body, multiple=literal_factor(self.channels))

                f.either(interior, lambda: compute(checked=False), lambda: compute(checked=True))
                rows = (code.dim(length) - at[axis]).min(count)
                self.emit_epilogue(
                    code, sums, stride, code.dim(dense_offset(self.rows), at), rows, start, stop, stride
                )


@define
class _Plan:
    window: Window
    taps: Axes  # those that are loops
    limits: list[tuple[Dim, Dim]]  # those that do not vary among the inputs
    inputs: list[tuple[Dim, tuple[tuple[Dim, Dim], ...], list[tuple[int, dict[Symbol, Dim]]]]]

    def totals(self, point: Point, count: int, *, checked: bool) -> list[Reg]:
        code, f, window = point.code, point.code.f, self.window
        dtype, kind = window.result.dtype, KINDS[window.result.dtype]
        neutral = identity(window.kind, dtype)
        padding = f.symbol(f.module.constant(np.full(64, neutral, dtype).tobytes()))
        cells = [f.cell(f.const(neutral, kind, point.lanes)) for _ in range(count)]

        def address(x: Scalar, offset: Dim, at: Bindings) -> Reg:
            return code.pointer(x.buffer).at(code.dim(offset + CHANNEL, at), kind)

        with nested(code, self.taps, point.bindings) as at, f.when(inside(code, self.limits, at)):
            for offset, limits, used in self.inputs:
                place = address(window.source, offset, at)
                place = inside(code, limits, at).select(place, padding) if checked else place
                value = f.load(place, kind, point.lanes, point.mask)
                for output, tap in used:
                    term = value
                    if window.filters is not None:
                        weights = address(window.filters, dims.substitute(window.filters.offset, tap), at)
                        term = value * f.load(weights, kind, point.lanes, point.mask, pure=True)
                    cells[output].set(apply(COMBINERS[window.kind], kind, cells[output].get(), term))
        return [cell.get() for cell in cells]
