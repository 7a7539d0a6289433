"""Rules for convolution and pooling. They want the channel axis innermost, and give it so."""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from executors.native.kernels.arithmetic import COMBINERS
from executors.native.kernels.contraction import Contraction
from executors.native.kernels.tile import Tile, choose_tile
from executors.native.kernels.toom_cook import Filtering
from executors.native.kernels.window import Window
from executors.native.kernels.winograd import EVEN, IMAGE, Axis, Winograd
from executors.native.lowering.basic import padded, reduced, widened
from executors.native.lowering.context import Lowering, lowers, shape_of, stride
from executors.native.lowering.products import converted, with_weights
from executors.native.lowering.tensors import Tensor, axes_of, innermost
from executors.native.scalars import (
    Scalar,
    axis_symbol,
    cast,
    external,
    index,
    number,
    substitution,
)
from executors.native.statements import Assign, Axes, Block, merge_axes
from graph import dims
from graph.dims import Dim, Shape
from graph.ir import Constant, Node, Value
from graph.primitives.reduction import identity
from graph.types import BOOL, FLOAT32, INT64, DType

Ints = tuple[int, ...]
MAX_TAPS = 512
MAX_PLANAR_TAPS = 16
MAX_WINOGRAD_RANGE = 1024
HUGE = 2.0**40  # below this, no product or sum overflows on the way
MAX_WINOGRAD_TAPS = 16
MAX_WINOGRAD_MATRIX = 256 * 256  # for one tap
FEW_CHANNELS = 16  # below this, padding the input costs less than checking each tap


def channels_last(rank: int) -> list[int]:
    return innermost(range(rank), 1)


def _slide(
    x: Tensor, shape: Shape, window: Shape, strides: Ints, dilations: Ints, before: Shape, after: Shape
) -> tuple[Scalar, Axes, list[tuple[Dim, Dim]]]:
    """The first channel that a tap sees, the axes of the taps, and the limits that a tap may break."""
    taps = [axis_symbol(x.rank + k) for k in range(len(window))]
    units: dict[dims.Symbol, Dim] = {
        s: 0 for s, size in zip([*x.symbols, *taps], shape + window, strict=True) if size == 1
    }
    axes = zip(x.symbols[2:], strides, taps, dilations, before, strict=True)
    position = [dims.substitute(out * step + tap * gap - low, units) for out, step, tap, gap, low in axes]
    limits = [
        (at, size)
        for at, size, low, high in zip(position, x.shape[2:], before, after, strict=True)
        if (low, high) != (0, 0)
    ]
    moving = tuple((tap, size) for tap, size in zip(taps, window, strict=True) if size != 1)
    return x.at([x.symbols[0], 0, *position]), moving, limits


def _window(
    lw: Lowering, x: Tensor, weights: Tensor | None, shape: Shape, kind: str, window: Shape, **geometry: Ints
) -> Tensor:
    wide = lw.strided(widened(x), (), 1)
    first, taps, limits = _slide(wide, shape, window, **geometry)
    result = Tensor.empty(wide.dtype, shape, channels_last(x.rank))
    filters = None
    if weights is not None:
        filters = weights.at([0, 0, *(axis_symbol(x.rank + k) for k in range(len(window)))])
    rows = axes_of((shape[0], 1, *shape[2:]))
    lw.add(Window(result.element.buffer, lw.target, kind, first, filters, rows, taps, limits, shape[1]))
    return converted(result, x.dtype)


@lowers("pool")
def pool(lw: Lowering, node: Node, x: Tensor, *, kind: str, window: Ints, **geometry: Ints) -> Tensor:
    shape = shape_of(node.outputs[0])
    planar = x.shape[1] == 1 or [axis for axis in x.order() if x.shape[axis] != 1][-1] != 1
    if planar and math.prod(window) <= MAX_PLANAR_TAPS and geometry["strides"][-1] <= 2:
        return _planar_pool(lw, x, shape, kind, window, **geometry)
    return _window(lw, x, None, shape, kind, window, **geometry)


