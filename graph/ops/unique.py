"""Unique. The host finds the distinct slices, and a gather fetches them."""

import math

import numpy as np

from graph.ops.common import move_axis
from graph.primitives.reduction import widened
from graph.registry import composite, primitive
from graph.tracer import Tracer
from graph.types import INT64, Array, TensorType
from graph.var import Var


def distinct_types(b: Tracer, x: Var, *, in_order: bool) -> tuple[TensorType, ...]:
    each = TensorType(INT64, (b.fresh(),))
    return each, TensorType(INT64, x.shape[:1]), each


@primitive("find_distinct", distinct_types)
def find_distinct(x: Array, *, in_order: bool) -> tuple[Array, Array, Array]:
    """The first position of each distinct slice, the number of each slice, and how often each occurs."""
    keys = widened(x)
    if x.ndim > 1:  # ranks stand in for the elements, since NumPy cannot compare rows of strings
        keys = np.unique(keys, return_inverse=True)[1].reshape(len(x), math.prod(x.shape[1:]))
    _, first, inverse, counts = np.unique(keys, True, True, True, 0 if x.ndim > 1 else None)
    order = np.arange(len(first)) if in_order else np.argsort(first)
    return first[order], np.argsort(order)[inverse.reshape(-1)], counts[order]


@composite("Unique")
def unique(b: Tracer, x: Var, *, axis: int | None = None, sorted: int = 1) -> tuple[Var, ...]:
    slices = x.reshape((x.size,)) if axis is None else move_axis(x, axis, 0)
    first, inverse, counts = b.apply("find_distinct", slices, in_order=bool(sorted))
    return move_axis(b.op.index(slices, first), 0, axis or 0), first, inverse, counts
