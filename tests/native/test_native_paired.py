"""The paired contraction. It runs on any processor with AVX-512, though only some gain from it."""

from itertools import product

import ml_dtypes
import numpy as np
import pytest
from attrs import evolve

from executors.native.kernels.balance import balanced
from executors.native.target import host
from graph.errors import SizeMismatchError
from graph.lower import interpret
from tests.native.harness import Native, graph_of, whole

needs_avx512 = pytest.mark.skipif(host().lanes != 16, reason="this processor lacks AVX-512")


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def compiled(function, signature):
    native = Native(graph_of(function, signature), evolve(host(), cpu="znver4"))
    assert any(site.kernel.endswith("paired") for site in native.region().program.sites)
    return native


def multiplying(w):
    return compiled(lambda b, x: x @ w, f"float32 rows {len(w)}")


def error(native, x, w):
    """The worst one, in roundings of the sum of the terms' magnitudes."""
    x64 = x.astype(np.float64)
    return np.max(abs(native.run(x)[0] - x64 @ w) / (abs(x64) @ abs(w)), initial=0) * 2**24


@needs_avx512
@pytest.mark.parametrize("shape", [(96, 96), (97, 128), (131, 83), (98, 200), (1000, 64)])
def test_every_size_of_tile_and_tail(shape):
    w = noise(*shape)
    native = multiplying(w)
    native.run(np.full((100, len(w)), np.nan, np.float32))
    for rows in (0, 1, 6, 7, 8, 9, 10, 11, 97, 250):
        assert error(native, noise(rows, len(w)), w) < 8


@needs_avx512
@pytest.mark.parametrize("narrow", [np.float16, ml_dtypes.bfloat16])
def test_narrow_weights_stay_narrow(narrow):
    w = (noise(200, 192) / 30).astype(narrow).astype(np.float32)
    native = multiplying(w)
    assert sum(data.nbytes for data in native.region().program.constants.values()) < 0.6 * w.nbytes
    for rows in (1, 5, 36, 37, 130):
        x = noise(rows, len(w))
        x[0, 1:] = 0
        assert error(native, x, w) < 8


@needs_avx512
@pytest.mark.parametrize("depth", [160, 300])
def test_the_weights_give_the_depth_where_the_input_leaves_it_open(depth):
    w, x = noise(depth, 96), noise(50, depth)
    native = compiled(lambda b, x: x @ w, "float32 rows depth")
    assert error(native, x, w) < 8
    with pytest.raises(SizeMismatchError, match="cannot contract"):
        native.run(x[:, 1:])
    (swapped,) = compiled(lambda b, x: b.op.MatMul(w.T, x), "float32 depth columns").run(x.T)
    np.testing.assert_array_equal(swapped.T, native.run(x)[0])


def products_sharing(b, x):
    w = b.constant(noise(96, 96).astype(x.dtype))
    return x @ w, x[:2] @ w, b.op.Gemm(x, w, transB=1), w @ x.transpose((1, 0))


def convolutions_sharing(b, x):
    """The first has a Winograd shortcut, and the others have taps of two depths."""
    w = b.constant(noise(64, 48, 3, 3).astype(x.dtype))
    return b.op.Conv(x, w), b.op.Conv(x, w, strides=[2, 2]), b.op.Conv(x, w, strides=[2, 2], dilations=[2, 2])


@needs_avx512
@pytest.mark.parametrize(
    ("function", "axes", "shape"),
    [(products_sharing, "50 96", (50, 96)), (convolutions_sharing, "1 48 h w", (1, 48, 20, 21))],
)
def test_one_weight_serves_nodes_that_pack_it_differently(function, axes, shape):
    x = noise(*shape)
    expected = interpret(graph_of(function, f"float64 {axes}"), [x.astype(np.float64)])
    for result, exact in zip(compiled(function, f"float32 {axes}").run(x), expected, strict=True):
        assert abs(result - exact).max() <= 2**-16 * abs(exact).max()


def spikes(x, w):
    """A few huge weights, whose inputs are off."""
    w[[5, 70, 200], 3], w[[6, 71], 90], x[:, [5, 6, 70, 71, 200]] = 300, -1000, 0
    return x, w


