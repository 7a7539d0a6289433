"""Joins statements into fewer kernels.

Element-wise work on the result of a product or a window becomes its epilogue. Nests over the same
rows become one, which handles each row from start to end while it is in cache. Statements may pass
each other because no element of a buffer is written twice, but nothing passes a check or control flow.
"""

from collections import Counter
from collections.abc import Callable

from attrs import evolve

from executors.native.kernels.attention import Attention
from executors.native.kernels.blocked import Blocked
from executors.native.kernels.contraction import Contraction
from executors.native.kernels.nest import Nest
from executors.native.kernels.transposing import Transposing
from executors.native.kernels.winograd import EVEN
from executors.native.scalars import Buffer, Scalar, loads
from executors.native.statements import (
    Assign,
    Block,
    Branch,
    Grow,
    Kernel,
    Move,
    Require,
    Stage,
    Statement,
    walk,
)
from graph import dims

Uses = Counter[Buffer]  # the statements that read or write each buffer
Pass = Callable[[Block, Uses], Block]
LOOK_BACK = 12
MAX_STORES = 24


def fuse(block: Block, kept: set[Buffer], joins: bool) -> None:
    """`kept` are buffers that are read after the block. Without `joins`, kernels are only finished."""
    passes: list[Pass] = [
        _drop_idle,
        _join_chained_maps,
        _attach_epilogues,
        _join_nests,
        _finish_kernels,
        _join_attention,
        _tile_transposes,
        _add_variants,
    ]
    if not joins:
        passes = [step for step in passes if step in (_drop_idle, _finish_kernels, _add_variants)]
    _apply(passes, block, kept)


def fuse_nests(block: Block, kept: set[Buffer], joins: bool, finish: Pass) -> None:
    """The part of `fuse` that suits any processor, followed by that processor's own pass."""
    _apply([_drop_idle, *([_join_chained_maps, _join_nests] if joins else []), finish], block, kept)


def _apply(passes: list[Pass], block: Block, kept: set[Buffer]) -> None:
    uses = Counter(buffer for statement in walk(block) for buffer in _touched(statement))
    uses.update(kept)
    for inner in [block, *(inner for statement in walk(block) for inner in statement.blocks())]:
        for step in passes:
            inner[:] = step(inner, uses)


def _touched(statement: Statement) -> set[Buffer]:
    return {*statement.reads(), *statement.writes()}


def _drop_idle(block: Block, uses: Uses) -> Block:
    def works(statement: Statement) -> bool:
        match statement:
            case Require(checks=work) | Move(pairs=work) | Assign(values=work):
                return bool(work)
        return True

    return list(filter(works, block))


def _latest_conflict(block: Block, statement: Statement) -> Statement | None:
    """The statement that this one could move up to, and no further."""
    reads, writes = set(statement.reads()), set(statement.writes())
    for other in reversed(block[-LOOK_BACK:]):
        movable = isinstance(other, Kernel | Grow)
        if not movable or not reads.isdisjoint(other.writes()) or not writes.isdisjoint(_touched(other)):
            return other
    return None


def _absorb(first: Statement | None, second: Statement, uses: Uses) -> bool:
    if not isinstance(first, Nest) or not isinstance(second, Nest) or not (stages := _joined(first, second)):
        return False
    uses.subtract(_touched(first) & _touched(second))
    first.stages, first.nodes = stages, first.nodes + second.nodes
    return True


def _join_chained_maps(block: Block, uses: Uses) -> Block:
    """Comes before the epilogues, so that one can have several results."""
    result: Block = []
    for statement in block:
        first = (
            _latest_conflict(result, statement) if isinstance(statement, Nest) and statement.is_map else None
        )
        chained = (
            isinstance(first, Nest) and first.is_map and not set(first.writes()).isdisjoint(statement.reads())
        )
        if not (chained and _absorb(first, statement, uses)):
            result.append(statement)
    return result


def _attach_epilogues(block: Block, uses: Uses) -> Block:
    """A product moves down to its only reader."""
    waiting: dict[Buffer, int] = {}
    result: list[Statement | None] = []
    for statement in block:
        if isinstance(statement, Nest) and statement.is_map:
            for place in sorted({waiting[b] for b in statement.reads() if b in waiting}, reverse=True):
                producer = result[place]
                if isinstance(producer, Blocked) and producer.attach(statement.stages[0]):
                    producer.nodes += statement.nodes
                    result[place], statement = None, producer
                    break
        elif isinstance(statement, Blocked) and uses[statement.result] == 2:
            waiting[statement.result] = len(result)
        elif isinstance(statement, Move) or statement.blocks():
            waiting.clear()
        result.append(statement)
    return [statement for statement in result if statement is not None]


