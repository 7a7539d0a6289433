"""A linked program, ready to run on any number of threads and event loops at once."""

from __future__ import annotations

import asyncio
from collections import deque
from contextlib import suppress
from time import perf_counter
from typing import Any
from weakref import WeakValueDictionary, ref

import numpy as np

from executors.budget import MOST, default_limit
from executors.native.completion import Mailbox, mailbox
from executors.native.llvm.jit import link
from executors.native.patience import CROWDED, POSTING_CYCLES, patience_after
from executors.native.pool import runtime, words
from executors.native.program import Program, Site
from executors.native.resources import Resources, Store
from executors.native.runtime.layout import TINY, Frame, Mode
from executors.protocol import ABORTED
from graph.dims import Symbol
from graph.errors import ClosedError
from graph.types import Array

MAX_IDLE_FRAMES = 256


# Networks that share a model share its idle workspaces too. A run takes one for itself, so they still overlap.
_stores: WeakValueDictionary[Program, Store] = WeakValueDictionary()


class _Context:
    """A frame, with the entry functions that are bound to it."""

    __slots__ = ("__weakref__", "address", "begin", "call", "cancel", "collect", "words")

    def __init__(self, template: Array, bind: Any) -> None:
        frame = words(template.size)
        frame[:] = template
        self.words, self.address = frame.data, frame.ctypes.data
        self.call, self.begin = bind("call", self.address), bind("begin", self.address)
        self.collect, self.cancel = bind("collect", self.address), bind("cancel", self.address)


def _unseen(*objects: object) -> Array:
    """Holds objects out of the collector's sight, so none of them may refer to the holder.

    The collector finalises a dead cycle in any order, and a `__del__` or a suspended run in it may still call
    generated code. It does not look inside arrays, so what one holds lasts until the array is really freed.
    """
    return np.fromiter(objects, object)


