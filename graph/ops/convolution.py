"""Convolutions, and their transposes."""

from collections.abc import Sequence
from typing import Any

from attrs import evolve

from graph import dims
from graph.dims import Dim
from graph.errors import NeedsValue, ShapeError
from graph.ops.common import along, flip, in_float32, pad_or_crop, replaced, take
from graph.ops.windows import Window, halves, read_window
from graph.registry import composite
from graph.tracer import Tracer
from graph.var import Var


def _check_kernel(b: Tracer, w: Var, kernel_shape: Sequence[int]) -> None:
    if kernel_shape:
        b.same(len(kernel_shape), w.rank - 2, "kernel_shape has {} axes, but the kernel has {}")
        for declared, actual in zip(kernel_shape, w.shape[2:], strict=True):
            b.same(declared, actual, "kernel_shape says {} where the weights have {}")


def _with_bias(b: Tracer, y: Var, bias: Var | None) -> Var:
    if bias is None:
        return y
    b.same(y.shape[1], bias.size, "{} filters have {} biases")
    return y + along(bias, 1, y.rank)


@composite("Conv")
@in_float32
def conv(
    b: Tracer,
    x: Var,
    w: Var,
    bias: Var | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    **geometry: Any,
) -> Var:
    _check_kernel(b, w, kernel_shape)
    window = read_window(x.shape[2:], w.shape[2:], **geometry)
    return _with_bias(b, b.op.conv(x, w, group=group, **window.geometry), bias)


@composite("ConvTranspose")
@in_float32
def conv_transpose(
    b: Tracer,
    x: Var,
    w: Var,
    bias: Var | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    **geometry: Any,
) -> Var:
    """Each phase of the output, a position modulo the stride, is a plain convolution of the input."""
    _check_kernel(b, w, kernel_shape or ())
    if not all(isinstance(taps, int) for taps in w.shape[2:]):
        if not kernel_shape:
            raise NeedsValue
        w = w.reshape((*w.shape[:2], *kernel_shape))
    if group < 1:
        raise ShapeError("the number of groups must be positive")
    window = read_window(x.shape[2:], w.shape[2:], auto_pad=auto_pad, **geometry)
    window, sizes = _transposed_extent(x, window, auto_pad, output_padding, output_shape)
    filters = _phase_filters(b, w, window, group)
    rank, strides = len(sizes), window.strides

    # The convolution covers just the strides that hold wanted outputs, or more where it cannot crop.
    before, after, crop_before, crop_after = [], [], [], []
    for size, taps, stride, low, wanted in zip(
        x.shape[2:], filters.shape[2:], strides, window.before, sizes, strict=True
    ):
        skipped = dims.minimum(low // stride, taps - 1)
        before.append(taps - 1 - skipped)
        after.append(dims.maximum(dims.ceildiv(low + wanted, stride) - size, 0))
        crop_before.append(skipped * stride - low)
        crop_after.append(low + wanted - (size + after[-1]) * stride)
    ones = (1,) * rank
    y = b.op.conv(x, filters, group=group, strides=ones, dilations=ones, before=(*before,), after=(*after,))

    n, channels, spatial = y.shape[0], w.shape[1], y.shape[2:]
    if bias is not None:
        spread = bias.reshape((group, 1, channels)).expand((group, dims.product(strides), channels))
        y = _with_bias(b, y, spread)
    pairs = (axis for k in range(rank) for axis in (rank + 3 + k, 2 + k))
    y = y.reshape((n, group, *strides, channels, *spatial)).transpose((0, 1, rank + 2, *pairs))
    y = y.reshape((n, group * channels, *(size * k for size, k in zip(spatial, strides, strict=True))))
    return pad_or_crop(b, y, (0, 0, *crop_before), (0, 0, *crop_after))


def _transposed_extent(
    x: Var, window: Window, auto_pad: str, output_padding: Sequence[int], output_shape: Sequence[int]
) -> tuple[Window, list[Dim]]:
    """The window with the amounts to cut from the full result, and the sizes that are left."""
    rank = x.rank - 2
    axes = zip(x.shape[2:], window.strides, window.extents, output_padding or [0] * rank, strict=True)
    full = [(size - 1) * stride + extent + extra for size, stride, extent, extra in axes]
    if output_shape:
        sizes: list[Dim] = list(output_shape[-rank:])
    elif auto_pad.startswith("SAME"):
        sizes = [size * stride for size, stride in zip(x.shape[2:], window.strides, strict=True)]
    else:
        return window, [
            n - low - high for n, low, high in zip(full, window.before, window.after, strict=True)
        ]
    totals = (dims.maximum(n - size, 0) for n, size in zip(full, sizes, strict=True))
    return evolve(window, before=tuple(halves(total, auto_pad)[0] for total in totals)), sizes


def _phase_filters(b: Tracer, w: Var, window: Window, group: int) -> Var:
    """Filters for a convolution whose output channels are ordered (group, phases..., channel)."""
    rank = w.rank - 2
    inputs, outputs = w.shape[0] // group, w.shape[1]
    for k in reversed(range(rank)):
        axis, stride, dilation = 2 + k, window.strides[k], window.dilations[k]
        if dilation > 1:
            spaced = w.reshape(replaced(w.shape, axis, w.shape[axis], 1))
            spaced = _extended(b, spaced, axis + 1, dilation)
            w = take(
                spaced.reshape(replaced(w.shape, axis, w.shape[axis] * dilation)), axis, 0, window.extents[k]
            )
        taps = dims.ceildiv(w.shape[axis], stride)
        w = flip(_extended(b, w, axis, taps * stride).reshape(replaced(w.shape, axis, taps, stride)), axis)
    kernel, phases = range(3, 3 + 2 * rank, 2), range(4, 4 + 2 * rank, 2)
    w = w.reshape((group, inputs, *w.shape[1:])).transpose((0, *phases, 2, 1, *kernel))
    return w.reshape((group * dims.product(window.strides) * outputs, inputs, *w.shape[-rank:]))


def _extended(b: Tracer, x: Var, axis: int, size: Dim) -> Var:
    none = [0] * x.rank
    return pad_or_crop(b, x, none, replaced(none, axis, size - x.shape[axis]))
