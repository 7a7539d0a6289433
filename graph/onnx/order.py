"""Which names a node reads, and an order in which the nodes of a graph can run."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Iterator, Sequence

import onnx

from graph.errors import ModelError


def graphs_in(attributes: Iterable[onnx.AttributeProto]) -> Iterator[onnx.GraphProto]:
    for attribute in attributes:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def captured_names(node: onnx.NodeProto) -> list[str]:
    """The names that the subgraphs of a node take from the scopes around it."""
    found: dict[str, None] = {}
    for graph in graphs_in(node.attribute):
        own = {"", *(item.name for item in (*graph.input, *graph.initializer))}
        own.update(tensor.values.name for tensor in graph.sparse_initializer)
        own.update(name for inner in graph.node for name in inner.output)
        used = [name for inner in graph.node for name in (*inner.input, *captured_names(inner))]
        used += [value.name for value in graph.output]
        found.update(dict.fromkeys(name for name in used if name not in own))
    return list(found)


def in_running_order(nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """The nodes with each after those that it reads, and otherwise as they were."""
    producers = {name: k for k, node in enumerate(nodes) for name in node.output if name}
    readers: list[list[int]] = [[] for _ in nodes]
    waiting = []
    for k, node in enumerate(nodes):
        needs = {producers[name] for name in (*node.input, *captured_names(node)) if name in producers}
        waiting.append(len(needs))
        for producer in needs:
            readers[producer].append(k)
    ready = [k for k, count in enumerate(waiting) if not count]
    ordered = []
    while ready:
        k = heapq.heappop(ready)
        ordered.append(nodes[k])
        for reader in readers[k]:
            waiting[reader] -= 1
            if not waiting[reader]:
                heapq.heappush(ready, reader)
    if len(ordered) < len(nodes):
        stuck = [name for node, count in zip(nodes, waiting, strict=True) if count for name in node.output]
        raise ModelError(f"the graph has a cycle, which keeps {stuck[:5]} from being computed")
    return ordered
