"""Adds to the analysis of a graph what a built plan knows: its partitions and its memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from executors.compiled import Compiled
from executors.cuda.executor import CudaRegion
from executors.native.pool import cores
from executors.native.program import Lease
from graph import dims
from graph.analysis import costs
from graph.analysis.analysis import GraphAnalysis, Row
from graph.analysis.diagram import Box, Diagram
from graph.analysis.formula import Formula, Sizes, value_at
from graph.analysis.page import Page
from graph.analysis.survey import Entry
from graph.analysis.text import counted, scaled
from graph.dims import Dim
from graph.errors import OptionError
from graph.ir import Graph
from graph.python import bind_ops
from hybrid.builder import HybridModelBuilder
from hybrid.inputs import describe, symbolic_types
from hybrid.inspection.memory_view import memory_tab
from hybrid.inspection.subjects import Subject
from hybrid.model import HybridModel, Partition, Plan
from hybrid.options import Options
from hybrid.partition import CUDA, NATIVE

ANALYSED = {"input_shape", "input_shape_range", "input_format", "opt_level", "disable_rewrites", "ops"}


def analyze(source: Any, **options: Any) -> GraphAnalysis:
    """Analyses a graph or a file, without running or compiling it. A network or a model adds its plan."""
    subject = Subject.of(source, options)
    if subject.model is not None:
        return ModelAnalysis(subject.model)
    if extra := options.keys() - ANALYSED:
        raise OptionError(
            f"{', '.join(sorted(extra))} would have no effect: load the model, and analyse that"
        )
    graph = bind_ops(subject.graph, dict(subject.options.ops)) if subject.options.ops else subject.graph
    return GraphAnalysis(graph, **_settings(graph, subject.options))


def _settings(graph: Graph, options: Options) -> dict[str, Any]:
    """Those of the build, so that the symbols here are the plan's."""
    own = len(graph.parameters) - len(graph.metadata.get("variables", ()))
    specs = describe(graph.parameters[:own], options.input_shape_range, options.input_format)
    specs += describe(graph.parameters[own:], ())
    return {
        "types": symbolic_types([spec for spec in specs if not spec.has_default], trust_names=True),
        "rewrite": options.opt_level > 0,
        "without": options.disable_rewrites,
    }


