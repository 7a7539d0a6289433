"""Exported graphs pass ONNX's checker, and give the same on ONNX Runtime as here."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import hybrid
from graph.onnx.writer import write_onnx
from tests.operators.extensions import in_domain, run
from tests.operators.oracle import Input, expected, normal, one_node


def round_trip(graph, *requests):
    model = write_onnx(graph)
    onnx.checker.check_model(model, full_check=True)
    for feeds in requests:
        for want, *others in zip(run(graph, feeds), expected(model, feeds), run(model, feeds), strict=True):
            for got in others:
                np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6, strict=True)
    return model


def test_python_operators():
    b = hybrid.GraphBuilder()
    x, n = b.input("x", np.float32, ["rows", 3]), b.input("n", np.uint32, [2])
    y = abs(-x / 2) ** 3 % -0.7 + x.sum(0) * x.shape[0] - x // 2
    graph = b.build(
        y=y, again=y, x=x, flags=~(x < 0) & (x <= 1) ^ (x != 2), bits=(n << 2 | n >> 1) % 7, one=1.0
    )
    model = round_trip(graph, {"x": normal(4, 3), "n": np.uint32([5, 9])})
    assert model.graph.output[0].type.tensor_type.shape.dim[0].dim_param == "rows"


def test_nested_control_flow_with_captures():
    b = hybrid.GraphBuilder()
    x, k = b.input("x", np.float32, [None]), b.input("k", np.int32, [1])

    def step(state):
        branches = [
            lambda: state * 2,
            lambda: state + abs(x),
            lambda: b.op.Concat(state[1:], [9.0], axis=0) + 1,
        ]
        return b.switch(k, branches)

    grown = b.while_loop(lambda state: state.sum() < 30, step, abs(x) + 1)
    total, sums = b.scan(lambda total, item: (total + item, total), 0.0, grown, reverse=True)
    _, rows = b.loop(lambda i, state: (i < 5, state * 2, state), np.float32([1, 2]), k[0].astype(np.int64))
    graph = b.build(total=b.cond(total > 35, lambda: total, lambda: -total), sums=sums, rows=rows)
    round_trip(graph, *({"x": normal(3), "k": np.int32([k])} for k in (0, 1, 2, 7, -1)))


def test_calls_to_models_of_old_opsets():
    softmax = hybrid.read_graph(one_node("Softmax", Input(normal(2, 3, 4)), opset=11)[0])
    scaled = hybrid.read_graph(in_domain("com.microsoft", "BiasGelu", Input(normal(2, 3, 4)), normal(4))[0])
    b = hybrid.GraphBuilder()
    x = b.input("x0", np.float32, [2, 3, 4])
    model = round_trip(
        b.build(y0=b.call(scaled, b.call(softmax, b.call(scaled, x)))), {"x0": normal(2, 3, 4)}
    )
    assert sum(tensor.dims == [4] for tensor in model.graph.initializer) == 1


def test_the_opset_is_the_oldest_that_fits():
    b = hybrid.GraphBuilder()
    x = b.input("x", np.float32, [2], default=[1, 2])
    assert round_trip(b.build(y=b.op.LeakyRelu(x, alpha=2)), {}).opset_import[0].version == 21
    assert round_trip(b.build(y=b.op.RMSNormalization(x, x)), {}).opset_import[0].version == 23


@pytest.mark.parametrize("name", ["capture-two-levels-down", "loop-zero-trips", "resize-opset-10-nearest"])
def test_imported_models(name):
    folder = Path(__file__).parents[1] / "cases" / name
    graph = hybrid.read_graph(folder / "model.onnx")
    inputs = [parameter.name for parameter in graph.parameters]
    requests = [
        {key: numpy_helper.to_array(onnx.load_tensor(data / f"input_{k}.pb")) for k, key in enumerate(inputs)}
        for data in folder.glob("test_data_set_*")
    ]
    assert requests
    round_trip(graph, *requests)


def test_variables_are_refused():
    b = hybrid.GraphBuilder()
    with pytest.raises(hybrid.ModelError, match="no variables"):
        write_onnx(b.build(y=b.variable("count", 0).value + 1))


def test_python_functions_are_refused_with_a_way_out():
    b = hybrid.GraphBuilder()
    x = b.input("x", np.float32, [2])
    with pytest.raises(hybrid.ModelError, match=r"'sin_1': ONNX cannot hold a Python function.*ops="):
        write_onnx(b.build(y=b.python(np.sin, x)))
    model = write_onnx(b.build(y=b.apply("app::Negate", x)))
    network = hybrid.load(model, ops={"app::Negate": np.negative})
    assert network.run_sync({"x": [1, 2]})["y"].tolist() == [-1, -2]


def test_a_control_edge_passes_its_value_on():
    b = hybrid.GraphBuilder()
    x = b.input("x", np.float32, [2])
    round_trip(b.build(y=b.after(-x, x + 1)), {"x": normal(2)})


@pytest.mark.parametrize("opset", [999, "21"])
def test_an_opset_that_does_not_exist_is_refused(opset):
    b = hybrid.GraphBuilder()
    with pytest.raises(hybrid.OptionError, match="opset must be"):
        hybrid.to_onnx(b.build(y=-b.input("x", np.float32, [2])), opset)
