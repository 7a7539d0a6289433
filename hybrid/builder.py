"""Builds a `HybridModel` from a source graph: choose outputs, type the inputs, lower, and plan."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from attrs import evolve, frozen

from graph.errors import ModelError, OptionError
from graph.ir import Constant, Graph, Node, Value
from graph.lower import lower
from graph.registry import Operator
from graph.scope import live_nodes
from hybrid.inputs import Input, describe, symbolic_types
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
        self.graph, self.options, self.variant = graph, Options.parse(options), Variant()

    @classmethod
    def of(cls, graph: Graph, options: Options, variant: Variant) -> HybridModelBuilder:
        builder = cls(graph)
        builder.options, builder.variant = options, variant
        return builder

    def lower(self) -> Graph:
        """The graph as primitives, with calls unfolded and every shape worked out."""
        return self._lower(*self._select())

    def build(self) -> HybridModel:
        graph, inputs, variables = self._select()
        lowered = self._lower(graph, inputs, variables)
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
        )

    def _is_argument(self, spec: Input) -> bool:
        return spec.is_used and (not spec.has_default or spec.name in self.variant.overridden)

    def _select(self) -> tuple[Graph, list[Input], list[State]]:
        """The graph with only what the chosen outputs need, its inputs and its variables."""
        graph, variables = self.graph, self.graph.metadata.get("variables", ())
        own, state = (len(items) - len(variables) for items in (graph.parameters, graph.outputs))
        results = dict(zip(graph.output_names[:state], graph.outputs, strict=False))
        if self.options.outputs is not None:
            results = _find_outputs(graph, results, self.options.outputs)
        outputs = [*results.values(), *graph.outputs[state:]]
        nodes = live_nodes(graph.nodes, outputs)
        _require_operators(nodes)
        inputs = describe(graph.parameters[:own], self.options.input_shape_range)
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

    def _lower(self, graph: Graph, inputs: Sequence[Input], variables: Sequence[State]) -> Graph:
        specs = [*inputs, *(state.input for state in variables)]
        taken = {p: spec for p, spec in zip(graph.parameters, specs, strict=True) if self._is_argument(spec)}
        arguments = tuple(p if p in taken else Constant.of(p.default, p.name) for p in graph.parameters)
        return lower(
            _with_arguments(graph, arguments),
            symbolic_types(list(taken.values()), trust_names=self.variant.trust_names),
            optimistic=self.variant.optimistic,
            rewrite=self.options.opt_level > 0,
        )


def _with_arguments(graph: Graph, arguments: Sequence[Value]) -> Graph:
    """The graph with constants in place of some parameters. Its nodes' results keep their identity."""
    fixed: dict[Any, Value] = {p: v for p, v in zip(graph.parameters, arguments, strict=True) if v is not p}
    if not fixed:
        return graph
    return evolve(
        graph,
        parameters=[p for p in graph.parameters if p not in fixed],
        nodes=[evolve(node, inputs=tuple(fixed.get(v, v) for v in node.inputs)) for node in graph.nodes],
        outputs=[fixed.get(value, value) for value in graph.outputs],
    )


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
        raise ModelError(f"the model needs operators that Hybrid lacks: {listed}")
