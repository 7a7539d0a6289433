"""Lowers a whole region, and says which nodes can be in one."""

from collections.abc import Callable, Mapping

import numpy as np
from attrs import frozen

from executors.native.lowering import basic, control, indexing, products, windows
from executors.native.lowering.context import RULES, Lowering, Rule, shape_of
from executors.native.lowering.fusion import fuse
from executors.native.lowering.memory import MemoryPlan, plan_memory
from executors.native.lowering.tensors import Tensor
from executors.native.program import Switches
from executors.native.scalars import Buffer
from executors.native.statements import Block, Move, walk
from executors.native.target import Target
from graph import dims
from graph.ir import Graph, Node
from graph.types import FLOAT64, TensorType

__all__ = ["LoweredRegion", "basic", "can_lower", "control", "indexing", "lower_region", "products"]

_DTYPES = frozenset(map(np.dtype, "?bBhHiIqQfd"))
_HALF = np.dtype(np.float16)


def can_lower(node: Node, target: Target) -> bool:
    values = [*node.inputs, *node.outputs, *(v for g in node.subgraphs for v in (*g.parameters, *g.outputs))]
    types = [value.type for value in values if value is not None and isinstance(value.type, TensorType)]
    if node.op not in RULES or len(types) < len(values):
        return False
    dtypes = {type_.dtype for type_ in types}
    converts_halves = target.has("f16c") or not target.is_x86
    if not dtypes <= _DTYPES | {_HALF} or (
        _HALF in dtypes and (not converts_halves or (node.op == "cast" and FLOAT64 in dtypes))
    ):
        return False
    if node.op in ("conv", "pool"):
        return windows.supports_window(node.attributes.get("window") or shape_of(node.inputs[1])[2:])
    if node.op == "loop":
        stacked = (shape_of(value)[1:] for value in node.outputs[node.attributes["carried"] :])
        if any(not dims.symbols_in(shape).isdisjoint(node.binds) for shape in stacked):
            return False
    return all(can_lower(inner, target) for graph in node.subgraphs for inner in graph.nodes)


@frozen
class LoweredRegion:
    """An output whose buffer is external is allocated on entry. Any other is copied out at the end."""

    inputs: list[Buffer]
    outputs: list[Buffer]
    block: Block
    memory: MemoryPlan


def lower_region(
    graph: Graph,
    target: Target,
    switches: Switches,
    rules: Mapping[str, Rule] = RULES,
    fusion: Callable[[Block, set[Buffer], bool], None] = fuse,
) -> LoweredRegion:
    lw = Lowering(target, switches.fuse, rules)
    inputs = []
    for parameter in graph.parameters:
        assert isinstance(parameter.type, TensorType)
        inputs.append(Buffer(parameter.type.dtype, parameter.type.shape, external=True))
        lw.tensors[parameter] = Tensor.dense(inputs[-1], parameter.type.shape)
    read = {value for node in graph.nodes for value in node.inputs}
    lw.layouts.update({value: range(len(shape_of(value))) for value in graph.outputs if value not in read})
    for node in graph.walk():
        if node.op == "matmul":
            most = dims.bounds(dims.product(shape_of(node.outputs[0])))[1]
            lw.most_results[node.inputs[1]] = max(most, lw.most_results.get(node.inputs[1], 0))
    lw.lower(graph)
    moved = {b for s in walk(lw.block) if isinstance(s, Move) for b in (*s.reads(), *s.writes())}
    resized = {
        buffer
        for statement in lw.block
        for inner in statement.blocks()
        for s in walk(inner)
        for buffer in s.writes()
    }
    outputs: list[Buffer] = []
    for value in graph.outputs:
        x = lw.tensor(value)
        lw.origin = value.node.origin if hasattr(value, "node") else lw.origin
        if not x.is_dense() or x.element.buffer.external or x.element.buffer in outputs:
            x = lw.copy(x)
        buffer = x.element.buffer
        known_on_entry = dims.symbols_in((x.shape, buffer.shape)) <= set(graph.binds)
        buffer.external = known_on_entry and buffer not in moved and buffer not in resized
        outputs.append(buffer)
    fusion(lw.block, set(outputs), switches.fuse)
    memory = plan_memory(lw.block, set(outputs), switches.reuse_memory)
    return LoweredRegion(inputs, outputs, lw.block, memory)
