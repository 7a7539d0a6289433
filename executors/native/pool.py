"""The one runtime library of this process, and its thread pools."""

from __future__ import annotations

import ctypes
import math
import os
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from executors.native.llvm.jit import link
from executors.native.runtime.layout import (
    CONTIGUOUS_AND_ALIGNED,
    GUESTS,
    TUPLE_SIZE,
    ArrayObject,
    Board,
    Pool,
    Seat,
    Spares,
    State,
)
from executors.native.sweeper import Sweeper
from graph.errors import HybridError

_NEW_FROM_DESCR = 94  # its place in NumPy's C API table
_METH_O = 8
_ADDRESS, _OBJECT = ctypes.c_void_p, ctypes.py_object


def _python(name: str, result: Any, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


def _quota() -> float:
    """The cores that this process's cgroup may use."""
    root = Path("/sys/fs/cgroup")
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        if all((root / name).exists() for name in files):
            allowed, period = " ".join((root / name).read_text() for name in files).split()
            return int(allowed) / int(period) if allowed.isdigit() else math.inf
    return math.inf


@cache
def cores() -> int:
    """The smaller of the affinity mask and the cgroup quota."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, math.ceil(min(usable, _quota())))


def words(count: int) -> np.ndarray:
    """Zeroed words that start on a cache line."""
    raw = np.zeros(count + 7, np.int64)
    return raw[-raw.ctypes.data % 64 // 8 :][:count]


def _check_object_layout() -> None:
    if "t" in sys.abiflags:
        raise HybridError("Hybrid's generated code relies on the GIL: use a Python that is not free-threaded")
    probe = np.empty(6, np.int16).reshape(2, 3)
    array, pair = (ctypes.c_int64 * 9).from_address(id(probe)), (probe, probe)
    if not (
        array[ArrayObject.TYPE] == id(np.ndarray)
        and array[ArrayObject.DATA] == probe.ctypes.data
        and array[ArrayObject.BASE] == id(probe.base)
        and array[ArrayObject.DTYPE] == id(probe.dtype)
        and array[ArrayObject.RANK] & 0xFFFFFFFF == 2
        and array[ArrayObject.FLAGS] & CONTIGUOUS_AND_ALIGNED == CONTIGUOUS_AND_ALIGNED
        and (ctypes.c_int64 * 2).from_address(array[ArrayObject.SHAPE])[:] == [2, 3]
        and (ctypes.c_int64 * 3).from_address(id(pair))[TUPLE_SIZE] == 2
    ):
        raise HybridError(
            "this build of Python or NumPy lays out its objects in a way that Hybrid does not know"
        )


class Runtime:
    """It is never freed, since workers may still be spinning in its code while Python shuts down."""

    def __init__(self, code: bytes, exports: tuple[str, ...]) -> None:
        _check_object_layout()
        self._library = link([code], exports)
        self.addresses: dict[str, int] = {name: self._library[name] for name in exports}
        self.clear_shelf, self.sweep_shelf = self.function("clear_shelf"), self.function("sweep_shelf")
        self._new_function = _python("PyCFunction_NewEx", _OBJECT, _ADDRESS, _OBJECT, _ADDRESS)
        self._name = ctypes.create_string_buffer(b"region")
        self._methods = {
            name: np.array(
                [ctypes.addressof(self._name), self.addresses[f"hybrid_{name}"], _METH_O, 0], np.int64
            )
            for name in ("call", "begin", "collect", "cancel")
        }
        self.sweeper = Sweeper(words(Spares.END), self.addresses)
        self.main_thread = threading.main_thread().ident
        self.workers = Workers(self, cores())
        self.pool = self.workers.pool
        os.register_at_fork(after_in_child=self._after_fork)
        _python("Py_IncRef", None, _OBJECT)(self)

    def _after_fork(self) -> None:
        self.main_thread = threading.get_ident()
        for workers in _pools:
            workers.reset()

    def function(self, name: str) -> Callable[[int], None]:
        """A routine that takes one address, and is called without the GIL."""
        return ctypes.CFUNCTYPE(None, _ADDRESS)(self.addresses[f"hybrid_{name}"])

    def bind(self, entry: str, frame: int) -> Callable[[Any], Any]:
        """One of the functions of `runtime.entry`, as a builtin for the frame at this address."""
        function: Callable[[Any], Any] = self._new_function(self._methods[entry].ctypes.data, frame, None)
        return function


class Workers:
    """The words of a thread pool. A worker is a native thread that starts on first need, unless `start` came first."""

    def __init__(self, runtime: Runtime, count: int) -> None:
        self._runtime, self.count = runtime, count
        self.pool = words(Pool.END)
        self._seats = words(count * Seat.END).reshape(count, -1)
        self._boards = words((count + GUESTS) * Board.END).reshape(-1, Board.END)
        self._threads: list[threading.Thread] = []
        self.reset()
        _pools.add(self)

    def reset(self) -> None:
        """Leaves every worker unborn, which is also how a forked child finds them."""
        pool, seats, boards, count = self.pool, self._seats, self._boards, self.count
        pool[:] = seats[:] = boards[:] = 0
        self._threads = []
        capsule = vars(np)["_core"]._multiarray_umath._ARRAY_API
        table = _python("PyCapsule_GetPointer", _ADDRESS, _OBJECT, _ADDRESS)(capsule, None)
        pool[Pool.NEW_ARRAY] = ctypes.c_int64.from_address(table + 8 * _NEW_FROM_DESCR).value
        pool[Pool.WORKERS], pool[Pool.ARRAY_TYPE] = count, id(np.ndarray)
        pool[Pool.MAIN_THREAD], pool[Pool.SPARES] = (
            self._runtime.main_thread,
            self._runtime.sweeper.spares.ctypes.data,
        )
        pool[Pool.SEATS], pool[Pool.BOARDS] = seats.ctypes.data, boards.ctypes.data
        for index, seat in enumerate(seats):
            semaphore = _python("PyThread_allocate_lock", _ADDRESS)()
            _python("PyThread_acquire_lock", ctypes.c_int, _ADDRESS, ctypes.c_int)(semaphore, 0)
            seat[[Seat.SEMAPHORE, Seat.POOL, Seat.INDEX]] = semaphore, pool.ctypes.data, index
        guests = np.arange(GUESTS) * count // GUESTS
        boards[:, Board.FIRST_HELPER] = [*(np.arange(1, count + 1) % count), *guests]

    def start(self, hook: Callable[[int], object]) -> None:
        """Starts each worker as a Python thread, which first calls the hook with its index."""
        self._seats[:, Seat.STATE] = State.IDLE
        self._boards[self.count :, Board.FIRST_HELPER] = 1 % self.count  # a caller stands in for worker 0
        try:
            for index in range(self.count):
                hooked = Future[None]()
                thread = threading.Thread(
                    None, self._work, f"hybrid-worker-{index}", (index, hook, hooked), daemon=True
                )
                thread.start()
                self._threads.append(thread)
                hooked.result()
        except BaseException:
            self.dismiss()
            raise

    def _work(self, index: int, hook: Callable[[int], object], hooked: Future[None]) -> None:
        try:
            hook(index)
        except BaseException as error:
            hooked.set_exception(error)
        else:
            hooked.set_result(None)
            self._runtime.function("work")(self._seats[index].ctypes.data)

    def dismiss(self) -> None:
        """Ends the threads of a pool that has no runs."""
        self._runtime.function("dismiss")(self.pool.ctypes.data)
        for thread in self._threads:
            thread.join()
        if self._threads:
            for semaphore in self._seats[:, Seat.SEMAPHORE].tolist():
                _python("PyThread_free_lock", None, _ADDRESS)(semaphore)
        else:  # the native threads of a forked child cannot be joined, and read these words until they end
            _python("Py_IncRef", None, _OBJECT)(self)


_pools: weakref.WeakSet[Workers] = weakref.WeakSet()
_runtimes: list[Runtime] = []
_lock = threading.Lock()


def runtime(code: bytes, exports: tuple[str, ...]) -> Runtime:
    """Every program carries the runtime library, so that a cached one compiles nothing. The first is used."""
    with _lock:
        if not _runtimes:
            _runtimes.append(Runtime(code, exports))
        return _runtimes[0]
