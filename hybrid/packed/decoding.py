"""Turns the JSON of a packed file into a source graph. Run it under `fields.well_formed`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from attrs import Factory, define

from graph.dims import MAX_SIZE, Dim, Symbol
from graph.ir import Constant, Graph, Node, Origin, Parameter, Result, Value
from graph.limits import MAX_RANK, Limits
from graph.python import PythonOp, Signature
from graph.recorder import Storage
from graph.registry import AFTER, PYTHON, Operator, operator
from graph.types import STRING, Array, OptionalType, SequenceType, TensorType, Type, UnknownType
from hybrid.packed import vocabulary
from hybrid.packed.fields import each, expect, natural, optional, pick
from hybrid.packed.weights import read_dtype, read_shape

PYTHON_DOMAIN = "python::"
CHECKED_TASKS = ("kernel", "collective")


def _size(item: Any) -> Dim:
    if isinstance(item, list):
        name, low, high = item
        return Symbol(expect(name, str), natural(low, natural(high, MAX_SIZE + 1) + 1), high)
    return Symbol(item) if isinstance(item, str) else natural(item)


def decode_type(entry: Any) -> Type:
    kind = expect(entry, dict)["kind"]
    if kind == "optional":
        return OptionalType(decode_type(entry["content"]))
    if kind == "sequence":
        ranks = optional(entry["ranks"], list)
        known = None if ranks is None else frozenset(natural(rank, MAX_RANK + 1) for rank in ranks)
        return SequenceType(read_dtype(entry["dtype"]), known)
    if kind != "tensor":
        raise ValueError(f"there is no kind of type {kind!r}")
    if entry["shape"] is None:
        return UnknownType(None if entry["dtype"] is None else read_dtype(entry["dtype"]))
    return TensorType(read_dtype(entry["dtype"]), map(_size, expect(entry["shape"], list)))


def _function(entry: Mapping[str, Any]) -> PythonOp:
    text = optional(entry["signature"], str)
    return PythonOp(
        None,
        expect(entry["name"], str).removeprefix(PYTHON_DOMAIN),
        None if text is None else Signature.parse(text),
        optional(entry["group"], str),
        optional(entry["priority"], int),
        expect(entry["rowwise"], bool),
    )


def _operator(name: str) -> Operator:
    if vocabulary.is_internal(name):
        raise ValueError(f"there is no operator {name!r}")
    return operator(vocabulary.OPERATORS.get(name, name))


def _provenance(about: Mapping[str, Any]) -> dict[str, Any]:
    known: dict[str, Any] = {
        key: expect(about[key], kind) for key, kind in vocabulary.PROVENANCE.items() if key in about
    }
    for key, kind in (("opsets", int), ("properties", str)):
        if key in about:
            known[key] = {name: expect(item, kind) for name, item in expect(about[key], dict).items()}
    if "output_types" in about:
        known["output_types"] = tuple(map(decode_type, expect(about["output_types"], list)))
    return known


def _main_graph(model: Mapping[str, Any]) -> dict[str, Any]:
    graphs = each(model["graphs"], dict)
    return pick(graphs, len(graphs) - 1, "graph")


def read_tasks(model: Mapping[str, Any]) -> list[tuple[str, tuple[int, ...]]]:
    """The kind and the nodes of each kernel and collective. Other tasks are ignored."""
    if model.get("tasks") == []:
        raise ValueError("its task index is empty")
    count, found = len(expect(_main_graph(model)["nodes"], list)), []
    for position, task in enumerate(each(model.get("tasks", []), dict)):
        if task["kind"] in CHECKED_TASKS:
            for node in each(task["nodes"], int):
                if not 0 <= node < count:
                    raise ValueError(f"task {position} belongs to node {node}, but there are {count} nodes")
            found.append((task["kind"], tuple(task["nodes"])))
    return found


def named_tensors(model: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """The name and the number of each stored tensor that is a default, a constant or a variable."""
    found: list[tuple[Any, Any]] = []
    for graph in each(model["graphs"], dict):
        found += [(entry["name"], entry.get("default")) for entry in each(graph["inputs"], dict)]
        found += [(entry["name"], entry["value"]) for entry in each(graph["constants"], dict)]
    inputs, initial = each(_main_graph(model)["inputs"], dict), expect(model["variables"], list)
    found += zip((entry["name"] for entry in inputs[len(inputs) - len(initial) :]), initial, strict=True)
    return [(expect(name, str), data["tensor"]) for name, data in found if name and "tensor" in (data or ())]


@define(eq=False)
class Decoder:
    """Decodes one model. `tensor` gives a stored tensor by its number."""

    tensor: Callable[[Any], Array]
    limits: Limits
    _graphs: list[Graph] = Factory(list)
    _functions: list[PythonOp] = Factory(list)

    def model(self, entry: Mapping[str, Any]) -> Graph:
        if entry["opset"] != vocabulary.OPSET:
            raise ValueError(f"its operators follow opset {entry['opset']!r}, not {vocabulary.OPSET}")
        read_tasks(entry)
        self._functions = list(map(_function, each(entry["functions"], dict)))
        graphs = each(entry["graphs"], dict)
        self.limits.check_nodes(sum(len(item["nodes"]) for item in graphs))
        for item in graphs:
            self._graphs.append(self._graph(item))
        graph = pick(self._graphs, len(self._graphs) - 1, "graph")
        self.limits.check_graph(graph)
        for parameter, type_ in zip(graph.parameters, expect(entry["input_types"], list), strict=True):
            parameter.type = decode_type(type_)
        graph.metadata = _provenance(expect(entry["onnx"], dict))
        initial = list(map(self._array, expect(entry["variables"], list)))
        if len(graph.outputs) <= len(initial):
            raise ValueError("its graph has no outputs")
        if initial:
            pairs = zip(graph.parameters[-len(initial) :], initial, strict=True)
            graph.metadata["variables"] = tuple(
                Storage(p.name, expect(p.type, TensorType), v) for p, v in pairs
            )
        return graph

    def _graph(self, entry: Mapping[str, Any]) -> Graph:
        parameters = [
            Parameter(
                expect(p["name"], str), UnknownType(), self._array(p["default"]) if "default" in p else None
            )
            for p in each(entry["inputs"], dict)
        ]
        values: list[Value] = [*parameters, *map(self._constant, each(entry["constants"], dict))]
        nodes = []
        for item in each(entry["nodes"], dict):
            nodes.append(self._node(item, values))
            values += nodes[-1].outputs
        outputs = each(entry["outputs"], dict)
        return Graph(
            expect(entry["name"], str),
            parameters,
            nodes,
            [pick(values, output["value"], "value") for output in outputs],
            tuple(expect(output["name"], str) for output in outputs),
        )

    def _node(self, entry: Mapping[str, Any], values: Sequence[Value]) -> Node:
        callee: Operator | Graph
        callee = (
            pick(self._graphs, entry["call"], "graph")
            if "call" in entry
            else _operator(expect(entry["op"], str))
        )
        inputs = tuple(None if k is None else pick(values, k, "value") for k in expect(entry["inputs"], list))
        given: dict[str, Any] = expect(entry.get("attributes", {}), dict)
        attributes = {
            vocabulary.ATTRIBUTES.get(name, name): self._value(item) for name, item in given.items()
        }
        if callee is PYTHON:
            attributes = {"call": pick(self._functions, entry["function"], "function")}
        if (isinstance(callee, Graph) or callee is AFTER) and None in inputs:
            raise ValueError(f"node {entry['name']!r} omits an input")
        origin = Origin(expect(entry.get("origin", callee.name), str), expect(entry["name"], str))
        node = Node(callee, inputs, attributes, origin)
        node.outputs = tuple(Result(name, UnknownType(), node) for name in each(entry["outputs"], str))
        if isinstance(callee, Graph) and len(node.outputs) > len(callee.outputs):
            raise ValueError(f"node {origin.name!r} takes more outputs than graph {callee.name!r} gives")
        return node

    def _constant(self, entry: Mapping[str, Any]) -> Constant:
        name, data = expect(entry["name"], str), expect(entry["value"], dict)
        if "items" not in data:
            return Constant.of(self._array(data), name)
        type_ = decode_type(data["type"])
        if data["items"] is None:
            return Constant(name, expect(type_, OptionalType), None)
        items = list(map(self._array, expect(data["items"], list)))
        return Constant.of(items, name) if items else Constant(name, expect(type_, SequenceType), items)

    def _array(self, item: Any) -> Array:
        return expect(self._value(item), np.ndarray)

    def _value(self, item: Any) -> Any:
        match item:
            case list():
                return tuple(map(self._value, item))
            case {"tensor": number}:
                return self.tensor(number)
            case {"strings": texts, "shape": shape}:
                array = np.array(each(texts, str), STRING).reshape(read_shape(shape))
                array.flags.writeable = False
                return array
            case {"float": "nan" | "inf" | "-inf" as text}:
                return float(text)
            case {"graph": number}:
                return pick(self._graphs, number, "graph")
            case {"dtype": code}:
                return read_dtype(code)
            case {"type": type_}:
                return decode_type(type_)
            case dict():
                raise ValueError(f"there is no kind of value with the keys {list(item)[:4]}")
        return item
