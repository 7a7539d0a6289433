"""A region for the GPU as plain data: PTX, weights, and the steps that the host takes to launch it.

Memory is named by *slots*, which index the addresses of a run. The blocks of the memory plan come first,
then the header, the inputs, the outputs whose sizes are known on entry, and the constants.
"""

from __future__ import annotations

from enum import IntEnum
from typing import TypeAlias

from attrs import frozen

from executors.native.program import Lease, Site
from graph.dims import Dim, Symbol
from graph.ir import Origin
from graph.types import Array, DType, TensorType

MAX_THREADS = 512  # in a block
ALIGNMENT = 256


class Header(IntEnum):
    """The int64 words through which kernels report to the host."""

    STATUS = 0  # n means `Program.sites[n - 1]`
    DETAIL = 1  # two words
    KEY = 3  # the state of the random keys
    VALUES = 4  # those of the symbols that a `Bind` reads


class Grid(IntEnum):
    """How a kernel spreads its threads."""

    POINTS = 0  # one for each item
    ROWS = 1  # several for each item, next to each other
    COLUMNS = 2  # several for each item, with neighbouring items next to each other


@frozen(eq=False)
class Launch:
    """A generated kernel. It takes the addresses and then the numbers.

    Each number is a position in `Segment.numbers`, and so are `items` and the `length` of each.
    """

    kernel: int
    slots: tuple[int, ...]
    numbers: tuple[int, ...]
    grid: Grid
    items: int
    length: int
    origin: Origin


@frozen(eq=False)
class Multiply:
    """A product for cuBLAS, of the first two slots into the third. `matrices.calls` explains the numbers."""

    dtype: DType
    tensor_float: bool
    slots: tuple[int, ...]
    numbers: tuple[int, ...]
    origin: Origin


@frozen(eq=False)
class Segment:
    """Launches with no word from the host between them, which can therefore be replayed as one graph."""

    checks: tuple[Site, ...]
    numbers: tuple[Dim, ...]
    reserves: tuple[tuple[int, int, Origin], ...]  # a block, and the position of its size in bytes
    launches: tuple[Launch | Multiply, ...]
    symbols: tuple[Symbol, ...]  # all that it depends on, with `slots`
    slots: tuple[int, ...]


@frozen(eq=False)
class Bind:
    """Binds symbols all at once: some to dimensions, and those in `read` to the values in the header."""

    known: dict[Symbol, Dim]
    read: tuple[Symbol, ...]
    listens: bool  # for failures in any case, while an error can still name the trip of a loop


@frozen(eq=False)
class Swap:
    blocks: tuple[tuple[int, int], ...]


@frozen(eq=False)
class Choose:
    index: Dim
    choices: tuple[Steps, ...]


@frozen(eq=False)
class Loop:
    condition: Dim
    body: Steps


Steps: TypeAlias = tuple[Segment | Bind | Swap | Choose | Loop, ...]


@frozen(eq=False, repr=False)
class Program:
    ptx: bytes
    kernels: int  # the entries are k0, k1, ...
    steps: Steps
    inputs: tuple[TensorType, ...]
    outputs: tuple[tuple[TensorType, int], ...]  # each with its slot, which is a block if it comes late
    symbols: tuple[Symbol, ...]  # those that the caller binds
    constants: tuple[Array, ...]
    blocks: tuple[tuple[Dim, ...], ...]
    header_words: int
    sites: tuple[Site, ...]
    draws: bool
    multiplies: bool
    labels: tuple[str, ...]
    leases: tuple[Lease, ...]


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT
