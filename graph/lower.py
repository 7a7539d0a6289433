"""Turns a source graph into a lowered one, and runs a source graph on the host as it stands."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Collection, Sequence
from typing import Any

from attrs import evolve

from graph import dims
from graph.dims import Call, Dim, Symbol
from graph.errors import ModelError, NodeError, ShapeError
from graph.ir import Constant, Graph, Parameter
from graph.limits import DEFAULTS, Limits, Usage
from graph.tracer import Tracer
from graph.types import TensorType, Type, symbols_of
from graph.var import Var


def lower(
    graph: Graph,
    types: Sequence[Type] | None = None,
    *,
    optimistic: bool = True,
    rewrite: bool = True,
    without: Collection[str] = (),
    bound: Collection[Symbol] = (),
    prefix: str = "?",
    limits: Limits = DEFAULTS,
    tracer: Callable[..., Tracer] = Tracer,
) -> Graph:
    """The graph as primitives, for inputs of the given types or of the declared ones.

    `bound` are symbols that an enclosing graph binds, and `prefix` keeps new symbols apart from that
    graph's. An optimistic result may give two input axes one symbol, where a broadcast joins them.
    Whoever runs it must treat inputs that do not fit its parameters as a failed guard.
    """
    given = declared = [parameter.type for parameter in graph.parameters] if types is None else list(types)
    while True:
        b = tracer(optimistic, rewrite=rewrite, without=without, prefix=prefix, usage=Usage(limits))
        b.scope.parameters = [evolve(p, type=t) for p, t in zip(graph.parameters, given, strict=True)]
        own = frozenset[Symbol]().union(*map(symbols_of, given)).difference(bound)
        b.scope.binds = sorted(own, key=lambda symbol: symbol.name)
        try:
            results = b.inline(graph, [Var(b, p) for p in b.scope.parameters])
        except ShapeError:
            if not b.assumed:
                raise
            # The model may work for just the sizes that were assumed away.
            optimistic = False
            given = declared
            continue
        b.scope.outputs = [var.value for var in results]
        merged = _merge_axes([check.condition for check in b.assumed], own)
        if not merged:
            b.scope.drop_dead_nodes()
            return evolve(
                b.scope.close(graph.name, ()), output_names=graph.output_names, metadata=graph.metadata
            )
        given = [
            evolve(t, shape=[dims.substitute(d, merged) for d in t.shape]) if isinstance(t, TensorType) else t
            for t in given
        ]


def _merge_axes(assumptions: Sequence[Dim], axes: Collection[Symbol]) -> dict[Symbol, Dim]:
    """One symbol for each group of input axes, of one range, that were assumed to be equal."""
    merged: dict[Symbol, Dim] = {}
    for condition in assumptions:
        condition = dims.substitute(condition, merged)
        if isinstance(condition, Call) and condition.function == "is_zero" and len(condition.symbols) == 2:
            old, new = sorted(condition.symbols, key=lambda symbol: symbol.name)
            alike = old in axes and new in axes and dims.bounds(old) == dims.bounds(new)
            if alike and condition == dims.equal(old, new):
                merged = {key: new if value == old else value for key, value in merged.items()} | {old: new}
    return merged


def interpret(
    graph: Graph,
    arguments: Sequence[Any],
    draw: Callable[[], int] | None = None,
    tracer: Callable[..., Tracer] = Tracer,
) -> list[Any]:
    """Runs a source graph node by node on NumPy, with no rewrites. `draw` gives 64-bit random keys."""
    b = tracer(draw=draw or (lambda: secrets.randbits(64)), rewrite=False)
    try:
        results = b.inline(
            graph, [Var(b, _constant(p, data)) for p, data in zip(graph.parameters, arguments, strict=True)]
        )
    except ModelError as error:
        raise NodeError(str(error)) from error.__cause__
    if not all(isinstance(var.value, Constant) for var in results):
        raise ModelError(f"graph {graph.name!r} has an operator with no definition")
    return [var.known for var in results]


def _constant(parameter: Parameter, data: Any) -> Constant:
    constant = Constant.of(data)
    # An empty sequence does not show its dtype.
    return (
        evolve(constant, type=parameter.type)
        if isinstance(data, list) and not data and hasattr(parameter.type, "ranks")
        else constant
    )
