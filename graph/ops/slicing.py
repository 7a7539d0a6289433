"""Operators that cut a tensor, or pad it."""

from collections.abc import Sequence
from itertools import accumulate

from graph import dims
from graph.dims import Dim
from graph.errors import ShapeError
from graph.ops.common import check_choice, distinct_axes, ints_of, pad_or_crop, positions, take
from graph.primitives.movement import require_sizes
from graph.registry import composite
from graph.tracer import Tracer
from graph.types import STRING
from graph.var import Var

# Exporters write "to the end" as some number from this one up.
FAR = 10**9
# An axis is taken to reach a literal bound up to this. A larger bound may well be there to truncate.
NEAR = 2


def _bound(b: Tracer, bound: Dim, size: Dim, low: int, high: Dim, *, likely_inside: bool) -> Dim:
    """A bound of a slice, counted from the front and then clamped."""
    if isinstance(bound, int):
        if abs(bound) >= FAR and b.assume(dims.at_least(abs(bound) - 1, size)):
            return high if bound > 0 else dims.minimum(low, high)
        likely_inside = likely_inside or abs(bound) <= NEAR
    from_end = dims.at_least(-1, bound)
    if not isinstance(from_end, int):
        expected = int(dims.bounds(bound)[1] <= 0)
        from_end = expected if b.assume(from_end if expected else dims.at_least(bound, 0)) else from_end
    bound += from_end * size
    if not (b.holds(dims.at_least(bound, low)) or (likely_inside and b.assume(dims.at_least(bound, low)))):
        bound = dims.maximum(bound, low)
    if b.holds(dims.at_least(high, bound)) or (likely_inside and b.assume(dims.at_least(high, bound))):
        return bound
    return dims.minimum(bound, high)


@composite("Slice")
def slice_(
    b: Tracer, x: Var, starts: Var, ends: Var, axes: Var | None = None, steps: Var | None = None
) -> Var:
    strides = None if steps is None else ints_of(b, steps)
    given = None if axes is None else ints_of(b, axes)
    firsts, lasts = b.sizes_of(starts), b.sizes_of(ends)
    chosen = distinct_axes(range(len(firsts)) if given is None else given, x.rank)
    strides = [1] * len(firsts) if strides is None else strides
    if not len(firsts) == len(lasts) == len(chosen) == len(strides):
        raise ShapeError("the starts, ends, axes and steps differ in length")
    offsets: list[Dim] = [0] * x.rank
    moves, sizes = [1] * x.rank, list(x.shape)
    for axis, start, end, step in zip(chosen, firsts, lasts, strides, strict=True):
        if step == 0:
            raise ShapeError("a step is 0")
        size, back = x.shape[axis], int(step < 0)
        window = not isinstance(start, int) and isinstance(end - start, int)
        start = _bound(b, start, size, 0, size - back, likely_inside=window)
        end = _bound(b, end, size, -back, size - back, likely_inside=window)
        span = start - end if back else end - start
        span = span if b.assume(dims.at_least(span, 0)) else dims.maximum(span, 0)
        stride = min(abs(step), dims.MAX_SIZE)
        offsets[axis], moves[axis], sizes[axis] = (
            start,
            -stride if back else stride,
            dims.ceildiv(span, stride),
        )
    return b.op.slice(x, starts=tuple(offsets), steps=tuple(moves), sizes=tuple(sizes))


@composite("Split")
def split(
    b: Tracer,
    x: Var,
    lengths: Var | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
    outputs: int,
) -> list[Var]:
    axis = x.axis(axis)
    size = x.shape[axis]
    if lengths is not None and lengths.size != 0:
        sizes = b.sizes_of(lengths)
        b.require(dims.equal(sum(sizes), size), "parts of sizes {} do not add up to {}", sizes, size)
    else:
        count = outputs if num_outputs is None else num_outputs
        if count > outputs:
            raise ShapeError(f"num_outputs is {count}, but it has {outputs} outputs")
        part = dims.ceildiv(size, count)
        sizes = (*[part] * (count - 1), size - part * (count - 1))
    require_sizes(b, sizes)
    starts = accumulate(sizes[:outputs], initial=0)
    return [take(x, axis, start, part) for start, part in zip(starts, sizes[:outputs], strict=False)]


def _spread(amounts: Sequence[Dim], axes: Sequence[int], rank: int) -> list[Dim]:
    given = dict(zip(axes, amounts, strict=True))
    return [given.get(axis, 0) for axis in range(rank)]


def _zero(x: Var) -> object:
    return "" if x.dtype == STRING else 0


@composite("Pad")
def pad(
    b: Tracer, x: Var, pads: Var, value: Var | None = None, axes: Var | None = None, *, mode: str = "constant"
) -> Var:
    check_choice("mode", mode, ("constant", "edge", "reflect", "wrap"))
    chosen = distinct_axes(range(x.rank) if axes is None else ints_of(b, axes), x.rank)
    amounts = b.sizes_of(pads)
    if len(amounts) != 2 * len(chosen):
        raise ShapeError(f"{len(amounts)} pads do not fit {len(chosen)} axes")
    before, after = (
        _spread(part, chosen, x.rank) for part in (amounts[: len(chosen)], amounts[len(chosen) :])
    )
    fill = _zero(x) if value is None or value.size == 0 else value.reshape(())
    if all(b.assume(dims.at_least(amount, 0)) for amount in amounts):
        return b.op.pad(x, fill, before=tuple(before), after=tuple(after), mode=mode)
    return pad_or_crop(b, x, before, after, fill, mode)


@composite("CenterCropPad")
def center_crop_pad(b: Tracer, x: Var, shape: Var, *, axes: Sequence[int] | None = None) -> Var:
    chosen = distinct_axes(range(x.rank) if axes is None else axes, x.rank)
    growth = [size - x.shape[axis] for axis, size in zip(chosen, b.sizes_of(shape), strict=True)]
    before = [dims.maximum(amount, 0) // 2 - dims.maximum(-amount, 0) // 2 for amount in growth]
    after = [amount - part for amount, part in zip(growth, before, strict=True)]
    return pad_or_crop(b, x, _spread(before, chosen, x.rank), _spread(after, chosen, x.rank), _zero(x))


@composite("Trilu")
def trilu(b: Tracer, x: Var, k: Var | None = None, *, upper: int = 1) -> Var:
    diagonal = positions(b, x.shape, x.axis(-1)) - positions(b, x.shape, x.axis(-2))
    limit = 0 if k is None else k.reshape(())
    return b.op.where(diagonal >= limit if upper else diagonal <= limit, x, _zero(x))
