"""Primitives whose positions come from data. A negative index counts from the end."""

from collections.abc import Sequence

import numpy as np

from graph import dims
from graph.dims import Dim, Shape
from graph.errors import ShapeError
from graph.primitives.elementwise import shared_dtype
from graph.registry import primitive
from graph.tracer import Tracer
from graph.types import BOOL, INT32, INT64, Array, TensorType, is_float
from graph.var import Var

COMBINERS: dict[str, np.ufunc] = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


def _indexed_shape(b: Tracer, x: Var, indices: Sequence[Var]) -> Shape:
    if not 0 < len(indices) <= x.rank or any(index.dtype.kind not in "iu" for index in indices):
        raise ShapeError(f"cannot index {x.type} with {', '.join(str(index.type) for index in indices)}")
    return b.broadcast_shapes(*(index.shape for index in indices)) + x.shape[len(indices) :]


def _check_range(x: Array, indices: Sequence[Array]) -> None:
    for size, index in zip(x.shape, np.broadcast_arrays(*indices), strict=False):
        outside = index[(index < -size) | (index >= size)]
        if outside.size and all(x.shape[len(indices) :]):
            raise IndexError(f"index {outside[0]} is out of range for an axis of size {size}")


def index_type(b: Tracer, x: Var, *indices: Var) -> TensorType:
    return TensorType(x.dtype, _indexed_shape(b, x, indices))


@primitive("index", index_type)
def index(x: Array, *indices: Array) -> Array:
    """NumPy's `x[i, j, ...]` over the leading axes. The indices must have been through `b.align`."""
    _check_range(x, indices)
    shape = np.broadcast_shapes(*(index.shape for index in indices)) + x.shape[len(indices) :]
    return np.asarray(x[*indices], x.dtype) if all(shape) else np.empty(shape, x.dtype)


def scatter_type(b: Tracer, x: Var, updates: Var, *indices: Var, kind: str) -> TensorType:
    shape = _indexed_shape(b, x, indices)
    message = "updates of shape {} do not fit the indexed shape {}"
    b.require(int(len(shape) == updates.rank), message, updates.shape, shape)
    for given, wanted in zip(updates.shape, shape, strict=True):
        b.require(dims.equal(given, wanted), message, updates.shape, shape)
    return TensorType(shared_dtype(x, updates), x.shape)


@primitive("scatter", scatter_type)
def scatter(x: Array, updates: Array, *indices: Array, kind: str) -> Array:
    """A copy of `x` with `x[i, j, ...]` updated in order. `kind` is "set" or one of `COMBINERS`."""
    _check_range(x, indices)
    result = x.copy()
    if updates.size and kind == "set":
        result[*indices] = updates
    elif updates.size:
        COMBINERS[kind].at(result, indices, updates)
    return result


def compress_type(b: Tracer, x: Var, mask: Var) -> TensorType:
    if x.rank != 1 or mask.rank != 1 or mask.dtype != BOOL:
        raise ShapeError(f"cannot select from {x.type} with {mask.type}")
    size = b.same(x.shape[0], mask.shape[0])
    return TensorType(x.dtype, (b.fresh(0, min(dims.bounds(size)[1], dims.MAX_SIZE)),))


@primitive("compress", compress_type)
def compress(x: Array, mask: Array) -> Array:
    """`x[mask]`, for two vectors of one length. With an iota for `x` it gives positions."""
    return np.compress(mask, x)


def top_type(b: Tracer, x: Var, *, count: Dim, largest: bool) -> TensorType:
    possible = dims.minimum(dims.at_least(count, 0), dims.at_least(x.shape[-1], count))
    b.require(possible, "cannot take {} of {} elements", count, x.shape[-1])
    return TensorType(INT64, (*x.shape[:-1], count))


@primitive("top", top_type)
def top(x: Array, *, count: int, largest: bool) -> Array:
    """The positions of the best elements along the last axis, best first.

    The earlier of two equal elements comes first, and NaN counts as the largest number.
    """
    keys = x.astype(np.float64) if is_float(x.dtype) else x
    if not largest:
        return np.argsort(keys, kind="stable")[..., :count]
    return np.asarray(x.shape[-1] - 1 - np.argsort(keys[..., ::-1], kind="stable")[..., ::-1])[..., :count]


def descend_type(b: Tracer, x: Var, roots: Var, *tables: Var, depth: int) -> TensorType:
    return TensorType(INT32, (x.shape[0], *roots.shape))


@primitive("descend", descend_type)
def descend(
    x: Array, roots: Array, features: Array, thresholds: Array, children: Array, *, depth: int
) -> Array:
    """The leaf that each row of `x` reaches in each tree, after about `depth` steps at most.

    The tables are constant and in range, and have no cycles. A node has four `children`, for a feature that is
    less than its threshold, equal, greater, and NaN. Those of a leaf are the leaf itself.
    """
    nodes = np.broadcast_to(roots, (len(x), len(roots)))
    while True:
        value, limit = np.take_along_axis(x, features[nodes], 1), thresholds[nodes]
        outcome = np.sum([~(value < limit), ~(value <= limit), np.isnan(value)], 0)
        before, nodes = nodes, children[nodes, outcome]
        if np.array_equal(before, nodes):
            return np.asarray(nodes)
