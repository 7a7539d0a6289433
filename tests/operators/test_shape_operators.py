"""Operators that move data, with symbolic sizes, and with their operands both constant and fed."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from graph.errors import NodeError, ShapeError
from graph.lower import interpret, lower
from graph.onnx.reader import read_onnx
from tests.operators.lowered_runner import run_lowered
from tests.operators.oracle import Input, check, ints, normal, one_node

seeded = settings(max_examples=120, derandomize=True, deadline=None, database=None)
bounds = st.integers(-7, 7) | st.sampled_from([10**9, 2**31 - 1, 2**63 - 1, -(2**63), -(2**63) + 1])


def operand(data, fed):
    return Input(data, ()) if fed else data


@seeded
@given(st.integers(0, 5), bounds, bounds, st.sampled_from([1, 2, 3, -1, -2]), st.booleans(), st.booleans())
def test_slice_clamps_as_onnx_says(size, start, end, step, feed_start, feed_end):
    x, back = normal(2, size), step < 0
    first = min(max(start + size * (start < 0), 0), size - back)
    last = min(max(end + size * (end < 0), -back), size - back)
    want = [x[:, list(range(first, last, step))]]
    starts, ends = operand(ints(start), feed_start), operand(ints(end), feed_end)
    check("Slice", Input(x), starts, ends, ints(-1), ints(step), want=want)


@pytest.mark.parametrize("fed", [False, True])
@pytest.mark.parametrize(
    ("shape", "target", "allowzero"),
    [
        ((2, 3, 4), (0, -1), 0),
        ((2, 3, 4), (-1, 0, 2), 0),
        ((2, 3, 4), (4, 1, 6), 0),
        ((0, 3, 4), (-1, 6), 0),
        ((0, 3, 4), (3, 4, 0), 1),
        ((1, 1), (), 0),
    ],
)
def test_reshape(shape, target, allowzero, fed):
    check("Reshape", Input(normal(*shape)), operand(ints(*target), fed), allowzero=allowzero)


@seeded
@given(
    st.tuples(*[st.integers(-1, 2)] * 4),
    st.sampled_from(["constant", "edge", "reflect", "wrap"]),
    st.booleans(),
)
def test_pad(pads, mode, fed):
    check("Pad", Input(normal(5, 6)), operand(ints(*pads), fed), np.float32(7), mode=mode)


X = normal(3, 4, 5)
PLACES = np.random.default_rng(0).integers(-3, 3, (2, 3, 2))
CASES = [
    ("Gather", (Input(X), Input(PLACES)), {"axis": 1}),
    ("Gather", (Input(X), np.int64(-2)), {"axis": 2}),
    ("Gather", (Input(X), Input(ints())), {"axis": 1}),
    ("GatherElements", (Input(X), Input(PLACES)), {"axis": -1}),
    ("GatherND", (Input(X), Input(PLACES, (0, 1))), {}),
    ("GatherND", (Input(X[:2]), Input(PLACES, (0, 1))), {"batch_dims": 1}),
    ("ScatterElements", (Input(X), Input(PLACES), Input(normal(2, 3, 2))), {"axis": 1, "reduction": "add"}),
    ("ScatterND", (Input(X), Input(PLACES, (0, 1)), Input(normal(2, 3, 5))), {"reduction": "max"}),
    ("NonZero", (Input(X > 0),), {}),
    ("NonZero", (Input(X[:, :0]),), {}),
    ("Compress", (Input(X), Input([True, False, True])), {"axis": 2}),
    ("Compress", (Input(X), Input([False, True, True])), {}),
    ("TopK", (Input(X), Input(ints(2), ())), {"axis": 1, "outputs": 2}),
    ("TopK", (Input(X.round()), ints(3)), {"largest": 0, "outputs": 2}),
    ("ArgMax", (Input(X.round()),), {"axis": 1, "select_last_index": 1}),
    ("ArgMin", (Input(X.round()),), {"axis": -1, "keepdims": 0}),
    ("CumSum", (Input(X), np.int64(1)), {"exclusive": 1, "reverse": 1}),
    ("Tile", (Input(X), Input(ints(2, 0, 3), ())), {}),
    ("Tile", (Input(X), ints(2, 1, 3)), {}),
    ("Expand", (Input(X[:, :1]), Input(ints(2, 1, 4, 5), ())), {}),
    ("Split", (Input(X),), {"axis": 2, "num_outputs": 3, "outputs": 3}),
    ("Split", (Input(X), Input(ints(1, 0, 3), ())), {"axis": 1, "outputs": 3}),
    ("Range", (Input(10), Input(-3), Input(-4)), {}),
    ("Range", (Input(5), Input(2), np.int64(1)), {}),
    ("Range", (np.float32(0), Input(np.float32(1)), np.float32(0.1)), {}),
    ("OneHot", (Input(PLACES), Input(4), np.float32([2, 5])), {"axis": 1}),
    ("Trilu", (Input(X), Input(-1)), {"upper": 0}),
    ("ReverseSequence", (Input(X), Input(ints(3, 1, 0, 2))), {}),
    ("CenterCropPad", (Input(X), Input(ints(7, 2), ())), {"axes": [1, 2]}),
    ("DepthToSpace", (Input(normal(2, 8, 2, 3)),), {"blocksize": 2, "mode": "CRD"}),
    ("SpaceToDepth", (Input(normal(2, 3, 4, 6)),), {"blocksize": 2}),
    ("EyeLike", (Input(X[0]),), {"k": 1}),
    ("Flatten", (Input(X),), {"axis": 3}),
]


@pytest.mark.parametrize(("op", "operands", "attributes"), CASES, ids=[case[0] for case in CASES])
def test_with_symbolic_sizes(op, operands, attributes):
    check(op, *operands, **attributes)


def test_a_rank_that_depends_on_sizes_is_left_to_the_run():
    check("Squeeze", Input(normal(1, 3, 1)), primitive=False)


@pytest.mark.parametrize(
    ("op", "operands", "attributes"),
    [
        ("Gather", (Input(X), np.int64(3)), {}),
        ("Gather", (Input(X), np.int64(-4)), {}),
        ("Reshape", (Input(X), Input(ints(-1, -1), ())), {}),
        ("Reshape", (Input(X), Input(ints(-2, -30), ())), {}),
        ("Reshape", (Input(X), ints(7, -1)), {}),
        ("Expand", (Input(X[0, 0, 0]), Input(ints(2**40, 2**40), ())), {}),
        ("Split", (Input(X), Input(ints(4, -1), ())), {"outputs": 2}),
        ("Split", (Input(X), ints(2, 2)), {"outputs": 2}),
        ("Pad", (Input(X), ints(-2, 0, 0, -2, 0, 0)), {}),
        ("TopK", (Input(X), ints(6)), {"outputs": 2}),
        ("Squeeze", (Input(X), ints(0)), {}),
    ],
)
def test_sizes_that_do_not_fit_fail_before_any_kernel(op, operands, attributes):
    model, feeds = one_node(op, *operands, **attributes)
    graph, arguments = read_onnx(model), list(feeds.values())
    with pytest.raises(NodeError, match=op):
        interpret(graph, arguments)
    with pytest.raises(NodeError, match=op):
        run_lowered(lower(graph, optimistic=False), arguments)


def test_an_operand_that_never_fits_fails_the_build():
    model, _ = one_node("Transpose", Input(X), perm=[0, 1])
    with pytest.raises(ShapeError, match=r"Transpose 'y0'.*no permutation"):
        lower(read_onnx(model))
