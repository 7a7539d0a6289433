"""Checks nodes against the signatures that ONNX publishes for each opset."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import onnx
from attrs import frozen
from onnx import defs

from graph.errors import ModelError


@frozen
class Signature:
    """`since` is the opset that last changed the operator."""

    since: int
    inputs: range
    outputs: range
    required_inputs: tuple[int, ...]
    attributes: Mapping[str, int]
    required_attributes: frozenset[str]

    def check(self, inputs: Sequence[object], outputs: int, given: Mapping[str, onnx.AttributeProto]) -> None:
        if len(inputs) not in self.inputs or outputs not in self.outputs:
            raise ModelError(f"it cannot have {len(inputs)} inputs and {outputs} outputs")
        for position in self.required_inputs:
            if inputs[position] is None:
                raise ModelError(f"input {position} is required")
        if missing := self.required_attributes.difference(given):
            raise ModelError(f"attribute {min(missing)!r} is required")
        for name, attribute in given.items():
            if name not in self.attributes:
                raise ModelError(f"it has no attribute {name!r} in this opset")
            if attribute.type != self.attributes[name]:
                wanted, found = map(
                    onnx.AttributeProto.AttributeType.Name, (self.attributes[name], attribute.type)
                )
                raise ModelError(f"attribute {name!r} must be {wanted}, not {found}")


@cache
def signature(domain: str, op: str, opset: int) -> Signature | None:
    """None for an operator that ONNX does not know."""
    if not defs.has(op, domain):
        return None
    if op == "LayerNormalization":  # ONNX Runtime's optimiser wrote it into models before it was standard
        opset = max(opset, 17)
    if not 0 < opset < 2**31 or not defs.has(op, opset, domain):
        raise ModelError(f"it does not exist in opset {opset}")
    schema: Any = defs.get_schema(op, opset, domain)
    single = defs.OpSchema.FormalParameterOption.Single
    return Signature(
        schema.since_version,
        range(schema.min_input, schema.max_input + 1),
        range(schema.min_output, schema.max_output + 1),
        tuple(k for k, formal in enumerate(schema.inputs) if formal.option == single),
        {name: int(attribute.type) for name, attribute in schema.attributes.items()},
        frozenset(name for name, attribute in schema.attributes.items() if attribute.required),
    )
