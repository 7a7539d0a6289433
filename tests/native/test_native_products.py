"""Matrix products, convolutions and pools."""

import numpy as np
import pytest

from graph.lower import interpret
from tests.native.harness import DTYPES, graph_of, native, whole

NUMBERS = [dtype for dtype in DTYPES if dtype != "bool"]


@pytest.mark.parametrize("dtype", NUMBERS)
def test_products_of_each_dtype(dtype):
    w = whole(dtype, 13, 37)
    native(
        lambda b, x, y: (b.op.matmul(x, y), b.op.matmul(x, w)), f"{dtype} m 13", f"{dtype} 13 n"
    ).check_sizes(m=[29, 1, 0], n=[131, 1, 2])


def test_products_of_any_sizes():
    def write(b, x, y, bias):
        return x @ y, b.op.Relu(x @ y[0] + bias), (y.transpose(0, 2, 1) @ x[0].T).transpose(2, 0, 1)

    native(write, "float32 a m k", "float32 a k n", "float32 n").check_sizes(
        a=[3, 1, 2, 2, 2, 1], m=[157, 1, 0, 3, 3, 7], k=[67, 1, 3, 0, 3, 1031], n=[141, 1, 3, 3, 0, 17]
    )


@pytest.mark.parametrize(
    ("depth", "width"), [(1, 2), (5, 1), (0, 4), (4, 0), (3, 3), (33, 24), (70, 100), (9, 257)]
)
def test_constant_weights_on_either_side(depth, width):
    w, bias = whole("float32", depth, width), whole("float32", width)

    def write(b, x):
        return b.op.Relu(x @ w + bias), w.T @ x.transpose(0, 2, 1), x[:, ::-2] @ w[None, None]

    native(write, f"float32 a m {depth}").check_sizes(a=[3, 1, 0, 2], m=[71, 1, 2, 0])


@pytest.mark.parametrize(
    "shapes", [("a 1 m k", "b k n"), ("m k", "a b k n"), ("a b 1 k", "k n"), ("a m k", "k"), ("k", "k")]
)
def test_batches_broadcast(shapes):
    native(lambda b, x, y: x @ y, *(f"float32 {shape}" for shape in shapes)).check_sizes(
        a=[3, 1, 0, 2], b=[2, 1, 2, 2], m=[11, 1, 2, 2], k=[21, 1, 2, 0], n=[35, 1, 2, 2]
    )


def test_special_values_stay_in_their_row_and_column():
    x, y = whole("float32", 13, 7), whole("float32", 7, 19)
    x[12, 6], x[0, 0], y[3, 18], y[2, 5] = np.nan, np.inf, -np.inf, np.nan
    native(lambda b, x, z: (x @ y, x @ z), "float32 m 7", "float32 7 n").check(x, y)


@pytest.mark.parametrize(
    ("dtype", "odd_one"),
    [
        ("float32", 1),
        ("float32", 1025),
        ("float32", 2**17),
        ("float32", 2**12 + 1),
        ("float32", np.inf),
        ("float16", 1),
    ],
    ids=["either", "half", "brain", "neither", "infinite", "given as half"],
)
def test_weights_are_narrowed_only_where_that_is_exact(dtype, odd_one):
    w = whole(dtype, 257, 131)
    w[256, 130] = odd_one
    native(lambda b, x: b.op.matmul(x, w), f"{dtype} m 257").check_sizes(m=[21, 1])


@pytest.mark.parametrize("depth", [1, 2, 7, 64, 259])
def test_integer_products_do_not_saturate(depth):
    rng = np.random.default_rng(depth)
    w = rng.choice(np.array([-128, 127, 127, -1], np.int8), (depth, 37))
    model = native(
        lambda b, x, y: (b.op.matmul_integer(x, w), b.op.matmul_integer(x, y)), "uint8 a m k", "int8 k n"
    )
    for shape in [(2, 23), (1, 1), (2, 0)]:
        model.check(rng.choice(np.array([255, 255, 0, 3], np.uint8), (*shape, depth)), w)


@pytest.mark.parametrize(("depth", "width"), [(0, 4), (4, 0), (1, 1)])
def test_integer_products_of_degenerate_sizes(depth, width):
    w = whole("int8", depth, width)
    native(lambda b, x: b.op.matmul_integer(x, w), f"uint8 m {depth}").check_sizes(m=[5, 0])


