"""The fused operators of com.microsoft, against ONNX Runtime."""

import ml_dtypes
import numpy as np
import pytest

import hybrid
from tests.operators.extensions import check_microsoft as check
from tests.operators.extensions import in_domain
from tests.operators.oracle import Input, assert_agrees, normal, one_node


def tokens(*shape, seed=0):
    return Input(normal(*shape, seed=seed), dynamic=(0, 1))


def codes(dtype, *shape, high=64):
    """Small, because on some CPUs ONNX Runtime's integer kernels saturate."""
    return (
        np.random.default_rng(shape)
        .integers(-high * (np.dtype(dtype).kind == "i"), high, shape)
        .astype(dtype)
    )


def int32(values):
    return Input(np.array(values, np.int32))


def test_activations():
    x = tokens(2, 3, 8)
    check("Gelu", x)
    check("BiasGelu", x, normal(8))
    check("FastGelu", x)
    check("FastGelu", x, normal(8))
    check("QuickGelu", x)
    check("QuickGelu", x, alpha=0.5)


@pytest.mark.parametrize("flags", list(np.ndindex(2, 2, 2, 2)))
def test_fused_matmul(flags):
    settings = dict(zip(("transA", "transB", "transBatchA", "transBatchB"), flags, strict=True))
    check("FusedMatMul", Input(normal(3, 3, 3, 3)), Input(normal(3, 3, 3, 3, seed=1)), alpha=0.5, **settings)


def test_layer_normalizations():
    x, skip, (scale, shift, bias) = tokens(2, 3, 8), tokens(2, 3, 8, seed=1), normal(3, 8)
    assert_agrees(*one_node("SimplifiedLayerNormalization", x, scale, epsilon=1e-3))
    check("SkipLayerNormalization", x, normal(3, 8), scale)
    for op, *rest in ("SkipLayerNormalization", shift, bias), ("SkipSimplifiedLayerNormalization", bias):
        model, feeds = in_domain("com.microsoft", op, x, skip, scale, *rest, outputs=4, epsilon=1e-3)
        model.graph.node[0].output[1] = model.graph.node[0].output[2] = ""
        del model.graph.output[1:3]
        assert_agrees(model, feeds)


@pytest.mark.parametrize("positions", [None, int32([[2, 0, 1], [3, 3, 0]])])
def test_embed_layer_normalization(positions):
    ids, kinds, mask = (
        int32([[4, 0, 2], [1, 1, 3]]),
        int32([[0, 0, 1], [0, 1, 1]]),
        int32([[1, 1, 0], [1, 1, 1]]),
    )
    tables = normal(5, 8), normal(4, 8), normal(2, 8)
    check("EmbedLayerNormalization", ids, kinds, *tables, *normal(2, 8), mask, positions, outputs=3)


MASKS = [
    None,
    int32([2, 3]),
    int32([3, 2, 1, 0]),
    int32([[1, 1, 0], [0, 1, 1]]),
    int32([np.tri(3), np.eye(3)]),
]


@pytest.mark.parametrize("mask", MASKS)
def test_attention_masks(mask):
    operands = tokens(2, 3, 6), normal(6, 20), normal(20), mask, None, normal(1, 2, 3, 3)
    check("Attention", *operands, num_heads=2, qkv_hidden_sizes=[8, 8, 4], scale=0.2)


@pytest.mark.parametrize("length", [1, 3])
def test_attention_with_a_past(length):
    past = Input(normal(2, 2, 2, 5, 4), dynamic=(1, 3))
    operands = tokens(2, length, 8), normal(8, 24), normal(24), None, past
    check("Attention", *operands, num_heads=2, unidirectional=1, outputs=2)


def test_quantized_attention():
    operands = Input(codes("u1", 2, 3, 8), (0, 1)), codes("i1", 8, 24), normal(24), np.float32(0.02)
    check("QAttention", *operands, abs(normal(24)) / 50, MASKS[1], np.uint8(30), codes("i1", 24), num_heads=2)


@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize("mask", [None, int32([5, 4]), int32([[1, 0, 1, 1, 1], [1, 1, 1, 0, 1]])])
def test_multi_head_attention(mask, causal):
    q, k, v = (tokens(2, 3, 8, seed=seed) for seed in range(3))
    past = [Input(normal(2, 2, 2, 4, seed=seed), (0, 2)) for seed in range(2)]
    operands = q, k, v, normal(24), mask, normal(2, 2, 3, 5), *past
    check("MultiHeadAttention", *operands, num_heads=2, unidirectional=causal, outputs=3)


def test_cross_attention():
    check("MultiHeadAttention", tokens(2, 3, 8), tokens(2, 5, 8), tokens(2, 5, 4), num_heads=2)
    k, v = (Input(normal(2, 2, 5, 4, seed=seed), (0, 2)) for seed in range(2))
    check("MultiHeadAttention", tokens(2, 3, 8), k, v, normal(24), num_heads=2)


@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_embedding(interleaved):
    places, tables = Input([[3, 1, 0], [2, 4, 6]]), normal(2, 7, 2)
    check("RotaryEmbedding", tokens(2, 3, 8), places, *tables, interleaved=interleaved)
    check("RotaryEmbedding", Input(normal(2, 2, 3, 4), (0, 2)), Input([2]), *tables, interleaved=interleaved)
    partial = {"num_heads": 2, "rotary_embedding_dim": 4}
    check("RotaryEmbedding", tokens(2, 3, 16), places, *tables, interleaved=interleaved, **partial)


