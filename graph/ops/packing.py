"""Pack and Unpack: small codes in a stream of bits, the least significant first."""

import numpy as np

from graph import dims
from graph.dims import Dim
from graph.dtypes import dtype_of
from graph.errors import ShapeError
from graph.ops.common import check_choice, move_axis, pad_or_crop, pick, reduce, size_of, stack, take
from graph.registry import composite
from graph.tracer import Tracer
from graph.types import INT64
from graph.var import Var


def _coding(bits: int | None, radix: int | None, group_size: int | None) -> tuple[int, int, int]:
    """The radix, the codes in a group, and the bits of a group."""
    if bits is not None and 1 <= bits <= 8 and radix is None and group_size is None:
        return 2**bits, 1, bits
    if bits is None and radix and group_size and 2 <= radix <= 256 and 0 < group_size < 63:
        if radix**group_size < 2**63:
            return radix, group_size, (radix**group_size - 1).bit_length()
        raise ShapeError(f"a group of {group_size} codes of radix {radix} does not fit int64")
    raise ShapeError("give either bits, from 1 to 8, or radix, from 2 to 256, and group_size")


def _powers(radix: int, count: int) -> np.ndarray:
    return np.array([radix**k for k in range(count)], INT64)


def _to_digits(x: Var, radix: int, each: int, count: Dim) -> Var:
    """Splits every element of the last axis into `each` digits, and keeps the first `count` of all."""
    if radix & (radix - 1):
        digits = x.reshape((*x.shape, 1)) / _powers(radix, each) % radix
    else:
        # Unlike a broadcast, a stack folds whatever its size, as weights need.
        width = radix.bit_length() - 1
        digits = stack([(x >> k * width) & (radix - 1) for k in range(each)], x.rank)
    return take(digits.reshape((*x.shape[:-1], x.shape[-1] * each)), x.rank - 1, 0, count)


def _from_digits(b: Tracer, x: Var, radix: int, each: int) -> Var:
    """Joins every `each` digits of the last axis, which it pads with zeros."""
    count = dims.ceildiv(x.shape[-1], each)
    padded = pad_or_crop(b, x, [0] * x.rank, [*[0] * (x.rank - 1), count * each - x.shape[-1]])
    terms = padded.astype(INT64).reshape((*x.shape[:-1], count, each)) * _powers(radix, each)
    return pick(reduce(terms, "sum", [x.rank]), x.rank, 0)


@composite("Pack")
def pack(
    b: Tracer,
    x: Var,
    *,
    axis: int = -1,
    bits: int | None = None,
    radix: int | None = None,
    group_size: int | None = None,
    output_type: int = 2,
) -> Var:
    radix, each, width = _coding(bits, radix, group_size)
    dtype = dtype_of(output_type)
    check_choice("the output type", dtype.name, ("uint8", "uint32"))
    groups = _from_digits(b, move_axis(x, axis, -1), radix, each)
    stream = _to_digits(groups, 2, width, groups.shape[-1] * width)
    return move_axis(_from_digits(b, stream, 2, 8 * dtype.itemsize).astype(dtype), -1, axis)


@composite("Unpack")
def unpack(
    b: Tracer,
    x: Var,
    count: Var,
    *,
    axis: int = -1,
    bits: int | None = None,
    radix: int | None = None,
    group_size: int | None = None,
) -> Var:
    radix, each, width = _coding(bits, radix, group_size)
    words, size, word = move_axis(x, axis, -1), size_of(b, count), 8 * x.dtype.itemsize
    groups = dims.ceildiv(size, each)
    b.require(dims.at_least(size, 0), "the count {} is negative", size)
    b.same(words.shape[-1], dims.ceildiv(groups * width, word), "there are {} words, but the codes take {}")
    if each == 1 and word % width == 0:
        codes = _to_digits(words, 2**width, word // width, size)
    else:
        codes = _to_digits(
            _from_digits(b, _to_digits(words, 2, word, groups * width), 2, width), radix, each, size
        )
    return move_axis(codes.astype(np.uint8), -1, axis)
