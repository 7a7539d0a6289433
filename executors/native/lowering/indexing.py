"""Rules for the primitives whose positions come from data."""

from collections.abc import Sequence

from executors.native.kernels.arithmetic import COMBINERS
from executors.native.kernels.loops import OUT_OF_RANGE
from executors.native.kernels.nest import Nest
from executors.native.kernels.selection import CHUNK, Compact, Join, Top
from executors.native.kernels.trees import Descent, records
from executors.native.lowering.context import Lowering, lowers, shape_of, stride
from executors.native.lowering.tensors import Tensor, axes_of
from executors.native.scalars import Buffer, Scalar, axis_symbols, cast, external, is_axis, load
from executors.native.statements import Assign, Stage, Store
from graph import dims
from graph.dims import Dim, Shape, Symbol
from graph.ir import Constant, Node
from graph.types import BOOL, INT32, INT64


def _as_dimension(x: Scalar) -> Dim | None:
    x = x.args[0] if x.op == "cast" and x.dtype == INT64 and x.args[0].op == "number" else x
    known: Dim | None = x.data if x.op == "index" else x.value
    return known if not isinstance(known, int) or known <= dims.INT64_MAX else None


def _is_within(x: Scalar, size: Dim) -> bool:
    """Whether a position is certain to be in range, because it is a boolean or comes from a constant table."""
    if x.op == "cast" and x.args[0].dtype == BOOL:
        return dims.proves(dims.at_least(size, 2))
    table = x.buffer.data if x.op == "load" else None
    if table is None or not table.size:
        return False
    return bool(table.min() >= 0) and dims.proves(dims.at_least(size - 1, int(table.max())))


def _selected(lw: Lowering, x: Tensor, indices: Sequence[Tensor], shape: Shape) -> Scalar:
    """The load of `x[indices]`, in the axes of the result."""
    kept = x.rank - len(indices)
    symbols = axis_symbols(len(shape))
    extents = dict(zip(symbols, shape, strict=True))
    empty = dims.equal(dims.product(shape), 0)
    position: list[Dim] = []
    moves = []
    for axis, (given, size) in enumerate(zip(indices, x.shape, strict=False)):
        element = given.at(symbols[len(shape) - kept - given.rank : len(shape) - kept])
        known = _as_dimension(element)
        if (
            isinstance(known, Symbol)
            and known in extents
            and dims.proves(dims.at_least(size, extents[known]))
        ):
            position.append(known)
        elif known is not None and not any(map(is_axis, dims.symbols_in(known))):
            inside = dims.minimum(dims.at_least(known, -size), dims.at_least(size - 1, known))
            lw.require(inside + empty, OUT_OF_RANGE, known, size)
            position.append(known + size * dims.at_least(-1, known))
        else:
            lw.require(dims.at_least(size, 1) + empty, "cannot index an axis of size 0")
            step = stride(x, axis)
            assert step is not None
            checked = Scalar("checked", INT64, (element,), (size, lw.origin))
            moves.append((cast(element, INT64) if _is_within(element, size) else checked, step))
            position.append(0)
    base = x.at([*position, *symbols[len(shape) - kept :]])
    return load(base.buffer, base.offset, moves)


@lowers("index")
def index(lw: Lowering, node: Node, x: Tensor, *indices: Tensor) -> Tensor:
    shape = shape_of(node.outputs[0])
    return Tensor(shape, _selected(lw, lw.strided(x, range(len(indices))), indices, shape))


@lowers("scatter")
def scatter(lw: Lowering, node: Node, x: Tensor, updates: Tensor, *indices: Tensor, kind: str) -> Tensor:
    result = lw.overwritable(node.inputs[0], x.order())
    updates, *places = map(lw.tensor, node.inputs[1:])
    target, value = _selected(lw, result, places, updates.shape), updates.element
    if kind != "set":
        value = Scalar(COMBINERS[kind], x.dtype, (target, value))
    lw.add(Nest([Stage(axes_of(updates.shape), (Store(target, value),))], ordered=True))
    return result


@lowers("compress")
def compress(lw: Lowering, node: Node, x: Tensor, mask: Tensor) -> Tensor:
    (size,), (count,) = x.shape, node.binds
    chunks = dims.ceildiv(size, CHUNK)
    kept, counts = Buffer(x.dtype, (size + 16,)), Buffer(INT64, (chunks + 1,))
    lw.add(Compact(size, x.element, mask.element, kept, counts))
    lw.add(Join(chunks, kept, counts))
    lw.add(Assign({count: load(counts, chunks)}))
    kept.filled = count
    return Tensor.dense(kept, (count,))


@lowers("top")
def top(lw: Lowering, node: Node, x: Tensor, *, count: Dim, largest: bool) -> Tensor:
    x = lw.strided(x, (), x.rank - 1)
    result = Tensor.empty(INT64, shape_of(node.outputs[0]))
    first: list[Dim] = [*x.symbols[:-1], 0]
    rows = axes_of((*x.shape[:-1], 1))
    lw.add(Top(rows, x.at(first), x.shape[-1], result.at(first), count, largest))
    return result


@lowers("descend")
def descend(lw: Lowering, node: Node, x: Tensor, *_: Tensor, depth: int) -> Tensor:
    table, roots, leaves = records(*(value.data for value in node.inputs[1:] if isinstance(value, Constant)))
    x, shape = lw.strided(x, (), 1), shape_of(node.outputs[0])
    result = Tensor.empty(INT32, (shape[0], len(roots)))
    first = x.at([x.symbols[0], 0])
    lw.add(Descent(first, external(table), external(roots), leaves, depth, result.element.buffer))
    return result.moved(shape, result.symbols)
