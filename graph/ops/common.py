"""What the expansions of several families share."""

from collections.abc import Collection, Iterable, Sequence
from functools import wraps
from typing import Any, cast

from graph import dims
from graph.dims import Dim, Shape
from graph.errors import ShapeError
from graph.registry import Function
from graph.tracer import Tracer
from graph.types import FLOAT32, is_narrow
from graph.var import Var


def widen(x: Var) -> Var:
    return x.widened()


def as_stored(x: Var) -> Var:
    """Widens a narrow float after rounding it, for a decision that must agree with its stored value."""
    return x.astype(FLOAT32) if is_narrow(x.type) else x


def in_float32(expand: Function) -> Function:
    """Makes an expansion compute narrow floats as float32, and round its results once."""

    @wraps(expand)
    def widened(b: Tracer, x: Var, *operands: Var | None, **attributes: Any) -> Any:
        if not is_narrow(x.type):
            return expand(b, x, *operands, **attributes)

        def narrow(y: Var) -> Var:
            return y.narrowed(x.dtype) if y.dtype == FLOAT32 else y

        results = expand(
            b, x.widened(), *(None if v is None else v.widened() for v in operands), **attributes
        )
        return narrow(results) if isinstance(results, Var) else [narrow(y) for y in results]

    return cast(Function, widened)


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise ShapeError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def check_rank(name: str, x: Var, *ranks: int) -> None:
    if x.rank not in ranks:
        raise ShapeError(f"{name} must have rank {' or '.join(map(str, ranks))}, not {x.rank}")


def ints_of(b: Tracer, var: Var) -> list[int]:
    """The elements of an operand that decides a rank or the order of axes."""
    return [int(item) for item in b.value_of(var).flat]


def size_of(b: Tracer, var: Var) -> Dim:
    """The only element of an integer operand, as a dimension."""
    return b.sizes_of(var.reshape(()))[0]


def distinct_axes(axes: Iterable[int], rank: int) -> list[int]:
    """Checks axes, and counts them from the front."""
    given = list(axes)
    if not all(-rank <= axis < rank for axis in given):
        raise ShapeError(f"axes {given} are out of range for rank {rank}")
    if len({axis % rank for axis in given}) < len(given):
        raise ShapeError(f"axes {given} name one axis twice")
    return [axis % rank for axis in given]


def replaced(shape: Sequence[Dim], axis: int, *sizes: Dim) -> tuple[Dim, ...]:
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def move_axis(x: Var, source: int, target: int) -> Var:
    order = [axis for axis in range(x.rank) if axis != x.axis(source)]
    order.insert(x.axis(target), x.axis(source))
    return x.transpose(order)


def along(x: Var, axis: int, rank: int) -> Var:
    """A vector, shaped to broadcast along one axis of a tensor."""
    return x.reshape((x.size, *[1] * (rank - 1 - axis)))


def positions(b: Tracer, shape: Sequence[Dim], axis: int) -> Var:
    """The position along one axis, shaped to broadcast against `shape`."""
    return along(b.op.iota(size=shape[axis]), axis, len(shape))


def _slice(x: Var, axis: int, start: Dim, size: Dim, step: int = 1) -> Var:
    starts, steps = replaced([0] * x.rank, axis, start), replaced([1] * x.rank, axis, step)
    return x.apply("slice", x, starts=starts, steps=steps, sizes=replaced(x.shape, axis, size))


def take(x: Var, axis: int, start: Dim, size: Dim) -> Var:
    """A slice of one axis. Generated code reads it unchecked, so it is required to be in range."""
    b = x.builder
    assert isinstance(b, Tracer)
    for inside in dims.at_least(start, 0), dims.at_least(size, 0), dims.at_least(x.shape[axis], start + size):
        b.require(
            inside, f"axis {axis} of shape {{}} has no {{}} elements from position {{}}", x.shape, size, start
        )
    return _slice(x, axis, start, size)


def pick(x: Var, axis: int, position: Dim) -> Var:
    """One position of an axis, which is dropped."""
    return take(x, axis, position, 1).reshape(replaced(x.shape, axis))


def row_of(x: Var, trip: Dim) -> Var:
    """`pick` from the first axis, with no check, for a loop that makes one trip for each row."""
    return _slice(x, 0, trip, 1).reshape(x.shape[1:])


def flip(x: Var, axis: int) -> Var:
    return _slice(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def concat(parts: Sequence[Var], axis: int) -> Var:
    return parts[0].apply("concat", *parts, axis=axis)


def stack(parts: Sequence[Var], axis: int) -> Var:
    return concat([part.reshape((*part.shape[:axis], 1, *part.shape[axis:])) for part in parts], axis)


def pad_or_crop(
    b: Tracer, x: Var, before: Sequence[Dim], after: Sequence[Dim], fill: Any = 0, mode: str = "constant"
) -> Var:
    """Pads by the positive amounts, and crops by the negative ones."""

    def parts(sign: int) -> list[Shape]:
        return [tuple(dims.maximum(amount * sign, 0) for amount in amounts) for amounts in (before, after)]

    def pad(x: Var) -> Var:
        low, high = parts(1)
        return b.op.pad(x, fill, before=low, after=high, mode=mode)

    def crop(x: Var) -> Var:
        low, high = parts(-1)
        sizes = tuple(size - a - z for size, a, z in zip(x.shape, low, high, strict=True))
        for size in sizes:
            b.require(dims.at_least(size, 0), "cannot crop {} to {}", x.shape, sizes)
        return b.op.slice(x, starts=low, steps=(1,) * x.rank, sizes=sizes)

    # A crop may reach into constant padding. The other modes repeat only what the crop leaves.
    return crop(pad(x)) if mode == "constant" else pad(crop(x))


def reduce(x: Var, kind: str, axes: Iterable[int]) -> Var:
    """The reduced axes stay, with size 1."""
    ordered = tuple(sorted(axes))
    return x.apply("reduce", x, kind=kind, axes=ordered) if ordered else x


def mean(x: Var, axes: Collection[int]) -> Var:
    return reduce(x, "sum", axes) / dims.product(x.shape[axis] for axis in axes)


def stretch_to(b: Tracer, x: Var, shape: Sequence[Dim]) -> Var:
    """Makes an operand fit to broadcast one way, so that it cannot widen a result of this shape."""
    if x.rank > len(shape):
        raise ShapeError(f"cannot broadcast {list(x.shape)} to {list(shape)}")
    pairs = zip(x.shape, shape[len(shape) - x.rank :], strict=True)
    return x.expand([1 if size == 1 else target for size, target in pairs])
