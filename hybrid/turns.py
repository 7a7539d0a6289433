"""A queue of runs that share state, and so take turns, from whatever thread or loop they come."""

from __future__ import annotations

import asyncio
import threading
from collections import deque
from concurrent.futures import Future

from graph.errors import HybridError


class Turn:
    __slots__ = ("blocking", "granted", "thread")

    def __init__(self, blocking: bool) -> None:
        self.blocking, self.thread = blocking, threading.get_ident()
        self.granted: Future[None] | None = None  # None if nothing was ahead of it

    def block(self) -> None:
        if self.granted is not None:
            self.granted.result()

    async def wait(self) -> None:
        """In a blocking run it does not suspend."""
        if self.blocking:
            self.block()
        elif self.granted is not None:
            await asyncio.wrap_future(self.granted)


class Turns:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._queue: deque[Turn] = deque()

    @property
    def is_busy(self) -> bool:
        return bool(self._queue)

    def require_unblocked(self) -> None:
        """Refuses to block a thread whose event loop holds an earlier turn."""
        if any(turn.thread == threading.get_ident() for turn in self._queue.copy()):
            raise HybridError(
                "this call would block the event loop that an earlier run needs to finish: "
                "runs that share state take turns, so await `run` here"
            )

    def join(self, blocking: bool) -> Turn:
        """The caller must `leave`, whether or not its turn has come."""
        turn = Turn(blocking)
        with self._lock:
            if self._queue:
                if blocking:
                    self.require_unblocked()
                turn.granted = Future()
                turn.granted.set_running_or_notify_cancel()  # so that a cancelled waiter cannot cancel it
            self._queue.append(turn)
        return turn

    def leave(self, turn: Turn) -> None:
        with self._lock:
            was_first = self._queue[0] is turn
            self._queue.remove(turn)
            granted = self._queue[0].granted if was_first and self._queue else None
        if granted is not None:
            granted.set_result(None)
