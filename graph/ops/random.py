"""Random operators. Each draws one key, and hashes it with the position of every element."""

import math
import zlib
from collections.abc import Sequence

import numpy as np

from graph import dims
from graph.dims import Dim
from graph.dtypes import dtype_of
from graph.errors import ShapeError
from graph.registry import composite
from graph.tracer import Tracer
from graph.types import FLOAT32, FLOAT64, INT32, INT64, UINT64, DType
from graph.var import Var

_GOLDEN = 0x9E3779B97F4A7C15


def _scramble(z: Var) -> Var:
    """The output function of SplitMix64."""
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return z ^ (z >> 31)


def _bits(b: Tracer, shape: Sequence[Dim], seed: float | None) -> Var:
    key = b.op.draw()
    if seed is not None:
        key = key ^ zlib.crc32(np.float64(seed).tobytes())
    # Scrambling the key keeps the streams of related keys apart.
    positions = b.op.iota(size=dims.product(shape)).astype(UINT64)
    return _scramble(positions * _GOLDEN + _scramble(key)).reshape(shape)


def _unit(bits: Var, dtype: DType) -> Var:
    """The top bits as a number in [0, 1), in float32 unless `dtype` is float64."""
    if dtype == FLOAT64:
        return (bits >> 11).astype(INT64).astype(FLOAT64) * 2.0**-53
    return (bits >> 40).astype(INT32).astype(FLOAT32) * 2.0**-24


@composite("RandomUniform", effect=True)
def random_uniform(
    b: Tracer,
    *,
    shape: Sequence[Dim],
    dtype: int | DType = 1,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Var:
    result = dtype_of(dtype)
    return (_unit(_bits(b, shape, seed), result) * (high - low) + low).astype(result)


@composite("RandomNormal", effect=True)
def random_normal(
    b: Tracer,
    *,
    shape: Sequence[Dim],
    dtype: int | DType = 1,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Var:
    """By the Box-Muller transform. One hash has enough bits for two float32 numbers."""
    result, bits = dtype_of(dtype), _bits(b, shape, seed)
    radius = b.op.sqrt(b.op.log(1 - _unit(bits, result)) * -2)
    turn = _unit(_scramble(bits + _GOLDEN) if result == FLOAT64 else bits << 32, result)
    return (radius * b.op.cos(turn * math.tau) * scale + mean).astype(result)


@composite("RandomUniformLike", effect=True)
def random_uniform_like(b: Tracer, x: Var, *, dtype: int | None = None, **settings: float) -> Var:
    return random_uniform(b, shape=x.shape, dtype=dtype or x.dtype, **settings)


@composite("RandomNormalLike", effect=True)
def random_normal_like(b: Tracer, x: Var, *, dtype: int | None = None, **settings: float) -> Var:
    return random_normal(b, shape=x.shape, dtype=dtype or x.dtype, **settings)


@composite("Bernoulli", effect=True)
def bernoulli(b: Tracer, p: Var, *, dtype: int | None = None, seed: float | None = None) -> Var:
    chance = _unit(_bits(b, p.shape, seed), p.dtype)
    return (chance < p.astype(chance.dtype)).astype(dtype_of(dtype or p.dtype))


@composite("Multinomial", effect=True)
def multinomial(
    b: Tracer, logits: Var, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None
) -> Var:
    if logits.rank != 2:
        raise ShapeError(f"expected a matrix of batch by class, not {logits.type}")
    batch, classes = logits.shape
    b.require(dims.at_least(classes, 1), "there are no classes to draw from")
    logits = logits.astype(FLOAT64)
    weights = b.op.exp(logits - b.op.reduce(logits, kind="max", axes=(1,)))
    ends = b.op.accumulate(weights, kind="sum", axis=1).reshape((batch, 1, classes))
    chance = _unit(_bits(b, (batch, sample_size, 1), seed), FLOAT64)
    passed = ends <= chance * b.op.reduce(ends, kind="max", axes=(2,))
    chosen = b.op.reduce(passed.astype(INT64), kind="sum", axes=(2,))
    return chosen.reshape((batch, sample_size)).astype(dtype_of(dtype))


@composite("Dropout", effect=True)
def dropout(
    b: Tracer, x: Var, ratio: Var | None = None, training: Var | None = None, *, seed: int | None = None
) -> tuple[Var, Var]:
    if training is None or (training.known is not None and not training.known):
        return x, b.constant(True).expand(x.shape)
    chance = _unit(_bits(b, x.shape, seed), x.dtype)
    rate = b.constant(0.5) if ratio is None else ratio.reshape(())
    rate = b.op.where(training.reshape(()), rate.astype(chance.dtype), 0)
    kept = chance >= rate
    return b.op.where(kept, (x.astype(chance.dtype) / (1 - rate)).astype(x.dtype), 0), kept