def _planar_pool(lw: Lowering, x: Tensor, shape: Shape, kind: str, window: Ints, **geometry: Ints) -> Tensor:
    """Where the channels are not innermost, each axis is pooled in turn, with vectors along the rows."""
    wide, order = widened(x), x.order()
    fill = number(identity(kind, wide.dtype), wide.dtype)
    settings = zip(
        window, *(geometry[name] for name in ("strides", "dilations", "before", "after")), strict=True
    )
    for axis, (taps, step, gap, low, high) in enumerate(settings, 2):
        size, symbol = wide.shape[axis], wide.symbols[axis]
        # Across the rows a tap can be clamped and ignored, provided that the axis cannot be empty.
        clamps = (
            (low, high) != (0, 0)
            and axis < x.rank - 1
            and dims.proves(dims.at_least((taps - 1) * gap, low + high))
        )
        if (low, high) != (0, 0) and not clamps:
            before, after = (tuple(amount * (k == axis) for k in range(x.rank)) for amount in (low, high))
            wide, low = padded(lw, wide, fill, before, after, "constant", order), 0
        wide = lw.view(wide) if (taps - 1) * gap >= step else wide
        pooled, terms = (*wide.shape[:axis], shape[axis], *wide.shape[axis + 1 :]), []
        for tap in range(taps):
            place = (0 if shape[axis] == 1 else symbol) * step + tap * gap - low
            read = dims.maximum(dims.minimum(place, size - 1), 0) if clamps else place
            term = wide.moved(pooled, [*wide.symbols[:axis], read, *wide.symbols[axis + 1 :]]).element
            present = cast(index(dims.equal(place, read)), BOOL)
            terms.append(Scalar("where", wide.dtype, (present, term, fill)) if clamps else term)
        wide = Tensor(pooled, reduce(lambda a, b: Scalar(COMBINERS[kind], fill.dtype, (a, b)), terms))
    return lw.copy(converted(wide, x.dtype), order)


@lowers("conv")
def conv(lw: Lowering, node: Node, x: Tensor, w: Tensor, *, group: int, **geometry: Ints) -> Tensor:
    shape, weights = shape_of(node.outputs[0]), node.inputs[1]
    if 0 in (*shape, *w.shape):
        return Tensor(shape, number(0, x.dtype))
    before, after = geometry["before"], geometry["after"]
    if {*before, *after} != {0} and not (isinstance(weights, Constant) and np.isfinite(weights.data).all()):
        # The kernels skip taps that see only padding, but zero times an infinite weight is NaN.
        x = padded(
            lw, x, number(0, x.dtype), (0, 0, *before), (0, 0, *after), "constant", channels_last(x.rank)
        )
        geometry = {**geometry, "before": (0,) * len(before), "after": (0,) * len(after)}
    if group > 1 and w.shape[:2] == (group, 1):
        return _depthwise(lw, x, w, weights, shape, 0, **geometry)
    if w.shape[0] == 1 and isinstance(weights, Constant) and weights.data.shape[1] >= FEW_CHANNELS:
        # A tile would fill one lane, so each channel is filtered alone and the results are summed.
        each = _depthwise(lw, widened(x), w, weights, (*x.shape[:2], *shape[2:]), 1, **geometry)
        return converted(reduced(lw, each, "sum", [1]), x.dtype)
    return converted(_dense_conv(lw, widened(x), widened(w), weights, shape, group, **geometry), x.dtype)


def _depthwise(
    lw: Lowering, x: Tensor, w: Tensor, weights: Value | None, shape: Shape, axis: int, **geometry: Ints
) -> Tensor:
    """The channels of the filters lie along `axis`."""
    w = widened(w)
    if isinstance(weights, Constant):
        by_tap = lw.constant(np.moveaxis(weights.data.swapaxes(0, axis), 0, -1).astype(w.dtype))
        w = by_tap.transposed([w.rank - 1, *range(w.rank - 1)])
    return _window(lw, x, lw.strided(w, (), 0), shape, "sum", w.shape[2:], **geometry)


