"""What is known about a value before it is computed."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, MutableMapping
from typing import Any, TypeAlias

import numpy as np
from attrs import field, frozen

from graph.dims import Dim, Shape, Symbol, symbols_in

Array: TypeAlias = np.ndarray[Any, Any]
DType: TypeAlias = np.dtype[Any]

BOOL, INT32, INT64 = np.dtype(np.bool_), np.dtype(np.int32), np.dtype(np.int64)
UINT64, FLOAT32, FLOAT64 = np.dtype(np.uint64), np.dtype(np.float32), np.dtype(np.float64)
STRING = np.dtype(object)


def is_float(dtype: DType) -> bool:
    """True for the floats of `ml_dtypes` too, whose `kind` does not say so."""
    return "float" in dtype.name


def _shape(sizes: Iterable[Dim]) -> Shape:
    return tuple(sizes)


@frozen
class TensorType:
    """A tensor of known rank. A small integer or boolean one may know its elements as dimensions."""

    dtype: DType
    shape: Shape = field(converter=_shape)
    elements: tuple[Dim, ...] | None = None

    def __str__(self) -> str:
        return f"{self.dtype.name}[{', '.join(map(str, self.shape))}]"


@frozen
class SequenceType:
    """A list of tensors. `ranks` holds every rank that one of them may have, or None for any."""

    dtype: DType
    ranks: frozenset[int] | None = None

    def __str__(self) -> str:
        return f"sequence of {self.dtype.name}"


@frozen
class OptionalType:
    """None, or a value of the given type. Its sizes are known only once it is unwrapped."""

    content: Type

    def __str__(self) -> str:
        return f"optional {self.content}"


@frozen
class UnknownType:
    """A value whose rank only a run can tell. What reads it is built on first sight."""

    dtype: DType | None = None

    def __str__(self) -> str:
        return "unknown" if self.dtype is None else f"{self.dtype.name}[...]"


Type: TypeAlias = TensorType | SequenceType | OptionalType | UnknownType


def is_narrow(type_: Type) -> bool:
    """Whether it is a tensor of floats that are narrower than float32."""
    return isinstance(type_, TensorType) and type_.dtype.itemsize < 4 and is_float(type_.dtype)


def type_of(data: Any) -> Type:
    """The exact type of an array, a list of arrays or None."""
    if isinstance(data, np.ndarray) or hasattr(type(data), "__cuda_array_interface__"):
        return TensorType(data.dtype, data.shape)
    if isinstance(data, list) and data and isinstance(data[0], dict):  # as ZipMap gives
        return SequenceType(STRING)
    if isinstance(data, list):
        return SequenceType(data[0].dtype if data else FLOAT32, frozenset(item.ndim for item in data))
    return OptionalType(UnknownType())


def plain(type_: Type) -> Type:
    """Without what is known of the elements."""
    return TensorType(type_.dtype, type_.shape) if isinstance(type_, TensorType) else type_


def symbols_of(type_: Type) -> frozenset[Symbol]:
    return symbols_in((type_.shape, type_.elements)) if isinstance(type_, TensorType) else frozenset()


def join(a: Type, b: Type, merge: Callable[[int, Dim, Dim], Dim]) -> Type:
    """A type that covers both. `merge(axis, a_size, b_size)` gives each size of a tensor."""
    if isinstance(a, TensorType) and isinstance(b, TensorType):
        if a.dtype != b.dtype or len(a.shape) != len(b.shape):
            return UnknownType(a.dtype if a.dtype == b.dtype else None)
        return TensorType(
            a.dtype, [merge(k, *pair) for k, pair in enumerate(zip(a.shape, b.shape, strict=True))]
        )
    if isinstance(a, SequenceType) and isinstance(b, SequenceType):
        ranks = None if a.ranks is None or b.ranks is None else a.ranks | b.ranks
        return SequenceType(b.dtype if a.ranks == frozenset() else a.dtype, ranks)
    return a if a == b else UnknownType()


def bind(type_: Type, data: Any, wanted: Container[Symbol], sizes: MutableMapping[Symbol, int]) -> None:
    """Reads the wanted symbols that `type_` names from the shape and elements of `data`."""
    if isinstance(type_, TensorType):
        pairs = list(zip(type_.shape, data.shape, strict=True))
        if type_.elements is not None:
            pairs += zip(type_.elements, data.flat, strict=True)
        for dim, size in pairs:
            if isinstance(dim, Symbol) and dim in wanted:
                sizes[dim] = int(size)
