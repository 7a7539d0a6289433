"""Element-wise arithmetic, comparisons and logic."""

import functools
from collections.abc import Callable

import numpy as np

from graph.ops.common import as_stored, check_choice, in_float32
from graph.primitives.elementwise import FLOAT_FUNCTIONS
from graph.registry import composite
from graph.tracer import Tracer
from graph.types import FLOAT32, FLOAT64, INT64, is_float
from graph.var import Var


def _exact(op: str, *, swap: bool = False) -> Callable[..., Var]:
    """For a result that jumps, and so must not depend on digits that its operands do not store."""

    def expand(b: Tracer, *operands: Var) -> Var:
        y = operands[0].apply(op, *map(as_stored, operands[:: -1 if swap else 1]))
        return y.narrowed(operands[0].dtype) if is_float(y.dtype) else y

    return expand


def _smooth(op: str) -> Callable[..., Var]:
    return in_float32(lambda b, *operands: b.apply(op, *operands))


def _variadic(op: str) -> Callable[..., Var]:
    return in_float32(lambda b, *operands: functools.reduce(functools.partial(b.apply, op), operands))


_STEPS = ("floor", "ceil", "round", "sign")
for _name in (*FLOAT_FUNCTIONS.keys() - {"erf", *_STEPS}, "neg", "abs", "add", "sub", "mul", "div"):
    composite(_name.capitalize())(_smooth(_name))
for _name in (*_STEPS, "equal", "less", "and", "or", "xor", "not"):
    composite(_name.capitalize())(_exact(_name))
for _name in ("and", "or", "xor", "not"):
    composite(f"Bitwise{_name.capitalize()}")(_exact(_name))
composite("LessOrEqual")(_exact("less_equal"))
composite("Greater")(_exact("less", swap=True))
composite("GreaterOrEqual")(_exact("less_equal", swap=True))
composite("Max")(_variadic("maximum"))
composite("Min")(_variadic("minimum"))
composite("Sum")(_variadic("add"))


@composite("Mean")
@in_float32
def mean(b: Tracer, *operands: Var) -> Var:
    return b.op.Sum(*operands) / len(operands)


@composite("Erf")
@in_float32
def erf(b: Tracer, x: Var) -> Var:
    return b.op.erf(x if is_float(x.dtype) else x.astype(FLOAT32)).astype(x.dtype)


@composite("Reciprocal")
@in_float32
def reciprocal(b: Tracer, x: Var) -> Var:
    return 1 / x


@composite("Pow")
def power(b: Tracer, x: Var, y: Var) -> Var:
    base = x.widened()
    if not is_float(x.dtype) and x.dtype != y.dtype:
        base = x.astype(FLOAT64 if is_float(y.dtype) else INT64)
    return (base ** y.astype(base.dtype)).narrowed(x.dtype)


@composite("Mod")
def mod(b: Tracer, x: Var, y: Var, *, fmod: int = 0) -> Var:
    check_choice("fmod", fmod, (0, 1))
    return _exact("fmod" if fmod else "mod")(b, x, y)


@composite("BitShift")
def bit_shift(b: Tracer, x: Var, y: Var, *, direction: str) -> Var:
    check_choice("direction", direction, ("LEFT", "RIGHT"))
    return x << y if direction == "LEFT" else x >> y


@composite("Where")
def where(b: Tracer, condition: Var, then: Var, otherwise: Var) -> Var:
    return b.op.where(condition, then, otherwise)


@composite("Clip")
@in_float32
def clip(b: Tracer, x: Var, low: Var | None = None, high: Var | None = None) -> Var:
    x = x if low is None else b.op.maximum(x, low.reshape(()))
    return x if high is None else b.op.minimum(x, high.reshape(()))


@composite("IsNaN")
def is_nan(b: Tracer, x: Var) -> Var:
    return as_stored(x) != as_stored(x)


@composite("IsInf")
def is_inf(b: Tracer, x: Var, *, detect_negative: int = 1, detect_positive: int = 1) -> Var:
    # Nothing equals NaN, which stands in for a side that is not wanted.
    low, high = -np.inf if detect_negative else np.nan, np.inf if detect_positive else np.nan
    return (as_stored(x) == low) | (as_stored(x) == high)