class ModelAnalysis(GraphAnalysis):
    def __init__(self, model: HybridModel) -> None:
        graph = HybridModelBuilder.of(model.source.graph(), model.options, model.variant).select()[0]
        super().__init__(graph, **_settings(graph, model.options))
        self.model = model

    def _members(self, plan: Plan, partition: Partition) -> list[Entry]:
        return [entry for k in partition.nodes for entry in self.survey.behind(plan.nodes[k].origin)]

    @cached_property
    def _executors(self) -> dict[Entry, dict[str, None]]:
        found: dict[Entry, dict[str, None]] = {}
        for plan in self.model.plan.walk():
            for partition in plan.partitions:
                for entry in self._members(plan, partition):
                    found.setdefault(entry, {})[partition.executor] = None
        return found

    def _row(self, entry: Entry, known: dict[str, int]) -> Row:
        return super()._row(entry, known) | {"executor": ", ".join(self._executors.get(entry, ())) or None}

    def _leases(self) -> Iterator[tuple[int, Lease, Dim]]:
        """Each with its region and its size. A buffer that grows in a loop has none, and counts as 0."""
        works = (task.work for plan in self.model.plan.walk() for task in plan.tasks)
        threads = min(self.model.options.threads or cores(), cores())
        for region, work in enumerate(work for work in works if isinstance(work, Compiled | CudaRegion)):
            for lease in work.program.leases:
                inner = {s for s in dims.symbols_in(lease.size) if s.name not in self.vocabulary.meanings}
                yield (
                    region,
                    lease,
                    dims.substitute(lease.size, {s: threads * (s.name == "@threads") for s in inner}),
                )

    @cached_property
    def scratch_bytes(self) -> Formula:
        """What the blocks of all native regions need."""
        blocks: dict[tuple[int, int], list[Dim]] = {}
        for region, lease, size in self._leases():
            blocks.setdefault((region, lease.block), []).append(size)
        return Formula(costs.add_up(map(costs.largest, blocks.values())), self.vocabulary)

    @cached_property
    def peak_bytes(self) -> Formula:
        """The inputs, the scratch memory, and the most that the values outside native regions hold."""
        lowered = self.survey.lowered
        stored = set(lowered.outputs)
        for entry, executors in self._executors.items():
            if executors.keys() not in ({NATIVE}, {CUDA}):
                stored.update(
                    v for node in entry.lowered for v in (*node.inputs, *node.outputs) if v is not None
                )
        return Formula(
            self._input_bytes + self.scratch_bytes.dim + costs.peak_bytes(lowered, stored), self.vocabulary
        )

    def memory(self, sizes: Sizes | None = None, /, **named: Any) -> list[Row]:
        """A row for each scratch buffer. It has its block from step `first` of its region to step `last`."""
        known = self.vocabulary.resolve({**(sizes or {}), **named})
        return [
            {
                "region": region,
                "block": lease.block,
                "first": lease.first,
                "last": lease.last,
                "node": next((entry.key for entry in self.survey.behind(lease.origin)), None),
                "bytes": value_at(size, known),
                "formula": str(Formula(size, self.vocabulary)),
            }
            for region, lease, size in self._leases()
        ]

    def summary(self, sizes: Sizes | None = None, /, **named: Any) -> Row:
        def partitions(plan: Plan) -> list[Row]:
            return [
                {
                    "executor": partition.executor,
                    "kind": partition.kind,
                    "reason": partition.reason,
                    "nodes": len(partition.nodes),
                    "subgraphs": [
                        partitions(inner)
                        for k in partition.tasks
                        for inner in plan.tasks[k].work.plans.values()
                    ],
                }
                for partition in plan.partitions
            ]

        return super().summary(sizes, **named) | {"partitions": partitions(self.model.plan)}

    def diagram(self, weights: Mapping[Entry, float], unit: Callable[[float], str]) -> Diagram:
        diagram = Diagram(self.survey, self.flow, weights, unit)
        self._draw(diagram, diagram.root, self.model.plan, self.survey.roots)
        return diagram

    def _draw(self, diagram: Diagram, parent: Box, plan: Plan, entries: Sequence[Entry]) -> None:
        boxes: dict[int, Box] = {}
        for number, partition in enumerate(plan.partitions):
            title = f"{partition.executor} · {partition.kind}"
            box = parent.add("partition", title, partition.reason, partition.executor)
            tasks = [plan.tasks[k] for k in partition.tasks]
            box.facts = [("partition", str(number)), ("why it is cut here", partition.reason)]
            box.facts += [("tasks", counted(len(tasks), "task"))]
            if kernels := sum(len(task.work.kernels) for task in tasks):
                box.facts += [("generated code", counted(kernels, "kernel"))]
            boxes.update(dict.fromkeys(partition.tasks, box))
            subplans = {
                entry: task.work.plans
                for task in tasks
                if task.work.plans
                for entry in self.survey.behind(plan.nodes[task.nodes[0]].origin)
            }

            def fill(inner: Box, entry: Entry, subplans: Mapping[Entry, dict[str, Plan]] = subplans) -> bool:
                for label, subplan in subplans.get(entry, {}).items():
                    held = _with_parents([e for p in subplan.partitions for e in self._members(subplan, p)])
                    names = list(dict.fromkeys(child.label for child in entry.children if child in held))
                    body = inner.add("body", " and ".join(names) or label, tone="control")
                    diagram.bodies.update({(entry, name): body for name in names})
                    self._draw(diagram, body, subplan, entry.children)
                return entry in subplans

            diagram.add_nodes(box, entries, _with_parents(self._members(plan, partition)), fill)
        for position, task in enumerate(plan.tasks):
            for earlier in task.after:
                diagram.connect(boxes[earlier], boxes[position])

    def complete(self, page: Page, known: Mapping[str, int]) -> Page:
        count = sum(len(plan.partitions) for plan in self.model.plan.walk())
        page.cards.insert(0, (str(count), "partition" + "s" * (count != 1)))
        if buffers := self.memory(known):
            page.tabs["Memory"] = memory_tab(buffers, scaled(self.scratch_bytes(known), "B"))
        return page


def _with_parents(entries: Sequence[Entry]) -> set[Entry]:
    found = set(entries)
    parents = [entry.parent for entry in found if entry.parent is not None]
    return found | _with_parents(parents) if parents else found
