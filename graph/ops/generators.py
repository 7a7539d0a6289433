"""Operators that make a tensor from attributes and sizes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from graph import dims
from graph.dtypes import dtype_of
from graph.errors import ModelError, ShapeError
from graph.ops.common import along, check_rank, in_float32, pick, positions, size_of
from graph.registry import composite
from graph.tracer import Tracer
from graph.types import FLOAT32, FLOAT64, INT64, STRING, Array, DType, is_float
from graph.var import Var

_LITERALS: dict[str, DType] = {"value_int": INT64, "value_float": FLOAT32, "value_string": STRING}


def constant_data(attributes: Mapping[str, Any]) -> Array:
    if len(attributes) != 1:
        raise ModelError(f"it must have one value, not {len(attributes)}")
    [(name, value)] = attributes.items()
    return np.asarray(value, _LITERALS.get(name.removesuffix("s")))


@composite("Constant")
def constant(b: Tracer, **attributes: Any) -> Var:
    return b.constant(constant_data(attributes))


@composite("ConstantOfShape")
def constant_of_shape(b: Tracer, shape: Var, *, value: Array | None = None) -> Var:
    return b.constant(np.float32(0) if value is None else value).reshape(()).expand(b.sizes_of(shape))


@composite("Range")
@in_float32
def range_(b: Tracer, start: Var, limit: Var, delta: Var, *, stash_type: int = 1) -> Var:
    start, limit, delta = (var.reshape(()) for var in (start, limit, delta))
    if delta.known is not None and delta.known == 0:
        raise ShapeError("the step is 0")
    if is_float(start.dtype):
        # The difference is rounded to its own dtype, and the quotient is not.
        count = size_of(b, b.op.ceil((limit - start).astype(FLOAT64) / delta.astype(FLOAT64)).astype(INT64))
    else:
        step = size_of(b, delta)
        b.require(1 - dims.equal(step, 0), "the step is 0")
        count = -((size_of(b, start) - size_of(b, limit)) // step)
    count = count if b.assume(dims.at_least(count, 0)) else dims.maximum(count, 0)
    steps = b.op.iota(size=count).astype(start.dtype) * delta
    return steps if start.known is not None and start.known == 0 else steps + start


@composite("EyeLike")
def eye_like(b: Tracer, x: Var, *, dtype: int | DType | None = None, k: int = 0) -> Var:
    check_rank("the input", x, 2)
    ones = positions(b, x.shape, 1) - positions(b, x.shape, 0) == k
    return ones.astype(x.dtype if dtype is None else dtype_of(dtype))


@composite("OneHot")
def one_hot(b: Tracer, indices: Var, depth: Var, values: Var, *, axis: int = -1) -> Var:
    count = size_of(b, depth.astype(INT64))
    values = values.reshape((2,))
    hot = b.op.Unsqueeze(indices.astype(INT64), (axis,))
    hot = b.op.where(hot < 0, hot + count, hot)
    classes = along(b.op.iota(size=count), hot.axis(axis), hot.rank)
    return b.op.where(hot == classes, pick(values, 0, 1), pick(values, 0, 0))
