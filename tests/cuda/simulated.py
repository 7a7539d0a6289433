"""A test double for the parts of CuPy that Hybrid calls. No result from it is a GPU's.

It is as late and as strict as CUDA may be. A stream does nothing until something waits for it, new memory holds
NaN, an address must be alive when it is used, and a stream that is being captured refuses to be waited for.
"""

import ctypes
import mmap
import threading
import weakref
from bisect import bisect_right, insort
from collections import Counter, defaultdict, deque
from functools import partial
from types import SimpleNamespace

import numpy as np

from executors.cuda.program import MAX_THREADS
from tests.cuda.simulated_kernels import Kernels, run_assembler
from tests.native.harness import mprotect

DEVICES, CAPACITY = 2, 4 << 30
counts = Counter()  # of what has been asked of it
_lock = threading.RLock()


class _Thread(threading.local):
    def __init__(self):
        self.devices, self.streams = [0], defaultdict(list)


_thread = _Thread()


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"CUDA error {status}")
        self.status = status


class Device:
    def __init__(self, number):
        self.id = number

    def __enter__(self):
        _thread.devices.append(self.id)

    def __exit__(self, *_):
        _thread.devices.pop()


class Memory:
    """It ends against a page that may not be touched. Its addresses are never used again."""

    starts, alive, mappings = [], weakref.WeakValueDictionary(), deque(maxlen=1024)
    is_pinned = False

    def __init__(self, size):
        if size > CAPACITY:
            raise CUDARuntimeError(2)
        self.size, self.ptr, self.device_id = size, 0, _thread.devices[-1]
        if size:
            room = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
            self.mapping = mmap.mmap(-1, room + mmap.PAGESIZE, mmap.MAP_PRIVATE)
            whole = np.frombuffer(self.mapping, np.uint8)
            whole[:room] = 0xFF
            assert mprotect(whole.ctypes.data + room, mmap.PAGESIZE, 0) == 0
            self.ptr = whole.ctypes.data + (room - size) // 256 * 256
            with _lock:
                if self.ptr not in self.starts:
                    insort(self.starts, self.ptr)
                self.alive[self.ptr] = self

    def __del__(self):
        if getattr(self, "ptr", 0):
            self.mapping.madvise(mmap.MADV_DONTNEED)
            self.mappings.append(self.mapping)

    @classmethod
    def around(cls, address, size=1):
        """The live allocation that holds these bytes, or None."""
        with _lock:
            for position in reversed(range(bisect_right(cls.starts, address))):
                if (found := cls.alive.get(cls.starts[position])) is not None:
                    return found if address + size <= found.ptr + found.size else None
        return None


class PinnedMemory(Memory):
    is_pinned = True


def device_bytes():
    return sum(memory.size for memory in list(Memory.alive.values()) if not memory.is_pinned)


def require_on(number, address, size=1):
    found = Memory.around(address, size)
    assert found is not None and not found.is_pinned, f"{size} bytes at {address:#x} are not the GPU's"
    assert found.device_id == number, "the memory is another GPU's"


def view_at(address, shape, dtype, strides=None):
    interface = {
        "data": (address or 8, False),
        "shape": shape,
        "typestr": np.dtype(dtype).str,
        "strides": strides,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface | {"version": 3}))


class Event:
    def __init__(self, block=False, disable_timing=False):
        self.blocks, self.reach = block, lambda: None

    def synchronize(self):
        counts["sleeps" if self.blocks else "spins"] += 1
        self.reach()


live_streams = weakref.WeakValueDictionary()  # by pointer


class Stream:
    def __init__(self, non_blocking=False):
        self.ptr, self.device_id, self.non_blocking = id(self), _thread.devices[-1], non_blocking
        self.queue, self.done, self.captured = deque(), 0, None
        live_streams[self.ptr] = self

    def __enter__(self):
        assert self.device_id in (-1, _thread.devices[-1]), "the stream is another device's"
        _thread.streams[_thread.devices[-1]].append(self)
        return self

    def __exit__(self, *_):
        _thread.streams[_thread.devices[-1]].pop()

    def put(self, work):
        assert self.device_id in (-1, _thread.devices[-1]), "the stream is another device's"
        with _lock:
            (self.queue if self.captured is None else self.captured).append(work)

    def _reach(self, mark):
        with _lock:
            while self.done < mark:
                self.done += 1
                self.queue.popleft()()

    def record(self, event=None):
        assert self.captured is None
        event = event or Event()
        with _lock:
            event.reach = partial(self._reach, self.done + len(self.queue))
        return event

    def wait_event(self, event):
        self.put(event.reach)

    def synchronize(self):
        self.record().synchronize()

    def begin_capture(self):
        assert self.non_blocking and self.captured is None
        self.captured = []

    def end_capture(self):
        work, self.captured = self.captured, None
        counts["captures"] += 1

        def launch(stream):
            counts["replays"] += 1
            for item in work:
                stream.put(item)

        return SimpleNamespace(launch=launch)


Stream.null = Stream()
Stream.null.device_id = -1


def get_current_stream(device_id=-1):
    return [Stream.null, *_thread.streams[_thread.devices[-1] if device_id < 0 else device_id]][-1]


