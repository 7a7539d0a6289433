"""The loops that every kernel is made of, and the evaluation of expressions inside them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

from attrs import Factory, define

from executors.native.kernels.arithmetic import DIVISIONS, KINDS, apply, weight
from executors.native.kernels.step import Bindings, Code
from executors.native.llvm.values import F32, I32, I64, U64, Kind, Operand, Reg
from executors.native.scalars import Buffer, Scalar, coefficient, parts
from executors.native.statements import Axes, Store
from graph import dims
from graph.dims import Dim, Symbol
from graph.ir import Origin

OUT_OF_RANGE = "index {} is out of range for an axis of size {}"
_COMMON_NUMBERS = (0, 0.5, 1, 2, 3, 6, math.inf)


@define
class Point:
    """A place in a loop nest: one element, or `lanes` of them along `axis`, of which `mask` exist.

    Loads from the `written` buffers stay where they are. Any other load may be shared and moved.
    """

    code: Code
    bindings: Bindings = Factory(dict)
    axis: Symbol | None = None
    lanes: int = 1
    mask: Reg | None = None
    written: frozenset[Buffer] = frozenset()
    values: dict[Scalar, Reg] = Factory(dict)
    count: Reg | None = None  # how many lanes exist, if not all

    def dim(self, dim: Dim) -> Reg:
        """Its value in the first lane."""
        return self.code.dim(dim, self.bindings)

    def _lanes_of(self, dim: Dim) -> Reg:
        if self.axis is None or self.lanes == 1 or (step := coefficient(dim, self.axis)) == 0:
            return self.dim(dim)
        ramp = self.code.f.vector(range(self.lanes), I64)
        if step is not None:
            return self.dim(dim) + ramp * self.dim(step)
        return self.code.dim(dim, {**self.bindings, self.axis: self.bindings[self.axis] + ramp})

    def value(self, x: Scalar) -> Reg:
        """A scalar register if it is the same in every lane."""
        if x not in self.values:
            self.values[x] = self._compute(x)
        return self.values[x]

    def _compute(self, x: Scalar) -> Reg:
        kind = KINDS[x.dtype]
        if x.op == "number":
            # Other numbers come from the table, so that kernels which differ only in them are one.
            literal = kind != F32 or abs(x.value) in _COMMON_NUMBERS
            return self.code.f.const(x.value, kind) if literal else self.code.float32(x.data)
        if x.op == "index":
            return self._lanes_of(x.data)
        if x.op == "load":
            return self._load(x)
        args = [self.value(arg) for arg in x.args]
        if x.op == "checked":
            return self._checked(args[0], *x.data)
        if x.op in DIVISIONS and x.data is not None and not args[1].number:
            self.code.fail_if(self._present(args[1].eq(0)).any(), x.data, "integer division by zero")
        if x.op == "div" and x.data is not None and kind.signed and args[1].number in (None, -1):
            overflows = args[0].eq(-(1 << 8 * kind.size - 1)) & args[1].eq(-1)
            self.code.fail_if(self._present(overflows).any(), x.data, "integer division overflows")
        return apply(x.op, kind, *args)

    def _present(self, condition: Reg) -> Reg:
        return condition & self.mask if self.mask is not None and condition.lanes > 1 else condition

    def _checked(self, given: Reg, size: Dim, origin: Origin) -> Reg:
        """A position that is out of range fails the run, and reads position 0 until the run stops."""
        wide, limit = given.to(I64), self.dim(size)
        position = (wide < 0).select(wide + limit, wide) if given.kind.signed else wide
        outside = position.bits(U64) >= limit.bits(U64)
        wrong = self._present(outside)
        with self.code.f.when(wrong.any(), rare=True):
            culprit = wrong.select(wide, 0).fold(lambda a, b: a.eq(0).select(b, a))
            self.code.fail_if(wrong.any(), origin, OUT_OF_RANGE, culprit, limit)
        return outside.select(0, position)

    def _address(self, x: Scalar) -> tuple[Reg, Dim | None]:
        """Where the first lane lies and the step to the next, or a vector of addresses and None."""
        moves = [self.value(arg) * self.dim(stride) for arg, stride in zip(x.args, x.data[2], strict=True)]
        step = 0 if self.axis is None or self.lanes == 1 else coefficient(x.offset, self.axis)
        if any(move.lanes > 1 for move in moves):
            step = None
        address = self.code.pointer(x.buffer)
        for offset in sorted(
            [self._lanes_of(x.offset) if step is None else self.dim(x.offset), *moves], key=lambda r: r.lanes
        ):
            address = address.at(offset, KINDS[x.dtype])
        return address, step

    def _load(self, x: Scalar) -> Reg:
        f, kind, lanes, pure = self.code.f, KINDS[x.dtype], self.lanes, x.buffer not in self.written
        address, step = self._address(x)
        if step == 0:
            return f.load(address, kind, pure=pure)
        if step == -1:
            backward = list(reversed(range(lanes)))
            mask = None if self.mask is None else self.mask.shuffle(backward)
            return f.load(address.at(1 - lanes, kind), kind, lanes, mask, pure=pure).shuffle(backward)
        if step == 2 and self.mask is None:
            low, high = (f.load(address.at(start, kind), kind, lanes, pure=pure) for start in (0, lanes - 1))
            return low.shuffle([2 * k + (2 * k >= lanes) for k in range(lanes)], high)
        if step is None or step == 1:
            return f.load(address, kind, lanes, self.mask, pure=pure)
        if self._gathers:
            return f.load(self._spread(address, step, kind), kind, lanes, self.mask, pure=pure)
        result = f.const(0, kind, lanes)
        for lane in range(lanes):
            result = result.with_lane(lane, f.load(address.at(self.dim(step * lane), kind), kind, pure=pure))
        return result

    @property
    def _gathers(self) -> bool:
        """Whether a fixed stride needs a vector of addresses. Lane by lane is otherwise faster."""
        return self.mask is not None or self.code.f.target.has("avx512bw")

    def _spread(self, address: Reg, step: Dim, kind: Kind) -> Reg:
        return address.at(self.code.f.vector(range(self.lanes), I64) * self.dim(step), kind)

    def store(self, target: Scalar, value: Reg) -> None:
        f, value = self.code.f, value.splat(self.lanes)
        address, step = self._address(target)
        if self.lanes > 1 and step is not None and step != 1:
            if self._gathers:
                f.store(self._spread(address, step, value.kind), value, self.mask)
                return
            for lane in range(self.lanes):
                f.store(address.at(self.dim(step * lane), value.kind), value.lane(lane))
        elif self.count is None or address.lanes > 1 or f.target.has("avx512bw"):
            f.store(address, value, self.mask)
        else:
            _store_first(address, value, self.count)


def _store_first(address: Reg, value: Reg, count: Reg) -> None:
    """Stores fewer lanes than there are, by halves. AVX2's masked store is very slow on AMD's processors."""
    f = address.f
    while value.lanes > 1:
        half = value.lanes // 2
        low, high = value.shuffle(list(range(half))), value.shuffle(list(range(half, 2 * half)))
        taken = (count & half).ne(0)
        with f.when(taken):
            f.store(address, low)
        address, value = address.at(count & half, value.kind), taken.select(high, low)


def literal_factor(extent: Dim) -> int:
    """A power of two, up to 32, that divides the extent."""
    return math.gcd(32, *(scale for _, scale in dims.terms_of(extent)))


def transposed(lines: Sequence[Reg]) -> list[Reg]:
    """Transposes a square of registers, by swapping ever larger blocks across its diagonal."""
    result, size = list(lines), len(lines)
    for bit in (1 << k for k in range(size.bit_length() - 1)):
        for low in (k for k in range(size) if not k & bit):
            a, b = result[low], result[low | bit]
            result[low] = a.shuffle([size + (k ^ bit) if k & bit else k for k in range(size)], b)
            result[low | bit] = a.shuffle([size + k if k & bit else k ^ bit for k in range(size)], b)
    return result


def unflatten(code: Code, axes: Axes, flat: Reg) -> dict[Symbol, Reg]:
    """The axes must not be empty ones."""
    bindings, rest = {}, flat.bits(U64)
    for symbol, extent in reversed(axes[1:]):
        size = code.dim(extent).bits(U64)
        quotient = rest // size
        bindings[symbol], rest = (rest - quotient * size).bits(I64), quotient
    return {**bindings, **{symbol: rest.bits(I64) for symbol, _ in axes[:1]}}


@contextmanager
def traverse(code: Code, axes: Axes, begin: Reg, end: Reg) -> Iterator[tuple[dict[Symbol, Reg], Reg]]:
    """Visits a range of the flattened axes, dividing only when the last one starts over."""
    f = code.f
    if len(axes) <= 1:
        with f.range(begin, end) as flat:
            yield unflatten(code, axes, flat), flat
        return
    (last, extent), position = axes[-1], f.cell(begin)
    with f.forever() as proceed:
        start = position.get()
        proceed(start < end)
        bindings = unflatten(code, axes, start)
        first = bindings[last]
        stop = code.dim(extent).min(first + (end - start))
        position.set(start + (stop - first))
        with f.range(first, stop) as index:
            yield {**bindings, last: index}, (start - first) + index


@contextmanager
def nested(code: Code, axes: Axes, bindings: Bindings) -> Iterator[dict[Symbol, Reg]]:
    with ExitStack() as stack:
        yield {
            **bindings,
            **{symbol: stack.enter_context(code.f.range(0, code.dim(size))) for symbol, size in axes},
        }


@define
class Sweep:
    """A vector loop along one axis. Its last part is masked, or scalar where a mask would be emulated."""

    code: Code
    axis: Symbol
    lanes: int
    masked: bool
    written: frozenset[Buffer] = frozenset()

    @classmethod
    def over(
        cls,
        code: Code,
        axis: Symbol,
        extent: Dim,
        scalars: Iterable[Scalar],
        written: Iterable[Buffer] = (),
        given: Sequence[Scalar] = (),
    ) -> Sweep:
        """Two registers for each value hide the latency of long chains, where there are registers to spare.

        The `given` loads will be supplied to each point.
        """
        target = code.f.target
        moving = [x for x in parts(scalars) if axis in x.symbols]
        widest = max((x.dtype.itemsize for x in moving), default=4)
        lanes = min(16, 2 * target.lanes) * 4 // max(widest, 4)
        if isinstance(extent, int):
            while lanes > 1 and (
                lanes // 2 >= extent or (lanes > target.lanes and extent % lanes == lanes // 2)
            ):
                lanes //= 2
        plain = all(
            x.dtype.itemsize >= 4
            and coefficient(x.offset, axis) in (1, -1)
            and not any(axis in arg.symbols for arg in x.args)
            for x in moving
            if x.op == "load" and x not in given
        )
        return cls(
            code, axis, lanes, target.has("avx512bw") or (plain and target.has("avx2")), frozenset(written)
        )

    def run(
        self,
        start: Operand,
        stop: Operand,
        bindings: Bindings,
        body: Callable[[Point], None],
        *,
        multiple: int = 1,
        values: Mapping[Scalar, Reg] | None = None,
    ) -> None:
        """`multiple` is known to divide the length."""
        f, lanes = self.code.f, self.lanes

        def visit(index: Reg, lanes: int, count: Reg | None = None) -> None:
            mask = None if count is None else f.vector(range(lanes), I32) < count.to(I32)
            place = {**bindings, self.axis: index}
            body(Point(self.code, place, self.axis, lanes, mask, self.written, dict(values or {}), count))

        first, last = f.unify(start, stop)
        whole = last if multiple % lanes == 0 else first + ((last - first) & -lanes)
        left = last - whole
        if whole.number is None or whole.number != first.number:
            with f.range(first, whole, lanes) as index:
                visit(index, lanes)
        if whole is last or left.number == 0:
            return
        if self.masked:
            with f.when(left > 0):
                visit(whole, lanes, left)
        else:
            with f.range(whole, last) as index:
                visit(index, 1)


def perform(point: Point, stores: Sequence[Store], skipped: Iterable[Buffer] = ()) -> None:
    """Makes stores that do not reduce. A later one takes an earlier one's value from its register."""
    for store in stores:
        value = point.values[store.target] = point.value(store.value)
        if store.target.buffer not in skipped:
            point.store(store.target, value)


def effort(scalars: Iterable[Scalar], axis: Symbol | None = None) -> int:
    """About sixteen times the cycles for one element."""

    def cost(x: Scalar) -> int:
        if x.op != "load":
            return weight(x.op)
        return 3 if axis is None or coefficient(x.offset, axis) in (0, 1) else 16

    return sum(cost(x) for x in parts(scalars) if x.varies)
