"""Operators that read or write an image at computed positions, as gathers and scatters."""

import operator
from collections.abc import Sequence
from functools import reduce
from itertools import product
from typing import Any

from graph import dims
from graph.dims import Dim
from graph.errors import ShapeError
from graph.ops.common import (
    along,
    check_choice,
    check_rank,
    in_float32,
    move_axis,
    pad_or_crop,
    pick,
    positions,
    stack,
    widen,
)
from graph.ops.linear import contract
from graph.ops.windows import Window, read_window
from graph.registry import composite
from graph.tracer import Tracer
from graph.types import FLOAT32, INT64, is_float
from graph.var import Var

Tap = tuple[Var, Var | float]  # a whole position on one axis, still as a float, and its weight


def _taps(b: Tracer, position: Var, mode: str) -> list[Tap]:
    if mode == "nearest":
        return [(b.op.round(position), 1)]
    low = b.op.floor(position)
    t = position - low
    if mode == "linear":
        return [(low, 1 - t), (low + 1, t)]
    # Keys' cubic kernel with a = -0.75, within one pixel and from one to two pixels away.
    near = [(1.25 * d - 2.25) * d * d + 1 for d in (t, 1 - t)]
    far = [((-0.75 * d + 3.75) * d - 6) * d + 3 for d in (1 + t, 2 - t)]
    return [(low - 1, far[0]), (low, near[0]), (low + 1, near[1]), (low + 2, far[1])]


def _sample(b: Tracer, x: Var, taps: Sequence[Sequence[Tap]], *, zeros: bool) -> Var:
    """Sums weighted pixels of `x[batch, channel, ...]`, as `[batch, ..., channel]`.

    Outside the image it reads zeros or else the nearest edge.
    """
    margin = [0, *[int(zeros)] * len(taps), 0]
    image = pad_or_crop(b, move_axis(x, 1, -1), margin, margin)

    def index(position: Var, size: Dim) -> Var:
        position = position + int(zeros)
        inside = b.op.where(position > 0, position, 0)  # which also catches NaN
        return b.op.minimum(b.op.minimum(inside, size).astype(INT64), size - 1)

    axes = [[(index(p, size), w) for p, w in axis] for axis, size in zip(taps, image.shape[1:], strict=False)]
    batch, terms = positions(b, axes[0][0][0].shape, 0), []
    for corner in product(*axes):
        indices, weights = zip(*corner, strict=True)
        pixels, weight = b.op.index(image, *b.align(batch, *indices)), reduce(operator.mul, weights)
        terms.append(pixels * weight.reshape((*weight.shape, 1)) if isinstance(weight, Var) else pixels)
    return reduce(operator.add, terms)


def _reflected(b: Tracer, position: Var, size: Dim, corners: bool) -> Var:
    low, span = (0, dims.maximum(size - 1, 1)) if corners else (-0.5, size)
    return low - abs((position - low) % (2 * span) - span) + span


