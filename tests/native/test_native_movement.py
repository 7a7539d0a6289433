"""Views, joins and pads, and the primitives whose positions come from data."""

import itertools

import numpy as np
import pytest

from tests.native.harness import DTYPES, FIRST, LAST, native, whole

WIDTHS = ["bool", "int16", "float32", "int64"]
MODES = ["constant", "edge", "reflect", "wrap"]


@pytest.mark.parametrize("dtype", WIDTHS)
def test_slices_with_any_step(dtype):
    def write(b, x):
        return [x[:, ::2], x[:, 1::2], x[::-1, ::-1], x[:, ::-2], x[1:, 2:-1:3], x[::-3, -2:], x[:, 5:2]]

    native(write, f"{dtype} a b").check_sizes(a=[7, 1, 0, 2, 3, 3], b=[67, 1, 4, 0, 32, 63])


def test_slices_whose_bounds_come_from_data():
    def write(b, x, start, stop):
        return [b.op.Slice(x, start, stop, [1], [step]) + 1 for step in (FIRST, -2, 1, 3, LAST)]

    model = native(write, "float32 a b", "int64 1", "int64 1")
    ends = [FIRST, -40, -3, 0, 2, 36, 37, LAST]
    for bounds in itertools.product(ends, ends):
        model.check(whole("float32", 3, 37), *np.array(bounds)[:, None])


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_transposes_and_reshapes_of_them(dtype):
    def write(b, x):
        turned = [x.transpose(perm) for perm in itertools.permutations(range(3))]
        return [*turned[1:], *(y.reshape(y.shape[0] * y.shape[1], y.shape[2]) + 1 for y in turned)]

    native(write, f"{dtype} a b c").check_sizes(a=[19, 1, 0, 2, 3], b=[35, 1, 2, 0, 1], c=[41, 1, 3, 3, 0])


def test_reshapes_that_share_no_factor():
    def write(b, x):
        a, c = x.shape[0], x.shape[2]
        return x.reshape(c, 6, a).sum(1), x[:, :, 1:].reshape(-1), x.transpose(1, 0, 2).reshape(2, a, 3, c)

    native(write, "float32 a 6 c").check_sizes(a=[7, 1, 0, 2], c=[19, 1, 2, 0])


def test_expanding_an_axis_that_may_be_one():
    model = native(
        lambda b, x, shape: (y := x.expand(shape), y.sum(-1), y @ y.transpose(0, 2, 1)),
        "float32 a b",
        "int64 3",
    )
    for given, wanted in [
        ((1, 1), (2, 3, 19)),
        ((3, 1), (2, 3, 19)),
        ((1, 19), (2, 3, 1)),
        ((1, 1), (2, 3, 0)),
    ]:
        model.check(whole("float32", *given), np.array(wanted))


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("dtype", ["int8", "float32"])
def test_joins(dtype, axis):
    def write(b, x, y):
        x, y = (x.T, y.T) if axis else (x, y)
        joined = b.op.Concat(x + 1, y, x, axis=axis)
        return joined, b.op.Concat(joined, joined * 2, axis=1 - axis).sum(axis)

    native(write, f"{dtype} a c", f"{dtype} b c").check_sizes(
        a=[70, 0, 1, 0, 2], b=[33, 2, 0, 0, 2], c=[129, 3, 1, 2, 0]
    )


def test_a_slice_of_a_join_reads_every_part():
    def write(b, x, y):
        low = x.min(1, keepdims=True)
        return b.op.Concat(x - low, y - low, axis=1)[:, :40] * 2

    native(write, "float32 a 3", "float32 a 40").check_sizes(a=[9, 1])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_pads(dtype, mode):
    model = native(
        lambda b, x, fill: b.op.Pad(x, [0, 2, 19, 1, 0, 3], fill, mode=mode), f"{dtype} a b c", dtype
    )
    for shape in [(3, 9, 35), (1, 1, 1), (2, 2, 2), *([(0, 2, 2), (2, 2, 0)] if mode == "constant" else [])]:
        model.check(whole(dtype, *shape), np.array(9, dtype))


@pytest.mark.parametrize("mode", MODES)
def test_pads_that_come_from_data(mode):
    model = native(lambda b, x, pads: b.op.Pad(x, pads, None, [1], mode=mode), "float32 a b", "int64 2")
    for pads in [(40, 7), (0, 0), (0, 1), (-3, 4), (2, -5)]:
        model.check(whole("float32", 3, 9), np.array(pads))


def test_ranges_and_sizes():
    def write(b, x):
        return b.op.Range(2, x.shape[0], 3), b.op.Shape(x) * 2, b.op.Trilu(x), b.op.EyeLike(x)

    native(write, "float32 a b").check_sizes(a=[77, 1, 0], b=[21, 1, 2])


