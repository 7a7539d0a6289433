"""Puts `executors.native` behind the node-executor protocol.

A native region has no free symbols. Those that no input's shape shows are passed in as int64
scalars, and those that later tasks read come back as one more output.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from attrs import evolve, frozen

from executors import native
from executors.budget import Blame, Budget
from executors.protocol import Linker, Piece, Planner, Task, TaskContext, Work
from graph.dims import Dim, Symbol
from graph.errors import NodeError
from graph.ir import Graph, Node, Parameter, Result, Value
from graph.registry import operator
from graph.types import INT64, UINT64, TensorType

if TYPE_CHECKING:
    from executors.native.region import Region


def _node(op: str, inputs: tuple[Value, ...], result: TensorType, **attributes: Any) -> Node:
    node = Node(operator(op), inputs, attributes)
    node.outputs = (Result("", result, node),)
    return node


class CompiledExecutor:
    name = "native"
    fuses = True

    def __init__(self, *, fuse: bool, reuse_memory: bool) -> None:
        self.switches = native.Switches(fuse, reuse_memory)

    def accepts(self, node: Node) -> bool:
        return native.accepts(node)

    def passes(self, value: Value) -> bool:
        """Whether a region can take or give this value."""
        type_ = value.type
        return isinstance(type_, TensorType) and self.accepts(
            _node("reshape", (value,), type_, shape=type_.shape)
        )

    def prepare(self, piece: Piece, planner: Planner) -> Work:
        graph = evolve(piece.close(), lowered=True)
        shown: set[Dim] = set()
        for parameter in graph.parameters:
            assert isinstance(parameter.type, TensorType)
            parameter.type = evolve(parameter.type, elements=None)
            shown.update(parameter.type.shape)
        free = sorted(graph.free_symbols, key=lambda symbol: symbol.name)
        passed = tuple(symbol for symbol in free if symbol not in shown)
        scalars = [Parameter(symbol.name, TensorType(INT64, (), (symbol,))) for symbol in passed]
        graph = evolve(graph, parameters=[*graph.parameters, *scalars], binds=tuple(free))
        program = native.compile_region(_exporting(graph, piece.exports), planner.report, self.switches)
        return Compiled(program, passed, piece.exports)


def _exporting(graph: Graph, symbols: tuple[Symbol, ...]) -> Graph:
    if not symbols:
        return graph
    shape = (len(symbols),)
    node = _node("sizes", (), TensorType(INT64, shape, symbols), elements=symbols, shape=shape, dtype=INT64)
    outputs = [*graph.outputs, *node.outputs]
    return evolve(graph, nodes=[*graph.nodes, node], outputs=outputs, output_names=(*graph.output_names, ""))


def _dense(arrays: Sequence[Any], budget: Budget) -> list[Any]:
    budget.admit(sum(array.nbytes for array in arrays if not array.flags.c_contiguous))
    copies = [np.require(array, None, ["C", "A", "E"]) for array in arrays]
    budget.watch(copy for copy, array in zip(copies, arrays, strict=True) if copy is not array)
    return copies


@frozen(eq=False)
class Compiled(Work):
    program: native.Program
    passed: tuple[Symbol, ...]
    exports: tuple[Symbol, ...]

    @property
    def kernels(self) -> tuple[str, ...]:
        return tuple(self.program.kernels)

    @property
    def blocks(self) -> tuple[tuple[Dim, ...], ...]:
        return tuple(self.program.slots)

    def link(self, linker: Linker) -> Task:
        from executors.native.pool import cores

        region = self.program.link(linker.threads or cores(), linker.resources, linker.max_run_bytes)
        return RegionTask(self, region)


@frozen(eq=False)
class RegionTask(Task):
    work: Compiled
    region: Region

    @property
    def is_bare(self) -> bool:
        """Whether the region takes and gives nothing but the task's own values, and a random key."""
        return not (self.work.passed or self.work.exports)

    async def run(self, context: TaskContext) -> Sequence[Any]:
        arrays = [*context.inputs, *(np.array(context.sizes[symbol], INT64) for symbol in self.work.passed)]
        if self.work.program.draws:
            arrays.append(np.array(context.random_key(), UINT64))
        outputs = await self._call(arrays, context)
        if outputs is None:  # host kernels give views, where generated code reads dense arrays
            with Blame(self.work.program.origin):
                dense = await context.run.compute(partial(_dense, arrays, context.run.budget), arrays)
            outputs = await self._call(dense, context)
        if outputs is None:
            given = ", ".join(str(context.input_type(k)) for k in range(len(context.inputs)))
            raise NodeError(f"a compiled region was given values that it was not built for: {given}")
        if not self.work.exports:
            return outputs
        context.sizes.update(zip(self.work.exports, outputs[-1].tolist(), strict=True))
        return outputs[:-1]

    async def _call(self, arrays: Sequence[Any], context: TaskContext) -> tuple[Any, ...] | None:
        if (targets := context.run.targets) and self in targets:
            arrays = [*arrays, targets[self] + (None,) * bool(self.work.exports)]
        if context.run.blocking:
            return self.region.run_sync(tuple(arrays), context.run.budget.held)
        return await self.region.run(tuple(arrays), held=context.run.budget.held)

    def memory(self) -> tuple[int, int]:
        return sum(data.nbytes for data in self.work.program.constants.values()), self.region.idle_bytes

    def abort(self) -> None:
        self.region.abort()

    def close(self) -> None:
        self.region.close()
