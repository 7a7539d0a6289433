"""Decides which values get memory. The others are computed inside whatever reads them.

Arithmetic is stored when two kernels would repeat it, or when one would repeat it for each element
of a broadcast. What a product needs in memory is stored before it is reshaped, beside its own operands.
A residual sum is stored if it would otherwise keep both of its terms alive across another convolution.
"""

from collections import defaultdict

from executors.native.scalars import typical
from graph import dims
from graph.ir import Constant, Graph, Node, Value
from graph.registry import Primitive
from graph.types import TensorType

VIEWS = ("reshape", "transpose", "expand", "slice")


def _size(value: Value) -> int:
    assert isinstance(value.type, TensorType)
    return typical(dims.product(value.type.shape))


def _is_elementwise(node: Node) -> bool:
    return isinstance(node.callee, Primitive) and node.callee.elementwise


def _waiting_residuals(graph: Graph) -> set[Value]:
    """The sums of a convolution, biased or not, and another tensor, whose first reader follows a later convolution."""
    convolved: set[Value | None] = set()
    unread: set[Value | None] = set()
    waiting: set[Value] = set()
    for node in graph.nodes:
        unread.difference_update(node.inputs)
        if node.op == "conv":
            waiting.update(filter(None, unread))
            convolved.update(node.outputs)
            unread.clear()
        elif node.op == "add" and not convolved.isdisjoint(node.inputs):
            is_bias = any(isinstance(value, Constant) for value in node.inputs)
            (convolved if is_bias else unread).update(node.outputs)
    return waiting


def stored_values(graph: Graph) -> set[Value]:
    readers: defaultdict[Value, set[object]] = defaultdict(set)
    spread: set[Value] = set()
    stored = _waiting_residuals(graph)
    multiplied: set[Value | None] = set()
    reshaped: set[Value | None] = set()
    for position, value in enumerate(graph.outputs):
        readers[value].add(position)
    for node in reversed(graph.nodes):
        result = node.outputs[0] if node.outputs else None
        computes = _is_elementwise(node) or node.op == "index"
        if (
            result
            and computes
            and (len(readers[result]) > 1 or any(result in each for each in (stored, spread, reshaped)))
        ):
            stored.add(result)
            readers[result] = {node}
            spread.discard(result)
        if node.op.startswith("matmul"):
            multiplied.add(node.inputs[0])
        elif node.op == "reshape" and (result in multiplied or result in reshaped):
            reshaped.add(node.inputs[0])
        for position, operand in enumerate(node.inputs):
            if operand is None:
                continue
            if result is None or not (computes or node.op in VIEWS) or (node.op, position) == ("index", 0):
                readers[operand].add(node if node.op == "compress" else (node, position))
                continue
            readers[operand].update(list(readers[result])[:2])
            if result in spread or _size(operand) < _size(result):
                spread.add(operand)
    return stored
