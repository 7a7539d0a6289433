"""The settings that fit a network into a program: callbacks, placement, queues, threads and memory.

They belong to one network and not to its model, so they are never cached or inherited. Only the ids of the
device and the stream are saved, as part of the option `device`.
"""

# ruff: noqa: RUF009  # the helper makes attrs fields

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from inspect import iscoroutinefunction
from typing import TYPE_CHECKING, Any, Protocol
from weakref import WeakValueDictionary

from attrs import evolve, field, fields, frozen

from executors.protocol import Run, read_only
from graph.errors import OptionError
from hybrid.log import logger
from hybrid.model import HybridModel
from hybrid.options import DEFINITIONS, Options, suggestion, values
from hybrid.partition import CUDA
from hybrid.ports import Device, Port
from hybrid.turns import Turn, Turns

if TYPE_CHECKING:
    from executors.cuda.memory import GpuResources
    from executors.native.resources import Resources

Callback = Callable[[dict[str, Any]], object]


class Allocator(Protocol):
    """Any thread may call it."""

    def allocate(self, device: Device, size: int, alignment: int) -> int:
        """The address of a new block."""

    def free(self, device: Device, address: int) -> object: ...


class Scratch:
    """Scratch memory for several networks, whose runs then take turns."""

    def __init__(self) -> None:
        self._turns = Turns()
        self._store: Any = None  # a native `Store`, or a GPU's `Arena`
        self._origin: tuple[Allocator | None, Device] | None = None

    @property
    def nbytes(self) -> int:
        """What it holds between runs."""
        return int(self._store.idle_bytes) if self._store else 0

    def _store_for(self, allocator: Allocator | None, device: Device, kind: Callable[[Any], object]) -> Any:
        from executors.native.resources import Memory

        is_plain = allocator is None and device.type == "cpu"  # whose ids are only labels
        device = Device() if is_plain else Device(device.type, device.id)
        origin = allocator, device
        with _lock:
            if self._store is None:
                memory = None
                if allocator is not None:
                    memory = Memory(partial(_allocate, allocator, device), partial(allocator.free, device))
                self._store, self._origin = kind(memory), origin
            elif origin != self._origin:
                raise OptionError("networks that share scratch need the same allocator, on the same device")
            return self._store


def _allocate(allocator: Allocator, device: Device, size: int, alignment: int) -> int:
    """Generated code is the caller, so a failure is a null address."""
    try:
        address = allocator.allocate(device, size, alignment)
        if address and address % alignment:
            allocator.free(device, address)
            raise ValueError(f"{address:#x} is not a multiple of {alignment}")
        return int(address or 0)
    except Exception:
        logger.exception("the allocator gave no block of %d bytes", size)
        return 0


def _function(value: Any) -> Any:
    if not callable(value) or iscoroutinefunction(value):
        raise ValueError("a plain function")
    return value


def _affinity(value: Any) -> Any:
    if callable(value):
        return _function(value)
    if not hasattr(os, "sched_setaffinity"):
        raise ValueError("a function of a worker's index on this system")
    usable, cpus = os.sched_getaffinity(os.getpid()), tuple(value) if isinstance(value, Iterable) else ()
    if not cpus or not all(values.is_whole(cpu) and cpu in usable for cpu in cpus):
        raise ValueError(f"a function of a worker's index, or a list of CPUs among {sorted(usable)}")
    return cpus


def _pin(cpus: tuple[int, ...], index: int) -> None:
    os.sched_setaffinity(0, {cpus[index % len(cpus)]})


def _allocator(value: Any) -> Any:
    if not all(callable(getattr(value, name, None)) for name in ("allocate", "free")):
        raise ValueError("an object with allocate(device, size, alignment) and free(device, address)")
    return value


def _scratch(value: Any) -> Any:
    if not isinstance(value, Scratch):
        raise ValueError("a hybrid.Scratch")
    return value


def _setting(default: Any, parse: Callable[[Any], Any]) -> Any:
    return field(default=default, metadata={"parse": parse})


