"""ONNX's element type numbers, without importing `onnx`."""

import ml_dtypes
import numpy as np

from graph.errors import ModelError
from graph.types import DType, is_float

# fmt: off
_NAMES = (
    "float32", "uint8", "int8", "uint16", "int16", "int32", "int64", "object", "bool", "float16",
    "float64", "uint32", "uint64", "complex64", "complex128", "bfloat16", "float8_e4m3fn",
    "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "uint4", "int4", "float4_e2m1fn",
    "float8_e8m0fnu", "uint2", "int2", "float6_e2m3fn", "float6_e3m2fn",
)
# fmt: on
_DTYPES = {code: np.dtype(getattr(ml_dtypes, name, name)) for code, name in enumerate(_NAMES, 1)}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


def dtype_of(code: int | DType) -> DType:
    """The dtype of an element type number. A dtype passes through, for callers that write graphs."""
    if not isinstance(code, int | np.integer):
        return np.dtype(code)
    if int(code) not in _DTYPES:
        raise ModelError(f"there is no element type {code}")
    return _DTYPES[int(code)]


def code_of(dtype: DType) -> int:
    if dtype not in _CODES:
        raise ModelError(f"ONNX has no element type for {dtype.name}")
    return _CODES[dtype]


def is_integer(dtype: DType) -> bool:
    """True for the 2-bit and 4-bit integers too, whose `kind` does not say so."""
    return "int" in dtype.name


def bit_width(dtype: DType) -> int:
    """The bits that hold a value. NumPy gives each of the narrower ones a whole byte."""
    if is_float(dtype):
        return int(ml_dtypes.finfo(dtype).bits)
    return int(ml_dtypes.iinfo(dtype).bits) if is_integer(dtype) else 8 * dtype.itemsize
