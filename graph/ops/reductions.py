"""Reductions, running totals, and the positions of extremes."""

from collections.abc import Callable, Sequence

import numpy as np

from graph import dims
from graph.dims import Dim
from graph.ops.common import (
    distinct_axes,
    flip,
    in_float32,
    ints_of,
    mean,
    move_axis,
    pad_or_crop,
    positions,
    reduce,
    replaced,
    size_of,
    take,
)
from graph.registry import composite
from graph.tracer import Tracer
from graph.types import FLOAT64, is_float
from graph.var import Var

Reduction = Callable[[Var, Sequence[int]], Var]


def _define(name: str, function: Reduction, *, needs_floats: bool = False) -> None:
    @composite(name)
    @in_float32
    def expand(
        b: Tracer, x: Var, axes: Var | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Var:
        chosen = [] if axes is None or axes.size == 0 else distinct_axes(ints_of(b, axes), x.rank)
        if not chosen and not noop_with_empty_axes:
            chosen = list(range(x.rank))
        y = function(x.astype(FLOAT64) if needs_floats and not is_float(x.dtype) else x, chosen)
        y = y.astype(x.dtype)
        return y if keepdims else y.reshape([size for k, size in enumerate(y.shape) if k not in chosen])


def _log_sum_exp(x: Var, axes: Sequence[int]) -> Var:
    peak = reduce(x, "max", axes)
    shift = x.apply("where", abs(peak) < np.inf, peak, 0)
    return x.apply("log", reduce(x.apply("exp", x - shift), "sum", axes)) + shift


_define("ReduceSum", lambda x, axes: reduce(x, "sum", axes))
_define("ReduceProd", lambda x, axes: reduce(x, "prod", axes))
_define("ReduceMax", lambda x, axes: reduce(x, "max", axes))
_define("ReduceMin", lambda x, axes: reduce(x, "min", axes))
_define("ReduceSumSquare", lambda x, axes: reduce(x * x, "sum", axes))
_define("ReduceL1", lambda x, axes: reduce(abs(x), "sum", axes))
_define("ReduceMean", mean, needs_floats=True)
_define("ReduceL2", lambda x, axes: x.apply("sqrt", reduce(x * x, "sum", axes)), needs_floats=True)
_define("ReduceLogSum", lambda x, axes: x.apply("log", reduce(x, "sum", axes)), needs_floats=True)
_define("ReduceLogSumExp", _log_sum_exp, needs_floats=True)


def _define_position(name: str, kind: str) -> None:
    @composite(name)
    @in_float32
    def expand(b: Tracer, x: Var, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Var:
        """As in NumPy, NaN beats every number."""
        axis = x.axis(axis)
        filled = dims.at_least(x.shape[axis], 1) + dims.equal(dims.product(replaced(x.shape, axis)), 0)
        b.require(filled, "an empty axis has no extreme")
        hits = x == reduce(x, kind, [axis])
        if is_float(x.dtype):
            hits |= x != x
        order, otherwise = ("max", 0) if select_last_index else ("min", dims.MAX_SIZE)
        found = reduce(b.op.where(hits, positions(b, x.shape, axis), otherwise), order, [axis])
        return found if keepdims else found.reshape(replaced(x.shape, axis))


_define_position("ArgMax", "max")
_define_position("ArgMin", "min")


def _define_running(name: str, kind: str, start: int) -> None:
    @composite(name)
    @in_float32
    def expand(b: Tracer, x: Var, axis: Var, *, exclusive: int = 0, reverse: int = 0) -> Var:
        k = x.axis(ints_of(b, axis.reshape(()))[0])
        y = b.op.accumulate(flip(x, k) if reverse else x, kind=kind, axis=k)
        if exclusive:
            none: list[Dim] = [0] * x.rank
            y = take(pad_or_crop(b, y, replaced(none, k, 1), none, start), k, 0, x.shape[k])
        return flip(y, k) if reverse else y


_define_running("CumSum", "sum", 0)
_define_running("CumProd", "prod", 1)


@composite("TopK")
def top_k(b: Tracer, x: Var, k: Var, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Var]:
    found = b.op.top(move_axis(x, axis, -1), count=size_of(b, k), largest=bool(largest))
    indices = move_axis(found, -1, axis)
    return [b.op.GatherElements(x, indices, axis=axis), indices]
