"""Generated kernels and cuBLAS calls give the host's values. The simulated device also assembles each with ptxas."""

import numpy as np
import onnx
import pytest

import hybrid
from tests.cuda.support import OnGpu
from tests.native.harness import DTYPES, whole

pytestmark = pytest.mark.usefixtures("cupy")


def ints(*values):
    return np.array(values, np.int64)


def reduced(b, kind, x, *axes):
    return getattr(b.op, f"Reduce{kind}")(x, ints(*axes), keepdims=0)


def test_every_dtype_is_computed_reduced_and_cast():
    def each(b, x):
        doubled = b.op.Xor(x, b.op.Not(x)) if x.dtype == bool else x * x + x
        return [doubled, reduced(b, "Max", x, 1), reduced(b, "Min", x, 0), b.op.Cast(x, to=1)]

    gpu = OnGpu(lambda b, *xs: [y for x in xs for y in each(b, x)], *(f"{dtype} n m" for dtype in DTYPES))
    gpu.check_sizes(n=[3, 70], m=[70, 3])


def test_reductions_suit_any_number_of_lanes():
    gpu = OnGpu(
        lambda b, x: [reduced(b, "Sum", x, *axes) for axes in ([2], [0], [1], [0, 2], [0, 1, 2])],
        "float32 a b c",
    )
    gpu.check_sizes(a=[1, 2, 0, 3, 700, 2, 5], b=[1, 3, 2, 0, 2, 300, 1], c=[1, 33, 4, 2, 3, 5, 9000])


def test_a_long_reduction_is_cut_into_parts():
    gpu = OnGpu(lambda b, x: [reduced(b, "Sum", x, 0), reduced(b, "Max", x, 0)], "float32 n 3")
    assert gpu.kernels == ["reduction", "reduction"]
    gpu.check_sizes(n=[1, 257, 40_000])


def test_a_long_sum_stays_accurate():
    (total,) = OnGpu(lambda b, x: reduced(b, "Sum", x, 1), "float32 n m").run(
        np.full((1, 3_000_000), 0.1, "f")
    )
    np.testing.assert_allclose(total, [3_000_000 * float(np.float32(0.1))], rtol=1e-6)


def test_the_stages_of_a_row_are_one_kernel():
    def centre(b, x):
        shifted = x - b.op.ReduceMax(x, ints(1, 2))
        return shifted * b.op.ReduceSum(shifted, ints(1, 2))

    gpu = OnGpu(centre, "float32 n 5 m")
    assert gpu.kernels == ["reduction"]
    gpu.check_sizes(n=[1, 9, 2], m=[1, 2, 300])


def test_scatters_and_running_sums_keep_their_order():
    def update(b, x, places, values):
        ways = (b.op.ScatterND(x, places, values, reduction=way) for way in ("none", "add"))
        return [*ways, b.op.CumSum(x, np.int64(0)), b.op.CumSum(x, np.int64(1))]

    gpu = OnGpu(update, "float32 n m", "int64 k 1", "float32 k m")
    gpu.check(whole("f", 4, 300), ints(1, 3, 1, -3, 0)[:, None], whole("f", 5, 300, seed=1))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int32"])
def test_products_of_any_layout(dtype):
    def products(b, x, y):
        flip = lambda z, *perm: b.op.Transpose(z, perm=perm)  # noqa: E731
        swapped = flip(x, 1, 0, 3, 2)
        return [
            x @ y,
            flip(y, 0, 2, 1) @ flip(x, 0, 1, 3, 2),
            swapped @ flip(swapped, 0, 1, 3, 2),
            x[..., ::-1, :] @ y,
        ]

    gpu = OnGpu(products, f"{dtype} a b m k", f"{dtype} b k n")
    assert ("cuBLAS product" in gpu.kernels) == (dtype != "int32")
    gpu.check_sizes(
        a=[2, 1, 3, 2, 1], b=[3, 1, 2, 2, 4], m=[4, 1, 1, 3, 0], k=[5, 7, 1, 0, 2], n=[6, 1, 2, 3, 2]
    )


def test_sibling_products_and_their_maps_share_launches():
    weights = [whole("f", 8, columns, seed=columns) for columns in (4, 5, 6)]
    gpu = OnGpu(lambda b, x: [b.op.Relu(x @ w) for w in weights], "float32 n 8")
    assert gpu.kernels == ["cuBLAS product", "map"]
    gpu.check_sizes(n=[1, 70])


def test_quantized_products():
    codes = whole("uint8", 8, 2, 16, reach=255)

    def products(b, x, y):
        coded = getattr(b.op, "com.microsoft::MatMulNBits")(
            y, codes, whole("f", 16), K=64, N=8, bits=4, block_size=32
        )
        return [b.op.MatMulInteger(x, whole("int8", 9, 5, reach=100)), coded]

    OnGpu(products, "uint8 n 9", "float32 n 64").check_sizes(n=[1, 4])


