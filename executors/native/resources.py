"""The scratch memory and the threads that regions run with, which a network may bring itself.

The runtime library arrives with the first program, so these attach to it when a region is linked.
"""

from __future__ import annotations

import ctypes
import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from attrs import frozen

from executors.budget import default_limit
from executors.native.pool import Runtime, Workers, words
from executors.native.runtime.layout import MAX_IDLE_BYTES, Shelf
from graph.types import Array

_ALLOCATE = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_void_p), ctypes.c_int64, ctypes.c_int64)
_FREE = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class Memory(NamedTuple):
    allocate: Callable[[int, int], int]  # from a size and an alignment to an address, or to 0
    free: Callable[[int], object]


class Store:
    """A shelf of idle workspaces. Its blocks come from `memory`, or else from the C library."""

    def __init__(self, memory: Memory | None = None) -> None:
        self.shelf = words(Shelf.END)
        self._callbacks: tuple[Any, ...] = ()
        self._runtime: Runtime | None = None
        self._lock = threading.RLock()  # a sweep has workspaces in hand, which clearing must not miss
        self.shelf[Shelf.MAX_BYTES] = min(MAX_IDLE_BYTES, default_limit())
        if memory is not None:
            self._callbacks = _ALLOCATE(partial(_allocate, memory)), _FREE(partial(_free, memory))
            addresses = [ctypes.cast(callback, ctypes.c_void_p).value for callback in self._callbacks]
            self.shelf[[Shelf.ALLOCATE, Shelf.FREE]] = addresses

    def attach(self, runtime: Runtime) -> None:
        if self._runtime is None:
            self._runtime = runtime
            runtime.sweeper.add(self)
            weakref.finalize(self, _clear, runtime, self.shelf, self._callbacks).atexit = False

    @property
    def idle_bytes(self) -> int:
        return int(self.shelf[Shelf.HELD])

    def clear(self) -> None:
        with self._lock:
            if self._runtime is not None:
                self._runtime.clear_shelf(self.shelf.ctypes.data)

    def sweep(self) -> None:
        with self._lock:
            if self._runtime is not None:
                self._runtime.sweep_shelf(self.shelf.ctypes.data)

    def after_fork(self) -> None:
        """The thread that held a lock does not exist in the child."""
        self.shelf[Shelf.LOCK], self._lock = 0, threading.RLock()


def _allocate(memory: Memory, place: Any, size: int, alignment: int) -> None:
    place[0] = memory.allocate(size, alignment)


def _free(memory: Memory, address: int) -> None:
    memory.free(address)


def _clear(runtime: Runtime, shelf: Array, callbacks: object) -> None:
    """`callbacks` must live until this has called them."""
    runtime.clear_shelf(shelf.ctypes.data)


class Crew:
    """A thread pool apart from that of the process. Each worker starts by calling `hook` with its index."""

    def __init__(self, count: int, hook: Callable[[int], object]) -> None:
        self._count, self._hook = count, hook
        self._lock = threading.Lock()
        self._workers: Workers | None = None
        self.dismiss: Callable[[], object] = lambda: None

    def workers(self, runtime: Runtime) -> Workers:
        with self._lock:
            if self._workers is None:
                workers = Workers(runtime, self._count)
                workers.start(self._hook)
                self._workers = workers
                self.dismiss = finalizer = weakref.finalize(self, workers.dismiss)
                finalizer.atexit = False
            return self._workers


@frozen(eq=False)
class Resources:
    """By default a region has the store of its program, and the pool of the process."""

    store: Store | None = None
    crew: Crew | None = None

    def release(self) -> None:
        """For a network that will not run again."""
        if self.store is not None:
            self.store.clear()
        if self.crew is not None:
            self.crew.dismiss()
