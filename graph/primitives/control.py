"""The two lowered forms of control flow, and how to trace them from Python functions.

`case(index, *captures; branches)` runs one branch on the captures. `index` is an int64 scalar, and
one that is out of range picks the last branch.

`loop(limit, go, *carried, *captures; body, carried)` runs `body(i, *carried, *captures)`, which gives
`(go, *carried, *scanned)`, while `go` holds and `i < limit`. Its results are the carried values, and
each scanned value stacked along a new first axis. After no trips,
a scanned axis that the body binds has size 0.

Executors run both forms themselves, so neither has a kernel.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count

import numpy as np

from graph import dims
from graph.dims import Dim, Symbol
from graph.errors import ShapeError
from graph.ir import Check, Parameter, Value
from graph.registry import CASE, LOOP
from graph.tracer import Tracer
from graph.types import FLOAT32, INT64, TensorType, Type, UnknownType, join
from graph.var import Var

Branch = Callable[[], Sequence[Var]]
Body = Callable[[Var, Sequence[Var]], Sequence[Var]]


def _stand_in(b: Tracer, type_: Type) -> Value:
    """A value for a branch that never gets as far as giving one."""
    if isinstance(type_, TensorType):
        return b.constant(np.zeros((), type_.dtype)).expand(type_.shape).value
    return b.constant(0).value


def _failure(b: Tracer, error: ShapeError) -> Check:
    """An error that an assumption may have caused is only a guard."""
    problem, origin = getattr(error, "problem", str(error)), getattr(error, "origin", b.origin)
    return Check(0, "{}", (problem,), origin, guard=bool(b.assumed))


def trace_case(b: Tracer, index: Var, branches: Sequence[Branch]) -> list[Var]:
    if index.known is not None and b.picks_branches:
        chosen = int(index.known)
        return list(branches[chosen if 0 <= chosen < len(branches) else -1]())
    scopes, failures = [], {}
    for branch in branches:
        with b.nested() as scope:
            scopes.append(scope)
            try:
                scope.outputs = [var.value for var in branch()]
            except ShapeError as error:
                scope.abandon(_failure(b, error))
                failures[scope] = error
    sound = [scope for scope in scopes if scope not in failures]
    if not sound:
        raise failures[scopes[0]]
    if len({len(scope.outputs) for scope in sound}) > 1:
        raise ShapeError("the branches give different numbers of outputs")
    inner = {symbol for scope in sound for node in scope.nodes for symbol in node.binds}
    choices: dict[object, Symbol] = {}

    def merge(axis: int, one: Dim, other: Dim) -> Dim:
        if one == other and inner.isdisjoint(dims.symbols_in(one)):
            return one
        if (one, other) not in choices:
            choices[one, other] = b.fresh()
        return choices[one, other]

    types = [value.type for value in sound[0].outputs]
    for scope in sound[1:] or sound:
        types = [join(type_, value.type, merge) for type_, value in zip(types, scope.outputs, strict=True)]
    for scope in failures:
        outer, b.scope = b.scope, scope
        unbound: dict[Symbol, Dim] = dict.fromkeys(choices.values(), 0)
        scope.outputs = [_stand_in(b, _with_sizes(type_, unbound)) for type_ in types]
        b.scope = outer
    for scope in scopes:
        scope.drop_dead_nodes()
    captures = list(dict.fromkeys(value for scope in scopes for value in scope.captures()))
    graphs = tuple(scope.close(f"branch {k}", captures) for k, scope in enumerate(scopes))
    return b.emit(CASE, [index, *(Var(b, value) for value in captures)], {"branches": graphs}, types)


def _with_sizes(type_: Type, sizes: dict[Symbol, Dim]) -> Type:
    if not isinstance(type_, TensorType):
        return type_
    return TensorType(type_.dtype, [dims.substitute(size, sizes) for size in type_.shape])


def trace_loop(
    b: Tracer, limit: Var, go: Var, initial: Sequence[Var], body: Body, rows: Sequence[Type] | None = None
) -> list[Var]:
    """`limit` is an int64 scalar, and `go` and the body's first result are boolean scalars.

    `rows` are the declared types of the scanned values, for an eager loop whose unrun body would fail.
    """
    if b.draw is not None:
        return _run_loop(b, limit, go, initial, body, rows)
    types = [_with_sizes(var.type, {}) for var in initial]
    varying: list[Symbol] = []

    def merge(axis: int, assumed: Dim, found: Dim) -> Dim:
        if assumed == found or assumed in varying:
            return assumed
        varying.append(b.fresh())
        return varying[-1]

    # Sizes and ranks only ever become less known, so this settles.
    while True:
        with b.nested() as scope:
            counter = TensorType(INT64, (), (b.fresh(),))
            scope.parameters = [Parameter("", type_) for type_ in (counter, *types)]
            b.claim([counter, *types])
            scope.binds = [*dims.symbols_in(counter.elements), *varying]
            i, *carried = (Var(b, parameter) for parameter in scope.parameters)
            scope.outputs = [var.value for var in body(i, carried)]
        if len(scope.outputs) <= len(types):
            raise ShapeError(
                f"the body takes {len(types)} carried values, but gives {len(scope.outputs) - 1}"
            )
        wider = [
            join(type_, value.type, merge) for type_, value in zip(types, scope.outputs[1:], strict=False)
        ]
        if wider == types:
            break
        types = wider
        varying = [symbol for symbol in varying if any(symbol in getattr(t, "shape", ()) for t in types)]
    inner = {*scope.binds, *(symbol for node in scope.nodes for symbol in node.binds)}
    scanned = [value.type for value in scope.outputs[1 + len(types) :]]
    trips = [b.fresh()] if scanned else []

    def outside(type_: Type, leading: Sequence[Dim]) -> Type:
        if not isinstance(type_, TensorType):
            return UnknownType() if leading else type_
        sizes = (size if inner.isdisjoint(dims.symbols_in(size)) else b.fresh() for size in type_.shape)
        return TensorType(type_.dtype, (*leading, *sizes))

    results = [*(outside(type_, ()) for type_ in types), *(outside(type_, trips) for type_ in scanned)]
    scope.drop_dead_nodes()
    captures = scope.captures()
    operands = [limit, go, *initial, *(Var(b, value) for value in captures)]
    return b.emit(LOOP, operands, {"body": scope.close("body", captures), "carried": len(types)}, results)


def _run_loop(
    b: Tracer, limit: Var, go: Var, carried: Sequence[Var], body: Body, declared: Sequence[Type] | None
) -> list[Var]:
    rows: list[Sequence[Var]] = []
    for i in count():
        if i >= limit.known or not go.known:
            break
        go, *results = body(b.constant(i, INT64), carried)
        carried, scanned = results[: len(carried)], results[len(carried) :]
        rows.append(scanned)
    if rows:
        return [
            *carried,
            *(b.constant(np.stack([var.known for var in column])) for column in zip(*rows, strict=True)),
        ]
    try:
        types = _unrun_types(b, limit, go, carried, body)
    except ShapeError:
        if declared is None:
            raise
        types = [TensorType(t.dtype, (0, *t.shape)) if isinstance(t, TensorType) else t for t in declared]
    return [*carried, *(b.constant(empty_stack(type_)) for type_ in types)]


def _unrun_types(b: Tracer, limit: Var, go: Var, carried: Sequence[Var], body: Body) -> list[Type]:
    """With no trips, only tracing the body tells the shapes of what it would have scanned."""

    def trace() -> list[Type]:
        with b.nested():
            return [var.type for var in trace_loop(b, limit, go, carried, body)[len(carried) :]]

    draw, picks, b.draw = b.draw, b.picks_branches, None
    try:
        with suppress(ShapeError):
            return trace()
        b.picks_branches = False  # where one branch would fail, another may still tell
        return trace()
    finally:
        b.draw, b.picks_branches = draw, picks


def empty_stack(type_: Type) -> np.ndarray:
    if not isinstance(type_, TensorType):
        return np.empty(0, FLOAT32)
    return np.empty([size if isinstance(size, int) else 0 for size in type_.shape], type_.dtype)
