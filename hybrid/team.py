"""Pairs each run of a network with the same run on the other ranks.

The nth run to start here belongs with the nth there. Runs are dealt out to a few lanes, each with a
communicator of its own. Those of one lane take turns, so that every communicator sees one order on all
ranks however the tasks are timed, and those of different lanes overlap.
"""

from __future__ import annotations

import asyncio
import os
import threading
import weakref
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar

from executors.collective.channel import Channel, place
from executors.collective.exchange import Exchange
from executors.protocol import Run, outlast
from graph.errors import HybridError, NodeError, OptionError
from hybrid.options import Options
from hybrid.turns import Turns

T = TypeVar("T")

LANES = 4


class Team:
    """Making one waits for every rank to make its own."""

    def __init__(self, options: Options) -> None:
        if options.shard not in (None, place()):
            raise OptionError(f"shard is {options.shard}, but this process's rank and count are {place()}")
        self._lanes = [(Channel(options.rank_timeout), Turns()) for _ in range(LANES)]
        self._started, self._lock, self._process = 0, threading.Lock(), os.getpid()
        self.close = weakref.finalize(self, _close, [channel for channel, _ in self._lanes], self._process)

    async def span(self, run: Run, work: Callable[[Run], Awaitable[T]]) -> T:
        """Awaits all of a run's work. It takes its number before it first suspends."""
        if os.getpid() != self._process:
            raise HybridError("MPI does not survive a fork: start each rank with mpiexec")
        with self._lock:
            run.session = session = _Session(run, *self._lanes[self._started % LANES])
            self._started += 1
        try:
            if not run.blocking:
                await run.pause()
            result = await work(run)
        except BaseException as error:
            with suppress(NodeError):  # this rank's own error says more
                await session.end(f"{type(error).__name__}: {error}".removesuffix(": "))
            raise
        await session.end()
        return result


def _close(channels: Sequence[Channel], process: int) -> None:
    for channel in channels if os.getpid() == process else ():
        channel.close()


class _Session:
    def __init__(self, run: Run, channel: Channel, turns: Turns) -> None:
        self._run, self._turns, self._turn = run, turns, turns.join(run.blocking)
        self._exchange, self._has_ended = Exchange(channel), False

    async def exchange(self) -> Exchange:
        await self._turn.wait()
        return self._exchange

    async def end(self, failure: str | None = None) -> None:
        """Cancellation waits for this, since a rank that left early would be a step behind for good."""
        if self._has_ended:
            return
        self._has_ended = True
        if self._run.blocking:
            return await self._end(failure)
        ending = asyncio.create_task(self._end(failure))
        await outlast([ending])
        ending.result()

    async def _end(self, failure: str | None) -> None:
        try:
            await self._run.offload(partial((await self.exchange()).end, failure))
        except (asyncio.CancelledError, KeyboardInterrupt):  # the loop or the program is shutting down
            self._exchange.channel.abandon()
            raise
        finally:
            self._turns.leave(self._turn)
