"""Primitives that turn dimensions into tensors and back, and the source of randomness."""

import numpy as np

from graph.dims import INT64_MAX, INT64_MIN, Dim, Shape
from graph.primitives.movement import require_sizes
from graph.registry import primitive
from graph.tracer import Tracer
from graph.types import INT64, UINT64, Array, DType, TensorType
from graph.var import Var


def sizes_type(b: Tracer, *, elements: Shape, shape: Shape, dtype: DType) -> TensorType:
    return TensorType(dtype, shape, elements)


@primitive("sizes", sizes_type)
def sizes(*, elements: tuple[int, ...], shape: tuple[int, ...], dtype: DType) -> Array:
    return np.array(elements, dtype).reshape(shape)


def bind_type(b: Tracer, x: Var) -> TensorType:
    assert isinstance(x.size, int)
    return TensorType(INT64, x.shape, tuple(b.fresh(INT64_MIN, INT64_MAX) for _ in range(x.size)))


@primitive("bind", bind_type)
def bind(x: Array) -> Array:
    """Gives each element of a small int64 tensor a symbol."""
    return x


def iota_type(b: Tracer, *, size: Dim) -> TensorType:
    require_sizes(b, (size,))
    return TensorType(INT64, (size,))


@primitive("iota", iota_type)
def iota(*, size: int) -> Array:
    return np.arange(size, dtype=INT64)


@primitive("draw", lambda b: TensorType(UINT64, ()), effect=True)
def draw(*, key: int) -> Array:
    """64 new random bits, which the executor supplies. Random tensors are pure functions of such a key."""
    return np.array(key, UINT64)
