"""The rules in which the GPU differs from the CPU: products, convolutions and pooling.

Large products go to cuBLAS. Everything else becomes a loop inside the expression of one element, so
that what follows it fuses as after any map. Convolutions write channels last.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from executors.cuda.code import TARGET
from executors.cuda.kernels import Product
from executors.cuda.siblings import join_products
from executors.cuda.spreading import bundle_maps, spread_nests
from executors.native.kernels.arithmetic import OPERATIONS
from executors.native.lowering import region
from executors.native.lowering.basic import widened
from executors.native.lowering.context import RULES, Lowering, Rule, dtype_of, lowers, shape_of
from executors.native.lowering.fusion import Uses, fuse_nests
from executors.native.lowering.products import converted, dot, split_repeats
from executors.native.lowering.tensors import Tensor, axes_of
from executors.native.lowering.windows import channels_last
from executors.native.math import FUNCTIONS, INLINE_FLOAT64
from executors.native.program import Switches
from executors.native.scalars import Buffer, Scalar, axis_symbol, axis_symbols, coefficient, index, number
from executors.native.statements import Axes, Block, volume
from graph import dims
from graph.dims import Dim, Shape, Symbol
from graph.ir import Constant, Graph, Node, Value
from graph.primitives.reduction import identity
from graph.types import FLOAT32, FLOAT64, Array

Ints = tuple[int, ...]
OWN_RULES: dict[str, Rule] = {}
# The rules of the CPU that make nothing but nests and control flow.
SHARED_RULES = frozenset(
    (
        *(*OPERATIONS, "cast", "bitcast", "iota", "sizes", "bind", "draw", "reduce", "accumulate"),
        *("reshape", "transpose", "expand", "slice", "concat", "pad", "index", "scatter", "case", "loop"),
    )
)
# A convolution with no more products than this for each result, or fewer filters, needs no matrix.
MAX_DIRECT_DEPTH, MIN_COLUMNS = 32, 4


def can_lower(node: Node) -> bool:
    def has_form(inner: Node) -> bool:
        needs_libm = inner.op == "mod" or inner.op in FUNCTIONS.keys() - INLINE_FLOAT64
        has_rule = inner.op in SHARED_RULES or inner.op in OWN_RULES
        return has_rule and not (needs_libm and dtype_of(inner.outputs[0]) == FLOAT64)

    return region.can_lower(node, TARGET) and all(map(has_form, Graph("", (), [node], ()).walk()))


def lower_region(graph: Graph, switches: Switches) -> region.LoweredRegion:
    def finish(block: Block, uses: Uses) -> Block:
        spread = spread_nests(block, uses)
        return bundle_maps(spread) if switches.fuse else spread

    def fuse(block: Block, kept: set[Buffer], joins: bool) -> None:
        fuse_nests(block, kept, joins, finish)

    graph = join_products(graph) if switches.fuse else graph
    return region.lower_region(graph, TARGET, switches, RULES | OWN_RULES, fuse)


def _taps(sizes: Sequence[Dim]) -> tuple[list[Dim], Axes]:
    """A position within each size, and the axes over which a fold moves them."""
    axes = [(Symbol(f"@tap{k}"), size) for k, size in enumerate(sizes)]
    return [0 if size == 1 else tap for tap, size in axes], tuple(axis for axis in axes if axis[1] != 1)


def _guarded(condition: Dim, x: Scalar, otherwise: float) -> Scalar:
    if dims.proves(condition):
        return x
    return Scalar("guarded", x.dtype, (index(condition), x, number(otherwise, x.dtype)))


def _fold(kind: str, term: Scalar, taps: Axes) -> Scalar:
    if not taps:
        return term
    total = Scalar("fold", term.dtype, (term,), (kind, taps))
    return _guarded(dims.at_least(volume(taps), 1), total, identity(kind, term.dtype))


def _times(x: Tensor, y: Tensor) -> Scalar:
    return Scalar("mul", x.dtype, (x.element, y.element))


def _arranged(lw: Lowering, value: Constant, key: object, arrange: Callable[[Array], Array]) -> Tensor:
    """Weights in another order, made once however many nodes use them."""
    data = arrange(value.data)
    if (value, key) not in lw.packed:
        whole = lw.view(lw.constant(np.ascontiguousarray(data)))
        if not whole.element.buffer.external:
            return whole
        lw.packed[value, key] = whole.element.buffer
    return Tensor.dense(lw.packed[value, key], data.shape)


def _strides(x: Scalar, axes: Axes) -> list[Dim] | None:
    found = [coefficient(x.offset, symbol) for symbol, _ in axes] if x.is_view else [None]
    strides = [stride for stride in found if stride is not None]
    return strides if len(strides) == len(found) else None


def _is_matrix(x: Scalar, others: Axes, rows: Axes, line: tuple[Symbol, Dim]) -> bool:
    """Whether cuBLAS can read it in place: as lines that do not overlap, or as the transpose of such."""
    if (strides := _strides(x, (*others, *rows, line))) is None:
        return False
    if strides[-1] == 1:
        return not rows or dims.proves(dims.at_least(strides[-2], line[1]))
    apart = (dims.proves(dims.at_least(strides[-1], volume(rows[k:]))) for k in range(len(rows)))
    return bool(rows) and strides[-2] == 1 and any(apart)


def _product(lw: Lowering, x: Tensor, y: Tensor, shape: Shape) -> Tensor:
    """`x @ y` by cuBLAS. Neither the depth nor the columns are a literal 1."""
    depth, columns = (axis_symbol(len(shape)), x.shape[-1]), (axis_symbol(0), shape[-1])

    def operands() -> tuple[Axes, Scalar, Scalar]:
        left, right = x.at([*x.symbols[:-1], depth[0]]), y.at([*y.symbols[:-2], depth[0], columns[0]])
        return split_repeats(axes_of((*shape[:-1], 1)), left, right)

    leading, left, right = operands()
    if not _is_matrix(right, leading, (depth,), columns):
        order = y.order()
        last = [axis for axis in order if axis >= y.rank - 2]
        y = lw.copy(y, [*(axis for axis in order if axis not in last), *last])
        leading, left, right = operands()
    if not _is_matrix(left, leading, tuple(axis for axis in leading if axis[0] in left.symbols), depth):
        x = lw.copy(x)
        leading, left, right = operands()
    result = Tensor.empty(x.dtype, shape)
    lw.add(Product(left, right, result.element.buffer, leading, depth, columns))
    return result


def _multiplied(lw: Lowering, x: Tensor, y: Tensor, shape: Shape) -> Tensor:
    dtype, depth = x.dtype, x.shape[-1]
    if 0 in (*shape, depth):
        return Tensor(shape, number(0, dtype))
    if shape[-1] == 1:
        return converted(dot(lw, widened(x), widened(y if shape[-2] == 1 else lw.view(y)), shape), dtype)
    if dtype.kind == "f" and depth != 1:
        return _product(lw, x, y, shape)
    return _by_threads(lw, lw.view(x), lw.view(y), shape, dtype)


def _by_threads(lw: Lowering, x: Tensor, y: Tensor, shape: Shape, dtype: Any) -> Tensor:
    (step,), taps = _taps(x.shape[-1:])
    left = converted(x, dtype).moved(shape, [*x.symbols[:-1], step])
    right = converted(y, dtype).moved(shape, [*y.symbols[:-2], step, y.symbols[-1]])
    return lw.copy(Tensor(shape, _fold("sum", _times(left, right), taps)))


@lowers("matmul", table=OWN_RULES)
def matmul(lw: Lowering, node: Node, x: Tensor, y: Tensor) -> Tensor:
    return _multiplied(lw, x, y, shape_of(node.outputs[0]))


@lowers("matmul_integer", table=OWN_RULES)
def matmul_integer(lw: Lowering, node: Node, x: Tensor, y: Tensor) -> Tensor:
    (result,) = node.outputs
    return _by_threads(lw, lw.view(x), lw.view(y), shape_of(result), dtype_of(result))


@lowers("matmul_coded", table=OWN_RULES)
def matmul_coded(
    lw: Lowering, node: Node, x: Tensor, codes: Tensor, scales: Tensor, points: Tensor, *, bits: int
) -> Tensor:
    """The weights stay a byte each, and are widened into scratch memory for each product."""
    shifted = Scalar("sub", FLOAT32, (converted(codes, FLOAT32).element, points.element))
    weights = lw.copy(Tensor(codes.shape, _times(Tensor(codes.shape, shifted), scales)))
    shape = shape_of(node.outputs[0])
    return _multiplied(lw, x, lw.reshape(weights, (x.shape[-1], shape[-1])), shape)


def _slide(
    outputs: Sequence[Dim], taps: Sequence[Dim], sizes: Shape, *,
    strides: Ints, dilations: Ints, before: Shape, after: Shape,
) -> tuple[list[Dim], Dim]:  # fmt: skip
    """The position that a tap sees from an output, and the condition that it is not padding."""
    axes = zip(outputs, strides, taps, dilations, before, strict=True)
    position = [out * step + tap * gap - low for out, step, tap, gap, low in axes]
    inside: Dim = 1
    for at, size, low, high in zip(position, sizes, before, after, strict=True):
        inside *= (dims.at_least(at, 0) if low != 0 else 1) * (
            dims.at_least(size - 1, at) if high != 0 else 1
        )
    return position, inside


def _axes(shape: Shape) -> list[Dim]:
    return [0 if size == 1 else symbol for symbol, size in zip(axis_symbols(len(shape)), shape, strict=True)]


@lowers("pool", table=OWN_RULES)
def pool(lw: Lowering, node: Node, x: Tensor, *, kind: str, window: Ints, **geometry: Any) -> Tensor:
    shape, x, (taps, moving) = shape_of(node.outputs[0]), lw.view(x), _taps(window)
    image, channel, *outputs = _axes(shape)
    position, inside = _slide(outputs, taps, x.shape[2:], **geometry)
    seen = widened(x).at([image, channel, *position])
    total = _fold(kind, _guarded(inside, seen, identity(kind, seen.dtype)), moving)
    return lw.copy(converted(Tensor(shape, total), x.dtype), x.order())


@lowers("conv", table=OWN_RULES)
def conv(lw: Lowering, node: Node, x: Tensor, w: Tensor, *, group: int, **geometry: Any) -> Tensor:
    shape, weights = shape_of(node.outputs[0]), node.inputs[1]
    if 0 in (*shape, *w.shape):
        return Tensor(shape, number(0, x.dtype))
    columns, depth = shape[1] // group, dims.product(w.shape[1:])
    w = _filters_last(lw, weights, w)
    small = dims.bounds(depth)[1] <= MAX_DIRECT_DEPTH or dims.bounds(columns)[1] < MIN_COLUMNS
    if small or x.dtype.kind != "f" or (group > 1 and w.shape[-2] == 1):
        return _direct_conv(lw, lw.view(x), w, shape, group, geometry)
    x = x if x.element.is_view else lw.copy(x, channels_last(x.rank))  # in its own axes, so that it fuses
    plain = group == 1 and set(geometry["strides"]) == {1} and depth != w.shape[-2]
    narrows = dims.proves(dims.at_least(w.shape[-2], 2 * columns)) and x.dtype.itemsize >= 4
    # Padding must meet the weights unless they are finite, since zero times infinity is NaN.
    if plain and narrows and isinstance(weights, Constant) and np.isfinite(weights.data).all():
        return _summed_products(lw, x, weights, shape, geometry)
    return _gathered_product(lw, x, w, shape, group, geometry)


def _filters_last(lw: Lowering, weights: Value | None, w: Tensor) -> Tensor:
    """As [taps..., channel, filter], in that order in memory."""
    perm = [*range(2, w.rank), 1, 0]
    if isinstance(weights, Constant):
        return _arranged(lw, weights, "filters last", lambda data: data.transpose(perm))
    return lw.copy(w.transposed(perm))


def _direct_conv(lw: Lowering, x: Tensor, w: Tensor, shape: Shape, group: int, geometry: Any) -> Tensor:
    (*taps, step), moving = _taps(w.shape[:-1])
    image, column, *outputs = _axes(shape)
    position, inside = _slide(outputs, taps, x.shape[2:], **geometry)
    channel = step + (column // (shape[1] // group) * w.shape[-2] if group > 1 else 0)
    seen = _guarded(inside, widened(x).at([image, channel, *position]), 0)
    term = Scalar("mul", seen.dtype, (seen, widened(w).at([*taps, step, column])))
    return lw.copy(converted(Tensor(shape, _fold("sum", term, moving)), x.dtype), channels_last(x.rank))


def _gathered_product(lw: Lowering, x: Tensor, w: Tensor, shape: Shape, group: int, geometry: Any) -> Tensor:
    """Each output's window becomes a row, as [image, outputs..., group, 1, taps and channels]."""
    spatial, channels, columns = x.rank - 2, w.shape[-2], shape[1] // group
    leading, depth = (shape[0], *shape[2:], group, 1), dims.product(w.shape[:-1])
    full = (*leading, *w.shape[:-1])
    image, *outputs, member, _ = _axes(full)[: len(leading)]
    *taps, step = _axes(full)[len(leading) :]
    position, inside = _slide(outputs, taps, x.shape[2:], **geometry)
    pointwise = depth == channels and dims.proves(inside)
    seen = x.at([image, member * channels + step, *position])
    windows = Tensor(full, _guarded(inside, seen, 0))
    rows = lw.reshape(windows if pointwise else lw.copy(windows), (*leading, depth))
    matrices = lw.reshape(w, (depth, group, columns)).transposed([1, 0, 2])
    result = _product(lw, rows, matrices, (*leading, columns))
    return Tensor.dense(result.element.buffer, shape, channels_last(spatial + 2))


def _summed_products(lw: Lowering, x: Tensor, weights: Constant, shape: Shape, geometry: Any) -> Tensor:
    """Multiplies each input by every tap first, which stores less where there are more channels than filters."""
    columns, channels, *window = weights.data.shape
    matrix = _arranged(lw, weights, "by channel", lambda data: np.moveaxis(data, 0, -1).reshape(channels, -1))
    pixels = (x.shape[0], *x.shape[2:])
    buffer = _product(
        lw, x.transposed(channels_last(x.rank)), matrix, (*pixels, matrix.shape[1])
    ).element.buffer
    (taps, moving), (image, column, *outputs) = _taps(window), _axes(shape)
    position, inside = _slide(outputs, taps, x.shape[2:], **geometry)
    term = Tensor.dense(buffer, (*pixels, *window, columns)).at([image, *position, *taps, column])
    return lw.copy(Tensor(shape, _fold("sum", _guarded(inside, term, 0), moving)), channels_last(x.rank))
