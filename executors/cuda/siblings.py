"""Joins products of one operand with several constant matrices, as an attention layer has, into one.

At small sizes a launch costs more than its arithmetic. Each result becomes a view of the joint one.
"""

from collections import Counter, defaultdict

import numpy as np
from attrs import evolve

from executors.native.lowering.context import dtype_of, shape_of
from graph.ir import Constant, Graph, Node, Result, Value
from graph.registry import operator
from graph.types import TensorType


def join_products(graph: Graph) -> Graph:
    """It changes the nodes of the graph that it is given, but not those of subgraphs."""
    readers = Counter(value for node in graph.walk() for value in node.inputs)
    families: defaultdict[object, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        weights = node.inputs[-1] if node.op == "matmul" else None
        if isinstance(weights, Constant) and weights.data.ndim == 2 and readers[weights] == 1:
            families[node.inputs[0], weights.data.shape[0], node.origin.operator].append(node)
    joint = {family[0]: _joined(family) for family in families.values() if len(family) > 1}
    return evolve(graph, nodes=[each for node in graph.nodes for each in (joint.get(node), node) if each])


def _joined(family: list[Node]) -> Node:
    first = family[0]
    matrices = [value.data for node in family for value in node.inputs[1:] if isinstance(value, Constant)]
    inputs: tuple[Value | None, ...] = (first.inputs[0], Constant.of(np.concatenate(matrices, 1)))
    leading, start = shape_of(first.outputs[0])[:-1], 0
    joint = Node(first.callee, inputs, {}, first.origin)
    joint.outputs = (
        Result("", TensorType(dtype_of(first.outputs[0]), (*leading, shape_of(inputs[1])[1])), joint),
    )
    for node, matrix in zip(family, matrices, strict=True):
        node.callee, node.inputs = operator("slice"), joint.outputs
        starts, steps = (*(0,) * len(leading), start), (1,) * (len(leading) + 1)
        node.attributes = {"starts": starts, "steps": steps, "sizes": shape_of(node.outputs[0])}
        start += matrix.shape[1]
    return joint
