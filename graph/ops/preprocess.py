"""Turns uint8 pictures into a model's input. Its settings are operands, so they may be constants or data."""

from collections.abc import Sequence

import numpy as np

from graph import dims
from graph.dims import Dim
from graph.ops.common import concat, pad_or_crop, stack, take
from graph.registry import composite
from graph.tracer import Tracer
from graph.types import FLOAT32, DType
from graph.var import Var


def _from_semi_planar(b: Tracer, picture: Var) -> Var:
    """From [N, H * 3 / 2, W], a luma plane and then chroma pairs for each 2x2 block, to [N, H, W, 3]."""
    n, rows, width = picture.shape
    b.require(
        dims.equal(rows % 3 + width % 2, 0),
        "a YUV420SP picture has 3/2 of an even height in rows, and an even width, unlike {}",
        picture.shape,
    )
    down, across = rows // 3, width // 2
    luma = take(take(picture, 1, 0, 2 * down), 2, 0, 2 * across).reshape((n, 2 * down, 2 * across, 1))
    pairs = take(take(picture, 1, 2 * down, down), 2, 0, 2 * across).reshape((n, down, 1, across, 1, 2))
    return concat([luma, pairs.expand((n, down, 2, across, 2, 2)).reshape((*luma.shape[:3], 2))], 3)


def _cropped(b: Tracer, x: Var, crop: Var) -> Var:
    """`crop` is top, left, height and width. A size of 0 reaches the edge."""
    window = b.sizes_of(crop)
    for axis, start, stated in zip((1, 2), window[:2], window[2:], strict=True):
        size = dims.select(dims.equal(stated, 0), x.shape[axis] - start, stated)
        inside = dims.at_least(dims.minimum(start, size, x.shape[axis] - start - size), 0)
        b.require(inside, "the crop (top, left, height, width) {} leaves the picture", window)
        x = take(x, axis, start, size)
    return x


def _element(vector: Var, k: int) -> Var:
    return take(vector.reshape((vector.size,)), 0, k, 1).reshape(())


@composite("Preprocess")
def preprocess(
    b: Tracer,
    picture: Var,
    order: Var,
    crop: Var,
    matrix: Var,
    input_bias: Var,
    output_bias: Var,
    mean: Var,
    minimum: Var,
    factor: Var,
    padding: Var,
    fill: Var,
    *,
    layout: str,
    shape: Sequence[int | None],
    dtype: DType,
    max_bytes: int,
) -> Var:
    """Swaps channels, crops, converts colours, normalises and pads. `shape` is what the model takes, as NHWC."""
    if max_bytes:
        size = dims.product(picture.shape[1:])
        b.require(dims.at_least(max_bytes, size), "a picture of {} bytes exceeds max_src_image_size", size)
    x = _cropped(b, _from_semi_planar(b, picture) if picture.rank == 3 else picture, crop)
    count = order.size
    assert isinstance(count, int)
    planes = [b.op.Gather(x, _element(order, k), axis=3).astype(FLOAT32) for k in range(count)]
    changes_nothing = np.array_equal(matrix.known, 256 * np.eye(3)) and all(
        bias.known is not None and not bias.known.any() for bias in (input_bias, output_bias)
    )
    if count >= 3 and not changes_nothing:
        centred = [planes[k] - _element(input_bias, k) for k in range(3)]
        for row in range(3):
            first, second, third = (centred[k] * (_element(matrix, 3 * row + k) / 256) for k in range(3))
            planes[row] = b.op.Clip(first + second + third + _element(output_bias, row), 0, 255)
    planes = [
        (plane - (_element(mean, k) + _element(minimum, k))) * _element(factor, k)
        for k, plane in enumerate(planes[: shape[3]])
    ]
    top, bottom, left, right = amounts = b.sizes_of(padding)
    b.require(dims.at_least(dims.minimum(*amounts), 0), "the padding {} is negative", amounts)
    planes = [pad_or_crop(b, plane, (0, top, left), (0, bottom, right), fill) for plane in planes]
    made = planes[0].shape
    wanted: list[Dim] = [
        size if stated is None else stated for size, stated in zip(made, shape, strict=False)
    ]
    fits = dims.minimum(*map(dims.equal, made, wanted))
    b.require(fits, "the prepared picture has (N, H, W) {}, but the model takes {}", made, tuple(wanted))
    return stack([plane.reshape(wanted) for plane in planes], layout.index("C")).astype(dtype)
