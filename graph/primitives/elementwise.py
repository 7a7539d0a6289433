"""Element-wise primitives. Operands share one dtype, and broadcast as in NumPy."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from graph.errors import ShapeError
from graph.registry import primitive
from graph.tracer import Tracer
from graph.types import BOOL, FLOAT64, Array, DType, TensorType, is_float
from graph.var import Var


def shared_dtype(*operands: Var) -> DType:
    if len({var.dtype for var in operands}) > 1:
        raise ShapeError(f"the dtypes differ: {', '.join(var.dtype.name for var in operands)}")
    return operands[0].dtype


def _joint_type(b: Tracer, dtype: DType, *operands: Var) -> TensorType:
    return TensorType(dtype, b.broadcast_shapes(*(var.shape for var in operands)))


def _define(name: str, kernel: Callable[..., Any], kinds: str, result: DType | None = None) -> None:
    """`kinds` lists what it accepts: (f)loats, (i)ntegers, (b)ooleans and (o)thers, such as strings."""

    arity = getattr(kernel, "nin", None) or kernel.__code__.co_argcount

    def infer(b: Tracer, *operands: Var) -> TensorType:
        if len(operands) != arity:  # NumPy would write into one too many
            raise ShapeError(f"{name} takes {arity} inputs, not {len(operands)}")
        dtype = shared_dtype(*operands)
        kind = "f" if is_float(dtype) else "i" if "int" in dtype.name else "b" if dtype == BOOL else "o"
        if kind not in kinds:
            raise ShapeError(f"{name} is not defined for {dtype.name}")
        return _joint_type(b, result or dtype, *operands)

    def run(*arrays: Array) -> Array:
        return np.asarray(kernel(*arrays)).astype(result or arrays[0].dtype, copy=False)

    primitive(name, infer, elementwise=True)(run)


def _dividing(function: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Array]:
    def checked(x: Array, y: Array) -> Array:
        if not is_float(y.dtype) and x.size and not y.all():
            raise ZeroDivisionError("integer division by zero")
        return function(x, y)

    return checked


def _divide(x: Array, y: Array) -> Array:
    """Integers round toward zero."""
    if x.dtype.kind == "i" and (y == -1).any() and ((x == np.iinfo(x.dtype).min) & (y == -1)).any():
        raise OverflowError("integer division overflows")
    return np.asarray(x / y if is_float(x.dtype) else (x - np.fmod(x, y)) // y)


def _power(x: Array, y: Array) -> Array:
    """A negative power of an integer rounds toward zero."""
    if is_float(x.dtype):
        return np.asarray(np.power(x, y))
    return np.asarray(np.power(x, np.where(y < 0, y & 1, y)) * ((y >= 0) | (x == 1) | (x == -1)))


def _erf(x: Array) -> Array:
    return np.fromiter(map(math.erf, x.astype(FLOAT64).flat), FLOAT64, x.size).reshape(x.shape)


def _sigmoid(x: Array) -> Array:
    small = np.exp(-np.abs(x.astype(FLOAT64)))
    return np.asarray(np.where(x < 0, small, 1) / (1 + small))


FLOAT_FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    **{name: getattr(np, name) for name in ("sqrt", "exp", "expm1", "log", "log1p", "floor", "ceil")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{name: getattr(np, name) for name in ("asin", "acos", "atan", "asinh", "acosh", "atanh")},
    "round": np.rint,
    "erf": _erf,
    "sigmoid": _sigmoid,
}
for _name, _function in FLOAT_FUNCTIONS.items():
    _define(_name, _function, "f")

_define("add", np.add, "fio")
_define("sub", np.subtract, "fio")
_define("mul", np.multiply, "fio")
_define("div", _dividing(_divide), "fi")
_define("mod", _dividing(np.mod), "fi")
_define("fmod", _dividing(np.fmod), "fi")
_define("pow", _power, "fi")
_define("neg", np.negative, "fi")
_define("abs", np.abs, "fi")
_define("sign", np.sign, "fi")
_define("maximum", np.maximum, "fib")
_define("minimum", np.minimum, "fib")
_define("equal", np.equal, "fibo", BOOL)
_define("less", np.less, "fib", BOOL)
_define("less_equal", np.less_equal, "fib", BOOL)
_define("and", np.bitwise_and, "ib")
_define("or", np.bitwise_or, "ib")
_define("xor", np.bitwise_xor, "ib")
_define("not", np.invert, "ib")
_define("shift_left", np.left_shift, "i")
_define("shift_right", np.right_shift, "i")


def where_type(b: Tracer, condition: Var, then: Var, otherwise: Var) -> TensorType:
    if condition.dtype != BOOL:
        raise ShapeError(f"the condition must be bool, not {condition.dtype.name}")
    return _joint_type(b, shared_dtype(then, otherwise), condition, then, otherwise)


primitive("where", where_type, elementwise=True)(np.where)


def cast_type(b: Tracer, x: Var, *, dtype: DType) -> TensorType:
    return TensorType(dtype, x.shape)


@primitive("cast", cast_type, elementwise=True)
def cast(x: Array, *, dtype: DType) -> Array:
    """A float outside the range of the integer type gives an unspecified value, as ONNX allows."""
    return x.astype(dtype, copy=False)


def bitcast_type(b: Tracer, x: Var, *, dtype: DType) -> TensorType:
    if dtype.itemsize != x.dtype.itemsize or dtype.hasobject or x.dtype.hasobject:
        raise ShapeError(f"cannot read the bits of {x.dtype.name} as {dtype.name}")
    return TensorType(dtype, x.shape)


@primitive("bitcast", bitcast_type, elementwise=True)
def bitcast(x: Array, *, dtype: DType) -> Array:
    return x.view(np.uint8) != 0 if dtype == BOOL else x.view(dtype)
