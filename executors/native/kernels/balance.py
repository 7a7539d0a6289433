"""Scales and orders a matrix of weights for the paired contraction, and decides whether it suits that."""

from __future__ import annotations

import numpy as np
from attrs import frozen

from graph.types import FLOAT32, Array

STEPS = 3  # in each group of the depth: a pair, and one plain step
LANES = 16
NORM = 8  # as an exponent of two. It keeps weights that were float16 in the range of that
MAX_EXPONENT, DEAD = 100, 2.0**-40
# A weight is negligible below this share of its column's typical one. In normal noise 0.3% are.
NEGLIGIBLE = 2.0**-8
MAX_NEGLIGIBLE, MAX_ZEROS_IN_COLUMN = 0.05, 0.1
SAMPLE = 64  # columns in which the negligible ones are counted
MAX_EXCESS = 2.5  # how far a few large weights may raise the error of a column


@frozen(eq=False)
class Balanced:
    """`matrix * by_step[:, None] * by_column` is `weights[order]`. Each factor is zero or ± a power of two.

    The steps of `matrix` are about equally large, and the pairs of each column have a norm near `2**NORM`.
    """

    matrix: Array  # with steps of zeros to fill the last group
    order: Array
    by_step: Array
    by_column: Array

    @property
    def cross_terms(self) -> Array:
        """For each column, the sum of the products of its paired weights."""
        total: Array = np.einsum("kn,kn->n", self.matrix[::STEPS], self.matrix[1::STEPS], dtype=np.float64)
        return total.astype(FLOAT32)


def _power_near(sizes: Array) -> Array:
    with np.errstate(divide="ignore"):
        exponents = np.clip(np.round(np.log2(sizes)), -MAX_EXPONENT, MAX_EXPONENT)
    return np.where(sizes == 0, 0, 2.0**exponents).astype(FLOAT32)


def _inverse(factors: Array) -> Array:
    """1 in the place of 0, whose weights are all 0."""
    return 1 / np.where(factors == 0, np.float32(1), factors)


def _is_round(sample: Array, largest: Array) -> bool:
    """Whether they are small whole numbers in some unit."""
    return not np.any(sample / _power_near(largest) * 2**12 % 1)


def _order(outliers: Array, plain: Array, depth: int) -> Array:
    """Within each vector of each tap, the steps with the largest outliers take the plain places."""
    steps = np.arange(len(plain))
    vector = steps - steps % depth % LANES
    order = np.empty_like(steps)
    order[np.lexsort((plain, vector))] = np.lexsort((outliers, vector))
    return order


def balanced(weights: Array, depth: int) -> Balanced | None:
    """None unless the weights look like noise. Zeros and round numbers are there to give exact results.

    Each tap has `depth` steps.
    """
    sizes = abs(weights)
    largest = sizes.max(0)
    if not DEAD < largest.max() < 1 / DEAD or _is_round(weights[:, :8], largest.max()):
        return None
    by_step = _power_near(np.einsum("kn,n->k", sizes, _inverse(_power_near(largest))) / len(largest))
    sizes *= _inverse(by_step)[:, None]
    usual = sizes.mean(0)
    # Training leaves some steps and columns with all but no weight, and those add all but no error.
    steps, columns = np.flatnonzero(by_step > DEAD), np.flatnonzero(usual > DEAD * usual.max())
    sample = sizes[:, columns[:: -(-len(columns) // SAMPLE)]][steps]
    zeros = (sizes == 0)[steps].sum(0, np.int32)[columns]
    if (
        2 * len(steps) * len(columns) < sizes.size
        or np.mean(sample < NEGLIGIBLE * sample.mean(0)) > MAX_NEGLIGIBLE
        or zeros.max() > MAX_ZEROS_IN_COLUMN * len(steps)
    ):
        return None
    # A large weight in a pair adds to the error even while its input is zero.
    sizes *= _inverse(unit := _power_near(usual))
    usual, plain = np.maximum(usual, np.median(usual)), np.arange(len(sizes)) % STEPS == STEPS - 1
    order = _order((sizes * (unit * _inverse(usual))).max(1), plain, depth)
    peaks, in_pairs = sizes.max(0) * unit, np.isin(np.arange(len(sizes)), order[~plain])
    norms = np.sqrt(np.einsum("k,kn->n", in_pairs.astype(FLOAT32), np.square(sizes, sizes))) * unit
    if np.any(norms > MAX_EXCESS * usual * in_pairs.sum() ** 0.5):
        return None
    # Mixed signs keep the cross terms from adding up, where the inputs or the weights are all positive.
    by_step = by_step[order] * np.random.default_rng(0).choice(np.array([-1, 1], FLOAT32), len(order))
    by_column = _power_near(np.maximum(norms, peaks * NEGLIGIBLE)) / 2**NORM
    matrix = np.zeros((len(order) + -len(order) % STEPS, len(by_column)), FLOAT32)
    np.multiply(weights[order], _inverse(by_step)[:, None], matrix[: len(order)])
    matrix *= _inverse(by_column)
    return Balanced(matrix, order, by_step, by_column)
