"""Operators on boxes. Their work differs from box to box, so they run on the host."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from graph import dims
from graph.allowance import admit
from graph.ops.common import check_choice, check_rank, in_float32
from graph.registry import composite, primitive
from graph.tracer import Tracer
from graph.types import FLOAT32, INT64, Array, TensorType
from graph.var import Var


@composite("NonMaxSuppression")
def non_max_suppression(
    b: Tracer,
    boxes: Var,
    scores: Var,
    limit: Var | None = None,
    overlap: Var | None = None,
    floor: Var | None = None,
    *,
    center_point_box: int = 0,
) -> Var:
    check_rank("the boxes", boxes, 3)
    check_rank("the scores", scores, 3)
    for given, wanted in zip(boxes.shape, (scores.shape[0], scores.shape[2], 4), strict=True):
        b.require(dims.equal(given, wanted), "boxes {} do not fit scores {}", boxes.shape, scores.shape)
    return b.op.suppress_boxes(boxes, scores, limit, overlap, floor, centred=bool(center_point_box))


@primitive("suppress_boxes", lambda b, *operands, centred: TensorType(INT64, (b.fresh(), 3)))
def suppress_boxes(
    boxes: Array,
    scores: Array,
    limit: Array | None,
    overlap: Array | None,
    floor: Array | None,
    *,
    centred: bool,
) -> Array:
    most, allowed = (0 if setting is None else setting.item() for setting in (limit, overlap))
    if not 0 <= allowed <= 1:
        raise ValueError(f"the overlap threshold {allowed} is not between 0 and 1")
    one, other = boxes[..., :2], boxes[..., 2:]
    one, other = (one - other / 2, one + other / 2) if centred else (one, other)
    lows, highs, chosen = np.minimum(one, other), np.maximum(one, other), []
    passing = np.ones(scores.shape, bool) if floor is None else scores > floor.item()
    for image, kind in np.argwhere(passing.any(2)):
        low, high, left = lows[image], highs[image], np.flatnonzero(passing[image, kind])
        left, area = left[np.argsort(-scores[image, kind, left], stable=True)], (high - low).prod(1)
        for _ in range(min(most, len(left))):
            best, left = left[0], left[1:]
            chosen.append((image, kind, best))
            shared = (np.minimum(high[left], high[best]) - np.maximum(low[left], low[best])).clip(0).prod(1)
            left = left[~(shared / (area[left] + area[best] - shared) > allowed)]
            if not len(left):
                break
    return np.array(chosen, INT64).reshape(-1, 3)


def pooled_type(b: Tracer, x: Var, boxes: Var, images: Var, *, bins: tuple[int, int], **_: Any) -> TensorType:
    check_rank("the input", x, 4)
    check_rank("the boxes", boxes, 2)
    check_rank("the batch indices", images, 1)
    b.same(boxes.shape[1], 4, "a box has {} coordinates, not {}")
    count = b.same(boxes.shape[0], images.size, "there are {} boxes, but {} batch indices")
    return TensorType(x.dtype, (count, x.shape[1], *bins))


def _image(x: Array, index: int) -> Array:
    if not 0 <= index < len(x):
        raise IndexError(f"batch index {index} is out of range for {len(x)} images")
    return np.asarray(x[index])


@composite("RoiAlign")
@in_float32
def roi_align(
    b: Tracer,
    x: Var,
    boxes: Var,
    images: Var,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Var:
    check_choice("mode", mode, ("avg", "max"))
    check_choice("the transformation", coordinate_transformation_mode, ("half_pixel", "output_half_pixel"))
    centred, bins = coordinate_transformation_mode == "half_pixel", (output_height, output_width)
    boxes = boxes * spatial_scale - 0.5 * centred
    return b.op.align_boxes(x, boxes, images, bins=bins, samples=sampling_ratio, centred=centred, mode=mode)


def _neighbours(start: Any, length: Any, bins: int, samples: int, size: int) -> tuple[Array, Array]:
    """The two pixels around each sample of each bin, and their weights, shaped [bins, 2 * samples]."""
    samples = samples if samples > 0 else max(math.ceil(length / bins), 0)
    if samples > 64 * max(size, 64):
        raise ValueError(f"a box of length {length} is far larger than the image")
    step = length / bins
    places = start + np.arange(bins)[:, None] * step + (np.arange(samples) + 0.5) * step / max(samples, 1)
    inside, places = (places >= -1) & (places <= size), places.clip(0, size - 1)
    low, share = places.astype(INT64), places % 1
    weights = np.hstack([(1 - share) * inside, share * inside])
    return np.hstack([low, np.minimum(low + 1, size - 1)]), weights.astype(np.result_type(start))


@primitive("align_boxes", pooled_type)
def align_boxes(
    x: Array, boxes: Array, images: Array, *, bins: tuple[int, int], samples: int, centred: bool, mode: str
) -> Array:
    result = np.zeros((len(boxes), x.shape[1], *bins), x.dtype)
    for out, box, index in zip(result, boxes, images, strict=True):
        lengths = box[2:] - box[:2] if centred else np.maximum(box[2:] - box[:2], 1)
        rows, row_weights = _neighbours(box[1], lengths[1], bins[0], samples, x.shape[2])
        columns, column_weights = _neighbours(box[0], lengths[0], bins[1], samples, x.shape[3])
        if rows.size and columns.size:
            admit(rows.size * columns.size * (2 * x.shape[1] + 1) * x.itemsize)
            weights = row_weights[:, None, :, None] * column_weights[:, None]
            terms = _image(x, index)[:, rows[:, None, :, None], columns[:, None]] * weights
            # ONNX's "max" is over the weighted corners, of which each sample has four.
            out[...] = terms.max((3, 4)) if mode == "max" else terms.mean((3, 4)) * 4
    return result


@composite("MaxRoiPool")
def max_roi_pool(
    b: Tracer, x: Var, rois: Var, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0
) -> Var:
    check_choice("the length of pooled_shape", len(pooled_shape), (2,))
    images, boxes = b.apply("Split", rois.astype(FLOAT32), (1, 4), axis=1, outputs=2)
    images = images.reshape((images.size,)).astype(INT64)
    return b.op.pool_boxes(x, boxes * spatial_scale, images, bins=tuple(pooled_shape))


def _spans(first: int, last: int, bins: int, size: int) -> list[slice]:
    edges = np.arange(bins + 1, dtype=FLOAT32) * (np.float32(max(last - first + 1, 1)) / bins)
    starts, ends = (
        (rounded.astype(INT64) + first).clip(0, size) for rounded in (np.floor(edges), np.ceil(edges))
    )
    return list(map(slice, starts[:-1], ends[1:]))


@primitive("pool_boxes", pooled_type)
def pool_boxes(x: Array, boxes: Array, images: Array, *, bins: tuple[int, int]) -> Array:
    result = np.zeros((len(boxes), x.shape[1], *bins), x.dtype)
    rounded = np.trunc(boxes + np.copysign(0.5, boxes)).astype(INT64).tolist()
    for out, (left, top, right, bottom), index in zip(result, rounded, images, strict=True):
        rows, columns = _spans(top, bottom, bins[0], x.shape[2]), _spans(left, right, bins[1], x.shape[3])
        for i, j in np.ndindex(bins):
            if (cell := _image(x, index)[:, rows[i], columns[j]]).size:
                out[:, i, j] = cell.max((1, 2))
    return result
