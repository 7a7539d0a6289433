"""Every rewrite, where it applies and where it nearly does. The answer must stay that of the plain graph."""

import numpy as np
import pytest

from graph import rewrites
from graph.dims import Symbol
from graph.errors import NodeError
from graph.ir import Parameter
from graph.tracer import Tracer
from graph.types import TensorType
from graph.var import Var
from tests.operators.lowered_runner import run_lowered

N = Symbol("n")
DATA = np.float32([[-0.0, 1.5, np.nan], [np.inf, -2.25, 1000.3], [3.0, 1e-3, -7.0]])
TABLE = np.float32([[1, 2], [3, 4], [5, 6]])


def trace(function, *, rewrite):
    b = Tracer(rewrite=rewrite)
    b.scope.parameters, b.scope.binds = [Parameter("x", TensorType(DATA.dtype, (N, 3)))], [N]
    b.scope.outputs = [function(Var(b, b.scope.parameters[0])).value]
    b.scope.drop_dead_nodes()
    return b.scope.close("case", ())


def cut(x, starts=(0, 0), steps=(1, 1), sizes=(N, 3)):
    return x.apply("slice", x, starts=starts, steps=steps, sizes=sizes)


def pad(x, before, after):
    return x.apply("pad", x, 0, before=before, after=after, mode="constant")


def join(x, *parts):
    return x.apply("concat", *parts, axis=0)


def row(x, *positions):
    return x.apply("index", x, *map(np.array, positions))


def one_hot(x, labels=(0, 1, 2), table=TABLE, shape=(3 * N, 1), dtype=np.int32):
    """The ids run from -7 to 9, so some match no label."""
    ids = x.apply("where", abs(x) < 9, x, 9).astype(dtype).reshape(shape)
    return x.apply("matmul", (ids == np.array(labels, dtype)).astype(np.float32), table)


def swap_flattened(x, flat=(10, N, 3), perm=(0, 2, 1), shape=(2, 5, 3, N)):
    return x.expand((2, 5, N, 3)).reshape(flat).transpose(perm).reshape(shape)


FLATTENED = ["reshape", "transpose", "reshape"]
ONES = np.ones((1, 1, 1), np.float32)
IDS = ["abs", "less", "where", "cast"]
PRODUCT = ["equal", "cast", "matmul"]

