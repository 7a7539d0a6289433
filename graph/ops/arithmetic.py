"""Element-wise arithmetic, comparisons and logic."""

import functools
from collections.abc import Callable

import numpy as np

from graph.ops.common import check_choice, in_float32, unary, widen
from graph.primitives.elementwise import FLOAT_FUNCTIONS
from graph.registry import composite
from graph.tracer import Tracer
from graph.types import FLOAT32, FLOAT64, INT64, is_float
from graph.var import Var


def _binary(op: str, *, swap: bool = False) -> Callable[[Tracer, Var, Var], Var]:
    return lambda b, x, y: x.apply(op, y, x) if swap else x.apply(op, x, y)


def _variadic(op: str) -> Callable[..., Var]:
    return lambda b, *operands: functools.reduce(lambda x, y: x.apply(op, x, y), operands)


for _name in (*FLOAT_FUNCTIONS.keys() - {"erf"}, "neg", "abs", "sign", "not"):
    composite(_name.capitalize())(unary(_name))
for _name in ("add", "sub", "mul", "div", "equal", "less", "and", "or", "xor"):
    composite(_name.capitalize())(_binary(_name))
for _name in ("and", "or", "xor"):
    composite(f"Bitwise{_name.capitalize()}")(_binary(_name))
composite("BitwiseNot")(unary("not"))
composite("LessOrEqual")(_binary("less_equal"))
composite("Greater")(_binary("less", swap=True))
composite("GreaterOrEqual")(_binary("less_equal", swap=True))
composite("Max")(_variadic("maximum"))
composite("Min")(_variadic("minimum"))
composite("Sum")(in_float32(_variadic("add")))


@composite("Mean")
@in_float32
def mean(b: Tracer, *operands: Var) -> Var:
    return b.op.Sum(*operands) / len(operands)


@composite("Erf")
def erf(b: Tracer, x: Var) -> Var:
    return b.op.erf(x if is_float(x.dtype) else x.astype(FLOAT32)).astype(x.dtype)


@composite("Reciprocal")
def reciprocal(b: Tracer, x: Var) -> Var:
    return 1 / x


@composite("Pow")
def power(b: Tracer, x: Var, y: Var) -> Var:
    base = widen(x)
    if not is_float(x.dtype) and x.dtype != y.dtype:
        base = x.astype(FLOAT64 if is_float(y.dtype) else INT64)
    return (base ** y.astype(base.dtype)).astype(x.dtype)


@composite("Mod")
def mod(b: Tracer, x: Var, y: Var, *, fmod: int = 0) -> Var:
    check_choice("fmod", fmod, (0, 1))
    return b.op.fmod(x, y) if fmod else x % y


@composite("BitShift")
def bit_shift(b: Tracer, x: Var, y: Var, *, direction: str) -> Var:
    check_choice("direction", direction, ("LEFT", "RIGHT"))
    return x << y if direction == "LEFT" else x >> y


@composite("Where")
def where(b: Tracer, condition: Var, then: Var, otherwise: Var) -> Var:
    return b.op.where(condition, then, otherwise)


@composite("Clip")
def clip(b: Tracer, x: Var, low: Var | None = None, high: Var | None = None) -> Var:
    x = x if low is None else b.op.maximum(x, low.reshape(()))
    return x if high is None else b.op.minimum(x, high.reshape(()))


@composite("IsNaN")
def is_nan(b: Tracer, x: Var) -> Var:
    return widen(x) != widen(x)


@composite("IsInf")
def is_inf(b: Tracer, x: Var, *, detect_negative: int = 1, detect_positive: int = 1) -> Var:
    # Nothing equals NaN, which stands in for a side that is not wanted.
    low, high = -np.inf if detect_negative else np.nan, np.inf if detect_positive else np.nan
    return (widen(x) == low) | (widen(x) == high)
