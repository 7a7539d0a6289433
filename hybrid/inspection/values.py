"""Looks at inner values, by running the graph node by node on NumPy, as it was written."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from attrs import Factory, define, evolve, frozen

from executors.protocol import derive_key
from graph.analysis.text import printable
from graph.errors import OptionError
from graph.ir import Constant, Graph, Node, Origin, Parameter, Result
from graph.lower import interpret
from graph.registry import PYTHON, Operator
from graph.tracer import Tracer
from graph.types import FLOAT64, is_float, type_of
from graph.var import Var
from hybrid.builder import HybridModelBuilder
from hybrid.executor import HybridModelExecutor
from hybrid.inspection.subjects import Subject
from hybrid.options import Options, suggestion

LOOPS = frozenset({"Loop", "While", "Scan", "SequenceMap"})
MAX_FILE_STEM = 80


@frozen(eq=False)
class Step:
    """One execution of a node. `iterations` has a count for each loop around it, outermost first."""

    node: Node
    origin: Origin
    iterations: tuple[int, ...]
    operands: Sequence[Any]
    results: Sequence[Any]


@frozen(eq=False)
class Call:
    """One execution of a subgraph."""

    owner: Node
    graph: Graph
    label: str
    iteration: int | None
    arguments: Sequence[Any]


@frozen(repr=False)
class Finding:
    """A node, the value that is at fault, and what is wrong with it."""

    origin: Origin
    iterations: tuple[int, ...]
    value: str
    problem: str

    @property
    def node(self) -> str:
        return self.origin.name

    def as_dict(self) -> dict[str, Any]:
        place = {"node": self.node, "operator": self.origin.operator, "path": list(self.origin.path)}
        return place | {"iterations": list(self.iterations), "value": self.value, "problem": self.problem}

    def __repr__(self) -> str:
        turn = f" (iteration {', '.join(map(str, self.iterations))})" if self.iterations else ""
        return printable(f"{self.origin}{turn}: {self.value!r} {self.problem}")


@define(eq=False)
class _Watcher(Tracer):
    on_step: Callable[[Step], None] = lambda step: None
    on_call: Callable[[Call], None] = lambda call: None
    options: Options = Factory(Options)
    own: Collection[Node] = ()  # the model's nodes, unlike those of standard functions
    running: list[tuple[Node, dict[object, int]]] = Factory(list)
    iterations: tuple[int, ...] = ()

    def inline(self, graph: Graph, arguments: Sequence[Var], label: str | None = None) -> list[Var]:
        outer = self.iterations
        if self.running and self.draw is not None and graph in self.running[-1][0].subgraphs:
            owner, turns = self.running[-1]
            turns[graph] = turns.get(graph, -1) + 1
            turn = turns[graph] if owner.op in LOOPS and not isinstance(owner.callee, Graph) else None
            self.iterations += () if turn is None else (turn,)
            self.on_call(Call(owner, graph, label or "", turn, [var.known for var in arguments]))
        try:
            return super().inline(graph, arguments, label)
        finally:
            self.iterations = outer

    def _replay(self, node: Node, operands: list[Any]) -> Sequence[Var]:
        if self.draw is None or node not in self.own:  # the body of a loop with no trips is only traced
            return super()._replay(node, operands)
        given = [None if var is None else var.known for var in operands]
        self.running.append((node, {}))
        if node.callee is PYTHON or type(node.callee) is Operator:
            results: Sequence[Var] = [Var(self, Constant.of(data)) for data in self._call(node, given)]
        else:
            results = super()._replay(node, operands)
        self.running.pop()
        self.on_step(Step(node, self.origin, self.iterations, given, [var.known for var in results]))
        return results

    def _call(self, node: Node, given: Sequence[Any]) -> Iterator[Any]:
        """A user's function runs as a model of its own, which awaits it and checks its results."""
        inputs = tuple(
            None if data is None else Parameter(str(k), type_of(data)) for k, data in enumerate(given)
        )
        alone = evolve(node, inputs=inputs)
        alone.outputs = tuple(Result(f"result {k}", v.type, alone) for k, v in enumerate(node.outputs))
        graph = Graph("", [value for value in inputs if value is not None], [alone], alone.outputs)
        ops = {name: call for name, call in self.options.ops if name == node.op}
        executor = HybridModelExecutor(HybridModelBuilder(graph, executor="host", ops=ops).build())
        return iter(executor.run_sync({str(k): d for k, d in enumerate(given) if d is not None}).values())


def watch(graph: Graph, arguments: Sequence[Any], options: Options, **listeners: Any) -> list[Any]:
    """Runs the graph and gives its results. The listeners are `on_step` and `on_call`."""
    keys = map(partial(derive_key, options.seed or 0), count())
    watcher = partial(_Watcher, options=options, own=set(graph.walk()), **listeners)
    return interpret(graph, arguments, keys.__next__, watcher)


