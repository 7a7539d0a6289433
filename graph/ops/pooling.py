"""Pooling, over a window or over all the spatial axes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from attrs import evolve

from graph import dims
from graph.allowance import admit
from graph.dims import Dim
from graph.ops.common import in_float32, mean, pad_or_crop, reduce
from graph.ops.windows import Window, read_window
from graph.registry import composite
from graph.tracer import Tracer
from graph.var import Var

_TAP_BYTES = 1 << 16  # what a build spends on the nodes for one position of a window


def _rounded_up(window: Window, ceil_mode: int) -> Window:
    """Pads the far ends, so that a partial last window counts unless it starts in the padding."""
    if not ceil_mode:
        return window
    axes = zip(window.after, window.strides, window.extents, strict=True)
    return evolve(window, after=tuple(dims.minimum(pad + stride, extent) - 1 for pad, stride, extent in axes))


def _read(x: Var, kernel_shape: Sequence[int], ceil_mode: int = 0, **geometry: Any) -> Window:
    return _rounded_up(read_window(x.shape[2:], kernel_shape, **geometry), ceil_mode)


def _pool(x: Var, kind: str, window: Window) -> Var:
    return x.apply("pool", x, kind=kind, window=window.taps, **window.geometry)


@composite("MaxPool")
@in_float32
def max_pool(b: Tracer, x: Var, *, storage_order: int = 0, outputs: int, **attributes: Any) -> list[Var]:
    window = _read(x, **attributes)
    y = _pool(x, "max", window)
    return [y] if outputs == 1 else [y, _places_of(b, x, y, window, column_major=bool(storage_order))]


def _places_of(b: Tracer, x: Var, y: Var, window: Window, *, column_major: bool) -> Var:
    """The flat position in `x` of the first element of each window that equals `y`."""
    order = [0, 1, *range(2, x.rank)[:: -1 if column_major else 1]]
    places = b.op.iota(size=x.size).reshape([x.shape[axis] for axis in order]).transpose(order)
    pads = (0, 0, *window.before), (0, 0, *window.after)
    padded = pad_or_crop(b, x, *pads), pad_or_crop(b, places, *pads, -1)
    found = b.tensor_of(-1)
    taps = dims.evaluate(window.taps, {})
    admit(math.prod(taps) * _TAP_BYTES)
    for tap in reversed(list(np.ndindex(taps))):
        starts = (0, 0, *(k * dilation for k, dilation in zip(tap, window.dilations, strict=True)))
        seen, place = (
            b.op.slice(v, starts=starts, steps=(1, 1, *window.strides), sizes=y.shape) for v in padded
        )
        found = b.op.where(((seen == y) | (seen != seen)) & (place >= 0), place, found)
    return found


@composite("AveragePool")
@in_float32
def average_pool(
    b: Tracer, x: Var, *, count_include_pad: int = 0, ceil_mode: int = 0, **attributes: Any
) -> Var:
    declared = _read(x, **attributes)
    window = _rounded_up(declared, ceil_mode)
    counted, sizes = window, list(x.shape[2:])
    if count_include_pad:  # which covers the declared pads, and not those that rounding up adds
        after = tuple(map(dims.minimum, declared.after, window.after))
        sizes = [sum(parts) for parts in zip(sizes, window.before, after, strict=True)]
        extra = tuple(whole - part for whole, part in zip(window.after, after, strict=True))
        counted = evolve(window, before=(0,) * len(sizes), after=extra)
    if {*counted.before, *counted.after} == {0}:
        return _pool(x, "sum", window) / dims.product(window.taps)
    return _pool(x, "sum", window) / _pool(b.constant(1, x.dtype).expand((1, 1, *sizes)), "sum", counted)


def _root(x: Var, p: int) -> Var:
    return x.apply("sqrt", x) if p == 2 else x ** (1 / p)


@composite("LpPool")
@in_float32
def lp_pool(b: Tracer, x: Var, *, p: int = 2, **attributes: Any) -> Var:
    return _root(_pool(abs(x) ** p, "sum", _read(x, **attributes)), p)


@composite("GlobalAveragePool")
@in_float32
def global_average_pool(b: Tracer, x: Var) -> Var:
    return mean(x, range(2, x.rank))


@composite("GlobalMaxPool")
@in_float32
def global_max_pool(b: Tracer, x: Var) -> Var:
    return reduce(x, "max", range(2, x.rank))


@composite("GlobalLpPool")
@in_float32
def global_lp_pool(b: Tracer, x: Var, *, p: int = 2) -> Var:
    return _root(reduce(abs(x) ** p, "sum", range(2, x.rank)), p)


@composite("MaxUnpool")
def max_unpool(b: Tracer, x: Var, places: Var, shape: Var | None = None, **attributes: Any) -> Var:
    window = _read(x, **attributes)
    axes = zip(x.shape[2:], window.strides, window.taps, window.before, window.after, strict=True)
    sizes: list[Dim] = [*x.shape[:2], *((n - 1) * step + taps - a - z for n, step, taps, a, z in axes)]
    sizes = sizes if shape is None else list(b.sizes_of(shape))
    zeros = b.constant(0, x.dtype).expand((dims.product(sizes),))
    return b.op.scatter(zeros, x, places, kind="set").reshape(sizes)
