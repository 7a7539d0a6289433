"""Typed SSA values, scalar or vector, with Python's operators.

A Python number beside a register takes its kind, and a scalar beside a vector is splatted. Integer
`//` and `%` truncate, as the instructions do. Float arithmetic may contract to FMA, and has no other
freedom.
"""

from __future__ import annotations

import operator
import struct
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

if TYPE_CHECKING:
    from executors.native.llvm.function import Function


class Kind(NamedTuple):
    """The type of one lane."""

    name: str
    bits: int
    is_float: bool = False
    signed: bool = False

    @property
    def size(self) -> int:
        return (self.bits + 7) // 8


BIT, PTR = Kind("i1", 1), Kind("ptr", 64)
I8, I16, I32, I64 = (Kind(f"i{bits}", bits, signed=True) for bits in (8, 16, 32, 64))
U8, U16, U32, U64 = (Kind(f"i{bits}", bits) for bits in (8, 16, 32, 64))
F16, F32, F64 = Kind("half", 16, True, True), Kind("float", 32, True, True), Kind("double", 64, True, True)

Operand: TypeAlias = "Reg | float"
_FOLDS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
}
_PREDICATES = {"eq": operator.eq, "ne": operator.ne, "lt": operator.lt, "le": operator.le}


def type_text(kind: Kind, lanes: int) -> str:
    return kind.name if lanes == 1 else f"<{lanes} x {kind.name}>"


def literal(number: float, kind: Kind) -> str:
    if kind.is_float:
        with np.errstate(over="ignore"):
            exact = float(np.dtype(f"f{kind.size}").type(number))
        return f"0x{struct.pack('>d', exact).hex()}"
    if kind == PTR:
        return f"inttoptr (i64 {number} to ptr)" if number else "null"
    return str(int(number))


def wrapped(number: float, kind: Kind) -> float:
    if kind.is_float:
        return number
    bits = int(number) & ((1 << kind.bits) - 1)
    return bits - (1 << kind.bits) if kind.signed and bits >> (kind.bits - 1) else bits


def _arithmetic(op: str, *, swap: bool = False) -> Callable[[Reg, Operand], Reg]:
    def method(self: Reg, other: Operand) -> Reg:
        a, b = self.f.unify(self, other)
        return b.binary(op, a) if swap else a.binary(op, b)

    return method


def _comparison(predicate: str, *, swap: bool = False) -> Callable[[Reg, Operand], Reg]:
    def method(self: Reg, other: Operand) -> Reg:
        a, b = self.f.unify(self, other)
        return b.compare(predicate, a) if swap else a.compare(predicate, b)

    return method


