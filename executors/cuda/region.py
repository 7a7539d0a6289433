"""Runs a program from its inputs to its outputs, wherever those lie.

Everything that crosses the border goes through the workspace's port, so that a graph finds it at the same
address in every run. The port holds the outputs for the host, the header, the inputs from the host, and then
what stays on the GPU. One copy each way therefore serves the host. A run ends only when its stream is idle,
so its outputs are ready for any stream, and its memory for any use.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from attrs import define

from executors.budget import Blame, Budget
from executors.cuda.launching import Launcher
from executors.cuda.memory import Block, GpuResources, Loaded, Workspace
from executors.cuda.program import Header, Program, aligned
from graph import dims
from graph.dims import Shape, Symbol
from graph.errors import NodeError
from graph.types import INT64, DType, TensorType, type_of

# An array on the GPU of this size is used where it lies. Copying it would cost more than a replay saves.
IN_PLACE_BYTES = 64 << 20


class Berth(NamedTuple):
    """A value at the border. One that is used where it lies has no offset in the port."""

    shape: tuple[int, ...]
    dtype: DType
    size: int
    on_host: bool
    offset: int | None = None

    @classmethod
    def of(cls, type_: TensorType, evaluate: Callable[[Shape], Any], on_host: bool) -> Berth:
        shape = evaluate(type_.shape)
        return cls(shape, type_.dtype, math.prod(shape) * type_.dtype.itemsize, on_host)


class Layout(NamedTuple):
    """Offsets in the port. The host reads up to `inputs_start`, and writes from `header` to `host_end`."""

    inputs: list[Berth]
    outputs: dict[int, Berth]  # those whose sizes are known on entry, by position
    header: int
    inputs_start: int
    host_end: int
    end: int
    needs_stream: bool


def _evaluator(sizes: dict[Symbol, int]) -> Callable[[Shape], Any]:
    """Many values have one shape, as the caches of a decoder do."""
    return cache(partial(dims.evaluate, sizes=sizes))


def _layout(
    program: Program, values: tuple[int, ...], given: tuple[bool, ...], wanted: tuple[bool, ...]
) -> Layout:
    """`given` and `wanted` say which inputs and outputs are the host's."""
    sizes, end = _evaluator(dict(zip(program.symbols, values, strict=True))), 0
    inputs = {k: Berth.of(type_, sizes, given[k]) for k, type_ in enumerate(program.inputs)}
    early = ((k, type_) for k, (type_, slot) in enumerate(program.outputs) if slot > len(program.blocks))
    outputs = {k: Berth.of(type_, sizes, wanted[k]) for k, type_ in early}

    def place(berths: dict[int, Berth], on_host: bool) -> int:
        nonlocal end
        for k, berth in berths.items():
            if berth.on_host == on_host and (on_host or berth.size < IN_PLACE_BYTES):
                berths[k], end = berth._replace(offset=end), end + aligned(max(berth.size, 0))
        return end

    header = place(outputs, True)
    end = inputs_start = header + aligned(8 * program.header_words)
    host_end = place(inputs, True)
    place(inputs, False)
    place(outputs, False)
    needs_stream = not all(berth.on_host for berth in (*inputs.values(), *outputs.values()))
    return Layout(list(inputs.values()), outputs, header, inputs_start, host_end, end, needs_stream)


@define(eq=False)
class Request:
    """`sizes` gains the symbols that the region binds. Cancelling stops it at its next step."""

    arrays: Sequence[Any]
    sizes: dict[Symbol, int]
    to_host: tuple[bool, ...]
    stream: Any  # the caller's
    key: int
    sleeps: bool
    budget: Budget
    is_cancelled: bool = False

    def cancel(self) -> None:
        self.is_cancelled = True