# For each rule: the operators that are left where it applies, and then where it must not.
CASES = {
    "drop_idle_shape_change": [
        (lambda x: x.reshape((N, 3)).expand((N, 3)), []),
        (lambda x: x.reshape((3, N)), ["reshape"]),
        (lambda x: x.expand((1, N, 3)), ["expand"]),
    ],
    "merge_reshapes": [
        (lambda x: x.reshape((3 * N,)).reshape((3, N)), ["reshape"]),
        (
            lambda x: x.reshape((3, N)).transpose((1, 0)).reshape((3 * N,)),
            ["reshape", "transpose", "reshape"],
        ),
    ],
    "transpose_without_flattening": [
        (swap_flattened, ["expand", "transpose"]),
        (lambda x: swap_flattened(x, flat=(10, 3, N)), ["expand", *FLATTENED]),
        (lambda x: swap_flattened(x, perm=(2, 0, 1)), ["expand", *FLATTENED]),
        (lambda x: swap_flattened(x, shape=(5, 2, 3, N)), ["expand", *FLATTENED]),
        (lambda x: swap_flattened(x, shape=(2, 5, N, 3)), ["expand", *FLATTENED]),
    ],
    "merge_transposes": [
        (lambda x: x.transpose((1, 0)).transpose((1, 0)), []),
        (lambda x: x.expand((2, N, 3)).transpose((1, 2, 0)).transpose((1, 2, 0)), ["expand", "transpose"]),
        (lambda x: x.expand((2, N, 3)).transpose((1, 0, 2)).transpose((0, 2, 1)), ["expand", "transpose"]),
    ],
    "drop_whole_slice": [
        (cut, []),
        (lambda x: cut(x, (0, 2), (1, -1)), ["slice"]),
        (lambda x: cut(x, sizes=(N, 2)), ["slice"]),
        (lambda x: cut(x, sizes=(3, 3)), ["slice"]),
    ],
    "multiply_only_last_row": [
        (lambda x: cut(x.apply("matmul", x, TABLE), (N - 1, 0), sizes=(1, 2)), ["slice", "matmul"]),
        (lambda x: cut(x.apply("matmul", x, TABLE), (0, 0), sizes=(1, 2)), ["matmul", "slice"]),
        (lambda x: cut(x.apply("matmul", x, TABLE), (N - 1, 1), sizes=(1, 1)), ["matmul", "slice"]),
    ],
    "drop_idle_pad": [
        (lambda x: pad(x, (0, 0), (0, 0)), []),
        (lambda x: pad(x, (0, 0), (0, 1)), ["pad"]),
        (lambda x: pad(x, (N, 0), (0, 0)), ["pad"]),
    ],
    "drop_empty_parts": [
        (lambda x: join(x, DATA[:0], x, DATA[:0]), []),
        (lambda x: join(x, x, DATA[:0], DATA[:1]), ["concat"]),
        (lambda x: join(x, cut(x, sizes=(N, 0)), DATA[:, :0]), ["slice", "concat"]),
    ],
    "drop_idle_cast": [
        (lambda x: x.astype(np.float32), []),
        (lambda x: x.astype(np.float16).astype(np.float32), ["cast", "cast"]),
        (lambda x: x.astype(bool).astype(np.float32), ["cast", "cast"]),
    ],
    "drop_unit_operand": [
        (lambda x: (x * 1 / 1) ** 1, []),
        (lambda x: x * ONES, ["mul"]),
        (lambda x: x * np.float32([1, 1, 2]), ["mul"]),
        (lambda x: x * 1.0000001, ["mul"]),
        (lambda x: 1 / x, ["div"]),
        (lambda x: x + 0, ["add"]),
    ],
    "multiply_out_small_power": [
        (lambda x: x**2, ["mul"]),
        (lambda x: x**3, ["mul", "mul"]),
        (lambda x: x**2.0001, ["pow"]),
        (lambda x: x ** (2 * ONES), ["pow"]),
        (lambda x: 2**x, ["pow"]),
        (lambda x: x.astype(np.float16) ** 3, ["cast", "pow"]),
    ],
    "gather_for_one_hot_product": [
        (one_hot, [*IDS, "reshape", "cast", "less_equal", "less", "and", "where", "index"]),
        (lambda x: one_hot(x, labels=(0, 1, 1)), [*IDS, "reshape", *PRODUCT]),
        (lambda x: one_hot(x, labels=(1, 2, 3)), [*IDS, "reshape", *PRODUCT]),
        (lambda x: one_hot(x, table=DATA), [*IDS, "reshape", *PRODUCT]),
        (lambda x: one_hot(x, shape=(N, 3)), [*IDS, *PRODUCT]),
        (lambda x: one_hot(x, dtype=np.float64), [*IDS, "reshape", *PRODUCT]),
    ],
    "slice_at_known_position": [
        (lambda x: row(x.transpose((1, 0)), -1), ["transpose", "slice", "reshape"]),
        (lambda x: row(x, 2), ["index"]),
        (lambda x: row(x.transpose((1, 0)), [0, 1]), ["transpose", "index"]),
        (lambda x: row(x.transpose((1, 0)), 0, 1), ["transpose", "index"]),
    ],
}


def test_every_rule_has_cases():
    assert {rule.__name__ for rules in rewrites.RULES.values() for rule in rules} == set(CASES)


@pytest.mark.parametrize(
    ("function", "left"),
    [pytest.param(*case, id=f"{rule}-{k}") for rule, cases in CASES.items() for k, case in enumerate(cases)],
)
def test_rule(function, left):
    rewritten = trace(function, rewrite=True)
    assert [node.op for node in rewritten.nodes] == left
    [got], [want] = run_lowered(rewritten, [DATA]), run_lowered(trace(function, rewrite=False), [DATA])
    np.testing.assert_allclose(got, want, rtol=2e-7, strict=True)
    np.testing.assert_array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]))


@pytest.mark.parametrize("position", [3, -4])
def test_a_position_out_of_range_still_fails(position):
    with pytest.raises(IndexError, match="out of range"):
        run_lowered(trace(lambda x: row(x.transpose((1, 0)), position), rewrite=True), [DATA])


def test_a_reshape_that_is_merged_away_still_checks_its_sizes():
    with pytest.raises(NodeError, match="cannot reshape"):
        run_lowered(trace(lambda x: x.reshape((4, 3)).reshape((N, 3)), rewrite=True), [DATA])
