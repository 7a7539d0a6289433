"""Rules for products and windows. Both want the channel axis innermost, and give it so."""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np
from attrs import evolve

from executors.native.kernels.arithmetic import COMBINERS
from executors.native.kernels.contraction import Contraction
from executors.native.kernels.tile import Tile, choose_tile, integer_group
from executors.native.kernels.toom_cook import Filtering
from executors.native.kernels.window import Window
from executors.native.kernels.winograd import IMAGE, Axis, Winograd
from executors.native.lowering.basic import padded, reduced, widened
from executors.native.lowering.context import Lowering, lowers, shape_of, stride
from executors.native.lowering.tensors import Tensor, axes_of, innermost
from executors.native.scalars import (
    Buffer,
    Scalar,
    axis_symbol,
    axis_symbols,
    cast,
    index,
    number,
    substitution,
)
from executors.native.statements import Axes, merge_axes
from graph import dims
from graph.dims import Dim, Shape
from graph.ir import Constant, Node, Value
from graph.primitives.reduction import identity
from graph.types import BOOL, FLOAT32, INT32, Array, DType

Ints = tuple[int, ...]
MAX_TAPS = 512
MAX_PLANAR_TAPS = 16
MAX_WINOGRAD_MATRIX = 256 * 256  # for one tap
FEW_CHANNELS = 16  # below this, padding the input costs less than checking each tap


def _converted(x: Tensor, dtype: DType) -> Tensor:
    return Tensor(x.shape, cast(x.element, dtype))


def _prepack(lw: Lowering, value: Value, matrices: Array, tile: Tile) -> tuple[Buffer, Tile]:
    """Packs constant matrices of shape [count, depth, columns], once however many nodes use them."""
    tile = tile.storing(matrices)
    key = value, matrices.shape, matrices.strides, tile
    if key not in lw.packed:
        data = tile.pack(matrices)
        lw.packed[key] = Buffer(data.dtype, data.shape, external=True, data=data)
    return lw.packed[key], tile


def _product(lw: Lowering, x: Tensor, y: Tensor, weights: Value | None, shape: Shape, dtype: DType) -> Tensor:
    """`x @ y`, accumulated in `dtype`. `weights` is the constant behind `y`, if that is a plain matrix."""
    kernel = _contraction(lw, x, y, shape, dtype)
    if isinstance(weights, Constant):
        matrix = weights.data.reshape(1, *weights.data.shape[-2:])
        kernel.packed, kernel.tile = _prepack(lw, weights, matrix, kernel.tile)
    return Tensor.dense(kernel.result, shape)


def _contraction(lw: Lowering, x: Tensor, y: Tensor, shape: Shape, dtype: DType) -> Contraction:
    rank, depth, columns = len(shape), x.shape[-1], shape[-1]
    x = lw.strided(x, (), x.rank - 1)
    leading = axes_of((*shape[:-1], 1))
    row, step = axis_symbol(1), axis_symbol(rank)
    left, right = x.at([*x.symbols[:-1], 0]), y.at([*y.symbols[:-2], step, axis_symbol(0)])
    shared = max(
        (k + 1 for k, (symbol, _) in enumerate(leading) if symbol is not row and symbol in right.symbols),
        default=0,
    )
    rows, dropped = merge_axes(leading[shared:], [left.offset])
    tile = choose_tile(lw.target, dtype, columns, x.dtype)
    left, batch = substitution(dropped)(left), leading[:shared]
    kernel = Contraction(Buffer(dtype, shape), tile, left, right, batch, rows, (), depth, step, columns)
    lw.add(kernel)
    return kernel


