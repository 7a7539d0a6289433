"""The attention operators of ONNX Runtime, as its CPU kernels compute them."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from graph import dims
from graph.dims import Dim
from graph.errors import ShapeError
from graph.ops.common import (
    along,
    check_rank,
    concat,
    in_float32,
    pad_or_crop,
    pick,
    positions,
    size_of,
    stack,
    take,
)
from graph.ops.flex_attention import attend
from graph.ops.microsoft import matmul_integer_to_float, plus, refuse
from graph.registry import composite
from graph.tracer import Tracer
from graph.types import INT64
from graph.var import Var

_SWAP = (0, 2, 1, 3)


def _split_heads(x: Var, heads: Dim) -> Var:
    check_rank("a projection", x, 3)
    return x.reshape((*x.shape[:2], heads, x.shape[2] // heads)).transpose(_SWAP)


def _join_heads(x: Var) -> Var:
    batch, heads, length, width = x.shape
    return x.transpose(_SWAP).reshape((batch, length, heads * width))


def _cut(b: Tracer, x: Var, axis: int, sizes: Sequence[Dim]) -> list[Var]:
    b.same(x.shape[axis], sum(sizes), "an axis of size {} does not hold Q, K and V, which take {}")
    return [
        take(x, axis, start, size) for start, size in zip(accumulate(sizes, initial=0), sizes, strict=False)
    ]


def _kept_keys(b: Tracer, mask: Var, batch: Dim, total: Dim) -> Var:
    """A mask holds where each row's keys end and perhaps start, or a flag for each key, or for each pair."""
    check_rank("the mask", mask, 1, 2, 3)
    if mask.rank > 1:
        rows = mask.shape[1] if mask.rank == 3 else 1
        return mask.reshape((mask.shape[0], 1, rows, mask.shape[-1])) > 0
    bounds, keys = mask.astype(INT64), b.op.iota(size=total)
    fits = dims.equal(mask.size, batch) + dims.equal(mask.size, 2 * batch)
    b.require(fits, "a mask of {} positions does not fit a batch of {}", mask.size, batch)
    bounds = pad_or_crop(b, bounds, [0], [2 * batch - mask.size])
    ends, starts = (along(take(bounds, 0, at, batch), 0, 4) for at in (0, batch))
    return (keys < ends) & (keys >= starts)


def _multi_head(
    b: Tracer,
    q: Var,
    k: Var,
    v: Var,
    mask: Var | None,
    bias: Var | None,
    past: Sequence[Var],
    *,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    unidirectional: int = 0,
) -> tuple[Var, Var, Var]:
    if past:
        k, v = concat([past[0], k], 2), concat([past[1], v], 2)

    def weigh(scores: Var) -> Var:
        shape = scores.shape
        scores = plus(scores, None if bias is None else bias.widened())
        if mask is not None:
            scores = b.op.where(_kept_keys(b, mask, shape[0], shape[3]), scores, scores + mask_filter_value)
        if unidirectional:
            # A lone query sees every key.
            ahead = (past[0].shape[2] if past else 0) + dims.equal(shape[2], 1) * shape[3]
            scores = b.op.where(positions(b, shape, 3) <= positions(b, shape, 2) + ahead, scores, -np.inf)
        return b.op.Softmax(scores)

    return _join_heads(attend(b, q, k, v, scale or None, weigh)), k, v


