"""Opens a packed file, and gives its graphs and weights."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from attrs import frozen

from graph import rewrites
from graph.errors import ModelError, OptionError
from graph.ir import Graph
from graph.types import Array
from hybrid.options import DEFINITIONS, Options, limits_of, suggestion
from hybrid.packed.container import Reader
from hybrid.packed.fields import each, expect, from_json, pick, well_formed
from hybrid.packed.keys import Key

if TYPE_CHECKING:
    from hybrid.packed.weights import Decode, Weight, WeightReader

Modify: TypeAlias = Callable[[str, Array | None], Any]


@frozen
class Task:
    """A task of the plan that was saved, and the positions of its nodes in the main graph."""

    kind: str
    nodes: tuple[int, ...]


class PackedFile:
    """An open `.hybrid` file. Where a method takes the `name` of a graph, the default is the first.

    It reads each weight once, so all the graphs that it gives share them. They outlive the file.
    `limits` are those of `load`.
    """

    def __init__(
        self,
        source: str | os.PathLike[str] | bytes,
        *,
        key: Key | None = None,
        decode: Decode | None = None,
        **limits: int,
    ) -> None:
        self._limits = limits_of(limits)
        self.reader = Reader(source if isinstance(source, bytes) else Path(source), key)
        self._decode = decode
        try:
            with well_formed(self.reader.label):
                models = each(self.reader.manifest["models"], dict)
                self._models = {expect(model["name"], str): model for model in models}
                if not 0 < len(models) == len(self._models):
                    raise ValueError("it has no graphs, or two of one name")
                self.metadata: dict[str, Any] = expect(self.reader.manifest["metadata"], dict)
        except ModelError:
            self.close()
            raise

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self._models)

    def resolve(self, name: str | None) -> str:
        if name is not None and name not in self.names:
            raise OptionError(
                f"{self.reader.label} has no graph {name!r}{suggestion(name, self.names)}; "
                f"its graphs are {list(self.names)}"
            )
        return self.names[0] if name is None else name

    def options(self, name: str | None = None) -> dict[str, Any]:
        """The build options that were saved, as `load` takes them."""
        model = self._models[self.resolve(name)]
        with well_formed(self.reader.label):
            saved = dict(expect(model["options"], dict))
            for option, value in saved.items():
                definition = DEFINITIONS.get(option)
                # A file must not make its reader open another.
                if (
                    not definition
                    or not definition.write
                    or (definition.reads_file and isinstance(value, str))
                ):
                    raise ValueError(f"a file cannot hold this value of the option {option!r}")
            if "disable_rewrites" in saved:  # rewrites come and go between releases
                saved["disable_rewrites"] = [
                    n for n in each(saved["disable_rewrites"], str) if n in rewrites.names()
                ]
            Options.parse(saved)
        return saved

    def _document(self, name: str) -> dict[str, Any]:
        document = from_json(self.reader.block(self._models[name]["block"]))
        if document["name"] != name:
            raise ValueError(f"its manifest names a graph {name!r}, which calls itself {document['name']!r}")
        return document

    @cached_property
    def _weights(self) -> WeightReader:
        from hybrid.packed.weights import WeightReader

        return WeightReader(
            self.reader,
            from_json(self.reader.block(self.reader.manifest["weights"])),
            self._decode,
            self._limits,
        )

    def _tensor(self, number: Any) -> Array:
        return self._weights.tensor(pick(self._weights.weights, number, "tensor"))

    def graph(self, name: str | None = None, *, modify: Modify | None = None) -> Graph:
        """A new copy of a graph. The whole file is checked.

        `modify(name, value)` sees each input and constant of the main graph. An input's value is None
        unless it has a default. It returns None, a shape to fix such an input to, or another value.
        """
        from hybrid.packed.decoding import Decoder  # a load from the cache does without these
        from hybrid.packed.editing import edit

        name = self.resolve(name)
        with well_formed(self.reader.label):
            graph = Decoder(self._tensor, self._limits).model(self._document(name))
            self.reader.check_the_rest()
        if self.metadata:
            graph.metadata["user"] = self.metadata
        if self.reader.cache_cipher is not None:
            graph.metadata["encrypted"] = True
        if modify is not None:
            edit(graph, modify)
        return graph

    def tasks(self, name: str | None = None) -> tuple[Task, ...]:
        """The kernels and collectives of the plan, in order. A graph that was saved unbuilt has none."""
        from hybrid.packed.decoding import read_tasks

        name = self.resolve(name)
        with well_formed(self.reader.label):
            return tuple(Task(*task) for task in read_tasks(self._document(name)))

    def weights(self, name: str | None = None) -> dict[str, Weight]:
        """Where and how a graph's named tensors are stored. It reads none of them."""
        from hybrid.packed.decoding import named_tensors

        name = self.resolve(name)
        with well_formed(self.reader.label):
            named = named_tensors(self._document(name))
            return {label: pick(self._weights.weights, number, "tensor") for label, number in named}

    def tensor(self, weight: Weight) -> Array:
        """The weight's value, as a read-only view of its chunk."""
        with well_formed(self.reader.label):
            return self._weights.tensor(weight)

    def chunk(self, weight: Weight) -> Array:
        """The flat array in which the weight lies, from byte `weight.offset` on."""
        with well_formed(self.reader.label):
            return self._weights.chunk(weight)

    def close(self) -> None:
        self.reader.file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<PackedFile {self.reader.label}: {', '.join(self.names)}>"
