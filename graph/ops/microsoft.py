"""The fused operators of ONNX Runtime that published models hold, taken apart again."""

from typing import Any

import numpy as np

from graph import dims
from graph.allowance import admit
from graph.errors import ModelError
from graph.ops.common import check_choice, check_rank, in_float32, mean, move_axis, pick, reduce, take
from graph.ops.quantize import UINT8, by_column
from graph.registry import composite
from graph.tracer import Tracer
from graph.types import FLOAT32, INT32, is_float
from graph.var import Var


def refuse(**features: Any) -> None:
    """Each must be an omitted input, or an attribute that is 0."""
    for name, given in features.items():
        if isinstance(given, Var) or given:
            raise ModelError(f"{name} is not supported")


def plus(x: Var, bias: Var | None) -> Var:
    return x if bias is None else x + bias


@composite("com.microsoft::Gelu")
@composite("com.microsoft::BiasGelu")
@in_float32
def bias_gelu(b: Tracer, x: Var, bias: Var | None = None) -> Var:
    return b.op.Gelu(plus(x, bias))


@composite("com.microsoft::FastGelu")
@in_float32
def fast_gelu(b: Tracer, x: Var, bias: Var | None = None) -> Var:
    return b.op.Gelu(plus(x, bias), approximate="tanh")


@composite("com.microsoft::QuickGelu")
def quick_gelu(b: Tracer, x: Var, *, alpha: float = 1.702) -> Var:
    return b.op.Swish(x, alpha=alpha)