CONVOLUTIONS = {
    "pointwise": ((24, 17, 1, 1), {}),
    "strided pointwise": ((5, 32, 1, 1), {"strides": [2, 2]}),
    "padded pointwise": ((5, 16, 1, 1), {"pads": [1, 0, 2, 1]}),
    "few channels": ((19, 3, 3, 3), {"pads": [1, 1, 1, 1], "strides": [2, 2]}),
    "one channel": ((1, 1, 3, 2), {}),
    "one result": ((1, 19, 3, 2), {"pads": [1, 2, 0, 1], "strides": [2, 1]}),
    "one pointwise result": ((1, 16, 1, 1), {}),
    "padded": ((33, 35, 3, 2), {"pads": [1, 2, 0, 4]}),
    "dilated": ((8, 16, 2, 3), {"dilations": [2, 3], "pads": [2, 3, 1, 3], "strides": [1, 2]}),
    "grouped": ((21, 17, 3, 3), {"group": 3, "pads": [1, 1, 1, 1]}),
    "multiplier": ((10, 1, 3, 3), {"group": 5, "pads": [1, 1, 1, 1]}),
    "depthwise": ((19, 1, 3, 3), {"group": 19, "pads": [1, 1, 1, 1]}),
    "wide depthwise": ((261, 1, 5, 5), {"group": 261, "pads": [2, 3, 2, 1], "strides": [2, 2]}),
    "dilated depthwise": ((8, 1, 1, 3), {"group": 8, "dilations": [1, 2], "pads": [1, 2, 0, 2]}),
    "long depthwise": ((6, 1, 15), {"group": 6, "pads": [14, 0]}),
    "line": ((9, 20, 5), {"pads": [2, 2], "strides": [3]}),
    "long line": ((4, 2, 600), {"pads": [300, 300], "dilations": [1]}),
    "volume": ((6, 16, 2, 3, 3), {"pads": [1, 1, 1, 0, 1, 1], "strides": [1, 2, 1]}),
    "depthwise volume": ((5, 1, 3, 3, 3), {"group": 5, "pads": [1] * 6}),
}


def check_convolution(name, dtype="float32", target=None):
    shape, attributes = CONVOLUTIONS[name]
    w, bias = whole(dtype, *shape), whole(dtype, shape[0])
    channels = shape[1] * attributes.get("group", 1)

    def write(b, x, given):
        return b.op.Relu(b.op.Conv(x, w, bias, **attributes)), b.op.Conv(x, given, **attributes)

    inputs = f"{dtype} n {channels} {' '.join('dhw'[5 - len(shape) :])}", " ".join([dtype, *map(str, shape)])
    native(write, *inputs, target=target).check_sizes(n=[2, 1, 0], d=[4, 1, 2], h=[13, 3, 3], w=[27, 2, 3])


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions(name):
    check_convolution(name)


@pytest.mark.parametrize("name", ["grouped", "depthwise", "one result"])
@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_convolutions_of_other_floats(dtype, name):
    check_convolution(name, dtype)


def test_convolution_with_open_channels_and_filters():
    native(
        lambda b, x, w: b.op.Conv(x, w, pads=[1, 1, 1, 1]), "float32 n c h w", "float32 f c 3 3"
    ).check_sizes(
        n=[2, 1, 1, 1, 1], c=[18, 1, 0, 2, 2], h=[9, 1, 2, 2, 1], w=[11, 1, 2, 2, 1], f=[35, 1, 3, 0, 2]
    )


@pytest.mark.parametrize("shape", ["1 16 1 1", "3 16 1 1", "1 16 5 1", "n 16 1 w", "n c h w"])
def test_convolution_of_degenerate_images(shape):
    dense, depthwise = whole("float32", 5, 16, 3, 3), whole("float32", 16, 1, 3, 3)

    def write(b, x):
        pads = [2, 1, 2, 1] if shape == "n c h w" else [1] * 4
        return b.op.Conv(x, dense, pads=pads), b.op.Conv(x, depthwise, group=16, pads=pads)

    native(write, f"float32 {shape}").check_sizes(n=[2, 1], c=[16, 16], h=[3, 0], w=[9, 1])


