"""Merges concurrent requests into batches.

There is no timer. A batch starts as soon as one of a few lanes is free, with whatever has queued by
then, so batches grow with the load and a lone request waits for nothing.
"""

from __future__ import annotations

import asyncio
from collections.abc import Mapping, Sequence
from contextvars import copy_context
from functools import partial
from itertools import islice
from typing import Any, Literal, Self

import numpy as np
from attrs import Factory, define, frozen

from executors.protocol import Run, outlast
from graph.errors import HybridError, OptionError, OverloadError
from graph.types import Array
from hybrid.executor import HybridModelExecutor, picker
from hybrid.flights import Flights
from hybrid.options import positive
from hybrid.padding import require_inert
from hybrid.stacking import Form, Stacking
from hybrid.stream import Carry, Stream

MAX_FORMS = 4096
# Copying this many elements holds up the loop for about a tenth of a millisecond.
COPY_IN_PLACE = 1 << 18
# The share of a batch that may be padding.
MAX_WASTE = 0.05
# How far down the queue to look for requests of a similar length.
LOOK_AHEAD = 256


@define(eq=False)
class _Request:
    arrays: Sequence[Array]
    form: Form
    kind: object
    answer: asyncio.Future[dict[str, Any]]
    batch: _Batch | None = None


@define(eq=False)
class _Batch:
    requests: list[_Request]
    task: asyncio.Task[None] | None = None
    abandoned: int = 0


@frozen
class BatcherStats:
    requests: int  # that were answered
    batches: int
    queued: int


@define(eq=False)
class _Queue:
    """Dicts serve as ordered sets."""

    oldest_first: dict[_Request, None] = Factory(dict)
    by_kind: dict[object, dict[_Request, None]] = Factory(dict)

    def add(self, request: _Request) -> None:
        self.oldest_first[request] = self.by_kind.setdefault(request.kind, {})[request] = None

    def remove(self, request: _Request) -> None:
        alike = self.by_kind[request.kind]
        del self.oldest_first[request], alike[request]
        if not alike:
            del self.by_kind[request.kind]

    def choose(self, max_rows: int, pads: bool) -> list[_Request]:
        """The oldest request, so that none starves, and those that suit it best."""
        first = next(iter(self.oldest_first))
        others = list(islice(self.by_kind[first.kind], 1, max(max_rows, LOOK_AHEAD * pads)))
        chosen, rows, longest = [first], first.form.rows, first.form.length
        useful = rows * longest
        if pads:
            others.sort(key=lambda request: abs(request.form.length - first.form.length))
        for request in others:
            form = request.form
            if rows + form.rows > max_rows:
                continue
            if pads:
                wider, more = max(longest, form.length), useful + form.rows * form.length
                if more < (1 - MAX_WASTE) * wider * (rows + form.rows):
                    continue
                longest, useful = wider, more
            rows += form.rows
            chosen.append(request)
        return chosen


