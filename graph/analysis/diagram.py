"""The boxes of the picture, as a tree in which no box holds more than a reader can take in.

An edge is drawn in the smallest box that holds both its ends. What the build dissolves is left out.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from itertools import pairwise

from attrs import Factory, define

from graph.analysis.folding import Group, fold
from graph.analysis.structure import Flow, Link
from graph.analysis.survey import Entry, Survey
from graph.analysis.text import counted, printable
from graph.registry import PYTHON
from graph.types import FLOAT32, TensorType, Type

_PRODUCTS = frozenset({"matmul", "matmul_integer", "conv"})
Facts = list[tuple[str, str]]


@define(eq=False)
class Box:
    """`kind` and `tone` choose the style."""

    kind: str
    title: str
    note: str = ""
    tone: str = ""
    parent: Box | None = None
    entry: Entry | None = None
    facts: Facts = Factory(list)
    children: list[Box] = Factory(list)
    edges: dict[tuple[Box, Box], dict[str, Type]] = Factory(dict)  # with the values that each carries

    def add(self, kind: str, title: str, note: str = "", tone: str = "", entry: Entry | None = None) -> Box:
        self.children.append(Box(kind, printable(title), printable(note), tone, self, entry))
        return self.children[-1]

    def walk(self) -> Iterator[Box]:
        yield self
        for child in self.children:
            yield from child.walk()

    def drop_implied_edges(self) -> None:
        """An edge without values only shows an order, which a longer path may show already."""
        readers: dict[Box, set[Box]] = {child: set() for child in self.children}
        for source, target in self.edges:
            readers[source].add(target)
        for source, target in [ends for ends, values in self.edges.items() if not values]:
            reached = front = readers[source] - {target}
            while front := {reader for box in front for reader in readers[box]} - reached:
                reached = reached | front
            if target in reached:
                del self.edges[source, target]
                readers[source].remove(target)

    @property
    def lineage(self) -> list[Box]:
        return [self] if self.parent is None else [*self.parent.lineage, self]


# Fills the box of a node that has subgraphs, or declines with False.
Filler = Callable[[Box, Entry], bool]


def shape_text(type_: Type) -> str:
    """Without the dtype, if that is the usual one."""
    usual = isinstance(type_, TensorType) and type_.dtype == FLOAT32 and type_.shape
    return printable(str(type_).removeprefix("float32") if usual else str(type_))


def _tone(entry: Entry) -> str:
    if entry.bodies:
        return "control"
    if entry.status == "unknown":
        return "python" if entry.node.callee is PYTHON else "unknown"
    if any(node.op in _PRODUCTS for node in entry.lowered):
        return "product"
    return "movement" if entry.flops == 0 else "arithmetic"


class Diagram:
    """`weights` are what each node costs, such as FLOPs or seconds, and `unit` writes such an amount."""

    def __init__(
        self, survey: Survey, flow: Flow, weights: Mapping[Entry, float], unit: Callable[[float], str]
    ) -> None:
        self.survey, self.flow, self.weights, self.unit = survey, flow, weights, unit
        self.root = Box("root", printable(survey.graph.name))
        self.homes: dict[str, list[Box]] = {}  # a node has a box in each partition that holds some of it
        self.bodies: dict[tuple[Entry | None, str], Box] = {(None, ""): self.root}
        self._removed = {entry.key for entry in survey.entries if entry.status == "removed"}
        self._links = self._bridged()
        entries = {entry.key: entry for entry in survey.entries}
        self._before: dict[Entry, list[Entry]] = {}
        for source, link in self._links:
            reader = entries.get(link.target)
            while reader is not None and source in entries:
                self._before.setdefault(reader, []).append(entries[source])
                reader = reader.parent

    def _bridged(self) -> list[tuple[str, Link]]:
        """Each link with its real source, behind what is dissolved. A size counts only if nothing else does."""
        sizes = {entry.key for entry in self.survey.entries if entry.status == "sizes"}
        behind: dict[str, tuple[str, bool]] = {}
        found = []
        for link in self.flow.links:
            source, is_size = behind.get(link.source, (link.source, False))
            if link.target in self._removed or link.target in sizes:
                behind.setdefault(link.target, (source, is_size or link.target in sizes))
            else:
                found.append((source, link, is_size))
        fed = {link.target for _, link, is_size in found if not is_size}
        return [(source, link) for source, link, is_size in found if not is_size or link.target not in fed]

    def add_nodes(
        self,
        parent: Box,
        entries: Sequence[Entry],
        members: Container[Entry] | None = None,
        fill: Filler | None = None,
    ) -> None:
        """`members` picks among the entries, and must have the parents of all that it picks."""

        def add_node(box: Box, entry: Entry) -> None:
            name = entry.key.rpartition("/")[2] or entry.key
            child = box.add("node", entry.operator, name * (name != entry.operator), _tone(entry), entry)
            self.homes.setdefault(entry.key, []).append(child)
            if not entry.bodies or (fill and fill(child, entry)):
                return
            picked = None if entry.status == "unknown" else members
            for body in entry.bodies:
                inner = child if len(entry.bodies) == 1 else child.add("body", body.label, tone="control")
                self.bodies.setdefault((entry, body.label), inner)
                self.add_nodes(inner, body.entries, picked, fill)

        def add_items(box: Box, items: Sequence[Entry | Group]) -> None:
            for item in items:
                if isinstance(item, Group):
                    add_items(box.add("scope", item.title), item.items)
                else:
                    add_node(box, item)

        shown = [entry for entry in entries if (entry.is_live if members is None else entry in members)]
        add_items(parent, fold(shown, self._before))

    def connect(self, source: Box, target: Box, name: str = "", type_: Type | None = None) -> None:
        for one, other in zip(source.lineage, target.lineage, strict=False):
            if one is not other:
                assert one.parent is not None
                values = one.parent.edges.setdefault((one, other), {})
                if type_ is not None:
                    values[printable(name)] = type_
                return

    def finish(self) -> None:
        """Adds the inputs, the outputs and the edges, once all nodes have their boxes."""
        read = {link.source for link in self.flow.links}
        for port in self.flow.ports:
            home = self.bodies.get((port.parent, port.label))
            if home is not None and (port.kind != "parameter" or port.key in read):
                box = home.add("port", port.name, shape_text(port.type), port.kind)
                box.facts = [(port.kind, printable(port.name)), ("type", printable(str(port.type)))]
                self.homes[port.key] = [box]
        order = {box: position for position, box in enumerate(self.root.walk())}
        for source, link in self._links:
            if source in self.homes and link.target in self.homes:
                type_ = link.type if source == link.source or link.source in self._removed else None
                # Of a node's several boxes, the edge joins those that keep it pointing forward.
                starts, ends = self.homes[source], self.homes[link.target]
                start = next((b for b in reversed(starts) if order[b] < order[ends[-1]]), starts[0])
                end = next((b for b in ends if order[b] > order[start]), ends[0])
                self.connect(start, end, link.value, type_)
        for boxes in self.homes.values():
            for earlier, later in pairwise(boxes):
                self.connect(earlier, later)
        for box in self.root.walk():
            box.drop_implied_edges()
            self._summarize(box)

    def weight(self, box: Box) -> float:
        entries = {inner.entry for inner in box.walk()}
        return sum(self.weights.get(entry, 0) for entry in entries if entry is not None)

    def _summarize(self, box: Box) -> None:
        operators = Counter(inner.title for inner in box.walk() if inner.entry and inner is not box)
        if operators:
            box.facts.append(("nodes", ", ".join(f"{op} {n}" for op, n in operators.most_common())))
        if box.kind in ("scope", "body"):
            weight = self.weight(box)
            box.note = counted(operators.total(), "node") + (f" · {self.unit(weight)}" if weight else "")
