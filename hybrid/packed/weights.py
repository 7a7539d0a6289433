"""The tensors of a file, flattened into one-dimensional chunks of one dtype, of which they are views."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
from attrs import Factory, define, frozen

from graph.dims import MAX_SIZE
from graph.dtypes import code_of, dtype_of
from graph.errors import ModelError, OptionError
from graph.limits import DECOMPRESSED, MAX_RANK, Limits
from graph.types import BOOL, STRING, Array, DType
from hybrid.packed import codings
from hybrid.packed.codings import BITS, CUSTOM, RAW, ZSTD, bytes_of
from hybrid.packed.container import Reader, Writer
from hybrid.packed.fields import each, expect, natural, pick

Encode: TypeAlias = Callable[[str, Array], bytes | None]
Decode: TypeAlias = Callable[[bytes, DType, tuple[int, ...]], Array]

# About what it costs to describe a chunk, which a tensor must save to deserve one of its own.
CHUNK_OVERHEAD = 256


@frozen
class Weight:
    """A stored tensor. `offset` is where it starts in its chunk, in bytes, once that is decoded."""

    dtype: DType
    shape: tuple[int, ...]
    coding: str
    stored_bytes: int
    chunk: int
    offset: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def read_dtype(code: Any) -> DType:
    return dtype_of(expect(code, int))


def read_shape(sizes: Any) -> tuple[int, ...]:
    if len(expect(sizes, list)) > MAX_RANK or math.prod(natural(size) or 1 for size in sizes) > MAX_SIZE:
        raise ValueError("a shape is too large")
    return tuple(sizes)


@define(eq=False)
class _Pending:
    name: str
    array: Array
    group: int
    compress: bool = False


@define(eq=False)
class WeightWriter:
    """Equal tensors are stored once. Those that one model brings get chunks apart from the next model's."""

    fusion_size: int | None = None
    encode: Encode | None = None
    group: int = 0
    stored_bytes: int = 0
    _pending: list[_Pending] = Factory(list)
    _numbers: dict[object, int] = Factory(dict)

    def add(self, array: Array, name: str) -> int:
        code = code_of(array.dtype)
        if array.dtype == BOOL:
            array = array.view(np.uint8) != 0
        key = code, array.shape, hashlib.sha256(bytes_of(array)).digest()
        if key not in self._numbers:
            if self.fusion_size is not None and array.nbytes > self.fusion_size:
                raise OptionError(
                    f"fusion_size is {self.fusion_size}, but tensor {name!r} alone has {array.nbytes} bytes"
                )
            self._numbers[key] = len(self._pending)
            self._pending.append(_Pending(name, np.asarray(array), self.group))
        return self._numbers[key]

    def array(self, number: int) -> Array:
        return self._pending[number].array

    def compress(self, number: int) -> None:
        self._pending[number].compress = True

    def _coded(self, tensor: _Pending) -> tuple[dict[str, Any], bytes] | None:
        array = tensor.array
        if self.encode is not None and (custom := self.encode(tensor.name, array)) is not None:
            return {"coding": CUSTOM}, bytes(memoryview(custom))
        if not tensor.compress or array.nbytes <= CHUNK_OVERHEAD:
            return None
        how: dict[str, Any] = {"coding": ZSTD}
        data, bits = codings.compress(array), codings.bits_needed(array)
        if bits is not None and codings.packed_size(array.size, bits) <= len(data):
            how, data = {"coding": BITS, "bits": bits}, codings.pack_bits(array, bits)
        return (how, data) if len(data) + CHUNK_OVERHEAD < array.nbytes else None

    def write(self, writer: Writer) -> dict[str, Any]:
        """Writes the chunks as blocks, and gives the tables that describe them."""
        chunks: list[dict[str, Any]] = []
        tensors: list[dict[str, Any]] = []
        members: dict[int, list[Array]] = {}
        filling: dict[tuple[int, DType], int] = {}
        for tensor in self._pending:
            array, number = tensor.array, len(chunks)
            fresh = {"dtype": code_of(array.dtype), "size": 0, "coding": RAW}
            if (coded := self._coded(tensor)) is not None:
                chunks.append(fresh | coded[0] | {"block": writer.add([memoryview(coded[1])])})
            else:
                last = filling.get((tensor.group, array.dtype))
                if last is None or chunks[last]["size"] + array.nbytes > (self.fusion_size or math.inf):
                    chunks.append(fresh)
                    filling[tensor.group, array.dtype] = number
                number = filling[tensor.group, array.dtype]
                members.setdefault(number, []).append(array)
            tensors.append({"chunk": number, "offset": chunks[number]["size"], "shape": list(array.shape)})
            chunks[number]["size"] += array.nbytes
            self.stored_bytes += array.nbytes if coded is None else len(coded[1])
        for number, arrays in members.items():
            chunks[number]["block"] = writer.add(map(bytes_of, arrays))
        allowance, ratio = DECOMPRESSED  # a smaller file would not open under the default limits
        least = (sum(chunk["size"] for chunk in chunks) - allowance) // ratio + 1
        if writer.size < least:
            writer.add([memoryview(bytes(least - writer.size))])
        return {"chunks": chunks, "tensors": tensors}


