"""The matrices of Winograd's minimal filtering, and their application to registers.

`outputs` neighbouring results of a filter with `taps` taps take one product for each of
`outputs + taps - 1` points, and not one for each output and tap.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from itertools import product

import numpy as np
from attrs import frozen
from numpy.polynomial.polynomial import polyfromroots

from executors.native.llvm.values import Reg
from graph.types import Array

# Zero, infinity and these with both signs. They are exact in binary, and keep the rounding error low.
_POINTS = {4: (1.0,), 6: (0.625, 1.5), 8: (1.0, 0.5, 2.0)}


@frozen
class Filtering:
    outputs: int
    taps: int

    @property
    def points(self) -> int:
        return self.outputs + self.taps - 1

    def weights(self, w: Array, axis: int) -> Array:
        return np.moveaxis(np.tensordot(_matrices(self)[1], w, (1, axis)), 0, axis)

    def inputs(self, data: Sequence[Reg]) -> list[Reg]:
        """The rows for a point and its negative differ in the sign of their odd terms, so they share both halves."""
        if self.points == 1:
            return list(data)
        first, *paired, last = _matrices(self)[0]
        results = [_weighted(first, data)]
        for row in paired[::2]:
            even, odd = _weighted(row[::2], data[::2]), _weighted(row[1::2], data[1::2])
            results += [even + odd, even - odd]
        return [*results, _weighted(last, data)]

    def results(self, products: Sequence[Reg]) -> list[Reg]:
        if self.points == 1:
            return list(products)
        first, *paired, last = products
        pairs = list(zip(paired[::2], paired[1::2], strict=True))
        folded = [a + b for a, b in pairs], [a - b for a, b in pairs]
        rows = (
            [j == 0, j == self.outputs - 1, *(p**j for p in _POINTS[self.points])]
            for j in range(self.outputs)
        )
        return [_weighted(row, [first, last, *folded[j % 2]]) for j, row in enumerate(rows)]


@cache
def _matrices(filtering: Filtering) -> tuple[Array, Array]:
    """For the inputs and for the weights."""
    if filtering.points == 1:
        return np.ones((1, 1)), np.ones((1, 1))
    finite = np.array([0, *(sign * p for p in _POINTS[filtering.points] for sign in (1, -1))])
    others = [np.delete(finite, k) for k in range(len(finite))]
    inputs = [*(np.append(polyfromroots(rest), 0) for rest in others), polyfromroots(finite)]
    weights = [
        p ** np.arange(filtering.taps) / np.prod(p - rest) for p, rest in zip(finite, others, strict=True)
    ]
    return np.array(inputs), np.array([*weights, np.eye(filtering.taps)[-1]])


def _weighted(factors: Sequence[float], values: Sequence[Reg]) -> Reg:
    terms = sorted(
        ((float(c), x) for c, x in zip(factors, values, strict=True) if c), key=lambda term: term[0] != 1
    )
    (factor, total), *rest = terms
    total = total if factor == 1 else total * factor
    for factor, x in rest:
        total = (
            total + x if factor == 1 else total - x if factor == -1 else x.intrinsic("fmuladd", factor, total)
        )
    return total


def separably(
    transforms: Sequence[Callable[[Sequence[Reg]], list[Reg]]],
    sizes: Sequence[int],
    read: Callable[[int], Reg],
) -> list[Reg]:
    """Applies one transform along each axis of a grid, which `read` gives in row-major order."""

    def rest(axis: int, start: int) -> list[Reg]:
        if axis == len(sizes):
            return [read(start)]
        slices = [rest(axis + 1, start * sizes[axis] + k) for k in range(sizes[axis])]
        lines = [transforms[axis](line) for line in zip(*slices, strict=True)]
        return [lines[j][i] for i, j in product(range(len(lines[0])), range(len(lines)))]

    return rest(0, 0)