@frozen
class Embedding:
    on_start: Callback | None = _setting(None, _function)
    on_finish: Callback | None = _setting(None, _function)
    device_inputs: tuple[str, ...] = _setting((), values.names)
    device_outputs: tuple[str, ...] = _setting((), values.names)
    device_id: int | None = _setting(None, values.integer(0))
    stream_id: int | None = _setting(None, values.integer(0))
    affinity: tuple[int, ...] | Callable[[int], object] | None = _setting(None, _affinity)
    scratch: Scratch | None = _setting(None, _scratch)
    allocator: Allocator | None = _setting(None, _allocator)

    @classmethod
    def split(cls, given: Mapping[str, Any]) -> tuple[Embedding, dict[str, Any]]:
        """Takes its own settings from among the options, and gives the rest back."""
        parsed = {}
        for name, value in given.items():
            if name in SETTINGS and value is not None:
                try:
                    parsed[name] = SETTINGS[name](value)
                except ValueError as error:
                    raise OptionError(f"{name} must be {error}, not {value!r}") from None
            elif name not in SETTINGS and name not in DEFINITIONS:
                hint = suggestion(name, [*SETTINGS, *DEFINITIONS])
                if hint != suggestion(name, DEFINITIONS):  # otherwise `Options` has more to say
                    raise OptionError(f"unknown option {name!r}{hint}")
        return cls(**parsed), {name: value for name, value in given.items() if name not in SETTINGS}

    def device(self, options: Options) -> Device:
        """The settings win over the ids in the option."""
        ids: dict[str, Any] = {"id": self.device_id, "stream": self.stream_id}
        return evolve(options.place, **{name: value for name, value in ids.items() if value is not None})

    def ports(self, model: HybridModel) -> tuple[dict[str, Port], dict[str, Port]]:
        """The inputs and the outputs."""
        port = partial(Port.of, device=self.device(model.options))
        inputs = {
            name: port(
                name, spec.type, is_host=name not in self.device_inputs, has_default=not spec.is_required
            )
            for name, spec in model.inputs.items()
        }
        outputs = model.outputs.items()
        return inputs, {name: port(name, t, is_host=name not in self.device_outputs) for name, t in outputs}

    def warn_of_unknown_names(self, model: HybridModel) -> None:
        for kind, names, known in (
            ("input", self.device_inputs, model.inputs),
            ("output", self.device_outputs, model.outputs),
        ):
            for name in names:
                if name not in known:
                    problem = f"device_{kind}s: the model has no {kind} {name!r}{suggestion(name, known)}"
                    warnings.warn(problem, stacklevel=6)

    def threads(self, options: Options) -> int | None:
        return options.threads or (len(self.affinity) if isinstance(self.affinity, tuple) else None)

    def resources(self, options: Options) -> Resources | GpuResources | None:
        """What the regions are linked with."""
        if options.place.type == CUDA:
            return self._on_gpu(self.device(options))
        if self.affinity is None and self.allocator is None and self.scratch is None:
            return None
        if options.executor == "host":
            raise OptionError(
                "affinity, allocator and scratch are for native code, so not for executor='host'"
            )
        from executors.native.pool import cores
        from executors.native.resources import Crew, Resources, Store

        store = crew = None
        if self.allocator is not None or self.scratch is not None:
            store = (self.scratch or Scratch())._store_for(self.allocator, self.device(options), Store)
        if self.affinity is not None:
            hook = partial(_pin, self.affinity) if isinstance(self.affinity, tuple) else self.affinity
            crew = Crew(self.threads(options) or cores(), hook)
        return Resources(store, crew)

    def _on_gpu(self, device: Device) -> GpuResources:
        from executors.cuda.device import gpu
        from executors.cuda.memory import Arena, GpuResources

        if self.affinity is not None:
            raise OptionError("affinity is for the threads of native code, so not for device='cuda'")
        found, scratch = gpu(device.id), self.scratch or Scratch()
        return GpuResources(found, device.stream, scratch._store_for(self.allocator, device, Arena))

    def passage(self, options: Options) -> Passage | None:
        """None if nothing stands between a request and its plan."""
        queues = [] if self.scratch is None else [self.scratch._turns]
        if (device := self.device(options)).stream is not None:
            with _lock:
                queues.append(_streams.setdefault(device, Turns()))
        if queues or self.on_start is not None or self.on_finish is not None:
            return Passage(tuple(queues), self.on_start, self.on_finish)
        return None


SETTINGS: dict[str, Callable[[Any], Any]] = {each.name: each.metadata["parse"] for each in fields(Embedding)}

_lock = threading.RLock()
_streams: WeakValueDictionary[Device, Turns] = WeakValueDictionary()


@frozen(eq=False)
class Passage:
    """What every run of a network goes through."""

    queues: tuple[Turns, ...] = ()
    on_start: Callback | None = None
    on_finish: Callback | None = None

    def start(self, request: Mapping[str, Any]) -> None:
        if self.on_start is not None:
            self.on_start({name: read_only(value) for name, value in request.items()})

    def finish(self, outputs: dict[str, Any]) -> None:
        if self.on_finish is not None:
            self.on_finish(outputs)

    @asynccontextmanager
    async def turn(self, run: Run) -> AsyncIterator[None]:
        joined: list[tuple[Turns, Turn]] = []
        try:
            # Joined in one step, so that two runs cannot each be ahead of the other in some queue.
            with _lock:
                joined.extend((queue, queue.join(run.blocking)) for queue in self.queues)
            for _, turn in joined:
                await turn.wait()
            yield
        finally:
            for queue, turn in joined:
                queue.leave(turn)