def _dense_conv(
    lw: Lowering, x: Tensor, w: Tensor, weights: Value | None, shape: Shape, group: int, *,
    strides: Ints, dilations: Ints, before: Shape, after: Shape,
) -> Tensor:  # fmt: skip
    order, depth, window = channels_last(x.rank), w.shape[1], w.shape[2:]
    if {*before, *after} != {0} and dims.bounds(depth)[1] < FEW_CHANNELS:
        x = padded(lw, x, number(0, x.dtype), (0, 0, *before), (0, 0, *after), "constant", order)
        before = after = (0,) * len(window)
    x = lw.strided(x, (), 1)
    constant = isinstance(weights, Constant)
    if (
        constant
        and group == dilations[-1] == 1
        and before[-1] == after[-1] == 0
        and stride(x, x.rank - 1) == depth
    ):
        # The taps along the last axis lie next to each other, so they read as more channels.
        depth, window = depth * window[-1], (*window[:-1], 1)
    first, taps, limits = _slide(x, shape, window, strides, dilations, before, after)
    rows, dropped = merge_axes(axes_of((shape[0], 1, *shape[2:])), [first.offset, *(at for at, _ in limits)])
    limits = [(dims.substitute(at, dropped), size) for at, size in limits]
    result = Tensor.empty(x.dtype, shape, order)
    columns, step = shape[1] // group, axis_symbol(2 * x.rank)
    right = (w if constant else lw.view(w)).at(
        [axis_symbol(0), step, *(axis_symbol(x.rank + k) for k in range(len(window)))]
    )
    tile = choose_tile(lw.target, x.dtype, columns, x.dtype)
    kernel = Contraction(
        result.element.buffer,
        tile,
        substitution(dropped)(first),
        right,
        (),
        rows,
        taps,
        depth,
        step,
        columns,
        group,
        limits,
    )
    if isinstance(weights, Constant):
        matrices = (
            np.moveaxis(weights.data, 1, -1).reshape(group, weights.data.shape[0] // group, -1).swapaxes(1, 2)
        )
        if group == 1 and set(strides) == {1} and x.dtype == FLOAT32:
            kernel.shortcut = _winograd(lw, x, weights, result, tile, dilations, before)
        kernel = with_weights(lw, kernel, weights, matrices)
    lw.add(kernel)
    return result


def _filterings(window: Sequence[int], size: int) -> list[Filtering] | None:
    """More points save more products, but add to the rounding error and to the size of the weights."""
    long = [taps for taps in window if taps > 1]
    if len(long) == 1 and long[0] <= MAX_WINOGRAD_TAPS:
        eight = min((Filtering(9 - r, r) for r in (4, 5, 6)), key=lambda f: -(-long[0] // f.taps) / f.outputs)
        choices = {long[0]: Filtering(7 - long[0], long[0]) if long[0] <= 4 else eight}
    elif len(long) == 2 and size <= MAX_WINOGRAD_MATRIX:
        choices = {3: Filtering(4, 3), 5: Filtering(2, 5)}
    else:
        choices = {3: Filtering(2, 3)}
    if len(long) not in (1, 2) or not set(long) <= set(choices):
        return None
    return [choices.get(taps, Filtering(1, 1)) for taps in window]


def _winograd(
    lw: Lowering, x: Tensor, weights: Constant, result: Tensor, tile: Tile, dilations: Ints, before: Shape
) -> Winograd | None:
    columns, depth, *window = weights.data.shape
    filterings = _filterings(window, columns * depth)
    if filterings is None or min(columns, depth) < FEW_CHANNELS or not abs(weights.data).max() < HUGE:
        return None
    segments = [-(-taps // filtering.taps) for taps, filtering in zip(window, filterings, strict=True)]
    if (key := (weights, "winograd")) not in lw.packed:
        w = np.moveaxis(weights.data, (0, 1), (-1, -2)).astype(np.float64)
        for axis, (filtering, count) in enumerate(zip(filterings, segments, strict=True)):
            w = np.pad(w, [(0, (k == axis) * (count * filtering.taps - window[axis])) for k in range(w.ndim)])
            w = filtering.weights(np.concatenate(np.split(w, count, axis), -2), axis)
        lw.packed[key] = external(tile.pack(w.reshape(1, -1, columns)))
    geometry = zip(filterings, segments, dilations, before, x.shape[2:], result.shape[2:], strict=True)
    axes = [Axis(number, *each) for number, each in enumerate(geometry)]
    source = x.at([IMAGE, 0, *(axis.input for axis in axes)])
    guard = _even_magnitudes(lw, x)
    return Winograd(
        result.element.buffer, tile, source, lw.packed[key], x.shape[0], axes, depth, columns, guard
    )


def _even_magnitudes(lw: Lowering, x: Tensor) -> Block:
    """Binds `EVEN` to whether no position is far larger than another. One of all zeros counts as of size 1."""

    def apply(op: str, *args: Scalar | float, dtype: DType = FLOAT32) -> Scalar:
        return Scalar(op, dtype, tuple(a if isinstance(a, Scalar) else number(a, FLOAT32) for a in args))

    block: Block = []
    with lw.inside(block):
        sizes = reduced(lw, Tensor(x.shape, apply("abs", x.element)), "sum", [1])
        nonzero = apply("where", apply("equal", sizes.element, 0, dtype=BOOL), 1, sizes.element)
        most, least = (
            reduced(lw, Tensor(sizes.shape, nonzero), kind, range(x.rank)).element for kind in ("max", "min")
        )
        limit = apply("minimum", apply("mul", least, MAX_WINOGRAD_RANGE), HUGE)
        lw.add(Assign({EVEN: cast(apply("less", most, limit, dtype=BOOL), INT64)}))
    return block


def supports_window(window: Sequence[Dim]) -> bool:
    """A long last axis is fine for the usual case, where it joins the depth."""
    count = dims.product(window)
    return isinstance(count, int) and (count <= MAX_TAPS or (len(window) == 1 and count <= 16 * MAX_TAPS))
