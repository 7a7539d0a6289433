"""A bad request gets an error that names the node, and the next one gets the right answer.

Each test runs natively and on the host, blocking and awaited. `tests/checks/check_requests.py` does as much
for every operator.
"""

import mmap

import numpy as np
import pytest

import hybrid
from tests.native.harness import FIRST, LAST, graph_of, guarded, whole
from tests.runtime.support import ORACLE
from tests.safety.hostile import both_ways, check_graph
from tests.safety.isolation import MB, cap_memory, isolated
from tests.safety.operator_cases import NODE

X, CUBE = whole("float32", 5, 3), whole("float32", 2, 5, 4)
IMAGE, ROWS, PAIRS = whole("float32", 1, 2, 4, 4), np.array([4, 0, -1]), np.array([[4, 2], [0, -1]])
CACHE = whole("float32", 2, 1, 4, 16)
NO_RESERVE = 0x4000  # Linux's MAP_NORESERVE, which `mmap` names only from Python 3.13


def ints(*values, dtype="int64"):
    return np.array(values, dtype)


def application(op, *operands, **attributes):
    """A graph whose inputs have open sizes, but for vectors of integers, and a good request."""
    b, feeds = (
        hybrid.GraphBuilder(),
        {f"x{k}": np.asarray(x) for k, x in enumerate(operands) if x is not None},
    )

    def declare(name):
        x = feeds[name]
        fixed = x.ndim == 1 and (x.dtype.kind == "i" or x.size <= 4)
        return b.input(name, x.dtype, x.shape if fixed else [f"{name}_{axis}" for axis in range(x.ndim)])

    inputs = [declare(name) if (name := f"x{k}") in feeds else None for k in range(len(operands))]
    results = b.apply(op, *inputs, name=NODE, **attributes)
    return b.build(y=results[0] if isinstance(results, tuple | list) else results), feeds


# The last number of this operand is a position, for which these are out of range.
POSITIONS = {
    "Gather": ((X, ROWS), {}, 1),
    "GatherElements": ((X, PAIRS.astype("int32")), {}, 1),
    "GatherND": ((X, PAIRS), {}, 1),
    "ScatterElements": ((X, PAIRS, X[:2, :2]), {"reduction": "add"}, 1),
    "ScatterND": ((X, PAIRS, X[0, :2]), {}, 1),
    "TensorScatter": ((CUBE, CUBE[:, :2], ints(0, 3)), {"axis": 1}, 2),
    "MaxUnpool": ((IMAGE[..., :1, :1], ints(1, 6).reshape(1, 2, 1, 1)), {"kernel_shape": [2, 2]}, 1),
    "ReverseSequence": ((X, ints(5, 1, 3)), {}, 1),
    "NegativeLogLikelihoodLoss": ((X[:2], ints(0, 2)), {}, 1),
    "SoftmaxCrossEntropyLoss": ((X[:2], ints(0, 2)), {}, 1),
    "RotaryEmbedding": ((CACHE[..., :1, :4], X[:, :2], X[:, 1:], ints([0], [4])), {}, 3),
    "RoiAlign": ((IMAGE, np.float32([[0, 0, 2, 2]]), ints(0)), {}, 2),
    "ai.onnx.ml::ArrayFeatureExtractor": ((X, ints(0, 2)), {}, 1),
    "com.microsoft::GatherBlockQuantized": ((whole("uint8", 5, 8), ROWS, X[:, :1]), {"block_size": 16}, 1),
}
SIZES = {
    "Range": (np.int64(1), np.int64(9), np.int64(2)),
    "Expand": (X[:1, :1], ints(4, 3)),
    "Tile": (X, ints(2, 3)),
    "ConstantOfShape": (ints(2, 3, 1),),
    "Pad": (X, ints(1, 0, 2, 1)),
    "Resize": (X, None, None, ints(7, 4)),
    "Reshape": (X, ints(3, -1)),
    "Slice": (X, ints(1, 0), ints(4, 3), None, ints(2, 1)),
    "OneHot": (ROWS, np.int64(5), np.float32([0, 1])),
}


def all_ways(graph):
    return [
        run for executor in ("native", "host") for run in both_ways(hybrid.load(graph, executor=executor))
    ]


def assert_refused(graph, good, bad_requests, problem):
    right = hybrid.load(graph, **ORACLE).run_sync(good)
    for run in all_ways(graph):
        for changes in bad_requests:
            with pytest.raises(hybrid.NodeError, match=f"'{NODE}'.*({problem})"):
                run({name: guarded(x) for name, x in (good | changes).items()})
            np.testing.assert_allclose(run(good)["y"], right["y"], 1e-6, strict=True)


