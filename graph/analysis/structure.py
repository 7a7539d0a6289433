"""The flow of values between the entries of a survey, across subgraphs too, and that as a networkx graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from attrs import frozen

from graph.analysis.survey import Body, Entry, Survey
from graph.analysis.text import printable
from graph.ir import Graph, Value
from graph.types import Type

if TYPE_CHECKING:
    import networkx as nx


@frozen
class Link:
    """A value on its way from one key to another. A `capture` enters a subgraph from around it."""

    source: str
    target: str
    position: int
    value: str
    type: Type
    capture: bool = False


@frozen
class Port:
    """An input or an output of the graph, or a subgraph's own parameter."""

    key: str
    kind: str
    name: str
    type: Type
    parent: Entry | None = None
    label: str = ""


@frozen
class _Source:
    key: str
    name: str
    type: Type
    depth: int


class Flow:
    """Values go from a node's operands through its subgraphs to the node, so there are no cycles."""

    def __init__(self, survey: Survey) -> None:
        self.links: list[Link] = []
        self.ports: list[Port] = []
        self._survey = survey
        graph, sources = survey.graph, {}
        for key, parameter, lowered in zip(
            survey.input_keys, graph.parameters, survey.lowered.parameters, strict=True
        ):
            self.ports.append(Port(key, "input", parameter.name, lowered.type))
            sources[parameter] = _Source(key, parameter.name, lowered.type, 0)
        known = self._visit(survey.roots, dict(sources.items()), 0)
        for key, name, value, result in zip(
            survey.output_keys, graph.output_names, graph.outputs, survey.lowered.outputs, strict=True
        ):
            self.ports.append(Port(key, "output", name, result.type))
            self._link(known.get(value), key, 0, 0)

    def _link(self, source: _Source | None, target: str, position: int, depth: int) -> None:
        if source is not None:
            self.links.append(
                Link(source.key, target, position, source.name, source.type, source.depth < depth)
            )

    def _visit(self, entries: Sequence[Entry], known: dict[Any, _Source], depth: int) -> dict[Any, _Source]:
        for entry in entries:
            node = entry.node
            captures = (
                len(node.inputs) if isinstance(node.callee, Graph) else node.attributes.get("captures", 0)
            )
            own = len(node.inputs) - captures
            for position, value in enumerate(node.inputs[:own]):
                self._link(known.get(value), entry.key, position, depth)
            position = len(node.inputs)
            for body in entry.bodies:
                inner = self._enter(entry, body, [known.get(value) for value in node.inputs], own, depth + 1)
                for value in body.graph.outputs:
                    self._link(inner.get(value), entry.key, position, depth + 1)
                    position += 1
            for result, type_ in zip(node.outputs, entry.types, strict=True):
                known[result] = _Source(entry.key, result.name, type_, depth)
        return known

    def _enter(
        self, entry: Entry, body: Body, operands: Sequence[_Source | None], own: int, depth: int
    ) -> dict[Any, _Source]:
        parameters, captured = body.graph.parameters, operands[own:]
        count = len(parameters) - len(captured)
        known: dict[Value, _Source] = {
            parameter: source
            for parameter, source in zip(parameters[count:], captured, strict=True)
            if source is not None
        }
        traced = {
            value: lowered.type
            for inner in body.entries
            for value, lowered in zip(inner.node.inputs, inner.operands or (), strict=False)
            if lowered is not None
        }
        for position, parameter in enumerate(parameters[:count]):
            key = self._survey.claim_key(f"{entry.key}:{body.label}:{position}")
            name, type_ = parameter.name or f"parameter {position}", traced.get(parameter, parameter.type)
            self.ports.append(Port(key, "parameter", name, type_, entry, body.label))
            known[parameter] = _Source(key, name, type_, depth)
            if count == own:
                self._link(operands[position], key, 0, 0)
        return self._visit(body.entries, known, depth)


def to_networkx(name: str, flow: Flow, rows: Sequence[dict[str, Any]]) -> nx.MultiDiGraph[str]:
    """`rows` are those of the node table. GraphML has no None, so such attributes are left out."""
    import networkx as nx  # slow to import

    graph: nx.MultiDiGraph[str] = nx.MultiDiGraph(name=printable(name))
    for port in flow.ports:
        place = {"parent": port.parent.key, "body": printable(port.label)} if port.parent else {}
        graph.add_node(port.key, kind=port.kind, outputs=printable(str(port.type)), **place)
    for row in rows:
        graph.add_node(
            row["key"], kind="node", **{k: v for k, v in row.items() if v is not None and k != "key"}
        )
    for link in flow.links:
        graph.add_edge(
            link.source,
            link.target,
            link.position,
            value=printable(link.value),
            type=printable(str(link.type)),
            capture=link.capture,
        )
    return graph
