"""Runs one node at a time on NumPy. It takes whatever no other executor does."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import count
from typing import Any

from attrs import frozen

from executors.deferred import reads_unknown
from executors.protocol import Binding, Linker, Piece, Planner, Task, TaskContext, Work, is_tiny
from graph import dims
from graph.dims import Dim
from graph.errors import NodeError
from graph.ir import Graph, Node, Origin
from graph.lower import interpret
from graph.registry import KERNEL_ERRORS, Primitive
from graph.tracer import FORCE_INFERENCE, run_kernel
from graph.types import TensorType


class HostExecutor:
    name = "host"
    fuses = False

    def accepts(self, node: Node) -> bool:
        return True

    def prepare(self, piece: Piece, planner: Planner) -> Work:
        (node,) = piece.nodes
        kept_whole = FORCE_INFERENCE in node.attributes or reads_unknown(node)
        if kept_whole or not isinstance(node.callee, Primitive):
            distinct = list(dict.fromkeys(value for value in piece.inputs if value is not None))
            return Expansion(piece.close(), tuple(map(piece.inputs.index, distinct)))
        sizes = (dims.product(v.type.shape) for v in node.outputs if isinstance(v.type, TensorType))
        written = sum(size for size in sizes if dims.symbols_in(size).isdisjoint(node.binds))
        symbolic = tuple(key for key, value in node.attributes.items() if dims.symbols_in(value))
        return Kernel(node.callee, node.attributes, symbolic, written, Binding.of(node), node.origin)


@frozen(eq=False)
class Kernel(Work, Task):
    """A primitive, whose result types the build has worked out."""

    op: Primitive
    attributes: dict[str, Any]
    symbolic: tuple[str, ...]  # the attributes that hold dimensions
    written: Dim
    results: Binding
    origin: Origin

    def link(self, linker: Linker) -> Task:
        return self

    def waits(self, context: TaskContext) -> bool:
        return not is_tiny(context.inputs, dims.evaluate(self.written, context.sizes))

    async def run(self, context: TaskContext) -> Sequence[Any]:
        attributes = self.attributes | {
            key: dims.evaluate(self.attributes[key], context.sizes) for key in self.symbolic
        }
        if self.op.effect:
            attributes["key"] = context.random_key()
        try:
            if context.run.blocking or not self.waits(context):
                outputs = run_kernel(self.op, context.inputs, attributes)
            else:
                outputs = await context.run.offload(partial(run_kernel, self.op, context.inputs, attributes))
        except KERNEL_ERRORS as error:
            raise NodeError(f"{self.origin}: {error}") from error
        self.results.apply(outputs, context.sizes)
        return outputs


@frozen(eq=False)
class Expansion(Work, Task):
    """An operator that can be expanded only over its operands' values, and so is in every run."""

    graph: Graph
    operands: tuple[int, ...]  # the input behind each parameter

    def link(self, linker: Linker) -> Task:
        return self

    async def run(self, context: TaskContext) -> Sequence[Any]:
        arguments = [context.inputs[index] for index in self.operands]
        keys = map(context.random_key, count())
        return await context.run.offload(partial(interpret, self.graph, arguments, keys.__next__))
