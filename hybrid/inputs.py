"""What a model takes, and how a request is checked against that and converted."""

from __future__ import annotations

import math
from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np
from attrs import evolve, frozen

from graph import dims
from graph.dims import MAX_SIZE, Dim, Symbol
from graph.errors import InputError, OptionError, ShapeRangeError
from graph.ir import Parameter
from graph.types import FLOAT32, FLOAT64, Array, DType, OptionalType, SequenceType, TensorType, Type, is_float
from hybrid.options import suggestion
from hybrid.ranges import Range, Ranges, parse_axis, parse_shape

MAX_RANK = 64
UNREADABLE = (TypeError, ValueError, RuntimeError, BufferError)
PYTHON_ELEMENT = 16  # what converting one of Python's numbers costs, in elements of an array


@frozen
class Input:
    """An input of a model. `ranges` has an entry for each axis of a tensor of known rank."""

    name: str
    type: Type
    ranges: tuple[Range, ...] = ()
    has_default: bool = False
    is_used: bool = True  # False where `outputs=` has pruned all that reads it
    gears: tuple[tuple[int, tuple[int, ...]], ...] = ()  # axes, each with its size in every gear

    @classmethod
    def of(cls, parameter: Parameter) -> Input:
        bounds = map(dims.bounds, getattr(parameter.type, "shape", ()))
        ranges = tuple(Range(max(low, 0), min(high, MAX_SIZE)) for low, high in bounds)
        return cls(parameter.name, parameter.type, ranges, parameter.default is not None)

    @property
    def is_required(self) -> bool:
        return self.is_used and not self.has_default and not isinstance(self.type, OptionalType)

    def convert(self, value: Any) -> Any:
        """The value in the form that a plan takes. Raises InputError if it has none."""
        data = _convert(value, self.type, f"input {self.name!r}")
        self.require_sizes(data)
        return data

    def require_sizes(self, data: Any) -> None:
        if self.gears:
            axes, sizes = zip(*self.gears, strict=True)
            if tuple(data.shape[axis] for axis in axes) not in zip(*sizes, strict=True):
                listed = ", ".join(str(list(gear)) for gear in zip(*sizes, strict=True))
                raise ShapeRangeError(
                    f"input {self.name!r} has shape {list(data.shape)}, but the gears for its axes "
                    f"{list(axes)} are {listed}"
                )
        if isinstance(self.type, TensorType):
            for axis, (size, allowed) in enumerate(zip(data.shape, self.ranges, strict=True)):
                if not allowed.low <= size <= allowed.high:
                    raise ShapeRangeError(
                        f"input {self.name!r} has size {size} on axis {axis}, but it must be {allowed}; "
                        f"the shape is {list(data.shape)}"
                    )

    def __str__(self) -> str:
        if not isinstance(self.type, TensorType):
            return f"{self.name}: {self.type}"
        axes = (
            str(size) if isinstance(size, int) or allowed == Range() else f"{size}={allowed}"
            for size, allowed in zip(self.type.shape, self.ranges, strict=True)
        )
        return f"{self.name}: {self.type.dtype.name}[{', '.join(axes)}]"


def describe(parameters: Sequence[Parameter], ranges: Ranges, layout: str = "ND") -> list[Input]:
    """The inputs, narrowed by `input_shape_range`. The letters of `layout` name axes too."""
    inputs = {parameter.name: Input.of(parameter) for parameter in parameters}
    ordered = [name for name, spec in inputs.items() if not spec.has_default]
    if ranges and isinstance(ranges[0][0], int) and len(ranges) != len(ordered):
        raise OptionError(f"input_shape_range has {len(ranges)} shapes, but the inputs are {ordered}")
    axes = {
        str(size) for p in parameters for size in getattr(p.type, "shape", ()) if isinstance(size, Symbol)
    }
    for key, value in ranges:
        name = ordered[key] if isinstance(key, int) else key
        if name in inputs:
            inputs[name] = _narrowed(inputs[name], parse_shape(value))
        elif name in axes:
            for other, spec in inputs.items():
                if isinstance(spec.type, TensorType):
                    stated = [parse_axis(value) if str(size) == name else Range() for size in spec.type.shape]
                    inputs[other] = _narrowed(spec, stated)
        elif layout != "ND" and name in tuple(layout):
            stated = [parse_axis(value) if letter == name else Range() for letter in layout]
            inputs |= {
                k: _narrowed(spec, stated) for k, spec in inputs.items() if len(spec.ranges) == len(layout)
            }
        else:
            raise OptionError(
                f"input_shape_range: {name!r} is no input or dimension{suggestion(name, [*inputs, *axes])}; "
                f"the inputs are {', '.join(map(str, inputs.values()))}"
            )
    return list(inputs.values())


