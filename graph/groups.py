"""Parallel groups: the nodes of one run one after another, in the order written.

All collectives are in one group, which gives them the same order on every rank.
"""

from __future__ import annotations

from collections.abc import Sequence

from graph.ir import Graph, Node
from graph.python import python_ops

ALL_REDUCE, ALL_GATHER = "hybrid::AllReduce", "hybrid::AllGather"
REDUCE_SCATTER, BROADCAST = "hybrid::ReduceScatter", "hybrid::Broadcast"
SEND, RECV = "hybrid::Send", "hybrid::Recv"
COLLECTIVES = frozenset((ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, BROADCAST, SEND, RECV))
COLLECTIVE_GROUP = "collectives"


def communicates(nodes: Sequence[Node]) -> bool:
    """Whether a collective is among the nodes or in their subgraphs."""
    return any(node.op in COLLECTIVES for node in Graph("", (), nodes, ()).walk())


def is_repeatable(nodes: Sequence[Node]) -> bool:
    """Whether the nodes can start over without a Python function or another rank noticing."""
    return not python_ops(nodes) and not communicates(nodes)


def groups_of(node: Node) -> set[str]:
    """Control flow is a member of the groups of its contents."""
    named = {call.group for call in python_ops([node]) if call.group is not None}
    return named | {COLLECTIVE_GROUP} if communicates([node]) else named
