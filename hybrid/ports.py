"""Descriptions of a network's inputs and outputs, and of where it runs."""

from __future__ import annotations

from attrs import frozen

from graph.types import DType, OptionalType, SequenceType, TensorType, Type


@frozen
class Device:
    """On the CPU the ids are logical. `stream` is None where runs do not take turns."""

    type: str = "cpu"
    id: int = 0
    stream: int | None = None

    @classmethod
    def parse(cls, text: str) -> Device:
        """From a value of the option `device`."""
        type_, *ids = text.split(":")
        return cls(type_, *map(int, ids))

    @property
    def option(self) -> str:
        """The shortest text that `parse` reads as this."""
        return f"{self}:{self.stream}" if self.stream is not None else str(self) if self.id else self.type

    def __str__(self) -> str:
        return f"{self.type}:{self.id}"


@frozen
class Port:
    """An open axis of `shape` is a name or a formula. What is not known before a run is None."""

    name: str
    dtype: DType | None
    shape: tuple[int | str, ...] | None
    is_sequence: bool
    is_optional: bool  # an input that may be left out, or an output that may be None
    device: Device
    is_host: bool  # False where a placement list names it

    @classmethod
    def of(cls, name: str, type_: Type, device: Device, *, is_host: bool, has_default: bool = False) -> Port:
        inner = type_.content if isinstance(type_, OptionalType) else type_
        shape = None
        if isinstance(inner, TensorType):
            shape = tuple(size if isinstance(size, int) else str(size) for size in inner.shape)
        dtype, is_optional = getattr(inner, "dtype", None), has_default or inner is not type_
        return cls(name, dtype, shape, isinstance(inner, SequenceType), is_optional, device, is_host)
