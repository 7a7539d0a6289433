"""Runs one node at a time on NumPy. It takes whatever no other executor does."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import count
from typing import Any

import numpy as np
from attrs import define, field, frozen

from executors.budget import Budget
from executors.deferred import reads_unknown
from executors.protocol import Binding, Linker, Piece, Planner, Task, TaskContext, Work, is_tiny
from graph import dims
from graph.dims import Dim, Symbol
from graph.errors import NodeError
from graph.ir import Graph, Node, Origin
from graph.lower import interpret
from graph.registry import KERNEL_ERRORS, Primitive
from graph.tracer import FORCE_INFERENCE, Tracer, run_kernel
from graph.types import Array, TensorType, Type
from graph.var import Var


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
        tensors = (value.type for value in node.outputs if isinstance(value.type, TensorType))
        sized = [type_ for type_ in tensors if dims.symbols_in(type_.shape).isdisjoint(node.binds)]
        written = sum(dims.product(type_.shape) for type_ in sized)
        itemsize = max((type_.dtype.itemsize for type_ in sized), default=0)
        symbolic = tuple(key for key, value in node.attributes.items() if dims.symbols_in(value))
        return Kernel(
            node.callee, node.attributes, symbolic, written, itemsize, Binding.of(node), node.origin
        )


def _empty(type_: Type, sizes: dict[Symbol, int]) -> Array:
    assert isinstance(type_, TensorType)
    empty: Array = np.empty(dims.evaluate(type_.shape, sizes), type_.dtype)
    return empty


@frozen(eq=False)
class Kernel(Work, Task):
    """A primitive, whose result types the build has worked out."""

    op: Primitive
    attributes: dict[str, Any]
    symbolic: tuple[str, ...]  # the attributes that hold dimensions
    written: Dim  # elements, of the results whose sizes are known beforehand
    itemsize: int
    results: Binding
    origin: Origin

    def link(self, linker: Linker) -> Task:
        return self

    def waits(self, context: TaskContext) -> bool:
        return not is_tiny(context.inputs, dims.evaluate(self.written, context.sizes))

    @property
    def _is_sized(self) -> bool:
        return not self.results.symbols and all(isinstance(t, TensorType) for t in self.results.types)

    async def run(self, context: TaskContext) -> Sequence[Any]:
        attributes = self.attributes | {
            key: dims.evaluate(self.attributes[key], context.sizes) for key in self.symbolic
        }
        if self.op.effect:
            attributes["key"] = context.random_key()
        budget, written = context.run.budget, dims.evaluate(self.written, context.sizes)
        try:
            budget.admit(size := written * self.itemsize)
            if not written and self._is_sized:  # NumPy would still visit each of any number of empty rows
                outputs = tuple(_empty(type_, context.sizes) for type_ in self.results.types)
            elif context.run.blocking or is_tiny(context.inputs, written):
                outputs = budget.enforce(run_kernel, self.op, context.inputs, attributes)
            else:
                with budget.claim(size):  # other nodes may start meanwhile
                    work = partial(budget.enforce, run_kernel, self.op, context.inputs, attributes)
                    outputs = await context.run.offload(work)
        except (TypeError, *KERNEL_ERRORS) as error:  # the former for a dtype that ONNX does not allow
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
        budget = context.run.budget
        work = partial(interpret, self.graph, arguments, keys.__next__, partial(_Budgeted, budget=budget))
        return await context.run.offload(partial(budget.enforce, work))


@define(eq=False)
class _Budgeted(Tracer):
    """An interpreter that keeps to a run's memory."""

    budget: Budget = field(kw_only=True)

    def _folds(
        self, op: Primitive, operands: list[Any], attributes: dict[str, Any], types: Sequence[Type]
    ) -> bool:
        sizes = (dims.product(t.shape) * t.dtype.itemsize for t in types if isinstance(t, TensorType))
        self.budget.admit(sum(size for size in sizes if isinstance(size, int)))
        return super()._folds(op, operands, attributes, types)

    def _primitive(self, op: Primitive, operands: list[Any], attributes: dict[str, Any]) -> Sequence[Var]:
        results = super()._primitive(op, operands, attributes)
        self.budget.watch(var.known for var in results)
        return results
