"""What one pass of the tracer leaves of a graph."""

import sys

import numpy as np
import pytest
from onnx import defs, parser

from graph.dims import Symbol
from graph.lower import interpret, lower
from graph.onnx.reader import read_onnx
from graph.registry import operators
from tests.operators.lowered_runner import run_lowered


def read(text):
    return read_onnx(parser.parse_model(f'<ir_version: 8, opset_import: ["": 18]> {text}'))


def test_shape_arithmetic_dissolves():
    graph = read("""
    heads (float[b, s, 12] x) => (float[] y) <int64[1] four = {4}, int64[1] rest = {-1}> {
        leading = Shape <end = 2> (x)
        target = Concat <axis = 0> (leading, four, rest)
        y = Reshape(x, target)
    }""")
    lowered = lower(graph)
    assert [node.op for node in lowered.nodes] == ["reshape"]
    assert lowered.outputs[0].type.shape == (Symbol("b"), Symbol("s"), 4, 3)
    assert not lowered.checks


@pytest.mark.parametrize("size", [0, 3, 8])
def test_sizes_divide_as_integers_do(size):
    graph = read("""
    parts (float[n] x) => (int64[1] q, int64[1] r) <int64 five = {5}, int64 two = {2}> {
        n = Shape(x)
        less = Sub(n, five)
        q = Div(less, two)
        r = Mod(less, two)
    }""")
    results = run_lowered(lower(graph, optimistic=False), [np.zeros(size, np.float32)])
    assert [result.item() for result in results] == [int((size - 5) / 2), (size - 5) % 2]


def test_half_precision_rounds_once_unless_a_cast_or_a_comparison_asks():
    graph = read("""
    cancel (float16[1] x, float16[1] tiny) => (float16[1, 1] kept, float[1] cast, bool[1] same) {
        sum = Add(x, tiny)
        moved = Flatten(sum)
        kept = Sub(moved, x)
        cast = Cast <to = 1> (sum)
        same = Equal(sum, x)
    }""")
    arguments = [np.float16([1]), np.float16([2**-13])]
    for results in interpret(graph, arguments), run_lowered(lower(graph), arguments):
        assert [result.item() for result in results] == [2**-13, 1, True]


def test_work_is_linear_in_the_number_of_nodes():
    def calls(layers):
        body = "".join(
            f"m{k} = Greater(x{k}, one) c{k} = Compress(x{k}, m{k}) x{k + 1} = Softmax(c{k}) "
            for k in range(layers)
        )
        graph = read(f"chain (float[n] x0) => (float[] x{layers}) <float one = {{1}}> {{ {body} }}")
        events = []
        sys.setprofile(lambda *_: events.append(None))
        try:
            lower(graph)
        finally:
            sys.setprofile(None)
        return len(events)

    assert calls(160) < 4.2 * calls(40)


def test_every_operator_with_a_function_body_is_defined():
    schemas = [s for s in defs.get_all_schemas() if s.has_function or s.has_context_dependent_function]
    assert {schema.name for schema in schemas if not schema.domain} <= operators().keys()


def test_a_model_that_works_only_where_an_assumption_fails():
    graph = read("""
    lone (float[n] x) => (float y) <int64[1] zero = {0}, int64[1] two = {2}> {
        first = Slice(x, zero, two)
        y = Squeeze(first, zero)
    }""")
    assert run_lowered(lower(graph), [np.float32([7])])[0].tolist() == 7


def test_sizes_that_may_be_open_do_not_grow_along_a_chain_of_reshapes():
    def chain(length):
        steps = " ".join(f"x{k + 1} = Reshape(x{k}, {'ab'[k % 2]})" for k in range(length))
        graph = read(f"chain (float[n] x0, int64[2] a, int64[2] b) => (float[] x{length}) {{ {steps} }}")
        return lower(graph, optimistic=False)

    short, long = chain(2), chain(4)
    assert len(str(long.outputs[0].type)) < 2 * len(str(short.outputs[0].type))
    arguments = [np.zeros(12, np.float32), np.array([-1, 3]), np.array([0, -1])]
    assert run_lowered(long, arguments)[0].shape == (4, 3)
