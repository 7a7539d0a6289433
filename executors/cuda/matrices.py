"""Turns a product of any strides into calls of cuBLAS, once its sizes are known.

cuBLAS multiplies one batch of evenly spaced column-major matrices, so it is given the transposed product.
Of the leading axes, one becomes the rows, another the batch, and any others a call each.
"""

from __future__ import annotations

from functools import lru_cache
from itertools import product
from typing import NamedTuple

MAX_INT = 2**31 - 1


class Axis(NamedTuple):
    """An extent, and how far each step moves in the three operands."""

    extent: int
    left: int
    right: int
    result: int


class Operand(NamedTuple):
    transposed: bool
    leading: int  # the distance between its columns
    stride: int = 0  # the distance between the matrices of a batch


class Call(NamedTuple):
    m: int
    n: int
    k: int
    a: Operand  # the product's right operand
    b: Operand
    c: Operand
    batch: int


_SINGLE = Axis(1, 0, 0, 0)


def _operand(rows: int, down: int, columns: int, across: int) -> Operand | None:
    if (rows == 1 or down == 1) and (columns == 1 or across >= rows):
        return Operand(False, across if columns > 1 else rows)
    if (columns == 1 or across == 1) and (rows == 1 or down >= columns):
        return Operand(True, down if rows > 1 else columns)
    return None


def _merged(axes: list[Axis]) -> list[Axis]:
    merged: list[Axis] = []
    for axis in (axis for axis in axes if axis.extent != 1):
        if merged and merged[-1][1:] == tuple(stride * axis.extent for stride in axis[1:]):
            axis = axis._replace(extent=merged.pop().extent * axis.extent)
        merged.append(axis)
    return merged


@lru_cache(4096)
def calls(left: int, right: int, *numbers: int) -> tuple[Call | None, tuple[tuple[int, int, int], ...]]:
    """The call, and the offsets of the left operand, the right one and the result for each time it is made.

    The arguments are the first offsets of the operands, and an `Axis` for the depth, the columns and each
    leading axis. There is no call if the result is empty or the depth is 0.
    """
    depth, columns, *leading = (Axis(*numbers[k : k + 4]) for k in range(0, len(numbers), 4))
    if any(axis.extent == 0 for axis in (depth, columns, *leading)):
        return None, ()

    def as_rows(axis: Axis) -> Operand | None:
        return None if axis.right else _operand(depth.extent, depth.left, axis.extent, axis.left)

    leading = _merged(leading)
    rows = max(filter(as_rows, leading), default=_SINGLE)
    batch = max((axis for axis in leading if axis is not rows and min(axis) >= 0), default=_SINGLE)
    a, b = _operand(columns.extent, columns.right, depth.extent, depth.right), as_rows(rows)
    assert a is not None and b is not None
    c = Operand(False, rows.result or columns.extent, batch.result)
    call = Call(
        columns.extent,
        rows.extent,
        depth.extent,
        a._replace(stride=batch.right),
        b._replace(stride=batch.left),
        c,
        batch.extent,
    )
    if max(*call[:3], a.leading, b.leading, c.leading, call.batch) > MAX_INT:
        raise OverflowError("a matrix has more rows or columns than cuBLAS can count")
    others = [axis for axis in leading if axis is not rows and axis is not batch]
    offsets = []
    for position in product(*(range(axis.extent) for axis in others)):
        moves = [sum(at * axis[k] for at, axis in zip(position, others, strict=True)) for k in (1, 2, 3)]
        offsets.append((left + moves[0], right + moves[1], moves[2]))
    return call, tuple(offsets)
