"""Compares a compiled plan with the graph as it was written, and finds the node where the two part.

Asking a plan for all its inner values would undo the fusion that is under suspicion. So the search
bisects: it compiles the first nodes of the graph alone, and compares the values that the rest would
read. If the node that it finds has subgraphs, the search goes on inside them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from attrs import evolve, frozen

from graph.analysis.text import printable
from graph.dims import Symbol
from graph.errors import NodeError, OptionError
from graph.ir import Constant, Graph, Node, Parameter, Result, Value
from graph.scope import live_nodes
from graph.types import TensorType, Type, is_float, type_of
from hybrid.adapting import labels
from hybrid.builder import HybridModelBuilder
from hybrid.executor import HybridModelExecutor
from hybrid.inspection.subjects import Case, Subject
from hybrid.inspection.values import Call, Finding, Step, watch
from hybrid.model import HybridModel, Variant
from hybrid.options import Options

TOLERANCE = 1e-3


@frozen(repr=False)
class Comparison:
    """`errors` has each output's largest difference, as a share of its largest magnitude.

    `shared` names the random and Python nodes, whose results both sides took from the host.
    """

    errors: dict[str, float]
    tolerance: float
    culprit: Finding | None = None
    shared: tuple[str, ...] = ()

    @property
    def agrees(self) -> bool:
        return all(error <= self.tolerance for error in self.errors.values())

    def __bool__(self) -> bool:
        return self.agrees

    def __repr__(self) -> str:
        lines = [
            f"output {name}: {'agrees' if error <= self.tolerance else 'DIFFERS'}, with an error of {error:.2g}"
            for name, error in self.errors.items()
        ]
        if self.shared:
            lines.append(f"not compared, since they are random or call Python: {', '.join(self.shared)}")
        if self.culprit is not None:
            lines.append(f"the paths part at {self.culprit}")
        elif not self.agrees:
            lines.append("no node differs when the graph is built again in parts")
        return "\n".join(map(printable, lines))


def difference(found: Any, expected: Any) -> tuple[float, str]:
    """The error and its description. It is infinite where the difference is not one of degree."""
    if isinstance(found, list) and isinstance(expected, list) and len(found) == len(expected):
        return max(map(difference, found, expected), default=(0.0, ""))
    if not isinstance(found, np.ndarray) or not isinstance(expected, np.ndarray):
        same = type(found) is type(expected) and not isinstance(found, list) and found == expected
        return (0.0, "") if same else (np.inf, "is not of the kind or length that the host gives")
    if type_of(found) != type_of(expected):
        return np.inf, f"is {type_of(found)}, where the host gives {type_of(expected)}"
    if is_float(expected.dtype) or expected.dtype.kind == "c":
        a, b = (x.astype(np.complex128 if x.dtype.kind == "c" else np.float64) for x in (found, expected))
        with np.errstate(all="ignore"):
            gaps = np.abs(a - b) / (np.abs(b[np.isfinite(b)]).max(initial=0) or 1)
        gaps = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.where(np.isnan(gaps), np.inf, gaps))
    else:
        gaps = np.where(found == expected, 0, np.inf)
    if not gaps.any():
        return 0.0, ""
    place = np.unravel_index(gaps.argmax(), gaps.shape)
    return float(
        gaps[place]
    ), f"is {found[place]!s} at {list(map(int, place))}, where the host gives {expected[place]!s}"


def check(
    source: Any, feeds: Mapping[str, Any], *, tolerance: float = TOLERANCE, **options: Any
) -> Comparison:
    """Runs a request compiled and on the host. If an output differs, it looks for the first node that does."""
    if not tolerance >= 0:
        raise OptionError(f"tolerance must be 0 or more, not {tolerance!r}")
    subject = Subject.of(source, options)
    case = subject.case(feeds)
    wanted = len(case.graph.outputs) - len(case.graph.metadata.get("variables", ()))
    graph = evolve(
        case.graph, outputs=case.graph.outputs[:wanted], output_names=case.graph.output_names[:wanted]
    )
    trial = _Trial(evolve(case, graph=graph), subject.options, tolerance)
    if subject.model is not None and not trial.shared and not subject.model.options.output_type:
        found = _run(subject.model, feeds)
    else:
        found = trial.compiled(graph.outputs)
    pairs = zip(graph.output_names, found, trial.results, strict=True)
    errors = {name: difference(data, expected)[0] for name, data, expected in pairs}
    comparison = Comparison(errors, tolerance, None, tuple(node.origin.name for node in trial.shared))
    return comparison if comparison.agrees else evolve(comparison, culprit=trial.culprit())


def _run(model: HybridModel, feeds: Mapping[str, Any]) -> list[Any]:
    executor = HybridModelExecutor(model)
    try:
        return list(executor.run_sync(feeds).values())
    finally:
        executor.close()


def _open_type(data: Any, name: str) -> Type:
    type_ = type_of(data)
    if not isinstance(type_, TensorType):
        return type_
    return evolve(type_, shape=[Symbol(f"{name}[{axis}]") for axis in range(data.ndim)])


class _Trial:
    """One case, with every value that the host gave its outermost nodes."""

    def __init__(self, case: Case, options: Options, tolerance: float) -> None:
        self.graph, self.options, self.tolerance = case.graph, options, tolerance
        self.nodes = live_nodes(self.graph.nodes, self.graph.outputs)
        self.host: dict[Value, Any] = dict(zip(self.graph.parameters, case.arguments, strict=True))
        self.calls: dict[Node, list[Call]] = {node: [] for node in self.nodes}
        self.results = watch(self.graph, case.arguments, options, on_step=self._note, on_call=self._note_call)
        self.shared = [node for node in self.nodes if node.has_effect]
        taken = (value for node in self.shared for value in node.outputs)
        types: dict[Value, Type] = {
            value: _open_type(self.host[value], f"@{k}") for k, value in enumerate(taken)
        }
        fed = [*case.types.items(), *types.items()]
        self.inputs = {value: Parameter(f"input {k}", type_) for k, (value, type_) in enumerate(fed)}

    def _note(self, step: Step) -> None:
        if step.node in self.calls:
            self.host.update(zip(step.node.outputs, step.results, strict=False))

    def _note_call(self, call: Call) -> None:
        if call.owner in self.calls:
            self.calls[call.owner].append(call)

    def build(self, outputs: Sequence[Value]) -> HybridModel:
        fixed: dict[Any, Value] = {p: Constant.of(self.host[p]) for p in self.graph.parameters}
        fixed |= self.inputs
        nodes = [
            evolve(node, inputs=tuple(fixed.get(value, value) for value in node.inputs))
            for node in self.nodes
            if node not in self.shared
        ]
        results, names = [fixed.get(value, value) for value in outputs], tuple(map(str, range(len(outputs))))
        graph = Graph(self.graph.name, list(self.inputs.values()), nodes, results, names)
        options = evolve(self.options, outputs=None, ops=(), input_shape_range=(), input_format="ND")
        options = evolve(options, keep_dtype=tuple(labels(*graph.walk()).intersection(options.keep_dtype)))
        return HybridModelBuilder.of(graph, options, Variant()).build()

    def compiled(self, outputs: Sequence[Value], model: HybridModel | None = None) -> list[Any]:
        return _run(
            model or self.build(outputs), {p.name: self.host[value] for value, p in self.inputs.items()}
        )

    def _fault(self, count: int) -> tuple[str, str] | None:
        """The worst of the values that pass from the first `count` nodes to the rest, if one is wrong."""
        needed = {*self.graph.outputs, *(value for node in self.nodes[count:] for value in node.inputs)}
        passing: list[Result] = [v for node in self.nodes[:count] for v in node.outputs if v in needed]
        try:
            found = self.compiled(passing) if passing else []
        except NodeError as error:
            return self.nodes[count - 1].outputs[0].name, f"is not computed: {error}"
        faults = [(*difference(data, self.host[v]), v.name) for data, v in zip(found, passing, strict=True)]
        error_, problem, name = max(faults, default=(0, "", ""))
        return (name, problem) if error_ > self.tolerance else None

    def culprit(self) -> Finding | None:
        sound, faulty = 0, len(self.nodes)
        if (fault := self._fault(faulty)) is None:
            return None
        while faulty - sound > 1:
            middle = (sound + faulty) // 2
            if (found := self._fault(middle)) is None:
                sound = middle
            else:
                faulty, fault = middle, found
        node = self.nodes[faulty - 1]
        return self._inside(node) or Finding(node.origin, (), *fault)

    def _inside(self, node: Node) -> Finding | None:
        """Each execution of a subgraph starts from the host's values, so that errors cannot pile up."""
        built: dict[object, HybridModel] = {}
        for call in self.calls[node]:
            graph, given = call.graph, enumerate(zip(call.graph.parameters, call.arguments, strict=True))
            types = {parameter: _open_type(data, f"input {k}") for k, (parameter, data) in given}
            trial = _Trial(Case(graph, list(call.arguments), types), self.options, self.tolerance)
            key = graph, *(parameter.type for parameter in trial.inputs.values())
            if key not in built:
                built[key] = trial.build(graph.outputs)
            errors = map(difference, trial.compiled(graph.outputs, built[key]), trial.results)
            if max(errors, default=(0, ""))[0] > self.tolerance and (found := trial.culprit()):
                turns = found.iterations if call.iteration is None else (call.iteration, *found.iterations)
                origin = evolve(found.origin, path=(call.label, *found.origin.path))
                return evolve(found, origin=origin, iterations=turns)
        return None
