"""Runs the collectives of a graph on MPI. Building a plan needs no MPI, and nothing here imports it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from attrs import frozen

from executors.protocol import Linker, Piece, Planner, Task, TaskContext, Work
from graph.errors import NodeError
from graph.groups import COLLECTIVES
from graph.ir import Node, Origin


class CollectiveExecutor:
    name = "collective"
    fuses = False

    def accepts(self, node: Node) -> bool:
        return node.op in COLLECTIVES

    def prepare(self, piece: Piece, planner: Planner) -> Work:
        (node,) = piece.nodes
        return Collective(node.op, node.attributes, node.origin)


@frozen(eq=False)
class Collective(Work, Task):
    op: str
    attributes: dict[str, Any]
    origin: Origin

    def link(self, linker: Linker) -> Task:
        return self

    async def run(self, context: TaskContext) -> Sequence[Any]:
        run, (x,) = context.run, context.inputs
        if run.session is None:
            raise NodeError(f"{self.origin}: a collective runs only in a loaded network")
        exchange = await run.session.exchange()
        try:
            # MPI copies and reduces on the thread that waits, which therefore is never the loop's.
            return [await run.offload(partial(exchange.perform, self.op, x, self.attributes))]
        except NodeError as error:
            raise NodeError(f"{self.origin}: {error}") from None
