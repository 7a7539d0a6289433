"""Compares one small model with ONNX Runtime, in every way that Hybrid can prepare it."""

import os

import numpy as np
from onnx import helper, numpy_helper

from graph.errors import GuardFailure
from graph.lower import interpret, lower
from graph.onnx.reader import read_onnx
from graph.registry import Control, Primitive
from tests.operators.lowered_runner import run_lowered

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
import onnxruntime

onnxruntime.set_default_logger_severity(4)


class Input:
    """An operand that is fed at run time. The `dynamic` axes, by default all, are symbolic."""

    def __init__(self, data, dynamic=None):
        self.data = np.asarray(data)
        self.dynamic = range(self.data.ndim) if dynamic is None else dynamic

    def declared(self, name):
        shape = [None if axis in self.dynamic else size for axis, size in enumerate(self.data.shape)]
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(self.data.dtype), shape)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def ints(*values):
    return np.array(values, np.int64)


def one_node(op, *operands, opset=21, outputs=1, **attributes):
    """A model and its feeds. An operand is an `Input`, an array for a constant, or None."""
    names = ["" if operand is None else f"x{k}" for k, operand in enumerate(operands)]
    named = dict(zip(names, operands, strict=True))
    inputs = {name: operand for name, operand in named.items() if isinstance(operand, Input)}
    results = [f"y{k}" for k in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(op, names, results, **attributes)],
        op,
        [operand.declared(name) for name, operand in inputs.items()],
        [helper.make_empty_tensor_value_info(name) for name in results],
        [
            numpy_helper.from_array(np.asarray(v), name)
            for name, v in named.items()
            if name and name not in inputs
        ],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)
    return model, {name: operand.data for name, operand in inputs.items()}


def expected(model, feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def assert_agrees(model, feeds, want=None, *, primitive=True):
    """`primitive` also demands that no operator is left for the host to expand."""
    want = expected(model, feeds) if want is None else want
    graph = read_onnx(model)
    arguments = [feeds[parameter.name] for parameter in graph.parameters]
    answers = [interpret(graph, arguments)]
    for optimistic in False, True:
        lowered = lower(graph, optimistic=optimistic)
        assert not primitive or all(isinstance(node.callee, Primitive | Control) for node in lowered.walk())
        try:
            answers.append(run_lowered(lowered, arguments))
        except GuardFailure:
            assert optimistic
    for answer in answers:
        for got, right in zip(answer, want, strict=True):
            if right.dtype.kind == "f":
                np.testing.assert_allclose(got, right, rtol=1e-4, atol=1e-5, strict=True)
            else:
                np.testing.assert_array_equal(got, right, strict=True)


def check(op, *operands, want=None, primitive=True, **attributes):
    assert_agrees(*one_node(op, *operands, **attributes), want, primitive=primitive)
