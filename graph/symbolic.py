"""Computes small integer tensors as dimensions, so that exporters' shape arithmetic dissolves."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from functools import reduce
from typing import TYPE_CHECKING, Any

import numpy as np

from graph import dims
from graph.dims import Dim
from graph.registry import Primitive
from graph.types import BOOL, INT32, INT64, Array, TensorType, Type
from graph.var import Var

if TYPE_CHECKING:
    from graph.tracer import Tracer

MAX_ELEMENTS = 64
_DTYPES = (INT64, INT32, BOOL)
_MOVEMENT = ("reshape", "transpose", "expand", "slice", "concat")
_ARITHMETIC: dict[str, Callable[..., Dim]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "abs": lambda a: dims.maximum(a, -a),
    "div": dims.floordiv,
    "mod": operator.mod,
    "minimum": dims.minimum,
    "maximum": dims.maximum,
    "equal": dims.equal,
    "less": lambda a, b: dims.at_least(b, a + 1),
    "less_equal": lambda a, b: dims.at_least(b, a),
    "where": dims.select,
}
_LOGIC: dict[str, Callable[..., Dim]] = {"and": dims.minimum, "or": dims.maximum, "not": lambda a: 1 - a}
_REDUCERS = {"sum": "add", "prod": "mul", "min": "minimum", "max": "maximum"}


def _is_small(type_: Type) -> bool:
    if not isinstance(type_, TensorType) or type_.dtype not in _DTYPES:
        return False
    return all(
        isinstance(size, int) and size <= MAX_ELEMENTS for size in (*type_.shape, dims.product(type_.shape))
    )


def _elements(var: Var | None) -> Array | None:
    if var is None or not _is_small(var.type):
        return None
    flat = var.tensor_type.elements if var.known is None else [int(item) for item in var.known.flat]
    return None if flat is None else np.array(flat, object).reshape(dims.evaluate(var.shape, {}))


def compute(
    b: Tracer, op: Primitive, operands: list[Var], attributes: dict[str, Any], result: Type
) -> Var | None:
    """The result as a tensor of dimensions, if the operands are such tensors."""
    if not operands or not isinstance(result, TensorType) or not _is_small(result):
        return None
    arrays = [array for array in map(_elements, operands) if array is not None]
    if len(arrays) < len(operands) or dims.symbols_in(list(attributes.values())):
        return None
    if any(map(dims.is_unwieldy, _factors(op, arrays, attributes))):
        return None
    computed = _dispatch(b, op, operands, arrays, attributes, result)
    if computed is None:
        return None
    elements = tuple(np.asarray(computed, object).flat)
    # Dimensions do not wrap around as integers do, so they stand in only while they stay in range.
    if any(abs(scale) > 2**31 and monomial for dim in elements for monomial, scale in dims.terms_of(dim)):
        return None
    limit = 2**31 if result.dtype == INT32 else 2**63
    for dim in elements:
        if limit == 2**31 or isinstance(dim, int):
            if not (b.assume(dims.at_least(limit - 1, dim)) and b.assume(dims.at_least(dim, -limit))):
                return None
        elif abs(sum(scale for monomial, scale in dim.terms if not monomial)) > 2**62:
            return None
    return b.op.sizes(elements=elements, shape=result.shape, dtype=result.dtype)


def _factors(op: Primitive, arrays: list[Array], attributes: dict[str, Any]) -> Iterable[Iterable[Dim]]:
    """The groups of elements that it may multiply."""
    if op.name == "reduce" and attributes["kind"] == "prod":
        return [arrays[0].flat]
    if op.name in ("mul", "mod", "where"):
        return np.broadcast(*arrays)
    return ([element] for array in arrays for element in array.flat)


def _counts_up(b: Tracer, dim: Dim) -> bool:
    """Whether it can be relied on not to be negative, as a size less a little nearly never is."""
    low, high = dims.bounds(dim)
    return low >= 0 or (2 * high > -low and b.assume(dims.at_least(dim, 0)))


def _dispatch(
    b: Tracer,
    op: Primitive,
    operands: list[Var],
    arrays: list[Array],
    attributes: dict[str, Any],
    result: TensorType,
) -> Any:
    if op.name in _MOVEMENT:
        return op.kernel(*arrays, **attributes)
    if op.name == "index" and all(var.known is not None for var in operands[1:]):
        return op.kernel(arrays[0], *(var.known for var in operands[1:]))
    if op.name == "cast":
        return (
            np.frompyfunc(lambda a: 1 - dims.equal(a, 0), 1, 1)(arrays[0])
            if result.dtype == BOOL
            else arrays[0]
        )
    if op.name == "reduce" and arrays[0].size and dims.product(result.shape) == 1:
        return reduce(_ARITHMETIC[_REDUCERS[attributes["kind"]]], arrays[0].flat)
    if op.name in ("div", "mod"):
        # Dimensions round down, where `div` rounds toward zero.
        signed = [*arrays[1].flat, *(arrays[0].flat if op.name == "div" else ())]
        if not all(_counts_up(b, dim) for dim in signed):
            return None
        for divisor in arrays[1].flat:
            b.require(dims.at_least(divisor, 1), "integer division by zero")
    function = _ARITHMETIC.get(op.name) or (_LOGIC.get(op.name) if result.dtype == BOOL else None)
    return None if function is None else np.frompyfunc(function, len(arrays), 1)(*arrays)
