"""A model's plan, as text for people."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator

from graph.analysis.text import counted, printable
from hybrid.model import Dependency, HybridModel, Plan

MAX_LISTED = 8
_NEEDS = {
    Dependency.CONST_VALUE: "sizes from input values",
    Dependency.SHAPE_RANGE: "sizes from data, within a bound",
    Dependency.COMPUTE: "sizes known once run",
}


def _tally(items: Iterable[str], separator: str = ", ") -> str:
    counts = Counter(items).most_common()
    shown = [f"{item} x{count}" if count > 1 else item for item, count in counts[:MAX_LISTED]]
    rest = sum(count for _, count in counts[MAX_LISTED:])
    return separator.join([*shown, f"and {rest} more"] if rest else shown)


def plan_lines(plan: Plan) -> Iterator[str]:
    for number, partition in enumerate(plan.partitions):
        nodes = [plan.nodes[k] for k in partition.nodes]
        tasks = [plan.tasks[k] for k in partition.tasks]
        size = f"{counted(len(nodes), 'node')} in {counted(len(tasks), 'task')}"
        yield f"partition {number}: {partition.executor}, {partition.kind}, {size} ({partition.reason})"
        yield f"  nodes: {_tally(info.origin.operator for info in nodes)}"
        for dependency, label in _NEEDS.items():
            if needy := [info.origin.operator for info in nodes if info.dependency == dependency]:
                yield f"  {label}: {_tally(needy)}"
        for task in tasks:
            if task.work.kernels:
                yield f"  {counted(len(task.work.kernels), 'kernel')}: {_tally(task.work.kernels, '; ')}"
            if any(copies := task.work.copies):
                yield "  copies: {} to the GPU, {} to the host".format(*copies)
            if blocks := task.work.blocks:
                yield f"  memory: {counted(len(blocks), 'reusable block')}"
            for label, nested in task.work.plans.items():
                yield f"  {label} of {plan.nodes[task.nodes[0]].origin}:"
                yield from (f"    {line}" for line in plan_lines(nested))


def describe_model(model: HybridModel) -> str:
    lines = [f"input {spec}" for spec in model.inputs.values() if not spec.has_default]
    lines += [f"variable {state.input}" for state in model.variables]
    lines += [f"output {name}: {type_}" for name, type_ in model.outputs.items()]
    return "\n  ".join(map(printable, [f"model {model.name}", *lines, *plan_lines(model.plan)]))