def memcpyAsync(target, source, size, kind, stream):
    """Pageable memory is read at once, as CUDA does."""
    assert kind == 4 and size > 0
    ends = [Memory.around(address, size) for address in (source, target)]
    on_gpu = tuple(end is not None and not end.is_pinned for end in ends)
    way = {(False, True): "to the GPU", (True, False): "to the host", (True, True): "within"}[on_gpu]
    counts.update({f"copies {way}": 1, f"bytes {way}": size})
    held = ctypes.string_at(source, size) if ends[0] is None else source
    checked = [address for address, end in zip((source, target), ends, strict=True) if end is not None]

    def copy():
        assert all(Memory.around(address, size) for address in checked), "the memory was freed"
        ctypes.memmove(target, held, size)

    live_streams[stream].put(copy)


def memsetAsync(target, value, size, stream):
    require_on(_thread.devices[-1], target, size)
    live_streams[stream].put(partial(ctypes.memset, target, value, size))


class Module:
    assembles = True

    def load(self, ptx):
        if self.assembles:
            run_assembler(ptx)
        self.kernels, self.device_id = Kernels(ptx), _thread.devices[-1]
        counts["kernels"] += len(self.kernels.counts)

    def get_function(self, name):
        kernels = self.kernels

        def run(blocks, block, arguments):
            for address in filter(None, arguments[: kernels.pointers[name]]):
                require_on(self.device_id, address - 1 if Memory.around(address) is None else address)
            kernels.run(name, blocks, block, arguments)

        def launch(grid, block, args, shared_mem=0, stream=None):
            assert type(grid) is type(block) is tuple and 0 < grid[0] < 2**31
            assert 0 < block[0] * block[1] <= MAX_THREADS and self.device_id == _thread.devices[-1]
            assert len(args) == kernels.counts[name] and all(type(argument) is int for argument in args)
            counts["launches"] += 1
            stream.put(partial(run, grid[0], block, args))

        return launch


_pool = defaultdict(list)  # as in CuPy, memory is free for its own stream as soon as its array dies


class ndarray:
    """Arithmetic waits for the current stream and uses NumPy."""

    __cuda_array_interface__ = None

    def __init__(self, values, owner):
        self.values, self.owner = values, owner
        self.shape, self.dtype, self.ndim, self.flags = values.shape, values.dtype, values.ndim, values.flags
        self.size, self.nbytes = values.size, values.nbytes
        self.data = SimpleNamespace(
            ptr=values.ctypes.data * bool(self.size), device_id=owner.memory.device_id
        )

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __dlpack_device__(self):
        return 2, self.data.device_id

    def __getitem__(self, key):
        return ndarray(self.values[key], self.owner)

    def reshape(self, shape):
        return ndarray(self.values.reshape(shape), self.owner)

    def get(self, order="C"):
        get_current_stream().synchronize()
        counts["bytes to the host"] += self.nbytes
        return self.values.copy(order)

    def copy(self, order="C"):
        copyto(result := empty(self.shape, self.dtype), self)
        return result

    real, imag = (
        property(lambda self, name=name: _computed(getattr)(self, name)) for name in ("real", "imag")
    )


class _Chunk:
    def __init__(self, size):
        free = _pool[get_current_stream().ptr, _thread.devices[-1], size]
        self.memory = free.pop() if free else Memory(size)
        weakref.finalize(self, free.append, self.memory)


def empty(shape, dtype):
    chunk = _Chunk(int(np.prod(shape)) * np.dtype(dtype).itemsize)
    return ndarray(view_at(chunk.memory.ptr, shape, dtype), chunk)


def copyto(target, source):
    get_current_stream().put(partial(np.copyto, target.values, source.values))


def asarray(array, order=None):
    if isinstance(array, ndarray):
        return array
    result, held = empty(np.shape(array), array.dtype), np.array(array)
    counts["bytes to the GPU"] += held.nbytes
    get_current_stream().put(partial(np.copyto, result.values, held))
    return result


def from_dlpack(exporter):
    """An exporter here gives the array itself, in the place of a capsule."""
    return exporter.__dlpack__(stream=get_current_stream().ptr)


def _computed(function):
    def plain(item):
        assert not isinstance(item, np.ndarray), "CuPy takes no arrays of the host"
        return list(map(plain, item)) if isinstance(item, list) else getattr(item, "values", item)

    def compute(*arguments, **keywords):
        get_current_stream().synchronize()
        return asarray(np.asarray(function(*map(plain, arguments), **keywords)))

    return compute


for _name in ("astype", "__add__", "__rmul__", "__rsub__"):
    setattr(ndarray, _name, lambda *arguments, name=_name: _computed(getattr(np.ndarray, name))(*arguments))


cupy = SimpleNamespace(
    ndarray=ndarray,
    empty=empty,
    copyto=copyto,
    asarray=asarray,
    from_dlpack=from_dlpack,
    float64=np.float64,
    compress=_computed(np.compress),
    stack=_computed(np.stack),
    argsort=_computed(lambda a, axis=-1, kind=None: np.argsort(a, axis, kind)),
    linalg=SimpleNamespace(det=_computed(np.linalg.det)),
    fft=SimpleNamespace(**{name: _computed(getattr(np.fft, name)) for name in ("fft", "ifft", "irfft")}),
    cuda=SimpleNamespace(
        Device=Device,
        Event=Event,
        Memory=Memory,
        Module=Module,
        PinnedMemory=PinnedMemory,
        Stream=Stream,
        get_current_stream=get_current_stream,
        driver=SimpleNamespace(CUDADriverError=type("CUDADriverError", (RuntimeError,), {})),
        runtime=SimpleNamespace(
            CUDARuntimeError=CUDARuntimeError,
            getDeviceCount=lambda: DEVICES,
            memcpyAsync=memcpyAsync,
            memcpyDefault=4,
            memsetAsync=memsetAsync,
        ),
    ),
)
