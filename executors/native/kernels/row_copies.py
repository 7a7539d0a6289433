"""Copies the rows of a paired contraction: in the order of its steps, scaled, and with a header before each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from attrs import frozen

from executors.native.kernels.balance import LANES, NORM, STEPS
from executors.native.llvm.function import Cell, Function, Module
from executors.native.llvm.values import F32, I32, I64, PTR, Reg

MIN_SPREAD = 6  # of (sum of magnitudes)² / sum of squares, which counts the elements that matter
# The words of a header. `PLACE` is the row among the sums, where the paired ones come first.
PLACE, FACTOR, CROSS_TERM, IS_PAIRED = range(4)
HEADER = LANES


def _each_vector(f: Function, count: int, visit: Callable[[Reg, int], None]) -> None:
    """Gives the first element of each vector, and its number modulo three."""
    with f.range(0, count // STEPS * STEPS * LANES, STEPS * LANES) as start:
        for k in range(STEPS):
            visit(start + k * LANES, k)
    for k in range(count - count % STEPS, count):
        visit(f.const(k * LANES), k % STEPS)


def _sums(f: Function) -> list[Cell]:
    return [f.cell(f.const(0, F32, LANES)) for _ in range(STEPS)]


def _total(parts: Sequence[Reg]) -> Reg:
    return sum(parts[1:], parts[0]).fold(Reg.__add__)


@frozen
class RowCopier:
    depth: int
    taps: int
    least: int  # rows, for any to be paired

    @property
    def steps(self) -> int:
        return self.depth * self.taps + -(self.depth * self.taps) % STEPS

    @property
    def _vectors(self) -> int:
        return -(-self.steps // LANES)

    @property
    def stride(self) -> int:
        """An odd number of cache lines, to spread the rows over the cache's sets."""
        return (1 + self._vectors | 1) * LANES

    def function(self, module: Module) -> str:
        """`(table, rows, factors, copies, order)` lists the copies by place, and gives how many are paired."""
        return module.shared(self, partial(self._write, module))

    def _write(self, module: Module) -> Function:
        f = Function(module, [PTR, I64, PTR, PTR, PTR], "i64")
        rows, paired = f.args[1], f.cell(0)
        with f.when(rows < self.least):
            with f.range(0, rows) as row:
                self._gather(row, lambda x, k: x * 2.0**-NORM)
                self._describe(row, row, f.const(2.0**NORM, F32), f.const(0, F32))
            f.ret(0)
        with f.range(0, rows) as row:
            is_paired, factor = self._measure(row)
            place = is_paired.select(paired.get(), rows - 1 - (row - paired.get()))
            paired.set(paired.get() + is_paired.to(I64))
            self._describe(row, place, factor, is_paired.to(F32))
        with f.range(0, rows) as row:  # a loop of its own, so that it need not wait for each row's sums
            self._rescale(self._header(row))
        f.ret(paired.get())
        return f

    def _header(self, row: Reg) -> Reg:
        return row.f.args[3].at(row * self.stride, F32)

    def _describe(self, row: Reg, place: Reg, factor: Reg, is_paired: Reg) -> None:
        f, header = row.f, self._header(row)
        f.store(f.args[4].at(place, PTR), header.at(HEADER, F32))
        f.store(header.at(PLACE, I32), place.to(I32))
        f.store(header.at(FACTOR, F32), factor)
        f.store(header.at(CROSS_TERM, F32), is_paired.like(0))
        f.store(header.at(IS_PAIRED, F32), is_paired)

    def _gather(self, row: Reg, through: Callable[[Reg, int], Reg]) -> None:
        f, depth, copy = row.f, self.depth, self._header(row).at(HEADER, F32)
        for last in range(depth * self.taps // LANES, self._vectors):
            f.store(copy.at(last * LANES, F32), f.const(0, F32, LANES))
        with f.range(0, self.taps) as tap:
            source = f.load(f.args[0].at(row * self.taps + tap, PTR), PTR)

            def gather(at: Reg, k: int, mask: Reg | None = None) -> None:
                x, factor = f.load(source.at(at, F32), F32, LANES, mask), f.args[2].at(tap * depth + at, F32)
                picks = f.load(factor.at(depth * self.taps, I32), I32, LANES, mask)
                x = f.call("llvm.x86.avx512.permvar.sf.512", x, picks, result=F32, lanes=LANES)
                x = (x if mask is None else mask.select(x, 0)) * f.load(factor, F32, LANES, mask)
                f.store(copy.at(tap * depth + at, F32), through(x, k), mask)

            _each_vector(f, depth // LANES, gather)
            if left := depth % LANES:
                gather(f.const(depth - left), 0, f.vector(range(LANES), I32) < left)

    def _measure(self, row: Reg) -> tuple[Reg, Reg]:
        """Copies a row. Gives whether to pair it, and how far it exceeds a column: as a power of two if not."""
        sizes, squares = _sums(row.f), _sums(row.f)

        def count(x: Reg, k: int) -> Reg:
            sizes[k].set(sizes[k].get() + abs(x))
            squares[k].set(squares[k].get() + x * x)
            return x

        self._gather(row, count)
        size, square = (_total([cell.get() for cell in cells]) for cells in (sizes, squares))
        is_paired = (size * size > square * MIN_SPREAD) & (square > 2.0**-100)
        power = ((((square.bits(I32) >> 23 & 0xFF) + 127) >> 1) << 23).bits(F32)
        return is_paired, is_paired.select((square * (2 / STEPS)).intrinsic("sqrt"), power) * 2.0**-NORM

    def _rescale(self, header: Reg) -> None:
        """Sums the product of each element with the one before, and then keeps the lanes where that is a pair."""
        f = header.f
        scale = 1 / f.load(header.at(FACTOR, F32), F32)
        before, products = f.cell(f.const(0, F32, LANES)), _sums(f)

        def rescale(at: Reg, k: int) -> None:
            x = f.load(header.at(HEADER + at, F32), F32, LANES) * scale
            f.store(header.at(HEADER + at, F32), x)
            products[k].set(
                products[k].get() + x * before.get().shuffle(list(range(LANES - 1, 2 * LANES - 1)), x)
            )
            before.set(x)

        _each_vector(f, self._vectors, rescale)
        seconds = (f.vector([(k * LANES + j) % STEPS for j in range(LANES)], I32).eq(1) for k in range(STEPS))
        cross = _total([second.select(cell.get(), 0) for second, cell in zip(seconds, products, strict=True)])
        f.store(header.at(CROSS_TERM, F32), f.load(header.at(IS_PAIRED, F32), F32).ne(0).select(cross, 0))