def grouped(length, cached, ends, *rest, packed=False, **attributes):
    batch = len(ends)
    parts = [tokens(batch, length, heads * 16, seed=seed) for seed, heads in enumerate([4, 2, 2])]
    parts = [tokens(batch, length, 128), None, None] if packed else parts
    past = [Input(normal(batch, 2, cached, 16, seed=seed), (0, 2)) for seed in range(2)]
    operands = *parts, *past, int32(np.subtract(ends, 1)), int32(max(ends)), *rest
    return in_domain(
        "com.microsoft",
        "GroupQueryAttention",
        *operands,
        num_heads=4,
        kv_num_heads=2,
        outputs=3,
        **attributes,
    )


@pytest.mark.parametrize(
    ("length", "cached", "ends"),
    [(4, 0, [4, 4]), (1, 4, [5, 5]), (1, 4, [3, 5]), (3, 2, [5]), (1, 8, [2, 6])],
)
@pytest.mark.parametrize(
    "settings",
    [{}, {"packed": True}, {"local_window_size": 2}, {"softcap": 0.5, "scale": 1.0}, {"smooth_softmax": 1}],
)
def test_group_query_attention(length, cached, ends, settings):
    assert_agrees(*grouped(length, cached, ends, **settings))


@pytest.mark.parametrize(("length", "cached", "ends"), [(4, 0, [4, 4]), (1, 4, [3, 5]), (3, 2, [5])])
def test_group_query_attention_with_rotation_bias_and_sinks(length, cached, ends):
    tables, places = normal(2, 13, 8), Input(codes("u1", len(ends), length, high=9).astype(np.int64))
    assert_agrees(*grouped(length, cached, ends, *tables, do_rotary=1))
    bias = Input(normal(len(ends), 1, length, max(ends)))
    assert_agrees(
        *grouped(length, cached, ends, *tables, places, bias, normal(4), do_rotary=1, rotary_interleaved=1)
    )


def test_group_query_attention_checks_its_lengths():
    model, feeds = grouped(1, 4, [5, 5])
    with pytest.raises(hybrid.NodeError, match="out of range"):
        hybrid.load(model).run_sync(feeds | {"x5": np.array([4, 9], np.int32)})


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("points", [False, True])
def test_matmul_n_bits(bits, points):
    packed, scales = codes("u1", 5, 3, 2 * bits, high=256), abs(normal(15)) / 2**bits
    zeros = codes("u1", 5 * -(-3 * bits // 8), high=256) if points else None
    check(
        "MatMulNBits",
        tokens(2, 3, 40),
        packed,
        scales,
        zeros,
        None,
        normal(5),
        K=40,
        N=5,
        bits=bits,
        block_size=16,
    )


def test_matmul_n_bits_with_float_zero_points():
    packed = codes("u1", 5, 2, 8, high=256)
    check("MatMulNBits", tokens(2, 3, 32), packed, normal(10), normal(10, seed=1), K=32, N=5, block_size=16)


@pytest.mark.parametrize("dtype", ["u1", "i1"])
def test_integer_products(dtype):
    weights, scales, points = codes(dtype, 8, 5), abs(normal(5)) / 50, codes(dtype, 5)
    check("DynamicQuantizeMatMul", tokens(2, 3, 8), weights, scales, points, normal(5))
    x = Input(codes("u1", 2, 3, 8))
    check("MatMulIntegerToFloat", x, weights, np.float32(0.1), scales, np.uint8(7), points, normal(5))
    check("QuantizeLinear", tokens(2, 5), scales, points, axis=1)
    check("DequantizeLinear", Input(weights), scales, points, axis=1)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("points", [False, True])
def test_gather_from_packed_bytes(bits, points):
    data, zeros = codes("u1", 6, 8 * bits, high=256), codes("u1", 6, bits // 2, high=256) if points else None
    check(
        "GatherBlockQuantized", data, Input([[5, 0], [-1, 2]]), normal(6, 4), zeros, bits=bits, block_size=16
    )


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
@pytest.mark.parametrize(("gathered", "blocked"), [(0, 1), (1, 0), (1, 1)])
@pytest.mark.parametrize("points", [False, True])
def test_gather_from_four_bit_types(dtype, gathered, blocked, points):
    shape = (20, 2) if blocked else (2, 20)
    data, zeros = codes("u1", 20, 20, high=16).astype(dtype), codes("u1", *shape, high=16).astype(dtype)
    axes = {"gather_axis": gathered, "quantize_axis": blocked, "block_size": 16}
    check(
        "GatherBlockQuantized", data, Input([[19, 0, 3]]), normal(*shape), zeros if points else None, **axes
    )


def test_unsupported_settings_are_refused():
    operands = tokens(2, 3, 8), normal(8, 24), normal(24)
    with pytest.raises(hybrid.ModelError, match="do_rotary is not supported"):
        hybrid.load(in_domain("com.microsoft", "Attention", *operands, num_heads=2, do_rotary=1)[0])
    with pytest.raises(hybrid.ModelError, match="k_quant_type is not supported"):
        hybrid.load(grouped(1, 4, [5], k_quant_type="PER_TENSOR")[0])