def _narrowed(spec: Input, stated: Sequence[Range]) -> Input:
    dtype = getattr(spec.type, "dtype", None)
    if dtype is None or isinstance(spec.type, SequenceType):
        raise OptionError(f"input_shape_range: input {spec} is not a tensor")
    shape: list[Dim] = [Symbol(f"{spec.name}[{axis}]") for axis in range(len(stated))]
    ranges = list(stated)
    if isinstance(spec.type, TensorType):
        if len(spec.type.shape) != len(stated):
            raise OptionError(f"input_shape_range gives {len(stated)} axes for input {spec}")
        for axis, (size, earlier) in enumerate(zip(spec.type.shape, spec.ranges, strict=True)):
            if stated[axis] == Range() or not isinstance(size, int):  # a range replaces a declared size
                shape[axis], ranges[axis] = size, _overlap(stated[axis], earlier)
            if max(stated[axis].low, earlier.low) > min(stated[axis].high, earlier.high):
                raise OptionError(
                    f"input_shape_range: {stated[axis]} does not fit axis {axis} of input {spec}"
                )
    shape = [r.low if r.low == r.high else size for size, r in zip(shape, ranges, strict=True)]
    return evolve(spec, type=TensorType(dtype, shape), ranges=tuple(ranges))


def _overlap(a: Range, b: Range) -> Range:
    return Range(max(a.low, b.low), min(a.high, b.high))


def symbolic_types(inputs: Sequence[Input], *, trust_names: bool) -> list[Type]:
    """The types to lower for. With `trust_names`, equally named axes share a symbol and their ranges."""
    shared: dict[str, Range] = {}
    for spec in inputs:
        for size, allowed in zip(getattr(spec.type, "shape", ()), spec.ranges, strict=True):
            if trust_names and isinstance(size, Symbol):
                shared[size.name] = _overlap(allowed, shared.get(size.name, allowed))

    def axis_size(spec: Input, axis: int, size: Dim) -> Dim:
        name, allowed = f"{spec.name}[{axis}]", spec.ranges[axis]
        if isinstance(size, Symbol) and (joint := shared.get(size.name)) and joint.low <= joint.high:
            name, allowed = size.name, joint
        return allowed.low if allowed.low == allowed.high else Symbol(name, *allowed)

    return [
        TensorType(spec.type.dtype, [axis_size(spec, *pair) for pair in enumerate(spec.type.shape)])
        if isinstance(spec.type, TensorType)
        else spec.type
        for spec in inputs
    ]


def fits(types: Sequence[Type], values: Sequence[Any], own: frozenset[Symbol] | None = None) -> bool:
    """Whether each symbol, or each of `own`, is given one size, within its range."""
    sizes: dict[Dim, int] = {}
    for type_, data in zip(types, values, strict=True):
        if isinstance(type_, TensorType):
            for dim, size in zip(type_.shape, data.shape, strict=True):
                if isinstance(dim, int) or own is None or dim in own:
                    low, high = dims.bounds(dim)
                    if sizes.setdefault(dim, size) != size or not low <= size <= high:
                        return False
    return True


def convert_request(inputs: Mapping[str, Input], feeds: Any, kept: Container[str] = ()) -> dict[str, Any]:
    """Checks a request, and gives its values as plans take them. An omitted optional is None.

    The values named in `kept` pass as they are.
    """
    if not isinstance(feeds, Mapping):
        raise InputError(f"a request is a dict with the keys {list(inputs)}, not {type(feeds).__name__}")
    problems = [f"unknown input {name!r}{suggestion(name, inputs)}" for name in feeds if name not in inputs]
    problems += [f"missing input {n!r}" for n, spec in inputs.items() if n not in feeds and spec.is_required]
    if problems:
        expected = ", ".join(str(spec) for spec in inputs.values() if not spec.has_default) or "no inputs"
        raise InputError(f"{', '.join(problems)}; the model takes {expected}")
    return {
        name: feeds[name] if name in kept else spec.convert(feeds.get(name))
        for name, spec in inputs.items()
        if spec.is_used and (name in feeds or not spec.has_default)
    }


