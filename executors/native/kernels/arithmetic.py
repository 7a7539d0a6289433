"""The element-wise primitives on registers, with NumPy's meanings, and the functions of dimensions."""

import operator
from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from executors.native.llvm.values import BIT, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64, Kind, Reg
from executors.native.math import FUNCTIONS
from graph.types import DType

KINDS: dict[DType, Kind] = dict(
    zip(
        map(np.dtype, "?bBhHiIqQefd"), (BIT, I8, U8, I16, U16, I32, U32, I64, U64, F16, F32, F64), strict=True
    )
)
COMBINERS = {"sum": "add", "prod": "mul", "max": "maximum", "min": "minimum"}
DIVISIONS = ("div", "mod", "fmod")


def _safe_divisor(b: Reg) -> Reg:
    """1 in the place of each divisor that can trap."""
    return ((b + 1).bits(b.kind._replace(signed=False)) <= 1 if b.kind.signed else b.eq(0)).select(1, b)


def _divide(a: Reg, b: Reg) -> Reg:
    if a.kind.is_float:
        return a / b
    quotient = a // _safe_divisor(b)
    return b.eq(-1).select(-a, quotient) if a.kind.signed else quotient


def _fmod(a: Reg, b: Reg) -> Reg:
    return FUNCTIONS["fmod"](a, b) if a.kind.is_float else a % _safe_divisor(b)


def _mod(a: Reg, b: Reg) -> Reg:
    rest = _fmod(a, b)
    result = (rest.ne(0) & (rest < 0).ne(b < 0)).select(rest + b, rest)
    return result.intrinsic("copysign", b) if a.kind.is_float else result


def _power(a: Reg, b: Reg) -> Reg:
    if a.kind.is_float:
        return FUNCTIONS["pow"](a, b)
    f = a.f
    result, base, exponent = f.cell(a.like(1)), f.cell(a), f.cell((b < 0).select(b & 1, b))
    with f.forever() as proceed:
        proceed(exponent.get().ne(0).any())
        result.set((exponent.get() & 1).ne(0).select(result.get() * base.get(), result.get()))
        base.set(base.get() * base.get())
        exponent.set(exponent.get() >> 1)
    return ((b >= 0) | a.eq(1) | a.eq(-1)).select(result.get(), 0)


def _extreme(name: str, a: Reg, b: Reg) -> Reg:
    """`Reg.max` and `Reg.min` keep a NaN in their first operand, so only one in the second needs care."""
    a, b = (b, a) if a.number is not None else (a, b)
    result: Reg = getattr(a, name)(b)
    return (
        b.ne(b).select(b, result)
        if a.kind.is_float and (b.number is None or b.number != b.number)
        else result
    )


def _shift(a: Reg, b: Reg, *, left: bool) -> Reg:
    inside = b.bits(b.kind._replace(signed=False)) < a.kind.bits
    amount = inside.select(b, a.kind.bits - 1)
    if left:
        return inside.select(a << amount, 0)
    return a >> amount if a.kind.signed else inside.select(a >> amount, 0)


def _sign(a: Reg) -> Reg:
    return (a > 0).select(a.like(1), (a < 0).select(a.like(-1), abs(a)))


OPERATIONS: dict[str, Callable[..., Reg]] = {
    **FUNCTIONS,
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "xor")},
    **{name: partial(Reg.intrinsic, name=name) for name in ("sqrt", "floor", "ceil")},
    "round": partial(Reg.intrinsic, name="roundeven"),
    "div": _divide,
    "mod": _mod,
    "fmod": _fmod,
    "pow": _power,
    "sign": _sign,
    "maximum": partial(_extreme, "max"),
    "minimum": partial(_extreme, "min"),
    "equal": Reg.eq,
    "less": operator.lt,
    "less_equal": operator.le,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "shift_left": partial(_shift, left=True),
    "shift_right": partial(_shift, left=False),
    "where": Reg.select,
}


def apply(op: str, kind: Kind, *args: Reg) -> Reg:
    """Halves are computed as float32, and rounded after each operation."""
    if op == "bitcast":
        (x,) = args
        return x.to(kind) if BIT in (kind, x.kind) else x.bits(kind)
    lanes = max(x.lanes for x in args)
    wide = [(x.to(F32) if x.kind == F16 else x).splat(lanes) for x in args]
    result = wide[0] if op == "cast" else OPERATIONS[op](*wide)
    return (result.to(F32) if kind == F16 else result).to(kind)


def weight(op: str) -> int:
    """Roughly how many vector instructions it takes."""
    return 24 if op in FUNCTIONS else 8 if op in (*DIVISIONS, "sqrt") else 1


def floor_divide(a: Reg, b: Reg) -> Reg:
    quotient = _divide(a, b)
    return b.eq(0).select(0, quotient - (_fmod(a, b).ne(0) & (a < 0).ne(b < 0)).to(a.kind))


def _folded(combine: Callable[[Reg, Reg], Reg], *sizes: Reg) -> Reg:
    return reduce(combine, sizes)


DIMENSION_FUNCTIONS: dict[str, Callable[..., Reg]] = {
    "floordiv": floor_divide,
    "min": partial(_folded, Reg.min),
    "max": partial(_folded, Reg.max),
    "is_zero": lambda a: a.eq(0),
    "not_negative": lambda a: a >= 0,
    "broadcast": partial(_folded, lambda a, b: a.eq(1).select(b, a)),
}
