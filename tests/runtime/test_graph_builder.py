"""Writing graphs in Python."""

import numpy as np
import pytest

import hybrid
from tests.runtime.support import ORACLE, assert_close, floats, parse

X, K = floats(4, 3, 5), np.array([[7, -7, 0], [2, 9, -1]])
EXPRESSIONS = [
    "(2 - x) * x / 3 + np.ones(5) - 2**x + abs(-x) % 0.7",
    "x @ np.ones((5, 2))",
    "(x > 0) & ~(x >= 1) | (x == x[0]) ^ (x != 0)",
    "k / 2",
    "7 / (k + 100)",
    "k * 0.5",
    "k // 2 + k % -3 + -9 // (k + 100)",
    "x // 0.3",
    "x[:2, :, 0] * k",
    "x[1]",
    "x[-1, 1:, ::2]",
    "x[::-1, None, 1]",
    "x[3:0:-2]",
    "x[-9::-1]",
    "x[-2::-1, k[0, 1] :: -1]",
    "x[k[1, 0] : 0 : -1]",
    "x[..., np.arange(5) > 2]",
    "x[..., 0]",
    "x[None, ..., None, 1:3, -1, None]",
    "x[:, [2, 0]]",
    "x[k[1, 0]]",
    "x[: k[1, 0], k[0, 2] :]",
    "x[x[:, 0, 0] > 0]",
    "x[x > 0]",
    "x.reshape(x.shape[0], -1)",
    "x.reshape((x.size,))",
    "x.reshape(x.shape[0] * 3, 5).T",
    "x.transpose(1, -1, 0)",
    "x.sum() / x.shape[0]",
    "x.sum((0, -1), keepdims=True)",
    "x.mean(1) + x.max(1) - x.min(1) * x.prod(1)",
    "k.mean()",
    "(x > 0).sum(0)",
    "(x > 1).any(0) ^ (x > -1).all(0)",
    "x.argmax() + x.argmin(-1)",
    "x.argmax(keepdims=True)",
    "(k + 100).astype(np.int8).sum()",
    "(k + 100).astype(np.int8).prod(0)",
    "x.astype(np.int32)",
    "sum(x[0])",
]


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_expressions_mean_what_they_do_in_numpy(expression):
    b = hybrid.GraphBuilder()
    x, k = b.input("x", np.float32, ["n", 3, 5]), b.input("k", np.int64, [2, None])
    y = eval(expression, {"np": np, "x": x, "k": k})
    actual = hybrid.load(b.build(y=y), **ORACLE).run_sync({"x": X, "k": K})["y"]
    expected = np.asarray(eval(expression, {"np": np, "x": X, "k": K}))
    assert actual.dtype == y.dtype == (np.float32 if expected.dtype.kind == "f" else expected.dtype)
    assert_close(actual, expected)


def test_onnx_operators_take_python_values_and_give_typed_results():
    b = hybrid.GraphBuilder()
    x = b.input("x", np.float32, ["n", 6])
    left, right = b.op.Split(b.op.Clip(x, 0, 0.5), [2, 4], axis=1, outputs=2)
    y = b.op.Where(left > 0, 1, b.op.Gather(right, [0, 3], axis=1))
    assert str(y.type) == "float32[n, 2]"
    clipped = floats(3, 6).clip(0, 0.5)
    expected = np.where(clipped[:, :2] > 0, 1, clipped[:, [2, 5]])
    assert_close(hybrid.load(b.build(y=y)).run_sync({"x": floats(3, 6)})["y"], expected)


def test_a_size_is_read_from_its_own_tensor_when_names_lie():
    b = hybrid.GraphBuilder()
    x, z = b.input("x", np.float32, ["n"]), b.input("z", np.float32, ["n"])
    network = hybrid.load(b.build(y=x.shape[0] * 10 + z.shape[0]))
    assert network.run_sync({"x": floats(2), "z": floats(3)})["y"] == 23


@pytest.mark.parametrize("shape", [[None], [None, None]])
def test_a_mask_must_be_as_long_as_what_it_indexes(shape):
    b = hybrid.GraphBuilder()
    x = b.input("x", np.float32, shape)
    network = hybrid.load(b.build(y=x[x[1:] > 0]))
    with pytest.raises(hybrid.SizeMismatchError):
        network.run_sync({"x": floats(*[3] * len(shape))})


def test_values_may_stand_in_nested_lists():
    b = hybrid.GraphBuilder()
    i = b.input("i", np.int64, [])
    network = hybrid.load(b.build(y=b.op.Neg([[i, 1], [0.5, 2]])))
    assert network.run_sync({"i": 3})["y"].tolist() == [[-3, -1], [-0.5, -2]]


def test_a_constant_is_copied():
    b, data = hybrid.GraphBuilder(), np.float32([1, 2])
    graph = b.build(y=b.input("x", np.float32, [2]) + data)
    data[:] = 0
    assert hybrid.load(graph).run_sync({"x": [0, 0]})["y"].tolist() == [1, 2]


