"""Cuts a lowered graph into partitions, in time linear in its size.

A node's *stage* counts the changes of executor on the longest path to it. Connected nodes of one
stage and executor form a partition. Every edge between partitions then leads to a later stage, so
there are no cycles, and no node waits for a later stage than it must. Three refinements keep native
regions few and large: light nodes move down to their readers, light regions that wait for the same
nodes merge, and a fragment that is cheaper on the host goes there.
"""

from __future__ import annotations

from collections.abc import Sequence

from graph import dims
from graph.dims import Symbol
from graph.groups import groups_of
from graph.ir import Graph, Node, Result
from graph.types import TensorType

NATIVE, HOST, CUDA = "native", "host", "cuda"
COMPILED = (NATIVE, CUDA)  # a plan has at most one of them
ON_GPU = (CUDA, "cupy")

# Work that is worth overlapping with other tasks, and whose readers fuse into it.
HEAVY = frozenset({"matmul", "matmul_integer", "matmul_coded", "conv", "pool", "case", "loop"})
# On the host these cost the same at every size.
FREE = frozenset({"sizes", "bind", "reshape"})
# A region of fewer nodes than this, each free or with few elements, is not worth compiling.
MIN_REGION_NODES = 4
FEW_ELEMENTS = 256


def predecessors(graph: Graph) -> list[list[int]]:
    """For each node, those whose values or symbols it needs, and the member before it in each group.

    Control flow is a member of the parallel groups of its contents.
    """
    position = {node: k for k, node in enumerate(graph.nodes)}
    binder: dict[Symbol, int] = {symbol: k for node, k in position.items() for symbol in node.binds}
    found = []
    latest: dict[str, int] = {}
    for k, node in enumerate(graph.nodes):
        needed = {position[value.node] for value in node.inputs if isinstance(value, Result)}
        if binder:
            needed.update(binder[symbol] for symbol in node.free_symbols if symbol in binder)
        for group in groups_of(node):
            if group in latest:
                needed.add(latest[group])
            latest[group] = k
        found.append(sorted(needed))
    return found


def partition(
    nodes: Sequence[Node], before: Sequence[Sequence[int]], executors: Sequence[str]
) -> list[tuple[str, list[int]]]:
    """The executor and the nodes of each partition, in an order that can run."""
    groups = _group(nodes, before, executors)
    demoted = list(executors)
    for members in groups:
        if executors[members[0]] in COMPILED and _is_trivial([nodes[k] for k in members]):
            for k in members:
                demoted[k] = HOST
    if demoted != list(executors):
        groups = _group(nodes, before, demoted)
    return [(demoted[members[0]], members) for members in groups]


def _is_trivial(nodes: Sequence[Node]) -> bool:
    def is_cheap(node: Node) -> bool:
        types = (value.type for value in (*node.inputs, *node.outputs) if value is not None)
        sizes = (dims.product(type_.shape) for type_ in types if isinstance(type_, TensorType))
        small = all(dims.bounds(size)[1] <= FEW_ELEMENTS for size in sizes)
        return node.op in FREE or (small and not node.subgraphs)

    return len(nodes) < MIN_REGION_NODES and all(map(is_cheap, nodes))


def _stages(nodes: Sequence[Node], before: Sequence[Sequence[int]], executors: Sequence[str]) -> list[int]:
    stages: list[int] = []
    anchored: list[bool] = []
    for k, node in enumerate(nodes):
        stage = max((stages[p] + (executors[p] != executors[k]) for p in before[k]), default=0)
        follows_heavy = any(anchored[p] and stages[p] == stage for p in before[k])
        stages.append(stage)
        anchored.append(executors[k] not in COMPILED or node.op in HEAVY or follows_heavy)
    latest: dict[int, int] = {}
    for k in reversed(range(len(nodes))):
        if not anchored[k]:
            stages[k] = latest.get(k, stages[k])
        for p in before[k]:
            bound = stages[k] - (executors[p] != executors[k])
            latest[p] = min(bound, latest.get(p, bound))
    return stages


def _group(
    nodes: Sequence[Node], before: Sequence[Sequence[int]], executors: Sequence[str]
) -> list[list[int]]:
    stages = _stages(nodes, before, executors)
    leaders = list(range(len(nodes)))

    def leader(k: int) -> int:
        while leaders[k] != k:
            leaders[k] = leaders[leaders[k]]
            k = leaders[k]
        return k

    for k, needed in enumerate(before):
        for p in needed:
            if stages[p] == stages[k]:
                leaders[leader(k)] = leader(p)
    components: dict[int, list[int]] = {}
    for k in range(len(nodes)):
        components.setdefault(leader(k), []).append(k)
    groups: dict[object, list[int]] = {}
    for key, members in components.items():
        stage = stages[key]
        if executors[key] in COMPILED and not any(nodes[k].op in HEAVY for k in members):
            awaited = frozenset(p for k in members for p in before[k] if stages[p] < stage)
            groups.setdefault((stage, awaited), []).extend(members)
        else:
            groups[key] = members
    return sorted(map(sorted, groups.values()), key=lambda members: (stages[members[0]], members[0]))
