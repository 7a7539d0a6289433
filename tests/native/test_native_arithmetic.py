"""Element-wise primitives and reductions, for every dtype."""

import itertools

import numpy as np
import pytest

from executors.native import accepts
from graph.lower import interpret, lower
from tests.native.harness import DTYPES, FLOATS, INTEGERS, graph_of, native, whole

KINDS = ("sum", "prod", "max", "min")


def corners(dtype):
    if dtype == "bool":
        return np.array([False, True, True])
    if dtype in FLOATS:
        limits = np.finfo(dtype)
        values = [0, 0.5, 1, 1.5, 2.5, 7, 100, limits.max, limits.smallest_subnormal, np.inf]
        return np.array([np.nan, *values, *(-value for value in values)], dtype)
    limits = np.iinfo(dtype)
    values = [
        0,
        1,
        2,
        3,
        7,
        limits.bits - 1,
        limits.bits,
        limits.max - 1,
        limits.max,
        limits.min,
        limits.min + 1,
    ]
    return np.array([*values, *([-1, -2, -7] if limits.min else [])], dtype)


def pairs(dtype):
    x, y = np.meshgrid(corners(dtype), corners(dtype))
    return x.ravel(), y.ravel()


@pytest.mark.parametrize("dtype", DTYPES)
def test_exact_operations_on_every_pair_of_corner_values(dtype):
    binary, unary = ["maximum", "minimum", "equal", "less", "less_equal"], []
    if dtype != "bool":
        binary, unary = [*binary, "add", "sub", "mul"], ["neg", "abs", "sign"]
    if dtype in FLOATS:
        binary, unary = [*binary, "div", "mod", "fmod"], [*unary, "floor", "ceil", "round", "sqrt"]
    else:
        binary, unary = [*binary, "and", "or", "xor"], [*unary, "not"]
    if dtype in INTEGERS:
        binary += ["pow", "shift_left", "shift_right"]

    def write(b, x, y):
        return [
            *(b.apply(op, x, y) for op in binary),
            *(b.apply(op, x) for op in unary),
            b.op.where(x < y, x, y),
        ]

    native(write, f"{dtype} n", f"{dtype} n").check(*pairs(dtype))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_division_by_variables_and_constants(dtype):
    x, y = pairs(dtype)
    constants = [np.array(value, dtype) for value in corners(dtype)[[3, 8, -3]] if value]
    kept = (y != 0) & ((y != -1) | (x != np.iinfo(dtype).min))

    def write(b, x, y):
        negatable = b.op.maximum(x, np.array(np.iinfo(dtype).min + 1, dtype))
        quotients = [b.op.div(negatable if divisor == -1 else x, divisor) for divisor in constants]
        return [
            b.op.div(x, y),
            *quotients,
            *(b.apply(op, x, z) for op in ("mod", "fmod") for z in (y, *constants)),
        ]

    native(write, f"{dtype} n", f"{dtype} n").check(x[kept], y[kept])


@pytest.mark.parametrize("dtype", FLOATS)
def test_extremes_with_a_constant_keep_nan(dtype):
    def write(b, x):
        constants = [np.array(value, dtype) for value in (0, 0.3, np.nan, -np.inf)]
        operands = [pair for c in constants for pair in ((x, c), (c, x))]
        return [b.apply(op, *pair) for op in ("maximum", "minimum") for pair in operands]

    native(write, f"{dtype} n").check(corners(dtype))


@pytest.mark.parametrize("source", DTYPES)
def test_casts_and_bitcasts(source):
    def is_native(op, dtype):
        graph = graph_of(lambda b, x: b.apply(op, x, dtype=np.dtype(dtype)), f"{source} n")
        return all(map(accepts, lower(graph).nodes))

    def conversions(op, dtypes):
        usable = [np.dtype(dtype) for dtype in dtypes if is_native(op, dtype)]
        return native(lambda b, x: [b.apply(op, x, dtype=dtype) for dtype in usable], f"{source} n")

    values = np.tile(corners(source), 3)
    if source in FLOATS:  # what a float becomes outside the range of an integer is unspecified
        conversions("cast", INTEGERS).check(values[(values > -1) & (values < 127)])
        conversions("cast", ["int8", "int64"]).check(values[abs(values) < 127])
    conversions("cast", ["bool", *FLOATS] if source in FLOATS else DTYPES).check(values)
    conversions("bitcast", [d for d in DTYPES if np.dtype(d).itemsize == values.itemsize]).check(values)