@composite("com.microsoft::FusedMatMul")
@in_float32
def fused_matmul(
    b: Tracer,
    x: Var,
    y: Var,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Var:
    def arranged(operand: Var, batch_last: int, transposed: int) -> Var:
        operand = move_axis(operand, 0, -2) if batch_last else operand
        return move_axis(operand, -1, -2) if transposed and operand.rank > 1 else operand

    return arranged(x, transBatchA, transA) @ arranged(y, transBatchB, transB) * alpha


@composite("SimplifiedLayerNormalization")
def simplified_layer_normalization(
    b: Tracer, x: Var, scale: Var, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Var, Var]:
    wide = x.widened()
    inverse = 1 / b.op.sqrt(mean(wide * wide, range(x.axis(axis), x.rank)) + epsilon)
    return (wide * inverse * scale.astype(wide.dtype)).astype(scale.dtype), inverse.astype(FLOAT32)


@composite("com.microsoft::SkipLayerNormalization")
@in_float32
def skip_layer_normalization(
    b: Tracer,
    x: Var,
    skip: Var,
    scale: Var,
    shift: Var | None = None,
    bias: Var | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Var, ...]:
    total = plus(x + skip, bias)
    return *b.apply("LayerNormalization", total, scale, shift, epsilon=epsilon), total


@composite("com.microsoft::SkipSimplifiedLayerNormalization")
@in_float32
def skip_simplified_layer_normalization(
    b: Tracer, x: Var, skip: Var, scale: Var, bias: Var | None = None, *, epsilon: float = 1e-12
) -> tuple[Var, ...]:
    total = plus(x + skip, bias)
    y, inverse = simplified_layer_normalization(b, total, scale, epsilon=epsilon)
    return y, b.constant(0, inverse.dtype).expand(inverse.shape), inverse, total


@composite("com.microsoft::EmbedLayerNormalization")
def embed_layer_normalization(
    b: Tracer,
    ids: Var,
    segment_ids: Var | None,
    words: Var,
    places: Var,
    segments: Var | None,
    scale: Var,
    shift: Var,
    mask: Var | None = None,
    position_ids: Var | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Var, Var, Var]:
    check_rank("input_ids", ids, 2)
    position_ids = b.op.iota(size=ids.shape[1]) if position_ids is None else position_ids
    total = b.op.Add(b.op.Gather(words, ids), b.op.Gather(places, position_ids))
    if segments is not None and segment_ids is not None:
        total = b.op.Add(total, b.op.Gather(segments, segment_ids))
    mask = b.constant(0, INT32).expand(ids.shape) if mask is None else mask
    lengths = pick(reduce((mask == 1).astype(INT32), "sum", [1]), 1, 0)
    return b.apply("LayerNormalization", total, scale, shift, epsilon=epsilon)[0], lengths, total


@composite("com.microsoft::MatMulIntegerToFloat")
def matmul_integer_to_float(
    b: Tracer,
    x: Var,
    y: Var,
    x_scale: Var,
    y_scale: Var,
    x_point: Var | None = None,
    y_point: Var | None = None,
    bias: Var | None = None,
) -> Var:
    # ONNX Runtime's optimiser hands over the two scales in either order, so both broadcast as in Mul.
    factor = by_column(x_scale.widened()) * by_column(y_scale.widened())
    scaled = b.op.MatMulInteger(x, y, x_point, y_point).astype(FLOAT32) * factor
    return plus(scaled.astype(x_scale.dtype), bias)


@composite("com.microsoft::DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    b: Tracer, x: Var, y: Var, y_scale: Var, y_point: Var | None = None, bias: Var | None = None
) -> Var:
    codes, scale, point = b.apply("DynamicQuantizeLinear", x)
    return matmul_integer_to_float(b, codes, y, scale, y_scale, point, y_point, bias)


def _unpacked(b: Tracer, packed: Var, count: dims.Dim, bits: int) -> Var:
    check_choice("bits", bits, (2, 4, 8))
    return b.op.Unpack(packed, b.tensor_of(count), bits=bits)


@composite("com.microsoft::MatMulNBits")
def matmul_n_bits(
    b: Tracer,
    x: Var,
    packed: Var,
    scales: Var,
    points: Var | None = None,
    g_idx: Var | None = None,
    bias: Var | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Var:
    """`accuracy_level` only permits a loss of accuracy, and none is taken."""
    refuse(g_idx=g_idx, weight_prepacked=weight_prepacked)
    blocks = dims.ceildiv(K, block_size)
    codes = _unpacked(b, packed.reshape((N, packed.size // N)), blocks * block_size, bits)
    if points is None:
        admit(N * -(-K // block_size))
        points = b.constant(np.full((N, blocks), 2 ** (bits - 1), UINT8))
    elif points.dtype == UINT8:
        points = _unpacked(b, points.reshape((N, points.size // N)), blocks, bits)
    scales, points = scales.widened().reshape((N, blocks)), points.reshape((N, blocks))
    known = all(var.known is not None for var in (codes, scales, points)) and np.isfinite(scales.known).all()
    if known and x.rank > 1 and N * K and K % block_size == 0 and block_size * bits % 32 == 0:
        parts = (
            var.reshape((N, blocks, var.size // (N * blocks))).transpose((1, 2, 0))
            for var in (codes, scales, points.astype(scales.dtype))
        )
        return plus(b.op.matmul_coded(x.widened(), *parts, bits=bits).astype(x.dtype), bias)
    weights = take(b.op.DequantizeLinear(codes, scales, points, axis=1, block_size=block_size), 1, 0, K)
    return plus((x.widened() @ weights.transpose((1, 0))).astype(x.dtype), bias)


@composite("com.microsoft::GatherBlockQuantized")
def gather_block_quantized(
    b: Tracer,
    data: Var,
    indices: Var,
    scales: Var,
    points: Var | None = None,
    *,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    block_size: int = 128,
    bits: int = 4,
) -> Var:
    """Gathers first where it can, so that a large table stays quantised."""
    refuse(**{f"data of {data.dtype.name}": is_float(data.dtype), "a block size of 0": not block_size})
    axis, blocked, is_packed = data.axis(gather_axis), data.axis(quantize_axis), data.dtype == UINT8
    if is_packed:
        refuse(**{"packing along any axis but the last": blocked != data.rank - 1 or axis == blocked})
    else:  # compiled code has no 4-bit types
        data, points = data.astype(np.int8), None if points is None else points.astype(np.int8)
    if axis == blocked:
        table = b.op.DequantizeLinear(data, scales, points, axis=blocked, block_size=block_size)
        return b.op.Gather(table, indices, axis=axis)
    data, scales = b.op.Gather(data, indices, axis=axis), b.op.Gather(scales, indices, axis=axis)
    points = None if points is None else b.op.Gather(points, indices, axis=axis)
    if is_packed:
        data = _unpacked(b, data, data.shape[-1] * 8 // bits, bits)
        middle = b.constant(2 ** (bits - 1), UINT8).expand(scales.shape)
        points = middle if points is None else _unpacked(b, points, scales.shape[-1], bits)
    blocked += (indices.rank - 1) * (blocked > axis)
    return b.op.DequantizeLinear(data, scales, points, axis=blocked, block_size=block_size)