def _dot(lw: Lowering, x: Tensor, y: Tensor, shape: Shape) -> Tensor:
    """A product with one row or column, as a reduction, which packs nothing."""
    full = (*shape[:-1], x.shape[-1], shape[-1])
    *batch, row, step, column = axis_symbols(len(full))
    left = x.moved(full, [*batch[len(batch) - x.rank + 2 :], row, step])
    right = y.moved(full, [*batch[len(batch) - y.rank + 2 :], step, column])
    return lw.reshape(
        reduced(
            lw, Tensor(full, Scalar("mul", x.dtype, (left.element, right.element))), "sum", [len(full) - 2]
        ),
        shape,
    )


def _is_matrix(value: Value | None) -> bool:
    return isinstance(value, Constant) and value.data.size > 0 and dims.product(value.data.shape[:-2]) == 1


def _swapped(x: Tensor) -> Tensor:
    return x.transposed([*range(x.rank - 2), x.rank - 1, x.rank - 2])


@lowers("matmul")
def matmul(lw: Lowering, node: Node, x: Tensor, y: Tensor) -> Tensor:
    (left, right), shape, dtype = node.inputs, shape_of(node.outputs[0]), x.dtype
    x, y = widened(x), widened(y)
    if _is_matrix(right) and shape[-1] != 1:
        result = _product(lw, x, y, right, shape, x.dtype)
    elif isinstance(left, Constant) and _is_matrix(left) and shape[-2] != 1:
        flipped = Constant.of(left.data.swapaxes(-1, -2))
        result = _swapped(
            _product(lw, _swapped(y), _swapped(x), flipped, (*shape[:-2], shape[-1], shape[-2]), x.dtype)
        )
    elif 1 in shape[-2:] or 0 in (*shape, x.shape[-1]):
        result = _dot(lw, x if shape[-1] == 1 else lw.view(x), y if shape[-2] == 1 else lw.view(y), shape)
    else:
        result = _product(lw, x, lw.view(y), None, shape, x.dtype)
    return _converted(result, dtype)


@lowers("matmul_coded")
def matmul_coded(lw: Lowering, node: Node, x: Tensor, codes: Tensor, *_: Tensor, bits: int) -> Tensor:
    shape, arrays = shape_of(node.outputs[0]), [v.data for v in node.inputs[1:] if isinstance(v, Constant)]
    kernel = _contraction(lw, x, Tensor((x.shape[-1], shape[-1]), number(0, FLOAT32)), shape, FLOAT32)
    kernel.tile = evolve(kernel.tile, block=arrays[0].shape[1], bits=bits)
    data = kernel.tile.pack_codes(*arrays)
    kernel.packed = Buffer(data.dtype, data.shape, external=True, data=data)
    return Tensor.dense(kernel.result, shape)


@lowers("matmul_integer")
def matmul_integer(lw: Lowering, node: Node, x: Tensor, y: Tensor) -> Tensor:
    shape, weights, group = shape_of(node.outputs[0]), node.inputs[1], 1
    if 0 in (*shape, x.shape[-1]):
        return Tensor(shape, number(0, INT32))
    if isinstance(weights, Constant) and _is_matrix(weights):
        group = integer_group(lw.target, weights.data.reshape(weights.data.shape[-2:]))
    if group == 1:
        return _product(lw, _converted(x, INT32), _converted(lw.view(y), INT32), None, shape, INT32)
    x = _converted(x, np.dtype(np.uint8 if group == 4 else np.int16))
    if (spare := -y.shape[-2] % group) != 0:
        nothing = (0,) * x.rank
        x = padded(lw, x, number(0, x.dtype), nothing, (*nothing[1:], spare), "constant", range(x.rank))
    return _product(lw, x, y, node.inputs[1], shape, INT32)


def _channels_last(rank: int) -> list[int]:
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
    result = Tensor.empty(wide.dtype, shape, _channels_last(x.rank))
    filters = None
    if weights is not None:
        filters = weights.at([0, 0, *(axis_symbol(x.rank + k) for k in range(len(window)))])
    rows = axes_of((shape[0], 1, *shape[2:]))
    lw.add(Window(result.element.buffer, lw.target, kind, first, filters, rows, taps, limits, shape[1]))
    return _converted(result, x.dtype)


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
    return lw.copy(_converted(wide, x.dtype), order)


