"""A test double for cuBLAS. The signatures follow NVIDIA's header, and the checks its documentation."""

import ctypes
from ctypes import c_int, c_longlong, c_size_t, c_void_p
from types import SimpleNamespace

import numpy as np

from tests.cuda.simulated import counts, live_streams, require_on, view_at


def open_library():
    streams = {}

    def create(place):
        handle = c_void_p.from_address(place).value = len(streams) + 1
        streams[handle] = None
        return 0

    def set_stream(handle, stream):
        streams[handle] = live_streams[stream]
        return 0

    def gemm(handle, flip_a, flip_b, m, n, k, alpha, *rest):
        a, b, beta, c, (batch, compute, _) = rest[:4], rest[4:8], rest[8], rest[9:13], rest[13:]
        dtype, stream = np.dtype({2: "e", 0: "f", 1: "d"}[a[1]]), streams[handle]
        factor = ctypes.c_double if compute == 70 else ctypes.c_float
        operands = (a, m, k, flip_a), (b, k, n, flip_b), (c, m, n, 0)
        if (
            any(
                leading < max(1, columns if flip else rows)
                for (_, _, leading, _), rows, columns, flip in operands
            )
            or compute not in {"e": (68,), "f": (68, 77), "d": (70,)}[dtype.char]
            or (factor.from_address(alpha).value, factor.from_address(beta).value) != (1, 0)
            or min(m, n, k, batch) < 1
        ):
            return 7

        def matrices(operand, rows, columns, flip):
            address, _, leading, stride = operand
            steps = np.array([stride, *((leading, 1) if flip else (1, leading))]) * dtype.itemsize
            shape = np.array([batch, rows, columns])
            require_on(stream.device_id, address, int(steps @ (shape - 1)) + dtype.itemsize)
            return view_at(address, tuple(shape.tolist()), dtype, tuple(steps.tolist()))

        def multiply():
            left, right, result = (matrices(*operand) for operand in operands)
            wide = np.promote_types(dtype, np.float32)
            with np.errstate(all="ignore"):
                result[...] = left.astype(wide, copy=False) @ right.astype(wide, copy=False)

        counts.update({"products": 1, "TF32 products": compute == 77})
        stream.put(multiply)
        return 0

    def guarded(function):
        def call(*arguments):
            try:
                return function(*arguments)
            except Exception:  # which ctypes would print, and pass off as success
                return 14

        return call

    def exported(function, *parameters):
        return ctypes.CFUNCTYPE(c_int, *parameters)(guarded(function))

    matrix = c_void_p, c_int, c_int, c_longlong
    return SimpleNamespace(
        cublasCreate_v2=exported(create, c_void_p),
        cublasDestroy_v2=exported(lambda handle: 0, c_void_p),
        cublasSetStream_v2=exported(set_stream, c_void_p, c_void_p),
        cublasSetWorkspace_v2=exported(
            lambda handle, at, size: 7 * bool(at % 256), c_void_p, c_void_p, c_size_t
        ),
        cublasSetMathMode=exported(lambda handle, mode: 0, c_void_p, c_int),
        cublasGetStatusString=lambda status: f"status {status}".encode(),
        cublasGemmStridedBatchedEx=exported(
            gemm, c_void_p, *[c_int] * 5, c_void_p, *matrix, *matrix, c_void_p, *matrix, *[c_int] * 3
        ),
    )
