"""The limit on the memory of one run, and what a run holds against it between its tasks.

The system grants more memory than it has, and kills the process that uses it. So a tensor is counted
before it is made, by its size alone: whether a request passes never depends on earlier ones.
"""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from sys import getsizeof
from typing import Any, TypeVar

import numpy as np

from graph.allowance import ADMIT
from graph.errors import NodeError

T = TypeVar("T")

OUT_OF_MEMORY = "there is not enough memory for a tensor of {} bytes or more"
MOST = 1 << 59  # above any memory, and below the size that generated code gives to an overflow
MIN_WATCHED = 4096  # bytes below which an array costs more to watch than to hold


def cgroup_limits(system: Path = Path("/")) -> list[int]:
    """The memory limits of this process's cgroup and of those above it, in either version of cgroups."""
    membership, found = system / "proc/self/cgroup", []
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers in ("", "memory"):
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            for folder in (inner := Path(group.lstrip("/")), *inner.parents):
                file = system / "sys/fs/cgroup" / controllers / folder / name
                if os.access(file, os.R_OK) and (text := file.read_text().strip()).isdigit():
                    found.append(int(text))
    return found


@cache
def usable_memory() -> int:
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *cgroup_limits()])


def default_limit() -> int:
    """The other half is for weights, inputs and other runs."""
    return usable_memory() // 2


def shortage(size: int, limit: int) -> str:
    """`limit` is the run's own, 0 if the system refused, or negative if other runs have the memory."""
    reason = (
        f" within max_run_bytes={limit}" if limit > 0 else " beside the other runs in flight" * (limit < 0)
    )
    return OUT_OF_MEMORY.format(size) + reason


class Blame:
    """Turns a shortage of memory into the error of a node."""

    def __init__(self, culprit: object) -> None:
        self.culprit = culprit

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, MemoryError):
            raise NodeError(f"{self.culprit}: {str(error) or 'there is not enough memory'}") from None


class Budget:
    """`held` counts each array that a task has given, for as long as it lives."""

    __slots__ = ("_watched", "held", "limit")

    def __init__(self, limit: int = MOST) -> None:
        self.limit, self.held = limit, 0
        self._watched: dict[int, object] = {}

    def admit(self, size: int) -> None:
        """Raises MemoryError unless there is room for `size` bytes more."""
        if self.held + size > self.limit:
            raise MemoryError(shortage(size, self.limit))

    def enforce(self, function: Callable[..., T], *arguments: Any) -> T:
        """Calls a function that runs NumPy kernels, which may ask for room as they go."""
        token = ADMIT.set(self.admit)
        try:
            return function(*arguments)
        finally:
            ADMIT.reset(token)

    @contextmanager
    def claim(self, size: int) -> Iterator[None]:
        self.held += size
        try:
            yield
        finally:
            self.held -= size

    def watch(self, values: Iterable[Any]) -> None:
        for value in values:
            if type(value) is np.ndarray and id(value) not in self._watched:
                size = value.nbytes
                if value.dtype.hasobject and value.base is None:
                    size += sum(map(getsizeof, value.flat))
                if size >= MIN_WATCHED:
                    self._watched[id(value)] = weakref.ref(value, partial(self._forget, id(value), size))
                    self.held += size

    def _forget(self, key: int, size: int, reference: object) -> None:
        del self._watched[key]
        self.held -= size
