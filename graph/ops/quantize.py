"""Linear quantisation. Integer products are summed exactly."""

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from graph import dims
from graph.dtypes import dtype_of, is_integer
from graph.errors import ShapeError
from graph.ops.cast import convert
from graph.ops.common import along, pad_or_crop, replaced, take
from graph.registry import composite
from graph.tracer import Tracer
from graph.types import FLOAT32, FLOAT64, INT32, INT64, DType, is_float
from graph.var import Var

UINT8, INT8 = np.dtype(np.uint8), np.dtype(np.int8)


def _unless_zero(point: Var | None) -> Var | None:
    """None for a zero point that is known to be 0, so that it costs nothing."""
    is_zero = point is None or (point.known is not None and not point.known.astype(FLOAT32).any())
    return None if is_zero else point


def _along(b: Tracer, parameter: Var, x: Var, axis: int) -> Var:
    """Shapes a scale or a zero point, of one element or one for each position on an axis, to broadcast."""
    if parameter.size == 1:
        return parameter.reshape(())
    if parameter.rank != 1:
        raise ShapeError(f"expected a scalar or a vector of parameters, not {parameter.type}")
    axis, size = x.axis(axis), parameter.shape[0]
    fits = dims.equal(size, x.shape[axis]) + dims.equal(size, 1)
    b.require(fits, "{} parameters do not fit an axis of size {}", size, x.shape[axis])
    return along(parameter, axis, x.rank)


def _with_parameters(
    b: Tracer,
    function: Callable[[Var, Var, Var | None], Var],
    x: Var,
    scale: Var,
    point: Var | None,
    axis: int,
    block_size: int,
) -> Var:
    """Applies `function(x, scale, point)`, with the three shaped to broadcast."""
    point = _unless_zero(point)
    if not block_size or (scale.size == 1 and scale.rank < max(x.rank, 1)):
        return function(x, _along(b, scale, x, axis), None if point is None else _along(b, point, x, axis))
    # Blocks get an axis of their own. Repeating the scales instead would keep weights from folding.
    axis = x.axis(axis)
    head, size, tail = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    count, zeros = dims.ceildiv(size, block_size), [0] * x.rank
    b.same(scale.rank, x.rank, "blocked scales have rank {}, but the data has rank {}")
    for given, wanted in zip(scale.shape, (*head, count, *tail), strict=True):
        b.same(given, wanted, "blocked scales have an axis of size {}, not {}")
    padded = pad_or_crop(b, x, zeros, replaced(zeros, axis, count * block_size - size))
    each = (*head, count, 1, *tail)
    blocks = padded.reshape((*head, count, block_size, *tail))
    y = function(blocks, scale.reshape(each), None if point is None else point.reshape(each))
    return take(y.reshape(padded.shape), axis, 0, size)


def _quantize(b: Tracer, scaled: Var, point: Var | None, dtype: DType, saturate: int = 1) -> Var:
    scaled = convert(b, scaled, FLOAT64 if scaled.dtype == FLOAT64 or dtype.itemsize > 2 else FLOAT32)
    if is_integer(dtype):
        scaled = b.op.round(scaled)
    if point is not None:
        scaled = scaled + convert(b, point, scaled.dtype)
    if is_integer(dtype):
        limits = ml_dtypes.iinfo(dtype)
        scaled = b.op.minimum(b.op.maximum(scaled, limits.min), limits.max)
    return convert(b, scaled, dtype, saturate=saturate)