def test_a_model_is_called_like_a_function_whatever_its_opset_and_names(load):
    old = parse("g (float[a, b, c] x) => (float[a, b, c] y) { y = Softmax <axis = 1> (x) }")
    old.opset_import[0].version = 11
    text = "g (float[a, b] x, float gain) => (float[a, b] y, float[a, b] z) { y = Mul(x, gain) z = Neg(x) }"
    scale = hybrid.read_graph(parse(text, gain=np.array(2, np.float32)))
    b = hybrid.GraphBuilder()
    soft = b.call(hybrid.read_graph(old), b.input("y", np.float32, ["b", 2, 3]))
    doubled, _ = b.call(scale, soft[0])
    y, z = b.call(scale, gain=3, x=doubled)
    outputs = load(b.build(x=y, z=z)).run_sync({"y": floats(1, 2, 3)})
    expected = np.exp(floats(2, 3)) / np.exp(floats(2, 3)).sum()
    assert_close(outputs["x"], 6 * expected)
    assert_close(outputs["z"], -2 * expected)


def leak(b, x):
    inner = []
    b.cond(x.sum() > 0, lambda: inner.append(-x) or x, lambda: x)
    return inner[0] + 1


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda b, x: 1 if x > 0 else 2, TypeError, "GraphBuilder.cond"),
        (lambda b, x: list(x), TypeError, "GraphBuilder.scan"),
        (lambda b, x: x @ floats(4, 2), hybrid.ModelError, r"MatMul.*cannot contract 3 with 4"),
        (lambda b, x: x[0, 0, 0], hybrid.ModelError, "too many indices"),
        (lambda b, x: b.op.Rleu(x), hybrid.ModelError, "try 'Relu'"),
        (lambda b, x: x.reshape(x.type.shape), hybrid.ModelError, "take sizes from `.shape`"),
        (lambda b, x: b.input("x", np.float32, []), hybrid.ModelError, "already"),
        (
            lambda b, x: x + hybrid.GraphBuilder().input("z", np.float32, []),
            hybrid.ModelError,
            "another builder",
        ),
        (lambda b, x: b.cond(x[0, 0] > 0, lambda: x, lambda: x > 0), hybrid.ModelError, "bool and float32"),
        (leak, hybrid.ModelError, "made inside a branch"),
        (lambda b, x: b.cond(x[0, 0] > 0, lambda: x, lambda: (x, x)), hybrid.ModelError, "one branch gives"),
        (lambda b, x: b.fori_loop(0, 2, lambda i, s: (s, s), x), hybrid.ModelError, "but the body gives"),
        (lambda b, x: b.fori_loop(0, 2, lambda i, s: s > 0, x), hybrid.ModelError, "makes it bool"),
        (lambda b, x: b.call(b.build(y=x)), hybrid.ModelError, r"takes \['x'\]"),
        (lambda b, x: b.call(b.build(y=x), x[0]), hybrid.ModelError, r"'x' of graph .* not float32\[3\]"),
        (lambda b, x: b.op.relu(x), hybrid.ModelError, "try 'Relu'"),
        (lambda b, x: b.input("z", np.float32, 3), hybrid.ModelError, "must list sizes"),
        (lambda b, x: b.input("z", np.float32, [2], default=[1, 2, 3]), hybrid.ModelError, "its default is"),
        (lambda b, x: b.call("model.onnx", x), hybrid.ModelError, "read_graph, not str"),
        (lambda b, x: b.loop(lambda i, s: s, x[0]), hybrid.ModelError, r"return \(go_on, state, row\)"),
        (lambda b, x: b.scan(lambda s, row: row[:2], 0.0, x), hybrid.ModelError, r"return \(state, y\)"),
        (lambda b, x: b.build(x), hybrid.ModelError, "name the outputs"),
    ],
)
def test_a_mistake_is_reported_where_it_is_written(mistake, error, message):
    b = hybrid.GraphBuilder()
    with pytest.raises(error, match=message):
        mistake(b, b.input("x", np.float32, ["n", 3]))


def test_floor_division_of_special_floats():
    values = np.float32([-7.5, -1, 0, 0.3, 6, np.inf, -np.inf, np.nan])
    b = hybrid.GraphBuilder()
    x = b.input("x", np.float32, ["n"])
    with np.errstate(all="ignore"):
        expected = values[:, None] // values
    np.testing.assert_array_equal(
        hybrid.load(b.build(y=x[:, None] // x)).run_sync({"x": values})["y"], expected
    )


def test_a_mask_over_every_axis_must_have_the_same_shape():
    b = hybrid.GraphBuilder()
    network = hybrid.load(b.build(y=b.input("x", np.float32, ["a", "b"])[b.input("mask", bool, ["c", "d"])]))
    x = floats(2, 3)
    np.testing.assert_array_equal(network.run_sync({"x": x, "mask": x > 0})["y"], x[x > 0])
    with pytest.raises(hybrid.InputError):
        network.run_sync({"x": x, "mask": x.T > 0})
