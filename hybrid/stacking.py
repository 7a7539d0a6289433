"""How the requests to one model are stacked into a batch, and how its outputs are cut apart again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
from attrs import evolve, frozen

from graph import dims
from graph.dims import Dim, Shape, Symbol
from graph.errors import ModelError, OptionError
from graph.rows import Rows, follow_rows
from graph.types import Array, TensorType, Type
from hybrid.builder import HybridModelBuilder
from hybrid.inputs import fits
from hybrid.model import HybridModel
from hybrid.options import suggestion

ALL = slice(None)


@frozen(eq=False)
class Form:
    """What the shapes and dtypes of a request tell."""

    kind: object  # requests of one kind can be stacked
    rows: int
    length: int  # the product of the sizes that may be padded
    elements: int
    trims: tuple[tuple[slice, ...], ...]  # what is left of each output without the padding


@frozen(eq=False)
class Stacking:
    """The tuples follow the model's arguments, or its outputs. A shared value has no axis."""

    names: tuple[str, ...]
    types: tuple[TensorType, ...]
    axes: tuple[int | None, ...]
    fills: tuple[Any, ...]
    batch: Symbol
    padded: frozenset[Symbol]
    output_axes: tuple[int | None, ...]
    output_shapes: tuple[Shape, ...]

    @classmethod
    def of(cls, model: HybridModel, axes: Mapping[str, int], pad: Mapping[str, Any]) -> Stacking:
        """Raises ModelError if the model mixes the rows of a batch."""
        if model.variables:
            raise ModelError("cannot batch this model: its runs share variables")
        if model.communicates:
            raise ModelError("cannot batch this model: each rank would form batches of its own")
        types = dict(zip(model.arguments, model.plan.entry.types, strict=True))
        for name, type_ in types.items():
            if not isinstance(type_, TensorType):
                raise ModelError(f"cannot batch this model: input {name!r} is {type_}")
        tensors = {name: type_ for name, type_ in types.items() if isinstance(type_, TensorType)}
        places = _places(tensors, axes)
        batch, tensors = _with_one_batch_symbol(tensors, places)
        padded = _padded_symbols(tensors, places, pad, batch)
        given: list[Type] = list(tensors.values())
        graph = HybridModelBuilder.of(model.source.graph(), model.options, model.variant).lower(given)
        marks = follow_rows(
            graph, batch, [Rows(places[name]) if name in places else None for name in tensors]
        )
        shapes = [getattr(value.type, "shape", ()) for value in graph.outputs]
        for name, mark, shape in zip(graph.output_names, marks, shapes, strict=True):
            if mark and (mark.numbered or shape[mark.axis] != batch * mark.inner):
                raise ModelError(f"cannot batch this model: output {name!r} does not hold its rows in order")
            if padded and not dims.symbols_in(shape) <= set(graph.binds):
                raise ModelError(f"cannot pad for this model: the shape of output {name!r} depends on data")
            if mark and not padded.isdisjoint(dims.symbols_in(mark.inner)):
                raise ModelError(f"cannot pad for this model: output {name!r} has padding between its rows")
        return cls(
            model.arguments,
            tuple(tensors.values()),
            tuple(map(places.get, tensors)),
            tuple(_fill(model, name, pad[name]) if name in pad else None for name in tensors),
            batch,
            padded,
            tuple(mark.axis if mark else None for mark in marks),
            tuple(shapes),
        )

    def form(self, arrays: Sequence[Array]) -> Form | None:
        """None for a request that must run alone, since its sizes disagree or it has no rows."""
        if not fits(self.types, arrays):
            return None
        pairs = (zip(t.shape, array.shape, strict=True) for t, array in zip(self.types, arrays, strict=True))
        sizes = {dim: size for axes in pairs for dim, size in axes if isinstance(dim, Symbol)}

        def trim(size: Dim) -> slice:
            return ALL if self.padded.isdisjoint(dims.symbols_in(size)) else slice(dims.evaluate(size, sizes))

        elements = sum(array.size for array in arrays)
        if dims.symbols_in(self.output_shapes) <= sizes.keys():
            elements += sum(dims.evaluate(dims.product(shape), sizes) for shape in self.output_shapes)
        form = Form(
            tuple(size for dim, size in sizes.items() if dim is not self.batch and dim not in self.padded),
            sizes[self.batch],
            dims.evaluate(dims.product(self.padded), sizes),
            elements,
            tuple(tuple(map(trim, shape)) for shape in self.output_shapes),
        )
        return form if form.rows and form.length else None

    def stack(self, requests: Sequence[Sequence[Array]]) -> dict[str, Array]:
        stacked = {}
        for name, axis, fill, parts in zip(
            self.names, self.axes, self.fills, zip(*requests, strict=True), strict=True
        ):
            if axis is None:
                stacked[name] = parts[0]
            else:
                stacked[name] = np.concatenate(parts, axis) if fill is None else _padded(parts, axis, fill)
        return stacked

    def split(self, outputs: Mapping[str, Any], forms: Sequence[Form]) -> list[dict[str, Any]]:
        """Copies, since a view would keep the whole batch alive and show one caller the rows of another."""
        results: list[dict[str, Any]] = [{} for _ in forms]
        total = sum([form.rows for form in forms])
        for position, ((name, data), axis) in enumerate(zip(outputs.items(), self.output_axes, strict=True)):
            leading, start = (ALL,) * (axis or 0), 0
            scale = 0 if axis is None else data.shape[axis] // total
            for result, form in zip(results, forms, strict=True):
                part, end = data, start + form.rows * scale
                if axis is not None:
                    part, start = data[*leading, start:end] if axis else data[start:end], end
                result[name] = (part[*form.trims[position], ...] if self.padded else part).copy()
        return results