@pytest.mark.parametrize(
    ("dtype", "positions"),
    [("bool", "int64"), ("int16", "int32"), ("float32", "int32"), ("float64", "int64")],
)
def test_gathers(dtype, positions):
    def write(b, x, i, j):
        return x[i], x[:, i], x[j], x[:, j], b.op.index(x, i, i[::-1]), x[-1]

    model = native(write, f"{dtype} a b", f"{positions} n", positions)
    for a, b, n in [(40, 67, 301), (4, 4, 1), (4, 5, 0)]:
        model.check(whole(dtype, a, b), whole(positions, n), np.array(-2, positions))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "uint32", "uint64"])
def test_positions_of_any_integer_type(dtype):
    i = np.array([0, 127, 5, -128 if dtype == "int8" else 255] * 5, dtype)
    native(lambda b, x, i: b.op.index(x, i), "float32 a", f"{dtype} n").check(np.arange(300, dtype="f"), i)


def test_a_position_that_nothing_uses_is_not_read():
    def write(b, x, i, empty):
        picked = b.op.index(x, i.expand(empty.shape))
        return picked.sum(1), picked.sum(0), picked

    model = native(write, "float32 a", "int64", "float32 b c")
    for size, shape in itertools.product([0, 3], [(5, 0), (0, 5)]):
        model.check(whole("float32", size), np.array(1 << 40), np.empty(shape, "f"))


def test_a_size_that_nothing_uses_as_a_position_is_not_read():
    def write(b, x, empty):
        picked = b.op.index(x, (empty.shape[0] * 100_000_000).expand(empty.shape))
        return picked.sum(1), picked.T.sum(0)

    native(write, "float32 a", "float32 b c").check(whole("float32", 3), np.empty((5, 0), "f"))


@pytest.mark.parametrize("kind", ["set", "sum", "prod", "max", "min"])
@pytest.mark.parametrize("dtype", ["int8", "float32"])
def test_scatter_applies_duplicates_in_order(dtype, kind):
    def write(b, x, rows, i):
        return b.op.scatter(x, rows, i, kind=kind), b.op.scatter(x, rows[:, 0], i, i[::-1], kind=kind)

    native(write, f"{dtype} a b", f"{dtype} n b", "int64 n").check_sizes(
        a=[9, 4, 4], b=[37, 4, 5], n=[41, 1, 0]
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_compress(dtype):
    model = native(lambda b, x, mask: b.op.compress(x, mask), f"{dtype} n", "bool n")
    for n in [40_003, 8192, 8193, 31, 1, 0]:
        for mask in [whole("bool", n), np.ones(n, bool), np.zeros(n, bool)]:
            model.check(whole(dtype, n, reach=100), mask)


@pytest.mark.parametrize("size", [0, 1, 2, 3, 8, 17])
def test_compress_of_a_fixed_size(size):
    native(lambda b, x, y: (x[x > 0], b.op.NonZero(y)), f"float32 {size}", f"int8 {size}").check_sizes()


def test_sizes_from_data_flow_into_later_kernels():
    def write(b, x):
        kept = x[x.sum(1) > 0]
        return kept @ kept.T, b.op.NonZero(kept), b.op.Shape(kept), kept.max(0)

    native(write, "float32 a b").check_sizes(a=[90, 1, 0, 3], b=[17, 1, 2, 0])


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint32", "int64", "float16", "float32", "float64"])
def test_top_with_ties(dtype):
    def write(b, x, count):
        return [y for largest in (0, 1) for y in b.op.TopK(x, count, largest=largest, outputs=2)]

    model = native(write, f"{dtype} a b", "int64 1")
    for a, b, count in [(60, 301, 17), (2, 40, 40), (3, 33, 1), (1, 1, 1), (2, 5, 0), (0, 5, 2), (2, 0, 0)]:
        x = whole(dtype, a, b, reach=9)
        if x.dtype.kind == "f":
            x[x == 9], x[x == 8], x[x == -9] = np.nan, np.inf, -np.inf
        model.check(x, np.array([count]))


def test_positions_of_extremes_along_any_axis():
    def write(b, x):
        return (
            x.argmax(0),
            x.argmin(1),
            b.op.ArgMax(x, axis=1, select_last_index=1),
            *b.op.TopK(x, [1], axis=0, outputs=2),
        )

    native(write, "float32 a b").check_sizes(a=[70, 1, 3], b=[45, 1, 1])


def test_outputs_never_share_memory():
    x = whole("float32", 5)
    model = native(lambda b, x: (x, x, y := x + 1, y, y[None], b.constant(np.ones(5))), "float32 n")
    model.check(x)
    outputs = [*model.run(x), *model.run(x)]
    assert all(y.flags.writeable for y in outputs)
    assert not any(np.shares_memory(*pair) for pair in itertools.combinations(outputs, 2))
