"""The native executor: it compiles a whole region to machine code, once, for every shape in range.

The generators are imported only to compile, so loading a cached program stays quick.
"""

from collections.abc import Callable

from executors.native.program import ALL_ON, Program, Switches
from graph.ir import Graph, Node

__all__ = ["Program", "Switches", "accepts", "compile_region"]


def accepts(node: Node) -> bool:
    """Whether a node of a lowered graph, with all its subgraphs, can be part of a region."""
    from executors.native.lowering.region import can_lower
    from executors.native.target import host

    return can_lower(node, host())


def compile_region(
    graph: Graph, progress: Callable[[int, int], None] | None = None, switches: Switches = ALL_ON
) -> Program:
    """Each symbol of the graph must be bound by a node, or stand bare in the type of a parameter."""
    from executors.native.compiler import compile_graph
    from executors.native.target import host

    return compile_graph(graph, host(), progress, switches)
