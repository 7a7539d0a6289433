"""A run that fails names its node, and leaves the region fit for the next."""

import numpy as np
import pytest

from graph.errors import NodeError, SizeMismatchError
from tests.native.harness import FIRST, LAST, native, whole


@pytest.mark.parametrize("position", [7, -8, LAST, FIRST, 1 << 32])
def test_an_index_out_of_range_in_any_lane_or_share(position, gathers):
    x, good = whole("float32", 7, 3), whole("int64", 50_001)
    for model, place in zip(gathers, [0, 50_000, 31_007], strict=True):
        bad = good.copy()
        bad[place] = position
        with pytest.raises(
            NodeError, match=f"'pick'.*index {position} is out of range for an axis of size 7"
        ):
            model.run(x, bad)
        model.check(x, good)


@pytest.fixture(scope="module")
def gathers():
    functions = [
        lambda b, x, i: b.op.Gather(x, i, name="pick"),
        lambda b, x, i: b.op.Gather(x[:, 0], i, name="pick").sum(),
        lambda b, x, i: b.op.ScatterND(x, i[:, None], x[0].expand(i.shape[0], 1), name="pick"),
    ]
    return [native(function, "float32 a b", "int64 n") for function in functions]


def test_an_index_into_an_empty_axis():
    model = native(lambda b, x, i: b.op.Gather(x + 1, i, name="pick"), "float32 a", "int64 n")
    with pytest.raises(NodeError, match="'pick'"):
        model.run(whole("float32", 0), np.zeros(3, np.int64))
    model.check(whole("float32", 0), np.zeros(0, np.int64))


@pytest.mark.parametrize("op", ["Div", "Mod"])
@pytest.mark.parametrize("dtype", ["int32", "uint8"])
def test_division_by_zero(op, dtype):
    model = native(lambda b, x, y: b.apply(op, x, y, name="share") + 1, f"{dtype} n", f"{dtype} n")
    for place in (0, 20, 36):
        with pytest.raises(NodeError, match=r"'share'.*division by zero"):
            model.run(whole(dtype, 37), (np.arange(37) != place).astype(dtype))
    model.check(whole(dtype, 37), np.full(37, 2, dtype))


def test_an_error_names_the_iteration_of_each_loop():
    def write(b, x):
        def outer(i, total):
            return b.fori_loop(0, 4, lambda j, s: s + b.op.Gather(x, i * 4 + j, name="pick"), total)

        return b.fori_loop(0, 3, outer, np.float32(0))

    model = native(write, "float32 n")
    with pytest.raises(NodeError, match=r"'pick'.*index 9 .*\(iteration 2, 1\)"):
        model.run(whole("float32", 9))
    model.check(whole("float32", 12))


def test_sizes_that_do_not_fit_are_refused_on_entry():
    model = native(lambda b, x, y: b.op.MatMul(x, y, name="project"), "float32 a b", "float32 c d")
    with pytest.raises(SizeMismatchError, match=r"'project'.*cannot contract 3 with 4"):
        model.run(whole("float32", 2, 3), whole("float32", 4, 2))
    model.check(whole("float32", 2, 3), whole("float32", 3, 2))


HOSTILE = [
    (-5, 2),
    (1 << 32, 1 << 32),
    (1 << 62, 4),
    (LAST, LAST),
    (FIRST, 2),
    (FIRST, FIRST),
    (LAST, FIRST),
    ((1 << 63) - 3, 2),
    (1 << 24, 1 << 23),
    (1 << 47, 1),
]
SIZED_BY_DATA = {
    "expand": lambda b, x, s: b.op.Expand(x[:1, :1], s, name="sized"),
    "fill": lambda b, x, s: b.op.ConstantOfShape(s, name="sized"),
    "reshape": lambda b, x, s: b.op.Reshape(x, s, name="sized"),
    "tile": lambda b, x, s: b.op.Tile(x, s, name="sized"),
    "pad": lambda b, x, s: b.op.Pad(x, b.op.Concat(s, s, axis=0), name="sized"),
}


@pytest.mark.parametrize("name", SIZED_BY_DATA)
def test_impossible_sizes_from_data(name):
    model = native(SIZED_BY_DATA[name], "float32 a b", "int64 2")
    x = whole("float32", 2, 3)
    for sizes in HOSTILE:
        with pytest.raises(NodeError, match="'sized'"):
            model.run(x, np.array(sizes))
        model.check(x, np.array([3, 2]))


@pytest.mark.parametrize("count", [-1, 6, LAST, FIRST])
def test_an_impossible_count_of_the_best(count):
    model = native(lambda b, x, k: b.op.TopK(x, k, outputs=2, name="best"), "float32 n", "int64 1")
    with pytest.raises(NodeError, match="'best'"):
        model.run(whole("float32", 5), np.array([count]))


@pytest.mark.parametrize("where", ["output", "scratch", "loop"])
def test_exhausted_memory(where):
    def write(b, empty):
        def large():
            return b.op.MatMul(empty, empty.T, name="large")

        if where == "loop":
            return b.fori_loop(
                0, 2, lambda i, s: s + b.op.MatMul(empty + s, empty.T, name="large").max(), np.float32(0)
            )
        return large() if where == "output" else large().max()

    model = native(write, "float32 a b")
    for rows in (1 << 22, 1 << 31, 1 << 32, 1 << 47):
        with pytest.raises(NodeError, match=r"'large'.*not enough memory"):
            model.run(np.empty((rows, 0), "f"))
        model.check(whole("float32", 5, 3))


@pytest.mark.parametrize(
    "arrays",
    [
        (),
        [np.ones((2, 3), "f")],
        (None,),
        (np.ones((2, 3)),),
        (np.ones((2, 3), ">f4"),),
        (np.ones((2, 4), "f"),),
        (np.ones(3, "f"),),
        (np.ones((3, 2), "f").T,),
        (np.frombuffer(bytes(25), "f", offset=1).reshape(2, 3),),
        (np.ma.ones((2, 3), "f"),),
    ],
    ids=["none", "list", "no array", "dtype", "swapped", "size", "rank", "strided", "unaligned", "subclass"],
)
def test_arrays_that_generated_code_cannot_read_are_declined(arrays):
    assert native(lambda b, x: x + 1, "float32 n 3").region().run_sync(arrays) is None
