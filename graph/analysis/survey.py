"""Lowers a graph as a build does, and notes what becomes of each node of the source.

The result is a tree of entries, with one for every node at every place where its graph is used.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any, Literal

from attrs import Factory, define, evolve, frozen

from graph.analysis import costs
from graph.analysis.text import printable
from graph.dims import Dim, Symbol
from graph.errors import ModelError
from graph.ir import Constant, Graph, Node, Origin, Result, Value
from graph.lower import lower
from graph.registry import AFTER, CASE, LOOP, Operator, Primitive
from graph.tracer import Tracer
from graph.types import Type, UnknownType
from graph.var import Var

Status = Literal["runs", "unknown", "constant", "sizes", "removed", "unused"]
Trail = tuple[Node, ...]  # a node, after the nodes whose subgraphs hold it


@frozen
class Rewrite:
    """One use of a rule, on a primitive that the keyed node expanded to."""

    rule: str
    node: str
    before: str
    after: str


@define(eq=False, repr=False)
class Body:
    label: str
    graph: Graph
    entries: list[Entry]


@define(eq=False, repr=False)
class Entry:
    """`operands` and `results` are None where lowering never reached the node."""

    key: str
    node: Node
    parent: Entry | None
    label: str  # of the parent's body that holds it
    bodies: list[Body] = Factory(list)
    operands: list[Value | None] | None = None
    results: list[Value] | None = None
    lowered: list[Node] = Factory(list)  # what is left of it to run
    problem: str = ""

    @property
    def operator(self) -> str:
        return printable(self.node.op)

    @property
    def children(self) -> list[Entry]:
        return [entry for body in self.bodies for entry in body.entries]

    @property
    def types(self) -> list[Type]:
        return [value.type for value in self.results or self.node.outputs]

    @cached_property
    def status(self) -> Status:
        if self.results is None:
            return "unknown" if self.parent and self.parent.status == "unknown" else "unused"
        if any(map(_is_whole, self.lowered)):
            return "unknown"
        if self.lowered or any(child.results and child.is_live for child in self.children):
            return "runs"
        if all(isinstance(value, Constant) for value in self.results):
            return "constant"
        return "sizes" if all(getattr(type_, "elements", None) for type_ in self.types) else "removed"

    @property
    def is_live(self) -> bool:
        return self.status in ("runs", "unknown")

    @cached_property
    def flops(self) -> Dim:
        """For one execution, without its subgraphs."""
        return costs.add_up(costs.flops(node) for node in self.lowered if not _is_whole(node))

    @property
    def weights(self) -> list[Constant]:
        """The arrays that the model stores for it."""
        return [v for v in self.node.inputs if isinstance(v, Constant) and hasattr(v.data, "nbytes")]


def _is_whole(node: Node) -> bool:
    """Whether lowering had to leave a node as it was written."""
    if node.callee in (CASE, LOOP, AFTER):
        return False
    return all(isinstance(value.type, UnknownType) for value in node.outputs) or not isinstance(
        node.callee, Primitive
    )


def _subgraphs(node: Node) -> Iterator[tuple[str, Graph]]:
    if isinstance(node.callee, Graph):
        yield "call", node.callee
    for name, attribute in node.attributes.items():
        if isinstance(attribute, Graph):
            yield name, attribute
        elif isinstance(attribute, tuple):
            yield from ((f"branch {k}", item) for k, item in enumerate(attribute) if isinstance(item, Graph))


@define(eq=False)
class _Surveyor(Tracer):
    """A loop body is traced until its types settle, so a later note replaces an earlier one."""

    entries: dict[Trail, Entry] = Factory(dict)
    lenient: bool = False
    trail: Trail = ()
    seen: dict[Entry, tuple[list[Value | None], list[Value], str]] = Factory(dict)
    makers: dict[Node, Entry] = Factory(dict)
    origins: dict[Origin, dict[Entry, None]] = Factory(dict)
    rewrites: dict[Entry, list[Rewrite]] = Factory(dict)

    def _entry(self) -> Entry:
        """The nodes of a standard function's body count as the node that calls it."""
        trail = self.trail
        while trail not in self.entries:
            trail = trail[:-1]
        return self.entries[trail]

    def _replay(self, node: Node, operands: list[Any]) -> Sequence[Var]:
        self.trail, problem = (*self.trail, node), ""
        try:
            entry = self.entries.get(self.trail)
            self.origins.setdefault(self.origin, {})[self._entry()] = None
            if entry is not None:
                self.rewrites.pop(entry, None)
            try:
                results = super()._replay(node, operands)
            except ModelError as error:
                if not self.lenient or len(self.trail) > 1:
                    raise
                problem = str(error)
                results = self.emit(
                    Operator(node.op, True), operands, {}, [UnknownType()] * len(node.outputs)
                )
            if entry is not None:
                given = [None if var is None else var.value for var in operands]
                self.seen[entry] = given, [var.value for var in results[: len(node.outputs)]], problem
            return results
        finally:
            self.trail = self.trail[:-1]

    def emit(
        self, op: Operator, operands: Sequence[Any], attributes: dict[str, Any], types: Sequence[Type]
    ) -> list[Var]:
        results = super().emit(op, operands, attributes, types)
        self.makers[self.scope.nodes[-1]] = self._entry()
        return results

    def _rewrite(
        self, op: Primitive, operands: list[Var], attributes: dict[str, Any], out: Type
    ) -> tuple[str, Var] | None:
        if (found := super()._rewrite(op, operands, attributes, out)) is not None:
            rule, result = found[0], found[1].value
            given = [var.value for var in operands]
            after = "its operand"
            if result not in given:
                after = (
                    _call(result.node.op, result.node.inputs) if isinstance(result, Result) else "a constant"
                )
            entry = self._entry()
            self.rewrites.setdefault(entry, []).append(Rewrite(rule, entry.key, _call(op.name, given), after))
        return found


