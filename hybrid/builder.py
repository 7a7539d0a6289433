"""Builds a `HybridModel` from a source graph: choose outputs, type the inputs, lower, and plan."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from attrs import evolve, frozen

from graph.errors import ModelError, OptionError
from graph.groups import communicates, is_repeatable
from graph.growth import Growth, grow_in_place
from graph.ir import Constant, Graph, Node, Value
from graph.limits import within_means
from graph.lower import lower
from graph.python import bind_ops, embedded_ops
from graph.registry import Operator
from graph.scope import live_nodes, with_arguments
from graph.types import Type
from hybrid.adapting import cast_outputs, in_gears, in_precision, shapes_of, with_gears, with_inputs
from hybrid.inputs import Input, describe, symbolic_types
from hybrid.log import logger, set_level
from hybrid.model import FrozenMap, HybridModel, Plan, State, Variant
from hybrid.options import Options, suggestion
from hybrid.planner import GraphPlanner


@frozen(eq=False)
class GraphSource:
    """A source graph that stays in memory."""

    held: Graph

    def graph(self) -> Graph:
        return self.held

    def build(self, options: Options, variant: Variant) -> HybridModel:
        return HybridModelBuilder.of(self.held, options, variant).build()

    def remember(self, key: object, options: Options, build: Callable[[], Plan]) -> Plan:
        return build()


class HybridModelBuilder:
    """`HybridModelBuilder(graph, **options).build()` is `load` without the cache or the executor."""

    def __init__(self, graph: Graph, **options: Any) -> None:
        if not isinstance(graph, Graph):
            raise ModelError(f"expected a Graph, as from hybrid.read_graph, not {type(graph).__name__}")
        parsed = Options.parse(options)
        parsed.limits.check_graph(graph)
        self.graph, self.options, self.variant = graph, parsed.with_ops_of(graph), Variant()

    @classmethod
    def of(cls, graph: Graph, options: Options, variant: Variant) -> HybridModelBuilder:
        """For a graph that has been checked against the limits."""
        builder = cls.__new__(cls)
        builder.graph, builder.options, builder.variant = graph, options, variant
        return builder

    def lower(self, types: Sequence[Type] | None = None) -> Graph:
        """The graph as primitives, with calls unfolded and every shape worked out.

        `types` replace those of the plan's arguments.
        """
        return self._lower(*self.select(), types)

    @within_means()
    def build(self) -> HybridModel:
        set_level(self.options.log)
        graph, inputs, variables = self.select()
        lowered = self._lower(graph, inputs, variables)
        logger.info(
            "%r: compiling %d nodes as %d operations", graph.name, len(graph.nodes), len(lowered.nodes)
        )
        if self.options.shard is not None:
            _shard(lowered, *self.options.shard)
        growths: tuple[Growth, ...] = ()
        if self.variant.grown:
            lowered, growths = grow_in_place(lowered, self.variant.grown)
        results = list(zip(lowered.output_names, lowered.outputs, strict=True))
        return HybridModel(
            name=graph.name,
            inputs=FrozenMap({spec.name: spec for spec in inputs}),
            outputs=FrozenMap({name: value.type for name, value in results[: len(results) - len(variables)]}),
            arguments=tuple(spec.name for spec in inputs if self._is_argument(spec)),
            variables=tuple(variables),
            plan=GraphPlanner.plan_root(lowered, self.options),
            draws=any(node.has_effect for node in lowered.nodes),
            options=evolve(self.options, progress=None),
            variant=self.variant,
            metadata=FrozenMap({key: value for key, value in graph.metadata.items() if key != "variables"}),
            source=GraphSource(self.graph),
            growths=growths,
            communicates=communicates(lowered.nodes),
        )

    def _is_argument(self, spec: Input) -> bool:
        return spec.is_used and (not spec.has_default or spec.name in self.variant.overridden)

    def select(self) -> tuple[Graph, list[Input], list[State]]:
        """The graph with only what the chosen outputs need, its inputs and its variables."""
        graph = with_inputs(_with_ops(self.graph, self.options), self.options)
        variables = graph.metadata.get("variables", ())
        own, state = (len(items) - len(variables) for items in (graph.parameters, graph.outputs))
        results = dict(zip(graph.output_names[:state], graph.outputs, strict=False))
        if self.options.outputs is not None:
            results = _find_outputs(graph, results, self.options.outputs)
        results, casts = cast_outputs(results, self.options)
        results, shapes = shapes_of(results, self.options.shape_outputs or ())
        outputs = [*results.values(), *graph.outputs[state:]]
        nodes = live_nodes([*graph.nodes, *casts, *shapes], outputs)
        _require_operators(nodes)
        inputs = describe(graph.parameters[:own], self.options.input_shape_range, self.options.input_format)
        inputs = with_gears(inputs, self.options)
        if len(inputs) < own:
            raise ModelError(f"two inputs of {graph.name!r} have the same name")
        if self.options.outputs is not None:
            used = {*outputs, *(value for node in nodes for value in node.inputs)}
            inputs = [
                evolve(spec, is_used=p in used) for spec, p in zip(inputs, graph.parameters, strict=False)
            ]
        states = [
            State(Input.of(p), v.initial) for p, v in zip(graph.parameters[own:], variables, strict=True)
        ]
        names = (*results, *graph.output_names[state:])
        return evolve(graph, nodes=nodes, outputs=outputs, output_names=names), inputs, states

    def _lower(
        self,
        graph: Graph,
        inputs: Sequence[Input],
        variables: Sequence[State],
        types: Sequence[Type] | None = None,
    ) -> Graph:
        specs = [*inputs, *(state.input for state in variables)]
        taken = {p: spec for p, spec in zip(graph.parameters, specs, strict=True) if self._is_argument(spec)}
        arguments = tuple(p if p in taken else Constant.of(p.default, p.name) for p in graph.parameters)
        graph = in_precision(with_arguments(graph, arguments), self.graph, self.options)
        attempt = partial(
            lower,
            in_gears(graph, list(taken.values())),
            types or symbolic_types(list(taken.values()), trust_names=self.variant.trust_names),
            **self.options.lowering(),
        )
        lowered = attempt(optimistic=self.variant.optimistic)
        # A guard that fails midway starts the run over, which must not repeat a call or a collective.
        may_restart = self.options.shard is None and is_repeatable(lowered.nodes)
        return lowered if may_restart or not _has_late_guards(lowered) else attempt(optimistic=False)


def _shard(graph: Graph, rank: int, ranks: int) -> None:
    from graph.sharding import MIN_WEIGHTS, shard  # a load from the cache does without it

    if not shard(graph, rank, ranks):
        raise OptionError(
            f"shard: the model has no product with a constant matrix of {MIN_WEIGHTS} or more weights "
            f"whose columns divide among {ranks} ranks"
        )


def _has_late_guards(graph: Graph) -> bool:
    nodes = list(graph.walk())
    checks = [*(node.checks for node in nodes), *(inner.checks for node in nodes for inner in node.subgraphs)]
    return any(check.guard for some in checks for check in some)


def _with_ops(graph: Graph, options: Options) -> Graph:
    if not options.ops:
        return graph
    known = {node.op for node in graph.walk() if type(node.callee) is Operator}.union(embedded_ops(graph))
    for name, _ in options.ops:
        if name not in known:
            raise OptionError(
                f"ops: the model needs no function for {name!r}{suggestion(name, known)}; "
                f"it needs them for {sorted(known)}"
            )
    return bind_ops(graph, dict(options.ops))


def _find_outputs(graph: Graph, declared: dict[str, Value], names: Sequence[str]) -> dict[str, Value]:
    values = (*graph.parameters, *(value for node in graph.nodes for value in node.outputs))
    known = {value.name: value for value in values if value.name} | declared
    for name in names:
        if name not in known:
            raise OptionError(
                f"outputs: the model has no value {name!r}{suggestion(name, known)}; "
                f"its outputs are {list(declared)}"
            )
    return {name: known[name] for name in names}


def _require_operators(nodes: Sequence[Node]) -> None:
    everything = Graph("", (), nodes, ()).walk()
    missing = Counter(node.op for node in everything if type(node.callee) is Operator)
    if missing:
        listed = ", ".join(f"{op} ({count} node{'s' * (count > 1)})" for op, count in sorted(missing.items()))
        raise ModelError(f"the model needs operators that Hybrid lacks: {listed}; `ops=` can supply them")
