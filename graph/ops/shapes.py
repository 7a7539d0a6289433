"""Operators that read a shape, or give the same elements another one."""

from collections.abc import Sequence

from graph import dims
from graph.dims import Dim
from graph.errors import NeedsValue, ShapeError
from graph.ops.common import check_choice, check_rank, concat, distinct_axes, ints_of
from graph.primitives.movement import require_sizes
from graph.registry import composite
from graph.tracer import Tracer
from graph.var import Var


@composite("Identity")
def identity(b: Tracer, x: Var) -> Var:
    return x


@composite("Shape")
def shape_of(b: Tracer, x: Var, *, start: int = 0, end: int | None = None) -> Var:
    return b.tensor_of(x.shape[start:end])


@composite("Size")
def size(b: Tracer, x: Var) -> Var:
    return b.tensor_of(x.size)


@composite("Reshape")
def reshape(b: Tracer, x: Var, shape: Var, *, allowzero: int = 0) -> Var:
    given = b.sizes_of(shape)
    sizes, open_ends = [], []
    for axis, size in enumerate(given):
        is_open = 0 if b.assume(dims.at_least(size, 0)) else dims.equal(size, -1)
        if is_open != 0:
            b.require(dims.at_least(size, -1), "shape {} has a negative size", given)
        if not allowzero and axis < x.rank and size != x.shape[axis]:
            copies = dims.equal(size, 0)
            harmless = dims.maximum(1 - copies, dims.equal(x.shape[axis], 0))
            if isinstance(size, int) or not b.assume(harmless):
                size += copies * x.shape[axis]
        sizes.append(size)
        open_ends.append(is_open)
    if all(is_open == 0 for is_open in open_ends):
        return x.reshape(sizes)
    b.require(dims.at_least(1, sum(open_ends)), "shape {} has more than one -1", given)
    pairs = list(zip(sizes, open_ends, strict=True))
    rest = _quotient(
        x.shape, [size if is_open == 0 else dims.maximum(size, -size) for size, is_open in pairs]
    )
    sizes = [size if is_open == 0 else dims.maximum(size, is_open * rest) for size, is_open in pairs]
    # A size that may be -1 mentions all the others, so a chain of Reshapes would grow exponentially.
    if unsure := [axis for axis, is_open in enumerate(open_ends) if not isinstance(is_open, int)]:
        named = b.sizes_of(b.op.bind(b.tensor_of([sizes[axis] for axis in unsure])))
        for axis, symbol in zip(unsure, named, strict=True):
            sizes[axis] = symbol
    return x.reshape(sizes)


def _quotient(shape: Sequence[Dim], others: Sequence[Dim]) -> Dim:
    """Sizes on both sides cancel first, so that an empty batch leaves the other axes as they were."""
    above, below = list(shape), []
    for size in others:
        if size in above:
            above.remove(size)
        else:
            below.append(size)
    return dims.product(above) // dims.product(below)


@composite("Flatten")
def flatten(b: Tracer, x: Var, *, axis: int = 1) -> Var:
    axis = axis if axis == x.rank else x.axis(axis)
    return x.reshape((dims.product(x.shape[:axis]), dims.product(x.shape[axis:])))


@composite("Squeeze")
def squeeze(b: Tracer, x: Var, axes: Var | None = None) -> Var:
    if axes is not None and axes.size != 0:
        chosen = distinct_axes(dict.fromkeys(ints_of(b, axes)), x.rank)
    elif all(isinstance(dims.equal(size, 1), int) for size in x.shape):
        chosen = [axis for axis, size in enumerate(x.shape) if size == 1]
    else:
        raise NeedsValue
    for axis in chosen:
        b.require(dims.equal(x.shape[axis], 1), f"cannot squeeze axis {axis} of shape {{}}", x.shape)
    return x.reshape([size for axis, size in enumerate(x.shape) if axis not in chosen])


@composite("Unsqueeze")
def unsqueeze(b: Tracer, x: Var, axes: Var) -> Var:
    added = ints_of(b, axes)
    shape = list(x.shape)
    for axis in sorted(distinct_axes(added, x.rank + len(added))):
        shape.insert(axis, 1)
    return x.reshape(shape)


@composite("Transpose")
def transpose(b: Tracer, x: Var, *, perm: Sequence[int] | None = None) -> Var:
    return x.transpose(range(x.rank)[::-1] if perm is None else perm)


@composite("Expand")
def expand(b: Tracer, x: Var, shape: Var) -> Var:
    sizes = b.sizes_of(shape)
    require_sizes(b, sizes)
    return x.expand(b.broadcast_shapes(x.shape, sizes))


@composite("Tile")
def tile(b: Tracer, x: Var, repeats: Var) -> Var:
    counts = b.sizes_of(repeats)
    if len(counts) != x.rank:
        raise ShapeError(f"{len(counts)} repeats do not fit rank {x.rank}")
    pairs = list(zip(counts, x.shape, strict=True))
    spread = x.reshape([part for size in x.shape for part in (1, size)])
    return spread.expand([part for pair in pairs for part in pair]).reshape([n * size for n, size in pairs])


@composite("Concat")
def concatenate(b: Tracer, *parts: Var, axis: int) -> Var:
    return concat(parts, parts[0].axis(axis))


def _check_blocks(x: Var, blocksize: int, mode: str) -> None:
    check_choice("mode", mode, ("DCR", "CRD"))
    check_rank("the input", x, 4)
    if blocksize < 1:
        raise ShapeError("the block size must be positive")


@composite("DepthToSpace")
def depth_to_space(b: Tracer, x: Var, *, blocksize: int, mode: str = "DCR") -> Var:
    _check_blocks(x, blocksize, mode)
    n, c, h, w = x.shape
    k, c = blocksize, c // blocksize**2
    if mode == "DCR":
        blocks = x.reshape((n, k, k, c, h, w)).transpose((0, 3, 4, 1, 5, 2))
    else:
        blocks = x.reshape((n, c, k, k, h, w)).transpose((0, 1, 4, 2, 5, 3))
    return blocks.reshape((n, c, h * k, w * k))


@composite("SpaceToDepth")
def space_to_depth(b: Tracer, x: Var, *, blocksize: int, mode: str = "DCR") -> Var:
    _check_blocks(x, blocksize, mode)
    n, c, h, w = x.shape
    k, h, w = blocksize, h // blocksize, w // blocksize
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return x.reshape((n, c, h, k, w, k)).transpose(order).reshape((n, c * k * k, h, w))
