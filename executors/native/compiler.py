"""From a lowered graph to a program: lower it to statements, write their code, and compile that."""

from collections.abc import Callable

import numpy as np

from executors.native.boundary import Boundary
from executors.native.driver import Driver
from executors.native.kernels.step import FramePlan
from executors.native.llvm.function import Module
from executors.native.llvm.jit import compile_module
from executors.native.lowering.region import lower_region
from executors.native.program import ALL_ON, Program, Switches
from executors.native.runtime.layout import Frame
from executors.native.runtime.library import runtime_library
from executors.native.scalars import Buffer
from executors.native.target import Target
from graph.dims import Symbol
from graph.ir import Graph

Progress = Callable[[int, int], None]


def compile_graph(
    graph: Graph, target: Target, progress: Progress | None = None, switches: Switches = ALL_ON
) -> Program:
    report = progress or (lambda done, total: None)
    region = lower_region(graph, target, switches)
    report(1, 5)
    module, plan = Module(target), FramePlan(region.memory.blocks)
    for position in range(len(graph.outputs)):
        plan.word(("output", position))  # side by side, for `finish` to loop over
    draws = any(node.op == "draw" for node in graph.walk())
    Boundary(graph, region, Driver(module, plan, region.memory), draws).write()
    report(2, 5)
    code = compile_module(module)
    report(5, 5)
    words = plan.words.items()
    return Program(
        code=(code,),
        runtime=runtime_library(target),
        words=Frame.END + len(words),
        blocks=len(region.memory.sizes),
        late_outputs=not all(buffer.external for buffer in region.outputs),
        draws=draws,
        constants={
            word: np.require(key.data, requirements=["C", "A"])
            for key, word in words
            if isinstance(key, Buffer) and key.data is not None
        },
        dtypes={word: key for key, word in words if isinstance(key, np.dtype)},
        symbols={word: key for key, word in words if isinstance(key, Symbol)},
        sites=tuple(plan.sites),
        slots=tuple(map(tuple, region.memory.sizes)),
        leases=tuple(region.memory.leases),
    )
