"""Conversions between element types. Only strings and float8e8m0 need kernels of their own."""

import ml_dtypes
import numpy as np

from graph.dtypes import bit_width, dtype_of, is_integer
from graph.errors import ModelError, ShapeError
from graph.primitives.elementwise import cast_type
from graph.registry import composite, primitive
from graph.tracer import Tracer
from graph.types import FLOAT32, FLOAT64, INT64, STRING, Array, DType, TensorType, is_float
from graph.var import Var

E8M0 = np.dtype(ml_dtypes.float8_e8m0fnu)


@primitive("format_numbers", lambda b, x: TensorType(STRING, x.shape))
def format_numbers(x: Array) -> Array:
    """Floats get the fewest digits that read back to the same value."""

    def text(number: np.floating) -> str:
        if np.isfinite(number):
            return np.format_float_positional(number, trim="-")
        return "NaN" if np.isnan(number) else "INF" if number > 0 else "-INF"

    texts = map(text, x.flat) if is_float(x.dtype) else (str(int(number)) for number in x.flat)
    return np.array(list(texts), STRING).reshape(x.shape)


@primitive("parse_numbers", cast_type)
def parse_numbers(x: Array, *, dtype: DType) -> Array:
    def integer(text: str) -> int:
        try:
            return int(text)  # exact, where a float would lose the low digits
        except ValueError:
            return int(float(text))

    if is_float(dtype):
        return np.array([float(text) for text in x.flat], dtype).reshape(x.shape)
    return np.array([integer(text) % 2**64 for text in x.flat], np.uint64).astype(dtype).reshape(x.shape)


@primitive("round_to_e8m0", lambda b, x, **settings: TensorType(E8M0, x.shape))
def round_to_e8m0(x: Array, *, round_mode: str, saturate: bool) -> Array:
    fraction, exponent = np.frexp(np.abs(x))  # the fraction is in [0.5, 1)
    carry = {"up": fraction > 0.5, "nearest": fraction >= 0.75, "down": False}[round_mode]
    code = np.where(x == 0, -1, np.where(np.isinf(x), 255, exponent + 126 + carry))
    code = np.clip(code, 0, 254) if saturate else np.where((code < 0) | (code > 254), 255, code)
    return np.asarray(np.where(np.isnan(x), 255, code).astype(np.uint8).view(E8M0))


def convert(b: Tracer, x: Var, dtype: DType, *, saturate: int = 1, round_mode: str = "up") -> Var:
    if x.dtype == dtype:
        return x
    if x.dtype == STRING:
        x = b.op.parse_numbers(x, dtype=INT64 if is_integer(dtype) else FLOAT64)
    elif x.dtype.type.__module__ == "ml_dtypes":
        # ml_dtypes does not convert between every pair of its own types. These steps are exact.
        x = x.astype(FLOAT32 if is_float(x.dtype) else np.int8)
    if dtype == STRING:
        return b.op.format_numbers(x)
    if dtype == E8M0:
        if round_mode not in ("up", "down", "nearest"):
            raise ModelError(f"there is no rounding mode {round_mode!r}")
        return b.op.round_to_e8m0(x.astype(FLOAT64), round_mode=round_mode, saturate=bool(saturate))
    if is_float(dtype) and bit_width(dtype) == 8 and saturate:
        limit = float(ml_dtypes.finfo(dtype).max)
        x = b.op.minimum(b.op.maximum(x if x.dtype == FLOAT64 else x.astype(FLOAT32), -limit), limit)
    return x.astype(dtype)


@composite("Cast")
def cast(b: Tracer, x: Var, *, to: int | DType, saturate: int = 1, round_mode: str = "up") -> Var:
    return convert(b, x, dtype_of(to), saturate=saturate, round_mode=round_mode)


@composite("CastLike")
def cast_like(b: Tracer, x: Var, like: Var, *, saturate: int = 1, round_mode: str = "up") -> Var:
    return convert(b, x, like.dtype, saturate=saturate, round_mode=round_mode)


@composite("BitCast")
def bit_cast(b: Tracer, x: Var, *, to: int | DType) -> Var:
    dtype = dtype_of(to)
    if bit_width(dtype) != bit_width(x.dtype):
        raise ShapeError(f"cannot read the bits of {x.dtype.name} as {dtype.name}")
    return b.op.bitcast(x, dtype=dtype)
