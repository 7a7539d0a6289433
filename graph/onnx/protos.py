"""Turns types and attributes into ONNX's messages, and finds the opset that a node needs."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import defs, helper, numpy_helper

from graph.dims import Symbol
from graph.dtypes import code_of
from graph.errors import ModelError
from graph.types import DType, OptionalType, SequenceType, TensorType, Type, UnknownType


def type_proto(type_: Type, named: Collection[Symbol] = ()) -> onnx.TypeProto:
    """Only literal sizes and the `named` symbols are written."""
    if isinstance(type_, OptionalType):
        return helper.make_optional_type_proto(type_proto(type_.content, named))
    if isinstance(type_, SequenceType):
        return helper.make_sequence_type_proto(type_proto(UnknownType(type_.dtype)))
    if isinstance(type_, TensorType):
        sizes = [
            size if isinstance(size, int) else str(size) if size in named else None for size in type_.shape
        ]
        return helper.make_tensor_type_proto(code_of(type_.dtype), sizes)
    return (
        onnx.TypeProto() if type_.dtype is None else helper.make_tensor_type_proto(code_of(type_.dtype), None)
    )


def attribute_proto(domain: str, op: str, name: str, value: Any) -> onnx.AttributeProto:
    """The schema tells what Python's values do not: that 1 is a float, or what an empty list holds."""
    declared: Any = defs.get_schema(op, domain).attributes.get(name) if defs.has(op, domain) else None
    kind = None if declared is None else declared.type.value
    if isinstance(value, np.dtype | type):
        value = code_of(np.dtype(value))
    elif isinstance(value, np.ndarray):
        value = numpy_helper.from_array(value)
    elif isinstance(value, Type):
        value = type_proto(value)
    elif kind == onnx.AttributeProto.FLOAT:
        value = float(value)
    try:
        return helper.make_attribute(name, value, attr_type=kind)
    except (TypeError, ValueError) as error:
        raise ModelError(f"cannot write attribute {name!r}: {error}") from error


def _accepts(schema: defs.OpSchema, node: onnx.NodeProto, dtypes: Sequence[DType | None]) -> bool:
    if schema.deprecated or len(node.input) > schema.max_input or len(node.output) > schema.max_output:
        return False
    for formal, dtype in zip(schema.inputs, dtypes, strict=False):
        if dtype is not None:
            name = onnx.TensorProto.DataType.Name(code_of(dtype)).lower()
            if not any(f"({name})" in allowed for allowed in formal.types):
                return False
    return all(attribute.name in schema.attributes for attribute in node.attribute)


def first_opset(node: onnx.NodeProto, dtypes: Sequence[DType | None], oldest: int) -> int:
    """The first opset from `oldest` on that has the operator, with these attributes and input dtypes."""
    if not defs.has(node.op_type, node.domain):
        return oldest
    newest = max(oldest, defs.get_schema(node.op_type, node.domain).since_version)
    for opset in range(oldest, newest + 1):
        exists = defs.has(node.op_type, opset, node.domain)
        if exists and _accepts(defs.get_schema(node.op_type, opset, node.domain), node, dtypes):
            return opset
    given = ", ".join("?" if dtype is None else dtype.name for dtype in dtypes)
    raise ModelError(f"no opset has {node.op_type} with these attributes and inputs of {given}")