def _self_attention(
    b: Tracer,
    projected: Var,
    mask: Var | None,
    past: Var | None,
    bias: Var | None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
    outputs: int,
    **settings: Any,
) -> list[Var]:
    refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    parts = _cut(b, projected, 2, qkv_hidden_sizes or [projected.shape[2] // 3] * 3)
    q, k, v = (_split_heads(part, num_heads) for part in parts)
    cached = []
    if past is not None:
        b.same(past.shape[0], 2, "the past has {} parts, not {}")
        cached = [pick(past, 0, 0), pick(past, 0, 1)]
    y, k, v = _multi_head(b, q, k, v, mask, bias, cached, **settings)
    return [y, stack([k, v], 0)] if outputs > 1 else [y]


@composite("com.microsoft::Attention")
@in_float32
def attention(
    b: Tracer,
    x: Var,
    weights: Var,
    bias: Var | None = None,
    mask: Var | None = None,
    past: Var | None = None,
    attention_bias: Var | None = None,
    past_length: Var | None = None,
    *,
    outputs: int,
    **settings: Any,
) -> list[Var]:
    refuse(past_sequence_length=past_length)
    return _self_attention(
        b, plus(x @ weights, bias), mask, past, attention_bias, outputs=outputs, **settings
    )


@composite("com.microsoft::QAttention")
def quantized_attention(
    b: Tracer,
    x: Var,
    weights: Var,
    bias: Var,
    x_scale: Var,
    weight_scale: Var,
    mask: Var | None = None,
    x_point: Var | None = None,
    weight_point: Var | None = None,
    past: Var | None = None,
    *,
    outputs: int,
    **settings: Any,
) -> list[Var]:
    projected = matmul_integer_to_float(b, x, weights, x_scale, weight_scale, x_point, weight_point, bias)
    return _self_attention(b, projected, mask, past, None, outputs=outputs, **settings)


@composite("com.microsoft::MultiHeadAttention")
def multi_head_attention(
    b: Tracer,
    q: Var,
    k: Var | None = None,
    v: Var | None = None,
    bias: Var | None = None,
    mask: Var | None = None,
    attention_bias: Var | None = None,
    past_key: Var | None = None,
    past_value: Var | None = None,
    past_length: Var | None = None,
    cache_indirection: Var | None = None,
    *,
    num_heads: int,
    outputs: int,
    **settings: Any,
) -> tuple[Var, Var, Var]:
    refuse(past_sequence_length=past_length, cache_indirection=cache_indirection, qk=outputs > 3)
    if k is None or v is None:
        raise ShapeError("packed queries, keys and values are not supported")
    # Keys and values that are already split into heads have had their bias.
    widths = [x.shape[2] if x.rank == 3 else x.shape[1] * x.shape[3] for x in (q, k, v)]
    biases: Sequence[Var | None] = [None] * 3 if bias is None else _cut(b, bias, 0, widths)
    q, k, v = (
        _split_heads(plus(x, part), num_heads) if x.rank == 3 else x
        for x, part in zip((q, k, v), biases, strict=True)
    )
    past = [] if past_key is None or past_value is None else [past_key, past_value]
    return _multi_head(b, q, k, v, mask, attention_bias, past, **settings)


@composite("com.microsoft::RotaryEmbedding")
def rotary_embedding(
    b: Tracer,
    x: Var,
    position_ids: Var,
    cos: Var,
    sin: Var,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
    is_packed_batching: int = 0,
) -> Var:
    refuse(is_packed_batching=is_packed_batching, **{"a scale other than 1": scale != 1})
    check_rank("the input", x, 3, 4)
    check_rank("the cosines", cos, 2)
    turned = rotary_embedding_dim or 2 * cos.shape[1]
    heads = x if x.rank == 4 else _split_heads(x, num_heads or x.shape[2] // turned)
    if position_ids.rank < 2:  # only the first position is given
        position_ids = position_ids.reshape((1, 1)) + b.op.iota(size=heads.shape[2])
    cos, sin = (b.op.Gather(table, position_ids.expand((x.shape[0], heads.shape[2]))) for table in (cos, sin))
    b.require(dims.at_least(cos.shape[2], turned // 2), "the cosines are too few to turn {} elements", turned)
    cos, sin = (take(table, 2, 0, turned // 2) for table in (cos, sin))
    if not isinstance(turned, int):
        turned = 0  # the whole of each head
    y = b.op.RotaryEmbedding(heads, cos, sin, interleaved=interleaved, rotary_embedding_dim=turned)
    return y if x.rank == 4 else _join_heads(y)


def _updated_cache(b: Tracer, past: Var | None, new: Var, start: Var, size: Dim) -> Var:
    """Each row keeps its past up to `start`, takes the new entries, and is zero from there on."""
    batch, heads, length, width = new.shape
    offset = b.op.iota(size=size) - start.reshape((batch, 1))
    nearest = b.op.minimum(b.op.maximum(offset, 0), length - 1)
    fresh = b.op.index(new.transpose(_SWAP), *b.align(positions(b, offset.shape, 0), nearest)).transpose(
        _SWAP
    )
    offset = offset.reshape((batch, 1, size, 1))
    cache = b.op.where(offset < length, fresh, 0)
    if past is None:
        return cache
    check_rank("the past", past, 4)
    past = past.reshape((batch, heads, past.shape[2], width))
    return b.op.where(offset < 0, pad_or_crop(b, past, [0] * 4, [0, 0, size - past.shape[2], 0]), cache)


@composite("com.microsoft::GroupQueryAttention")
def group_query_attention(
    b: Tracer,
    q: Var,
    k: Var | None,
    v: Var | None,
    past_key: Var | None,
    past_value: Var | None,
    last_positions: Var,
    total_length: Var,
    cos: Var | None = None,
    sin: Var | None = None,
    position_ids: Var | None = None,
    bias: Var | None = None,
    sinks: Var | None = None,
    *later: Var | None,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
    causal: int = 1,
    **others: Any,
) -> tuple[Var, Var, Var]:
    refuse(**{name: value != "NONE" and value for name, value in others.items()})
    refuse(**{f"input {k}": operand for k, operand in enumerate(later, 12)}, **{"causal=0": not causal})
    if k is None or v is None:
        counts = [num_heads, kv_num_heads, kv_num_heads]
        q, k, v = _cut(b, _split_heads(q, sum(counts)), 1, counts)
    else:
        q, k, v = _split_heads(q, num_heads), _split_heads(k, kv_num_heads), _split_heads(v, kv_num_heads)
    (batch, _, length, _), total = q.shape, size_of(b, total_length)
    b.require(
        dims.at_least(total, length), "the total length {} is less than the {} new tokens", total, length
    )
    cached = 0 if past_key is None else past_key.shape[2]
    b.require(dims.at_least(cached + length, total), "a past of {} cannot make a total of {}", cached, total)
    ends, size = last_positions.reshape((batch, 1)).astype(INT64) + 1, dims.maximum(total, cached)
    # A first prompt is padded on the right, and has no past. The gather checks the range.
    is_first = b.tensor_of(total) == length
    start = b.op.where(is_first, 0, ends - length)
    start = b.op.index(b.op.iota(size=total - length + 1), b.op.where(start < 0, start - total, start))
    places = start + b.op.iota(size=length)
    if do_rotary:
        if cos is None or sin is None:
            raise ShapeError("do_rotary needs the cosines and the sines")
        turns = places
        if position_ids is not None:  # of which a first prompt reads only one
            base = b.op.index(position_ids.reshape((position_ids.size,)), b.constant(0))
            turns = b.op.where(is_first, base + places, position_ids)
        q, k = (rotary_embedding(b, x, turns, cos, sin, interleaved=rotary_interleaved) for x in (q, k))
    k, v = _updated_cache(b, past_key, k, start, size), _updated_cache(b, past_value, v, start, size)

    def weigh(scores: Var) -> Var:
        if softcap:
            scores = b.op.tanh(scores / softcap) * softcap
        if bias is not None:
            scores = scores + pad_or_crop(b, bias.widened(), [0] * 4, [0, 0, 0, total - bias.shape[3]])
        behind = places.reshape((batch, 1, length, 1)) - b.op.iota(size=total)
        seen = behind >= 0 if local_window_size < 0 else (behind >= 0) & (behind < local_window_size)
        scores = b.op.where(seen, scores, -np.inf)
        if sinks is None and smooth_softmax != 1:
            return b.op.Softmax(scores)
        sink = b.constant(0, scores.dtype) if sinks is None else along(sinks.widened(), 1, 4)
        return take(b.op.Softmax(concat([scores, sink.expand((*scores.shape[:3], 1))], 3)), 3, 0, total)

    return _join_heads(attend(b, q, take(k, 2, 0, total), take(v, 2, 0, total), scale or None, weigh)), k, v
