"""Reads the function body that ONNX publishes for an operator."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import onnx
from onnx import defs, helper

from graph.dims import symbols_in
from graph.dtypes import code_of
from graph.errors import ModelError, NeedsValue
from graph.ir import Graph
from graph.onnx.reader import Reader
from graph.types import TensorType, Type


def standard_body(
    name: str, types: Sequence[Type | None], outputs: int, attributes: Mapping[str, Any]
) -> Graph:
    """The newest body of an operator. Its parameters are the operands whose type is not None."""
    domain, _, op = name.rpartition("::")
    schema = defs.get_schema(op, domain)
    inputs = [f"input{k}" if type_ is not None else "" for k, type_ in enumerate(types)]
    node = helper.make_node(op, inputs, [f"output{k}" for k in range(outputs)], domain=domain)
    for key, value in attributes.items():
        if key not in schema.attributes or isinstance(value, Graph):
            raise ModelError(f"attribute {key!r} is not supported")
        kind: Any = schema.attributes[key].type
        given = float(value) if kind == defs.OpSchema.AttrType.FLOAT else value
        node.attribute.append(helper.make_attribute(key, given, attr_type=int(kind)))
    body = _read(node.SerializeToString(), tuple(_type_proto(type_).SerializeToString() for type_ in types))
    if body is not None:
        return body
    if any(isinstance(type_, TensorType) and symbols_in(type_.shape) for type_ in types):
        raise NeedsValue  # some bodies exist only for literal sizes
    raise ModelError("ONNX does not define it for these attributes and inputs")


def _type_proto(type_: Type | None) -> onnx.TypeProto:
    if not isinstance(type_, TensorType):
        return onnx.TypeProto()
    sizes = [size if isinstance(size, int) else None for size in type_.shape]
    return helper.make_tensor_type_proto(code_of(type_.dtype), sizes)


@lru_cache(maxsize=64)
def _read(call: bytes, types: tuple[bytes, ...]) -> Graph | None:
    node = onnx.NodeProto.FromString(call)
    schema: Any = defs.get_schema(node.op_type, node.domain)
    if schema.has_function:
        function = schema.function_body
    else:
        try:
            function = onnx.FunctionProto.FromString(schema.get_context_dependent_function(call, types))
        except RuntimeError as error:
            raise ModelError(str(error)) from error
    if not function.node:
        return None
    del function.output[len(node.output) :]
    defaults = {
        name: item.default_value for name, item in schema.attributes.items() if item.default_value.type
    }
    attributes = {**defaults, **{attribute.name: attribute for attribute in node.attribute}}
    return Reader({"": defs.onnx_opset_version()}).function(
        function, [bool(name) for name in node.input], attributes
    )
