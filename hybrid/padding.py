"""Tests whether padding is inert, by running requests with and without it.

Masks work through arithmetic, which no analysis of shapes can see, so this is a test and no proof.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any

import numpy as np

from graph import dims
from graph.dims import Symbol
from graph.errors import InputError, ModelError, NodeError, OptionError
from graph.types import Array, TensorType, is_float
from hybrid.stacking import Stacking

Runner = Callable[[dict[str, Any]], Awaitable[dict[str, Any]]]

# Stacking reorders sums, which moves an output by far less than this share of its largest magnitude.
TOLERANCE = 1e-3
SIZES = (5, 48, 600)
# A maximum hides padding from data on one side of it, so the probes lie on both sides.
OFFSETS = (0, -4, 4)


async def require_inert(stacking: Stacking, run: Runner, example: Sequence[Array] | None) -> None:
    """Raises ModelError if padding changes an output, and OptionError if no request can be made up."""
    failure: Exception | None = None
    for size in SIZES:
        try:
            for arrays in _probes(stacking, size) if example is None else [example]:
                await _compare(stacking, run, arrays)
            return
        except (InputError, NodeError) as error:
            failure = error
    raise OptionError(f"pad: cannot test the padding, so give a valid request as `example=`: {failure}")


def _probes(stacking: Stacking, size: int) -> Iterator[list[Array]]:
    symbols = dims.symbols_in([type_.shape for type_ in stacking.types])
    sizes = {s: max(s.low, min(1 if s is stacking.batch else size, s.high // 2), 1) for s in symbols}
    rng = np.random.default_rng(0)

    def made_up(type_: TensorType, fill: Any, offset: int) -> Array:
        shape = dims.evaluate(type_.shape, sizes)
        if is_float(type_.dtype):
            return np.asarray(rng.standard_normal(shape) + offset + (fill or 0), type_.dtype)
        return np.full(shape, fill is None or not fill, type_.dtype)

    has_floats = any(is_float(type_.dtype) for type_ in stacking.types)
    for offset in OFFSETS if has_floats else OFFSETS[:1]:
        yield [made_up(*pair, offset) for pair in zip(stacking.types, stacking.fills, strict=True)]


def _lengthened(stacking: Stacking, arrays: Sequence[Array]) -> list[Array]:
    longer = []
    for type_, fill, array in zip(stacking.types, stacking.fills, arrays, strict=True):
        extra = [
            (0, min(size + 1, dim.high - size) if isinstance(dim, Symbol) and dim in stacking.padded else 0)
            for dim, size in zip(type_.shape, array.shape, strict=True)
        ]
        longer.append(array if fill is None else np.pad(array, extra, constant_values=fill))
    if all(a.shape == b.shape for a, b in zip(arrays, longer, strict=True)):
        raise OptionError("pad: the example is as long as the model allows, so it cannot be padded")
    return longer


async def _compare(stacking: Stacking, run: Runner, arrays: Sequence[Array]) -> None:
    if (form := stacking.form(arrays)) is None:
        raise InputError("its sizes disagree, or it is empty")
    alone = await run(dict(zip(stacking.names, arrays, strict=True)))
    try:
        padded = await run(dict(zip(stacking.names, _lengthened(stacking, arrays), strict=True)))
    except (InputError, NodeError) as error:
        raise ModelError(
            f"padding is not inert for this model, since it makes a run fail: {error}"
        ) from error
    for name, got in stacking.split(padded, [form])[0].items():
        if (change := _change(got, alone[name])) is not None:
            raise ModelError(
                f"padding is not inert for this model: it changes output {name!r}{change}. "
                "Without `pad=`, only requests of equal shape are batched"
            )


def _change(got: Array, wanted: Array) -> str | None:
    if got.shape != wanted.shape or not is_float(wanted.dtype):
        return None if np.array_equal(got, wanted) else ""
    got, wanted = got.astype(np.float64), wanted.astype(np.float64)
    scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
    moved = ~np.isclose(got, wanted, rtol=0, atol=TOLERANCE * scale, equal_nan=True)
    return f" by up to {np.abs(got[moved] - wanted[moved]).max():.2g}" if moved.any() else None
