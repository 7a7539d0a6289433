"""Joins statements into fewer kernels.

Element-wise work on the result of a product or a window becomes its epilogue. Neighbouring nests
over the same rows become one, which handles each row from start to end while it is in cache.
"""

from collections import Counter

from attrs import evolve

from executors.native.kernels.blocked import Blocked
from executors.native.kernels.nest import Nest
from executors.native.scalars import Buffer, Scalar, loads
from executors.native.statements import Assign, Block, Grow, Kernel, Move, Require, Stage, Statement, walk


def fuse(block: Block, kept: set[Buffer]) -> None:
    """`kept` are buffers that are read after the block."""
    uses = Counter(
        buffer for statement in walk(block) for buffer in {*statement.reads(), *statement.writes()}
    )
    uses.update(kept)
    for inner in [block, *(inner for statement in walk(block) for inner in statement.blocks())]:
        inner[:] = _join_neighbours(_attach_epilogues(list(filter(_does_something, inner)), uses), uses)
    for statement in walk(block):
        if isinstance(statement, Nest):
            statement.private = {
                buffer for buffer in statement.writes() if uses[buffer] == 1 and not buffer.external
            }
        if isinstance(statement, Kernel):
            statement.finish()


def _does_something(statement: Statement) -> bool:
    match statement:
        case Require(checks=work) | Move(pairs=work) | Assign(values=work):
            return bool(work)
    return True


def _attach_epilogues(block: Block, uses: Counter[Buffer]) -> Block:
    """A product moves down to its only reader. Nothing between them writes what it reads, as buffers are written once."""
    waiting: dict[Buffer, int] = {}
    result: list[Statement | None] = []
    for statement in block:
        if isinstance(statement, Nest) and statement.is_map:
            places = sorted(
                {waiting[buffer] for buffer in statement.reads() if buffer in waiting}, reverse=True
            )
            for place in places:
                producer = result[place]
                if isinstance(producer, Blocked) and producer.attach(statement.stages[0]):
                    result[place], statement = None, producer
                    break
        elif isinstance(statement, Blocked) and uses[statement.result] == 2:
            waiting[statement.result] = len(result)
        elif isinstance(statement, Move) or statement.blocks():
            waiting.clear()
        result.append(statement)
    return [statement for statement in result if statement is not None]


def _join_neighbours(block: Block, uses: Counter[Buffer]) -> Block:
    result: Block = []
    for statement in block:
        last = result[-1] if result else None
        if (
            isinstance(statement, Grow)
            and isinstance(last, Nest)
            and statement.buffer not in last.reads() + last.writes()
        ):
            result.insert(-1, statement)
        elif isinstance(statement, Require) and isinstance(last, Require):
            last.checks = [*last.checks, *statement.checks]
        elif isinstance(statement, Nest) and isinstance(last, Nest) and (stages := _joined(last, statement)):
            uses.subtract({*last.reads(), *last.writes()} & {*statement.reads(), *statement.writes()})
            last.stages = stages
        else:
            result.append(statement)
    return result


def _joined(first: Nest, second: Nest) -> list[Stage] | None:
    (stage,) = second.stages
    earlier = [store for each in first.stages for store in each.stores]
    if (
        first.ordered
        or second.ordered
        or len(earlier) >= 24
        or any(store.running for store in (*earlier, *stage.stores))
    ):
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
