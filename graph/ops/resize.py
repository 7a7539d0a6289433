"""Resize. Source coordinates are computed in the graph, so that the sizes may be symbolic."""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np
from attrs import frozen

from graph import dims
from graph.dims import Dim
from graph.errors import ShapeError
from graph.ops.common import along, check_choice, distinct_axes, pick, reduce, replaced, size_of
from graph.ops.gathers import gather_axes, index
from graph.registry import composite
from graph.tracer import Tracer
from graph.types import FLOAT32, FLOAT64, INT64, DType, is_float
from graph.var import Var

_CENTRED = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
_TRANSFORMS = (*_CENTRED, "align_corners", "asymmetric", "tf_half_pixel_for_nn", "tf_crop_and_resize")
_ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")


@frozen(eq=False)
class Axis:
    """One axis that changes. `scale` is a float32 scalar, and `whole` its value if that is an integer."""

    number: int
    old: Dim
    new: Dim
    scale: Var
    whole: int | None


def _as_float(b: Tracer, size: Dim) -> Var:
    return b.tensor_of(size).astype(FLOAT32)


def _by_scale(b: Tracer, number: int, old: Dim, scale: float) -> Axis:
    if not 0 < scale < dims.MAX_SIZE:
        raise ShapeError(f"{scale} is no scale")
    exact, factor = Fraction(scale), b.constant(scale, FLOAT32)
    if exact.denominator <= 256:
        new = old * exact.numerator // exact.denominator
    else:  # the product is rounded to float32 first, so that 0.7 of 10 is 7
        new = size_of(b, (_as_float(b, old) * factor).astype(INT64))
    return Axis(number, old, new, factor, exact.numerator if exact.denominator == 1 else None)


def _by_sizes(b: Tracer, x: Var, axes: Sequence[int], sizes: Sequence[Dim], policy: str) -> list[Axis]:
    check_choice("keep_aspect_ratio_policy", policy, ("stretch", "not_larger", "not_smaller"))
    found = []
    for number, new in zip(axes, sizes, strict=True):
        old = x.shape[number]
        ratio = 1 if new == old else new // old
        whole = ratio if isinstance(ratio, int) and ratio * old == new else None
        found.append(Axis(number, old, new, _as_float(b, new) / _as_float(b, old), whole))
    if policy == "stretch":
        return found
    scale = b.apply("Min" if policy == "not_larger" else "Max", *(axis.scale for axis in found))
    return [
        Axis(axis.number, axis.old, size_of(b, (scale * axis.old + 0.5).astype(INT64)), scale, None)
        for axis in found
    ]


def _coordinates(b: Tracer, axis: Axis, transform: str, region: tuple[Var, Var] | None, dtype: DType) -> Var:
    """Where in the input each output element lies."""
    k, scale = b.op.iota(size=axis.new).astype(dtype), axis.scale.astype(dtype)
    last, gaps = axis.old - 1, dims.maximum(axis.new - 1, 1)
    several = b.tensor_of(axis.new) > 1
    if region is not None:
        start, end = (bound.astype(dtype) for bound in region)
        return b.op.where(several, start * last + k * (end - start) * last / gaps, (start + end) * 0.5 * last)
    if transform == "align_corners":
        return k * last / gaps
    if transform == "asymmetric":
        return k / scale
    if transform == "tf_half_pixel_for_nn":
        return (k + 0.5) / scale
    if transform == "half_pixel_symmetric":  # measured from the middle, which so stays exact
        return ((k * 2 - (axis.new - 1)) / scale + last) * 0.5
    centred = (k + 0.5) / scale - 0.5
    return b.op.where(several, centred, 0) if transform == "pytorch_half_pixel" else centred


def _clamped(b: Tracer, position: Var, axis: Axis) -> Var:
    return b.op.minimum(b.op.maximum(position.astype(INT64), 0), axis.old - 1)


def _repeats(transform: str, rounding: str) -> bool:
    """Whether enlarging by a whole factor just repeats each element."""
    if transform in _CENTRED:
        return rounding.startswith("round")
    return transform in ("asymmetric", "tf_half_pixel_for_nn") and rounding == "floor"


