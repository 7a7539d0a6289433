"""The values that a network keeps between runs, and the turns that its runs take."""

from __future__ import annotations

import asyncio
import threading
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import Future
from contextlib import asynccontextmanager
from typing import Any

from graph.errors import HybridError, InputError, NodeError
from hybrid.model import State


class Variables:
    """Runs take turns in the order of their arrival, from whatever thread or loop they come."""

    def __init__(self, states: Sequence[State]) -> None:
        self.states = states
        self.values = [state.initial for state in states]
        self._lock = threading.Lock()
        self._last: Future[None] = Future()
        self._last.set_result(None)
        self._awaiting: Counter[int] = Counter()  # the unfinished runs of each thread

    @asynccontextmanager
    async def turn(self, blocking: bool) -> AsyncIterator[None]:
        thread, mine = threading.get_ident(), Future[None]()
        mine.set_running_or_notify_cancel()  # so that a cancelled follower cannot cancel it
        with self._lock:
            if blocking and self._awaiting[thread]:
                raise HybridError(
                    "this call would block the event loop that an earlier run needs to finish: "
                    "runs of a network with variables take turns, so await `run` here"
                )
            previous, self._last = self._last, mine
            self._awaiting[thread] += 1
        try:
            if blocking:
                previous.result()
            elif not previous.done():
                await asyncio.wrap_future(previous)
            yield
        finally:
            with self._lock:
                self._awaiting -= Counter([thread])
            previous.add_done_callback(lambda _: mine.set_result(None))

    def commit(self, values: Sequence[Any]) -> None:
        """Stores all the values or, if one does not fit its variable, none."""
        try:
            self.values = [state.input.convert(v) for state, v in zip(self.states, values, strict=True)]
        except InputError as error:
            raise NodeError(f"cannot assign to a variable: {str(error).removeprefix('input ')}") from None
