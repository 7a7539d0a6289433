"""Primitives that rearrange elements without reading them."""

from typing import Any

import numpy as np

from graph import dims
from graph.dims import Dim, Shape
from graph.errors import ShapeError
from graph.primitives.elementwise import shared_dtype
from graph.registry import primitive
from graph.tracer import Tracer
from graph.types import Array, TensorType
from graph.var import Var

Ints = tuple[int, ...]


def _from_data(size: Dim) -> bool:
    return any(symbol.low < 0 for symbol in dims.symbols_in(size))


def require_sizes(b: Tracer, shape: Shape) -> None:
    """Requires every size to be possible. Those that came from data may be anything."""
    for size in shape:
        b.require(dims.at_least(size, 0), "shape {} has a negative size", shape)
        if _from_data(size) or isinstance(size, int):
            b.require(dims.at_least(dims.MAX_SIZE, size), "shape {} is too large", shape)


def _require_shape(b: Tracer, shape: Shape) -> None:
    """Also keeps the product of several sizes from data small, so that 64-bit code cannot wrap it around."""
    require_sizes(b, shape)
    if sum(map(_from_data, shape)) > 1:
        for axis in range(1, len(shape)):
            room = dims.MAX_SIZE // dims.maximum(dims.product(shape[:axis]), 1)
            b.require(dims.at_least(room, shape[axis]), "shape {} is too large", shape)


def reshape_type(b: Tracer, x: Var, *, shape: Shape) -> TensorType:
    _require_shape(b, shape)
    b.require(dims.equal(x.size, dims.product(shape)), "cannot reshape {} to {}", x.shape, shape)
    return TensorType(x.dtype, shape)


@primitive("reshape", reshape_type)
def reshape(x: Array, *, shape: Ints) -> Array:
    """Every size is given: there is no -1."""
    return x.reshape(shape)


def transpose_type(b: Tracer, x: Var, *, perm: Ints) -> TensorType:
    if sorted(perm) != list(range(x.rank)):
        raise ShapeError(f"{list(perm)} is no permutation of {x.rank} axes")
    return TensorType(x.dtype, [x.shape[axis] for axis in perm])


@primitive("transpose", transpose_type)
def transpose(x: Array, *, perm: Ints) -> Array:
    return x.transpose(perm)


def expand_type(b: Tracer, x: Var, *, shape: Shape) -> TensorType:
    _require_shape(b, shape)
    b.require(int(len(shape) >= x.rank), "cannot expand {} to {}", x.shape, shape)
    for old, new in zip(reversed(x.shape), reversed(shape), strict=False):
        if not b.holds(dims.equal(old, new)):
            b.require(dims.equal(old, new) + dims.equal(old, 1), "cannot expand {} to {}", x.shape, shape)
    return TensorType(x.dtype, shape)


@primitive("expand", expand_type)
def expand(x: Array, *, shape: Ints) -> Array:
    """Broadcasts one way, to exactly `shape`."""
    return np.broadcast_to(x, shape)


def slice_type(b: Tracer, x: Var, *, starts: Shape, steps: Shape, sizes: Shape) -> TensorType:
    return TensorType(x.dtype, sizes)


@primitive("slice", slice_type)
def slice_(x: Array, *, starts: Ints, steps: Ints, sizes: Ints) -> Array:
    """Element i of each axis is `start + i * step`. The caller makes sure that these are in range."""
    strided = np.asarray(x[*map(slice, starts, [None] * x.ndim, steps)], x.dtype)
    return np.asarray(strided[*map(slice, sizes)], x.dtype)


def concat_type(b: Tracer, *parts: Var, axis: int) -> TensorType:
    shape = list(parts[0].shape)
    for part in parts[1:]:
        b.same(len(shape), part.rank, "cannot join tensors of ranks {} and {}")
        for k, size in enumerate(part.shape):
            message = f"cannot join tensors with sizes {{}} and {{}} on axis {k}"
            shape[k] = shape[k] + size if k == axis else b.same(shape[k], size, message)
    return TensorType(shared_dtype(*parts), shape)


@primitive("concat", concat_type)
def concat(*parts: Array, axis: int) -> Array:
    """`axis` counts from the front, here and in every primitive."""
    return np.concatenate(parts, axis)


def append_type(b: Tracer, store: Var, *parts: Var, axis: int, start: Dim) -> TensorType:
    length = start + sum(part.shape[axis] for part in parts)
    return TensorType(store.dtype, (*store.shape[:axis], length, *store.shape[axis + 1 :]))


@primitive("append", append_type)
def append(store: Array, *parts: Array, axis: int, start: int) -> Array:
    """The one primitive that writes to an operand. Only `graph.growth` applies it, to a run's own store."""
    leading, end = (slice(None),) * axis, start + sum(part.shape[axis] for part in parts)
    np.concatenate(parts, axis, out=store[*leading, start:end])
    return store[*leading, :end]


def pad_type(b: Tracer, x: Var, fill: Var, *, before: Shape, after: Shape, mode: str) -> TensorType:
    if mode not in ("constant", "edge", "reflect", "wrap") or fill.rank:
        raise ShapeError(f"cannot pad in mode {mode!r} with a value of rank {fill.rank}")
    require_sizes(b, before + after)
    for size, low, high in zip(x.shape, before, after, strict=True):
        if mode != "constant":
            b.require(dims.at_least(size, 1) + dims.equal(low + high, 0), f"cannot {mode}-pad an empty axis")
    return TensorType(
        shared_dtype(x, fill), [sum(sizes) for sizes in zip(x.shape, before, after, strict=True)]
    )


@primitive("pad", pad_type)
def pad(x: Array, fill: Array, *, before: Ints, after: Ints, mode: Any) -> Array:
    """No amount is negative. `fill` is a scalar, which only the constant mode reads."""
    if mode != "constant":
        return np.pad(x, list(zip(before, after, strict=True)), mode) if x.ndim else x
    result = np.full([sum(sizes) for sizes in zip(x.shape, before, after, strict=True)], fill, x.dtype)
    result[tuple(slice(low, low + size) for low, size in zip(before, x.shape, strict=True))] = x
    return result
