"""Runs `case` and `loop` through the scheduler, for those whose subgraphs are not wholly native."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from attrs import frozen

from executors.budget import Blame
from executors.protocol import Binding, Linker, Piece, Planner, Subgraph, Task, TaskContext, Work
from graph.allowance import ARRAY_OBJECT
from graph.dims import Symbol, evaluate
from graph.errors import NodeError
from graph.ir import Node, Origin
from graph.registry import CASE, LOOP
from graph.types import FLOAT32, INT64, Array, TensorType, Type

_ITERATIONS = re.compile(r"(.*?)(?: \(iteration ([\d, ]+)\))?", re.DOTALL)


class ControlExecutor:
    name = "control"
    fuses = False

    def accepts(self, node: Node) -> bool:
        return node.callee in (CASE, LOOP)

    def prepare(self, piece: Piece, planner: Planner) -> Work:
        (node,) = piece.nodes
        plans = tuple(map(planner.plan, node.subgraphs))
        if node.callee is CASE:
            return Case(plans, Binding.of(node))
        return Loop(plans[0], node.attributes["carried"], Binding.of(node), node.origin)


@frozen(eq=False)
class Case(Work):
    branches: tuple[Any, ...]
    results: Binding

    @property
    def plans(self) -> dict[str, Any]:
        return {f"branch {k}": plan for k, plan in enumerate(self.branches)}

    def link(self, linker: Linker) -> Task:
        return _CaseTask(tuple(map(linker.link, self.branches)), self.results)


@frozen(eq=False)
class _CaseTask(Task):
    branches: tuple[Subgraph, ...]
    results: Binding

    async def run(self, context: TaskContext) -> Sequence[Any]:
        index, *captures = context.inputs
        branch = self.branches[int(index) if 0 <= index < len(self.branches) else -1]
        outputs = await branch.call(captures, context)
        self.results.apply(outputs, context.sizes)
        return outputs

    def close(self) -> None:
        for branch in self.branches:
            branch.close()


@frozen(eq=False)
class Loop(Work):
    body: Any
    carried: int
    results: Binding
    origin: Origin

    @property
    def plans(self) -> dict[str, Any]:
        return {"body": self.body}

    def link(self, linker: Linker) -> Task:
        return _LoopTask(self, linker.link(self.body))


@frozen(eq=False)
class _LoopTask(Task):
    loop: Loop
    body: Subgraph

    async def run(self, context: TaskContext) -> Sequence[Any]:
        count, results = self.loop.carried, self.loop.results
        limit, go, *operands = context.inputs
        carried, captures = operands[:count], operands[count:]
        columns: list[list[Array]] = [[] for _ in results.types[count:]]
        scanned, blame = 0, Blame(self.loop.origin)
        for turn in range(int(limit)):
            try:
                if not self._holds(go):
                    break
                go, *outputs = await self.body.call(
                    [np.array(turn, INT64), *carried, *captures], context, turn
                )
                carried = outputs[:count]
                for column, row in zip(columns, outputs[count:], strict=True):
                    self._append(column, row)
                    scanned += row.nbytes + ARRAY_OBJECT
                    with blame:  # stacking the rows will take as much again
                        context.run.budget.admit(scanned)
            except NodeError as error:
                _name_iteration(error, turn)
                raise
            if context.run.overdue:
                await context.run.pause()
        for column, type_ in zip(columns, results.types[count:], strict=True):
            if column:
                with blame:
                    carried.append(await context.run.compute(partial(np.stack, column), column))
            else:
                carried.append(self._empty(type_, context.sizes))
        results.apply(carried, context.sizes)
        return carried

    def _holds(self, go: Array) -> bool:
        if go.size != 1:
            problem = f"the condition must have one element, but has shape {list(go.shape)}"
            raise NodeError(f"{self.loop.origin}: {problem}")
        return bool(go.item())

    def _append(self, column: list[Array], row: Array) -> None:
        if column and row.shape != column[0].shape:
            problem = f"a scanned output changes shape from {list(column[0].shape)} to {list(row.shape)}"
            raise NodeError(f"{self.loop.origin}: {problem}")
        column.append(row)

    def _empty(self, type_: Type, sizes: dict[Symbol, int]) -> Array:
        if not isinstance(type_, TensorType):
            return np.empty(0, getattr(type_, "dtype", None) or FLOAT32)
        # Carried results bind symbols of their own, which no scanned type mentions.
        empty: Array = np.empty(
            evaluate(type_.shape, sizes | dict.fromkeys(self.loop.results.symbols, 0)), type_.dtype
        )
        return empty

    def close(self) -> None:
        self.body.close()


def _name_iteration(error: NodeError, turn: int) -> None:
    """Ends the message with the iterations of all the loops around the node, outermost first."""
    match = _ITERATIONS.fullmatch(str(error))
    assert match is not None
    problem, inner = match.groups()
    error.args = (f"{problem} (iteration {turn}{f', {inner}' if inner else ''})",)
