"""Reads an ONNX model as a source graph, in the operators of the newest opset.

Only the declared types of the model's inputs, and the ranks of a Loop's counter and condition, are
believed. Attributes become numbers, strings, arrays, types, graphs and tuples of those.
"""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from attrs import Factory, define, evolve

from graph.errors import ModelError
from graph.ir import Constant, Graph, Node, Origin, Parameter, Result, Value
from graph.limits import DEFAULTS, Limits, within_means
from graph.onnx.files import parse_model
from graph.onnx.opsets import Draft, upgrade
from graph.onnx.order import captured_names, graphs_in, in_running_order
from graph.onnx.schemas import signature
from graph.onnx.tensors import TensorReader, frozen, read_type, text_of
from graph.ops.generators import constant_data
from graph.registry import operator
from graph.types import INT64, UnknownType

Attributes = Mapping[str, onnx.AttributeProto]
Names = dict[str, Value | None]  # None stands for an omitted input of a function
Functions = Mapping[tuple[str, str, str], onnx.FunctionProto]
Body = onnx.GraphProto | onnx.FunctionProto


@within_means()
def read_onnx(source: str | os.PathLike[str] | bytes | onnx.ModelProto, limits: Limits = DEFAULTS) -> Graph:
    """The graph of a model, given as a path, as the bytes of a file or as a parsed message."""
    path = Path(source).absolute() if isinstance(source, str | os.PathLike) else None
    model, size = parse_model(source)
    if not model.HasField("graph"):
        raise ModelError(f"{path or 'the data'} is no ONNX model: it holds no graph")
    functions = {(_domain(f.domain), f.name, f.overload): f for f in model.functions}
    _require_distinct(
        "function", (f"{f.domain}::{f.name}{f.overload and ':'}{f.overload}" for f in model.functions)
    )
    main: Body = model.graph
    limits.check_structure(main, lambda body: (len(body.node), _bodies(body, functions)))
    reader = Reader(read_opsets(model.opset_import), TensorReader(path, size, limits), functions)
    graph = reader.main_graph(model.graph, overridable=not 0 < model.ir_version < 4)
    if functions:  # a graph that is passed to one may be used any number of times
        limits.check_graph(graph)
    graph.metadata = {
        **{name: text_of(getattr(model, name)) for name in ("producer_name", "producer_version", "domain")},
        "doc_string": text_of(model.doc_string),
        "graph_doc_string": text_of(model.graph.doc_string),
        "model_version": model.model_version,
        "ir_version": model.ir_version,
        "opsets": reader.opsets,
        "properties": {text_of(entry.key): text_of(entry.value) for entry in model.metadata_props},
        "output_types": tuple(read_type(value.type, value.name) for value in model.graph.output),
        "external_files": tuple(reader.tensors.files),
    }
    return graph


def _bodies(body: Body, functions: Functions) -> Iterator[tuple[Body, str]]:
    """What the nodes hold or call, each with its operator."""
    for node in body.node:
        yield from ((graph, node.op_type) for graph in graphs_in(node.attribute))
        if functions and (callee := functions.get((_domain(node.domain), node.op_type, node.overload))):
            yield callee, ""
            yield from ((graph, "") for graph in graphs_in(callee.attribute_proto))


def _refers_to_attributes(attributes: Iterable[onnx.AttributeProto]) -> bool:
    inner = [item for graph in graphs_in(attributes) for node in graph.node for item in node.attribute]
    return bool(inner) and (any(item.ref_attr_name for item in inner) or _refers_to_attributes(inner))


def _require_distinct(kind: str, names: Iterable[str]) -> None:
    for name, count in Counter(names).items():
        if name and count > 1:
            raise ModelError(f"the {kind} {name!r} is defined twice")


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else text_of(name)


def read_opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    opsets = {_domain(entry.domain): entry.version for entry in imports}
    if opsets.get("", 0) > (newest := onnx.defs.onnx_opset_version()):
        raise ModelError(f"the model uses opset {opsets['']}, and the newest supported is {newest}")
    return opsets


def _define(names: Names, name: str, value: Value) -> None:
    if name and names.setdefault(name, value) is not value:
        raise ModelError(f"the value {name!r} is defined twice")


def _find(names: Names, name: str) -> Value | None:
    if name and name not in names:
        raise ModelError(f"nothing defines the value {name!r}")
    return names.get(name)


