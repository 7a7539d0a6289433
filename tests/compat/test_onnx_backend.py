"""`hybrid.backend` and `hybrid.to_onnx`, through the interfaces that ONNX defines."""

import unittest
import warnings

import numpy as np
import onnx.backend.test
import pytest
from onnx import helper

import hybrid
from hybrid import backend
from tests.runtime.support import parse

X = np.float32([1, 2])
SCALED = parse(
    "g (float[2] k, float[n] x) => (float[n] y, float[n] z) { y = Mul(x, k) z = Neg(y) }",
    k=np.float32([2, 3]),
)


def test_onnxs_own_runner_accepts_the_module():
    names = "abs", "identity_opt", "sequence_insert_at_back", "loop11", "cast_FLOAT_to_FLOAT16", "shrink"
    with warnings.catch_warnings(action="ignore"):  # making the cases overflows on purpose
        runner = onnx.backend.test.BackendTest(backend, __name__)
    cases = runner.tests
    result = unittest.TestSuite(cases(f"test_{name}_cpu") for name in names).run(unittest.TestResult())
    assert (result.testsRun, result.errors, result.failures, result.skipped) == (len(names), [], [], [])


@pytest.mark.parametrize(
    ("inputs", "y"), [(X, [2, 6]), ([X], [2, 6]), ({"x": X}, [2, 6]), ((X * 10, X), [10, 40])]
)
def test_forms_of_inputs(inputs, y):
    outputs = backend.prepare(SCALED).run(inputs)
    assert outputs[0].tolist() == outputs["y"].tolist() == (-outputs.z).tolist() == y


def test_keywords_are_the_options_of_load():
    assert [z.tolist() for z in backend.run_model(SCALED, X, outputs=["z"], rtol=1e-3)] == [[-2, -6]]


def test_run_node():
    clip = helper.make_node("Clip", ["x", "", "high"], ["y"])
    assert backend.run_node(clip, [X, np.float32(1.5)])[0].tolist() == [1, 1.5]
    old = helper.make_node("Clip", ["x"], ["y"], min=1.25)
    assert backend.run_node(old, [X], opset_version=6)[0].tolist() == [1.25, 2]
    assert backend.run_node(helper.make_node("Mul", ["x", "x"], ["y"]), [X, X])[0].tolist() == [1, 4]
    assert backend.run_node(helper.make_node("SequenceLength", ["s"], ["n"]), [[X, X, X]]) == (3,)
    binarize = helper.make_node("Binarizer", ["x"], ["y"], domain="ai.onnx.ml", threshold=1.5)
    assert backend.run_node(binarize, X)[0].tolist() == [0, 1]


def test_what_cannot_run_is_refused():
    assert backend.is_compatible(SCALED) and backend.supports_device("CPU:0")
    assert not backend.is_compatible(SCALED, "TPU")
    assert not backend.is_compatible(parse("g (float[2] x) => (float[2] y) { y = app.Absent(x) }"))
    with pytest.raises(hybrid.OptionError, match="'tpu'"):
        backend.prepare(SCALED, "TPU")
    with pytest.raises(hybrid.InputError, match="3 inputs were given"):
        backend.run_model(SCALED, [X, X, X])


def test_export():
    model = hybrid.to_onnx(hybrid.read_graph(SCALED), opset=23)
    onnx.checker.check_model(model, full_check=True)
    assert model.opset_import[0].version == 23
    assert backend.run_model(model, X).z.tolist() == [-2, -6]
    with pytest.raises(hybrid.ModelError, match="expected a Graph"):
        hybrid.to_onnx(SCALED)