@composite("GridSample")
def grid_sample(
    b: Tracer, x: Var, grid: Var, *, mode: str = "linear", padding_mode: str = "zeros", align_corners: int = 0
) -> Var:
    corners = bool(align_corners)
    check_choice("mode", mode, ("linear", "nearest", "cubic"))
    check_choice("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    check_rank("the grid", grid, max(x.rank, 3))
    b.same(grid.shape[-1], x.rank - 2, "the grid has {} coordinates for {} axes")
    b.same(grid.shape[0], x.shape[0], "there are {} grids for {} images")
    image = x if mode == "nearest" else widen(x) if is_float(x.dtype) else x.astype(FLOAT32)
    grid, taps = widen(grid) if mode == "nearest" else grid.astype(image.dtype), []
    for axis, size in enumerate(x.shape[2:]):
        unit = pick(grid, grid.rank - 1, x.rank - 3 - axis) + 1
        position = unit / 2 * (size - 1) if corners else (unit * size - 1) / 2
        if padding_mode != "reflection":
            taps.append(_taps(b, position, mode))
        elif mode == "cubic":
            taps.append([(_reflected(b, p, size, corners), w) for p, w in _taps(b, position, mode)])
        else:
            taps.append(_taps(b, _reflected(b, position, size, corners), mode))
    return move_axis(_sample(b, image, taps, zeros=padding_mode == "zeros"), -1, 1).astype(x.dtype)


@composite("AffineGrid")
def affine_grid(b: Tracer, theta: Var, size: Var, *, align_corners: int = 0) -> Var:
    shape, wide = b.sizes_of(size)[2:], widen(theta)
    check_rank("theta", theta, 3)
    b.same(theta.shape[1], len(shape), "theta has {} rows for {} axes")
    coordinates = []
    for axis, count in enumerate(shape):
        doubled = 2 * positions(b, shape, axis).astype(wide.dtype)
        unit = doubled / dims.maximum(count - 1, 1) if align_corners else (doubled + 1) / count
        coordinates.append((unit - 1).expand(shape))
    points = stack([*coordinates[::-1], b.constant(1, wide.dtype).expand(shape)], len(shape))
    grid = contract(b, points.reshape((dims.product(shape), len(shape) + 1)), wide.transpose((0, 2, 1)))
    return grid.reshape((theta.shape[0], *shape, len(shape))).astype(theta.dtype)


def _window_positions(b: Tracer, sizes: Sequence[Dim], window: Window) -> tuple[list[Var], list[Dim]]:
    """Where on each padded axis every tap of every window lies, shaped [taps, windows]."""
    axes = zip(sizes, window.before, window.after, window.extents, window.strides, strict=True)
    counts = [(size + low + high - extent) // stride + 1 for size, low, high, extent, stride in axes]
    shape, places = (*window.taps, *counts), []
    for axis, (dilation, stride) in enumerate(zip(window.dilations, window.strides, strict=True)):
        place = positions(b, shape, axis) * dilation + positions(b, shape, len(sizes) + axis) * stride
        places.append(place.expand(shape).reshape((dims.product(window.taps), dims.product(counts))))
    return places, counts


@composite("DeformConv")
@in_float32
def deform_conv(
    b: Tracer,
    x: Var,
    w: Var,
    offset: Var,
    bias: Var | None = None,
    mask: Var | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    kernel_shape: Sequence[int] = (),
    **geometry: Any,
) -> Var:
    (batch, channels, *sizes), window = x.shape, read_window(x.shape[2:], w.shape[2:], **geometry)
    places, counts = _window_positions(b, sizes, window)
    taps, windows = places[0].shape
    check_rank("the offset", offset, x.rank)
    for given, wanted in zip(offset.shape[2:], counts, strict=True):
        b.same(given, wanted, "the offsets have an axis of size {}, but the output has {}")
    shifts = offset.reshape((batch * offset_group, taps, len(sizes), windows))
    moved = (
        pick(shifts, 2, k) + (place - window.before[k]).astype(x.dtype) for k, place in enumerate(places)
    )
    image = x.reshape((batch * offset_group, channels // offset_group, *sizes))
    seen = _sample(b, image, [_taps(b, position, "linear") for position in moved], zeros=True)
    if mask is not None:
        seen = seen * mask.reshape((batch * offset_group, taps, windows, 1))
    depth = w.shape[1] * taps
    columns = move_axis(seen, -1, 1).reshape((batch, group, depth, windows))
    y = contract(b, w.reshape((group, w.shape[0] // group, depth)), columns).reshape(
        (batch, w.shape[0], *counts)
    )
    return y if bias is None else y + along(bias, 1, y.rank)


@composite("Col2Im")
def col2im(b: Tracer, x: Var, image_shape: Var, block_shape: Var, **geometry: Any) -> Var:
    sizes = b.sizes_of(image_shape)
    window = read_window(sizes, b.sizes_of(block_shape), **geometry)
    if x.rank != 3:
        raise ShapeError(f"expected batch, channels by taps, and windows, not {x.type}")
    places, _ = _window_positions(b, sizes, window)
    taps, windows = places[0].shape
    b.same(x.shape[2], windows, "there are {} columns for {} windows")
    batch, channels = x.shape[0], x.shape[1] // taps
    padded = [sum(parts) for parts in zip(sizes, window.before, window.after, strict=True)]
    columns = x.reshape((batch * channels, taps, windows)).transpose((1, 2, 0))
    image = b.op.scatter(
        b.constant(0, x.dtype).expand((*padded, batch * channels)), columns, *places, kind="sum"
    )
    before, after = ([*(-amount for amount in amounts), 0] for amounts in (window.before, window.after))
    return move_axis(pad_or_crop(b, image, before, after), -1, 0).reshape((batch, channels, *sizes))