class WeightReader:
    """Checks the tables at once. Each chunk is read when it is first wanted, and then kept."""

    def __init__(
        self, reader: Reader, tables: Mapping[str, Any], decode: Decode | None, limits: Limits
    ) -> None:
        self._reader, self._decode = reader, decode
        self._chunks = each(tables["chunks"], dict)
        self._arrays: dict[int, Array] = {}
        self._views: dict[Weight, Array] = {}
        self.weights: list[Weight] = []
        filled = [0] * len(self._chunks)
        for entry in each(tables["tensors"], dict):
            chunk = pick(self._chunks, number := entry["chunk"], "chunk")
            dtype, shape = read_dtype(chunk["dtype"]), read_shape(entry["shape"])
            coding, nbytes = expect(chunk["coding"], str), math.prod(shape) * dtype.itemsize
            if dtype == STRING or entry["offset"] != filled[number] or (coding != RAW and filled[number]):
                raise ValueError(f"tensor {len(self.weights)} does not fit its chunk")
            stored = nbytes if coding == RAW else reader.length(chunk["block"])
            self.weights.append(Weight(dtype, shape, coding, stored, number, filled[number]))
            filled[number] += nbytes
        if filled != [natural(chunk["size"]) for chunk in self._chunks]:
            raise ValueError("its tensors do not fill their chunks")
        if len({natural(chunk["block"]) for chunk in self._chunks}) < len(self._chunks):
            raise ValueError("two chunks share a block")
        limits.check_decompressed(sum(filled), reader.size)

    def chunk(self, weight: Weight) -> Array:
        if weight.chunk not in self._arrays:
            array = self._decoded(weight, self._chunks[weight.chunk])
            # Generated code takes a boolean to be 0 or 1.
            if array.dtype == BOOL and array.view(np.uint8).max(initial=0) > 1:
                raise ValueError("a boolean is neither 0 nor 1")
            array.flags.writeable = False
            self._arrays[weight.chunk] = array
        return self._arrays[weight.chunk]

    def tensor(self, weight: Weight) -> Array:
        """Always the same object, so that a pickle of the graph holds it once however often it is used."""
        if weight not in self._views:
            start = weight.offset // weight.dtype.itemsize
            self._views[weight] = self.chunk(weight)[start : start + math.prod(weight.shape)].reshape(
                weight.shape
            )
        return self._views[weight]

    def _decoded(self, weight: Weight, chunk: Mapping[str, Any]) -> Array:
        data, dtype = self._reader.block(chunk["block"]), weight.dtype
        count = chunk["size"] // dtype.itemsize
        if weight.coding == RAW:
            if len(data) != chunk["size"]:
                raise ValueError(f"chunk {weight.chunk} has {len(data)} bytes, not {chunk['size']}")
            return np.frombuffer(data, dtype)
        if weight.coding == BITS:
            return codings.unpack_bits(data, dtype, count, natural(chunk["bits"]))
        if weight.coding == ZSTD:
            return codings.decompress(data, dtype, count)
        if weight.coding != CUSTOM:
            raise ValueError(f"there is no coding {weight.coding!r}")
        if self._decode is None:
            raise ModelError(
                f"{self._reader.label} was saved with encode=, so open it with PackedFile(..., decode=)"
            )
        array = np.array(self._decode(bytes(data), dtype, weight.shape))
        if array.dtype != dtype or array.size != count:
            raise ModelError(
                f"decode gave {array.dtype.name}{list(array.shape)} for {dtype.name}{list(weight.shape)}"
            )
        return array.reshape(-1)
