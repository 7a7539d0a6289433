"""Wrappers that apply the operator `op` in another precision, and give results of its own dtypes."""

from typing import Any

import numpy as np
from attrs import define, field

from graph.registry import composite
from graph.tracer import Tracer
from graph.types import FLOAT32, TensorType, is_narrow
from graph.var import Var

FLOAT16 = np.dtype(np.float16)


@define(eq=False, repr=False)
class _Halved(Var):
    """A float32 value that was cast from `half`, which the next operator in float16 reads instead."""

    half: Var = field(kw_only=True)


def _has(var: Var | None, dtype: np.dtype[Any]) -> bool:
    return var is not None and isinstance(var.type, TensorType) and var.dtype == dtype


def _results(b: Tracer, op: str, operands: list[Any], outputs: int, attributes: dict[str, Any]) -> list[Var]:
    results = b.apply(op, *operands, outputs=outputs, **attributes)
    return [results] if isinstance(results, Var) else list(results)


def _halve(b: Tracer, x: Var) -> Var:
    if isinstance(x, _Halved):
        return x.half
    if x.known is None:
        return x.astype(FLOAT16)
    # A mask's huge constant must not become infinite, nor an epsilon zero: either leads to NaN.
    limits, size = np.finfo(FLOAT16), np.abs(x.known)
    nearest = np.copysign(np.clip(size, limits.smallest_subnormal, limits.max), x.known)
    return b.constant(np.where((size == 0) | np.isinf(size), x.known, nearest), FLOAT16)


@composite("InFloat16")
def in_float16(
    b: Tracer, *operands: Var | None, op: str, follows: bool, outputs: int, **attributes: Any
) -> list[Var]:
    """One that `follows` does so only if all its computed float32 operands came from float16."""
    floats = [var for var in operands if var is not None and _has(var, FLOAT32)]
    halved = [isinstance(var, _Halved) for var in floats if var.known is None]
    is_mixed = any(_has(var, FLOAT16) for var in operands)
    if not floats or is_mixed or (follows and not (halved and all(halved))):
        return _results(b, op, list(operands), outputs, attributes)
    given = [_halve(b, var) if var is not None and _has(var, FLOAT32) else var for var in operands]
    return [
        _Halved(b, y.astype(FLOAT32).value, half=y) if _has(y, FLOAT16) else y
        for y in _results(b, op, given, outputs, attributes)
    ]


@composite("InFloat32")
def in_float32(b: Tracer, *operands: Var | None, op: str, outputs: int, **attributes: Any) -> list[Var]:
    """The operator on the operands as they are tells the dtypes, and is then dropped as dead."""
    stored = _results(b, op, list(operands), outputs, attributes)
    wide = [None if var is None else var.widened() for var in operands]
    if op.lower() == "cast" and is_narrow(stored[0].type):
        source = wide[0]
        keeps_digits = source is not None and _has(source, FLOAT32) and stored[0].dtype.itemsize == 2
        return [Var(b, stored[0].value, source)] if keeps_digits else stored
    return [
        y.narrowed(plain.dtype) if is_narrow(plain.type) else y
        for y, plain in zip(_results(b, op, wide, outputs, attributes), stored, strict=True)
    ]
