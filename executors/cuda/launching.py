"""Takes the steps of a program on one stream.

The host runs ahead of the GPU, and waits only where a size or a branch depends on data. A segment runs
launch by launch the first time that it meets some sizes, is captured the second time, and is replayed
from then on.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

from attrs import define

from executors.cuda import matrices
from executors.cuda.memory import Block, Loaded, Workspace
from executors.cuda.program import (
    MAX_THREADS,
    Bind,
    Choose,
    Grid,
    Header,
    Launch,
    Loop,
    Multiply,
    Segment,
    Steps,
    Swap,
)
from executors.protocol import ABORTED
from graph import dims
from graph.dims import INT64_MAX, INT64_MIN, Symbol
from graph.errors import ClosedError, NodeError
from graph.types import Array

MIN_CAPTURED = 3  # launches
BLOCK = 128  # the threads that a block aims for
SATURATED = 1 << 18  # threads, beyond which more gain nothing


def _blocks(items: int, together: int) -> tuple[int]:
    if items > together * matrices.MAX_INT:
        raise OverflowError(f"{items} elements are more than one kernel can be launched for")
    return (-(-items // together),)


@lru_cache(4096)
def geometry(grid: Grid, items: int, length: int) -> tuple[tuple[int], tuple[int, int]]:
    """The blocks and their threads."""
    if grid == Grid.POINTS:
        return _blocks(items, 2 * BLOCK), (min(2 * BLOCK, items), 1)
    # Neighbouring threads must read neighbouring elements: the lanes of a row, or the columns.
    fewest_lanes, together = (32, 1) if grid == Grid.ROWS else (1, min(items, 32 if items > 256 else 8))
    lanes = 1
    while 2 * lanes < length and 2 * lanes * together <= MAX_THREADS:
        if lanes >= fewest_lanes and items * lanes >= SATURATED and length <= 128 * lanes:
            break
        lanes *= 2
    together = min(max(together, BLOCK // lanes), items)
    return _blocks(items, together), (lanes, together) if grid == Grid.ROWS else (together, lanes)


@define(eq=False)
class Launcher:
    """One run of a region. `header` is the host's copy, at `header_address`."""

    loaded: Loaded
    workspace: Workspace
    sizes: dict[Symbol, int]
    blocks: list[Block]
    addresses: list[int]
    header: Array
    header_address: int
    sleeps: bool
    is_stopped: Callable[[], bool]

    def wait(self) -> None:
        lane = self.workspace.lane
        lane.gpu.settle(lane.stream, sleeps=self.sleeps)

    def listen(self) -> None:
        """Waits for what the kernels have to report."""
        self.workspace.lane.copy(self.header_address, self.addresses[len(self.blocks)], self.header.nbytes)
        self.wait()
        self.raise_failure()

    def raise_failure(self) -> None:
        if status := self.header[Header.STATUS]:
            first, second = self.header[Header.DETAIL : Header.DETAIL + 2].tolist()
            raise self.loaded.program.sites[status - 1].error(self.sizes, (first, second))

    def take(self, steps: Steps) -> None:
        sizes, blocks, addresses = self.sizes, self.blocks, self.addresses
        for step in steps:
            if self.is_stopped():
                raise ClosedError(ABORTED)
            match step:
                case Segment():
                    self._segment(step)
                case Bind():
                    values = {symbol: dims.evaluate(dim, sizes) for symbol, dim in step.known.items()}
                    if step.read or step.listens:
                        self.listen()
                        values.update(zip(step.read, self.header[Header.VALUES :].tolist(), strict=False))
                    sizes.update(values)
                case Swap():
                    for a, b in step.blocks:
                        blocks[a], blocks[b] = blocks[b], blocks[a]
                        addresses[a], addresses[b] = addresses[b], addresses[a]
                case Choose():
                    index = dims.evaluate(step.index, sizes)
                    self.take(step.choices[index if 0 <= index < len(step.choices) else -1])
                case Loop():
                    self.take(step.body)
                    while dims.evaluate(step.condition, sizes):
                        self.take(step.body)

    def _key(self, segment: Segment) -> tuple[object, ...]:
        sizes, addresses = (
            map(self.sizes.__getitem__, segment.symbols),
            map(self.addresses.__getitem__, segment.slots),
        )
        return self.loaded.serial, id(segment), *sizes, *addresses

    def _segment(self, segment: Segment) -> None:
        """A graph is dropped whenever a block moves, so one that is found has passed the checks and has its memory."""
        workspace, key = self.workspace, self._key(segment)
        if replay := workspace.graphs.get(key):
            workspace.graphs.move_to_end(key)
            replay()
            return
        for site in segment.checks:
            if dims.evaluate(site.problem.condition, self.sizes) < 1:  # type: ignore[union-attr]
                raise site.error(self.sizes, (0, 0))
        numbers = dims.evaluate(segment.numbers, self.sizes)
        if max(map(abs, numbers), default=0) > INT64_MAX:  # from data, and too large to be any size
            numbers = tuple(max(INT64_MIN, min(number, INT64_MAX)) for number in numbers)
        for slot, position, origin in segment.reserves:
            if numbers[position] > (block := self.blocks[slot]).size:
                try:
                    workspace.reserve(block, numbers[position])
                except MemoryError as error:
                    raise NodeError(f"{origin}: {error}") from None
                self.addresses[slot] = block.address
        launches = partial(self._launch, segment, numbers)
        if len(segment.launches) >= MIN_CAPTURED and replay is None:
            key = self._key(segment)
            replay = self._captured(launches) if key in workspace.graphs else None
            workspace.remember(key, replay)
        (replay or launches)()

    def _captured(self, launches: Callable[[], None]) -> Any:
        lane = self.workspace.lane
        try:
            return lane.capture(launches)
        except lane.gpu.errors as error:  # as when another thread synchronizes the whole device meanwhile
            warnings.warn(f"a region runs without a CUDA graph at these sizes: {error}", stacklevel=1)
            return False

    def _launch(self, segment: Segment, numbers: tuple[int, ...]) -> None:
        stream, kernels = self.workspace.lane.stream, self.loaded.kernels
        address, number = self.addresses.__getitem__, numbers.__getitem__
        for launch in segment.launches:
            try:
                if not isinstance(launch, Launch):
                    self._multiply(launch, *map(number, launch.numbers))
                elif (items := numbers[launch.items]) > 0:
                    grid, block = geometry(launch.grid, items, numbers[launch.length])
                    arguments = (*map(address, launch.slots), *map(number, launch.numbers))
                    kernels[launch.kernel](grid, block, arguments, 0, stream)
            except OverflowError as error:
                raise NodeError(f"{launch.origin}: {error}") from None

    def _multiply(self, product: Multiply, *numbers: int) -> None:
        lane, size = self.workspace.lane, product.dtype.itemsize
        left, right, result = map(self.addresses.__getitem__, product.slots)
        call, offsets = matrices.calls(*numbers)
        if call is None:
            lane.clear(result, math.prod(numbers[6::4]) * size)
            return
        for at_left, at_right, at_result in offsets:
            places = right + at_right * size, left + at_left * size, result + at_result * size
            lane.blas.multiply(call, product.dtype, product.tensor_float, *places)
