"""One GPU, as the rest of the package sees it. Every call to CuPy is here.

Hybrid's streams never synchronize with the default one. Memory comes straight from CUDA, and goes back
when its last reference dies, except for the arrays that a caller may keep: those come from CuPy's pool,
in order with the caller's stream.
"""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, cached_property
from types import FunctionType
from typing import Any

import numpy as np

from executors.cuda.blas import WORKSPACE_BYTES, Blas, BlasError
from graph.errors import OptionError
from graph.types import Array, DType

MAX_LANES = 4  # runs at once on a GPU, besides those that name their stream
_PER_THREAD_STREAM = 2  # cudaStreamPerThread
_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation


@cache
def _cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        raise OptionError(f"device='cuda' needs CuPy, which hybrid-executor[cuda] brings: {error}") from error
    return cupy


def count() -> int:
    """How many GPUs there are. Raises OptionError, with the reason, if there is none."""
    runtime = _cupy().cuda.runtime
    try:
        return int(runtime.getDeviceCount())
    except runtime.CUDARuntimeError as error:
        raise OptionError(f"device='cuda' needs an NVIDIA GPU and its driver: {error}") from error


def is_present(number: int = 0) -> bool:
    try:
        return number < count()
    except OptionError:
        return False


_gpus: dict[int, Gpu] = {}


def gpu(number: int) -> Gpu:
    if number not in _gpus:
        if number >= (present := count()):
            raise OptionError(
                f"there is no device 'cuda:{number}': CUDA sees {present} GPU{'s' * (present != 1)}"
            )
        _gpus.setdefault(number, Gpu(number))
    return _gpus[number]


class Gpu:
    """All its methods but `current`, `lane` and `caller_stream` need it to be the current device."""

    def __init__(self, number: int) -> None:
        self.number, self.cupy = number, _cupy()
        cuda = self.cupy.cuda
        self.errors = cuda.runtime.CUDARuntimeError, cuda.driver.CUDADriverError, BlasError
        self._free = threading.Semaphore(MAX_LANES)
        self._idle: list[Lane] = []
        self._named: dict[int, Lane] = {}

    def current(self) -> Any:
        """A context in which it is the thread's current device."""
        return self.cupy.cuda.Device(self.number)

    @contextmanager
    def lane(self, stream_id: int | None = None) -> Iterator[Lane]:
        """Waits for the stream of that id, or for any other, and has it alone."""
        with self.current():
            if stream_id is not None:
                lane = self._named.get(stream_id) or self._named.setdefault(stream_id, Lane(self))
                with lane.lock:
                    yield lane
                return
            with self._free:
                try:
                    lane = self._idle.pop()
                except IndexError:
                    lane = Lane(self)
                try:
                    yield lane
                finally:
                    self._idle.append(lane)

    def allocate(self, size: int) -> Any:
        """An object whose `ptr` is valid for as long as it lives. Raises MemoryError."""
        return self._memory(self.cupy.cuda.Memory, size)

    def pinned(self, size: int) -> Array:
        """Bytes of the host that the GPU can copy while the host goes on."""
        memory = self._memory(self.cupy.cuda.PinnedMemory, size)
        data: Any = (ctypes.c_uint8 * size).from_address(memory.ptr)
        data.owner = memory
        return np.frombuffer(data, np.uint8)

    def _memory(self, kind: Callable[[int], Any], size: int) -> Any:
        runtime = self.cupy.cuda.runtime
        try:
            return kind(size)
        except runtime.CUDARuntimeError as error:
            if error.status == _OUT_OF_MEMORY:
                raise MemoryError from error
            raise

    def load(self, ptx: bytes, kernels: int) -> list[Callable[..., None]]:
        """Each takes a grid, a block, arguments of 64 bits, bytes of dynamic shared memory and a stream."""
        module = self.cupy.cuda.Module()
        module.load(ptx)
        return [module.get_function(f"k{number}") for number in range(kernels)]

    def caller_stream(self) -> Any:
        """This thread's current stream, or one behind it that any thread can name."""
        stream = self.cupy.cuda.get_current_stream(self.number)
        if stream.ptr != _PER_THREAD_STREAM:
            return stream
        with self.current():
            self.cupy.cuda.Stream.null.wait_event(stream.record())
        return self.cupy.cuda.Stream.null

    def view(self, value: Any) -> Any:
        """A CuPy array on the memory of any exporter. The current stream waits for whatever writes it."""
        return value if isinstance(value, self.cupy.ndarray) else self.cupy.from_dlpack(value)

    def dense(self, array: Any) -> Any:
        return array if array.flags.c_contiguous else array.copy(order="C")

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Any:
        return self.cupy.empty(shape, dtype)

    def upload(self, array: Any) -> Any:
        return self.cupy.asarray(array, order="C")

    def download(self, array: Any) -> Array:
        result: Array = array.get(order="C")
        return result

    def assign(self, target: Any, source: Any) -> None:
        self.cupy.copyto(target, source)

    def settle(self, stream: Any, *, sleeps: bool) -> None:
        """Waits for a stream. The driver may spin, which answers sooner, unless the thread `sleeps`."""
        if sleeps:
            stream.record(self.cupy.cuda.Event(block=True, disable_timing=True)).synchronize()
        else:
            stream.synchronize()

    def with_arrays(self, kernel: Any) -> Callable[..., Any]:
        """A NumPy kernel, with CuPy in the place of NumPy."""
        return FunctionType(kernel.__code__, {**kernel.__globals__, "np": self.cupy}, kernel.__name__)


class Lane:
    """A stream, with what belongs to it. One thread uses it at a time."""

    def __init__(self, gpu: Gpu) -> None:
        cuda = gpu.cupy.cuda
        self.gpu, self.lock, self._runtime = gpu, threading.Lock(), cuda.runtime
        self.stream = cuda.Stream(non_blocking=True)
        self._mark = cuda.Event(disable_timing=True)

    @cached_property
    def blas(self) -> Blas:
        return Blas(self.stream.ptr, self.gpu.allocate(WORKSPACE_BYTES))

    def follow(self, stream: Any) -> None:
        """Lets nothing start before what the other stream has been given so far has ended."""
        self.stream.wait_event(stream.record(self._mark))

    def copy(self, target: int, source: int, size: int) -> None:
        """Either address may be the host's."""
        if size:
            self._runtime.memcpyAsync(target, source, size, self._runtime.memcpyDefault, self.stream.ptr)

    def clear(self, target: int, size: int) -> None:
        if size:
            self._runtime.memsetAsync(target, 0, size, self.stream.ptr)

    def capture(self, launches: Callable[[], None]) -> Callable[[], None]:
        """Records the launches without running them, and gives what replays them."""
        self.stream.begin_capture()
        try:
            launches()
        finally:
            graph = self.stream.end_capture()
        return lambda: graph.launch(self.stream)