@pytest.mark.parametrize("op", POSITIONS)
def test_a_position_out_of_range(op):
    operands, attributes, which = POSITIONS[op]
    (graph, good), name = application(op, *operands, **attributes), f"x{which}"
    limits = np.iinfo(good[name].dtype)
    wrong = [n for n in (100, -100, 2**32, limits.max, limits.min) if n <= limits.max]
    spoilt = [
        np.append(good[name].flat[:-1], n).astype(limits.dtype).reshape(good[name].shape) for n in wrong
    ]
    assert_refused(graph, good, [{name: x} for x in spoilt], "out of range|between|outside")


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64", "uint16"])
@pytest.mark.parametrize("op", ["Div", "Mod"])
def test_a_division_that_has_no_integer_result(op, dtype):
    x = np.full((1, 37), np.iinfo(dtype).min, dtype)
    graph, good = application(op, x, np.full_like(x, 3))
    divisors = [np.where(np.arange(37) == k, 0, good["x1"]) for k in (0, 36)]
    assert_refused(graph, good, [{"x1": y} for y in divisors], "division by zero")
    if op == "Div" and x.min() < 0:
        assert_refused(graph, good, [{"x1": y - (y == 0)} for y in divisors], "division overflows")
    elif x.min() < 0:
        assert not hybrid.load(graph).run_sync(good | {"x1": np.full_like(x, -1)})["y"].any()


def test_an_impossible_reshape():
    shapes = [(4, 4), (-1, -1), (-1, 4), (-2, 3), (15, 2**32 + 1), (2**62, 4), (FIRST, FIRST), (LAST, LAST)]
    assert_refused(*application("Reshape", *SIZES["Reshape"]), [{"x1": ints(*s)} for s in shapes], "shape|-1")


def test_sizes_whose_product_wraps_around_to_the_right_number():
    """No array limits the product of sizes that come from different, empty inputs."""

    def write(b, x, rows, columns, position):
        shape = b.op.Concat(b.op.Shape(rows)[:1], b.op.Shape(columns)[:1], axis=0)
        return b.op.Gather(b.op.Reshape(x, shape, allowzero=1, name=NODE)[:, :1], position)

    def request(rows, columns, position):
        arrays = whole("float32", 4), np.empty((rows, 0), "f"), np.empty((columns, 0), "f"), ints(position)
        return {f"x{k}": x for k, x in enumerate(arrays)}

    graph, rows = graph_of(write, "float32 n", "float32 a 0", "float32 b 0", "int64 1"), 4 * 49477 * 384773
    assert (2**64 + 4) % rows == 0
    for run in all_ways(graph):
        with pytest.raises(hybrid.NodeError, match=f"'{NODE}'.*cannot reshape"):
            run(request(rows, (2**64 + 4) // rows, 1000))
        assert run(request(2, 2, 1))["y0"] == whole("float32", 4)[2]


def test_a_tensor_that_is_never_stored_cannot_overflow_its_count():
    def write(b, shape):
        rows, columns = (b.op.Expand(np.ones((1, 1), "f"), s) for s in (shape, shape[::-1]))
        return b.op.ReduceSum(b.op.Add(rows, columns, name=NODE), name=NODE)

    graph = graph_of(write, "int64 2")
    for run in both_ways(hybrid.load(graph)):
        with pytest.raises(hybrid.NodeError, match=f"'{NODE}'.*too (large|many)"):
            run({"x0": ints(2**32, 1)})
        assert run({"x0": ints(3, 1)})["y0"] == 18


def spoil_each():
    graphs = [application(op, *operands) for op, operands in SIZES.items()]
    graphs += [
        application("Resize", X, None, np.float32([2, 1.5]), mode="linear"),
        application("TopK", X, ints(2), outputs=2),
        application("GatherND", X, PAIRS),
        application("Softmax", X),
        application("MatMul", CUBE, CUBE.transpose(0, 2, 1).copy()),
        application("MaxPool", IMAGE, kernel_shape=[2, 2]),
        application("Attention", CACHE, CACHE, CACHE),
    ]
    cap_memory(2048 * MB)
    for graph, feeds in graphs:
        print(graph.nodes[0].op)
        assert check_graph(graph, feeds) or graph.nodes[0].op == "Softmax"


def test_extreme_sizes_and_empty_tensors_with_huge_axes_neither_crash_nor_hang():
    isolated(spoil_each)


def test_positions_beyond_32_bits():
    """Untouched pages cost nothing, so only the corners of these 6 GB are real."""

    def write(b, x, rows):
        corner = x[:, -3:]
        return (
            x[rows, -1],
            corner.T,
            corner.astype("int32").sum(1),
            b.op.matmul_integer(corner, whole("int8", 3, 5)),
        )

    x = np.frombuffer(mmap.mmap(-1, 3 * (2**31 + 5), mmap.MAP_PRIVATE | NO_RESERVE), np.uint8).reshape(3, -1)
    x[:, -3:] = whole("uint8", 3, 3, reach=200)
    graph, feeds = graph_of(write, "uint8 m n", "int32 k"), {"x0": x, "x1": ints(2, 1, dtype="int32")}
    corners = hybrid.load(graph, **ORACLE).run_sync(feeds | {"x0": x[:, -3:]})
    np.testing.assert_equal(hybrid.load(graph).run_sync(feeds), corners)


def test_an_input_that_is_too_large_to_copy():
    network = hybrid.load(graph_of(lambda b, x: x + 1, "float32 n"))
    with pytest.raises(hybrid.InputError, match="not enough memory to copy input 'x0'"):
        network.run_sync({"x0": np.broadcast_to(np.float32(1), 2**47)})
