"""The runs in flight of a network or a batcher: counts them, and lets closing wait for them or stop them.

Every request passes through here, so it takes no lock. A run registers before it looks at `closed`,
and closing sets that before it looks at the runs, so neither can miss the other.
"""

from __future__ import annotations

import asyncio
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from time import perf_counter
from typing import Any, TypeVar

from executors.protocol import outlast
from graph.errors import ClosedError

T = TypeVar("T")

RECENT_RUNS = 1024
POLL_SECONDS = 0.0005


class Flight:
    __slots__ = ("aborted", "failed", "start", "task")
    aborted: bool
    failed: bool
    start: float
    task: asyncio.Task[Any] | None


class Flights:
    """`abort` is to stop the runs that have no task to cancel."""

    def __init__(
        self,
        owner: str,
        drained: Callable[[], object] = lambda: None,
        abort: Callable[[], object] = lambda: None,
    ) -> None:
        self.owner, self._abort_blocking = owner, abort
        self.active: set[Flight] = set()
        self.runs = self.failures = 0
        self.seconds: deque[float] = deque(maxlen=RECENT_RUNS)
        self.closed = self._aborting = False
        self._draining = threading.RLock()
        self._drained: Future[None] = Future()
        self._drained.set_running_or_notify_cancel()
        self._drained.add_done_callback(lambda _: drained())

    def enter(self) -> Flight:
        flight = Flight()
        flight.aborted = flight.failed = False
        flight.task, flight.start = None, perf_counter()
        self.active.add(flight)
        if self.closed:
            self.active.remove(flight)
            self._settle()
            raise ClosedError(f"{self.owner} is closed")
        return flight

    def leave(self, flight: Flight) -> None:
        self.active.remove(flight)
        if flight.failed:
            self.failures += 1
        else:
            self.runs += 1
            self.seconds.append(perf_counter() - flight.start)
        if self.closed:
            self._settle()

    def reserve(self) -> Flight:
        """Enters for a run that counts as failed until it says otherwise. The caller must `leave`."""
        flight = self.enter()
        flight.failed = True
        return flight

    @contextmanager
    def blocking(self) -> Iterator[Flight]:
        flight = self.reserve()
        try:
            yield flight
            flight.failed = False
        finally:
            self.leave(flight)

    async def fly(
        self, work: Callable[[Any], Awaitable[T]], argument: Any, reserved: Flight | None = None
    ) -> T:
        """An abort cancels the work, but reaches the caller as an error: its task is not ours to end."""
        flight = reserved or self.enter()
        flight.task = task = asyncio.current_task()
        flight.failed = True
        try:
            if self._aborting:
                raise ClosedError(f"{self.owner} was closed before the run started")
            result = await work(argument)
            flight.failed = False
            return result
        except asyncio.CancelledError:
            if flight.aborted and task is not None and task.cancelling() == 1:
                raise ClosedError(f"{self.owner} was closed during the run") from None
            raise
        finally:
            flight.task = None
            if flight.aborted and task is not None:
                task.uncancel()
            if reserved is None:
                self.leave(flight)

    def _settle(self) -> None:
        with self._draining:
            if not self.active and not self._drained.done():
                self._drained.set_result(None)

    def close(self) -> None:
        self.closed = True
        self._settle()

    async def aclose(self) -> None:
        self.close()
        try:
            await asyncio.wrap_future(self._drained)
        except asyncio.CancelledError:
            self._aborting = True
            self._abort_blocking()
            await outlast([asyncio.create_task(self._abort())])
            raise

    async def _abort(self) -> None:
        """Cancels the runs that have a task, and waits for them."""

        def cancel(flight: Flight) -> None:
            if flight.task is not None and not flight.aborted:
                flight.aborted = flight.task.cancel()

        def is_stoppable(flight: Flight) -> bool:
            return (task := flight.task) is not None and task.get_loop().is_running()

        for flight in self.active.copy():
            if (task := flight.task) is not None:
                with suppress(RuntimeError):  # its loop is closed
                    task.get_loop().call_soon_threadsafe(cancel, flight)
        while any(map(is_stoppable, self.active.copy())):
            await asyncio.sleep(POLL_SECONDS)
