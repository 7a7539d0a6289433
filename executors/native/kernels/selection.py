"""Kernels that choose among elements, and the source of random keys."""

from __future__ import annotations

import numpy as np
from attrs import define

from executors.native.kernels.arithmetic import KINDS
from executors.native.kernels.loops import Point, Sweep, effort, traverse
from executors.native.kernels.step import Code
from executors.native.llvm.values import BIT, F32, I32, I64, PTR, U8, U64, Kind, Reg
from executors.native.runtime.words import Words
from executors.native.scalars import Buffer, Scalar, axis_symbol
from executors.native.statements import Axes, Kernel, volume
from graph import dims
from graph.dims import Dim

CHUNK = 8192
KEY_STATE = "key state"


def _keep(values: Reg, mask: Reg, place: Reg) -> Reg:
    """Writes the chosen lanes at `place`, and anything in the rest of a vector. Gives how many were chosen."""
    f = values.f
    if values.lanes == 1:
        f.store(place, values)
        return mask.to(I64)
    if values.lanes > 8 and f.target.lanes == 8:
        halves = [list(range(8)), list(range(8, values.lanes))]
        first = _keep(values.shuffle(halves[0]), mask.shuffle(halves[0]), place)
        return first + _keep(values.shuffle(halves[1]), mask.shuffle(halves[1]), place.at(first, values.kind))
    bits = mask.bits(Kind(f"i{mask.lanes}", mask.lanes)).to(I64)
    if f.target.lanes == values.lanes == 8 and values.kind.bits == 32:
        orders = np.argsort(
            ~np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], 1, bitorder="little"), stable=True
        )
        order = f.load(f.symbol(f.module.constant(orders.astype(np.uint8).tobytes())).at(bits * 8), U8, 8).to(
            I32
        )
        packed = f.call("llvm.x86.avx2.permps", values.bits(F32), order, result=F32, lanes=8)
    else:
        # LLVM aborts on some short vectors for AVX-512, so it sees only whole registers of 32 or 64 bits.
        size = values.kind.size
        stored, count = Kind(f"i{8 * size}", 8 * size), max(values.lanes, f.target.lanes * 4 // max(size, 4))
        data = (values.to(U8) if values.kind == BIT else values.bits(stored)).to(I64 if size == 8 else I32)
        picks = [min(k, values.lanes) for k in range(count)]
        data, chosen = data.shuffle(picks), mask.shuffle(picks, mask.like(0))
        name = f"llvm.experimental.vector.compress.{data.suffix}"
        packed = f.call(name, data, chosen, data.like(0), result=data.kind, lanes=count)
        packed = packed.shuffle(list(range(values.lanes))).to(stored)
    f.store(place, packed)
    return bits.intrinsic("ctpop")


@define(eq=False)
class Compact(Kernel):
    """Moves the chosen values of each chunk to the front of that chunk's place in `kept`, and counts them."""

    size: Dim
    value: Scalar
    mask: Scalar
    kept: Buffer
    counts: Buffer

    def sources(self) -> list[Scalar]:
        return [self.value, self.mask]

    def writes(self) -> list[Buffer]:
        return [self.kept, self.counts]

    @property
    def items(self) -> Dim:
        return dims.ceildiv(self.size, CHUNK)

    @property
    def cycles(self) -> Dim:
        return self.size * (effort(self.sources(), axis_symbol(0)) + 8) // 16

    def emit(self, code: Code, begin: Reg, end: Reg) -> None:
        f, kind = code.f, KINDS[self.value.dtype]
        sweep = Sweep.over(code, axis_symbol(0), self.size, self.sources())
        with f.range(begin, end) as chunk:
            start, count = chunk * CHUNK, f.cell(0)

            def body(point: Point) -> None:
                mask = point.value(self.mask).splat(point.lanes)
                place = code.pointer(self.kept).at(start + count.get(), kind)
                values = point.value(self.value).splat(point.lanes)
                count.set(
                    count.get() + _keep(values, mask if point.mask is None else mask & point.mask, place)
                )

            sweep.run(start, code.dim(self.size).min(start + CHUNK), {}, body)
            Words(code.pointer(self.counts))[chunk] = count.get()


@define(eq=False)
class Join(Kernel):
    """Closes the gaps that `Compact` left, and writes the total after the counts."""

    chunks: Dim
    kept: Buffer
    counts: Buffer

    def writes(self) -> list[Buffer]:
        return [self.kept, self.counts]

    @property
    def items(self) -> Dim:
        return 1

    @property
    def cycles(self) -> Dim:
        return self.kept.size // 8

    def emit(self, code: Code, begin: Reg, end: Reg) -> None:
        f, size, kept = code.f, self.kept.dtype.itemsize, code.pointer(self.kept)
        counts, total = Words(code.pointer(self.counts)), f.cell(0)
        with f.range(0, code.dim(self.chunks)) as chunk:
            f.call(
                "memmove",
                kept.at(total.get() * size),
                kept.at(chunk * CHUNK * size),
                counts[chunk] * size,
                result=PTR,
            )
            total.set(total.get() + counts[chunk])
        counts[code.dim(self.chunks)] = total.get()


@define(eq=False)
class Top(Kernel):
    """The positions of the best `count` of each row, through a heap whose root is the worst of the best so far."""

    rows: Axes
    source: Scalar
    length: Dim
    target: Scalar
    count: Dim
    largest: bool

    def sources(self) -> list[Scalar]:
        return [self.source]

    def writes(self) -> list[Buffer]:
        return [self.target.buffer]

    @property
    def items(self) -> Dim:
        return volume(self.rows) * dims.at_least(self.count, 1)

    @property
    def cycles(self) -> Dim:
        return volume(self.rows) * (self.length // 2 + self.count * 200)

    def _beats(self, a: Reg, b: Reg) -> Reg:
        a, b = (a, b) if self.largest else (b, a)
        return ~(a <= b) & b.eq(b)

    def emit(self, code: Code, begin: Reg, end: Reg) -> None:
        f, kind = code.f, KINDS[self.source.dtype]
        length, count, lanes = code.dim(self.length), code.dim(self.count), f.target.lanes
        with traverse(code, self.rows, begin, end) as (at, _):
            row = code.pointer(self.source.buffer).at(code.dim(self.source.offset, at), kind)
            heap = Words(code.pointer(self.target.buffer).at(code.dim(self.target.offset, at), I64))

            def element(position: Reg, lanes: int = 1) -> Reg:
                return f.load(row.at(position, kind), kind, lanes)

            def worse(i: Reg, j: Reg) -> Reg:
                a, b = element(i), element(j)
                return self._beats(b, a) | (~self._beats(a, b) & (i > j))

            def sink(position: Reg, start: Reg, size: Reg) -> None:
                hole = f.cell(start)
                with f.forever() as proceed:
                    left = hole.get() * 2 + 1
                    proceed(left < size)
                    right = (left + 1).min(size - 1)
                    child = worse(heap[right], heap[left]).select(right, left)
                    proceed(worse(heap[child], position))
                    heap[hole.get()] = heap[child]
                    hole.set(child)
                heap[hole.get()] = position

            with f.range(0, count) as k:
                sink(count - 1 - k, count - 1 - k, count)
            with f.range(count, length, lanes) as start:
                promising = f.cell(f.const(1, BIT))
                with f.when(start + lanes <= length):
                    promising.set(self._beats(element(start, lanes), element(heap[0])).any())
                with f.when(promising.get()), f.range(start, length.min(start + lanes)) as position:
                    with f.when(self._beats(element(position), element(heap[0]))):
                        sink(position, f.const(0), count)
            with f.range(1, count) as k:
                moved, heap[count - k] = heap[count - k], heap[0]
                sink(moved, f.const(0), count - k)


@define(eq=False)
class Draw(Kernel):
    """The next key of the run, by SplitMix64."""

    target: Scalar

    def writes(self) -> list[Buffer]:
        return [self.target.buffer]

    @property
    def items(self) -> Dim:
        return 1

    @property
    def cycles(self) -> Dim:
        return 10

    def emit(self, code: Code, begin: Reg, end: Reg) -> None:
        key = code.f.load(code.word(KEY_STATE), U64) + 0x9E3779B97F4A7C15
        code.f.store(code.word(KEY_STATE), key)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            key = (key ^ key >> shift) * factor
        Point(code).store(self.target, key)
