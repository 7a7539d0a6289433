"""Gears: one copy of a graph for each listed set of input shapes, chosen by the sizes of a run."""

import hashlib
from collections.abc import Sequence
from functools import partial

import numpy as np

from graph import dims
from graph.dims import Dim
from graph.errors import ModelError, ShapeError
from graph.ir import Constant, Graph, Result, Value
from graph.primitives.control import trace_case
from graph.registry import composite
from graph.tracer import Tracer
from graph.types import TensorType
from graph.var import Var


@composite("Gears")
def gears(
    b: Tracer, *operands: Var, body: Graph, axes: Sequence[tuple[int, int]], sizes: Sequence[tuple[int, ...]]
) -> list[Var]:
    """Each of `sizes` is a gear, with an entry for each (operand, axis) of `axes`."""
    given = tuple(operands[k].shape[axis] for k, axis in axes)
    matches = [dims.minimum(*map(dims.equal, given, gear)) for gear in sizes]
    listed = ", ".join(str(list(gear)) for gear in sizes)
    b.require(sum(matches), f"the open sizes are {{}}, but the gears are {listed}", given)
    made: list[list[Var]] = []
    used = b.usage.nodes, b.usage.folded_bytes

    def branch(gear: tuple[int, ...]) -> list[Var]:
        b.usage.nodes, b.usage.folded_bytes = used  # the limits are for each gear
        fixed = list(operands)
        for k in {k for k, _ in axes}:
            literal = {axis: size for (owner, axis), size in zip(axes, gear, strict=True) if owner == k}
            shape = tuple(literal.get(axis, size) for axis, size in enumerate(operands[k].shape))
            fixed[k] = operands[k].reshape(shape)
        try:
            made.append(b.inline(body, fixed))
        except ShapeError as error:
            if b.assumed:
                raise
            raise ModelError(f"the model cannot run in gear {list(gear)}: {error}") from error
        return made[-1]

    def with_given_sizes(y: Var, *in_gears: Var) -> Var:
        """An axis that has an input's size in every gear gets that input's symbol back."""
        if not isinstance(y.type, TensorType) or len(in_gears) < len(sizes):
            return y
        known: dict[tuple[Dim, ...], Dim] = dict(zip(zip(*sizes, strict=True), given, strict=True))
        columns = zip(*(each.shape for each in in_gears), strict=True)
        return y.reshape([known.get(column, size) for column, size in zip(columns, y.shape, strict=True)])

    index = b.tensor_of(sum(k * match for k, match in enumerate(matches)))
    results = trace_case(b, index, [partial(branch, gear) for gear in sizes])
    _share_constants([y.value for y in results])
    return list(map(with_given_sizes, results, *made))


def _share_constants(results: Sequence[Value]) -> None:
    """Each gear folded its own copy of the weights. One constant for equal ones is packed and stored once."""
    first: dict[object, Value] = {}

    def shared(value: Value | None) -> Value | None:
        if (
            not isinstance(value, Constant)
            or not isinstance(value.data, np.ndarray)
            or value.data.dtype.hasobject
        ):
            return value
        return first.setdefault((value.type, hashlib.sha256(value.data.tobytes()).digest()), value)

    for case in {value.node for value in results if isinstance(value, Result)}:
        for node in (node for graph in case.subgraphs for node in graph.walk()):
            node.inputs = tuple(map(shared, node.inputs))
