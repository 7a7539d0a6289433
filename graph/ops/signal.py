"""Fourier transforms, windows and mel filters. A signal's last axis holds its real and imaginary parts.

A short transform of constant length is a product with a constant matrix, which compiles. The others
run on the host as FFTs.
"""

import math
from functools import partial
from typing import Any

import numpy as np

from graph import dims
from graph.allowance import admit
from graph.dims import Dim
from graph.dtypes import dtype_of
from graph.errors import ShapeError
from graph.ops.common import move_axis, size_of
from graph.registry import composite, primitive
from graph.tracer import Tracer
from graph.types import FLOAT32, FLOAT64, Array, TensorType
from graph.var import Var

# Beyond this length, a matrix product costs more than an FFT and a cut in the compiled region.
MAX_MATRIX_LENGTH = 512


def fourier_type(b: Tracer, x: Var, *, length: Dim, inverse: bool, onesided: bool) -> TensorType:
    last = (length, 2) if not onesided else (length, 1) if inverse else (length // 2 + 1, 2)
    return TensorType(x.dtype, (*x.shape[:-2], *last))


@primitive("fourier", fourier_type)
def fourier(x: Array, *, length: int, inverse: bool, onesided: bool) -> Array:
    """Transforms along the last axis but one, which it pads or cuts to suit `length`."""
    wide = x.astype(FLOAT64)
    signal = wide[..., 0] + 1j * wide[..., 1] if x.shape[-1] == 2 else wide[..., 0]
    if inverse and onesided:
        return np.fft.irfft(signal, length)[..., None].astype(x.dtype)
    spectrum = (np.fft.ifft if inverse else np.fft.fft)(signal, length)
    spectrum = spectrum[..., : length // 2 + 1] if onesided else spectrum
    return np.stack([spectrum.real, spectrum.imag], -1).astype(x.dtype)


def _matrix(b: Tracer, x: Var, size: Dim, length: Dim, **kind: bool) -> Var | None:
    """The transforms of all unit signals, shaped [size, parts, bins, parts], if they are few."""
    parts = x.shape[-1]
    b.require(dims.equal(parts, 1) + dims.equal(parts, 2), "a number cannot have {} parts", parts)
    b.require(dims.at_least(length, 1), "a transform cannot have length {}", length)
    if not (isinstance(size, int) and isinstance(length, int) and isinstance(parts, int)):
        return None
    if b.draw is not None or max(size, length) > MAX_MATRIX_LENGTH or x.dtype not in (FLOAT32, FLOAT64):
        return None
    units = np.eye(size * parts, dtype=x.dtype).reshape(size, parts, size, parts)
    return b.constant(fourier(units, length=length, **kind))


@composite("DFT")
def dft(
    b: Tracer,
    x: Var,
    length: Var | None = None,
    axis: Var | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Var:
    along = x.axis(-2 if axis is None else int(b.value_of(axis).item()))
    if along == x.rank - 1:
        raise ShapeError("the last axis holds the parts of a number, and cannot be transformed")
    x = move_axis(x, along, -2)
    *batch, size, parts = x.shape
    points = size_of(b, length) if length is not None else 2 * (size - 1) if inverse and onesided else size
    kind = {"inverse": bool(inverse), "onesided": bool(onesided)}
    matrix = _matrix(b, x, size, points, **kind)
    if matrix is None:
        y = b.op.fourier(x, length=points, **kind)
    else:
        rows, result = x.reshape((dims.product(batch), size * parts)), matrix.shape[2:]
        y = b.op.matmul(rows, matrix.reshape((size * parts, dims.product(result)))).reshape((*batch, *result))
    return move_axis(y, -2, along)


@composite("STFT")
def stft(
    b: Tracer, x: Var, step: Var, window: Var | None = None, length: Var | None = None, *, onesided: int = 1
) -> Var:
    x = x.reshape((*x.shape, 1)) if x.rank == 2 else x  # as PyTorch exports it
    batch, samples, parts = x.shape
    hop = size_of(b, step)
    size = size_of(b, length) if length is not None else samples if window is None else window.size
    b.require(dims.at_least(hop, 1), "the frame step {} is not positive", hop)
    b.require(dims.at_least(samples, size), "a signal of {} samples has no frame of {}", samples, size)
    frames, kind = (samples - size) // hop + 1, {"inverse": False, "onesided": bool(onesided)}
    matrix = _matrix(b, x, size, size, **kind)
    if matrix is None or not isinstance(hop, int):
        positions = b.op.iota(size=frames).reshape((frames, 1)) * hop + b.op.iota(size=size)
        framed = b.op.index(x.transpose((1, 0, 2)), positions).transpose((2, 0, 1, 3))
        framed = framed if window is None else framed * window.reshape((size, 1))
        return b.op.fourier(framed, length=size, **kind)
    bins = matrix.shape[2]
    filters = matrix.transpose((2, 3, 1, 0)).reshape((2 * bins, parts, size))
    filters = filters if window is None else filters * window.reshape((size,))
    y = b.op.conv(
        x.transpose((0, 2, 1)), filters, group=1, strides=(hop,), dilations=(1,), before=(0,), after=(0,)
    )
    return y.transpose((0, 2, 1)).reshape((batch, frames, bins, 2))


def cosine_window(
    terms: tuple[float, ...], b: Tracer, size: Var, *, periodic: int = 1, output_datatype: int = 1
) -> Var:
    count = size_of(b, size)
    angle = b.op.iota(size=count).astype(FLOAT64) * math.tau / (count if periodic else count - 1)
    total = b.constant(terms[0]).expand((count,))
    for k, weight in enumerate(terms[1:], 1):
        total = total + b.op.cos(angle * k) * weight
    return total.astype(dtype_of(output_datatype))


composite("HannWindow")(partial(cosine_window, (0.5, -0.5)))
composite("BlackmanWindow")(partial(cosine_window, (0.42, -0.5, 0.08)))


@composite("HammingWindow")
def hamming_window(b: Tracer, size: Var, *, alpha: float = 0.54, beta: float = 0.46, **settings: int) -> Var:
    return cosine_window((alpha, -beta), b, size, **settings)


@composite("MelWeightMatrix")
def mel_weight_matrix(b: Tracer, *operands: Var, output_datatype: int = 1) -> Var:
    """Each triangle's corners are rounded down to whole bins, as ONNX Runtime has them."""
    settings: list[Any] = [b.value_of(operand).item() for operand in operands]
    bands, length, rate, *edges = settings
    admit(8 * (abs(bands) + 2) * (abs(length) // 2 + 1) * FLOAT64.itemsize)
    low, high = (2595 * math.log10(1 + float(edge) / 700) for edge in edges)
    hertz = 700 * (10 ** (np.linspace(low, high, bands + 2, endpoint=False) / 2595) - 1)
    corners = (length + 1) * hertz // rate
    left, peak, right, bins = corners[:-2], corners[1:-1], corners[2:], np.arange(length // 2 + 1)[:, None]
    rising = (bins - left) / np.maximum(peak - left, 1)
    falling = (right - bins) / np.maximum(right - peak, 1)
    weights = np.where(bins == peak, 1, np.where(bins < peak, rising, falling).clip(0))
    return b.constant(weights.astype(dtype_of(output_datatype)))
