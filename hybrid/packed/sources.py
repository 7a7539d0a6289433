"""What may stand for a model, and the options that a packed one brings with it."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from attrs import frozen

from graph.errors import ModelError, OptionError
from graph.ir import Graph
from graph.limits import Limits
from hybrid.options import GEARS, Options, limits_among
from hybrid.packed.container import is_packed, refuse_key
from hybrid.packed.file import PackedFile
from hybrid.packed.keys import Key


def normalized(source: Any) -> Any:
    """A Path, bytes, a ModelProto or a Graph."""
    if isinstance(source, str | os.PathLike):
        return Path(source).absolute()
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if isinstance(source, Graph) or (
        "onnx" in sys.modules and isinstance(source, sys.modules["onnx"].ModelProto)
    ):
        return source
    raise ModelError(f"a model is a path, bytes, an onnx.ModelProto or a Graph, not {type(source).__name__}")


@frozen(eq=False)
class Packed:
    """One model of an open file."""

    file: PackedFile
    name: str

    def options(self, given: Mapping[str, Any]) -> Options:
        """The caller's options win over the file's."""
        saved = self.file.options(self.name)
        return Options.parse({name: saved[name] for name in saved.keys() - _displaced(given)} | dict(given))


def _displaced(given: Mapping[str, Any]) -> set[str]:
    """The saved options that would contradict those given, or make no sense beside them."""
    names = set()
    if given.keys() & {"input_shape", "input_shape_range"}:
        names |= {"input_shape", "input_shape_range", *GEARS}
    elif given.keys() & GEARS:
        names |= {"input_shape_range", *GEARS}
    if given.get("precision_mode", "allow_mix_precision") != "allow_mix_precision":
        names.add("modify_mixlist")
    if "op_select_implmode" in given:
        names.add("optypelist_for_implmode")
    return names


@contextmanager
def opened(source: Any, given: Mapping[str, Any]) -> Iterator[tuple[Any, Options]]:
    """A normalized source or a `Packed`, and its options. Among those `given` may be `key` and `graph`."""
    source, options = normalized(source), dict(given)
    key: Key | None = options.pop("key", None)
    name: str | None = options.pop("graph", None)
    if is_packed(source):
        with PackedFile(source, key=key, **limits_among(options)) as file:
            packed = Packed(file, file.resolve(name))
            yield packed, packed.options(options)
        return
    refuse_key(str(source) if isinstance(source, Path) else "the model", key)
    if name is not None:
        raise OptionError("graph= chooses among the graphs of a .hybrid file, which this model is not")
    parsed = Options.parse(options)
    if isinstance(source, Graph):
        parsed.limits.check_graph(source)
    yield source, parsed


def graph_of(source: Any, limits: Limits) -> Graph:
    """The graph of what `opened` gave."""
    if isinstance(source, Graph):
        return source
    if isinstance(source, Packed):
        return source.file.graph(source.name)
    from graph.onnx.reader import read_onnx  # slow to import, and a warm load does without it

    return read_onnx(source, limits)


def read_model(source: Any, **options: Any) -> tuple[Graph, Options]:
    """The graph of any source, and the options that `load` would build it with."""
    with opened(source, options) as (found, parsed):
        return graph_of(found, parsed.limits), parsed
