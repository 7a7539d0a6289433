"""The descent of decision trees. It is scalar and has no branches, and follows several trees at once."""

from __future__ import annotations

import operator
from functools import reduce

import numpy as np
from attrs import define

from executors.native.kernels.arithmetic import KINDS
from executors.native.kernels.step import Code
from executors.native.llvm.values import I32, I64, Reg
from executors.native.scalars import Buffer, Scalar, axis_symbol, load
from executors.native.statements import Kernel
from graph import dims
from graph.dims import Dim
from graph.types import Array

TOGETHER = 8  # trees, whose loads overlap
BLOCK_ROWS = 64  # that meet the same trees while those are in cache
ROW = axis_symbol(1)
CHILDREN, THRESHOLD, FEATURE, NUMBER, SIZE = 0, 16, 24, 28, 32  # bytes of a node's record
UNIT = 8  # bytes in which records are addressed


def records(roots: Array, features: Array, thresholds: Array, children: Array) -> tuple[Array, Array, int]:
    """The nodes with the leaves first, the roots, and the number of leaves.

    A node is known by its distance from the first branch, so a leaf by its sign. The last root fills its group.
    """
    is_branch = (children != np.arange(len(children))[:, None]).any(1)
    order, leaves = np.argsort(is_branch, stable=True), int(np.sum(~is_branch))
    places = ((np.argsort(order) - leaves) * (SIZE // UNIT)).astype(np.int32)
    columns = (
        places[children[order]],
        thresholds[order],
        features[order].astype(np.int32),
        order.astype(np.int32),
    )
    table = np.zeros((len(order), SIZE), np.uint8)
    for start, column in zip((CHILDREN, THRESHOLD, FEATURE, NUMBER), columns, strict=True):
        raw = column.reshape(len(order), -1).view(np.uint8)
        table[:, start : start + raw.shape[1]] = raw
    return table, places[np.pad(roots, (0, -len(roots) % TOGETHER), "edge")], leaves


@define(eq=False)
class Descent(Kernel):
    """`source` loads the first feature of `ROW`. A row of `result` has a place for each of the `roots`."""

    source: Scalar
    table: Buffer
    roots: Buffer
    leaves: int
    depth: int
    result: Buffer

    @property
    def label(self) -> str:
        return f"trees {list(self.result.shape)}"

    def sources(self) -> list[Scalar]:
        return [self.source, load(self.table, 0), load(self.roots, 0)]

    def writes(self) -> list[Buffer]:
        return [self.result]

    @property
    def items(self) -> Dim:
        return dims.ceildiv(self.result.shape[0], BLOCK_ROWS) * (self.roots.size // TOGETHER)

    @property
    def cycles(self) -> Dim:
        return self.result.size * (2 * self.depth + 4)

    def emit(self, code: Code, begin: Reg, end: Reg) -> None:
        f, kind = code.f, KINDS[self.source.dtype]
        rows, trees = map(code.dim, self.result.shape)
        branches = code.pointer(self.table).at(self.leaves * SIZE)
        with f.range(begin, end) as item:
            first, tree = item // (trees // TOGETHER) * BLOCK_ROWS, item % (trees // TOGETHER) * TOGETHER
            with f.range(first, rows.min(first + BLOCK_ROWS)) as row:
                line = code.pointer(self.source.buffer).at(code.dim(self.source.offset, {ROW: row}), kind)

                def field(node: Reg, offset: int) -> Reg:
                    return branches.at(node, I64).at(offset)

                def child(node: Reg, line: Reg = line) -> Reg:
                    x = f.load(line.at(f.load(field(node, FEATURE), I32).to(I64), kind), kind)
                    limit = f.load(field(node, THRESHOLD), kind)
                    outcome = (~(x < limit)).to(I64) + (~(x <= limit)).to(I64) + x.ne(x).to(I64)
                    return f.load(field(node, CHILDREN).at(outcome, I32), I32).to(I64)

                roots = code.pointer(self.roots).at(tree, I32)
                nodes = [f.cell(f.load(roots.at(k, I32), I32).to(I64)) for k in range(TOGETHER)]
                with f.forever() as proceed:
                    for node in nodes:
                        node.set(child(node.get()))
                    proceed(reduce(operator.and_, (node.get() for node in nodes)) >= 0)
                place = code.pointer(self.result).at(row * trees + tree, I32)
                for k, node in enumerate(nodes):
                    f.store(place.at(k, I32), f.load(field(node.get(), NUMBER), I32))
