"""Changes the precision of a source graph, by wrapping nodes in the casts of `graph.ops.precision`.

Every value keeps its dtype, so inputs, outputs and the state of loops need no change. A node that
reads only constants and sizes is left alone: float16 cannot count beyond 2048.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from attrs import evolve

from graph.ir import Graph, Node, Value
from graph.registry import Composite, Primitive, operator, operator_type

# fmt: off
WHITE = frozenset({
    "MatMul", "Gemm", "Einsum", "Conv", "ConvTranspose", "RNN", "GRU", "LSTM", "com.microsoft::FusedMatMul",
})
# Their results or their sums easily leave the range of float16.
BLACK = frozenset({
    "Exp", "Log", "Pow", "Sqrt", "Reciprocal", "Softplus", "Softmax", "LogSoftmax", "CumSum",
    "ReduceSum", "ReduceMean", "ReduceProd", "ReduceSumSquare", "ReduceL1", "ReduceL2", "ReduceLogSum",
    "ReduceLogSumExp", "LayerNormalization", "InstanceNormalization", "GroupNormalization",
    "RMSNormalization", "SimplifiedLayerNormalization", "LpNormalization", "LRN",
})
# Widening these would only double the size of a table or a cache.
MOVING = frozenset({
    "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile", "Concat",
    "Split", "Slice", "Pad", "Gather", "GatherElements", "GatherND", "DepthToSpace", "SpaceToDepth", "Where",
})
# The operators whose float operands and results all share one dtype, which may be float16.
HALVABLE = WHITE | BLACK | MOVING | {
    "Add", "Sub", "Mul", "Div", "Neg", "Abs", "Max", "Min", "Maximum", "Minimum", "Sum", "Mean", "Clip",
    "Sin", "Cos", "Erf", "Tanh", "Sigmoid", "Relu", "LeakyRelu", "PRelu", "Elu", "Selu", "Celu", "Gelu",
    "HardSigmoid", "HardSwish", "Swish", "Softsign", "Mish", "BatchNormalization", "MaxPool", "AveragePool",
    "GlobalAveragePool", "GlobalMaxPool", "ReduceMax", "ReduceMin", "Attention",
}
DECIDING = frozenset({
    "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Floor", "Ceil", "Round", "Sign", "Cast",
})
# fmt: on

Choice = Callable[[Node], Node]


def _wrapped(node: Node, wrapper: str, **settings: Any) -> Node:
    return evolve(node, callee=operator(wrapper), attributes={**node.attributes, "op": node.op, **settings})


def _mapped(graph: Graph, choose: Choice) -> Graph:
    def inside(item: Any) -> Any:
        if isinstance(item, tuple):
            return tuple(map(inside, item))
        return _mapped(item, choose) if isinstance(item, Graph) else item

    data: set[Value | None] = set(graph.parameters)
    nodes = []
    for node in graph.nodes:
        reads_data = node.has_effect or not data.isdisjoint(node.inputs)
        if reads_data and node.op not in ("Shape", "Size"):
            data.update(node.outputs)
        if node.subgraphs:
            attributes = {name: inside(item) for name, item in node.attributes.items()}
            node = evolve(node, callee=inside(node.callee), attributes=attributes)
        elif reads_data and isinstance(node.callee, Composite | Primitive):
            node = choose(node)
        nodes.append(node)
    return evolve(graph, nodes=nodes)


def in_float16(
    graph: Graph, kept: Callable[[Node], bool], white: Collection[str] = HALVABLE, black: Collection[str] = ()
) -> Graph:
    """Operators in `white` take float16, those in `black` never do, and the others follow their producers."""

    def choose(node: Node) -> Node:
        kind = operator_type(node.op)
        if kind not in HALVABLE or kind in black or kept(node):
            return node
        return _wrapped(node, "InFloat16", follows=kind not in white)

    return _mapped(graph, choose)


def in_float32(graph: Graph, kept: Callable[[Node], bool]) -> Graph:
    """Arithmetic, comparisons and casts on narrower floats pass on float32 results, without rounding them."""
    widened = (HALVABLE - MOVING) | DECIDING

    def choose(node: Node) -> Node:
        return _wrapped(node, "InFloat32") if operator_type(node.op) in widened and not kept(node) else node

    return _mapped(graph, choose)
