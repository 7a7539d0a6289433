"""cuBLAS through its C interface, because CuPy's wrappers refuse to run while a stream is captured."""

from __future__ import annotations

import ctypes
import weakref
from ctypes import c_char_p, c_double, c_float, c_int, c_longlong, c_size_t, c_void_p
from functools import cache
from typing import Any

from executors.cuda.matrices import Call
from graph.errors import OptionError
from graph.types import DType

WORKSPACE_BYTES = 32 << 20  # as NVIDIA recommends for its largest GPUs

_DATA_TYPES = {2: 2, 4: 0, 8: 1}  # CUDA_R_16F, CUDA_R_32F and CUDA_R_64F, by item size
_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_32F_FAST_TF32 = 68, 70, 77
_DISALLOW_REDUCED_PRECISION_REDUCTION = 16
_DEFAULT_ALGORITHM = -1
_MATRIX = (c_void_p, c_int, c_int, c_longlong)  # its address, type, leading dimension and stride
SIGNATURES = {
    "cublasCreate_v2": (c_void_p,),
    "cublasDestroy_v2": (c_void_p,),
    "cublasSetStream_v2": (c_void_p, c_void_p),
    "cublasSetWorkspace_v2": (c_void_p, c_void_p, c_size_t),
    "cublasSetMathMode": (c_void_p, c_int),
    "cublasGetStatusString": (c_int,),
    "cublasGemmStridedBatchedEx": (
        *(c_void_p, c_int, c_int, c_int, c_int, c_int),
        *(c_void_p, *_MATRIX, *_MATRIX, c_void_p, *_MATRIX),
        *(c_int, c_int, c_int),
    ),
}
_FACTORS = {wide: (kind(1), kind(0)) for wide, kind in ((False, c_float), (True, c_double))}


class BlasError(RuntimeError):
    pass


def _open() -> Any:
    from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

    try:
        return ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)
    except DynamicLibNotFoundError as error:
        raise OptionError(
            f"device='cuda' needs cuBLAS, which hybrid-executor[cuda] brings: {error}"
        ) from error


@cache
def library() -> Any:
    opened = _open()
    for name, parameters in SIGNATURES.items():
        getattr(opened, name).argtypes = parameters
    opened.cublasGetStatusString.restype = c_char_p
    return opened


def _check(status: int) -> None:
    if status:
        raise BlasError(f"cuBLAS failed: {library().cublasGetStatusString(status).decode()}")


class Blas:
    """A handle for one stream of the current device. With a workspace of its own, it never allocates."""

    def __init__(self, stream: int, workspace: Any) -> None:
        api, handle = library(), c_void_p()
        _check(api.cublasCreate_v2(ctypes.addressof(handle)))
        weakref.finalize(self, api.cublasDestroy_v2, handle.value).atexit = False
        self._handle, self._workspace, self._gemm = handle.value, workspace, api.cublasGemmStridedBatchedEx
        _check(api.cublasSetStream_v2(handle, stream))  # first, since it resets the workspace
        _check(api.cublasSetWorkspace_v2(handle, workspace.ptr, WORKSPACE_BYTES))
        _check(api.cublasSetMathMode(handle, _DISALLOW_REDUCED_PRECISION_REDUCTION))

    def multiply(self, call: Call, dtype: DType, tensor_float: bool, at_a: int, at_b: int, at_c: int) -> None:
        """Halves accumulate in float32."""
        m, n, k, a, b, c, batch = call
        size = dtype.itemsize
        kind, (one, zero) = _DATA_TYPES[size], _FACTORS[size == 8]
        compute = _COMPUTE_32F_FAST_TF32 if tensor_float and size == 4 else _COMPUTE_32F
        status = self._gemm(
            self._handle, int(a.transposed), int(b.transposed), m, n, k,
            ctypes.addressof(one), at_a, kind, a.leading, a.stride, at_b, kind, b.leading, b.stride,
            ctypes.addressof(zero), at_c, kind, c.leading, c.stride,
            batch, _COMPUTE_64F if size == 8 else compute, _DEFAULT_ALGORITHM,
        )  # fmt: skip
        _check(status)