HARD = {
    "all positive": lambda x, w: (abs(x), abs(w)),
    "positive inputs": lambda x, w: (x + 10, w),
    "inputs in different units": lambda x, w: (x * (s := np.exp(4 * noise(len(w)))), w / s[:, None]),
    "columns of different sizes": lambda x, w: (x, w * np.exp(4 * noise(w.shape[1]))),
    "rows of different sizes": lambda x, w: (
        x * np.float32(10) ** np.linspace(-30, 30, len(x), dtype="f")[:, None],
        w,
    ),
    "an outlier in each row": lambda x, w: (x + 1e6 * np.eye(*x.shape, dtype="f"), w),
    "an ignored sentinel": lambda x, w: (
        np.where(k := np.arange(len(w)) < 9, np.float32(1e30), x),
        w * ~k[:, None],
    ),
    "outliers among the weights": spikes,
}


@needs_avx512
@pytest.mark.parametrize("name", HARD)
def test_it_is_about_as_accurate_as_the_plain_product(name):
    x, w = HARD[name](noise(60, 384), noise(384, 96))
    plain = Native(graph_of(lambda b, x: x @ w, "float32 rows 384"), evolve(host(), cpu="x86-64-v4"))
    assert error(multiplying(w), x, w) <= 2 * error(plain, x, w)


@needs_avx512
def test_special_rows_are_exact_and_leave_the_others_alone():
    w, x = noise(100, 100), noise(20, 100)
    w[7], w[:, 9] = 0, 0
    native = multiplying(w)
    (before,) = native.run(x)
    special = [2, 3, 8, 11, 12, 19]
    x[special] = 0
    x[3, 40], x[8, 1], x[11, 5], x[12, 7], x[19, :2] = 1, np.inf, np.nan, np.inf, (np.inf, -np.inf)
    (after,) = native.run(x)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(after[special], (x[special, :, None] * w).sum(1))
    np.testing.assert_array_equal(np.delete(after, special, 0), np.delete(before, special, 0))
    assert not before[:, 9].any()


@needs_avx512
@pytest.mark.parametrize(("channels", "stride"), list(product((4, 20, 48), (2, 3))))
def test_convolutions(channels, stride):
    w, x = noise(150, channels, 5, 5), noise(2, channels, 19, 23)

    def convolve(b, x):
        return b.op.Relu(b.op.Conv(x, w.astype(x.dtype), strides=[stride] * 2, pads=[2] * 4) + 1)

    (exact,) = interpret(graph_of(convolve, f"float64 2 {channels} h w"), [x.astype(np.float64)])
    (result,) = compiled(convolve, f"float32 2 {channels} h w").run(x)
    assert abs(result - exact).max() <= 2**-19 * abs(exact).max()


def test_balancing_loses_nothing():
    w = noise(100, 70) * np.exp(3 * noise(100, 1)) * np.exp(3 * noise(70))
    found = balanced(w, 20)
    np.testing.assert_array_equal(
        found.matrix[:100] * found.by_step[:, None] * found.by_column, w[found.order]
    )


STRUCTURED = {
    "whole numbers": whole("float32", 96, 96),
    "zeros": np.zeros((96, 96), np.float32),
    "triangular": np.tril(noise(96, 96)),
    "nearly block diagonal": noise(96, 96) * np.kron(np.eye(2) + 1e-9, np.ones((48, 48))).astype("f"),
    "one column passes an input on": np.hstack([noise(96, 95), np.eye(96, 1, dtype="f")]),
    "more outliers than plain steps": noise(96, 96) + 1000 * np.eye(96, dtype="f") * (np.arange(96) < 12),
    "infinite": np.where(np.eye(96), np.float32(np.inf), noise(96, 96)),
    "NaN": np.where(np.eye(96), np.float32(np.nan), noise(96, 96)),
}


@pytest.mark.parametrize("name", STRUCTURED)
def test_weights_with_structure_are_multiplied_plainly(name):
    assert STRUCTURED[name].dtype == np.float32
    assert balanced(STRUCTURED[name], 96) is None
