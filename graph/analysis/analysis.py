"""The questions that a graph alone can answer."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from graph import dims
from graph.analysis import costs, structure
from graph.analysis.diagram import Diagram
from graph.analysis.formula import Formula, Sizes, Vocabulary, value_at
from graph.analysis.survey import Entry, Rewrite, Survey
from graph.analysis.text import clipped, columns, counted, printable, scaled
from graph.dims import MAX_SIZE, Dim, Symbol
from graph.errors import OptionError
from graph.ir import Constant, Graph
from graph.registry import LOOP, Operator
from graph.scope import with_arguments
from graph.types import TensorType, Type

if TYPE_CHECKING:
    import networkx as nx

    from graph.analysis.page import Page

Row = dict[str, Any]
EXAMPLE_SIZES = (128, 256, 512, 1024, 64, 16)
MAX_FORMULA = 160  # characters, in a summary


class GraphAnalysis:
    """Nothing is run or compiled. `types` are for the inputs without defaults, and `settings` go to `lower`."""

    def __init__(self, graph: Graph, types: Sequence[Type] | None = None, **settings: Any) -> None:
        arguments = [p if p.default is None else Constant.of(p.default, p.name) for p in graph.parameters]
        self.graph = with_arguments(graph, arguments)
        self.survey = Survey(self.graph, types, **settings)
        self.flow = structure.Flow(self.survey)
        self.vocabulary = self._vocabulary()

    def _vocabulary(self) -> Vocabulary:
        shapes: dict[str, Sequence[Dim]] = {}
        aliases: dict[str, Dim] = {}
        meanings: dict[str, str] = {}
        for declared, lowered in zip(self.graph.parameters, self.survey.lowered.parameters, strict=True):
            if isinstance(lowered.type, TensorType):
                shapes[declared.name] = lowered.type.shape
                written = getattr(declared.type, "shape", lowered.type.shape)
                for axis, (old, new) in enumerate(zip(written, lowered.type.shape, strict=True)):
                    aliases.update({size.name: new for size in (old, new) if isinstance(size, Symbol)})
                    if isinstance(new, Symbol):
                        meanings.setdefault(new.name, f"axis {axis} of input {declared.name!r}")
        for symbol, entry in self.survey.binders.items():
            meanings[symbol.name] = f"found at run time by {entry.operator} {entry.key!r}"
        for node in self.survey.lowered.walk():
            if node.callee is LOOP and isinstance(count := costs.trips(node), Symbol):
                meanings.setdefault(count.name, f"the iterations of {node.origin}")
        return Vocabulary(shapes, aliases, meanings)

    @property
    def symbols(self) -> dict[str, str]:
        """What each name in the formulas stands for."""
        return dict(self.vocabulary.meanings)

    @cached_property
    def flops(self) -> Formula:
        return Formula(costs.total(self.survey.lowered, costs.flops), self.vocabulary)

    @cached_property
    def multiply_adds(self) -> Formula:
        """Those of matrix products and convolutions alone."""
        return Formula(costs.total(self.survey.lowered, costs.multiply_adds), self.vocabulary)

    @cached_property
    def parameter_bytes(self) -> int:
        """Of the arrays that the model stores, each counted once."""
        arrays = [weight.data for entry in self.survey.entries for weight in entry.weights]
        arrays += [value.data for value in self.graph.outputs if isinstance(value, Constant)]
        return sum({id(array): getattr(array, "nbytes", 0) for array in arrays}.values())

    @cached_property
    def peak_bytes(self) -> Formula:
        """The most that the inputs and the values in flight hold at once, if nothing is fused."""
        return Formula(self._input_bytes + costs.peak_bytes(self.survey.lowered), self.vocabulary)

    @property
    def _input_bytes(self) -> Dim:
        return costs.add_up(costs.bytes_of(p.type) for p in self.survey.lowered.parameters)

    @property
    def uncounted(self) -> list[str]:
        """The keys of the nodes that the formulas leave out, since only a run can tell their shapes."""
        return [entry.key for entry in self.survey.entries if entry.status == "unknown"]

    @property
    def unknown_operators(self) -> dict[str, int]:
        return dict(Counter(e.operator for e in self.survey.entries if type(e.node.callee) is Operator))

    @property
    def rewrites(self) -> list[Rewrite]:
        return list(self.survey.rewrites)

    @property
    def output_ranges(self) -> dict[str, list[tuple[int, int | None]] | None]:
        """Bounds that each axis of each output never leaves. None is no bound, or an unknown rank."""

        def bounds(size: Dim) -> tuple[int, int | None]:
            low, high = dims.bounds(size)
            unbounded = high >= MAX_SIZE or (
                high > 1 << 31 and any(s.high >= MAX_SIZE for s in dims.symbols_in(size))
            )
            return max(low, 0), None if unbounded else high

        lowered = self.survey.lowered
        return {
            name: list(map(bounds, value.type.shape)) if isinstance(value.type, TensorType) else None
            for name, value in zip(lowered.output_names, lowered.outputs, strict=True)
        }

    def nodes(self, sizes: Sizes | None = None, /, **named: Any) -> list[Row]:
        """A row for each node, those of subgraphs included. An amount is None where a size is missing."""
        known = self.vocabulary.resolve({**(sizes or {}), **named})
        return [self._row(entry, known) for entry in self.survey.entries]

    def _row(self, entry: Entry, known: dict[str, int]) -> Row:
        status, flops = entry.status, entry.flops
        written = costs.add_up(map(costs.bytes_of, entry.types)) if status == "runs" else 0
        return {
            "key": entry.key,
            "operator": entry.operator,
            "parent": entry.parent and entry.parent.key,
            "body": printable(entry.label) or None,
            "status": status,
            "outputs": printable(", ".join(map(str, entry.types))),
            "flops": None if status == "unknown" else value_at(flops, known),
            "flops_formula": None if status == "unknown" else printable(str(flops)),
            "output_bytes": None if status == "unknown" else value_at(written, known),
            "parameter_bytes": sum(weight.data.nbytes for weight in entry.weights),
        }

    def to_networkx(self, sizes: Sizes | None = None, /, **named: Any) -> nx.MultiDiGraph[str]:
        return structure.to_networkx(self.graph.name, self.flow, self.nodes(sizes, **named))

    def to_dot(self) -> str:
        """The nodes and values in Graphviz's language."""

        def quoted(*lines: str) -> str:
            escaped = (line.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in lines)
            return '"' + "\\n".join(escaped) + '"'

        labels = {port.key: quoted(port.key) for port in self.flow.ports}
        labels |= {entry.key: quoted(entry.operator, entry.key) for entry in self.survey.entries}
        numbers = {key: number for number, key in enumerate(labels)}
        lines = [f"n{numbers[key]} [label={label}]" for key, label in labels.items()]
        for link in self.flow.links:
            label = quoted(printable(str(link.type)))
            lines.append(f"n{numbers[link.source]} -> n{numbers[link.target]} [label={label}]")
        return "\n  ".join(["digraph {", "node [shape=box]", *lines]) + "\n}\n"

    def critical_path(self, sizes: Sizes | None = None, /, **named: Any) -> list[Row]:
        """The chain of dependent nodes with the most FLOPs, in order. A loop's body counts once."""
        import networkx as nx  # slow to import

        given = {**(sizes or {}), **named}
        rows = {row["key"]: row for row in self.nodes(given) if row["status"] in ("runs", "unknown")}
        weights = {
            entry.key: Formula(entry.flops, self.vocabulary)(given) + 1  # ties go to the longer chain
            for entry in self.survey.entries
            if entry.key in rows
        }
        chain: nx.DiGraph[str] = nx.DiGraph()
        chain.add_weighted_edges_from(("", key, weight) for key, weight in weights.items())
        dissolved = {entry.key for entry in self.survey.entries if entry.status in ("sizes", "constant")}
        for link in self.flow.links:
            if link.source not in dissolved:
                chain.add_edge(link.source, link.target, weight=weights.get(link.target, 0))
        return [rows[key] for key in nx.dag_longest_path(chain) if key in rows]

    def largest_batch(self, budget: int, axis: str, sizes: Sizes | None = None, /, **named: Any) -> int:
        """The largest size of an axis at which parameters and peak fit in `budget` bytes, or else 0."""
        given = {**(sizes or {}), **named}
        if not isinstance(symbol := self.vocabulary.aliases.get(axis), Symbol):
            names = [name for name, size in self.vocabulary.aliases.items() if isinstance(size, Symbol)]
            raise OptionError(f"{axis!r} is not one of the open axes, which are {names}")
        low, high = max(symbol.low, 1) - 1, symbol.high
        fitting = 0
        while low < high:
            middle = (low + high + 1) // 2
            if self.parameter_bytes + self.peak_bytes({**given, axis: middle}) <= budget:
                low = fitting = middle
            else:
                high = middle - 1
        return fitting

    def summary(self, sizes: Sizes | None = None, /, **named: Any) -> Row:
        """The headline facts, as plain data."""
        known = self.vocabulary.resolve({**(sizes or {}), **named})
        formulas = {"flops": self.flops, "multiply_adds": self.multiply_adds, "peak_bytes": self.peak_bytes}
        used = {name for formula in formulas.values() for name in formula.symbols}
        ports = self.flow.ports
        return {
            "name": self.graph.name,
            "inputs": {port.name: str(port.type) for port in ports if port.kind == "input"},
            "outputs": {port.name: str(port.type) for port in ports if port.kind == "output"},
            "output_ranges": self.output_ranges,
            "nodes": len(self.survey.entries),
            "statuses": dict(Counter(entry.status for entry in self.survey.entries).most_common()),
            "operators": dict(Counter(e.operator for e in self.survey.entries if e.is_live).most_common()),
            "unknown_operators": self.unknown_operators,
            "problems": [entry.problem for entry in self.survey.entries if entry.problem],
            "parameter_bytes": self.parameter_bytes,
            **{name: {"formula": str(f), "value": value_at(f.dim, known)} for name, f in formulas.items()},
            "sizes": known,
            "symbols": {name: meaning for name, meaning in self.symbols.items() if name in used},
            "rewrites": dict(Counter(rewrite.rule for rewrite in self.rewrites).most_common()),
        }

    def describe(self, sizes: Sizes | None = None, /, **named: Any) -> str:
        """The summary as text."""
        facts = self.summary(sizes, **named)

        def amount(name: str, unit: str) -> str:
            value, formula = facts[name]["value"], clipped(facts[name]["formula"], MAX_FORMULA)
            if value is None:
                return formula
            return scaled(value, unit) + (f"  = {formula}" if formula != str(value) else "")

        def tally(counts: dict[str, int]) -> str:
            return ", ".join(f"{name} {count:,}" for name, count in counts.items())

        rows = [("model", facts["name"])]
        rows += [(kind, f"{n}: {t}") for kind in ("input", "output") for n, t in facts[f"{kind}s"].items()]
        rows += [("nodes", f"{facts['nodes']:,} ({tally(facts['statuses'])})")]
        rows += [("parameters", scaled(facts["parameter_bytes"], "B"))]
        rows += [("FLOPs", amount("flops", "FLOP")), ("peak memory", amount("peak_bytes", "B"))]
        rows += [("where", f"{name} is {meaning}") for name, meaning in facts["symbols"].items()]
        if unknown := facts["statuses"].get("unknown"):
            rows += [("not counted", f"{counted(unknown, 'node')} whose shapes only a run can tell")]
        rows += [("problem", problem) for problem in facts["problems"]]
        rows += [
            (k.replace("_", " "), tally(facts[k])) for k in ("unknown_operators", "rewrites") if facts[k]
        ]
        return columns(rows)

    def page(self, sizes: Sizes | None = None, /, **named: Any) -> Page:
        """The interactive page, which shows in a notebook and can be saved."""
        from graph.analysis.views import graph_page

        known = self.example_sizes({**(sizes or {}), **named})
        flops = {entry: value_at(entry.flops, known) or 0 for entry in self.survey.entries if entry.lowered}
        diagram = self.diagram(flops, lambda amount: scaled(amount, "FLOP"))
        return self.complete(graph_page(self, diagram, known), known)

    def complete(self, page: Page, known: Mapping[str, int]) -> Page:
        """Adds what a subclass knows."""
        return page

    def example_sizes(self, sizes: Sizes) -> dict[str, int]:
        """The given sizes, with 1 for any other batch and a size that suits the model for the rest."""
        given, shapes = self.vocabulary.resolve(sizes), self.vocabulary.shapes.values()
        batches = {shape[0] for shape in shapes if len(dims.symbols_in(shape)) > 1}
        symbols = {symbol.name: symbol for symbol in (*dims.symbols_in(list(shapes)), *self.survey.binders)}
        lowered = self.survey.lowered
        graphs = [lowered, *(graph for node in lowered.walk() for graph in node.subgraphs)]

        def example(size: int) -> dict[str, int]:
            fitted = {
                name: min(max(1 if s in batches else size, s.low), s.high) for name, s in symbols.items()
            }
            return dict.fromkeys(self.vocabulary.meanings, size) | fitted | given

        def failures(known: dict[str, int]) -> int:
            return sum(value_at(check.condition, known) == 0 for graph in graphs for check in graph.checks)

        return min(map(example, EXAMPLE_SIZES), key=failures)

    def diagram(self, weights: Mapping[Entry, float], unit: Callable[[float], str]) -> Diagram:
        diagram = Diagram(self.survey, self.flow, weights, unit)
        diagram.add_nodes(diagram.root, self.survey.roots)
        return diagram

    def _repr_html_(self) -> str:
        return self.page()._repr_html_()

    def __repr__(self) -> str:
        return self.describe()
