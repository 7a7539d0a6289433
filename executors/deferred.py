"""Runs what follows a value of unknown rank, by building it on first sight of each rank and dtype."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from functools import partial
from typing import Any

from attrs import Factory, define, evolve, frozen

from executors.protocol import Linker, Piece, Planner, Subgraph, Task, TaskContext, Work
from graph.dims import Symbol
from graph.errors import GuardFailure, ModelError, NodeError
from graph.groups import is_repeatable
from graph.ir import Graph, Node
from graph.registry import Composite, Primitive
from graph.types import TensorType, Type, UnknownType, symbols_of, type_of

MAX_VARIANTS = 16


def reads_unknown(node: Node) -> bool:
    """Whether a node was left unlowered because the rank of an operand is unknown."""
    unknown = (isinstance(value.type, UnknownType) for value in node.inputs if value is not None)
    return isinstance(node.callee, Composite | Primitive) and any(unknown)


class DeferredExecutor:
    name = "deferred"
    fuses = True

    def accepts(self, node: Node) -> bool:
        return reads_unknown(node)

    def prepare(self, piece: Piece, planner: Planner) -> Work:
        return Deferred(piece.close())


@frozen(eq=False)
class Deferred(Work):
    graph: Graph

    def link(self, linker: Linker) -> Task:
        unknown = [k for k, p in enumerate(self.graph.parameters) if isinstance(p.type, UnknownType)]
        return _DeferredTask(self.graph, unknown, linker, is_repeatable(self.graph.nodes))


def _kind(data: Any) -> object:
    return (data.dtype, data.ndim) if hasattr(data, "ndim") else type_of(data)


@define(eq=False)
class _DeferredTask(Task):
    graph: Graph
    unknown: list[int]
    linker: Linker
    may_restart: bool  # a failed guard starts it over, which must not repeat a call or a collective
    variants: dict[object, Subgraph] = Factory(dict)
    building: threading.Lock = Factory(threading.Lock)

    async def run(self, context: TaskContext) -> Sequence[Any]:
        try:
            return await self._run(context, optimistic=self.may_restart)
        except GuardFailure:
            return await self._run(context, optimistic=False)

    async def _run(self, context: TaskContext, optimistic: bool) -> Sequence[Any]:
        key = optimistic, *(_kind(context.inputs[k]) for k in self.unknown)
        variant = self.variants.get(key)
        if variant is None:
            build = partial(self._build, key, context.inputs, optimistic)
            variant = await context.run.offload(build, abandon=True)
        return await variant.call(context.inputs, context)

    def _build(self, key: object, inputs: Sequence[Any], optimistic: bool) -> Subgraph:
        types = [parameter.type for parameter in self.graph.parameters]
        bound = frozenset[Symbol]().union(*map(symbols_of, types))
        prefix = "?"
        while any(symbol.name.startswith(prefix) for symbol in bound):
            prefix += "?"
        for k in self.unknown:
            types[k] = _of_any_size(type_of(inputs[k]), f"{prefix}{k}")
        with self.building:
            if key not in self.variants:
                try:
                    variant = self.linker.specialize(self.graph, types, bound, prefix, optimistic)
                except ModelError as error:
                    raise NodeError(str(error)) from error
                if len(self.variants) >= MAX_VARIANTS:
                    del self.variants[next(iter(self.variants))]
                self.variants[key] = variant
            return self.variants[key]

    def close(self) -> None:
        for variant in list(self.variants.values()):
            variant.close()


def _of_any_size(type_: Type, name: str) -> Type:
    if not isinstance(type_, TensorType):
        return type_
    return evolve(type_, shape=[Symbol(f"{name}[{axis}]") for axis in range(len(type_.shape))])
