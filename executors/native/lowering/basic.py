"""Rules for arithmetic, data movement and reductions."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from executors.native.kernels.arithmetic import COMBINERS, DIVISIONS, OPERATIONS
from executors.native.kernels.nest import Nest
from executors.native.kernels.selection import Draw
from executors.native.lowering.context import Lowering, lowers, shape_of
from executors.native.lowering.tensors import Tensor, axes_of
from executors.native.scalars import Scalar, axis_symbols, cast, index, number, typical
from executors.native.statements import Assign, Grow, Stage, Store
from graph import dims
from graph.dims import Dim, Shape, Symbol
from graph.ir import Node
from graph.primitives.reduction import identity
from graph.types import BOOL, FLOAT32, UINT64, DType, TensorType

MAX_UNROLLED = 4  # elements of a reduction


def widened(x: Tensor) -> Tensor:
    return Tensor(x.shape, cast(x.element, FLOAT32)) if x.dtype == np.float16 else x


@lowers(*OPERATIONS, "cast", "bitcast")
def elementwise(lw: Lowering, node: Node, *operands: Tensor, **attributes: Any) -> Tensor:
    result = node.outputs[0].type
    assert isinstance(result, TensorType)
    op, args = node.op, tuple(x.element for x in operands)
    if (
        op == "div"
        and result.dtype.kind == "f"
        and math.frexp(args[1].value or 0)[0] == 0.5
        and 2**-14 < args[1].value < 2**14
    ):
        op, args = "mul", (args[0], number(1 / args[1].value, result.dtype))
    can_fail = op in DIVISIONS and result.dtype.kind != "f"
    return Tensor(result.shape, Scalar(op, result.dtype, args, lw.origin if can_fail else None))


@lowers("iota")
def iota(lw: Lowering, node: Node, *, size: Dim) -> Tensor:
    return Tensor((size,), index(0 if size == 1 else axis_symbols(1)[0]))


@lowers("sizes")
def sizes(lw: Lowering, node: Node, *, elements: Shape, shape: Shape, dtype: DType) -> Tensor:
    position, element = index(axis_symbols(1)[0]), index(elements[0] if elements else 0)
    for k, dim in enumerate(elements[1:], 1):
        element = Scalar(
            "where", element.dtype, (Scalar("equal", BOOL, (position, index(k))), index(dim), element)
        )
    return lw.reshape(Tensor((len(elements),), cast(element, dtype)), shape)


@lowers("bind")
def bind(lw: Lowering, node: Node, x: Tensor) -> Tensor:
    result = node.outputs[0].type
    assert isinstance(result, TensorType) and result.elements is not None
    x = lw.view(x) if x.element.depth > 4 else x
    places = zip(result.elements, np.ndindex(dims.evaluate(x.shape, {})), strict=True)
    lw.add(Assign({symbol: x.at(place) for symbol, place in places if isinstance(symbol, Symbol)}))
    return x


@lowers("draw")
def draw(lw: Lowering, node: Node) -> Tensor:
    key = Tensor.empty(UINT64, ())
    lw.add(Draw(key.element))
    return key


@lowers("reshape")
def reshape(lw: Lowering, node: Node, x: Tensor, *, shape: Shape) -> Tensor:
    return lw.reshape(x, shape)


@lowers("transpose")
def transpose(lw: Lowering, node: Node, x: Tensor, *, perm: Sequence[int]) -> Tensor:
    return x.transposed(perm)


@lowers("expand")
def expand(lw: Lowering, node: Node, x: Tensor, *, shape: Shape) -> Tensor:
    pairs = zip(x.symbols, x.shape, shape[len(shape) - x.rank :], strict=True)
    return x.moved(
        shape, [symbol if old == new else symbol * (1 - dims.equal(old, 1)) for symbol, old, new in pairs]
    )


@lowers("slice")
def slice_(lw: Lowering, node: Node, x: Tensor, *, starts: Shape, steps: Shape, sizes: Shape) -> Tensor:
    return x.moved(
        sizes, [start + symbol * step for symbol, start, step in zip(x.symbols, starts, steps, strict=True)]
    )


@lowers("concat")
def concat(lw: Lowering, node: Node, *operands: Tensor, axis: int) -> Tensor:
    """Each part is written to its place by the kernel that computes it."""
    value = node.outputs[0]
    shape, grown = shape_of(value), lw.growing.get(value)
    if grown is None:
        main = max(operands, key=lambda x: (len(axes_of(x.shape)), x.element.varies, typical(x.shape[axis])))
        result = Tensor.empty(main.dtype, shape, lw.layouts.get(value) or main.order())
        lw.add(Grow(result.element.buffer, shape, keep=False))
    else:
        result = Tensor.dense(grown, shape, lw.layouts[value])
        lw.add(Grow(grown, shape))
    start: Dim = 0
    for position, x in enumerate(operands):
        if position or grown is None:
            lw.write(result.window({axis: start}, (*shape[:axis], x.shape[axis], *shape[axis + 1 :])), x)
        start += x.shape[axis]
    return result


@lowers("append")
def append(lw: Lowering, node: Node, store: Tensor, *parts: Tensor, axis: int, start: Dim) -> Tensor:
    shape = shape_of(node.outputs[0])
    for x in parts:
        lw.write(store.window({axis: start}, (*shape[:axis], x.shape[axis], *shape[axis + 1 :])), x)
        start += x.shape[axis]
    return store.window({}, shape)


def _source_position(position: Dim, size: Dim, mode: str) -> Dim:
    if mode == "edge":
        return dims.minimum(dims.maximum(position, 0), size - 1)
    if mode == "wrap":
        return position % size
    period = dims.maximum(2 * size - 2, 1)
    return dims.minimum(position % period, period - position % period)


@lowers("pad")
def pad(
    lw: Lowering, node: Node, x: Tensor, fill: Tensor, *, before: Shape, after: Shape, mode: str
) -> Tensor:
    return padded(lw, x, fill.element, before, after, mode, lw.layouts.get(node.outputs[0]) or x.order())


def padded(
    lw: Lowering, x: Tensor, fill: Scalar, before: Shape, after: Shape, mode: str, order: Sequence[int]
) -> Tensor:
    """Writes the inside, and then two strips for each axis in turn, from what is already there."""
    shape = tuple(sum(sizes) for sizes in zip(x.shape, before, after, strict=True))
    result = Tensor.empty(x.dtype, shape, order)
    lw.add(Grow(result.element.buffer, shape, keep=False))
    starts, done = dict(enumerate(before)), list(x.shape)
    lw.write(result.window(starts, x.shape), x)
    for axis, size in enumerate(x.shape):
        inside = result.window(starts, tuple(done))
        for start, width in ((0, before[axis]), (before[axis] + size, after[axis])):
            strip = (*done[:axis], width, *done[axis + 1 :])
            source = Tensor(strip, fill)
            if mode != "constant" and width != 0:
                position: list[Dim] = list(x.symbols)
                position[axis] = _source_position(position[axis] + start - before[axis], size, mode)
                source = inside.moved(strip, position)
            lw.write(result.window({**starts, axis: start}, strip), source)
        starts[axis], done[axis] = 0, shape[axis]
    return result


def reduced(lw: Lowering, x: Tensor, kind: str, axes: Sequence[int]) -> Tensor:
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    wide, extents = widened(x), [x.shape[axis] for axis in axes]
    count = dims.product(extents)
    if isinstance(count, int) and count <= MAX_UNROLLED:
        places = (
            dict(zip(axes, place, strict=True))
            for place in np.ndindex(dims.evaluate(tuple(extents), {}) if count else (0,))
        )
        terms = [wide.window(place, shape).element for place in places] or [
            number(identity(kind, wide.dtype), wide.dtype)
        ]
        total = reduce(lambda a, b: Scalar(COMBINERS[kind], wide.dtype, (a, b)), terms)
        return Tensor(shape, cast(lw.copy(Tensor(shape, total), x.order()).element, x.dtype))
    order = x.order()
    result = Tensor.empty(wide.dtype, shape, order)
    over = frozenset(x.symbols[axis] for axis in axes if x.shape[axis] != 1)
    lw.add(Nest([Stage(axes_of(x.shape, order), (Store(result.element, wide.element, kind),), over)]))
    return Tensor(shape, cast(result.element, x.dtype))


@lowers("reduce")
def reduce_(lw: Lowering, node: Node, x: Tensor, *, kind: str, axes: Sequence[int]) -> Tensor:
    every = [x.symbols.index(symbol) for symbol, _ in axes_of(x.shape, x.order())]
    if (
        len(every) > 1
        and set(every) <= set(axes)
        and isinstance(row := x.shape[every[-1]], int)
        and row >= 64
    ):
        # One result cannot be shared among threads, but one for each row can.
        return Tensor(
            (1,) * x.rank,
            cast(reduced(lw, reduced(lw, widened(x), kind, every[-1:]), kind, axes).element, x.dtype),
        )
    return x if dims.product(x.shape[axis] for axis in axes) == 1 else reduced(lw, x, kind, axes)


@lowers("accumulate")
def accumulate(lw: Lowering, node: Node, x: Tensor, *, kind: str, axis: int) -> Tensor:
    if x.shape[axis] == 1:
        return x
    wide, order = widened(x), x.order()
    result = Tensor.empty(wide.dtype, x.shape, order)
    store = Store(result.element, wide.element, kind, running=True)
    lw.add(Nest([Stage(axes_of(x.shape, order), (store,), frozenset([x.symbols[axis]]))]))
    return Tensor(x.shape, cast(result.element, x.dtype))
