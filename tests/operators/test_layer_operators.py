"""Convolutions, pooling, Resize, recurrent layers and Einsum, with symbolic sizes."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from graph.lower import interpret, lower
from graph.onnx.reader import read_onnx
from tests.operators.oracle import Input, check, ints, normal, one_node

seeded = settings(max_examples=60, derandomize=True, deadline=None, database=None)


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@seeded
@given(
    pairs(7, 9),
    pairs(1, 3),
    pairs(1, 3),
    st.sampled_from(["SAME_UPPER", "SAME_LOWER", "VALID"]),
    st.integers(1, 2),
)
def test_conv_with_automatic_pads(sizes, kernel, strides, auto_pad, group):
    x, w = Input(normal(2, 4, *sizes)), normal(6, 4 // group, *kernel)
    check("Conv", x, w, normal(6), strides=strides, auto_pad=auto_pad, group=group)


@seeded
@given(
    pairs(1, 4),
    pairs(1, 4),
    pairs(1, 3),
    pairs(1, 2),
    pairs(0, 3),
    pairs(0, 3),
    st.integers(1, 2),
    st.booleans(),
)
def test_conv_transpose(sizes, kernel, strides, dilations, before, after, group, extra):
    axes = zip(sizes, kernel, strides, dilations, before, after, strict=True)
    assume(all((n - 1) * s + (k - 1) * d >= a + z for n, k, s, d, a, z in axes))
    check(
        "ConvTranspose",
        *(Input(normal(2, 4, *sizes)), normal(4, 3, *kernel), normal(3 * group)),
        strides=strides,
        dilations=dilations,
        pads=before + after,
        group=group,
        output_padding=[(stride - 1) * extra for stride in strides],
    )


@pytest.mark.parametrize(
    "attributes",
    [
        {"auto_pad": "SAME_UPPER"},
        {"auto_pad": "SAME_LOWER"},
        {"output_shape": [8]},
        {"output_shape": [8], "auto_pad": "SAME_UPPER"},
        {"output_shape": [10]},
    ],
)
def test_conv_transpose_to_a_given_size(attributes):
    check("ConvTranspose", Input(normal(1, 2, 4)), normal(2, 3, 3), strides=[2], **attributes)


@seeded
@given(pairs(5, 8), pairs(2, 3), pairs(1, 3), pairs(1, 2), pairs(0, 1), pairs(0, 1), pairs(0, 1))
def test_pooling(sizes, kernel, strides, dilations, before, after, flags):
    x = Input(normal(2, 2, *sizes))
    window = {"kernel_shape": kernel, "strides": strides, "dilations": dilations, "pads": before + after}
    check("MaxPool", x, outputs=2, ceil_mode=flags[0], storage_order=flags[1], **window)
    check("AveragePool", x, ceil_mode=flags[0], count_include_pad=flags[1], **window)


TRANSFORMS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


@settings(seeded, max_examples=150)
@given(
    pairs(4, 10),
    st.tuples(*[st.sampled_from([0.5, 0.7, 1.5, 2, 3])] * 2),
    st.sampled_from(["nearest", "linear", "cubic"]),
    st.sampled_from(TRANSFORMS),
    st.sampled_from(ROUNDINGS),
    st.booleans(),
)
def test_resize(sizes, scales, mode, transform, rounding, by_size):
    target = ints(1, 2, *(int(size * scale) for size, scale in zip(sizes, scales, strict=True)))
    operands = (None, Input(target, ())) if by_size else (np.float32([1, 1, *scales]),)
    attributes = {"mode": mode, "coordinate_transformation_mode": transform, "nearest_mode": rounding}
    check("Resize", Input(normal(1, 2, *sizes), (2, 3)), None, *operands, **attributes)


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_resize_with_antialiasing(mode):
    x = Input(normal(1, 2, 12, 9), (2, 3))
    check("Resize", x, None, None, ints(1, 2, 5, 4), mode=mode, antialias=1, exclude_outside=1)


def test_symmetric_resize_keeps_the_middle_element():
    attributes = {"coordinate_transformation_mode": "half_pixel_symmetric", "nearest_mode": "floor"}
    check("Resize", Input(np.float32([0, 1, 2, 3, 4])), None, np.float32([0.7]), **attributes)


def test_doubling_needs_no_indices():
    model, _ = one_node("Resize", Input(normal(1, 2, 3, 3)), None, np.float32([1, 1, 2, 2]))
    assert [node.op for node in lower(read_onnx(model)).nodes] == ["reshape", "expand", "reshape"]


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("lengths", [None, np.int32([4, 1, 0])], ids=["full", "ragged"])
@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("RNN", {}),
        ("GRU", {}),
        ("GRU", {"linear_before_reset": 1}),
        ("LSTM", {}),
        ("LSTM", {"clip": 0.5}),
        ("LSTM", {"input_forget": 1}),
    ],
)
def test_recurrent_layers(op, attributes, lengths, direction):
    sides, rows = 1 + (direction == "bidirectional"), 5 * {"RNN": 1, "GRU": 3, "LSTM": 4}[op]
    weights = normal(sides, rows, 2), normal(sides, rows, 5) / 2, normal(sides, 2 * rows)
    state = [Input(normal(sides, 3, 5), (1,))]
    if op == "LSTM":
        state += [Input(normal(sides, 3, 5, seed=1), (1,)), normal(sides, 15)]
    operands = Input(normal(4, 3, 2), (0, 1)), *weights, None if lengths is None else Input(lengths), *state
    check(op, *operands, outputs=2 + (op == "LSTM"), hidden_size=5, direction=direction, **attributes)


def test_recurrent_activations_take_their_parameters_in_order():
    attributes = {
        "activations": ["HardSigmoid", "LeakyRelu"],
        "activation_alpha": [0.3, 0.1],
        "activation_beta": [0.4],
    }
    check(
        "GRU",
        Input(normal(1, 3, 2), (1,)),
        normal(1, 6, 2),
        normal(1, 6, 2, seed=1),
        hidden_size=2,
        **attributes,
    )


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("...ij,...jk", [(2, 1, 3, 4), (5, 4, 2)]),
        ("ij,jk,kl->li", [(2, 3), (3, 4), (4, 5)]),
        ("iji->j", [(3, 2, 3)]),
        ("i,j", [(3,), (4,)]),
        ("ab,ab->", [(3, 2), (3, 2)]),
        ("ab,cb->c", [(3, 1), (4, 2)]),
        ("bA", [(2, 3)]),
        (",i->i", [(), (0,)]),
    ],
)
def test_einsum(equation, shapes):
    arrays = [normal(*shape, seed=k) for k, shape in enumerate(shapes)]
    check("Einsum", *map(Input, arrays), equation=equation, want=[np.asarray(np.einsum(equation, *arrays))])


X, C = normal(2, 4, 3, 5), normal(4)
CASES = [
    ("MatMul", (Input(normal(5)), Input(normal(2, 5, 3))), {}),
    ("MatMul", (Input(normal(1, 4, 5)), Input(normal(3, 5, 2))), {}),
    (
        "Gemm",
        (Input(normal(5, 3)), normal(4, 5), Input(normal(1, 4))),
        {"transA": 1, "transB": 1, "beta": 2.0},
    ),
    ("BatchNormalization", (Input(X), C, -C, C / 2, C * C), {}),
    ("InstanceNormalization", (Input(X), C, -C), {}),
    ("GroupNormalization", (Input(X, (0, 2, 3)), C, -C), {"num_groups": 2}),
    ("LayerNormalization", (Input(X), normal(3, 5)), {"axis": 2, "outputs": 3}),
    ("LRN", (Input(X),), {"size": 3, "alpha": 0.5}),
    ("LpPool", (Input(X),), {"kernel_shape": [2, 2], "p": 3}),
    ("LogSoftmax", (Input(X * 100),), {"axis": 1}),
    ("Softplus", (Input(X * 100),), {}),
    ("ReduceLogSumExp", (Input(X * 100), ints(1, -1)), {"keepdims": 0}),
    ("ReduceMean", (Input((X * 9).astype(np.int32)), ints(1)), {}),
    ("Pow", (Input(ints(2, 3, 4)), np.float32(0.5)), {}),
]


@pytest.mark.parametrize(("op", "operands", "attributes"), CASES, ids=[case[0] for case in CASES])
def test_with_symbolic_sizes(op, operands, attributes):
    check(op, *operands, **attributes)


def test_half_precision_sums_do_not_stall():
    model, feeds = one_node("ReduceMean", Input(np.full(5000, 100, np.float16)))
    assert interpret(read_onnx(model), list(feeds.values()))[0].tolist() == [100]