@composite("com.microsoft::QuantizeLinear")
@composite("QuantizeLinear")
def quantize_linear(
    b: Tracer,
    x: Var,
    scale: Var,
    point: Var | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Var:
    dtype = dtype_of(output_dtype) if output_dtype else UINT8 if point is None else point.dtype
    usable = is_float(scale.dtype) and scale.dtype.itemsize > 1
    divided_in = dtype_of(precision) if precision else scale.dtype if usable else FLOAT32

    def quantize(x: Var, scale: Var, point: Var | None) -> Var:
        return _quantize(b, convert(b, x, divided_in) / convert(b, scale, divided_in), point, dtype, saturate)

    return _with_parameters(b, quantize, x, scale, point, axis, block_size)


@composite("com.microsoft::DequantizeLinear")
@composite("DequantizeLinear")
def dequantize_linear(
    b: Tracer,
    x: Var,
    scale: Var,
    point: Var | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Var:
    dtype = dtype_of(output_dtype) if output_dtype else scale.dtype
    wide = FLOAT64 if dtype == FLOAT64 else FLOAT32

    def dequantize(x: Var, scale: Var, point: Var | None) -> Var:
        if point is not None:
            exact = INT64 if x.dtype.itemsize > 2 else wide
            x = convert(b, x, exact) - convert(b, point, exact)
        return (convert(b, x, wide) * convert(b, scale, wide)).astype(dtype)

    return _with_parameters(b, dequantize, x, scale, point, axis, block_size)


@composite("DynamicQuantizeLinear")
def dynamic_quantize_linear(b: Tracer, x: Var) -> tuple[Var, Var, Var]:
    axes = tuple(range(x.rank))
    low = b.op.minimum(b.op.reduce(x, kind="min", axes=axes).reshape(()), 0)
    high = b.op.maximum(b.op.reduce(x, kind="max", axes=axes).reshape(()), 0)
    scale = b.op.where(high == low, 1, (high - low) / 255)
    point = _quantize(b, -low / scale, None, UINT8)
    return _quantize(b, x / scale, point, UINT8), scale, point


def _as_bytes(b: Tracer, x: Var, point: Var | None, dtype: DType) -> tuple[Var, Var | None]:
    """Moves values and their zero point together into the range of `dtype`."""
    if x.dtype not in (UINT8, INT8):
        raise ShapeError(f"expected uint8 or int8, not {x.dtype.name}")
    point = b.constant(0, INT32) if point is None else point.astype(INT32)
    if x.dtype != dtype:
        x = b.op.bitcast(x, dtype=UINT8) if dtype == UINT8 else x
        x, point = b.op.bitcast(x ^ 128, dtype=dtype), point + (128 if dtype == UINT8 else -128)
    return x, _unless_zero(point)


def _by_row(parameter: Var) -> Var:
    """A vector that belongs to the left operand of a product has one element for each row."""
    if parameter.size == 1:
        return parameter.reshape(())
    return parameter.reshape((*parameter.shape, 1)) if parameter.rank == 1 else parameter


def by_column(parameter: Var) -> Var:
    return parameter.reshape(()) if parameter.size == 1 else parameter


@composite("MatMulInteger")
def matmul_integer(b: Tracer, x: Var, y: Var, x_point: Var | None = None, y_point: Var | None = None) -> Var:
    if not x.rank or not y.rank:
        raise ShapeError("a scalar is no matrix")
    left, x_point = _as_bytes(b, x.reshape((1, *x.shape)) if x.rank == 1 else x, x_point, UINT8)
    right, y_point = _as_bytes(b, y.reshape((*y.shape, 1)) if y.rank == 1 else y, y_point, INT8)
    total = b.op.matmul_integer(*b.align(left, right, keep=2))
    # (x - p)(y - q) sums to xy - p * sum(y) - q * sum(x - p).
    if x_point is not None:
        columns = b.op.reduce(right.astype(INT32), kind="sum", axes=(right.rank - 2,))
        total = total - _by_row(x_point) * columns
    if y_point is not None:
        rows = b.op.reduce(left.astype(INT32), kind="sum", axes=(left.rank - 1,))
        if x_point is not None:
            rows = rows - _by_row(x_point) * left.shape[-1]
        total = total - rows * by_column(y_point)
    *batch, height, width = total.shape
    return total.reshape((*batch, *[height][: x.rank - 1], *[width][: y.rank - 1]))


@composite("QLinearMatMul")
def qlinear_matmul(
    b: Tracer, x: Var, x_scale: Var, x_point: Var, y: Var, y_scale: Var, y_point: Var, scale: Var, point: Var
) -> Var:
    if is_float(x.dtype) or is_float(y.dtype):
        left = x.astype(FLOAT32) - _by_row(x_point).astype(FLOAT32)
        total = left @ (y.astype(FLOAT32) - by_column(y_point).astype(FLOAT32))
    else:
        total = matmul_integer(b, x, y, x_point, y_point).astype(FLOAT32)
    factor = _by_row(x_scale).astype(FLOAT32) * by_column(y_scale).astype(FLOAT32)
    factor = factor / _by_row(scale).astype(FLOAT32)
    return _quantize(b, total * factor, _unless_zero(_by_row(point)), point.dtype)


@composite("ConvInteger")
def conv_integer(
    b: Tracer, x: Var, w: Var, x_point: Var | None = None, w_point: Var | None = None, **geometry: Any
) -> Var:
    """Convolves in a float type that holds every partial sum exactly."""

    def centred(values: Var, point: Var | None, axis: int) -> Var:
        values, point = values.astype(FLOAT32), _unless_zero(point)
        return values if point is None else values - _along(b, point, values, axis).astype(FLOAT32)

    x, w = centred(x, x_point, 1), centred(w, w_point, 0)
    reach = dims.bounds(dims.product(w.shape[1:]))[1] * 255
    if w.known is not None:
        reach = np.abs(w.known).sum(tuple(range(1, w.rank)), FLOAT64).max(initial=0)
    exact = FLOAT32 if reach * 255 <= 2**24 else FLOAT64
    return b.op.Conv(x.astype(exact), w.astype(exact), **geometry).astype(INT32)


@composite("QLinearConv")
def qlinear_conv(
    b: Tracer,
    x: Var,
    x_scale: Var,
    x_point: Var,
    w: Var,
    w_scale: Var,
    w_point: Var,
    scale: Var,
    point: Var,
    bias: Var | None = None,
    **geometry: Any,
) -> Var:
    total = conv_integer(b, x, w, x_point, w_point, **geometry)
    if bias is not None:
        total = total + _along(b, bias, total, 1)
    factor = x_scale.reshape(()) * _along(b, w_scale, total, 1) / scale.reshape(())
    return _quantize(b, total.astype(FLOAT32) * factor, _unless_zero(point.reshape(())), point.dtype)
