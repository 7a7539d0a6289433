"""The Python threads of this process: a pool for calls that block, and a loop for callers without one.

Both start on first use, sleep when idle, and start afresh in a forked child.
"""

from __future__ import annotations

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar

from graph.errors import HybridError

T = TypeVar("T")

# Python operators may block on I/O, so the pool is not sized by the cores.
MAX_THREADS = 256
_LOOP_THREAD = "hybrid-loop"


@cache
def pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(MAX_THREADS, "hybrid")


def _turn_forever(loop: asyncio.AbstractEventLoop) -> None:
    """A task passes these two errors to whoever awaits it, like any other, but also stops the loop."""
    while True:
        with suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()


class _Background:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None

    def loop(self) -> asyncio.AbstractEventLoop:
        with self._lock:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                threading.Thread(None, _turn_forever, _LOOP_THREAD, [self._loop], daemon=True).start()
            return self._loop


_background = _Background()
os.register_at_fork(after_in_child=_background.reset)
os.register_at_fork(after_in_child=pool.cache_clear)


def submit(work: Callable[[], Awaitable[T]], ended: Callable[[], object] = lambda: None) -> Future[T]:
    """Awaits `work()` on the background loop, with the caller's context variables.

    Cancelling the future cancels the work. `ended` is called once that has stopped, or if it never starts.
    """
    loop, future = _background.loop(), Future[T]()

    async def awaited() -> T:
        return await work()

    def deliver(task: asyncio.Task[T]) -> None:
        ended()
        error = None if task.cancelled() else task.exception()
        if task.cancelled():
            future.cancel()
        if not future.set_running_or_notify_cancel():
            return
        if error is None:
            future.set_result(task.result())
        else:
            future.set_exception(error)

    def start() -> None:
        task = loop.create_task(awaited())
        task.add_done_callback(deliver)
        # Naming `future` here would make a cycle, which would keep the result until the collector runs.
        future.add_done_callback(lambda done: done.cancelled() and loop.call_soon_threadsafe(task.cancel))

    loop.call_soon_threadsafe(start)
    return future


def wait_for(work: Callable[[], Awaitable[Any]]) -> Any:
    """Blocks until the background loop has awaited `work()`. Ctrl-C cancels it."""
    if threading.current_thread().name == _LOOP_THREAD:
        raise HybridError("this call would block the event loop that it needs, so await `run` here")
    ended = threading.Event()
    future = submit(work, ended.set)
    try:
        return future.result()
    finally:
        future.cancel()
        ended.wait()
