"""Lets an output that extends an input, as a key/value cache does, grow in the input's own memory.

The input becomes a store with room to spare along the axis, and the output goes. A run writes only
beyond what the store holds, so one that fails has changed nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from attrs import evolve, frozen

from graph import dims
from graph.dims import Dim, Symbol
from graph.ir import Check, Graph, Node, Parameter, Result, Value
from graph.registry import operator
from graph.types import TensorType


@frozen
class Growth:
    """Whoever runs the graph gives `capacity` a value, besides the symbols that the graph had before."""

    input: str
    output: str
    axis: int
    length: Dim  # after the run
    capacity: Symbol


def grow_in_place(graph: Graph, pairs: Sequence[tuple[str, str]]) -> tuple[Graph, tuple[Growth, ...]]:
    """Rewrites a lowered graph for those pairs of output and input that allow it."""
    outputs = dict(zip(graph.output_names, graph.outputs, strict=True))
    parameters = {parameter.name: parameter for parameter in graph.parameters}
    growths, checks, nodes = [], [], list(graph.nodes)
    capacities: dict[Dim, Symbol] = {}
    views: dict[Any, Value] = {}
    for output, name in pairs:
        value, old = outputs[output], parameters[name]
        if not isinstance(value, Result) or value.node.op != "concat" or value.node.inputs[0] is not old:
            continue
        assert isinstance(old.type, TensorType) and isinstance(value.type, TensorType)
        node, shape, axis = value.node, old.type.shape, value.node.attributes["axis"]
        length = value.type.shape[axis]
        if not dims.symbols_in(length) <= set(graph.binds):
            continue
        capacity = capacities.setdefault(length, Symbol(f"?room{len(capacities)}"))
        store = Parameter(name, TensorType(old.type.dtype, (*shape[:axis], capacity, *shape[axis + 1 :])))
        node.callee, node.inputs = operator("append"), (store, *node.inputs[1:])
        node.attributes = {"axis": axis, "start": shape[axis]}
        whole = {"starts": (0,) * len(shape), "steps": (1,) * len(shape), "sizes": shape}
        view = Node(operator("slice"), (store,), whole, node.origin)
        view.outputs = (Result(name, old.type, view),)
        views[old], parameters[name] = view.outputs[0], store
        if old in graph.outputs or any(old in reader.inputs for reader in graph.nodes):
            nodes.insert(0, view)
        checks.append(Check(dims.at_least(capacity, length), "its store is too small", (), node.origin))
        growths.append(Growth(name, output, axis, length, capacity))
        del outputs[output]
    for node in nodes:
        node.inputs = tuple(views.get(value, value) for value in node.inputs)
    rewritten = evolve(
        graph,
        parameters=list(parameters.values()),
        nodes=nodes,
        outputs=[views.get(value, value) for value in outputs.values()],
        output_names=tuple(outputs),
        binds=(*graph.binds, *capacities.values()),
        checks=(*graph.checks, *{check.condition: check for check in checks}.values()),
    )
    return rewritten, tuple(growths)