CONVOLUTIONS = {
    "direct": ((5, 3, 3, 3), {"pads": [1, 0, 2, 1], "strides": [2, 1]}, ["map"]),
    "depthwise": ((40, 1, 5, 5), {"group": 40, "pads": [2] * 4, "dilations": [1, 2]}, ["map"]),
    "pointwise": ((8, 40, 1, 1), {}, ["cuBLAS product", "map"]),
    "strided pointwise": ((8, 40, 1, 1), {"strides": [2, 2]}, ["map", "cuBLAS product", "map"]),
    "gathered": (
        (12, 8, 3, 3),
        {"group": 2, "pads": [1] * 4, "strides": [2, 2]},
        ["map", "cuBLAS product", "map"],
    ),
    "narrowing": (
        (4, 12, 3, 2),
        {"pads": [1, 0, 1, 1], "dilations": [2, 1]},
        ["cuBLAS product", "map", "map"],
    ),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions(name):
    shape, geometry, kernels = CONVOLUTIONS[name]
    channels, weights = shape[1] * geometry.get("group", 1), whole("f", *shape)
    gpu = OnGpu(lambda b, x: b.op.Relu(b.op.Conv(x, weights, **geometry)), f"float32 n {channels} h w")
    assert gpu.kernels[: len(kernels)] == kernels
    gpu.check_sizes(n=[1, 2], h=[9, 6], w=[7, 12])


def test_padding_meets_infinite_weights_and_not_the_maximum():
    weights = whole("f", 4, 12, 3, 3)
    weights[0, 0, 0, 0] = np.inf

    def windows(b, x):
        return [b.op.Conv(x, weights, pads=[1] * 4), b.op.MaxPool(x - 9, kernel_shape=[3, 2], pads=[1] * 4)]

    OnGpu(windows, "float32 1 12 h 5").check_sizes(h=[4])


def test_the_functions_that_call_the_c_library_on_the_cpu():
    rng = np.random.default_rng(0)
    x, y = rng.integers(0, 2**32, (2, 20_000), np.uint32).view(np.float32)
    x[:4], y[4:8] = [np.inf, -np.inf, 16367173 * 2.0**72, -0.0], [0, np.inf, np.nan, 1e-45]
    gpu = OnGpu(
        lambda b, x, y: [b.op.Sin(x), b.op.Cos(x), b.op.Tan(x), b.op.Mod(x, y, fmod=1)], *["float32 n"] * 2
    )
    *circular, rest = gpu.run(x, y)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(rest, np.fmod(x, y))
        for got, function in zip(circular, (np.sin, np.cos, np.tan), strict=True):
            np.testing.assert_allclose(got, function(x.astype(np.float64)), rtol=4 * 2.0**-23)


def test_other_operators_run_their_numpy_definitions_on_the_gpu():
    def choose(b, x):
        values, places = b.op.TopK(x + 1, ints(2), outputs=2)
        return [values, places, b.op.Compress(x * 2, reduced(b, "Sum", x, 1) > 0, axis=0)]

    OnGpu(choose, "float32 n 50", executors=("cuda", "cupy")).check_sizes(n=[6, 0])


def test_determinants_and_long_transforms_run_on_cupy():
    def both(b, x, y):
        return [b.op.Det(x), b.op.DFT(y)]

    x, y = whole("f", 5, 3, 3), whole("f", 2, 300, 2)
    gpu = OnGpu(both, "float32 5 3 3", "float32 2 n 2", executors=("cupy",))
    determinants, spectra = gpu.run(x, y)
    np.testing.assert_allclose(determinants, np.linalg.det(x), atol=1e-5)
    np.testing.assert_allclose(spectra @ [1, 1j], np.fft.fft(y @ [1, 1j]), atol=1e-4)


def test_a_failure_names_its_node_and_iteration_and_spoils_no_later_run():
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 18]>
        g (float[n] table, int64 trips) => (float[t] found) {
            go = Constant <value = bool {1}> ()
            found = Loop(trips, go) <body = each (int64 i, bool c) => (bool more, float value) {
                more = Identity(c)
                place = Constant <value = int64[4] {0, 2, 7, 1}> ()
                at = Gather(place, i)
                [lookup] value = Gather(table, at)
            }>
        }""")
    network, table = hybrid.load(model, device="cuda"), np.float32([5, 6, 7])
    with pytest.raises(
        hybrid.NodeError, match=r"'lookup'.*index 7 is out of range .* size 3 \(iteration 2\)"
    ):
        network.run_sync({"table": table, "trips": 4})
    assert network.run_sync({"table": table, "trips": 2})["found"].tolist() == [5, 7]


def test_a_replayed_kernel_still_reports_a_failure():
    weights = whole("f", 4, 4)
    gpu = OnGpu(
        lambda b, x, y: b.op.Relu(b.op.Cast(b.op.Div(x, y), to=1) @ weights), "int32 n 4", "int32 n 4"
    )
    x, y = whole("i", 2, 4), np.ones((2, 4), np.int32)
    for _ in range(2):
        gpu.check(x, y)
    with pytest.raises(hybrid.NodeError, match="division by zero"):
        gpu.run(x, y - 1)
    gpu.check(x, y)


def test_random_values_follow_the_seed_and_change_in_each_replay():
    weights = np.eye(4, dtype=np.float32)

    def draws():
        gpu = OnGpu(lambda b, x: b.op.RandomUniformLike(x) @ weights + x, "float32 2 4", seed=1)
        return [gpu.run(np.zeros((2, 4), np.float32))[0].tobytes() for _ in range(4)]

    first = draws()
    assert first == draws() and len(set(first)) == 4
