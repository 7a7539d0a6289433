"""Reads the bytes of a model, and those of its external data."""

from __future__ import annotations

import os
from pathlib import Path, PurePath
from typing import NamedTuple

import onnx
from google.protobuf.message import DecodeError, EncodeError  # type: ignore[import-untyped, unused-ignore]

from graph.errors import ModelError
from graph.impostors import HEAD_BYTES, refuse_impostor, refuse_pointer

MAX_MESSAGE_BYTES = 1 << 31  # protobuf's


def parse_model(source: str | os.PathLike[str] | bytes | onnx.ModelProto) -> tuple[onnx.ModelProto, int]:
    """The message, and the size of its file."""
    if isinstance(source, onnx.ModelProto):
        try:
            return source, source.ByteSize()
        except EncodeError:
            return source, MAX_MESSAGE_BYTES
    if isinstance(source, str | os.PathLike):
        label = os.fspath(source)
        try:
            data = Path(source).read_bytes()
        except (OSError, ValueError) as error:
            raise ModelError(f"cannot read {label}: {getattr(error, 'strerror', error)}") from error
    else:
        label, data = "the data", bytes(source)
    refuse_impostor(label, data)
    try:
        return onnx.ModelProto.FromString(data), len(data)
    except DecodeError as error:
        raise ModelError(
            f"{label} is no ONNX model, is cut short, or nests deeper than protobuf allows"
        ) from error


class Extent(NamedTuple):
    """Where a tensor's external data lies, in a file of `size` bytes."""

    path: Path
    offset: int
    length: int
    size: int

    @classmethod
    def of(cls, tensor: onnx.TensorProto, model: Path | None) -> Extent:
        fields = {entry.key: entry.value for entry in tensor.external_data}
        path = _locate(fields.get("location", ""), model)
        size, offset = path.stat().st_size, int(fields.get("offset", 0))
        extent = cls(path, offset, int(fields.get("length", size - offset)), size)
        if not 0 <= offset <= offset + extent.length <= size:
            raise extent.misfit(
                f"bytes {offset} to {offset + extent.length} lie outside {path} ({size} bytes)"
            )
        return extent

    def misfit(self, problem: str) -> ModelError:
        """The file may be the wrong one altogether, which is then the better thing to say."""
        with self.path.open("rb") as file:
            refuse_impostor(str(self.path), file.read(HEAD_BYTES))
        return ModelError(problem)

    def read(self) -> bytes:
        with self.path.open("rb") as file:
            refuse_pointer(str(self.path), file.read(HEAD_BYTES))  # which is long enough for a small tensor
            file.seek(self.offset)
            return file.read(self.length)


def _locate(location: str, model: Path | None) -> Path:
    if model is None:
        raise ModelError(f"it is stored in the external file {location!r}, so load the model by its path")
    relative, path = PurePath(location), model.parent / location
    # A download cache links a model and its data to files that lie side by side elsewhere.
    folders = model.parent.resolve(), model.resolve().parent
    target = Path(os.path.realpath(path))  # which, unlike `resolve`, accepts a loop of links
    if relative.anchor or ".." in relative.parts or not any(map(target.is_relative_to, folders)):
        raise ModelError(f"the external file {location!r} is outside the model's folder")
    if not path.is_file():
        raise ModelError(f"the external file {path} is missing")
    return path
