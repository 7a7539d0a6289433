"""The IR, in A-normal form: a value is a parameter, a constant or the result of an application.

Every graph is closed over values. A subgraph receives what it captures as trailing parameters,
which its node passes as trailing inputs. Symbols are not captured: they are visible in every graph
nested under the place that binds them.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from attrs import Factory, define, frozen

from graph.dims import Dim, Symbol, evaluate, symbols_in
from graph.errors import GuardFailure, NodeError
from graph.registry import Operator
from graph.types import Type, UnknownType, symbols_of, type_of

if TYPE_CHECKING:
    import networkx as nx


@define(eq=False, repr=False)
class Value:
    name: str
    type: Type

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r}: {self.type})"


@define(eq=False, repr=False)
class Parameter(Value):
    """An input of a graph. One with a `default` may be left out of a request."""

    default: Any = None


@define(eq=False, repr=False)
class Constant(Value):
    """Holds an array, a list of arrays, None for an absent optional, an operator or a graph."""

    data: Any

    @classmethod
    def of(cls, data: Any, name: str = "") -> Constant:
        return cls(name, UnknownType() if isinstance(data, Operator | Graph) else type_of(data), data)


@define(eq=False, repr=False)
class Result(Value):
    node: Node


@frozen
class Origin:
    """The node of the user's model that something stems from, and the subgraphs around it."""

    operator: str = ""
    name: str = ""
    path: tuple[str, ...] = ()

    def __str__(self) -> str:
        label = f"{self.operator} {self.name!r}" if self.name else self.operator
        return f"{label} in {' > '.join(self.path)}" if self.path else label


@frozen
class Check:
    """A condition on sizes. A failed guard calls for a more general plan, and any other is an error."""

    condition: Dim
    message: str  # with a {} for each of `details`
    details: tuple[Any, ...]
    origin: Origin
    guard: bool = False

    @property
    def symbols(self) -> frozenset[Symbol]:
        return symbols_in((self.condition, self.details))

    def problem(self, sizes: Mapping[Symbol, int] | None = None) -> str:
        details = self.details if sizes is None else evaluate(self.details, sizes)
        return self.message.format(*(list(part) if isinstance(part, tuple) else part for part in details))

    def error(self, sizes: Mapping[Symbol, int]) -> Exception:
        return (GuardFailure if self.guard else NodeError)(f"{self.origin}: {self.problem(sizes)}")

    def enforce(self, sizes: Mapping[Symbol, int]) -> None:
        if evaluate(self.condition, sizes) < 1:
            raise self.error(sizes)


@define(eq=False, repr=False)
class Node:
    """An application of an operator or a graph. An omitted optional input is None.

    `binds` are the symbols that the node defines. Each stands bare in one of its output types.
    `checks` must pass before anything uses them.
    """

    callee: Operator | Graph | None = None
    inputs: tuple[Value | None, ...] = ()
    attributes: dict[str, Any] = Factory(dict)
    origin: Origin = Origin()
    outputs: tuple[Result, ...] = ()
    binds: tuple[Symbol, ...] = ()
    checks: tuple[Check, ...] = ()

    @property
    def op(self) -> str:
        return self.callee.name if self.callee is not None else ""

    @property
    def application(self) -> tuple[Value | None, ...]:
        """The callee as a value, and then the arguments."""
        return self.inputs if self.callee is None else (Constant.of(self.callee, self.op), *self.inputs)

    @property
    def subgraphs(self) -> tuple[Graph, ...]:
        """The graphs among the attributes, and the callee if it is one."""
        found = [self.callee]
        for attribute in self.attributes.values():
            found += attribute if isinstance(attribute, tuple) else [attribute]
        return tuple(item for item in found if isinstance(item, Graph))

    @property
    def has_effect(self) -> bool:
        """Whether running it twice differs from running it once, so that it is never folded or merged."""
        if isinstance(self.callee, Operator) and self.callee.effect:
            return True
        return any(node.has_effect for graph in self.subgraphs for node in graph.nodes)

    @property
    def free_symbols(self) -> frozenset[Symbol]:
        """The symbols that must be bound before a lowered node runs."""
        found = symbols_in(list(self.attributes.values())).union(
            *(symbols_of(value.type) for value in (*self.inputs, *self.outputs) if value is not None),
            *(check.symbols for check in self.checks),
            *(graph.free_symbols for graph in self.subgraphs if graph.lowered),
        )
        return found.difference(self.binds)

    def __repr__(self) -> str:
        return f"Node({self.op}, {self.origin.name!r})"


@define(eq=False, repr=False)
class Graph:
    """Nodes in an order that can run. `output_names` are the caller's names for `outputs`.

    A source graph holds the operators as they were written. A lowered one comes from
    `graph.lower.lower`. There `binds` are the symbols that its parameters define, and `checks` must
    pass on entry.
    """

    name: str
    parameters: Sequence[Parameter]
    nodes: Sequence[Node]
    outputs: Sequence[Value]
    output_names: tuple[str, ...] = Factory(lambda self: tuple(v.name for v in self.outputs), takes_self=True)
    metadata: dict[str, Any] = Factory(dict)
    lowered: bool = False
    binds: tuple[Symbol, ...] = ()
    checks: tuple[Check, ...] = ()

    @property
    def free_symbols(self) -> frozenset[Symbol]:
        used = frozenset[Symbol]().union(
            *(node.free_symbols for node in self.nodes),
            *(check.symbols for check in self.checks),
            *(symbols_of(value.type) for value in (*self.parameters, *self.outputs)),
        )
        return used.difference(self.binds, *(node.binds for node in self.nodes))

    def walk(self) -> Iterator[Node]:
        """Every node, those of subgraphs included."""
        for node in self.nodes:
            yield node
            for graph in node.subgraphs:
                yield from graph.walk()

    def to_networkx(self) -> nx.MultiDiGraph[str]:
        """The nodes, those of subgraphs included, with an edge for each use of a value."""
        from graph.analysis.analysis import GraphAnalysis

        return GraphAnalysis(self).to_networkx()

    def _repr_html_(self) -> str:
        from graph.analysis.analysis import GraphAnalysis

        return GraphAnalysis(self)._repr_html_()

    def __repr__(self) -> str:
        return f"Graph({self.name!r}, {len(self.nodes)} nodes)"

    def __str__(self) -> str:
        names: dict[Value, str] = {}

        def show(value: Value | None) -> str:
            if isinstance(value, Constant) and isinstance(value.data, np.ndarray):
                return str(value.data.tolist()) if value.data.size <= 6 else f"<{value.type}>"
            return "_" if value is None else names.setdefault(value, value.name or f"%{len(names)}")

        lines = [f"graph {self.name}({', '.join(f'{show(p)}: {p.type}' for p in self.parameters)}):"]
        for node in self.nodes:
            nested = node.subgraphs
            settings = [f"{k}={v}" for k, v in node.attributes.items() if not nested or isinstance(v, int)]
            results = ", ".join(f"{show(value)}: {value.type}" for value in node.outputs)
            lines.append(f"  {results} = {node.op}({', '.join([*map(show, node.inputs), *settings])})")
            lines += [f"    {line}" for graph in nested for line in str(graph).splitlines()]
        return "\n".join([*lines, f"  return {', '.join(map(show, self.outputs))}"])
