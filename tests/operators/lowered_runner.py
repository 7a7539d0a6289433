"""Runs a lowered graph on NumPy, and holds every value to the type that was inferred for it."""

import numpy as np

from graph.dims import evaluate
from graph.errors import GuardFailure
from graph.ir import Constant, Graph, Node, Parameter, Result
from graph.lower import interpret
from graph.primitives.control import empty_stack
from graph.registry import CASE, LOOP, Primitive
from graph.tracer import run_kernel
from graph.types import TensorType, UnknownType, bind


def run_lowered(graph, arguments, outer=None):
    sizes = dict(outer or {})
    for parameter, data in zip(graph.parameters, arguments, strict=True):
        bind(parameter.type, data, graph.binds, sizes)
    if outer is None and not all(
        _fits(p.type, a, sizes) for p, a in zip(graph.parameters, arguments, strict=True)
    ):
        raise GuardFailure("the inputs do not fit the parameters")
    for check in graph.checks:
        check.enforce(sizes)
    known = dict(zip(graph.parameters, arguments, strict=True))

    def find(value):
        return value.data if isinstance(value, Constant) else None if value is None else known[value]

    for node in graph.nodes:
        results = _run_node(node, list(map(find, node.inputs)), sizes)
        for value, data in zip(node.outputs, results, strict=True):
            bind(value.type, data, node.binds, sizes)
            assert _fits(value.type, data, sizes), f"{node} gives {data!r}, not {value.type}"
            known[value] = data
        for check in node.checks:
            check.enforce(sizes)
    return list(map(find, graph.outputs))


def _fits(type_, data, sizes):
    if not isinstance(type_, TensorType):
        return True
    elements_fit = type_.elements is None or evaluate(type_.elements, sizes) == tuple(data.flat)
    return (type_.dtype, evaluate(type_.shape, sizes)) == (data.dtype, data.shape) and elements_fit


def _run_node(node, operands, sizes):
    if node.callee is CASE:
        branches, index = node.attributes["branches"], int(operands[0].item())
        return run_lowered(branches[index if 0 <= index < len(branches) else -1], operands[1:], sizes)
    if node.callee is LOOP:
        return _run_loop(node, operands, sizes)
    attributes = {name: evaluate(value, sizes) for name, value in node.attributes.items()}
    if isinstance(node.callee, Primitive) and not any(isinstance(v.type, UnknownType) for v in node.outputs):
        return run_kernel(
            node.callee, operands, {**attributes, "key": 0} if node.callee.effect else attributes
        )
    parameters = [None if value is None else Parameter("", value.type) for value in node.inputs]
    alone = Node(node.callee, tuple(parameters), attributes, node.origin)
    alone.outputs = tuple(Result("", UnknownType(), alone) for _ in node.outputs)
    given = [data for data, parameter in zip(operands, parameters, strict=True) if parameter]
    return interpret(Graph("whole", list(filter(None, parameters)), [alone], alone.outputs), given)


def _run_loop(node, operands, sizes):
    count = node.attributes["carried"]
    limit, go, carried, captures = *operands[:2], operands[2 : 2 + count], operands[2 + count :]
    rows = []
    while go and len(rows) < limit:
        go, *results = run_lowered(node.attributes["body"], [np.array(len(rows)), *carried, *captures], sizes)
        carried = results[:count]
        rows.append(results[count:])
    if rows:
        return [*carried, *map(np.stack, zip(*rows, strict=True))]
    idle = {**sizes, **dict.fromkeys(node.binds, 0)}
    types = [value.type for value in node.outputs[count:]]
    sized = [TensorType(t.dtype, evaluate(t.shape, idle)) if isinstance(t, TensorType) else t for t in types]
    return [*carried, *map(empty_stack, sized)]
