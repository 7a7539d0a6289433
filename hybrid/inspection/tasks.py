"""The tasks of a plan as a networkx graph."""

from __future__ import annotations

from typing import TYPE_CHECKING

from graph.analysis.text import printable
from hybrid.model import HybridModel, Plan

if TYPE_CHECKING:
    import networkx as nx

Key = int | str


def task_graph(model: HybridModel, nested: bool) -> nx.DiGraph[Key]:
    """With `nested`, the tasks of a subgraph lie between what its owner awaits and the owner."""
    import networkx as nx  # slow to import

    graph: nx.DiGraph[Key] = nx.DiGraph(name=printable(model.name))

    def add(plan: Plan, prefix: str, awaited: list[Key]) -> list[Key]:
        """Gives the tasks that nothing in the plan awaits."""
        keys: list[Key] = [f"{prefix}{k}" if prefix else k for k in range(len(plan.tasks))]
        for number, partition in enumerate(plan.partitions):
            for position in partition.tasks:
                task, key = plan.tasks[position], keys[position]
                graph.add_node(
                    key,
                    executor=task.executor,
                    description=printable(task.description),
                    partition=number,
                    kind=partition.kind,
                    reason=printable(partition.reason),
                    nodes="\n".join(printable(str(plan.nodes[node].origin)) for node in task.nodes),
                )
                earlier = [keys[k] for k in task.after] or awaited
                graph.add_edges_from((source, key) for source in earlier)
                for label, inner in task.work.plans.items() if nested else ():
                    graph.add_edges_from((last, key) for last in add(inner, f"{key}/{label}/", earlier))
        followed = {k for task in plan.tasks for k in task.after}
        return [key for k, key in enumerate(keys) if k not in followed]

    add(model.plan, "", [])
    return graph