def _padded(parts: Sequence[Array], axis: int, fill: Array) -> Array:
    shape = [max(sizes) for sizes in zip(*[part.shape for part in parts], strict=True)]
    shape[axis], start = sum([part.shape[axis] for part in parts]), 0
    whole = np.full(shape, fill, fill.dtype)
    for part in parts:
        place = list(map(slice, part.shape))
        place[axis] = slice(start, start := start + part.shape[axis])
        whole[*place] = part
    return whole


def _fill(model: HybridModel, name: str, value: Any) -> Array:
    spec = model.inputs[name]
    assert isinstance(spec.type, TensorType)
    try:
        fill: Array = evolve(spec, type=TensorType(spec.type.dtype, ()), ranges=()).convert(value)
    except ValueError:
        raise OptionError(f"pad: {value!r} is no value for input {spec}") from None
    return fill


def _places(types: Mapping[str, TensorType], axes: Mapping[str, int]) -> dict[str, int]:
    if not isinstance(axes, Mapping) or not axes:
        raise OptionError(f"axes must give the batch axis of some of the inputs {list(types)}, not {axes!r}")
    places: dict[str, int] = {}
    for name, axis in axes.items():
        if name not in types:
            raise OptionError(f"axes: {name!r} is no input{suggestion(name, types)}; they are {list(types)}")
        shape = types[name].shape
        if not isinstance(axis, Integral) or not -len(shape) <= axis < len(shape):
            raise OptionError(f"axes: input {name!r} is {types[name]}, so it has no axis {axis!r}")
        if not isinstance(shape[axis], Symbol):
            raise OptionError(f"axes: input {name!r} is {types[name]}, whose axis {axis} is fixed")
        places[name] = int(axis) % len(shape)
    return places


def _with_one_batch_symbol(
    types: Mapping[str, TensorType], places: Mapping[str, int]
) -> tuple[Symbol, dict[str, TensorType]]:
    symbols = dims.symbols_in([types[name].shape[axis] for name, axis in places.items()])
    batch = Symbol("?rows", max(symbol.low for symbol in symbols), min(symbol.high for symbol in symbols))
    for name, type_ in types.items():
        for axis, size in enumerate(type_.shape):
            if size in symbols and places.get(name) != axis:
                raise OptionError(
                    f"axes: axis {axis} of input {name!r} has the size of the batch too: {type_}"
                )
    return batch, {
        name: evolve(type_, shape=[batch if size in symbols else size for size in type_.shape])
        for name, type_ in types.items()
    }


def _padded_symbols(
    types: Mapping[str, TensorType], places: Mapping[str, int], pad: Mapping[str, Any], batch: Symbol
) -> frozenset[Symbol]:
    if not isinstance(pad, Mapping):
        raise OptionError(f"pad must give the value to pad some of the inputs with, not {pad!r}")
    for name in pad:
        if name not in places:
            raise OptionError(f"pad: {name!r} is not in axes{suggestion(name, places)}")
        if dims.symbols_in(types[name].shape) == {batch}:
            raise OptionError(f"pad: input {name!r} has no open axis besides that of the batch")
    padded = dims.symbols_in([types[name].shape for name in pad]) - {batch}
    for name, type_ in types.items():
        if name not in pad and (shared := padded & dims.symbols_in(type_.shape)):
            raise OptionError(
                f"pad: input {name!r} needs a value too, since it has the axis {min(shared, key=str)}"
            )
    return padded
