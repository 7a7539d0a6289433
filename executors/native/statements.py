"""What a region does, in order. A kernel's class lives with its generator, in `kernels`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from attrs import Factory, define, evolve, field, frozen

from executors.native.scalars import Buffer, Scalar, can_merge, loads, positions, substitution
from graph import dims
from graph.dims import Dim, Shape, Symbol
from graph.ir import Check, Node, Origin

if TYPE_CHECKING:
    from executors.native.kernels.step import Code
    from executors.native.llvm.values import Reg

Axes = tuple[tuple[Symbol, Dim], ...]  # each with its extent, outermost first


def volume(axes: Axes) -> Dim:
    return dims.product(extent for _, extent in axes)


def dense_offset(axes: Axes) -> Dim:
    offset: Dim = 0
    for symbol, extent in axes:
        offset = offset * extent + symbol
    return offset


def merge_axes(axes: Axes, offsets: Sequence[Dim]) -> tuple[Axes, dict[Symbol, Dim]]:
    """Joins neighbouring axes that move together. Also gives the symbols to drop, by setting them to 0."""
    merged: list[tuple[Symbol, Dim]] = []
    dropped: dict[Symbol, Dim] = {}
    for symbol, extent in axes:
        if merged and can_merge(offsets, merged[-1][0], symbol, extent):
            outer, count = merged.pop()
            dropped[outer] = 0
            extent = extent * count
        merged.append((symbol, extent))
    return tuple(merged), dropped


@frozen
class Store:
    """Writes `value` to the place that the load `target` would read.

    With a `kind`, the values along the stage's reduced axes are combined. A `running` store writes
    each partial result.
    """

    target: Scalar
    value: Scalar
    kind: str | None = None
    running: bool = False


@frozen
class Stage:
    """Stores for every point of `axes`, among which `reduced` are those that reductions run over."""

    axes: Axes
    stores: tuple[Store, ...]
    reduced: frozenset[Symbol] = frozenset()

    @property
    def scalars(self) -> list[Scalar]:
        return [x for store in self.stores for x in (store.target, store.value)]

    @property
    def sources(self) -> list[Scalar]:
        return [x for store in self.stores for x in (*store.target.args, store.value)]

    def map(self, change: Callable[[Scalar], Scalar]) -> Stage:
        stores = (evolve(s, target=change(s.target), value=change(s.value)) for s in self.stores)
        return evolve(self, stores=tuple(stores))

    def merged(self, *groups: Axes) -> tuple[Stage, list[Axes]]:
        """Joins what axes it can within each group. The groups become the stage's axes."""
        offsets = list(positions(self.scalars))
        joined = [merge_axes(group, offsets) for group in groups]
        stage = self.map(substitution({symbol: 0 for _, dropped in joined for symbol in dropped}))
        return evolve(stage, axes=sum((axes for axes, _ in joined), ())), [axes for axes, _ in joined]


def targets(stages: Iterable[Stage]) -> list[Buffer]:
    return [store.target.buffer for stage in stages for store in stage.stores]


@define(eq=False)
class Statement:
    origin: Origin = field(factory=Origin, kw_only=True)
    nodes: tuple[Node, ...] = field(default=(), kw_only=True)  # all that it computes, for profiles

    def sources(self) -> Iterable[Scalar]:
        """The expressions that it evaluates."""
        return ()

    def reads(self) -> list[Buffer]:
        return [part.buffer for part in loads(self.sources())]

    def writes(self) -> list[Buffer]:
        return []

    def blocks(self) -> Sequence[Block]:
        return ()


Block = list[Statement]


@define(eq=False)
class Kernel(Statement):
    """Work in independent items, which threads share."""

    def finish(self) -> None:
        """Makes its last choices, once fusion is over."""

    @property
    def label(self) -> str:
        return type(self).__name__.lower()

    @property
    def items(self) -> Dim:
        raise NotImplementedError

    @property
    def cycles(self) -> Dim:
        """A rough cost, which decides whether it is shared and whether it may block an event loop."""
        raise NotImplementedError

    @property
    def stored(self) -> Dim:
        """0 only if it has nothing to store. It is then left out, however many empty items it has."""
        return 1

    @property
    def visited(self) -> Dim:
        """The elements that it reads, if no buffer need hold them, so that no limit on memory bounds them."""
        return 0

    @property
    def setup_cycles(self) -> Dim:
        """What a share repeats of its neighbour's work, which makes fewer shares better."""
        return 0

    def emit(self, code: Code, begin: Reg, end: Reg) -> None:
        raise NotImplementedError


@define(eq=False)
class Require(Statement):
    checks: Sequence[Check]
    on_entry: bool = False


@define(eq=False)
class Assign(Statement):
    """Binds symbols, all at once."""

    values: dict[Symbol, Scalar]

    def sources(self) -> Iterable[Scalar]:
        return self.values.values()


@define(eq=False)
class Grow(Statement):
    """Makes room for `shape` in a buffer, keeping what it holds or not."""

    buffer: Buffer
    shape: Shape
    keep: bool = True

    def writes(self) -> list[Buffer]:
        return [self.buffer]


@define(eq=False)
class Move(Statement):
    """Hands the memory of each source, which is not used again, to its target."""

    pairs: list[tuple[Buffer, Buffer]]

    def reads(self) -> list[Buffer]:
        return [source for source, _ in self.pairs]

    def writes(self) -> list[Buffer]:
        return [target for _, target in self.pairs]


@define(eq=False)
class Branch(Statement):
    """Runs the block that `index` picks, or the last one if it is out of range."""

    index: Dim
    choices: list[Block]

    def blocks(self) -> Sequence[Block]:
        return self.choices


@define(eq=False)
class Repeat(Statement):
    """Runs `body`, and again while `condition` holds."""

    condition: Dim
    counter: Symbol
    body: Block = Factory(list)

    def blocks(self) -> Sequence[Block]:
        return (self.body,)


def walk(block: Block) -> Iterator[Statement]:
    for statement in block:
        yield statement
        for inner in statement.blocks():
            yield from walk(inner)