@pytest.mark.parametrize("dtype", ["float32", "int8", "float64"])
def test_broadcasts(dtype):
    def write(b, x, row, column, scalar):
        return x * row + column - scalar, row * column, x.transpose(2, 0, 1) + scalar

    shapes = ["a b c", "c", "b 1", ""]
    native(write, *(f"{dtype} {shape}" for shape in shapes)).check_sizes(
        a=[9, 1, 0, 2, 3, 1], b=[31, 1, 2, 0, 5, 1], c=[67, 1, 3, 3, 0, 70_001]
    )


def test_axes_of_size_one_stretch_in_the_general_plan():
    model = native(lambda b, x, y: (x + y, (x * y).sum(1), x @ (x + y).T), "float32 a b", "float32 c d")
    for a, b, c, d in [
        (5, 19, 5, 19),
        (1, 19, 5, 19),
        (5, 19, 1, 1),
        (1, 19, 5, 1),
        (0, 3, 1, 3),
        (1, 1, 0, 1),
    ]:
        model.check(*model.sample(a=a, b=b, c=c, d=d))


@pytest.mark.parametrize("dtype", DTYPES)
def test_reductions_of_each_kind(dtype):
    def write(b, x):
        kinds = KINDS[2:] if dtype == "bool" else KINDS
        unit = x if dtype not in FLOATS else b.op.sign(x)  # whose products are exact
        return [
            b.op.reduce(unit if kind == "prod" else x, kind=kind, axes=axes)
            for kind in kinds
            for axes in [(0,), (1,)]
        ]

    native(write, f"{dtype} a b").check_sizes(a=[37, 1, 0, 4], b=[45, 1, 3, 0])


@pytest.mark.parametrize("shape", ["a b c", "a 3 64", "2 b 5"])
def test_reductions_over_each_set_of_axes(shape):
    subsets = [axes for count in (1, 2, 3) for axes in itertools.combinations(range(3), count)]
    native(lambda b, x: [x.sum(axes) for axes in subsets], f"float32 {shape}").check_sizes(
        a=[21, 1, 0, 3, 2, 700, 2], b=[33, 1, 2, 0, 2, 3, 2], c=[50, 1, 2, 2, 0, 5, 9001]
    )


@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
def test_a_special_value_in_any_lane_reaches_the_total(special):
    x = np.where(np.eye(37, dtype=bool), np.float32(special), whole("float32", 37, 37))
    native(lambda b, x: [f(axis) for f in (x.sum, x.max, x.min) for axis in (0, 1)], "float32 a b").check(x)


@pytest.mark.parametrize("axis", [0, 1])
def test_long_sums_stay_accurate(axis):
    count, tenth = 1 << 20, np.float32(0.1)
    x = np.moveaxis(np.full((count, 2), tenth), 0, axis)
    (total,) = native(lambda b, x: x.sum(axis), "float32 a b").run(x)
    # Two levels of partial sums leave at most 2 * sqrt(count) roundings of half an ULP.
    np.testing.assert_allclose(total, float(tenth) * count, rtol=count**0.5 * np.finfo(np.float32).eps)


@pytest.mark.parametrize("dtype", ["float16", "float32", "int8", "int64"])
def test_running_totals(dtype):
    def write(b, x):
        return [b.op.accumulate(x, kind=kind, axis=axis) for kind in ("sum", "max") for axis in range(3)]

    native(write, f"{dtype} a b c").check_sizes(a=[11, 1, 0, 2], b=[23, 1, 2, 2], c=[70, 1, 2, 0])


def test_rows_pass_through_several_stages():
    def write(b, x, scale):
        centred = x - x.max(-1, keepdims=True)
        spread = (centred * centred).sum(-1, keepdims=True)
        return centred * scale + spread, spread, (centred - spread).min(-1)

    native(write, "float32 a b c", "float32 c").check_sizes(a=[7, 1, 0, 2], b=[40, 1, 3, 2], c=[131, 1, 4, 0])


def test_softmax_of_masked_rows():
    x = whole("float32", 50, 77) / 4
    x[::2, 40:], x[3], x[5, 76] = -np.inf, -np.inf, np.nan
    model = native(lambda b, x: b.op.Softmax(x), "float32 a b")
    # Half an ULP for each term of the sum, and 4 for each of two exponentials.
    np.testing.assert_allclose(
        model.run(x)[0], interpret(model.graph, [x.astype(np.float64)])[0], rtol=48 * np.finfo(np.float32).eps
    )


def test_a_long_chain_is_cut_into_several_kernels():
    def write(b, x):
        for k in range(130):
            x = abs(x - k % 7) if k % 20 else x - x.max(k // 20 % 2, keepdims=True)
        return x

    native(write, "float32 a b").check_sizes(a=[9, 1], b=[21, 1])
