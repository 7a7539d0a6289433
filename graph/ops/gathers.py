"""Operators that read or write positions which come from data."""

from collections.abc import Sequence

from graph import dims
from graph.errors import NeedsValue, ShapeError
from graph.ops.common import along, check_choice, move_axis, pick, positions, replaced, size_of, stack, take
from graph.registry import composite
from graph.tracer import Tracer
from graph.types import BOOL, FLOAT64, INT64, STRING, UINT64, is_float
from graph.var import Var

_REDUCTIONS = {"none": "set", "add": "sum", "mul": "prod", "max": "max", "min": "min", "mean": "sum"}


def index(b: Tracer, x: Var, indices: Sequence[Var]) -> Var:
    """NumPy's `x[i, j, ...]`."""
    return b.op.index(x, *b.align(*indices))


def gather_axes(b: Tracer, x: Var, axes: Sequence[int], indices: Sequence[Var]) -> Var:
    """Indexes some axes together. The axes of the indices take the place of the first of them."""
    first = min(axes)
    found = index(b, x.transpose([*axes, *(axis for axis in range(x.rank) if axis not in axes)]), indices)
    added = found.rank - x.rank + len(axes)
    return found.transpose([*range(added, added + first), *range(added), *range(added + first, found.rank)])


@composite("Gather")
def gather(b: Tracer, x: Var, indices: Var, *, axis: int = 0) -> Var:
    axis = x.axis(axis)
    is_dimension = indices.known is not None or indices.tensor_type.elements is not None
    if indices.size != 1 or not is_dimension or indices.dtype.kind != "i":
        return gather_axes(b, x, [axis], [indices])
    position, size = size_of(b, indices), x.shape[axis]
    start = position + dims.at_least(-1, position) * size
    for inside in dims.at_least(start, 0), dims.at_least(size, start + 1):
        b.require(inside, "index {} is out of range for an axis of size {}", position, size)
    return take(x, axis, start, 1).reshape(replaced(x.shape, axis, *indices.shape))


def _element_indices(b: Tracer, x: Var, indices: Var, axis: int) -> list[Var]:
    b.same(x.rank, indices.rank, "the data has rank {}, but the indices have rank {}")
    return [indices if k == x.axis(axis) else positions(b, indices.shape, k) for k in range(x.rank)]


@composite("GatherElements")
def gather_elements(b: Tracer, x: Var, indices: Var, *, axis: int = 0) -> Var:
    return index(b, x, _element_indices(b, x, indices.astype(INT64), axis))


def _components(indices: Var, most: int) -> list[Var]:
    count = indices.shape[indices.axis(-1)]
    if not isinstance(count, int):
        raise NeedsValue
    if count > most:
        raise ShapeError(f"indices of {count} components cannot index {most} axes")
    return [pick(indices, indices.rank - 1, k) for k in range(count)]


@composite("GatherND")
def gather_nd(b: Tracer, x: Var, indices: Var, *, batch_dims: int = 0) -> Var:
    if not 0 <= batch_dims < min(x.rank, indices.rank):
        raise ShapeError(f"there cannot be {batch_dims} batch axes")
    for axis in range(batch_dims):
        b.same(x.shape[axis], indices.shape[axis], "the batch sizes {} and {} differ")
    batch = [positions(b, indices.shape[:-1], axis) for axis in range(batch_dims)]
    return index(b, x, [*batch, *_components(indices, x.rank)])


def _scatter(b: Tracer, x: Var, updates: Var, indices: Sequence[Var], reduction: str) -> Var:
    check_choice("reduction", reduction, _REDUCTIONS)
    indices = b.align(*indices)
    if reduction != "mean":
        return b.op.scatter(x, updates, *indices, kind=_REDUCTIONS[reduction])
    wide = FLOAT64 if is_float(x.dtype) else UINT64 if x.dtype.kind == "u" else INT64
    one = b.constant(1, wide)
    total = b.op.scatter(x.astype(wide), updates.astype(wide), *indices, kind="sum")
    count = b.op.scatter(one.expand(x.shape), one.expand(updates.shape), *indices, kind="sum")
    if not is_float(wide):
        total -= total % count  # so that the quotient rounds down
    return (total / count).astype(x.dtype)


@composite("ScatterElements")
def scatter_elements(
    b: Tracer, x: Var, indices: Var, updates: Var, *, axis: int = 0, reduction: str = "none"
) -> Var:
    return _scatter(b, x, updates, _element_indices(b, x, indices.astype(INT64), axis), reduction)


@composite("ScatterND")
def scatter_nd(b: Tracer, x: Var, indices: Var, updates: Var, *, reduction: str = "none") -> Var:
    if components := _components(indices, x.rank):
        return _scatter(b, x, updates, components, reduction)
    # An empty tuple addresses the whole tensor.
    whole = b.constant(0, INT64).expand(indices.shape[:-1])
    return _scatter(b, x.reshape((1, *x.shape)), updates, [whole], reduction).reshape(x.shape)


@composite("TensorScatter")
def tensor_scatter(
    b: Tracer, cache: Var, update: Var, starts: Var | None = None, *, axis: int = -2, mode: str = "linear"
) -> Var:
    check_choice("mode", mode, ("linear", "circular"))
    axis = cache.axis(axis)
    if axis == 0:
        raise ShapeError("the sequence axis cannot be the batch axis")
    *indices, places = (positions(b, update.shape[: axis + 1], k) for k in range(axis + 1))
    if starts is not None:
        places += along(starts, 0, axis + 1)
    if mode == "circular":
        places %= cache.shape[axis]
    return _scatter(b, cache, update, [*indices, places], "none")


@composite("ReverseSequence")
def reverse_sequence(b: Tracer, x: Var, lengths: Var, *, batch_axis: int = 1, time_axis: int = 0) -> Var:
    check_choice("the batch and time axes", (batch_axis, time_axis), ((0, 1), (1, 0)))
    b.same(x.shape[batch_axis], lengths.size, "a batch of {} has {} lengths")
    indices = [positions(b, x.shape[:2], axis) for axis in range(2)]
    time, end = indices[time_axis], along(lengths.astype(INT64), batch_axis, 2)
    # A negative length gives an index that is out of range.
    beyond = b.op.where(end < 0, end - x.shape[time_axis], time)
    indices[time_axis] = b.op.where(time < end, end - 1 - time, beyond)
    return index(b, x, indices)


@composite("NonZero")
def non_zero(b: Tracer, x: Var) -> Var:
    mask = x != "" if x.dtype == STRING else x.astype(BOOL)
    flat = b.op.compress(b.op.iota(size=x.size), mask.reshape((x.size,)))
    if not x.rank:
        return b.constant(0, INT64).expand((0, flat.size))
    coordinates: list[Var] = []
    for size in x.shape[:0:-1]:
        divisor = dims.maximum(size, 1)
        flat, coordinates = flat / divisor, [flat % divisor, *coordinates]
    return stack([flat, *coordinates], 0)


@composite("Compress")
def compress(b: Tracer, x: Var, mask: Var, *, axis: int | None = None) -> Var:
    x, axis = (x.reshape((x.size,)), 0) if axis is None else (x, x.axis(axis))
    if x.rank == 1 and b.assume(dims.equal(x.size, mask.size)):
        return b.op.compress(x, mask)
    kept = b.op.compress(b.op.iota(size=mask.size), mask)
    return move_axis(b.op.index(move_axis(x, axis, 0), kept), 0, axis)
