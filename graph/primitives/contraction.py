"""Matrix products, and windows that slide over the axes after batch and channel."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from graph import dims
from graph.allowance import ARRAY_OBJECT, admit
from graph.dims import Shape
from graph.errors import ShapeError
from graph.primitives.elementwise import shared_dtype
from graph.primitives.indexing import COMBINERS
from graph.primitives.movement import Ints, require_sizes
from graph.primitives.reduction import identity, widened
from graph.registry import primitive
from graph.tracer import Tracer
from graph.types import FLOAT64, INT32, Array, TensorType
from graph.var import Var


def _product_shape(b: Tracer, x: Var, y: Var) -> Shape:
    b.same(x.shape[-1], y.shape[-2], "cannot contract {} with {}")
    return (*b.broadcast_shapes(x.shape[:-2], y.shape[:-2]), x.shape[-2], y.shape[-1])


def _product(x: Array, y: Array) -> Array:
    if x.size and y.size:
        return np.asarray(x @ y)
    # NumPy would visit every empty matrix, of which there can be any number.
    return np.zeros((*np.broadcast_shapes(x.shape[:-2], y.shape[:-2]), x.shape[-2], y.shape[-1]), x.dtype)


@primitive("matmul", lambda b, x, y: TensorType(shared_dtype(x, y), _product_shape(b, x, y)))
def matmul(x: Array, y: Array) -> Array:
    """Both have two axes or more, and must have been through `b.align(x, y, keep=2)`."""
    return _product(widened(x), widened(y)).astype(x.dtype, copy=False)


def matmul_integer_type(b: Tracer, x: Var, y: Var) -> TensorType:
    if x.dtype != np.uint8 or y.dtype != np.int8:
        raise ShapeError(f"expected uint8 and int8, not {x.dtype.name} and {y.dtype.name}")
    return TensorType(INT32, _product_shape(b, x, y))


@primitive("matmul_integer", matmul_integer_type)
def matmul_integer(x: Array, y: Array) -> Array:
    """As `matmul`, from uint8 and int8 to exact int32 sums."""
    return _product(x.astype(FLOAT64), y.astype(FLOAT64)).astype(np.int64).astype(INT32)


def matmul_coded_type(b: Tracer, x: Var, codes: Var, scales: Var, points: Var, *, bits: int) -> TensorType:
    blocks, block, columns = codes.shape
    b.same(x.shape[-1], blocks * block, "cannot contract {} with {}")
    return TensorType(shared_dtype(x, scales, points), (*x.shape[:-1], columns))


@primitive("matmul_coded", matmul_coded_type)
def matmul_coded(x: Array, codes: Array, scales: Array, points: Array, *, bits: int) -> Array:
    """A float32 `x` of two axes or more, times constant weights that stay quantised.

    `codes` is uint8 [blocks, block, columns], of 2, 4 or 8 `bits`, and a block fills whole 32-bit words.
    `scales` and `points` are finite, and [blocks, 1, columns].
    """
    return np.asarray(x @ ((codes - points) * scales).reshape(-1, codes.shape[-1]))


def _window_shape(
    b: Tracer, x: Var, window: Shape, *, strides: Ints, dilations: Ints, before: Shape, after: Shape
) -> Shape:
    if not x.rank - 2 == len(window) == len(strides) == len(dilations) == len(before) == len(after) > 0:
        raise ShapeError(f"a window of {len(window)} axes, with its strides and pads, does not fit {x.type}")
    if min(*strides, *dilations) < 1:
        raise ShapeError("strides and dilations must be positive")
    require_sizes(b, before + after)
    shape = []
    for size, taps, stride, dilation, low, high in zip(
        x.shape[2:], window, strides, dilations, before, after, strict=True
    ):
        b.require(dims.at_least(taps, 1), "the window {} is empty", window)
        room = size + low + high - (taps - 1) * dilation - 1
        b.require(
            dims.at_least(room, 0), "an input of shape {} is too small for the window {}", x.shape, window
        )
        shape.append(room // stride + 1)
    return tuple(shape)


def _taps(
    x: Array, fill: float, window: Ints, *, strides: Ints, dilations: Ints, before: Ints, after: Ints
) -> Iterator[tuple[Ints, Array]]:
    """Each position in the window, with what it sees at every output position."""
    admit(math.prod((*x.shape[:2], *map(sum, zip(x.shape[2:], before, after, strict=True)))) * x.itemsize)
    admit(math.prod(window) * ARRAY_OBJECT)
    padded = np.pad(
        x, [(0, 0), (0, 0), *zip(before, after, strict=True)], constant_values=np.array(fill, x.dtype)
    )
    for tap in np.ndindex(window):
        axes = zip(tap, window, padded.shape[2:], strides, dilations, strict=True)
        yield tap, padded[:, :, *(slice(t * d, n - (k - 1 - t) * d, s) for t, k, n, s, d in axes)]


def conv_type(b: Tracer, x: Var, w: Var, *, group: int, **geometry: Any) -> TensorType:
    spatial = _window_shape(b, x, w.shape[2:], **geometry)
    b.require(
        int(group > 0) and dims.equal(w.shape[0] % group, 0),
        "{} filters do not form {} groups",
        w.shape[0],
        group,
    )
    b.same(x.shape[1], w.shape[1] * group, "the input has {} channels, but the weights take {}")
    return TensorType(shared_dtype(x, w), (x.shape[0], w.shape[0], *spatial))


@primitive("conv", conv_type)
def conv(x: Array, w: Array, *, group: int, **geometry: Any) -> Array:
    """ONNX's Conv without bias. The geometry is `strides`, `dilations`, and the pads `before` and `after`."""
    filters: Any = widened(w).reshape(group, w.shape[0] // group, *w.shape[1:])
    total: Any = 0
    for tap, seen in _taps(widened(x), 0, w.shape[2:], **geometry):
        columns = seen.reshape(x.shape[0], group, w.shape[1], int(np.prod(seen.shape[2:])))
        total += (filters[..., *tap] @ columns).reshape(x.shape[0], w.shape[0], *seen.shape[2:])
    return np.asarray(total, x.dtype)


def pool_type(b: Tracer, x: Var, *, kind: str, window: Ints, **geometry: Any) -> TensorType:
    return TensorType(x.dtype, (*x.shape[:2], *_window_shape(b, x, window, **geometry)))


@primitive("pool", pool_type)
def pool(x: Array, *, kind: str, window: Ints, **geometry: Any) -> Array:
    """Reduces each window, leaving its padding out. The geometry is that of `conv`."""
    wide = widened(x)
    total: Any = None
    for _, seen in _taps(wide, identity(kind, wide.dtype), window, **geometry):
        total = seen if total is None else COMBINERS[kind](total, seen)
    return np.asarray(total, x.dtype)
