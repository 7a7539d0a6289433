"""DequantizePacked, for the block formats of GGUF. Those that need a large codebook are refused.

Each decoder takes one block in each row of bytes. The data is nearly always a constant, so they run
once, while the model is built.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from graph.dtypes import dtype_of
from graph.errors import ModelError, ShapeError
from graph.ops.common import check_rank
from graph.registry import composite, primitive
from graph.tracer import Tracer
from graph.types import FLOAT32, Array, TensorType
from graph.var import Var

Decoder = Callable[[Array], Array]
_FORMATS: dict[str, tuple[int, int, Decoder]] = {}
_NONLINEAR = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], FLOAT32)
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6], FLOAT32)


def _format(name: str, elements: int, size: int) -> Callable[[Decoder], Decoder]:
    return lambda decode: _FORMATS.setdefault(f"gguf:{name}", (elements, size, decode))[2]


def _half(rows: Array, at: int) -> Array:
    return rows[:, at : at + 2].copy().view("<f2").astype(FLOAT32)


def _fields(rows: Array, bits: int, run: int) -> Array:
    """Each `run` of bytes gives the lowest field of every byte, then the next field of every byte, and on."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields = (rows.reshape(len(rows), -1, 1, run) >> shifts) & (2**bits - 1)
    return np.asarray(fields.reshape(len(rows), -1), np.int16)


def _scaled(codes: Array, scales: Array, offsets: Array | None = None) -> Array:
    """A row has one scale, and one offset to subtract, for each of its equal parts."""
    parts = codes.reshape(*scales.shape, -1) * scales[..., None]
    return np.asarray(parts if offsets is None else parts - offsets[..., None])


def _five_bits(rows: Array) -> Array:
    return np.asarray(_fields(rows[:, 4:], 4, 16) | _fields(rows[:, :4], 1, 1) << 4)


def _with_six_bit_scales(rows: Array, codes: Array) -> Array:
    """Twelve bytes hold eight scales and eight offsets."""
    first, rest = rows[:, 4:12].reshape(-1, 2, 4), _fields(rows[:, 12:16], 4, 4).reshape(-1, 2, 4)
    pairs = np.concatenate([first & 63, rest | (first >> 6) << 4], 2)
    return _scaled(codes, _half(rows, 0) * pairs[:, 0], _half(rows, 2) * pairs[:, 1])


_format("q4_0", 32, 18)(lambda rows: _half(rows, 0) * (_fields(rows[:, 2:], 4, 16) - 8))
_format("q4_1", 32, 20)(lambda rows: _half(rows, 0) * _fields(rows[:, 4:], 4, 16) + _half(rows, 2))
_format("q5_0", 32, 22)(lambda rows: _half(rows, 0) * (_five_bits(rows[:, 2:]) - 16))
_format("q5_1", 32, 24)(lambda rows: _half(rows, 0) * _five_bits(rows[:, 4:]) + _half(rows, 2))
_format("q8_0", 32, 34)(lambda rows: _half(rows, 0) * rows[:, 2:].astype(np.int8))
_format("q8_1", 32, 36)(lambda rows: _half(rows, 0) * rows[:, 4:].astype(np.int8))
_format("q8_k", 256, 292)(lambda rows: rows[:, :4].copy().view("<f4") * rows[:, 4:260].astype(np.int8))
_format("q4_k", 256, 144)(lambda rows: _with_six_bit_scales(rows, _fields(rows[:, 16:], 4, 32)))
_format("iq4_nl", 32, 18)(lambda rows: _half(rows, 0) * _NONLINEAR[_fields(rows[:, 2:], 4, 16)])
_format("tq2_0", 256, 66)(lambda rows: _half(rows, 64) * (_fields(rows[:, :64], 2, 32) - 1))
_format("q1_0", 128, 18)(lambda rows: _half(rows, 0) * (_fields(rows[:, 2:], 1, 1) * 2 - 1))
_format("q2_0", 64, 18)(lambda rows: _half(rows, 0) * (_fields(rows[:, 2:], 2, 1) - 1))