class Region:
    """It serves any number of threads, and each call blocks its own."""

    def __init__(self, program: Program, resources: GpuResources) -> None:
        self.program, self._resources, self._gpu = program, resources, resources.gpu
        self.loaded: Loaded | None = Loaded.of(program, resources.gpu)
        self.is_aborted = False
        self._layout = lru_cache(256)(partial(_layout, program))

    def run(self, request: Request) -> list[Any]:
        given = tuple(isinstance(array, np.ndarray) for array in request.arrays)
        layout = self._layout(
            tuple(map(request.sizes.__getitem__, self.program.symbols)), given, request.to_host
        )
        with self._gpu.lane(self._resources.stream_id) as lane:
            workspace = self._resources.store.take(lane)
            results: list[Any] = [None] * len(self.program.outputs)
            try:
                with Blame("the model's boundary"):
                    self._run(request, layout, workspace, results)
            except BaseException:
                self._gpu.settle(lane.stream, sleeps=True)
                raise
            finally:
                self._resources.store.give(workspace)
        return results

    def _run(self, request: Request, layout: Layout, workspace: Workspace, results: list[Any]) -> None:
        lane = workspace.lane
        request.budget.admit(layout.header)
        workspace.reserve(workspace.port, layout.end)
        workspace.pin(layout.host_end)
        if layout.needs_stream:
            self._create(layout.outputs, request, workspace, results)
        launcher = self._enter(request, layout, workspace, results)
        launcher.take(self.program.steps)
        port = workspace.port.address
        for k, berth in layout.outputs.items():
            if not berth.on_host and berth.offset is not None:
                lane.copy(results[k].data.ptr, port + berth.offset, berth.size)
        lane.copy(workspace.pinned_address, port, layout.inputs_start)
        launcher.wait()
        launcher.raise_failure()
        for k, berth in layout.outputs.items():
            if berth.on_host:
                results[k] = np.ndarray(berth.shape, berth.dtype, workspace.pinned, berth.offset or 0).copy()
        if len(layout.outputs) < len(results):
            self._collect_late(request, layout, launcher, results)

    def _create(
        self, berths: dict[int, Berth], request: Request, workspace: Workspace, results: list[Any]
    ) -> None:
        """The caller's stream may still be writing an input, or reading the last user of an output's memory."""
        with request.stream:
            for k, berth in berths.items():
                if not berth.on_host:
                    results[k] = self._gpu.empty(tuple(max(size, 0) for size in berth.shape), berth.dtype)
        workspace.lane.follow(request.stream)

    def _enter(self, request: Request, layout: Layout, workspace: Workspace, results: list[Any]) -> Launcher:
        program, lane, port, pinned = self.program, workspace.lane, workspace.port.address, workspace.pinned
        assert self.loaded is not None
        workspace.blocks += [Block() for _ in range(len(program.blocks) - len(workspace.blocks))]
        blocks = workspace.blocks[: len(program.blocks)]
        addresses = [*(block.address for block in blocks), port + layout.header]
        header = np.ndarray(program.header_words, INT64, pinned, layout.header)
        header[: Header.VALUES] = 0, 0, 0, request.key - (request.key >> 63 << 64)
        for array, (shape, dtype, size, on_host, offset) in zip(request.arrays, layout.inputs, strict=True):
            if array.shape != shape or array.dtype != dtype:
                raise NodeError(f"a region for {TensorType(dtype, shape)} was given {type_of(array)}")
            addresses.append(array.data.ptr if offset is None else port + offset)
            if on_host:
                np.ndarray(shape, dtype, pinned, offset or 0)[...] = array
            elif offset is not None:
                lane.copy(port + offset, array.data.ptr, size)
        lane.copy(
            port + layout.header, workspace.pinned_address + layout.header, layout.host_end - layout.header
        )
        addresses += (
            results[k].data.ptr if b.offset is None else port + b.offset for k, b in layout.outputs.items()
        )
        addresses += self.loaded.addresses
        place = workspace.pinned_address + layout.header
        return Launcher(
            self.loaded,
            workspace,
            request.sizes,
            blocks,
            addresses,
            header,
            place,
            request.sleeps,
            lambda: request.is_cancelled or self.is_aborted,
        )

    def _collect_late(self, request: Request, layout: Layout, launcher: Launcher, results: list[Any]) -> None:
        """Copies out of scratch memory what a loop carried, or whose size depends on data."""
        sizes = _evaluator(request.sizes)
        outputs = enumerate(zip(self.program.outputs, request.to_host, strict=True))
        late = {k: Berth.of(t, sizes, on_host) for k, ((t, _), on_host) in outputs if k not in layout.outputs}
        request.budget.admit(layout.header + sum(berth.size for berth in late.values() if berth.on_host))
        if not all(berth.on_host for berth in late.values()):
            self._create(late, request, launcher.workspace, results)
        for k, berth in late.items():
            if berth.on_host:
                results[k] = np.empty(berth.shape, berth.dtype)
            if berth.size:
                target = results[k].ctypes.data if berth.on_host else results[k].data.ptr
                launcher.workspace.lane.copy(
                    target, launcher.addresses[self.program.outputs[k][1]], berth.size
                )
        launcher.wait()