def _nearest(b: Tracer, x: Var, axes: Sequence[Axis], sources: Sequence[Var], rounding: str) -> Var:
    indices = []
    for k, (axis, source) in enumerate(zip(axes, sources, strict=True)):
        shift = {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(rounding, 0)
        rounded = b.apply("ceil" if rounding in ("ceil", "round_prefer_floor") else "floor", source + shift)
        indices.append(along(_clamped(b, rounded, axis), k, len(axes)))
    chosen = [axis.number for axis in axes]
    order = [*chosen, *(k for k in range(x.rank) if k not in chosen)]
    found = index(b, x.transpose(order), indices)
    return found.transpose([order.index(k) for k in range(x.rank)])


def _repeat(x: Var, axes: Sequence[Axis]) -> Var:
    narrow, wide, final = x.shape, x.shape, x.shape
    for axis in sorted(axes, key=lambda axis: -axis.number):
        narrow = replaced(narrow, axis.number, axis.old, 1)
        wide = replaced(wide, axis.number, axis.old, axis.whole or 1)
        final = replaced(final, axis.number, axis.new)
    return x.reshape(narrow).expand(wide).reshape(final)


@frozen
class Filter:
    cubic: bool
    coefficient: float
    antialias: bool
    exclude_outside: bool

    def weights(self, b: Tracer, distance: Var) -> Var:
        d, a = abs(distance), self.coefficient
        if not self.cubic:
            return b.op.maximum(1 - d, 0)
        outer = b.op.where(d < 2, (((d - 5) * d + 8) * d - 4) * a, 0)
        return b.op.where(d <= 1, (d * (a + 2) - (a + 3)) * d * d + 1, outer)

    def apply(self, b: Tracer, x: Var, axis: Axis, source: Var) -> Var:
        reach: Dim = 1 + self.cubic
        squeeze = b.constant(1, x.dtype)
        if self.antialias:
            squeeze = b.op.minimum(axis.scale.astype(x.dtype), 1)
            reach = dims.maximum(size_of(b, b.op.ceil(reach / squeeze).astype(INT64)), 1)
        taps = (b.op.iota(size=2 * reach) + (1 - reach)).astype(x.dtype).reshape((2 * reach, 1))
        places = b.op.floor(source) + taps
        weights = self.weights(b, (places - source) * squeeze)
        if self.exclude_outside:
            weights = b.op.where((places >= 0) & (places < axis.old), weights, 0)
        if self.antialias or self.exclude_outside:
            weights /= reduce(weights, "sum", [0])
        k, indices = axis.number, _clamped(b, places, axis)
        if isinstance(reach, int) and reach <= 2:  # few enough terms to fuse into one loop
            terms = (
                gather_axes(b, x, [k], [pick(indices, 0, tap)]) * along(pick(weights, 0, tap), k, x.rank)
                for tap in range(2 * reach)
            )
            return b.op.Sum(*terms)
        weighted = gather_axes(b, x, [k], [indices]) * weights.reshape(
            (*weights.shape, *[1] * (x.rank - 1 - k))
        )
        return reduce(weighted, "sum", [k]).reshape(replaced(x.shape, k, axis.new))


def _turn(axis: Axis) -> tuple[bool, int]:
    """Blending along an inner axis costs the most, so it is done while the tensor is smallest."""
    shrinks = axis.scale.known is not None and axis.scale.known < 1
    return (False, axis.number) if shrinks else (True, -axis.number)


def _given(var: Var | None) -> Var | None:
    return None if var is None or var.size == 0 else var


@composite("Resize")
def resize(
    b: Tracer,
    x: Var,
    roi: Var | None = None,
    scales: Var | None = None,
    sizes: Var | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Var:
    transform, scales, sizes = coordinate_transformation_mode, _given(scales), _given(sizes)
    check_choice("mode", mode, ("nearest", "linear", "cubic"))
    check_choice("coordinate_transformation_mode", transform, _TRANSFORMS)
    check_choice("nearest_mode", nearest_mode, _ROUNDINGS)
    chosen = distinct_axes(axes or range(x.rank), x.rank)
    if sizes is not None and scales is None:
        changing = _by_sizes(b, x, chosen, b.sizes_of(sizes), keep_aspect_ratio_policy)
    elif scales is not None and sizes is None:
        factors = zip(chosen, b.value_of(scales).flat, strict=True)
        changing = [_by_scale(b, k, x.shape[k], float(factor)) for k, factor in factors]
    else:
        raise ShapeError("exactly one of the scales and the sizes must be given")

    regions = {}
    if transform == "tf_crop_and_resize":
        if roi is None:
            raise ShapeError("tf_crop_and_resize needs a region of interest")
        bounds = roi.reshape((2 * len(chosen),))
        regions = {
            axis: (pick(bounds, 0, k), pick(bounds, 0, len(chosen) + k)) for k, axis in enumerate(chosen)
        }
    else:
        changing = [axis for axis in changing if axis.whole != 1]
    if not changing:
        return x
    if mode == "nearest" and _repeats(transform, nearest_mode) and all(axis.whole for axis in changing):
        return _repeat(x, changing)

    dtype = FLOAT32 if mode == "nearest" or x.dtype == FLOAT32 or x.dtype.itemsize < 4 else FLOAT64
    sources = [_coordinates(b, axis, transform, regions.get(axis.number), dtype) for axis in changing]
    if mode == "nearest":
        y = _nearest(b, x, changing, sources, nearest_mode)
    else:
        y = x.widened().astype(dtype)
        blend = Filter(mode == "cubic", cubic_coeff_a, bool(antialias), bool(exclude_outside))
        for axis, source in sorted(zip(changing, sources, strict=True), key=lambda pair: _turn(pair[0])):
            y = blend.apply(b, y, axis, source)
        y = y.narrowed(x.dtype) if is_float(x.dtype) else _saturated(b, y, x)
    if transform == "tf_crop_and_resize":
        for axis, source in zip(changing, sources, strict=True):
            outside = (source < 0) | (source > axis.old - 1)
            y = b.op.where(along(outside, axis.number, y.rank), extrapolation_value, y)
    return y


def _saturated(b: Tracer, y: Var, like: Var) -> Var:
    limits = np.iinfo(like.dtype)
    return b.op.Clip(b.op.round(y), limits.min, limits.max).astype(like.dtype)