@lowers("conv")
def conv(lw: Lowering, node: Node, x: Tensor, w: Tensor, *, group: int, **geometry: Ints) -> Tensor:
    shape, weights = shape_of(node.outputs[0]), node.inputs[1]
    if 0 in (*shape, *w.shape):
        return Tensor(shape, number(0, x.dtype))
    if group > 1 and w.shape[:2] == (group, 1):
        w = widened(w)
        if isinstance(weights, Constant):
            by_tap = lw.constant(np.moveaxis(weights.data, 0, -1).astype(w.dtype))
            w = by_tap.transposed([w.rank - 1, *range(w.rank - 1)])
        return _window(lw, x, lw.strided(w, (), 0), shape, "sum", w.shape[2:], **geometry)
    return _converted(_dense_conv(lw, widened(x), widened(w), weights, shape, group, **geometry), x.dtype)


def _dense_conv(
    lw: Lowering, x: Tensor, w: Tensor, weights: Value | None, shape: Shape, group: int, *,
    strides: Ints, dilations: Ints, before: Shape, after: Shape,
) -> Tensor:  # fmt: skip
    order, depth, window = _channels_last(x.rank), w.shape[1], w.shape[2:]
    few = isinstance(depth, int) and depth < FEW_CHANNELS
    if {*before, *after} != {0} and (few or not isinstance(depth, int)):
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
        kernel.packed, kernel.tile = _prepack(lw, weights, matrices, tile)
        if group == 1 and set(strides) == {1} and x.dtype == FLOAT32:
            kernel.shortcut = _winograd(lw, x, weights, result, tile, dilations, before)
    lw.add(kernel)
    return result


def _filterings(window: Sequence[int], size: int) -> list[Filtering] | None:
    """More points save more products, but add to the rounding error and to the size of the weights."""
    long = [taps for taps in window if taps > 1]
    if len(long) == 1:
        points = {2: 6, 3: 6, 4: 6, 5: 8, 6: 8, 7: 8}
    else:
        points = {3: 6, 5: 6} if size <= MAX_WINOGRAD_MATRIX else {3: 4}
    if len(long) not in (1, 2) or not set(long) <= set(points):
        return None
    return [Filtering(points.get(taps, 1) - taps + 1, taps) for taps in window]


def _winograd(
    lw: Lowering, x: Tensor, weights: Constant, result: Tensor, tile: Tile, dilations: Ints, before: Shape
) -> Winograd | None:
    columns, depth, *window = weights.data.shape
    filterings = _filterings(window, columns * depth)
    if filterings is None or min(columns, depth) < FEW_CHANNELS:
        return None
    if (key := (weights, "winograd")) not in lw.packed:
        transformed = np.moveaxis(weights.data, (0, 1), (-1, -2)).astype(np.float64)
        for axis, filtering in enumerate(filterings):
            transformed = filtering.weights(transformed, axis)
        with np.errstate(all="ignore"):
            data = tile.pack(transformed.reshape(1, -1, columns))
        lw.packed[key] = Buffer(data.dtype, data.shape, external=True, data=data)
    geometry = zip(filterings, dilations, before, x.shape[2:], result.shape[2:], strict=True)
    axes = [Axis(number, *each) for number, each in enumerate(geometry)]
    source = x.at([IMAGE, 0, *(axis.input for axis in axes)])
    return Winograd(result.element.buffer, tile, source, lw.packed[key], x.shape[0], axes, depth, columns)


def supports_window(window: Sequence[Dim]) -> bool:
    """A long last axis is fine for the usual case, where it joins the depth."""
    count = dims.product(window)
    return isinstance(count, int) and (count <= MAX_TAPS or (len(window) == 1 and count <= 16 * MAX_TAPS))