@define
class Reader:
    """Reads graphs under one set of opsets. In a function's body, `arguments` are the call's attributes."""

    opsets: dict[str, int]
    tensors: TensorReader = Factory(TensorReader)
    functions: Functions = Factory(dict)
    arguments: Attributes = Factory(dict)
    depth: int = 0
    instances: dict[object, Graph] = Factory(dict)

    def main_graph(self, proto: onnx.GraphProto, *, overridable: bool) -> Graph:
        """Early IR versions listed every initializer as an input, so theirs are not `overridable`."""
        constants = self._initializers(proto)
        names: Names = {}
        parameters = []
        for value in proto.input:
            if overridable or value.name not in constants:
                default = constants.pop(value.name).data if value.name in constants else None
                parameters.append(Parameter(value.name, read_type(value.type, value.name), default))
                _define(names, value.name, parameters[-1])
        if not proto.output:
            raise ModelError("the graph has no outputs")
        outputs = [value.name for value in proto.output]
        return self._graph(proto.name, parameters, proto.node, outputs, {**names, **constants})

    def function(self, proto: onnx.FunctionProto, given: Sequence[bool], attributes: Attributes) -> Graph:
        """A function's body for one call. Its parameters are the inputs that are `given`."""
        self.tensors.limits.check_depth(self.depth + 1)
        _require_distinct("input", proto.input)
        if len(given) > len(proto.input):
            raise ModelError(f"function {proto.name!r} takes {len(proto.input)} inputs, not {len(given)}")
        arguments = {**{default.name: default for default in proto.attribute_proto}, **attributes}
        if _refers_to_attributes(arguments.values()):
            raise ModelError(f"a graph that is passed to function {proto.name!r} cannot refer to attributes")
        opsets = {**self.opsets, **read_opsets(proto.opset_import)}
        inner = evolve(self, opsets=opsets, arguments=arguments, depth=self.depth + 1)
        present = [name for name, is_given in zip(proto.input, given, strict=False) if is_given]
        parameters = [Parameter(name, UnknownType()) for name in present]
        names: Names = {**dict.fromkeys(proto.input), **{value.name: value for value in parameters}}
        return inner._graph(proto.name, parameters, proto.node, proto.output, names)

    def _initializers(self, proto: onnx.GraphProto) -> dict[str, Constant]:
        sparse = (tensor.values for tensor in proto.sparse_initializer)
        _require_distinct("initializer", (tensor.name for tensor in (*proto.initializer, *sparse)))
        _require_distinct("input", (value.name for value in proto.input))
        arrays = {tensor.name: self.tensors.dense(tensor) for tensor in proto.initializer}
        arrays |= {tensor.values.name: self.tensors.sparse(tensor) for tensor in proto.sparse_initializer}
        return {name: Constant.of(array, name) for name, array in arrays.items()}

    def _subgraph(self, proto: onnx.GraphProto, outer: Names) -> Graph:
        constants = self._initializers(proto)
        own = [Parameter(value.name, UnknownType()) for value in proto.input if value.name not in constants]
        captured = [Parameter(name, UnknownType()) for name in _variables(outer)]
        names: Names = {**outer, **{value.name: value for value in (*captured, *own)}, **constants}
        for node in proto.node:
            for name in outer.keys() & node.output:  # a sibling's capture, which this graph shadows
                names.pop(name, None)
        return self._graph(proto.name, own + captured, proto.node, [v.name for v in proto.output], names)

    def _graph(
        self,
        name: str,
        parameters: Sequence[Parameter],
        protos: Sequence[onnx.NodeProto],
        output_names: Sequence[str],
        names: Names,
    ) -> Graph:
        nodes: list[Node] = []
        for proto in in_running_order(protos):
            origin = Origin(text_of(proto.op_type), text_of(proto.name or next(iter(proto.output), "")))
            try:
                self._node(proto, origin, names, nodes)
            except ModelError as error:
                if self.depth > 2:  # only the outer calls are named, since there may be dozens
                    raise
                raise ModelError(f"{origin}: {error}") from error
        outputs = [value for output in output_names if (value := _find(names, output)) is not None]
        if len(outputs) < len(output_names):
            raise ModelError(f"an output of graph {name!r} has no value")
        return Graph(text_of(name), parameters, nodes, outputs, tuple(output_names))

    def _node(self, proto: onnx.NodeProto, origin: Origin, names: Names, nodes: list[Node]) -> None:
        domain, op = _domain(proto.domain), origin.operator
        inputs = [_find(names, name) for name in proto.input]
        outputs = list(proto.output)
        given = self._given_attributes(proto)
        function = self.functions.get((domain, op, proto.overload))
        if function is not None:
            node = Node(self._callee(function, inputs, given), tuple(v for v in inputs if v), {}, origin)
        else:
            if not domain and domain not in self.opsets:
                raise ModelError("the model does not say which opset it uses")
            known = signature(domain, op, self.opsets[domain]) if domain in self.opsets else None
            if known is not None:
                known.check(inputs, len(outputs), given)
            while inputs and inputs[-1] is None and op != "Loop":
                inputs.pop()
            while len(outputs) > 1 and not outputs[-1] and op not in ("Split", "Scan"):
                outputs.pop()
            outer = {name: _find(names, name) for name in captured_names(proto)}
            attributes = {name: self._attribute(attribute, outer) for name, attribute in given.items()}
            if (domain, op) == ("", "Constant"):
                _define(names, outputs[0], Constant.of(frozen(constant_data(attributes)), outputs[0]))
                return
            if (domain, op) == ("", "Loop"):
                attributes["body"] = _taking_scalars(attributes["body"], given["body"].g, origin)
            if captures := _variables(outer):
                inputs += [outer[name] for name in captures]
                attributes["captures"] = len(captures)
            draft = Draft(
                f"{domain}::{op}" if domain else op, inputs, attributes, len(outputs), origin, nodes
            )
            if known is not None:
                upgrade(draft, known.since)
            elif not domain and op[:1].islower():
                raise ModelError(
                    "ONNX has no such operator"
                )  # and it must not reach a primitive of that name
            node = Node(operator(draft.op), tuple(draft.inputs), draft.attributes, origin)
        node.outputs = tuple(Result(name, UnknownType(), node) for name in outputs)
        nodes.append(node)
        for result in node.outputs:
            _define(names, result.name, result)

    def _callee(
        self, function: onnx.FunctionProto, inputs: Sequence[Value | None], given: Attributes
    ) -> Graph:
        present = tuple(value is not None for value in inputs)
        settings = tuple((name, attribute.SerializeToString()) for name, attribute in given.items())
        key = function.domain, function.name, function.overload, present, settings
        if key not in self.instances:
            self.instances[key] = self.function(function, present, given)
        return self.instances[key]

    def _given_attributes(self, proto: onnx.NodeProto) -> Attributes:
        """The attributes of a node, with references to those of the enclosing call followed."""
        if len(proto.attribute) > 1:
            _require_distinct("attribute", (attribute.name for attribute in proto.attribute))
        given = {}
        for attribute in proto.attribute:
            if not attribute.ref_attr_name:
                given[attribute.name] = attribute
            elif (argument := self.arguments.get(attribute.ref_attr_name)) is not None:
                given[attribute.name] = argument
        return given

    def _attribute(self, proto: onnx.AttributeProto, outer: Names) -> Any:
        def convert(item: Any) -> Any:
            match item:
                case bytes():
                    return text_of(item)
                case onnx.TensorProto():
                    return self.tensors.dense(item)
                case onnx.SparseTensorProto():
                    return self.tensors.sparse(item)
                case onnx.GraphProto():
                    return self._subgraph(item, outer)
                case onnx.TypeProto():
                    return read_type(item, proto.name)
            return item

        if proto.type == onnx.AttributeProto.UNDEFINED:
            raise ModelError(f"attribute {proto.name!r} has no type")
        if proto.ref_attr_name:
            raise ModelError(f"the default of attribute {proto.name!r} refers to another")
        value = onnx.helper.get_attribute_value(proto)
        return tuple(map(convert, value)) if isinstance(value, list) else convert(value)


def _taking_scalars(body: Graph, proto: onnx.GraphProto, origin: Origin) -> Graph:
    """A loop passes its counter and its condition as scalars, which a body may declare as vectors."""
    declared = zip(proto.input[:2], body.parameters, strict=False)
    vectors = [k for k, (value, _) in enumerate(declared) if len(value.type.tensor_type.shape.dim) == 1]
    if not vectors:
        return body
    parameters = [Parameter(value.name, UnknownType()) for value in body.parameters]
    draft = Draft("", list(parameters), {}, len(body.outputs), origin, [])
    for k in vectors:
        draft.inputs[k] = draft.before("Reshape", parameters[k], Constant.of(frozen(np.ones(1, INT64))))
    call = Node(body, tuple(draft.inputs), {}, origin)
    call.outputs = tuple(Result(value.name, UnknownType(), call) for value in body.outputs)
    return Graph(body.name, parameters, [*draft.nodes, call], call.outputs)


def _variables(outer: Names) -> list[str]:
    """The captured names that must be passed. A subgraph refers to constants directly."""
    return [name for name, value in outer.items() if value is not None and not isinstance(value, Constant)]