class Batcher:
    """Use it with `async with`, on one event loop. Entering it refuses a model that it cannot batch.

    `axes` gives the batch axis of each input that has one. `pad` gives the value that lengthens each
    input's other open axes, and `example` a request to test that on, if one cannot be made up.
    """

    def __init__(
        self,
        network: HybridModelExecutor,
        axes: Mapping[str, int],
        *,
        pad: Mapping[str, Any] | None = None,
        example: Mapping[str, Any] | None = None,
        max_batch: int = 32,
        max_queue: int = 1024,
        when_full: Literal["wait", "refuse"] = "wait",
        concurrency: int = 2,
    ) -> None:
        if not isinstance(network, HybridModelExecutor):
            raise OptionError(f"a Batcher takes a network, as from hybrid.load, not {type(network).__name__}")
        if network._gpu is not None and network._gpu.staying:
            raise OptionError(
                "a Batcher cuts its outputs apart on the host, so they cannot be device_outputs"
            )
        if when_full not in ("wait", "refuse"):
            raise OptionError(f"when_full must be 'wait' or 'refuse', not {when_full!r}")
        if example is not None and not pad:
            raise OptionError("example serves only to test `pad=`")
        self.network = network
        self._axes, self._pad, self._example = axes, {} if pad is None else pad, example
        self._max_rows, self._lanes = positive("max_batch", max_batch), positive("concurrency", concurrency)
        self._room, self._refuses = asyncio.Semaphore(positive("max_queue", max_queue)), when_full == "refuse"
        self._flights, self._queue = Flights("the batcher"), _Queue()
        self._forms: dict[object, Form] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._starting = False
        self._batches = 0
        self._loop: asyncio.AbstractEventLoop | None = None

    async def __aenter__(self) -> Self:
        run, network = Run(blocking=False), self.network
        stacking = await run.offload(partial(Stacking.of, network.model, self._axes, self._pad))
        if stacking.padded:
            example = None
            if self._example is not None:
                example = picker(stacking.names)(await network._convert(self._example, run))
            await require_inert(stacking, network.run, example)
        self._stacking, self._pick, self._arity = stacking, picker(stacking.names), len(stacking.names)
        self._shared = [position for position, axis in enumerate(stacking.axes) if axis is None]
        self._max_rows = min(self._max_rows, stacking.batch.high)
        # A batch belongs to no one caller, so it must not see the context variables of any.
        self._loop, self._context = asyncio.get_running_loop(), copy_context()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Refuses new requests and answers the others, or cancels them if it is itself cancelled.

        The network stays open.
        """
        try:
            await self._flights.aclose()
        finally:
            await outlast(list(self._tasks))

    def stats(self) -> BatcherStats:
        return BatcherStats(self._flights.runs, self._batches, len(self._queue.oldest_first))

    def stream(
        self,
        carry: Mapping[str, str],
        initial: Mapping[str, Any],
        fixed: Mapping[str, Any] | None = None,
    ) -> Stream:
        """As `Network.stream`, but its steps are batched with those of other streams."""
        return Stream(Carry.of(self.network.model, carry, initial, fixed), self.run)

    async def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """As `Network.run`."""
        return await self._flights.fly(self._run, feeds)

    async def _run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        loop = asyncio.get_running_loop()
        if loop is not self._loop:
            raise HybridError("a Batcher serves only inside its `async with`, and on the loop of that")
        try:
            arrays = self._pick(feeds)
            form = self._forms.get(_outline(arrays)) if len(feeds) == self._arity else None
        except (LookupError, TypeError, AttributeError):
            form = None
        if form is None:
            converted = await self.network._convert(feeds, Run(blocking=False))
            arrays = self._pick(converted)
            # A request that overrides a default needs a plan of its own.
            if len(converted) > self._arity or (form := self._learn(arrays)) is None:
                return await self.network.run(converted)
        if self._refuses and self._room.locked():
            raise OverloadError(f"the batcher's queue is full, with {len(self._queue.oldest_first)} requests")
        await self._room.acquire()
        kind = form.kind, *[arrays[position].tobytes() for position in self._shared]
        request = _Request(arrays, form, kind, loop.create_future())
        self._queue.add(request)
        if not self._starting:
            self._wake()
        try:
            return await request.answer
        except asyncio.CancelledError:
            await self._withdraw(request)
            raise

    def _learn(self, arrays: Sequence[Array]) -> Form | None:
        outline = _outline(arrays)
        if (form := self._forms.get(outline) or self._stacking.form(arrays)) is not None:
            if len(self._forms) >= MAX_FORMS:
                self._forms.clear()
            self._forms[outline] = form
        return form

    async def _withdraw(self, request: _Request) -> None:
        """A batch goes on for as long as anyone waits for it."""
        if (batch := request.batch) is None:
            self._queue.remove(request)
            self._room.release()
            return
        batch.abandoned += 1
        if batch.abandoned == len(batch.requests) and batch.task is not None:
            batch.task.cancel()
            await outlast([batch.task])

    def _wake(self, finished: asyncio.Task[None] | None = None) -> None:
        """Batches start on the loop's next turn, so that requests which arrive together share one."""
        if finished is not None:
            self._tasks.remove(finished)
        if self._queue.oldest_first and not self._starting and len(self._tasks) < self._lanes:
            self._starting = True
            asyncio.get_running_loop().call_soon(self._start, context=self._context)

    def _start(self) -> None:
        self._starting = False
        while self._queue.oldest_first and len(self._tasks) < self._lanes:
            batch = _Batch(self._queue.choose(self._max_rows, bool(self._stacking.padded)))
            for request in batch.requests:
                request.batch = batch
                self._queue.remove(request)
                self._room.release()
            batch.task = asyncio.create_task(self._answer(batch.requests))
            batch.task.add_done_callback(partial(self._finish, batch))
            self._tasks.add(batch.task)

    def _finish(self, batch: _Batch, task: asyncio.Task[None]) -> None:
        if task.cancelled():
            for request in batch.requests:
                request.answer.cancel()
        batch.requests, batch.task = [], None  # a cycle would keep the inputs until the next collection
        self._wake(task)

    async def _answer(self, requests: list[_Request]) -> None:
        """A batch that fails is run again in halves, until the failure is with the request that caused it."""
        if not (requests := [request for request in requests if not request.answer.done()]):
            return
        try:
            results = await self._compute(requests)
        except Exception as error:
            if len(requests) > 1:
                results = None
            else:
                if not requests[0].answer.done():
                    requests[0].answer.set_exception(error)
                return
        if results is None:
            await self._answer(requests[: len(requests) // 2])
            await self._answer(requests[len(requests) // 2 :])
            return
        for request, outputs in zip(requests, results, strict=True):
            if not request.answer.done():
                request.answer.set_result(outputs)

    async def _compute(self, requests: list[_Request]) -> list[dict[str, Any]]:
        network, stacking = self.network, self._stacking
        self._batches += 1
        if len(requests) == 1:
            return [await network.run(dict(zip(stacking.names, requests[0].arrays, strict=True)))]
        forms = [request.form for request in requests]
        run = Run(blocking=sum([form.elements for form in forms]) <= COPY_IN_PLACE)
        feeds = await run.offload(partial(stacking.stack, [request.arrays for request in requests]))
        # Only the first plan is known to keep the rows apart.
        outputs = await network._flights.fly(partial(network._run, plans=1), feeds)
        return await run.offload(partial(stacking.split, outputs, forms))


def _outline(arrays: Sequence[Any]) -> object:
    return tuple([type(array) is np.ndarray and (array.shape, array.dtype) for array in arrays])
