"""Casts, quantisation and packed formats."""

import ml_dtypes
import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import hybrid
from graph.lower import lower
from graph.onnx.reader import read_onnx
from tests.operators.extensions import run
from tests.operators.oracle import Input, assert_agrees, check, normal, one_node


def codes(dtype, *shape):
    return np.random.default_rng(shape).integers(0, 256, shape).astype(dtype)


def lowered_ops(model):
    return [node.op for node in lower(read_onnx(model)).nodes]


def test_casts_of_strings():
    texts = np.array(["0.1", "-INF", "NaN", "314"], object)
    numbers = np.float32([0.1, -np.inf, np.nan, 314])
    check("Cast", Input(texts), to=1, want=[numbers])
    check("Cast", Input(numbers), to=8, want=[texts])
    check("Cast", Input(np.array([str(2**62 + 1), "-7"], object)), to=7, want=[np.array([2**62 + 1, -7])])


@pytest.mark.parametrize(
    ("mode", "want"), [("up", [1, 2, 2, 2**127]), ("nearest", [1, 1, 2, 2**127]), ("down", [1, 1, 1, 2**127])]
)
def test_rounding_to_powers_of_two(mode, want):
    (y,) = run(*one_node("Cast", Input(np.float32([1, 1.25, 1.5, np.inf])), to=24, round_mode=mode, opset=24))
    assert y.astype(np.float64).tolist() == want


@pytest.mark.parametrize("left", ["u1", "i1"])
@pytest.mark.parametrize("right", ["u1", "i1"])
def test_integer_products_are_exact(left, right):
    x, y, p, q = codes(left, 2, 3, 900), codes(right, 900, 4), codes(left, 2, 3, 1), codes(right, 4)
    want = (x.astype(np.int32) - p) @ (y.astype(np.int32) - q)
    check("MatMulInteger", Input(x), y, Input(p), q, want=[want])
    check("MatMulInteger", Input(x[0, 0]), Input(y), want=[x[0, 0].astype(np.int32) @ y.astype(np.int32)])


def test_zero_points_of_zero_cost_nothing():
    model, _ = one_node("MatMulInteger", Input(codes("u1", 2, 3)), codes("i1", 3, 4), np.uint8(0), np.int8(0))
    assert lowered_ops(model) == ["matmul_integer"]


def test_integer_convolutions_are_exact_beyond_float32():
    x, w = codes("u1", 1, 300, 3, 3) | 192, codes("u1", 2, 300, 3, 3) | 192
    want = ((x.astype(np.int32) - 1) * w).sum((1, 2, 3), np.int32).reshape(1, 2, 1, 1)
    check("ConvInteger", Input(x), w, np.uint8(1), want=[want])


def test_qlinear_conv_by_channel():
    x, w = (Input(codes("u1", 2, 4, 5, 5)), np.float32(0.5), np.uint8(100)), codes("i1", 6, 2, 3, 3) // 2
    weights, result = (
        (w, np.float32(2.0 ** -np.arange(6)), np.zeros(6, "i1")),
        (np.float32(64), np.uint8(128)),
    )
    check("QLinearConv", *x, *weights, *result, codes("i4", 6), group=2, pads=[1, 0, 1, 2])


def test_a_short_last_block():
    scales, points = abs(normal(2, 3, 2)) / 50, codes("i1", 2, 3, 2)
    check("QuantizeLinear", Input(normal(2, 10, 2)), scales, points, axis=1, block_size=4)
    check("DequantizeLinear", Input(codes("i1", 2, 10, 2)), scales, points, axis=1, block_size=4)


def test_large_blocked_weights_fold():
    weights = (codes("i1", 256, 256) // 16).astype(ml_dtypes.int4)
    assert lowered_ops(one_node("DequantizeLinear", weights, normal(256, 8), block_size=32)[0]) == []


@pytest.mark.parametrize("x", [normal(3, 5), abs(normal(4)), np.zeros(3, np.float32)])
def test_dynamic_quantization(x):
    check("DynamicQuantizeLinear", Input(x), outputs=3)


@pytest.mark.parametrize("word", [2, 12])
@pytest.mark.parametrize(
    "coding", [{"bits": 2}, {"bits": 5}, {"radix": 3, "group_size": 5}, {"radix": 4, "group_size": 3}]
)
def test_packing(coding, word):
    x = codes("u1", 13, 2) % 3
    model, feeds = one_node("Pack", Input(x), axis=0, output_type=word, opset=29, **coding)
    (packed,) = ReferenceEvaluator(model).run(None, feeds)
    assert_agrees(model, feeds, [packed])
    check("Unpack", Input(packed), Input(13), axis=0, opset=29, want=[x], **coding)


FORMATS = (
    "q4_0 32 18, q4_1 32 20, q5_0 32 22, q5_1 32 24, q8_0 32 34, q8_1 32 36, q2_k 256 84, q3_k 256 110, "
    "q4_k 256 144, q5_k 256 176, q6_k 256 210, q8_k 256 292, iq4_nl 32 18, iq4_xs 256 136, tq1_0 256 54, "
    "tq2_0 256 66, mxfp4 32 17, q1_0 128 18, q2_0 64 18"
)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # random bytes make some scales infinite
@pytest.mark.parametrize("layout", FORMATS.split(", "))
def test_gguf_formats(layout):
    name, elements, size = layout.split()
    data = Input(codes("u1", 8 * int(size)))
    model, feeds = one_node(
        "DequantizePacked", data, format=f"gguf:{name}", shape=[8, int(elements)], opset=29
    )
    np.testing.assert_array_equal(run(model, feeds), ReferenceEvaluator(model).run(None, feeds), strict=True)


def test_codebook_formats_are_refused():
    model, _ = one_node("DequantizePacked", codes("u1", 66), format="gguf:iq2_xxs", shape=[256], opset=29)
    with pytest.raises(hybrid.ModelError, match="iq2_xxs' is not supported"):
        hybrid.load(model)
