"""Primitives that combine elements along axes. `kind` is "sum", "prod", "max" or "min"."""

import ml_dtypes
import numpy as np

from graph.primitives.indexing import COMBINERS
from graph.registry import primitive
from graph.tracer import Tracer
from graph.types import BOOL, FLOAT32, Array, DType, TensorType, is_float
from graph.var import Var


def identity(kind: str, dtype: DType) -> float:
    """The result for no elements."""
    if kind in ("sum", "prod"):
        return int(kind == "prod")
    if dtype == BOOL:
        return kind == "min"
    low, high = (
        (-np.inf, np.inf) if is_float(dtype) else (ml_dtypes.iinfo(dtype).min, ml_dtypes.iinfo(dtype).max)
    )
    return low if kind == "max" else high


def widened(x: Array) -> Array:
    """Narrow floats accumulate in float32."""
    return x.astype(FLOAT32) if is_float(x.dtype) and x.dtype.itemsize < 4 else x


def reduce_type(b: Tracer, x: Var, *, kind: str, axes: tuple[int, ...]) -> TensorType:
    return TensorType(x.dtype, [1 if axis in axes else size for axis, size in enumerate(x.shape)])


@primitive("reduce", reduce_type)
def reduce(x: Array, *, kind: str, axes: tuple[int, ...]) -> Array:
    """The reduced axes stay, with size 1."""
    wide = widened(x)
    total = COMBINERS[kind].reduce(wide, axes, wide.dtype, keepdims=True, initial=identity(kind, wide.dtype))
    return np.asarray(total).astype(x.dtype, copy=False)


@primitive("accumulate", lambda b, x, *, kind, axis: TensorType(x.dtype, x.shape))
def accumulate(x: Array, *, kind: str, axis: int) -> Array:
    """The running result along an axis, each element included in its own."""
    wide = widened(x)
    return COMBINERS[kind].accumulate(wide, axis, wide.dtype).astype(x.dtype, copy=False)
