"""An ordered map over requests, with a bounded number of them in flight."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Coroutine, Iterable
from typing import Any, TypeVar

from executors.protocol import outlast

T = TypeVar("T")
R = TypeVar("R")


async def ordered_map(
    function: Callable[[T], Coroutine[Any, Any, R]], items: Iterable[T] | AsyncIterable[T], concurrency: int
) -> AsyncGenerator[R, None]:
    """A task of its own reads the items, so that a slow source holds back no finished result."""
    room = asyncio.Semaphore(concurrency)
    started: asyncio.Queue[asyncio.Task[R] | None] = asyncio.Queue()
    tasks: set[asyncio.Task[Any]] = set()

    async def start(item: T) -> None:
        tasks.add(task := asyncio.create_task(function(item)))
        started.put_nowait(task)
        await room.acquire()

    async def feed() -> None:
        try:
            await room.acquire()
            if isinstance(items, AsyncIterable):
                async for item in items:
                    await start(item)
            else:
                for item in items:
                    await start(item)
        finally:
            started.put_nowait(None)

    tasks.add(feeder := asyncio.create_task(feed()))
    try:
        while (oldest := await started.get()) is not None:
            result = await oldest
            tasks.remove(oldest)
            room.release()
            yield result
        await feeder
    finally:
        for task in tasks:
            task.cancel()
        await outlast(tasks)