def _join_nests(block: Block, uses: Uses) -> Block:
    result: Block = []
    for statement in block:
        last = result[-1] if result else None
        if isinstance(statement, Grow) and isinstance(last, Nest) and statement.buffer not in _touched(last):
            result.insert(-1, statement)
        elif isinstance(statement, Require) and isinstance(last, Require):
            last.checks = [*last.checks, *statement.checks]
        elif not isinstance(statement, Nest) or not (
            _absorb(_latest_conflict(result, statement), statement, uses) or _absorb(last, statement, uses)
        ):
            result.append(statement)
    return result


def _joined(first: Nest, second: Nest) -> list[Stage] | None:
    (stage,) = second.stages
    earlier = [store for each in first.stages for store in each.stores]
    serial = first.ordered or second.ordered or any(store.running for store in (*earlier, *stage.stores))
    if serial or len(earlier) >= MAX_STORES:
        return None
    written, targets = set(first.writes()), {store.target for store in earlier}
    needed = {x for x in loads(stage.sources) if x.buffer in written}
    if not needed <= targets or not set(first.reads()).isdisjoint(second.writes()):
        return None
    last, rows = first.stages[-1], first.rows()
    if _can_share_loop(first, stage, needed):
        return [
            *first.stages[:-1],
            Stage(last.axes, last.stores + stage.stores, last.reduced | stage.reduced),
        ]
    if rows is None or not needed:
        return None
    inner = tuple(axis for axis in stage.axes if axis not in rows)
    if len(inner) + len(rows) != len(stage.axes) or (inner and (inner[-1] != stage.axes[-1] or not rows)):
        return None
    if stage.reduced and stage.reduced != {symbol for symbol, _ in inner}:
        return None
    return [*first.stages, evolve(stage, axes=rows + inner)]


def _can_share_loop(first: Nest, stage: Stage, needed: set[Scalar]) -> bool:
    last = first.stages[-1]
    if set(stage.axes) != set(last.axes) or stage.axes[-1:] != last.axes[-1:]:
        return False
    if any(store.kind and store.target in needed for store in last.stores):
        return False
    if stage.reduced == last.reduced:
        return True
    # A map joins a reduction only if that leaves rows for the threads to share.
    joint = Nest([*first.stages[:-1], evolve(last, reduced=last.reduced | stage.reduced)])
    return not (stage.reduced and last.reduced) and bool(needed) and bool(joint.rows())


def _finish_kernels(block: Block, uses: Uses) -> Block:
    for statement in block:
        if isinstance(statement, Nest | Blocked):
            # A result that nothing reads at all, as when only an empty slice of it is used, is still stored.
            own = set(statement.writes()).intersection(statement.reads())
            statement.private = {b for b in own if uses[b] == 1 and not b.external}
        if isinstance(statement, Kernel):
            statement.finish()
    return block


def _join_attention(block: Block, uses: Uses) -> Block:
    """The first two kernels move down to the third."""
    result: list[Statement | None] = []
    writers: dict[Buffer, int] = {}  # of buffers that are a kernel's only result, and have one reader

    def writer(buffer: Buffer) -> Statement | None:
        return result[writers[buffer]] if buffer in writers else None

    for statement in block:
        if isinstance(statement, Contraction) and isinstance(middle := writer(statement.left.buffer), Nest):
            for scores in middle.reads():
                if isinstance(first := writer(scores), Contraction) and (
                    joint := Attention.of(first, middle, statement)
                ):
                    result[writers[scores]] = result[writers[statement.left.buffer]] = None
                    joint.nodes = first.nodes + middle.nodes + statement.nodes
                    statement = joint
                    break
        if isinstance(statement, Nest | Blocked) and len(own := statement.results()) == 1:
            if uses[own[0]] == 2 and not own[0].external:
                writers[own[0]] = len(result)
        elif isinstance(statement, Move) or statement.blocks():
            writers.clear()
        result.append(statement)
    return [statement for statement in result if statement is not None]


def _tile_transposes(block: Block, uses: Uses) -> Block:
    return [(isinstance(each, Nest) and Transposing.of(each)) or each for each in block]


def _add_variants(block: Block, uses: Uses) -> Block:
    """Where a contraction has a shortcut, the actual sizes and its guard decide between the two."""
    result: Block = []
    grown = {statement.buffer for statement in block if isinstance(statement, Grow)}
    for statement in block:
        if not isinstance(statement, Contraction) or statement.shortcut is None:
            result.append(statement)
            continue
        shortcut, origin = statement.shortcut, statement.origin
        shortcut.share_epilogue(statement)
        shortcut.nodes = statement.nodes
        cheaper = dims.at_least(statement.cycles * 7, shortcut.cycles * 8)
        if cheaper == 0:
            result.append(statement)
            continue
        whole = (buffer for buffer in statement.results() if buffer not in grown)
        result += [Grow(buffer, buffer.shape, keep=False, origin=origin) for buffer in whole]
        fuse(shortcut.guard, set(), joins=True)
        result += [Branch(cheaper, [[], shortcut.guard]), Branch(cheaper * EVEN, [[statement], [shortcut]])]
    return result