class Region:
    """Both ways to run give the outputs, or None if the arrays are not exactly what the program takes.

    `held` is the memory that a run has from its other tasks, which counts toward `max_bytes`.
    """

    def __init__(
        self, program: Program, threads: int, resources: Resources | None = None, max_bytes: int | None = None
    ) -> None:
        self.program, self._resources = program, resources or Resources()
        self._runtime = runtime(*program.runtime)
        entries = {Frame.PREPARE: "prepare", Frame.BODY: "body", Frame.FINISH: "finish"}
        self._library = link(program.code, entries.values(), self._runtime.addresses)
        self._constants = {
            word: np.require(data, requirements=["C", "A"]) for word, data in program.constants.items()
        }
        self._store, crew = (
            self._resources.store or _stores.setdefault(program, Store()),
            self._resources.crew,
        )
        self._store.attach(self._runtime)
        self._kept = _unseen(self._library, None if self._resources.store else self._store)
        self._shelf, workers = (
            self._store.shelf,
            crew.workers(self._runtime) if crew else self._runtime.workers,
        )
        self._patience = TINY
        self._idle: deque[_Context] = deque(maxlen=MAX_IDLE_FRAMES)
        self._contexts: set[ref[_Context]] = set()
        frame = self._template = np.zeros(program.words, np.int64)
        for entry, name in entries.items():
            frame[entry] = self._library[name]
        for word, data in self._constants.items():
            frame[word] = data.ctypes.data
        for word, dtype in program.dtypes.items():
            frame[word] = id(dtype)
        frame[Frame.THREADS], frame[Frame.POOL] = min(threads, workers.count), workers.pool.ctypes.data
        frame[Frame.SHELF], frame[Frame.BLOCKS] = self._shelf.ctypes.data, program.blocks
        frame[Frame.LATE_OUTPUTS] = program.late_outputs
        frame[Frame.MAX_BYTES] = min(max_bytes or default_limit(), MOST)

    @property
    def idle_bytes(self) -> int:
        """Whoever brings a store counts what it holds."""
        return 0 if self._resources.store else self._store.idle_bytes

    def close(self) -> None:
        """Frees the scratch memory that no run is using."""
        self._store.clear()
        self._runtime.sweeper.clear_spares()

    def abort(self) -> None:
        """Makes every run stop and raise ClosedError, now and from now on."""
        self._template[Frame.ABORTED] = 1
        for reference in self._contexts.copy():
            if (context := reference()) is not None:
                context.words[Frame.ABORTED] = context.words[Frame.CANCEL] = 1

    def _context(self) -> _Context:
        context = _Context(self._template, self._runtime.bind)
        self._contexts.add(ref(context, self._contexts.discard))
        if self._template[Frame.ABORTED]:  # perhaps since it was copied
            context.words[Frame.ABORTED] = 1
        return context

    def _sizes(self, context: _Context) -> dict[Symbol, int]:
        return {symbol: context.words[word] for word, symbol in self.program.symbols.items()}

    def _error(self, context: _Context, status: int) -> BaseException:
        if status < 0:
            return ClosedError(ABORTED) if context.words[Frame.ABORTED] else asyncio.CancelledError()
        details = context.words[Frame.DETAIL], context.words[Frame.DETAIL + 1]
        return self.program.sites[status - 1].error(self._sizes(context), details)

    def run_sync(self, arrays: tuple[Any, ...], held: int = 0) -> tuple[Array, ...] | None:
        try:
            context = self._idle.pop()
        except IndexError:
            context = self._context()
        if held:
            context.words[Frame.ELSEWHERE] = held
        result: tuple[Array, ...] | int | None = context.call(arrays)
        if type(result) is int:
            raise self._error(context, result)
        self._idle.append(context)
        return result  # type: ignore[return-value]

    async def run(
        self, arrays: tuple[Any, ...], yields: bool = False, crowd: int = 1, held: int = 0
    ) -> tuple[Array, ...] | None:
        """With `yields`, the loop turns once even if the work is done in place.

        `crowd` counts the runs in flight, all of which may want the loop's thread in the same turn.
        """
        loop = asyncio.get_running_loop()
        box = mailbox(loop)
        try:
            context = self._idle.pop()
        except IndexError:
            context = self._context()
        if held:
            context.words[Frame.ELSEWHERE] = held
        words, is_alone = context.words, yields and crowd == 1 and not (box.pending or box.is_borrowed)
        words[Frame.PIPE] = box.writer
        words[Frame.IN_PLACE] = self._patience if is_alone else TINY if crowd < CROWDED else POSTING_CYCLES
        start = perf_counter()
        try:
            result: tuple[Array, ...] | int | None = context.begin(arrays)
        except BaseException:  # Ctrl-C surfaces as the call returns, and a worker may have the frame by then
            if context.words[Frame.MODE] == Mode.POSTED:
                box.pending[context.address] = context.cancel, (self, context, arrays)
                box.withdraw(context.address)
            raise
        if result == 0:
            box.pending[context.address] = context.cancel, (self, context, arrays)
            try:
                await box.wait(loop, context.address)
            except asyncio.CancelledError:
                await _stop(loop, box, context)
                raise
            except GeneratorExit:  # the loop was closed under the task
                if context.address not in box.pending:
                    context.collect(None)
                raise
            result, yields = context.collect(None), False
        cycles = words[Frame.METER]
        if is_alone and (cycles > TINY or not self._patience):
            self._patience = patience_after(words[Frame.ESTIMATE], cycles, perf_counter() - start)
        if type(result) is not int:
            self._idle.append(context)
        if yields:
            await (box.repay() if cycles > TINY else asyncio.sleep(0))
        if type(result) is int:
            raise self._error(context, result)
        return result  # type: ignore[return-value]

    def profile(self, arrays: tuple[Any, ...], runs: int = 1) -> list[tuple[Site, float]]:
        """The mean seconds that each kernel takes in a run."""
        nanoseconds = np.sum([self.measure(arrays)[1][:, 0] for _ in range(runs)], 0)
        timed = zip(self.program.sites, nanoseconds.tolist(), strict=True)
        return [(site, total / runs / 1e9) for site, total in timed if site.kernel]

    def measure(self, arrays: tuple[Any, ...]) -> tuple[tuple[Array, ...] | None, Array, dict[Symbol, int]]:
        """As `run_sync`, with each site's nanoseconds and launches, and the last value of each symbol."""
        try:
            context = self._idle.pop()
        except IndexError:
            context = self._context()
        counts = np.zeros((len(self.program.sites) + 1, 2), np.int64)
        context.words[Frame.PROFILE] = counts.ctypes.data
        if type(result := context.call(arrays)) is int:
            raise self._error(context, result)
        context.words[Frame.PROFILE] = 0
        sizes = self._sizes(context)
        self._idle.append(context)
        return result, counts[1:], sizes


async def _stop(loop: asyncio.AbstractEventLoop, box: Mailbox, context: _Context) -> None:
    """Returns only when no thread works for the run, however often the task is cancelled meanwhile."""
    box.withdraw(context.address)
    while context.address in box.pending:
        with suppress(asyncio.CancelledError):
            await box.wait(loop, context.address)
    context.collect(None)