def conversion_cost(inputs: Mapping[str, Input], feeds: Any, kept: Container[str] = ()) -> int:
    """About how many elements `convert_request` must touch."""
    total = 0
    for name, value in feeds.items() if isinstance(feeds, Mapping) else ():
        if name in kept:
            continue
        if isinstance(value, np.ndarray):
            wanted = getattr(inputs[name].type, "dtype", None) if name in inputs else None
            if wanted is None or value.dtype != wanted or not value.flags.c_contiguous:
                total += value.size
            continue
        count = PYTHON_ELEMENT
        for _ in range(MAX_RANK):
            if isinstance(value, list | tuple) and value:
                count, value = count * len(value), value[0]
            else:
                break
        total += count * math.prod(getattr(value, "shape", ()))
    return total


def _convert(value: Any, type_: Type, label: str) -> Any:
    if isinstance(type_, OptionalType):
        return None if value is None else _convert(value, type_.content, label)
    if isinstance(type_, SequenceType):
        if not isinstance(value, list | tuple):
            raise InputError(
                f"{label} is a sequence, so it takes a list of arrays, not {type(value).__name__}"
            )
        items = [_array(item, type_.dtype, f"item {k} of {label}") for k, item in enumerate(value)]
        for k, item in enumerate(items):
            if type_.ranks is not None and item.ndim not in type_.ranks:
                raise InputError(
                    f"item {k} of {label} has rank {item.ndim}, not one of {sorted(type_.ranks)}"
                )
        return items
    array = _array(value, type_.dtype, label)
    if isinstance(type_, TensorType) and array.ndim != len(type_.shape):
        if type_.shape or array.size != 1:
            raise InputError(
                f"{label} has shape {list(array.shape)}, of rank {array.ndim}, but must be {type_}"
            )
        return array.reshape(())
    return array


def as_array(value: Any) -> Array:
    """Shares the memory of whatever exports it, through DLPack or one of NumPy's protocols."""
    if not isinstance(value, np.ndarray) and hasattr(value, "__dlpack__"):
        try:
            return np.from_dlpack(value)
        except UNREADABLE:
            if not hasattr(value, "__array__"):  # which has more dtypes, and may copy from another device
                raise
    return np.asarray(value)


def _array(value: Any, dtype: DType | None, label: str) -> Array:
    if value is None:
        raise InputError(f"{label} is None, but must be an array")
    try:
        array = as_array(value)
    except UNREADABLE as error:
        raise InputError(f"{label} cannot be read as an array: {error}") from error
    try:
        # Python's numbers have no dtype of their own to defend.
        return _dense(array, dtype, label, weak=isinstance(value, int | float | list | tuple))
    except MemoryError:
        raise InputError(
            f"there is not enough memory to copy {label}, of shape {list(array.shape)}"
        ) from None


def _dense(array: Array, dtype: DType | None, label: str, *, weak: bool) -> Array:
    if dtype is not None and array.dtype != dtype:
        converted = _cast(array, dtype, weak=weak)
        if converted is None:
            raise InputError(
                f"{label} has dtype {array.dtype.name}, which does not convert to {dtype.name} without loss"
            )
        array = converted
    return np.require(array, None, ["C", "A", "E"])


def _cast(array: Array, dtype: DType, weak: bool) -> Array | None:
    source = array.dtype
    if weak and not array.size:
        return array.astype(dtype)
    if dtype.hasobject or source.kind in "OSUMm" or source.names:
        return array.astype(str).astype(dtype) if dtype.hasobject and source.kind in "SU" else None
    if source.kind == "c" and dtype.kind != "c":
        return None
    if is_float(source) and not (is_float(dtype) or dtype.kind == "c"):
        return None
    if source.kind in "biu" and dtype.kind in "iu" and np.can_cast(source, dtype):
        return array.astype(dtype)  # every value fits, as int32 ids do in int64
    try:
        with np.errstate(all="ignore"):
            converted = array.astype(dtype)
            if (source, dtype) == (FLOAT64, FLOAT32) or (weak and (is_float(dtype) or dtype.kind == "c")):
                return converted
            back = (converted.real if source.kind != dtype.kind == "c" else converted).astype(source)
            # Comparing signs catches a round trip that wraps around twice.
            same = (back == array) | (array != array)
            if source.kind in "iu" and dtype.kind in "iu":
                same &= (converted < 0) == (array < 0)
    except (TypeError, ValueError):
        return None
    return converted if np.all(same) else None