def test_transposed_convolution():
    w = whole("float32", 6, 5, 3, 2)

    def write(b, x):
        return b.op.ConvTranspose(x, w, strides=[2, 2], pads=[1, 0, 0, 1]), b.op.ConvTranspose(x, w, group=2)

    native(write, "float32 n 6 h w").check_sizes(n=[2, 1, 0], h=[7, 1, 2], w=[10, 1, 2])


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int64", "float16", "float32", "float64"])
def test_pools(dtype):
    def write(b, x):
        geometry = {
            "window": (3, 2),
            "strides": (2, 1),
            "dilations": (1, 2),
            "before": (1, 1),
            "after": (2, 1),
        }
        return [b.op.pool(x, kind=kind, **geometry) for kind in ("max", "sum")]

    model = native(write, f"{dtype} n c h w")
    model.check_sizes(n=[2, 1, 0, 1, 1], c=[259, 1, 2, 0, 3], h=[7, 1, 2, 2, 0], w=[19, 1, 2, 2, 2])
    if "float" in dtype:
        x = whole(dtype, 1, 11, 6, 12)
        model.check(np.where(x == 3, np.nan, np.where(x == -3, -np.inf, x)).astype(dtype))


def test_layouts_carry_through_a_small_network():
    first, middle, last = (
        whole("float32", 16, 3, 3, 3),
        whole("float32", 16, 1, 3, 3),
        whole("float32", 7, 32, 1, 1),
    )

    def write(b, x):
        y = b.op.Clip(b.op.Conv(x, first, pads=[1] * 4), 0, 6)
        z = b.op.Conv(y, middle, group=16, pads=[1] * 4) + y
        z = b.op.Concat(z * b.op.GlobalMaxPool(y), y, axis=1)
        z = b.op.MaxPool(b.op.Resize(z, None, np.float32([1, 1, 2, 2])), kernel_shape=[2, 2], strides=[2, 2])
        return b.op.Flatten(b.op.Conv(z, last))

    native(write, "float32 n 3 h w").check_sizes(n=[2, 1], h=[21, 1], w=[30, 1])


def kernels_of(model):
    return " ".join(model.region().program.kernels)


def check_winograd(shape, attributes, target=None):
    """Its error is a few ULP of the largest sum of magnitudes nearby, since a patch mixes its neighbours."""
    w, inputs = whole("float32", *shape), f"float32 n {shape[1]} {' '.join('hw'[4 - len(shape) :])}"
    model = native(lambda b, x: b.op.Relu(b.op.Conv(x, w, **attributes) + 1), inputs, target=target)
    magnitudes = graph_of(lambda b, x: b.op.Conv(abs(x), abs(w), **attributes), inputs)
    assert "winograd" in kernels_of(model)
    for n, height, width, special in [(2, 29, 38, np.nan), (2, 29, 38, 0), (1, 9, 201, np.inf), (3, 7, 7, 0)]:
        (x,) = model.sample(n=n, h=height, w=width)
        tolerance = 16 * np.finfo(np.float32).eps * interpret(magnitudes, [x])[0].max()
        x.flat[x.size // 3] = special
        for at_end in (True, False):
            actual, expected = model.run(x, at_end=at_end)[0], interpret(model.graph, [x])[0]
            np.testing.assert_allclose(actual, expected, 0, tolerance, strict=True)


@pytest.mark.parametrize(
    ("shape", "attributes"),
    [
        ((33, 35, 3, 3), {"pads": [1, 2, 0, 4]}),
        ((16, 16, 5, 5), {"pads": [2] * 4}),
        ((17, 48, 3, 3), {"dilations": [2, 3]}),
        ((32, 17, 7), {"pads": [9, 9], "dilations": [3]}),
        ((40, 64, 5, 1), {}),
    ],
)
def test_winograd_convolution(shape, attributes):
    check_winograd(shape, attributes)


def check_attention(depth, target=None):
    """Stands a clipped difference in for the softmax, to keep every value whole."""

    def write(b, queries, keys, values, mask):
        scores = queries @ keys.transpose(0, 1, 3, 2) + mask
        mixed = b.op.Max(scores - scores.max(-1, keepdims=True), -20) @ values
        return mixed.transpose(0, 2, 1, 3) + 1

    shapes = f"a 3 m {depth}", f"a 3 n {depth}", "a 3 n 19", "a 1 1 n"
    model = native(write, *(f"float32 {shape}" for shape in shapes), target=target)
    assert "attention" in kernels_of(model)
    model.check_sizes(a=[2, 1, 0, 1, 1, 1], m=[301, 1, 2, 0, 3, 145], n=[77, 1, 2, 3, 0, 16])


@pytest.mark.parametrize("depth", [5, 32])
def test_attention(depth):
    check_attention(depth)


def test_small_integer_weights():
    w = np.random.default_rng(0).choice(np.array([64, -64, 63], np.int8), (67, 37))
    model = native(lambda b, x: b.op.matmul_integer(x, w), "uint8 m 67")
    model.check(np.full((11, 67), 255, np.uint8))
    model.check(whole("uint8", 11, 67, reach=255))
