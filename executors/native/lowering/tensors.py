"""Tensors as expressions. Moving data only rewrites an expression, so it costs nothing at run time."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

from attrs import frozen

from executors.native.scalars import (
    Buffer,
    Scalar,
    axis_symbols,
    can_merge,
    load,
    loads,
    positions,
    substitution,
    typical,
)
from executors.native.statements import Axes, dense_offset
from graph import dims
from graph.dims import Dim, Shape, Symbol
from graph.types import DType

Order = Sequence[int]  # axes as they lie in memory, outermost first


@frozen
class Tensor:
    shape: Shape
    element: Scalar

    @classmethod
    def dense(cls, buffer: Buffer, shape: Shape, order: Order | None = None) -> Tensor:
        return cls(shape, load(buffer, dense_offset(axes_of(shape, order))))

    @classmethod
    def empty(cls, dtype: DType, shape: Shape, order: Order | None = None) -> Tensor:
        return cls.dense(Buffer(dtype, shape), shape, order)

    @property
    def dtype(self) -> DType:
        return self.element.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def symbols(self) -> list[Symbol]:
        return axis_symbols(self.rank)

    def at(self, position: Sequence[Dim]) -> Scalar:
        return substitution(dict(zip(self.symbols, position, strict=True)))(self.element)

    def moved(self, shape: Shape, position: Sequence[Dim]) -> Tensor:
        """The tensor of `shape` whose element is this one's at `position`, written in the new axes."""
        units: dict[Symbol, Dim] = {
            s: 0 for s, size in zip(axis_symbols(len(shape)), shape, strict=True) if size == 1
        }
        return Tensor(shape, self.at([dims.substitute(dim, units) for dim in position]))

    def transposed(self, perm: Sequence[int]) -> Tensor:
        position = [self.symbols[perm.index(axis)] for axis in range(self.rank)]
        return self.moved(tuple(self.shape[axis] for axis in perm), position)

    def window(self, starts: Mapping[int, Dim], shape: Shape) -> Tensor:
        return self.moved(shape, [symbol + starts.get(axis, 0) for axis, symbol in enumerate(self.symbols)])

    def is_dense(self, order: Order | None = None) -> bool:
        """Whether it is the whole of a buffer, in this order."""
        if not self.element.is_view or dims.product(self.shape) not in (
            self.element.buffer.size,
            self.element.buffer.filled,
        ):
            return False
        return self.element.offset == dense_offset(axes_of(self.shape, order))

    def order(self) -> list[int]:
        """The order that follows its widest operand, so that layouts carry from producer to consumer."""
        symbols = self.symbols
        candidates = [x for x in loads([self.element]) if not x.symbols.isdisjoint(symbols)]
        if not candidates:
            return list(range(self.rank))
        main = max(candidates, key=lambda x: (len(x.symbols.intersection(symbols)), x.buffer.data is None))

        def stride(symbol: Symbol) -> int:
            moves = (
                typical(step) * 16
                for arg, step in zip(main.args, main.data[2], strict=True)
                if symbol in arg.symbols
            )
            return max([abs(typical(main.offset, {symbol: 16}) - typical(main.offset)), *moves])

        strides = [stride(symbol) for symbol in symbols]
        moving = sorted((axis for axis in range(self.rank) if strides[axis]), key=lambda axis: -strides[axis])
        placed = iter(moving)
        order = [next(placed) if strides[axis] else axis for axis in range(self.rank)]
        return order if moving == sorted(moving) else innermost(order, moving[-1])

    def reshaped(self, shape: Shape) -> Tensor | None:
        """None if the elements would first have to be copied, for vectors to run along the new axes."""
        if 0 in (*shape, *self.shape):
            return self.moved(shape, [0] * self.rank)
        offsets = list(positions([self.element]))
        position: dict[Symbol, Dim] = dict.fromkeys(self.symbols, 0)
        for old, new in _matching_groups(axes_of(self.shape), axes_of(shape)):
            flat = dense_offset(new)
            if all(can_merge(offsets, outer[0], *inner) for outer, inner in itertools.pairwise(old)):
                position.update({symbol: flat for symbol, _ in old[-1:]})
                continue
            if axes_of(self.shape, self.order())[-1] in old:
                return None
            for symbol, extent in reversed(old[1:]):
                position[symbol], flat = flat % extent, flat // extent
            position[old[0][0]] = flat
        return self.moved(shape, list(position.values()))


def axes_of(shape: Shape, order: Order | None = None) -> Axes:
    symbols = axis_symbols(len(shape))
    return tuple(
        (symbols[k], shape[k]) for k in (range(len(shape)) if order is None else order) if shape[k] != 1
    )


def _matching_groups(old: Axes, new: Axes) -> list[tuple[Axes, Axes]]:
    """Cuts both shapes wherever the sizes before the cut, or those after it, have one product."""

    def products(axes: Axes) -> list[tuple[Dim, Dim]]:
        sizes = [extent for _, extent in axes]
        return [(dims.product(sizes[:k]), dims.product(sizes[k:])) for k in range(len(sizes))]

    cuts, others = [(0, 0)], products(new)
    for i, (before, after) in enumerate(products(old)):
        matches = (
            j
            for j, other in enumerate(others)
            if j > cuts[-1][1] and (other[0] == before or other[1] == after)
        )
        if i and (j := next(matches, None)) is not None:
            cuts.append((i, j))
    cuts.append((len(old), len(new)))
    return [(old[i:k], new[j:m]) for (i, j), (k, m) in itertools.pairwise(cuts)]


def innermost(order: Order, axis: int) -> list[int]:
    return [*(other for other in order if other != axis), axis]
