"""What the tools take: a loaded network, a built model, or any source with the options of `load`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from attrs import evolve, frozen

from graph.errors import OptionError
from graph.ir import Graph, Parameter
from graph.types import Type
from hybrid.adapting import with_inputs
from hybrid.builder import HybridModelBuilder
from hybrid.executor import HybridModelExecutor
from hybrid.inputs import convert_request, symbolic_types
from hybrid.model import HybridModel, Variant
from hybrid.options import GEARS, Options
from hybrid.packed.sources import read_model


@frozen
class Case:
    """A graph with an argument for each parameter. `types` has those that a plan would take as inputs."""

    graph: Graph
    arguments: list[Any]
    types: dict[Parameter, Type]


@frozen
class Subject:
    graph: Graph
    options: Options
    model: HybridModel | None = None

    @classmethod
    def of(cls, source: Any, options: Mapping[str, Any]) -> Subject:
        model = source.model if isinstance(source, HybridModelExecutor) else source
        if not isinstance(model, HybridModel):
            graph, parsed = read_model(source, **options)
            return cls(*_as_fed(graph, parsed.with_ops_of(graph)))
        if options:
            raise OptionError(f"{', '.join(options)} must be given when the model is built")
        return cls(*_as_fed(model.source.graph(), model.options), model)

    def case(self, feeds: Mapping[str, Any]) -> Case:
        """The graph as written, with the chosen outputs, on a request. Variables have their first values."""
        chosen, inputs, variables = HybridModelBuilder.of(self.graph, self.options, Variant()).select()
        request = convert_request({spec.name: spec for spec in inputs}, feeds)
        request |= {state.input.name: state.initial for state in variables}
        specs = zip(self.graph.parameters, [*inputs, *(state.input for state in variables)], strict=True)
        return Case(
            evolve(self.graph, outputs=chosen.outputs, output_names=chosen.output_names),
            [request.get(parameter.name, parameter.default) for parameter in self.graph.parameters],
            {p: symbolic_types([spec], trust_names=True)[0] for p, spec in specs if p.name in request},
        )


def _as_fed(graph: Graph, options: Options) -> tuple[Graph, Options]:
    """The graph with the inputs that a request has, and the options that still apply to its inner values."""
    done: dict[str, Any] = dict.fromkeys(("input_shape", *GEARS, "insert_op_conf", "output_type"), ())
    return with_inputs(graph, options), evolve(options, **done)
