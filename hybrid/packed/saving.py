"""Writes models to a packed file."""

from __future__ import annotations

import os
import warnings
from collections import defaultdict
from collections.abc import Mapping
from itertools import filterfalse
from typing import Any

from attrs import frozen

from graph.errors import ModelError, OptionError
from graph.ir import Graph
from hybrid.model import Plan
from hybrid.options import Options, positive, suggestion
from hybrid.packed.container import Writer, replacing
from hybrid.packed.decoding import Decoder, named_tensors
from hybrid.packed.encoding import Encoder, is_gradient_marker
from hybrid.packed.fields import to_json, well_formed
from hybrid.packed.keys import Key, fetch
from hybrid.packed.weights import Encode, WeightWriter

_TASK_KINDS = dict.fromkeys(("native", "host", "deferred", "cuda", "cupy"), "kernel") | {
    "collective": "collective"
}


@frozen(eq=False)
class Entry:
    """A model to save. It has no plan if it was never built."""

    graph: Graph
    options: Options
    plan: Plan | None = None


@frozen
class SavedGraph:
    """`operators` counts all that gives a value: nodes, inputs and constants. `parameters` are named weights."""

    operators: int
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    parameters: tuple[str, ...]


@frozen
class Saved:
    """What `save` wrote. The weights take `weight_bytes` in memory, and `stored_weight_bytes` in the file."""

    graphs: dict[str, SavedGraph]
    file_bytes: int
    weight_bytes: int
    stored_weight_bytes: int


def _task_index(graph: Graph, plan: Plan) -> list[dict[str, Any]]:
    """A node of a subgraph or of a called graph counts as the node of the main graph around it."""
    positions: defaultdict[str, list[int]] = defaultdict(list)
    for position, node in enumerate(filterfalse(is_gradient_marker, graph.nodes)):
        label = (
            f"call {node.origin.name or node.op!r}" if isinstance(node.callee, Graph) else str(node.origin)
        )
        positions[label].append(position)
    labels = [info.origin.path[0] if info.origin.path else str(info.origin) for info in plan.nodes]
    return [
        {
            "kind": _TASK_KINDS.get(task.executor, "other"),
            "nodes": sorted({k for n in task.nodes for k in positions[labels[n]]}),
        }
        for task in plan.tasks
    ]


def _compressed_nodes(entry: Entry) -> frozenset[str] | None:
    if entry.options.enable_compress_weight:
        return None
    wanted = frozenset(entry.options.compress_weight_conf or ())
    known = {node.origin.name for node in entry.graph.walk()} if wanted else set()
    for name in sorted(wanted - known):
        warnings.warn(
            f"compress_weight_conf: there is no node {name!r}{suggestion(name, known)}", stacklevel=4
        )
    return wanted


def _summary(graph: Graph, document: Mapping[str, Any]) -> SavedGraph:
    state = len(document["variables"])
    inputs = graph.parameters[: len(graph.parameters) - state]
    return SavedGraph(
        sum(len(part[key]) for part in document["graphs"] for key in ("constants", "nodes"))
        + len(graph.parameters),
        tuple(parameter.name for parameter in inputs if parameter.default is None),
        graph.output_names[: len(graph.outputs) - state],
        tuple(dict(named_tensors(document))),
    )


def write(
    entries: Mapping[str, Entry],
    path: str | os.PathLike[str],
    key: Key | None,
    metadata: Mapping[str, Any] | None,
    fusion_size: int | None,
    keep_priority: bool,
    encode: Encode | None,
) -> Saved:
    if not entries or not all(isinstance(name, str) for name in entries):
        raise ModelError("the graphs to save must be one or more, with strings for names")
    try:
        kept = dict(
            next(iter(entries.values())).graph.metadata.get("user", {}) if metadata is None else metadata
        )
        to_json(kept)
    except (TypeError, ValueError) as error:
        raise OptionError(f"metadata must be a dict that JSON can hold: {error}") from None
    secret = None if key is None else fetch(key)
    weights = WeightWriter(None if fusion_size is None else positive("fusion_size", fusion_size), encode)
    documents = {}
    for name, entry in entries.items():
        document = Encoder(weights, _compressed_nodes(entry), keep_priority).model(entry.graph)
        if entry.plan is not None and entry.plan.tasks:
            document["tasks"] = _task_index(entry.graph, entry.plan)
        with well_formed(f"graph {name!r}"):  # never save what cannot be opened
            Decoder(weights.array, entry.options.limits).model(document)
        documents[name] = {"name": name} | document
        weights.group += 1
    with replacing(path) as file:
        writer = Writer(file, secret)
        models = [
            {"name": name, "options": entry.options.saved(), "block": writer.add_json(documents[name])}
            for name, entry in entries.items()
        ]
        tables = weights.write(writer)
        size = writer.finish({"models": models, "weights": writer.add_json(tables), "metadata": kept})
    return Saved(
        {name: _summary(entry.graph, documents[name]) for name, entry in entries.items()},
        size,
        sum(chunk["size"] for chunk in tables["chunks"]),
        weights.stored_bytes,
    )
