"""How a worker wakes an event loop: it writes its frame's address to a pipe that the loop reads."""

from __future__ import annotations

import asyncio
import atexit
import os
import select
import weakref
from collections.abc import Callable
from contextvars import Context
from typing import Any


class Mailbox:
    """The pipe of one event loop, and the runs that will report to it."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._reader, self.writer = os.pipe()
        os.set_blocking(self._reader, False)
        # For each frame: how to cancel its run, and the objects that must outlive that.
        self.pending: dict[int, tuple[Callable[[None], bool], Any]] = {}
        self._waiters: dict[int, asyncio.Future[None]] = {}
        self.is_borrowed = False
        self.loop = weakref.ref(loop)
        Context().run(loop.add_reader, self._reader, self._deliver)  # a reader keeps its context alive
        for end in (self._reader, self.writer):
            weakref.finalize(self, os.close, end).atexit = False

    def wait(self, loop: asyncio.AbstractEventLoop, address: int) -> asyncio.Future[None]:
        future = self._waiters[address] = loop.create_future()
        return future

    async def repay(self) -> None:
        """Lets the loop turn after a run has borrowed its thread, and lets no other run borrow it meanwhile."""
        self.is_borrowed = True
        try:
            await asyncio.sleep(0)
        finally:
            self.is_borrowed = False

    def withdraw(self, address: int) -> None:
        """Cancels a run. It stays pending if a worker has it."""
        if address in self.pending and self.pending[address][0](None):
            self._forget(address)

    def _forget(self, address: int) -> asyncio.Future[None] | None:
        del self.pending[address]
        return self._waiters.pop(address, None)

    def _finished(self) -> list[asyncio.Future[None]]:
        try:
            addresses = memoryview(os.read(self._reader, 4096)).cast("q")
        except BlockingIOError:
            return []
        return [future for future in map(self._forget, addresses) if future is not None]

    def _deliver(self) -> None:
        for future in self._finished():
            if not future.done():
                future.set_result(None)

    def abandon(self) -> None:
        """Stops the runs of a loop that will not turn again, and waits until they have let go of their arrays."""
        for address in list(self.pending):
            self.withdraw(address)
        poller = select.poll()
        poller.register(self._reader, select.POLLIN)
        while self.pending:
            poller.poll()
            self._finished()


_mailboxes: dict[int, Mailbox] = {}  # by the loop's id, so that one which nobody closes can be collected


def mailbox(loop: asyncio.AbstractEventLoop) -> Mailbox:
    if (known := _mailboxes.get(id(loop))) is not None:
        return known
    for box in _mailboxes.copy().values():
        if (old := box.loop()) is not None and old.is_closed():
            _discard(id(old))
    weakref.finalize(loop, _discard, id(loop)).atexit = False
    return _mailboxes.setdefault(id(loop), Mailbox(loop))


def _discard(key: int) -> None:
    if (box := _mailboxes.pop(key, None)) is not None:
        box.abandon()


@atexit.register
def _abandon_all() -> None:
    for box in _mailboxes.copy().values():
        if (loop := box.loop()) is not None and not loop.is_running():
            box.abandon()


os.register_at_fork(after_in_child=_mailboxes.clear)
