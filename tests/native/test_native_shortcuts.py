"""The places where native code saves work or memory in a way that could change a result."""

import gc

import numpy as np
import pytest

from graph.lower import interpret
from tests.native.harness import Native, graph_of, native, other_targets, whole

ONE = np.array([1, 1])


def kernels(compiled):
    return [site.kernel.split()[0] for site in compiled.region().program.sites if site.kernel]


def put(b, rows, i, row):
    return b.op.ScatterND(rows, b.op.Reshape(i, ONE), row[None])


BODIES = {
    "nothing else reads it": lambda b, i, y, x: (put(b, y, i, x[i]), x),
    "the update reads it": lambda b, i, y, x: (put(b, y, i, y[i - 1] + y[i] * 2), x),
    "a view outlives the update": lambda b, i, y, x: (put(b, y, i, x[i] + 1), y[::-1] + x),
    "the old value is carried too": lambda b, i, y, x: (put(b, y, i, x[i] + 1), y),
    "a product reads it first": lambda b, i, y, x: (put(b, y, i, x[i]), (y @ whole("float32", 5, 5)) % 7),
    "two updates": lambda b, i, y, x: (put(b, put(b, y, i, x[i]), i * 0, x[i] + 1), x),
    "two updates of one value": lambda b, i, y, x: (put(b, y, i, x[i]), put(b, y, i * 0, x[i] + 1)),
}


@pytest.mark.parametrize("name", BODIES)
def test_updates_in_place_leave_other_readers_the_old_values(name):
    def write(b, y, x):
        final = b.fori_loop(0, 4, lambda i, state: BODIES[name](b, i, *state), (y, x))
        return *final, y + 0

    native(write, "float32 n 5", "float32 n 5").check_sizes(n=[4, 9])


def test_a_loop_does_not_copy_what_it_updates():
    def write(b, y, x):
        return b.fori_loop(0, 4, lambda i, y: put(b, y, i, x[i]), y)

    assert kernels(native(write, "float32 n 5", "float32 n 5")) == ["map", "scatter"]


@pytest.mark.parametrize("target", [None, *other_targets()])
@pytest.mark.parametrize(("bits", "block"), [(4, 32), (8, 16), (2, 16)])
def test_quantised_weights_are_unpacked_in_the_kernel(bits, block, target):
    rng = np.random.default_rng(0)
    codes = rng.integers(0, 2**bits, (3, block, 37), np.uint8)
    scales = np.float32(2) ** rng.integers(-2, 2, (3, 1, 37)).astype(np.float32)
    points = rng.integers(0, 2**bits, (3, 1, 37)).astype(np.float32)
    compiled = native(
        lambda b, x: b.op.matmul_coded(x, codes, scales, points, bits=bits) + 1,
        f"float32 m {3 * block}",
        target=target and other_targets()[target],
    )
    compiled.check_sizes(m=[50, 1, 2, 3, 4, 0])
    assert kernels(compiled) == ["contraction"]


@pytest.mark.parametrize("window", [(2,), (3,), (4,), (5,), (6,), (7,), (11,), (16,), (1, 7), (3, 3), (5, 5)])
def test_winograd_keeps_float32_accuracy(window):
    """Its error is within 2**-17 of the largest result, which is 64 roundings of it."""
    rng = np.random.default_rng(0)
    w = rng.standard_normal((64, 64, *window)).astype(np.float32)
    x = rng.standard_normal((2, 64, *[400 if len(window) == 1 else 40] * len(window))).astype(np.float32)

    def graph(dtype):
        return graph_of(lambda b, x: b.op.Conv(x, w.astype(dtype)), f"{dtype} {' '.join(map(str, x.shape))}")

    compiled = Native(graph("float32"))
    (exact,) = interpret(graph("float64"), [x.astype(np.float64)])
    assert "winograd" in kernels(compiled)
    assert np.abs(compiled.run(x)[0] - exact).max() <= 2**-17 * np.abs(exact).max()


