"""Lossless ways to store an array in fewer bytes: bit-packing, and Zstandard over its byte planes."""

from __future__ import annotations

import ml_dtypes
import numpy as np

from graph.dtypes import is_integer
from graph.types import BOOL, UINT64, Array, DType

RAW, BITS, ZSTD, CUSTOM = "raw", "bits", "zstd", "custom"
MAX_BITS = 32
# Elements at a time, since packing spends a byte on each bit. A multiple of 8, so each step fills its bytes.
STEP = 1 << 18
MAX_WINDOW_BYTES = 8 << 20


def bytes_of(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def _bias(dtype: DType, bits: int) -> int:
    return 1 << bits - 1 if dtype != BOOL and ml_dtypes.iinfo(dtype).min < 0 else 0


def bits_needed(array: Array) -> int | None:
    """The fewest bits that hold every element, if they can be packed."""
    if not array.size or not (array.dtype == BOOL or is_integer(array.dtype)):
        return None
    low, high = int(array.min()), int(array.max())
    bits = max(max(high, ~low).bit_length() + _bias(array.dtype, 1), 1)
    return bits if bits <= MAX_BITS else None


def packed_size(count: int, bits: int) -> int:
    return (count * bits + 7) // 8


def pack_bits(array: Array, bits: int) -> bytes:
    flat, parts = array.reshape(-1), []
    for start in range(0, flat.size, STEP):
        codes = (flat[start : start + STEP].astype(np.int64) + _bias(array.dtype, bits)).astype("<u4")
        digits = np.unpackbits(codes.view(np.uint8).reshape(-1, 4), axis=1, count=bits, bitorder="little")
        parts.append(np.packbits(digits, bitorder="little").tobytes())
    return b"".join(parts)


def unpack_bits(data: memoryview, dtype: DType, count: int, bits: int) -> Array:
    if not (dtype == BOOL or is_integer(dtype)) or not 1 <= bits <= min(MAX_BITS, 8 * dtype.itemsize):
        raise ValueError(f"{dtype.name} cannot be packed in {bits} bits")
    if len(data) != packed_size(count, bits):
        raise ValueError(f"{len(data)} bytes are not {count} values of {bits} bits")
    stream, result = np.frombuffer(data, np.uint8), np.empty(count, dtype)
    places = 1 << np.arange(bits, dtype=UINT64)
    for start in range(0, count, STEP):
        part = result[start : start + STEP]
        digits = np.unpackbits(stream[start * bits // 8 :], count=part.size * bits, bitorder="little")
        part[:] = ((digits.reshape(-1, bits) @ places).astype(np.int64) - _bias(dtype, bits)).astype(dtype)
    return result


def compress(array: Array) -> bytes:
    """Each plane gets entropy tables of its own, since a float's exponent is skewed and its low bits are not."""
    import zstandard

    planes = np.frombuffer(bytes_of(array), np.uint8).reshape(-1, array.itemsize).T
    # Weights seldom repeat, and a short match costs more than the symbols that it replaces.
    settings = zstandard.ZstdCompressionParameters.from_level(1, min_match=7)
    stream = zstandard.ZstdCompressor(compression_params=settings).compressobj(array.nbytes)
    parts = []
    for plane in planes:
        parts += [stream.compress(bytes_of(plane)), stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)]
    return b"".join([*parts, stream.flush()])


def decompress(data: memoryview, dtype: DType, count: int) -> Array:
    import zstandard

    result = np.empty((count, dtype.itemsize), np.uint8)
    try:
        with zstandard.ZstdDecompressor(max_window_size=MAX_WINDOW_BYTES).stream_reader(data) as stream:
            for plane in result.T:
                for start in range(0, count, STEP):
                    part = plane[start : start + STEP]
                    if len(found := stream.read(part.size)) < part.size:
                        raise ValueError("a compressed tensor is shorter than its shape says")
                    part[:] = np.frombuffer(found, np.uint8)
            if stream.read(1):
                raise ValueError("a compressed tensor is longer than its shape says")
    except zstandard.ZstdError as error:
        raise ValueError(str(error)) from None
    return result.reshape(-1).view(dtype)
