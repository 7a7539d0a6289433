"""Reads ONNX tensors and types. Every array is read-only, and shares no memory with its source."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from reprlib import repr as brief

import numpy as np
import onnx
from attrs import Factory, define
from onnx import helper, numpy_helper

from graph.dims import MAX_SIZE, Dim, Symbol
from graph.dtypes import bit_width, dtype_of
from graph.errors import ModelError
from graph.limits import DEFAULTS, MAX_RANK, Limits
from graph.onnx.files import Extent
from graph.types import BOOL, STRING, Array, DType, OptionalType, SequenceType, TensorType, Type, UnknownType


def read_type(proto: onnx.TypeProto, name: str) -> Type:
    """The declared type of the value `name`. Each axis without a name gets a symbol of its own."""

    def size(axis: int, dim: onnx.TensorShapeProto.Dimension) -> Dim:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return dim.dim_value
        label = text_of(dim.dim_param)
        anonymous = label in ("", "?", "None") or label.lstrip("-").isdigit()
        return Symbol(f"{name}[{axis}]" if anonymous else label)

    kind = proto.WhichOneof("value")
    if kind == "optional_type":
        return OptionalType(read_type(proto.optional_type.elem_type, name))
    if kind == "sequence_type" and (code := proto.sequence_type.elem_type.tensor_type.elem_type):
        return SequenceType(dtype_of(code))
    if not proto.tensor_type.elem_type:
        return UnknownType()
    dtype = dtype_of(proto.tensor_type.elem_type)
    if not proto.tensor_type.HasField("shape"):
        return UnknownType(dtype)
    if (rank := len(proto.tensor_type.shape.dim)) > MAX_RANK:
        raise ModelError(f"{name!r} has {rank} axes, and a tensor can have {MAX_RANK}")
    return TensorType(dtype, [size(*item) for item in enumerate(proto.tensor_type.shape.dim)])


def text_of(field: str | bytes) -> str:
    """Protobuf hands over a string field as bytes when it is no UTF-8."""
    return field if isinstance(field, str) else field.decode(errors="replace")


def frozen(array: Array) -> Array:
    array.flags.writeable = False
    return array


@define
class TensorReader:
    """`model` is the file beside which external data lies. `files` collects those that were read."""

    model: Path | None = None
    stored_bytes: int = 0  # of all those files
    limits: Limits = DEFAULTS
    files: dict[Path, None] = Factory(dict)
    decoded_bytes: int = 0

    def dense(self, tensor: onnx.TensorProto) -> Array:
        try:
            array = self._dense(tensor, _count(tensor.dims), dtype_of(tensor.data_type))
        except (ModelError, OSError, ValueError, TypeError, IndexError) as error:
            raise ModelError(f"cannot read the data of tensor {tensor.name!r}: {error}") from error
        # Generated code takes a boolean to be 0 or 1.
        return frozen(np.asarray(array.view(np.uint8) != 0) if array.dtype == BOOL else array)

    def _dense(self, tensor: onnx.TensorProto, count: int, dtype: DType) -> Array:
        if dtype == STRING:
            _require_size(tensor, len(tensor.string_data), count, "strings")
            self._spend(sum(map(len, tensor.string_data)))
            return np.array([item.decode() for item in tensor.string_data], STRING).reshape(tensor.dims)
        bits = bit_width(dtype)
        size = -(-count * bits // 8)
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            data = self._external(tensor, size)
        elif tensor.HasField("raw_data"):
            _require_size(tensor, len(data := tensor.raw_data), size, "bytes")
            self._spend(count * dtype.itemsize)
        else:
            held = len(getattr(tensor, helper.tensor_dtype_to_field(tensor.data_type)))
            needed = size if bits in (2, 4) else count * (1 + (dtype.kind == "c"))
            _require_size(tensor, held, needed, "numbers")
            self._spend(count * dtype.itemsize)
            return numpy_helper.to_array(tensor)
        if bits >= 8:  # this bypasses protobuf, which cannot hold more than 2 GB
            return np.frombuffer(data, dtype).reshape(tensor.dims)
        inline = onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=data)
        return numpy_helper.to_array(inline)

    def sparse(self, tensor: onnx.SparseTensorProto) -> Array:
        values, indices = self.dense(tensor.values), self.dense(tensor.indices)
        try:
            self._spend(_count(tensor.dims) * values.itemsize)
            array = np.full(tensor.dims, "" if values.dtype == STRING else 0, values.dtype)
            flat = indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), array.shape)
            if flat.shape != values.shape or (flat < 0).any():
                raise ValueError("its indices do not fit its values")
            array.reshape(-1)[flat] = values
        except (ModelError, ValueError, TypeError, IndexError) as error:
            raise ModelError(f"cannot read sparse tensor {tensor.values.name!r}: {error}") from error
        return frozen(array)

    def _external(self, tensor: onnx.TensorProto, size: int) -> bytes:
        extent = Extent.of(tensor, self.model)
        if extent.length != size:
            raise extent.misfit(_disagreement(tensor, extent.length, size, "bytes"))
        if extent.path not in self.files:
            self.files[extent.path] = None
            self.stored_bytes += extent.size
        self._spend(size)
        return extent.read()

    def _spend(self, size: int) -> None:
        """Sparse tensors grow, and so do those that share bytes or lie in a function with many callers."""
        self.decoded_bytes += size
        self.limits.check_decompressed(self.decoded_bytes, self.stored_bytes)


def _count(shape: Sequence[int]) -> int:
    if len(shape) > MAX_RANK or min(shape, default=0) < 0 or math.prod(n or 1 for n in shape) > MAX_SIZE:
        raise ValueError(f"{brief(list(shape))} is no shape")
    return math.prod(shape)


def _disagreement(tensor: onnx.TensorProto, held: int, needed: int, unit: str) -> str:
    return f"its shape {list(tensor.dims)} needs {needed} {unit}, but it has {held}"


def _require_size(tensor: onnx.TensorProto, held: int, needed: int, unit: str) -> None:
    if held != needed:
        raise ValueError(_disagreement(tensor, held, needed, unit))