@pytest.mark.parametrize("background", [0, 1])
@pytest.mark.parametrize("outlier", [-1e9, 3e38, 1e5, np.inf, np.nan])
def test_an_outlier_spoils_no_convolution_result_that_does_not_see_it(outlier, background):
    w, x = whole("float32", 32, 32, 3, 3), whole("float32", 1, 32, 40, 40) * background
    compiled = native(lambda b, x: b.op.Conv(x, w), "float32 1 32 40 40")
    (clean,) = interpret(compiled.graph, [x])
    x[0, 5, 21, 22] = outlier
    (y,) = compiled.run(x)
    y[..., 19:22, 20:23] = clean[..., 19:22, 20:23]
    assert "winograd" in kernels(compiled)
    np.testing.assert_array_equal(y, clean)


@pytest.mark.parametrize("groups", [1, 2])
def test_repeated_heads_are_read_once(groups):
    def repeated(b, x):
        wide = b.op.Expand(x[:, :, None], np.array([1, 1, 3, 1, 1]))
        return b.op.Reshape(
            wide, b.op.Concat(b.op.Shape(x, end=1), [3 * groups], b.op.Shape(x, start=2), axis=0)
        )

    def write(b, queries, keys, values, mask):
        scores = queries @ repeated(b, keys).transpose(0, 1, 3, 2) + mask
        return b.op.Max(scores - scores.max(-1, keepdims=True), -20) @ repeated(b, values)

    shapes = f"a {3 * groups} m 16", f"a {groups} n 16", f"a {groups} n 19", f"a {3 * groups} m n"
    compiled = native(write, *(f"float32 {shape}" for shape in shapes))
    compiled.check_sizes(a=[2, 1, 1], m=[37, 1, 5], n=[50, 9, 1])
    assert kernels(compiled) == ["attention"]


@pytest.mark.parametrize("group", [1, 64])
def test_padding_times_an_infinite_weight_is_nan(group):
    w = whole("float32", 64, 64 // group, 3, 3)
    w[3, 0, 0, 1] = np.inf

    def write(b, x, fed):
        return [b.op.Conv(x, each, group=group, pads=[1] * 4) for each in (w, fed)]

    native(write, "float32 1 64 h w", f"float32 64 {64 // group} 3 3").check(whole("float32", 1, 64, 1, 9), w)


def test_large_outputs_keep_their_values_while_the_memory_of_dead_ones_is_reused():
    region, kept = native(lambda b, x: x + 1, "float32 n").region(), []
    for k, size in enumerate([5000, 5001, 4000, 70000, 5000, 60000, 2049] * 3):
        (y,) = region.run_sync((np.full(size, k, np.float32),))
        assert y.flags.writeable and y.flags.c_contiguous
        kept += [(k, y[1:])] * (k % 2)
        del y
        gc.collect()
    region.close()
    assert all((view == k + 1).all() for k, view in kept)


def test_a_length_that_a_long_stride_divides_still_takes_an_epilogue():
    def frames(b, samples):
        features = b.op.Conv(samples, whole("f4", 16, 1, 640), strides=[320]).transpose(0, 2, 1)
        return b.op.Relu(features @ whole("f4", 16, 32) + 1)

    compiled = native(frames, "float32 batch 1 n")
    compiled.check_sizes(batch=[2, 1], n=[2000, 640])
    assert kernels(compiled) == ["contraction", "contraction"]


@pytest.mark.parametrize("depth", [240, 241, 482, 6000])
def test_a_long_product_sums_in_runs(depth):
    """One running sum of 6,000 terms is off by 23 roundings of a typical result."""
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((24, depth), np.float32), rng.standard_normal((depth, 128), np.float32)
    exact = x.astype(np.float64) @ w
    both = native(lambda b, x, y: (x @ w, x @ y), f"float32 m {depth}", f"float32 {depth} n")
    for result in both.run(x, w):
        assert (result - exact).std() < 8 * 2**-24 * exact.std()
