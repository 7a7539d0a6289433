"""Gives idle memory back to the system.

Generated code starts a thread when it puts much memory by. That sleeps for one period, frees what the
runs have not needed since the last sweep, and hands over to another thread only if much is left. So
steady runs keep their memory, and an idle process has no thread that wakes.
"""

from __future__ import annotations

import _thread
import atexit
import ctypes
import os
import time
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Protocol

from executors.budget import usable_memory
from executors.native.runtime.layout import UNSWEPT_BYTES, Spares
from graph.types import Array

PERIOD = 5.0  # seconds


class Swept(Protocol):
    @property
    def idle_bytes(self) -> int: ...

    def sweep(self) -> None: ...

    def after_fork(self) -> None: ...


class Sweeper:
    """Looks after the spare outputs of the process, and the stores of scratch memory."""

    def __init__(self, spares: Array, addresses: Mapping[str, int]) -> None:
        self.spares = spares
        self._stores: set[weakref.ref[Swept]] = set()  # a WeakSet cannot be listed while threads add to it
        self._starter = partial(_thread.start_new_thread, self._visit, ())
        spares[Spares.STARTER], spares[Spares.MAX_IN_FLIGHT] = id(self._starter), usable_memory() * 3 // 4

        def with_gil(name: str, *parameters: Any) -> Callable[..., None]:
            routine = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, *parameters)(addresses[f"hybrid_{name}"])
            return partial(routine, spares.ctypes.data)

        self._start, self._free_spares = with_gil("start_sweeper"), with_gil("free_spares", ctypes.c_int64)
        self._is_exiting = False
        atexit.register(self._stop)
        os.register_at_fork(after_in_child=self._after_fork)

    def add(self, store: Swept) -> None:
        self._stores.add(weakref.ref(store, self._stores.discard))

    def clear_spares(self) -> None:
        self._free_spares(self.spares[Spares.EPOCH] + 1)

    def _living(self) -> list[Swept]:
        return [store for reference in self._stores.copy() if (store := reference()) is not None]

    def _visit(self) -> None:
        time.sleep(PERIOD)
        if self._is_exiting:
            return
        self._free_spares(self.spares[Spares.EPOCH])
        self.spares[Spares.EPOCH] += 1
        for store in self._living():
            store.sweep()
        self.spares[Spares.SWEEPING] = self._is_exiting
        if max([self.spares[Spares.HELD], *(store.idle_bytes for store in self._living())]) > UNSWEPT_BYTES:
            self._start()

    def _stop(self) -> None:
        """Outputs still die while the interpreter shuts down, when no thread may start."""
        self.spares[Spares.SWEEPING] = self._is_exiting = True

    def _after_fork(self) -> None:
        self.spares[[Spares.SWEEPING, Spares.IN_FLIGHT]] = 0
        for store in self._living():
            store.after_fork()
