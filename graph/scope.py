"""A graph under construction: its nodes, the symbols bound in it, and the checks on them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from attrs import Factory, define, evolve

from graph.dims import Dim, Symbol
from graph.ir import Check, Constant, Graph, Node, Parameter, Value
from graph.types import symbols_of


@define(eq=False)
class Scope:
    """Its nodes refer directly to the values of enclosing scopes, until `close` makes those parameters."""

    parent: Scope | None = None
    parameters: list[Parameter] = Factory(list)
    binds: list[Symbol] = Factory(list)
    nodes: list[Node] = Factory(list)
    outputs: list[Value] = Factory(list)
    checks: list[Check] = Factory(list)
    shared: dict[object, Node] = Factory(dict)  # for common subexpressions
    _facts: set[Dim] = Factory(set)
    _binders: dict[Symbol, int] = Factory(dict)
    _last_guard: int = -1

    def add(self, node: Node) -> None:
        self._binders.update(dict.fromkeys(node.binds, len(self.nodes)))
        self.nodes.append(node)

    def find(self, key: object) -> Node | None:
        return self.shared.get(key) or (self.parent.find(key) if self.parent else None)

    def holds(self, condition: Dim) -> bool:
        return condition in self._facts or (self.parent is not None and self.parent.holds(condition))

    def check(self, check: Check) -> None:
        """Places a check as early as its symbols allow, so that it precedes whatever relies on it."""
        self._facts.add(check.condition)
        last = max((self._binders.get(symbol, -1) for symbol in check.symbols), default=-1)
        if check.guard:
            self._last_guard = max(self._last_guard, last)
        else:  # it may follow from an assumption, and is no error where that does not hold
            last = max(last, self._last_guard)
        if last < 0:
            self.checks.append(check)
        else:
            self.nodes[last].checks += (check,)

    def abandon(self, failure: Check) -> None:
        """Drops the nodes of a graph that can never run, so that it fails when it is entered."""
        self.nodes, self.shared, self._binders, self._last_guard = [], {}, {}, -1
        self.checks.append(failure)

    def drop_dead_nodes(self) -> None:
        self.nodes = live_nodes(self.nodes, self.outputs)

    def captures(self) -> list[Value]:
        own = {*self.parameters, *(value for node in self.nodes for value in node.outputs)}
        used = (*(value for node in self.nodes for value in node.inputs), *self.outputs)
        outer = (v for v in used if v is not None and v not in own and not isinstance(v, Constant))
        return list(dict.fromkeys(outer))

    def close(self, name: str, captures: Sequence[Value], *, lowered: bool = True) -> Graph:
        inner: dict[Value | None, Parameter] = {v: Parameter(v.name, v.type) for v in captures}
        for node in self.nodes:
            node.inputs = tuple(inner.get(value, value) for value in node.inputs)
        graph = Graph(
            name, (*self.parameters, *inner.values()), self.nodes, [inner.get(v, v) for v in self.outputs]
        )
        return evolve(graph, lowered=lowered, binds=tuple(self.binds), checks=tuple(self.checks))


def live_nodes(nodes: Sequence[Node], outputs: Iterable[Value]) -> list[Node]:
    """The nodes that an output or a check depends on, through a value or through a symbol."""
    values: set[Value | None] = set(outputs)
    symbols = set[Symbol]().union(*(symbols_of(value.type) for value in values if value is not None))
    kept = []
    for node in reversed(nodes):
        if node.checks or not values.isdisjoint(node.outputs) or not symbols.isdisjoint(node.binds):
            kept.append(node)
            values.update(node.inputs)
            symbols.update(node.free_symbols)
    return kept[::-1]


def with_arguments(graph: Graph, arguments: Sequence[Value]) -> Graph:
    """The graph with constants in place of some parameters. Its nodes' results keep their identity."""
    fixed: dict[Any, Value] = {p: v for p, v in zip(graph.parameters, arguments, strict=True) if v is not p}
    if not fixed:
        return graph
    return evolve(
        graph,
        parameters=[p for p in graph.parameters if p not in fixed],
        nodes=[evolve(node, inputs=tuple(fixed.get(v, v) for v in node.inputs)) for node in graph.nodes],
        outputs=[fixed.get(value, value) for value in graph.outputs],
    )