@_format("q2_k", 256, 84)
def _q2_k(rows: Array) -> Array:
    pairs = _fields(rows[:, :16], 4, 16)
    return _scaled(
        _fields(rows[:, 16:80], 2, 32), _half(rows, 80) * pairs[:, :16], _half(rows, 82) * pairs[:, 16:]
    )


@_format("q3_k", 256, 110)
def _q3_k(rows: Array) -> Array:
    codes = _fields(rows[:, 32:96], 2, 32) | _fields(rows[:, :32], 1, 32) << 2
    scales = _fields(rows[:, 96:104], 4, 8) | _fields(rows[:, 104:108], 2, 4) << 4
    return _scaled(codes - 4, _half(rows, 108) * (scales - 32))


@_format("q5_k", 256, 176)
def _q5_k(rows: Array) -> Array:
    return _with_six_bit_scales(rows, _fields(rows[:, 48:], 4, 32) | _fields(rows[:, 16:48], 1, 32) << 4)


@_format("q6_k", 256, 210)
def _q6_k(rows: Array) -> Array:
    codes = _fields(rows[:, :128], 4, 64) | _fields(rows[:, 128:192], 2, 32) << 4
    return _scaled(codes - 32, _half(rows, 208) * rows[:, 192:208].astype(np.int8))


@_format("iq4_xs", 256, 136)
def _iq4_xs(rows: Array) -> Array:
    scales = _fields(rows[:, 4:8], 4, 1) | _fields(rows[:, 2:4], 2, 1) << 4
    return _scaled(_NONLINEAR[_fields(rows[:, 8:], 4, 16)], _half(rows, 0) * (scales - 32))


@_format("tq1_0", 256, 54)
def _tq1_0(rows: Array) -> Array:
    """A byte is a fraction of 256, whose leading ternary digits are the codes."""
    powers = np.array([[1], [3], [9], [27], [81]], np.uint8)
    runs = rows[:, None, :32] * powers, rows[:, None, 32:48] * powers, rows[:, None, 48:52] * powers[:4]
    fractions = np.concatenate([run.reshape(len(rows), -1) for run in runs], 1).astype(np.int16)
    return np.asarray(_half(rows, 52) * ((fractions * 3 >> 8) - 1))


@_format("mxfp4", 32, 17)
def _mxfp4(rows: Array) -> Array:
    return np.asarray(np.ldexp(_E2M1[_fields(rows[:, 1:], 4, 16)], rows[:, :1].astype(np.int32) - 127))


def decoded_type(b: Tracer, x: Var, *, format: str) -> TensorType:
    return TensorType(FLOAT32, (x.shape[0], _FORMATS[format][0]))


@primitive("decode_blocks", decoded_type)
def decode_blocks(x: Array, *, format: str) -> Array:
    return _FORMATS[format][2](x).reshape(len(x), -1)


@composite("DequantizePacked")
def dequantize_packed(b: Tracer, x: Var, *, format: str, shape: Sequence[int], output_dtype: int = 1) -> Var:
    if format not in _FORMATS:
        raise ModelError(f"the format {format!r} is not supported, only {', '.join(sorted(_FORMATS))}")
    elements, size, _ = _FORMATS[format]
    check_rank("x", x, 1)
    if x.dtype != np.uint8 or not shape or shape[-1] % elements:
        raise ShapeError(
            f"expected uint8 blocks of {elements} elements that fill the last axis of {list(shape)}"
        )
    blocks = math.prod(shape) // elements
    b.same(x.size, blocks * size, "there are {} bytes, but the blocks take {}")
    rows = x.reshape((blocks, size))
    if not blocks:
        decoded = rows
    elif rows.known is None:
        decoded = b.op.decode_blocks(rows, format=format)
    else:  # the tracer would not fold a result so much larger than its operand
        decoded = b.constant(decode_blocks(rows.known, format=format))
    return decoded.reshape(shape).astype(dtype_of(output_dtype))
