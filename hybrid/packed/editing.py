"""Lets a hook change the inputs and constants of a graph that has just been read."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from graph.errors import OptionError
from graph.ir import Constant, Graph
from graph.types import Array, TensorType, UnknownType, type_of


def edit(graph: Graph, modify: Callable[[str, Array | None], Any]) -> None:
    def modified(name: str, value: Array) -> Array:
        other = modify(name, value)
        return value if other is None else np.array(other, value.dtype)

    for parameter in graph.parameters:
        if parameter.default is not None:
            parameter.default = modified(parameter.name, parameter.default)
        elif (shape := modify(parameter.name, None)) is not None:
            if not isinstance(parameter.type, TensorType | UnknownType) or parameter.type.dtype is None:
                raise OptionError(f"modify: input {parameter.name!r} is {parameter.type}, so it has no shape")
            parameter.type = TensorType(parameter.type.dtype, map(int, shape))
    for value in dict.fromkeys((*(value for node in graph.nodes for value in node.inputs), *graph.outputs)):
        if isinstance(value, Constant) and isinstance(value.data, np.ndarray):
            value.data = modified(value.name, value.data)
            value.type = type_of(value.data)