def _each_value(
    subject: Subject,
    feeds: Mapping[str, Any],
    names: Sequence[str] | None,
    visit: Callable[[Step, str, Any], None],
) -> None:
    case = subject.case(feeds)
    graph = case.graph
    named = {value: [value.name] for node in graph.walk() for value in node.outputs}
    for name, value in zip(graph.output_names, graph.outputs, strict=True):
        if isinstance(value, Result) and name != value.name:
            named[value].append(name)
    known = {name for aliases in named.values() for name in aliases if name}
    for name in names or ():
        if name not in known:
            raise OptionError(f"no node of the model gives a value {name!r}{suggestion(name, known)}")

    def on_step(step: Step) -> None:
        for value, data in zip(step.node.outputs, step.results, strict=False):
            for name in named[value][-1:] if names is None else set(named[value]).intersection(names):
                visit(step, name, data)

    # A value that no output needs is computed only if it is an output too.
    extra = [v for node in graph.nodes for v in node.outputs if names and not set(named[v]).isdisjoint(names)]
    watch(
        evolve(graph, outputs=[*graph.outputs, *extra]),
        case.arguments,
        subject.options,
        on_step=on_step,
    )


def _listed(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def fetch(
    source: Any, feeds: Mapping[str, Any], names: str | Sequence[str], **options: Any
) -> dict[str, Any]:
    """The named values. One inside a subgraph comes as a list, with an item for each time it was computed."""
    subject = Subject.of(source, options)
    outermost = set(subject.graph.nodes)
    found: dict[str, Any] = {name: [] for name in _listed(names)}
    settled = set()

    def keep(step: Step, name: str, data: Any) -> None:
        copy = data.copy() if isinstance(data, np.ndarray) else data
        if step.node in outermost:
            found[name] = copy
            settled.add(name)
        elif name not in settled:
            found[name].append(copy)

    _each_value(subject, feeds, list(found), keep)
    return found


def dump(
    source: Any,
    feeds: Mapping[str, Any],
    folder: str | os.PathLike[str],
    names: str | Sequence[str] | None = None,
    *,
    text: bool = False,
    **options: Any,
) -> list[dict[str, Any]]:
    """Writes the named values, or all, as .npy or text files. Gives their index, which it also writes."""
    subject, index = Subject.of(source, options), list[dict[str, Any]]()

    def write(step: Step, name: str, data: Any) -> None:
        for item, array in enumerate(data if isinstance(data, list) else [data]):
            if not isinstance(array, np.ndarray):
                continue
            stem = re.sub(r"[^A-Za-z0-9_.-]+", "_", name).strip("_")[:MAX_FILE_STEM]
            path = Path(folder, f"{len(index):05}-{stem}.{'txt' if text else 'npy'}")
            path.parent.mkdir(parents=True, exist_ok=True)
            (_write_text if text else _write_array)(path, array)
            place: dict[str, Any] = {"node": step.origin.name, "iterations": list(step.iterations)}
            place |= {"item": item} if isinstance(data, list) else {}
            index.append({"file": path.name, "value": name, **place, "type": str(type_of(array))})

    _each_value(subject, feeds, None if names is None else _listed(names), write)
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, "index.json").write_text(json.dumps(index, indent=1), encoding="utf-8")
    return index


def _plain(array: Any) -> Any:
    """In a dtype that NumPy reads back without pickles or `ml_dtypes`."""
    if array.dtype.hasobject:
        return array.astype(str)
    return (
        array
        if array.dtype.isbuiltin == 1
        else array.astype(np.float32 if is_float(array.dtype) else np.int8)
    )


def _write_array(path: Path, array: Any) -> None:
    np.save(path, _plain(array))


def _write_text(path: Path, array: Any) -> None:
    """A line for each row of the last axis, as `np.loadtxt` reads them."""
    rows = _plain(array).reshape(-1, array.shape[-1] if array.ndim else 1) if array.size else []
    with path.open("w", encoding="utf-8") as file:
        file.write(f"# {type_of(array)}\n")
        file.writelines(" ".join(printable(str(item)) for item in row) + "\n" for row in rows)


class _Found(Exception):
    """Ends a run early."""


def _floats(values: Sequence[Any]) -> Iterator[Any]:
    for data in values:
        for array in data if isinstance(data, list) else [data]:
            if isinstance(array, np.ndarray) and (is_float(array.dtype) or array.dtype.kind == "c"):
                yield array


def _extent(array: Any) -> str:
    if array.dtype.kind == "c" or not array.size:
        return str(type_of(array))
    wide = array.astype(FLOAT64)
    return f"{type_of(array)} " + (
        "with NaN" if np.isnan(wide).any() else f"from {wide.min():.4g} to {wide.max():.4g}"
    )


def first_nan(
    source: Any, feeds: Mapping[str, Any], *, infinite: bool = False, **options: Any
) -> Finding | None:
    """The first node that gives NaN, or with `infinite` an infinity either. None if there is none."""
    subject = Subject.of(source, options)

    def on_step(step: Step) -> None:
        for value, data in zip(step.node.outputs, step.results, strict=False):
            for array in _floats([data]):
                if (bad := ~np.isfinite(array) if infinite else np.isnan(array)).any():
                    place = [int(k) for k in np.unravel_index(bad.argmax(), bad.shape)]
                    what = (
                        f"{'is not finite' if infinite else 'is NaN'} in {bad.sum()} of {bad.size} elements"
                    )
                    given = "; ".join(map(_extent, _floats(step.operands))) or "no floats"
                    problem = f"{what}, first at {place}. The node was given {given}"
                    raise _Found(Finding(step.origin, step.iterations, value.name, problem))

    case = subject.case(feeds)
    try:
        watch(case.graph, case.arguments, subject.options, on_step=on_step)
    except _Found as found:
        finding: Finding = found.args[0]
        return finding
    return None
