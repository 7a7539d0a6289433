"""Follows a batch axis through a lowered graph, to prove that no row of a result depends on another row.

A value is either *shared*, the same for every row and whatever their number, or has `Rows`. Anything
that cannot be proved is refused, so a model that passes may be run on requests stacked together.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from attrs import evolve, frozen

from graph import dims
from graph.dims import Call, Dim, Shape, Symbol
from graph.errors import ModelError
from graph.ir import Check, Graph, Node, Value
from graph.registry import Primitive
from graph.types import TensorType


@frozen
class Rows:
    """Position `p` of `axis` belongs to row `p // inner % batch`."""

    axis: int
    inner: Dim = 1
    numbered: bool = False  # each element is the number of its row, which is good only as an index


Mark = Rows | None
Rule = Callable[..., Mark | list[Mark]]
_RULES: dict[str, Rule] = {}
_KEEP_NUMBERS = frozenset({"reshape", "transpose", "expand", "index", "scatter"})


class _Mixes(Exception):
    """Says how the node in hand ties one row to the others."""


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise _Mixes(problem)


def _rule(*ops: str) -> Callable[[Rule], Rule]:
    """Registers `rule(batch, node, *marks, **attributes)`."""

    def declare(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(ops, rule))
        return rule

    return declare


def _shape(value: Value | None) -> Shape:
    return getattr(value.type, "shape", ()) if value is not None else ()


def _axes_with(batch: Symbol, shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if batch in dims.symbols_in(size)]


def follow_rows(graph: Graph, batch: Symbol, marks: Sequence[Mark]) -> list[Mark]:
    """The marks of the outputs, from those of the parameters. Raises ModelError, naming the node."""
    known: dict[Value | None, Mark] = dict(zip(graph.parameters, marks, strict=True))
    _admit(graph.checks, batch)
    for node in graph.nodes:
        try:
            known.update(
                zip(node.outputs, _visit(batch, node, list(map(known.get, node.inputs))), strict=True)
            )
        except _Mixes as problem:
            raise ModelError(f"cannot batch this model: {node.origin} {problem}") from None
        _admit(node.checks, batch)
    return [known.get(value) for value in graph.outputs]


def _admit(checks: Sequence[Check], batch: Symbol) -> None:
    """Other checks can only make a batch fail, but a guard changes what the graph means."""
    for check in checks:
        if check.guard and batch in dims.symbols_in(check.condition) and not _caps(check.condition, batch):
            raise ModelError(f"cannot batch this model: {check.origin} depends on the number of rows")


def _caps(condition: Dim, batch: Symbol) -> bool:
    """Whether a condition that holds for a batch holds for each part of it too."""
    if not isinstance(condition, Call) or condition.function != "not_negative":
        return False
    (room,) = condition.args
    return dims.proves(dims.at_least(room, dims.substitute(room, {batch: batch + 1})))


def _visit(batch: Symbol, node: Node, marks: list[Mark]) -> list[Mark]:
    if any(mark and mark.numbered for mark in marks):
        _require(node.op in _KEEP_NUMBERS, "depends on the position of a row in the batch")
    unlowered = any(not graph.lowered for graph in node.subgraphs)
    if node.op in ("case", "loop", "python", "expand", "iota", "draw") or (any(marks) and node.op in _RULES):
        _require(all(isinstance(v.type, TensorType) for v in node.outputs), "gives a value of unknown shape")
        found = _RULES[node.op](batch, node, *marks, **node.attributes)
    elif any(marks) and isinstance(node.callee, Primitive) and node.callee.elementwise:
        found = _broadcast(node.inputs, marks, len(_shape(node.outputs[0])))
    else:
        _require(not any(marks) and not unlowered, "is not known to keep the rows apart")
        _require(batch not in node.free_symbols, "depends on the number of rows")
        found = [None] * len(node.outputs)
    results = found if isinstance(found, list) else [found]
    for value, mark in zip(node.outputs, results, strict=True):
        shape = _shape(value)
        _require(_axes_with(batch, shape) == ([mark.axis] if mark else []), "mixes the rows of the batch")
        if mark is not None:
            rest = shape[mark.axis] // batch
            is_whole = rest * batch == shape[mark.axis] and batch not in dims.symbols_in(rest)
            _require(is_whole, "changes the number of rows")
    return results


def _broadcast(values: Sequence[Value | None], marks: Sequence[Mark], rank: int) -> Mark:
    """The rows of values that broadcast together, aligned at their last axes."""
    shapes = list(map(_shape, values))
    moved = {evolve(m, axis=m.axis + rank - len(s)) for m, s in zip(marks, shapes, strict=True) if m}
    if not moved:
        return None
    _require(len(moved) == 1, "pairs each row with the others")
    (rows,) = moved
    for mark, shape in zip(marks, shapes, strict=True):
        axis = rows.axis - rank + len(shape)
        _require(mark or axis < 0 or shape[axis] == 1, "treats each position in the batch differently")
    return rows


@_rule("draw")
def _draw(batch: Symbol, node: Node) -> Mark:
    raise _Mixes("draws random numbers, which the requests of a batch would share")


@_rule("iota")
def _iota(batch: Symbol, node: Node, *, size: Dim) -> Mark:
    _require(size == batch or batch not in dims.symbols_in(size), "numbers the elements across the rows")
    return Rows(0, numbered=True) if size == batch else None


@_rule("expand")
def _expand(batch: Symbol, node: Node, x: Mark, *, shape: Shape) -> Mark:
    old = _shape(node.inputs[0])
    if x is not None:
        return evolve(x, axis=x.axis + len(shape) - len(old))
    for axis in _axes_with(batch, shape):
        repeats = ((1,) * len(shape) + old)[axis - len(shape)] == 1
        _require(repeats, "treats each position in the batch differently")
        return Rows(axis, shape[axis] // batch)
    return None


@_rule("reshape")
def _reshape(batch: Symbol, node: Node, x: Rows, *, shape: Shape) -> Mark:
    axes = _axes_with(batch, shape)
    _require(len(axes) == 1, "reshapes across the rows")
    stride = x.inner * dims.product(_shape(node.inputs[0])[x.axis + 1 :])
    behind = dims.product(shape[axes[0] + 1 :])
    inner = stride // behind
    outer = shape[axes[0]] // (batch * inner)
    _require(inner * behind == stride and outer * batch * inner == shape[axes[0]], "reshapes across the rows")
    return evolve(x, axis=axes[0], inner=inner)


@_rule("transpose")
def _transpose(batch: Symbol, node: Node, x: Rows, *, perm: tuple[int, ...]) -> Mark:
    return evolve(x, axis=perm.index(x.axis))


@_rule("slice")
def _slice(batch: Symbol, node: Node, x: Rows, *, starts: Shape, steps: Shape, sizes: Shape) -> Mark:
    is_whole = (starts[x.axis], steps[x.axis], sizes[x.axis]) == (0, 1, _shape(node.inputs[0])[x.axis])
    _require(is_whole, "selects or reorders rows")
    _require(batch not in dims.symbols_in((starts, steps)), "depends on the number of rows")
    return x


@_rule("concat")
def _concat(batch: Symbol, node: Node, *parts: Mark, axis: int) -> Mark:
    first = parts[0]
    _require(first and len(set(parts)) == 1, "joins values whose rows do not match")
    assert first is not None
    # Whole batches laid end to end keep their pattern.
    return first


@_rule("pad")
def _pad(batch: Symbol, node: Node, x: Mark, fill: Mark, *, before: Shape, after: Shape, mode: str) -> Mark:
    _require(x and before[x.axis] == after[x.axis] == 0, "pads the batch axis")
    return x


@_rule("reduce")
def _reduce(batch: Symbol, node: Node, x: Rows, *, kind: str, axes: tuple[int, ...]) -> Mark:
    _require(x.axis not in axes, f"takes a {kind} over all the rows")
    return x


@_rule("accumulate")
def _accumulate(batch: Symbol, node: Node, x: Rows, *, kind: str, axis: int) -> Mark:
    _require(x.axis != axis, f"takes a running {kind} over the rows")
    return x


@_rule("top")
def _top(batch: Symbol, node: Node, x: Rows, **attributes: Any) -> Mark:
    _require(x.axis != len(_shape(node.inputs[0])) - 1, "ranks the rows against each other")
    return x


@_rule("descend")
def _descend(batch: Symbol, node: Node, x: Rows, *tables: Mark, depth: int) -> Mark:
    _require(x.axis == 0, "takes the rows for features")
    return x


@_rule("matmul", "matmul_integer")
def _matmul(batch: Symbol, node: Node, x: Mark, y: Mark) -> Mark:
    left, right, rank = (len(_shape(value)) for value in (*node.inputs, node.outputs[0]))
    _require(not (x and x.axis == left - 1) and not (y and y.axis == right - 2), "sums over all the rows")
    if x and x.axis == left - 2 and not y:
        return evolve(x, axis=rank - 2)
    if y and y.axis == right - 1 and not x:
        return evolve(y, axis=rank - 1)
    return _broadcast(node.inputs, (x, y), rank)


@_rule("conv", "pool")
def _window(batch: Symbol, node: Node, x: Mark, weights: Mark = None, **attributes: Any) -> Mark:
    _require(x and not weights and x.axis <= (node.op == "pool"), "slides a window across the rows")
    return x


def _indexed(table: Value | None, x: Mark, values: Sequence[Value | None], indices: Sequence[Mark]) -> Mark:
    """The rows of `table[*values]`."""
    rank, marks = max(len(_shape(value)) for value in values), list(indices)
    _require(not (x and x.numbered), "depends on the position of a row in the batch")
    if x and x.axis < len(marks):
        own = marks[x.axis]
        _require(own and own.numbered and x.inner == 1, "picks rows by their position in the batch")
        assert own is not None
        _require(
            _shape(table)[x.axis] * own.inner == _shape(values[x.axis])[own.axis], "picks among the rows"
        )
        marks[x.axis] = evolve(own, numbered=False)
    _require(
        not any(mark and mark.numbered for mark in marks), "depends on the position of a row in the batch"
    )
    picked = _broadcast(values, marks, rank)
    if x and x.axis >= len(marks):
        _require(not picked, "pairs each row with the others")
        return evolve(x, axis=x.axis - len(marks) + rank)
    return picked


@_rule("index")
def _index(batch: Symbol, node: Node, x: Mark, *indices: Mark) -> Mark:
    return _indexed(node.inputs[0], x, node.inputs[1:], indices)


@_rule("scatter")
def _scatter(batch: Symbol, node: Node, x: Mark, updates: Mark, *indices: Mark, kind: str) -> Mark:
    _require(x and updates == _indexed(node.inputs[0], x, node.inputs[2:], indices), "writes across the rows")
    return x


@_rule("after")
def _after(batch: Symbol, node: Node, x: Mark, *earlier: Mark) -> Mark:
    return x


@_rule("python")
def _python(batch: Symbol, node: Node, *operands: Mark, call: Any, settings: Any) -> list[Mark]:
    _require(call.rowwise, "calls a function that is not declared `rowwise`")
    _require(all(mark.inner == 1 for mark in operands if mark), "is given rows that are interleaved")
    marks: list[Mark] = [Rows(s.index(batch)) if batch in s else None for s in map(_shape, node.outputs)]
    _require(all(marks) or not any(operands), "gives one result for all the rows")
    return marks


@_rule("case")
def _case(batch: Symbol, node: Node, index: Mark, *captures: Mark, branches: Sequence[Graph]) -> list[Mark]:
    # A branch that can never run gives only stand-ins.
    sound = [graph for graph in branches if all(check.condition != 0 for check in graph.checks)]
    first, *others = (follow_rows(graph, batch, captures) for graph in sound or branches)
    _require(all(marks == first for marks in others), "has branches that lay out the rows differently")
    return first


@_rule("loop")
def _loop(
    batch: Symbol, node: Node, limit: Mark, go: Mark, *operands: Mark, body: Graph, carried: int
) -> list[Mark]:
    results = follow_rows(body, batch, [None, *operands])[1:]
    _require(results[:carried] == list(operands[:carried]), "moves the rows from one trip to the next")
    return [*results[:carried], *(mark and evolve(mark, axis=mark.axis + 1) for mark in results[carried:])]
