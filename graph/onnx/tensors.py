"""Reads ONNX tensors and types. Every array is read-only, and shares no memory with its source."""

from __future__ import annotations

import math
import os
from pathlib import Path, PurePath

import numpy as np
import onnx
from attrs import Factory, define
from onnx import numpy_helper

from graph.dims import MAX_SIZE, Dim, Symbol
from graph.dtypes import dtype_of
from graph.errors import ModelError
from graph.types import STRING, Array, OptionalType, SequenceType, TensorType, Type, UnknownType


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
    files: dict[Path, None] = Factory(dict)

    def dense(self, tensor: onnx.TensorProto) -> Array:
        try:
            _check_shape(tuple(tensor.dims))
            dtype = dtype_of(tensor.data_type)
            if dtype == STRING:
                strings = [item.decode() for item in tensor.string_data]
                return frozen(np.array(strings, STRING).reshape(tensor.dims))
            if tensor.data_location != onnx.TensorProto.EXTERNAL:
                return frozen(numpy_helper.to_array(tensor))
            data = self._external(tensor)
            # A plain tensor bypasses protobuf, which cannot hold more than 2 GB.
            if dtype.itemsize > 1 or dtype.kind in "iub":
                return np.frombuffer(data, dtype).reshape(tensor.dims)
            inline = onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=data)
            return frozen(numpy_helper.to_array(inline))
        except (ModelError, OSError, ValueError, TypeError, IndexError) as error:
            raise ModelError(f"cannot read the data of tensor {tensor.name!r}: {error}") from error

    def sparse(self, tensor: onnx.SparseTensorProto) -> Array:
        values, indices = self.dense(tensor.values), self.dense(tensor.indices)
        try:
            _check_shape(tuple(tensor.dims))
            array = np.full(tensor.dims, "" if values.dtype == STRING else 0, values.dtype)
            flat = indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), array.shape)
            if flat.shape != values.shape or (flat < 0).any():
                raise ValueError("its indices do not fit its values")
            array.reshape(-1)[flat] = values
        except (ValueError, TypeError, IndexError, MemoryError) as error:
            raise ModelError(f"cannot read sparse tensor {tensor.values.name!r}: {error}") from error
        return frozen(array)

    def _external(self, tensor: onnx.TensorProto) -> bytes:
        fields = {entry.key: entry.value for entry in tensor.external_data}
        path = self._locate(fields.get("location", ""))
        with path.open("rb") as file:
            available = os.fstat(file.fileno()).st_size
            offset = int(fields.get("offset", 0))
            length = int(fields.get("length", available - offset))
            if not 0 <= offset <= offset + length <= available:
                raise ModelError(
                    f"bytes {offset} to {offset + length} lie outside {path} ({available} bytes)"
                )
            self.files[path] = None
            file.seek(offset)
            return file.read(length)

    def _locate(self, location: str) -> Path:
        if self.model is None:
            raise ModelError(f"it is stored in the external file {location!r}, so load the model by its path")
        relative, path = PurePath(location), self.model.parent / location
        # A download cache links a model and its data to files that lie side by side elsewhere.
        folders = self.model.parent.resolve(), self.model.resolve().parent
        if relative.anchor or ".." in relative.parts or not any(map(path.resolve().is_relative_to, folders)):
            raise ModelError(f"the external file {location!r} is outside the model's folder")
        if not path.is_file():
            raise ModelError(f"the external file {path} is missing")
        return path


def _check_shape(shape: tuple[int, ...]) -> None:
    if min(shape, default=0) < 0 or math.prod(shape) > MAX_SIZE:
        raise ValueError(f"{list(shape)} is no shape")
