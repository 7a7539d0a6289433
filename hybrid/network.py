"""The entry points: `load`, `load_async` and `read_graph`, and the `Network` that they give."""

from __future__ import annotations

import asyncio
import os
import threading
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from attrs import evolve

from graph.inference import annotate
from graph.ir import Graph
from graph.types import Array
from hybrid.executor import HybridModelExecutor
from hybrid.options import Options
from hybrid.store import normalized, obtain
from hybrid.worker import read_source

if TYPE_CHECKING:
    import onnx

ModelSource: TypeAlias = "str | os.PathLike[str] | bytes | onnx.ModelProto | Graph"


class Network(HybridModelExecutor):
    """A loaded model. `run` and `run_sync` take a dict of inputs and give a dict of outputs."""

    @property
    def variables(self) -> dict[str, Array]:
        """A copy of each variable, as the last run that succeeded left it."""
        values = zip(self.model.variables, self._variables.values, strict=True)
        return {state.input.name: value.copy() for state, value in values}

    async def aclose(self) -> None:
        self.close()
        await asyncio.sleep(0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def __repr__(self) -> str:
        inputs = ", ".join(str(spec) for spec in self.model.inputs.values() if not spec.has_default)
        return f"<Network {self.model.name}({inputs}) -> {', '.join(self.model.outputs)}>"


def read_graph(source: ModelSource) -> Graph:
    """A model's graph, to analyse or to call from a `GraphBuilder`, with the types that can be inferred."""
    graph = read_source(normalized(source))
    if graph is not source:
        annotate(graph)
    return graph


def load(source: ModelSource, **options: Any) -> Network:
    """Builds a model, or takes it from the compile cache. `hybrid.options.Options` lists the options."""
    return Network(obtain(source, Options.parse(options)))


async def load_async(source: ModelSource, **options: Any) -> Network:
    """`load`, off the event loop. If it is cancelled, the build stops at its next step."""
    parsed, abandoned = Options.parse(options), threading.Event()

    def progress(done: int, total: int) -> None:
        if abandoned.is_set():
            raise asyncio.CancelledError
        if parsed.progress is not None:
            parsed.progress(done, total)

    try:
        return await asyncio.to_thread(lambda: Network(obtain(source, evolve(parsed, progress=progress))))
    finally:
        abandoned.set()
