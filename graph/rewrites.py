"""Peephole rewrites on primitives. Each gives a value equal to the application's, or None to decline."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from graph import dims
from graph.dims import Shape
from graph.ir import Node, Result
from graph.types import DType, TensorType, Type, is_float
from graph.var import Var

Rule = Callable[..., Var | None]
RULES: defaultdict[str, list[Rule]] = defaultdict(list)


def rule(*ops: str) -> Callable[[Rule], Rule]:
    """Registers `function(out, *operands, **attributes)`, where `out` is the result's type."""

    def declare(function: Rule) -> Rule:
        for op in ops:
            RULES[op].append(function)
        return function

    return declare


def names() -> list[str]:
    return sorted({function.__name__ for functions in RULES.values() for function in functions})


def simplify(
    op: str, operands: list[Var], attributes: dict[str, Any], out: Type, without: Collection[str]
) -> tuple[str, Var] | None:
    """The name of the first rule that applies, and its result."""
    for function in RULES.get(op, ()):
        if (
            function.__name__ not in without
            and (result := function(out, *operands, **attributes)) is not None
        ):
            return function.__name__, result
    return None


def producer(var: Var, op: str) -> tuple[Node, list[Var]] | None:
    """The node behind a value and its operands, if it applies `op`."""
    if isinstance(var.value, Result) and (node := var.value.node).op == op:
        return node, [Var(var.builder, value) for value in node.inputs if value is not None]
    return None


def _is_filled_with(var: Var, number: float) -> bool:
    return var.known is not None and var.known.size == 1 and bool(var.known == number)


@rule("reshape", "expand")
def drop_idle_shape_change(out: TensorType, x: Var, *, shape: Shape) -> Var | None:
    return x if out.shape == x.shape else None


@rule("reshape")
def merge_reshapes(out: TensorType, x: Var, *, shape: Shape) -> Var | None:
    inner = producer(x, "reshape")
    return inner[1][0].reshape(shape) if inner else None


@rule("reshape")
def transpose_without_flattening(out: TensorType, x: Var, *, shape: Shape) -> Var | None:
    """PyTorch's exporter flattens batch and heads to swap the last axes of the keys, which costs a copy."""
    swap = producer(x, "transpose")
    flatten = producer(swap[1][0], "reshape") if swap else None
    if swap is None or flatten is None or swap[0].attributes["perm"] != _last_two_swapped(x.rank):
        return None
    (flat,), (source,) = swap[1], flatten[1]
    if source.shape[-2:] != flat.shape[-2:] or shape != (*source.shape[:-2], *x.shape[-2:]):
        return None
    return source.transpose(_last_two_swapped(source.rank))


def _last_two_swapped(rank: int) -> tuple[int, ...]:
    return (*range(rank - 2), rank - 1, rank - 2)


@rule("transpose")
def merge_transposes(out: TensorType, x: Var, *, perm: tuple[int, ...]) -> Var | None:
    if perm == tuple(range(x.rank)):
        return x
    inner = producer(x, "transpose")
    return inner[1][0].transpose([inner[0].attributes["perm"][axis] for axis in perm]) if inner else None


@rule("slice")
def drop_whole_slice(out: TensorType, x: Var, *, starts: Shape, steps: Shape, sizes: Shape) -> Var | None:
    return x if sizes == x.shape and set(starts) <= {0} and set(steps) <= {1} else None


@rule("slice")
def multiply_only_last_row(
    out: TensorType, x: Var, *, starts: Shape, steps: Shape, sizes: Shape
) -> Var | None:
    """As a decoder's logits are used. Other rows stay, since a model that takes one tends to take all."""
    inner = producer(x, "matmul")
    if inner is None or isinstance(x.shape[-2], int) or sizes != (*x.shape[:-2], 1, x.shape[-1]):
        return None
    if starts != (*[0] * (x.rank - 2), x.shape[-2] - 1, 0) or set(steps) != {1}:
        return None
    left, right = inner[1]
    shape = (*left.shape[:-2], 1, left.shape[-1])
    row = x.apply("slice", left, starts=starts[-left.rank :], steps=steps[-left.rank :], sizes=shape)
    return x.apply("matmul", row, right)


@rule("pad")
def drop_idle_pad(
    out: TensorType, x: Var, fill: Var, *, before: Shape, after: Shape, mode: str
) -> Var | None:
    return x if {*before, *after} <= {0} else None


@rule("concat")
def drop_empty_parts(out: TensorType, *parts: Var, axis: int) -> Var | None:
    kept = [part for part in parts if part.shape[axis] != 0] or [parts[0]]
    if len(kept) == 1:
        return kept[0]
    return kept[0].apply("concat", *kept, axis=axis) if len(kept) < len(parts) else None


@rule("cast")
def drop_idle_cast(out: TensorType, x: Var, *, dtype: DType) -> Var | None:
    return x if x.dtype == dtype else None


@rule("mul", "div", "pow")
def drop_unit_operand(out: TensorType, x: Var, y: Var) -> Var | None:
    return x if _is_filled_with(y, 1) and out.shape == x.shape else None


@rule("pow")
def multiply_out_small_power(out: TensorType, x: Var, y: Var) -> Var | None:
    if out.shape != x.shape or (is_float(x.dtype) and x.dtype.itemsize < 4):
        return None
    if _is_filled_with(y, 2):
        return x * x
    return x * x * x if _is_filled_with(y, 3) else None


@rule("index")
def slice_at_known_position(out: TensorType, x: Var, *indices: Var) -> Var | None:
    """A single position that is certain to be in range is a view."""
    if len(indices) > 1 or indices[0].known is None or indices[0].known.size != 1:
        return None
    position = int(np.asarray(indices[0].known).item())
    start = position + x.shape[0] if position < 0 else position
    if not dims.proves(dims.minimum(dims.at_least(start, 0), dims.at_least(x.shape[0], start + 1))):
        return None
    starts, sizes = (start, *[0] * (x.rank - 1)), (1, *x.shape[1:])
    return x.apply("slice", x, starts=starts, steps=(1,) * x.rank, sizes=sizes).reshape(out.shape)


@rule("matmul")
def gather_for_one_hot_product(out: TensorType, x: Var, y: Var) -> Var | None:
    """`(ids[..., None] == arange(n)) @ table` picks rows. An infinite entry would reach every row, as NaN."""
    cast = producer(x, "cast")
    equal = producer(cast[1][0], "equal") if cast else None
    if equal is None or y.known is None or y.rank != 2 or not is_float(y.dtype) or not y.known.size:
        return None
    for ids, labels in (equal[1], equal[1][::-1]):
        if labels.known is None or ids.dtype.kind != "i" or ids.shape != (*x.shape[:-1], 1):
            continue
        count = len(y.known)
        counts_up = labels.shape[-1:] == (count,) and np.array_equal(labels.known.flat, range(count))
        if counts_up and np.isfinite(y.known).all():
            wide = ids.reshape(ids.shape[:-1]).astype(np.int64)
            row = x.apply("where", (wide >= 0) & (wide < count), wide, count)
            return x.apply("index", np.concatenate([y.known, np.zeros_like(y.known[:1])]), row)
    return None
