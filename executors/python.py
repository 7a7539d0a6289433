"""Runs the user's functions, and the control edges between nodes.

A coroutine runs on the loop of the run, and a plain function in a thread. Both see the caller's
context variables, and read-only operands, since other nodes and the caller share those.
"""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from attrs import frozen

from executors import threads
from executors.protocol import Binding, Linker, Piece, Planner, Task, TaskContext, Work, read_only
from graph.dims import Symbol, evaluate
from graph.errors import NodeError
from graph.ir import Node, Origin
from graph.registry import AFTER, PYTHON
from graph.types import STRING, DType, TensorType, Type, bind, is_float


def is_async(function: Any) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


class PythonExecutor:
    name = "python"
    fuses = False

    def accepts(self, node: Node) -> bool:
        return node.callee in (PYTHON, AFTER)

    def prepare(self, piece: Piece, planner: Planner) -> Work:
        (node,) = piece.nodes
        if node.callee is AFTER:
            return Forward()
        return Call(node.attributes["call"].name, node.attributes["settings"], Binding.of(node), node.origin)


class Forward(Work, Task):
    """Gives its first operand. The others only have to be ready."""

    def link(self, linker: Linker) -> Task:
        return self

    def waits(self, context: TaskContext) -> bool:
        return False

    async def run(self, context: TaskContext) -> Sequence[Any]:
        return context.inputs[:1]


@frozen(eq=False)
class Call(Work):
    name: str
    settings: dict[str, Any]
    results: Binding
    origin: Origin

    def link(self, linker: Linker) -> Task:
        function = linker.function(self.name)
        bound = partial(function, **self.settings) if self.settings else function
        return _CallTask(bound, is_async(function), self.results, self.origin)


@frozen(eq=False)
class _CallTask(Task):
    function: Callable[..., Any]
    is_async: bool
    results: Binding
    origin: Origin

    async def run(self, context: TaskContext) -> Sequence[Any]:
        operands = map(read_only, context.inputs)
        try:
            if self.is_async:
                returned = await self.function(*operands)
            else:
                returned = await context.run.offload(partial(self.function, *operands))
                if inspect.isawaitable(pending := returned):
                    returned = threads.wait_for(lambda: pending) if context.run.blocking else await pending
        except (Exception, asyncio.CancelledError) as error:
            if isinstance(error, asyncio.CancelledError) and _is_cancelled(context):
                raise
            raise NodeError(f"{self.origin}: {type(error).__name__}: {error}") from error
        try:
            outputs = self._checked(returned if isinstance(returned, tuple) else (returned,), context.sizes)
        except (TypeError, ValueError, OverflowError) as error:
            raise NodeError(f"{self.origin}: {error}") from None
        for check in self.results.checks:
            check.enforce(context.sizes)
        return outputs

    def _checked(self, returned: tuple[Any, ...], sizes: dict[Symbol, int]) -> list[Any]:
        types = self.results.types
        if len(returned) != len(types):
            raise ValueError(f"the function returned {len(returned)} values, not {len(types)}")
        outputs = []
        for type_, value in zip(types, returned):  # noqa: B905  # the keyword is slow
            data = value if type(value) is np.ndarray and value.dtype.kind != "U" else _as_data(value, type_)
            if isinstance(type_, TensorType):
                if self.results.symbols and data.ndim == len(type_.shape):
                    bind(type_, data, self.results.symbols.difference(sizes), sizes)
                # A symbol stays unbound only where the rank is wrong.
                shape = tuple([size if type(size) is int else _size(size, sizes) for size in type_.shape])
                if data.dtype != type_.dtype or data.shape != shape:
                    raise _misfit(data, TensorType(type_.dtype, shape))
            elif (dtype := getattr(type_, "dtype", None)) is not None and data.dtype != dtype:
                raise _misfit(data, type_)
            outputs.append(_detached(data))
        return outputs


def _detached(data: Any) -> Any:
    """A function may fill the same buffer in its next call. Operands, being read-only, pass uncopied."""
    if isinstance(data, list):
        return list(map(_detached, data))
    return data.copy() if data is not None and data.flags.writeable else data


def _size(dim: Any, sizes: dict[Symbol, int]) -> Any:
    return sizes.get(dim, dim) if isinstance(dim, Symbol) else evaluate(dim, sizes)


def _is_cancelled(context: TaskContext) -> bool:
    """False if the function merely awaited something that somebody else cancelled."""
    task = None if context.run.blocking else asyncio.current_task()
    return task is not None and task.cancelling() > 0


def _misfit(data: Any, type_: Type) -> ValueError:
    return ValueError(f"the function returned {TensorType(data.dtype, data.shape)}, but declares {type_}")


def _as_data(value: Any, type_: Type) -> Any:
    """Python's numbers take the declared dtype. Without one, None and lists of arrays stay as they are."""
    dtype: DType | None = getattr(type_, "dtype", None)
    is_sequence = isinstance(value, list) and all(isinstance(item, np.ndarray) for item in value)
    if dtype is None and (value is None or is_sequence):
        return value
    array = np.asarray(value)
    if array.dtype.kind == "U":
        return array.astype(STRING)
    if array.dtype.hasobject:
        raise TypeError(f"the function returned {type(value).__name__}, which is no array")
    if dtype is not None and isinstance(value, int | float | list) and not is_sequence:
        return np.asarray(value, dtype) if is_float(dtype) or array.dtype.kind != "f" else array
    return array if dtype is None or array.size or not isinstance(value, list) else array.astype(dtype)
