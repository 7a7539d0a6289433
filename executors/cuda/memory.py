"""The GPU memory that a network keeps: its weights, and scratch memory with the graphs that point into it."""

from __future__ import annotations

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable
from itertools import accumulate, count
from typing import Any, ClassVar

import numpy as np
from attrs import Factory, define, frozen

from executors.cuda import blas
from executors.cuda.device import Gpu, Lane
from executors.cuda.program import ALIGNMENT, Program, aligned
from graph.types import Array

MAX_BYTES = 1 << 60  # more than any GPU has, and still a size that CUDA can be asked for
MAX_GRAPHS = 128  # for each stream, counting the sizes that have been seen only once


class Loaded:
    """A program's kernels and weights on one GPU, which all its networks and streams share."""

    _all: ClassVar[weakref.WeakValueDictionary[object, Loaded]] = weakref.WeakValueDictionary()
    _lock, _serials = threading.Lock(), count()

    @classmethod
    def of(cls, program: Program, gpu: Gpu) -> Loaded:
        with cls._lock:
            if (loaded := cls._all.get((id(program), gpu))) is None:
                loaded = cls._all[id(program), gpu] = cls(program, gpu)
            return loaded

    def __init__(self, program: Program, gpu: Gpu) -> None:
        self.program, self.serial = program, next(self._serials)
        *offsets, self.nbytes = accumulate((aligned(data.nbytes) for data in program.constants), initial=0)
        if program.multiplies:
            blas.library()
        with gpu.lane() as lane:
            self.kernels = gpu.load(program.ptx, program.kernels) if program.kernels else []
            self._memory = gpu.allocate(self.nbytes)
            self.addresses = [self._memory.ptr + offset for offset in offsets]
            for address, data in zip(self.addresses, program.constants, strict=True):
                lane.copy(address, data.ctypes.data, data.nbytes)
            gpu.settle(lane.stream, sleeps=True)


@define(eq=False)
class Block:
    memory: Any = None
    address: int = 0
    size: int = 0


@define(eq=False)
class Workspace:
    """What the regions on one stream use in turn. The `port` holds what crosses a region's border."""

    lane: Lane
    allocate: Callable[[int], Any]
    blocks: list[Block] = Factory(list)
    port: Block = Factory(Block)
    pinned: Array = Factory(lambda: np.empty(0, np.uint8))
    pinned_address: int = 0
    # None for what has run once, and False for what CUDA would not capture.
    graphs: OrderedDict[object, Any] = Factory(OrderedDict)

    @property
    def nbytes(self) -> int:
        return sum(block.size for block in (*self.blocks, self.port))

    def reserve(self, block: Block, size: int) -> None:
        """Makes a block large enough, and keeps what it holds. Raises MemoryError."""
        if size <= block.size:
            return
        wanted, size = size, aligned(max(size, block.size * 3 // 2))
        try:
            memory = self.allocate(min(size, MAX_BYTES))
        except MemoryError:
            raise MemoryError(
                f"there is not enough GPU memory for a tensor of {wanted} bytes or more"
            ) from None
        self.graphs.clear()
        if block.size:
            self.lane.copy(memory.ptr, block.address, block.size)
            self.lane.gpu.settle(self.lane.stream, sleeps=True)  # before the old memory goes
        block.memory, block.address, block.size = memory, memory.ptr, size

    def pin(self, size: int) -> None:
        """Only while the stream is idle."""
        if size > self.pinned.size:
            self.pinned = self.lane.gpu.pinned(max(size, self.pinned.size * 3 // 2))
            self.pinned_address = self.pinned.ctypes.data

    def remember(self, key: object, graph: Any) -> None:
        self.graphs[key] = graph
        if len(self.graphs) > MAX_GRAPHS:
            self.graphs.popitem(last=False)


class _Lent:
    """A block of a user's allocator."""

    def __init__(self, memory: Any, size: int) -> None:
        self.ptr = memory.allocate(size, ALIGNMENT)
        if not self.ptr:
            raise MemoryError
        weakref.finalize(self, memory.free, self.ptr).atexit = False


class Arena:
    """The idle workspaces of a network, or of several. `memory` is a user's `allocate` and `free`."""

    def __init__(self, memory: Any = None) -> None:
        self._memory = memory
        self._idle: dict[Lane, Workspace] = {}

    def take(self, lane: Lane) -> Workspace:
        memory = self._memory
        allocate = lane.gpu.allocate if memory is None else lambda size: _Lent(memory, size)
        return self._idle.pop(lane, None) or Workspace(lane, allocate)

    def give(self, workspace: Workspace) -> None:
        self._idle[workspace.lane] = workspace

    @property
    def idle_bytes(self) -> int:
        return sum(workspace.nbytes for workspace in list(self._idle.values()))

    def clear(self) -> None:
        """The traceback of a failed run may still hold a workspace, which must not keep the memory."""
        for lane in list(self._idle):
            if (workspace := self._idle.pop(lane, None)) is not None:
                workspace.graphs.clear()
                for block in (*workspace.blocks, workspace.port):
                    block.memory = None


@frozen(eq=False)
class GpuResources:
    """Where the regions of one network run."""

    gpu: Gpu
    stream_id: int | None
    store: Arena

    def release(self) -> None:
        self.store.clear()
