"""What a request to a network on the GPU needs: arrays that are already there, and outputs that stay there.

A request is *adopted* on the caller's thread, because the current streams of CuPy and of other libraries are
that thread's. From then on an array on the GPU is a CuPy array, which is ready once the caller's stream is.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from executors.cuda.device import Gpu
from executors.cuda.executor import DTYPES, GpuWork
from executors.protocol import Run, Task
from graph.errors import InputError
from graph.types import TensorType, type_of
from hybrid.inputs import UNREADABLE, Input
from hybrid.model import HybridModel
from hybrid.partition import ON_GPU
from hybrid.scheduler import Scheduler

_DLPACK_CUDA = (2, 13)  # plain and managed memory


class Adopted(dict[str, Any]):
    """A request. What is wrong with it is raised by its run, as with any other."""

    stream: Any
    resident: dict[str, Any]  # the inputs on the GPU, which stay alive while a copy of them may be pending
    targets: dict[str, tuple[Any, Any]]  # for outputs: what the caller gave, and a CuPy array on its memory
    error: InputError | None = None


class _Routes(NamedTuple):
    host_arguments: frozenset[int]  # those that the host reads
    to_host: dict[Task, tuple[bool, ...]]


def _is_on_gpu(value: Any) -> bool:
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack_device__"):
        return False
    return value.__dlpack_device__()[0] in _DLPACK_CUDA


class GpuBorder:
    """Serves all the runs of one network."""

    def __init__(self, gpu: Gpu, model: HybridModel, device_outputs: Collection[str]) -> None:
        self._gpu, self._inputs, self._names = gpu, dict(model.inputs), tuple(model.outputs)
        self.staying = frozenset(k for k, name in enumerate(self._names) if name in device_outputs)
        self._routes: WeakKeyDictionary[Scheduler, dict[frozenset[int], _Routes]] = WeakKeyDictionary()

    def adopt(self, feeds: Any, out: Any) -> tuple[Any, Any]:
        """The request, and what is left of `out` for the host."""
        if isinstance(feeds, Adopted) or not isinstance(feeds, Mapping):
            return feeds, out
        request, gpu = Adopted(feeds), self._gpu
        request.resident, request.targets = {}, {}
        try:
            with gpu.current():
                for name, value in feeds.items():
                    if name in self._inputs and _is_on_gpu(value):
                        array = request.resident[name] = self._view(value, name)
                        request[name] = gpu.dense(_checked(self._inputs[name], array))
                if isinstance(out, Mapping):
                    given = {name: v for name, v in out.items() if name in self._names and _is_on_gpu(v)}
                    request.targets = {name: (v, self._view(v, name)) for name, v in given.items()}
                    out = {name: value for name, value in out.items() if name not in given}
                    self._require_apart(request.targets)
        except InputError as error:
            request.error = error
        request.stream = gpu.caller_stream()
        return request, out

    def _view(self, value: Any, name: str) -> Any:
        try:
            array = self._gpu.view(value)
        except UNREADABLE as error:
            raise InputError(f"{name!r} cannot be read as an array: {error}") from error
        if array.data.device_id != self._gpu.number and array.size:
            raise InputError(
                f"{name!r} is on cuda:{array.data.device_id}, but the network is on cuda:{self._gpu.number}"
            )
        return array

    def _require_apart(self, targets: Mapping[str, tuple[Any, Any]]) -> None:
        end, last = 0, ""
        for name, (_, array) in sorted(targets.items(), key=lambda item: item[1][1].data.ptr):
            if not array.flags.c_contiguous:
                raise InputError(f"out: {name!r} is on the GPU, so it must be C-contiguous")
            if array.size and array.data.ptr < end:
                raise InputError(f"out: {last!r} and {name!r} share memory")
            end, last = max(end, array.data.ptr + array.nbytes), name

    def begin(self, request: Any, run: Run) -> Collection[str]:
        """The inputs that need no converting."""
        if not isinstance(request, Adopted):
            return ()
        if request.error is not None:
            raise request.error
        run.adopted, run.stream = request, request.stream
        return request.resident

    def _kept(self, request: Adopted) -> frozenset[int]:
        """The positions of the outputs that end on the GPU."""
        return self.staying.union(map(self._names.index, request.targets))

    async def enter(self, scheduler: Scheduler, arguments: Sequence[Any], run: Run) -> list[Any]:
        """Tells the tasks what stays on the GPU, and brings to the host the arguments that it reads."""
        known, kept = self._routes.setdefault(scheduler, {}), self._kept(run.adopted)
        if kept not in known:
            known[kept] = _routes(scheduler, kept)
        run.to_host, moved = known[kept].to_host, list(arguments)
        wanted = [k for k in known[kept].host_arguments if _is_on_gpu(arguments[k])]

        def download() -> None:
            for k in wanted:
                moved[k] = self._gpu.download(arguments[k])

        if wanted:
            await run.offload(partial(self._on_stream, download, run))
        return moved

    async def leave(self, results: list[Any], run: Run) -> list[Any]:
        """Puts on the GPU what should be there and is not, and fills the caller's arrays."""
        gpu, targets = self._gpu, {self._names.index(n): pair for n, pair in run.adopted.targets.items()}
        for k, (_, array) in targets.items():
            if type_of(array) != type_of(results[k]):
                found = "absent" if results[k] is None else type_of(results[k])
                raise InputError(f"out: {self._names[k]!r} is {type_of(array)}, but the output is {found}")
        strays = [
            k
            for k in self._kept(run.adopted)
            if isinstance(results[k], np.ndarray) and results[k].dtype in DTYPES
        ]

        def upload() -> None:
            for k in strays:
                results[k] = gpu.upload(results[k])
            for k, (given, array) in targets.items():
                gpu.assign(array, gpu.upload(results[k]))
                results[k] = given

        if strays or targets:
            await run.offload(partial(self._on_stream, upload, run))
        return results

    def _on_stream(self, copies: Any, run: Run) -> None:
        with self._gpu.current(), run.stream:
            copies()
            self._gpu.settle(run.stream, sleeps=not run.blocking)


def _checked(spec: Input, array: Any) -> Any:
    """Nothing is converted on the GPU, since whether that is exact would have to be awaited."""
    type_ = spec.type
    if isinstance(type_, TensorType) and not type_.shape and array.size == 1:
        array = array.reshape(())
    if not isinstance(type_, TensorType) or (array.dtype, array.ndim) != (type_.dtype, len(type_.shape)):
        raise InputError(f"input {spec.name!r} is {type_of(array)} on the GPU, but must be exactly {type_}")
    spec.require_sizes(array)
    return array


def _routes(scheduler: Scheduler, kept: frozenset[int]) -> _Routes:
    plan = scheduler.plan
    read_by_host = {slot for task in plan.tasks if task.executor not in ON_GPU for slot in task.inputs}
    times = Counter(plan.results)  # a value that is two outputs is copied by the host
    staying = {slot for k, slot in enumerate(plan.results) if k in kept and times[slot] == 1} - read_by_host
    to_host = {
        task: tuple(
            goes and slot not in staying for slot, goes in zip(each.outputs, work.border.to_host, strict=True)
        )
        for task, each in zip(scheduler.tasks, plan.tasks, strict=True)
        if isinstance(work := each.work, GpuWork)
    }
    arguments = range(len(plan.entry.types))
    return _Routes(frozenset(read_by_host.union(plan.results).intersection(arguments)), to_host)
