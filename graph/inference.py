"""Works out the types of a source graph's results, by lowering each node in a scratch tracer."""

from __future__ import annotations

from contextlib import suppress

from attrs import Factory, define, evolve

from graph.errors import ModelError
from graph.ir import Constant, Graph, Node, Parameter, Value
from graph.limits import UNLIMITED, Limits, Usage, within_means
from graph.tracer import Tracer
from graph.types import plain
from graph.var import Var


@define(eq=False)
class Inference:
    """Assumes nothing that a guard would have to check, beyond the declared types."""

    tracer: Tracer = Factory(lambda: Tracer(usage=Usage(UNLIMITED)))
    lowered: dict[Value, Var] = Factory(dict)

    def visit(self, node: Node) -> None:
        """Sets the types of the node's results."""
        given = list(dict.fromkeys(v for v in node.inputs if v is not None and not isinstance(v, Constant)))
        parameters: dict[Value | None, Parameter] = {value: Parameter("", value.type) for value in given}
        alone = evolve(node, inputs=tuple(parameters.get(value, value) for value in node.inputs))
        graph = Graph("", list(parameters.values()), [alone], node.outputs)
        operands = [self.lowered[v] if v in self.lowered else Var(self.tracer, v) for v in given]
        for result, var in zip(node.outputs, self.tracer.inline(graph, operands), strict=True):
            self.lowered[result], result.type = var, plain(var.type)


def annotate(graph: Graph, limits: Limits) -> None:
    """Fills in the result types of the graph's own nodes. Those that cannot be inferred stay unknown."""
    inference = Inference(Tracer(usage=Usage(limits)))
    for node in graph.nodes:
        with suppress(ModelError), within_means():
            inference.visit(node)