class Reg:
    """`depth` is that of the block that defines it. `number` is set for a literal, the same in every lane."""

    __slots__ = ("depth", "f", "kind", "lanes", "name", "number")

    def __init__(
        self, f: Function, name: str, kind: Kind, lanes: int = 1, depth: int = 0, number: Any = None
    ) -> None:
        self.f, self.name, self.kind, self.lanes, self.depth, self.number = (
            f,
            name,
            kind,
            lanes,
            depth,
            number,
        )

    @property
    def type(self) -> str:
        return type_text(self.kind, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a register has no truth while code is being written")

    def like(self, number: Operand) -> Reg:
        return self.f.unify(self, number)[1]

    def binary(self, op: str, other: Reg) -> Reg:
        kind = self.kind
        if kind.is_float:
            op = f"f{op} contract"
        elif self.number is not None and other.number is not None and op in _FOLDS:
            return self.like(_FOLDS[op](self.number, other.number))
        elif (simpler := self._shortcut(op, other)) is not None:
            return simpler
        elif op in ("div", "rem"):
            op = "us"[kind.signed] + op
        elif op == "shr":
            op = "la"[kind.signed] + op
        return self.f.pure(f"{op} {self}, {other.name}", kind, self.lanes, self, other)

    def _shortcut(self, op: str, other: Reg) -> Reg | None:
        ones = wrapped(-1, self.kind)
        neutral = {"mul": 1, "div": 1, "and": ones, "rem": None}.get(op, 0)
        if other.number is not None and other.number == neutral:
            return self
        if op in _FOLDS and op != "sub" and self.number == neutral:
            return other
        if op in ("mul", "and") and 0 in (self.number, other.number):
            return self.like(0)
        return None

    def compare(self, predicate: str, other: Reg) -> Reg:
        if self.kind.is_float:
            op = f"fcmp {'u' if predicate == 'ne' else 'o'}{predicate}"
        elif self.number is not None and other.number is not None:
            return self.f.const(_PREDICATES[predicate](self.number, other.number), BIT, self.lanes)
        else:
            op = f"icmp {'' if predicate in ('eq', 'ne') else 'us'[self.kind.signed]}{predicate}"
        return self.f.pure(f"{op} {self}, {other.name}", BIT, self.lanes, self, other)

    __add__, __radd__ = _arithmetic("add"), _arithmetic("add", swap=True)
    __sub__, __rsub__ = _arithmetic("sub"), _arithmetic("sub", swap=True)
    __mul__, __rmul__ = _arithmetic("mul"), _arithmetic("mul", swap=True)
    __truediv__, __rtruediv__ = _arithmetic("div"), _arithmetic("div", swap=True)
    __floordiv__, __rfloordiv__ = _arithmetic("div"), _arithmetic("div", swap=True)
    __mod__ = _arithmetic("rem")
    __and__, __or__, __xor__ = _arithmetic("and"), _arithmetic("or"), _arithmetic("xor")
    __lshift__, __rshift__ = _arithmetic("shl"), _arithmetic("shr")
    __lt__, __gt__ = _comparison("lt"), _comparison("lt", swap=True)
    __le__, __ge__ = _comparison("le"), _comparison("le", swap=True)
    eq, ne = _comparison("eq"), _comparison("ne")

    def __neg__(self) -> Reg:
        return self.f.pure(f"fneg {self}", self.kind, self.lanes, self) if self.kind.is_float else 0 - self

    def __invert__(self) -> Reg:
        return self ^ -1

    def __abs__(self) -> Reg:
        return self.intrinsic("fabs") if self.kind.is_float else (self < 0).select(-self, self)

    def intrinsic(self, name: str, *others: Operand) -> Reg:
        """`llvm.<name>`, for one whose operands and result share a type: sqrt, fma, floor, copysign..."""
        regs = self.f.unify(self, *others)
        return self.f.call(
            f"llvm.{name}.{regs[0].suffix}", *regs, result=self.kind, lanes=regs[0].lanes, pure=True
        )

    @property
    def suffix(self) -> str:
        """How the name of an intrinsic spells this type."""
        lane = "p0" if self.kind == PTR else f"{'if'[self.kind.is_float]}{self.kind.bits}"
        return lane if self.lanes == 1 else f"v{self.lanes}{lane}"

    def min(self, other: Operand) -> Reg:
        """One instruction. It gives `self` if either is NaN, and so does `max`."""
        return (self > other).select(other, self)

    def max(self, other: Operand) -> Reg:
        return (self < other).select(other, self)

    def select(self, then: Operand, otherwise: Operand) -> Reg:
        """Two Python numbers make an int64."""
        a, b = self.f.unify(then, otherwise, lanes=self.lanes)
        if self.number is not None:
            return a if self.number else b
        return self.f.pure(f"select {self}, {a}, {b}", a.kind, a.lanes, self, a, b)

    def to(self, kind: Kind) -> Reg:
        """Converts the value. A float that does not fit an integer gives some integer."""
        old = self.kind
        if kind.name == old.name:
            return self.bits(kind)
        if kind == BIT:
            return self.ne(0)
        if self.number is not None and not old.is_float:
            return self.f.const(self.number, kind, self.lanes)
        if PTR in (old, kind):
            op = "ptrtoint" if old == PTR else "inttoptr"
        elif old.is_float and kind.is_float:
            op = "fpext" if kind.bits > old.bits else "fptrunc"
        elif old.is_float and kind.bits < 32:
            return self.to(I32).to(kind)
        elif old.is_float or kind.is_float:
            op = f"fpto{'us'[kind.signed]}i" if old.is_float else f"{'us'[old.signed]}itofp"
        else:
            op = "trunc" if kind.bits < old.bits else f"{'zs'[old.signed]}ext"
        result = self.f.pure(f"{op} {self} to {type_text(kind, self.lanes)}", kind, self.lanes, self)
        return self.f.pure(f"freeze {result}", kind, self.lanes, result) if op.startswith("fpto") else result

    def bits(self, kind: Kind) -> Reg:
        """Reads the same bits as another kind, which changes the lanes if its width differs."""
        if kind.name == self.kind.name:
            number = None if self.number is None else wrapped(self.number, kind)
            return Reg(self.f, self.name, kind, self.lanes, self.depth, number)
        lanes = self.lanes * self.kind.bits // kind.bits
        return self.f.pure(f"bitcast {self} to {type_text(kind, lanes)}", kind, lanes, self)

    def splat(self, lanes: int) -> Reg:
        if lanes in (1, self.lanes):
            return self
        if self.number is not None:
            return self.f.const(self.number, self.kind, lanes)
        vector = type_text(self.kind, lanes)
        first = self.f.pure(f"insertelement {vector} poison, {self}, i32 0", self.kind, lanes, self)
        return first.shuffle([0] * lanes)

    def lane(self, index: int | Reg) -> Reg:
        if self.lanes == 1:
            return self
        position = self.f.lift(index)
        return self.f.pure(f"extractelement {self}, {position}", self.kind, 1, self, position)

    def with_lane(self, index: int | Reg, value: Reg) -> Reg:
        if self.lanes == 1:
            return value
        position = self.f.lift(index)
        return self.f.pure(
            f"insertelement {self}, {value}, {position}", self.kind, self.lanes, self, value, position
        )

    def shuffle(self, picks: list[int], other: Reg | None = None) -> Reg:
        """Picks from the lanes of `self`, followed by those of `other`."""
        other = self if other is None else other
        if len(picks) == 1:
            return self.lane(picks[0]) if picks[0] < self.lanes else other.lane(picks[0] - self.lanes)
        mask = f"<{len(picks)} x i32> <{', '.join(f'i32 {pick}' for pick in picks)}>"
        return self.f.pure(f"shufflevector {self}, {other}, {mask}", self.kind, len(picks), self, other)

    def fold(self, combine: Callable[[Reg, Reg], Reg]) -> Reg:
        """Combines the lanes pairwise. Their number is a power of two."""
        while self.lanes > 1:
            half = self.lanes // 2
            self = combine(self.shuffle(list(range(half))), self.shuffle(list(range(half, 2 * half))))
        return self

    def any(self) -> Reg:
        if self.lanes == 1:
            return self
        return self.f.call(f"llvm.vector.reduce.or.{self.suffix}", self, result=BIT, pure=True)

    def at(self, offset: Operand, kind: Kind = U8) -> Reg:
        """This pointer, moved by `offset` elements."""
        step = self.f.lift(offset)
        if step.number == 0 and step.lanes == 1:
            return self
        lane = "i8" if kind == BIT else kind.name
        return self.f.pure(
            f"getelementptr {lane}, {self}, {step}", PTR, max(step.lanes, self.lanes), self, step
        )