def _call(op: str, operands: Sequence[Value | None]) -> str:
    return printable(f"{op}({', '.join(str(value.type) for value in operands if value is not None)})")


class Survey:
    """`settings` are those of `lower`. A node that cannot be lowered counts as an unknown operator."""

    def __init__(self, graph: Graph, types: Sequence[Type] | None = None, **settings: Any) -> None:
        self.graph = graph
        self._keys: set[str] = set()
        self._trails: dict[Trail, Entry] = {}
        self.input_keys = [self.claim_key(f"input:{parameter.name}") for parameter in graph.parameters]
        self.output_keys = [self.claim_key(f"output:{name}") for name in graph.output_names]
        self.entries: list[Entry] = []
        self.roots = self._list(graph, (), None, "")
        try:
            self.lowered = lower(graph, types, tracer=partial(self._start, lenient=False), **settings)
        except ModelError:
            self.lowered = lower(graph, types, tracer=partial(self._start, lenient=True), **settings)
        notes = self._surveyor
        for entry, seen in notes.seen.items():
            entry.operands, entry.results, entry.problem = seen
        self.binders: dict[Symbol, Entry] = {}
        for node in self.lowered.walk():
            if (maker := notes.makers.get(node)) is not None:
                maker.lowered.append(node)
                inner = (symbol for body in node.subgraphs for symbol in body.binds)
                self.binders.update(dict.fromkeys((*node.binds, *inner), maker))
        self.rewrites = [rewrite for uses in notes.rewrites.values() for rewrite in uses]
        self._origins = notes.origins
        for entry in self.entries:
            if entry.results is None:
                self._origins.setdefault(evolve(entry.node.origin, path=()), {})[entry] = None

    def _start(self, optimistic: bool, **settings: Any) -> Tracer:
        self._surveyor = _Surveyor(optimistic, entries=self._trails, **settings)
        return self._surveyor

    def claim_key(self, wanted: str) -> str:
        key, repeat = printable(wanted), 1
        while key in self._keys:
            repeat += 1
            key = f"{printable(wanted)}#{repeat}"
        self._keys.add(key)
        return key

    def _list(self, graph: Graph, trail: Trail, parent: Entry | None, label: str) -> list[Entry]:
        entries = []
        # The importer may put helpers around a node of an old opset. They share its name, but it goes first.
        claimants = sorted(graph.nodes, key=lambda node: node.op != node.origin.operator)
        keys = {node: self.claim_key(node.origin.name or node.op) for node in claimants}
        for node in graph.nodes:
            entry = Entry(keys[node], node, parent, label)
            self._trails.setdefault((*trail, node), entry)
            self.entries.append(entry)
            for name, inner in _subgraphs(node):
                entry.bodies.append(Body(name, inner, self._list(inner, (*trail, node), entry, name)))
            entries.append(entry)
        return entries

    def behind(self, origin: Origin) -> list[Entry]:
        """The entries that a plan or a kernel means by an origin. There are several where names repeat."""
        entries = self._origins.get(origin) or self._origins.get(evolve(origin, path=()), {})
        return [entry for entry in entries if entry.is_live] or list(entries)
