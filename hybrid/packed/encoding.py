"""Turns source graphs into the JSON of a packed file."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Container, Iterable
from itertools import count
from typing import Any

import numpy as np
from attrs import Factory, define

from graph.dims import MAX_SIZE, Dim, Symbol
from graph.dtypes import code_of
from graph.errors import ModelError
from graph.ir import Constant, Graph, Node, Value
from graph.python import PythonOp, embedded_ops
from graph.registry import PYTHON, Operator
from graph.types import STRING, OptionalType, SequenceType, TensorType, Type
from hybrid.packed import vocabulary
from hybrid.packed.weights import WeightWriter

_OPERATORS = {inside: outside for outside, inside in vocabulary.OPERATORS.items()}
_ATTRIBUTES = {inside: outside for outside, inside in vocabulary.ATTRIBUTES.items()}


def _size(size: Dim) -> object:
    if isinstance(size, int):
        return size
    if not isinstance(size, Symbol):
        raise ModelError(f"the size {size} is neither a number nor a name")
    return size.name if (size.low, size.high) == (0, MAX_SIZE) else [size.name, size.low, size.high]


def encode_type(type_: Type) -> dict[str, Any]:
    if isinstance(type_, OptionalType):
        return {"kind": "optional", "content": encode_type(type_.content)}
    if isinstance(type_, SequenceType):
        ranks = None if type_.ranks is None else sorted(type_.ranks)
        return {"kind": "sequence", "dtype": code_of(type_.dtype), "ranks": ranks}
    return {
        "kind": "tensor",
        "dtype": None if type_.dtype is None else code_of(type_.dtype),
        "shape": list(map(_size, type_.shape)) if isinstance(type_, TensorType) else None,
    }


def _function(name: str, call: PythonOp, keep_priority: bool) -> dict[str, Any]:
    entry = {"name": name, "group": call.group, "priority": call.priority if keep_priority else None}
    text = None
    if call.signature is not None:
        sides = call.signature.operands, call.signature.results
        text = " -> ".join(", ".join(str(pattern or "_") for pattern in side) for side in sides)
    return entry | {"signature": text, "rowwise": call.rowwise}


def is_gradient_marker(node: Node) -> bool:
    is_unary = len(node.inputs) == len(node.outputs) == 1 and node.inputs[0] is not None
    return (
        is_unary
        and type(node.callee) is Operator
        and node.op.rpartition("::")[2] in vocabulary.GRADIENT_MARKERS
    )


def _require_distinct(names: Iterable[str], what: str, graph: Graph) -> None:
    for name, uses in Counter(names).items():
        if uses > 1:
            raise ModelError(f"cannot save graph {graph.name!r}: {uses} {what} are named {name!r}")


@define(eq=False)
class Encoder:
    """Encodes one model. `compressed` names the nodes whose weights to compress, or is None for all."""

    weights: WeightWriter
    compressed: Container[str] | None = ()
    keep_priority: bool = False
    graphs: list[dict[str, Any]] = Factory(list)
    _numbers: dict[Graph, int] = Factory(dict)
    _functions: dict[PythonOp, int] = Factory(dict)

    def model(self, graph: Graph) -> dict[str, Any]:
        metadata, calls = graph.metadata, embedded_ops(graph)
        variables = metadata.get("variables", ())
        if len(graph.outputs) <= len(variables):
            raise ModelError(f"cannot save graph {graph.name!r}: it has no outputs")
        _require_distinct((parameter.name for parameter in graph.parameters), "inputs", graph)
        pairs = dict.fromkeys(zip(graph.output_names, graph.outputs, strict=True))
        _require_distinct((name for name, _ in pairs), "different outputs", graph)
        self._functions = {call: number for number, call in enumerate(calls.values())}
        self._graph(graph)
        about = {
            key: metadata[key] for key in (*vocabulary.PROVENANCE, "opsets", "properties") if key in metadata
        }
        if "output_types" in metadata:
            about["output_types"] = list(map(encode_type, metadata["output_types"]))
        return {
            "opset": vocabulary.OPSET,
            "graphs": self.graphs,
            "input_types": [encode_type(parameter.type) for parameter in graph.parameters],
            "variables": [self._value(variable.initial, variable.name) for variable in variables],
            "functions": [_function(name, call, self.keep_priority) for name, call in calls.items()],
            "onnx": about,
        }

    def _graph(self, graph: Graph) -> int:
        """A graph follows those that it uses, so the main one is last."""
        if graph in self._numbers:
            return self._numbers[graph]
        if graph.lowered:
            raise ModelError(f"cannot save graph {graph.name!r}: it is lowered, so save its source")
        used = (*(value for node in graph.nodes for value in node.inputs), *graph.outputs)
        constants = list(dict.fromkeys(value for value in used if isinstance(value, Constant)))
        numbers: dict[Value | None, int] = {
            value: k for k, value in enumerate((*graph.parameters, *constants))
        }
        inputs: list[dict[str, Any]] = [
            {"name": p.name} | ({} if p.default is None else {"default": self._value(p.default, p.name)})
            for p in graph.parameters
        ]
        held = [{"name": constant.name, "value": self._constant(constant)} for constant in constants]
        # The stored tensors behind each value that is made of nothing else, as a dequantised weight is.
        behind: dict[Value | None, list[int]] = {
            value: [data["tensor"]]
            for value, entry in zip(numbers, (*inputs, *held), strict=True)
            if "tensor" in (data := entry.get("value") or entry.get("default") or {})
        }

        def number(value: Value | None) -> int:
            if value not in numbers:
                raise ModelError(f"cannot save graph {graph.name!r}: nothing before it defines {value!r}")
            return numbers[value]

        nodes, serial = [], count(len(numbers))
        for node in graph.nodes:
            operands = [None if value is None else number(value) for value in node.inputs]
            if is_gradient_marker(node):
                numbers[node.outputs[0]] = number(node.inputs[0])
                continue
            nodes.append(self._node(node) | {"inputs": operands, "outputs": [v.name for v in node.outputs]})
            numbers.update(zip(node.outputs, serial, strict=False))
            if self.compressed:
                given = [value for value in node.inputs if value is not None]
                tensors = list({tensor for value in given for tensor in behind.get(value, ())})
                if all(value in behind for value in given):
                    behind |= dict.fromkeys(node.outputs, tensors)
                for tensor in tensors if node.origin.name in self.compressed else ():
                    self.weights.compress(tensor)
        pairs = zip(graph.output_names, graph.outputs, strict=True)
        outputs = [{"name": name, "value": number(value)} for name, value in pairs]
        self._numbers[graph] = len(self.graphs)
        self.graphs.append(
            {"name": graph.name, "inputs": inputs, "constants": held, "nodes": nodes, "outputs": outputs}
        )
        return self._numbers[graph]

    def _node(self, node: Node) -> dict[str, Any]:
        entry: dict[str, Any] = {"name": node.origin.name}
        attributes = dict(node.attributes)
        if isinstance(node.callee, Graph):
            entry["call"] = self._graph(node.callee)
        elif node.op in vocabulary.OPERATORS or (
            node.op not in _OPERATORS and vocabulary.is_internal(node.op)
        ):
            raise ModelError(f"cannot save {node.origin}: a file cannot hold the operator {node.op!r}")
        else:
            entry["op"] = _OPERATORS.get(node.op, node.op)
        if node.callee is PYTHON:
            entry["function"] = self._functions[attributes.pop("call")]
        if node.origin.operator != node.op:
            entry["origin"] = node.origin.operator
        for name, item in attributes.items():
            try:
                entry.setdefault("attributes", {})[_ATTRIBUTES.get(name, name)] = self._value(item, name)
            except ModelError as error:
                raise ModelError(f"cannot save attribute {name!r} of {node.origin}: {error}") from None
        return entry

    def _constant(self, constant: Constant) -> dict[str, Any]:
        data: dict[str, Any]
        if isinstance(constant.data, np.ndarray):
            data = self._value(constant.data, constant.name)
        elif constant.data is None or isinstance(constant.data, list):
            items = None if constant.data is None else self._value(constant.data, constant.name)
            data = {"items": items, "type": encode_type(constant.type)}
        else:
            raise ModelError(f"cannot save {constant!r}: a file cannot hold {type(constant.data).__name__}")
        return data

    def _value(self, item: Any, name: str) -> Any:
        match item:
            case np.ndarray() if item.dtype == STRING:
                if not all(isinstance(text, str) for text in item.flat):
                    raise ModelError(f"the array {name!r} holds objects that are not strings")
                return {"strings": list(item.flat), "shape": list(item.shape)}
            case np.ndarray():
                number = self.weights.add(item, name)
                if self.compressed is None:
                    self.weights.compress(number)
                return {"tensor": number}
            case np.generic():
                return self._value(item.item(), name)
            case float() if not math.isfinite(item):
                return {"float": str(item)}
            case None | int() | float() | str():
                return item
            case tuple() | list():
                return [self._value(part, name) for part in item]
            case Graph():
                return {"graph": self._graph(item)}
            case np.dtype() | type():
                return {"dtype": code_of(np.dtype(item))}
        if isinstance(item, Type):
            return {"type": encode_type(item)}
        raise ModelError(f"a file cannot hold {type(item).__name__}")
