"""A product, a row kernel on its result and a second product, run together on each block of rows.

That is attention in any spelling. The scores then need room for one block on each thread, and stay in cache.
"""

from __future__ import annotations

from attrs import Factory, define

from executors.native.kernels.arithmetic import KINDS
from executors.native.kernels.contraction import Contraction
from executors.native.kernels.nest import Nest
from executors.native.kernels.step import Code
from executors.native.llvm.values import Reg
from executors.native.scalars import THREAD, THREADS, Buffer, loads
from executors.native.statements import Kernel, Stage, dense_offset, volume
from graph.dims import Dim

BLOCK_ROWS, UNIT = 48, 24


def _is_dense_in(stage: Stage, buffer: Buffer) -> bool:
    offsets = {x.offset for x in loads(stage.scalars) if x.buffer is buffer and x.is_view}
    moved = any(x.buffer is buffer and not x.is_view for x in loads(stage.scalars))
    return (
        not moved
        and offsets <= {dense_offset(stage.axes)}
        and (not offsets or volume(stage.axes) == buffer.size)
    )


@define(eq=False)
class Attention(Kernel):
    first: Contraction
    middle: Nest
    second: Contraction
    _scratch: dict[Buffer, Buffer] = Factory(dict)

    @classmethod
    def of(cls, first: Contraction, middle: Nest, second: Contraction) -> Attention | None:
        """The kernels are finished, and nothing else uses what passes between them."""
        (scores,), weights, rows = first.results(), second.left.buffer, volume(first.batch + first.rows)
        plain = all(k.packed is None and not k.taps and k.groups == 1 for k in (first, second))
        fits = (
            plain
            and volume(first.rows) == volume(second.rows)
            and volume(first.batch) == volume(second.batch)
            and first.width == second.depth
            and middle.by_rows
            and middle.items == rows
            and scores.size == weights.size == rows * first.width
            and second.left.offset == dense_offset(second.batch + second.rows) * second.depth
            and _is_dense_in(first.epilogue, scores)
            and all(_is_dense_in(stage, buffer) for stage in middle.stages for buffer in (scores, weights))
            and all(x.buffer is not weights for x in loads([second.right, *second.epilogue.sources]))
        )
        if not fits:
            return None
        for product in (first, second):
            product.blocking = BLOCK_ROWS, UNIT
            product.finish()
        scratch = {b: Buffer(b.dtype, (THREADS, BLOCK_ROWS, first.width)) for b in (scores, weights)}
        early = Nest(middle.stages[:-1]).writes()
        if (
            scores.dtype == weights.dtype
            and weights not in early
            and scores not in Nest(middle.stages[-1:]).reads()
        ):
            scratch[weights] = scratch[scores]
        return cls(first, middle, second, scratch, origin=second.origin)

    @property
    def stored(self) -> Dim:
        return self.second.stored

    @property
    def _parts(self) -> tuple[Kernel, ...]:
        return self.first, self.middle, self.second

    @property
    def label(self) -> str:
        return self.first.label.replace("contraction", "attention")

    def reads(self) -> list[Buffer]:
        return [buffer for part in self._parts for buffer in part.reads() if buffer not in self._scratch]

    def writes(self) -> list[Buffer]:
        return [self._scratch.get(buffer, buffer) for part in self._parts for buffer in part.writes()]

    @property
    def items(self) -> Dim:
        return volume(self.first.batch) * self.first.row_blocks

    @property
    def cycles(self) -> Dim:
        return sum(part.cycles for part in self._parts)

    def emit(self, code: Code, begin: Reg, end: Reg) -> None:
        f, blocks = code.f, code.dim(self.first.row_blocks)
        with f.range(begin, end) as item:
            row, rows = self.first.row_range(code, item % blocks)
            row += item // blocks * code.dim(volume(self.first.rows))
            shift = (code.dim(THREAD) * BLOCK_ROWS - row) * code.dim(self.first.width)
            code.redirected = {
                b: code.pointer(own).at(shift, KINDS[b.dtype]) for b, own in self._scratch.items()
            }
            panels, more = code.dim(self.first.panels), code.dim(self.second.panels)
            stale = item.eq(begin) | (item % blocks).eq(0)
            self.first.emit(code, item * panels, (item + 1) * panels, stale)
            self.middle.emit(code, row, row + rows)
            self.second.emit(code, item * more, (item + 1) * more, stale)
