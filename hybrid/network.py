"""The entry points: `load` and `load_async`, the `Network` that they give, `read_graph` and `to_onnx`."""

from __future__ import annotations

import os
from collections.abc import AsyncGenerator, AsyncIterable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from executors.protocol import Run
from graph.errors import ModelError
from graph.ir import Graph
from graph.types import Array
from hybrid.embedding import SETTINGS, Embedding
from hybrid.executor import HybridModelExecutor
from hybrid.mapping import ordered_map
from hybrid.model import HybridModel
from hybrid.options import Options, limits_of, positive
from hybrid.packed.api import save
from hybrid.packed.keys import Key
from hybrid.packed.sources import read_model
from hybrid.ports import Device, Port
from hybrid.stats import Stats
from hybrid.store import obtain
from hybrid.worker import Abort

if TYPE_CHECKING:
    import onnx

    from hybrid.growing import Grower
    from hybrid.inspection.profiles import Profile
    from hybrid.packed.saving import Saved
    from hybrid.stream import NetworkStream

ModelSource: TypeAlias = "str | os.PathLike[str] | bytes | onnx.ModelProto | Graph"


class Network(HybridModelExecutor):
    """A loaded model. `run` and `run_sync` take a dict of inputs and give a dict of outputs."""

    def __init__(self, model: HybridModel, **options: Any) -> None:
        super().__init__(model, **options)
        self._growers: dict[object, Grower | None] = {}

    @property
    def inputs(self) -> dict[str, Port]:
        return self._embedding.ports(self.model)[0]

    @property
    def outputs(self) -> dict[str, Port]:
        return self._embedding.ports(self.model)[1]

    @property
    def device(self) -> Device:
        return self._embedding.device(self._options)

    def stream(
        self,
        carry: Mapping[str, str],
        initial: Mapping[str, Any],
        fixed: Mapping[str, Any] | None = None,
    ) -> NetworkStream:
        """`carry` maps outputs to the inputs that they feed in the next step. `fixed` inputs never change."""
        from hybrid.growing import Grower
        from hybrid.stream import Carry, NetworkStream

        carried = Carry.of(self.model, carry, initial, fixed)
        pairs = tuple(sorted(carried.pairs))
        if pairs not in self._growers:
            self._growers[pairs] = None if self._passage else Grower.of(self.model, pairs)
        return NetworkStream(carried, self, self._growers[pairs])

    def map(
        self, requests: Iterable[Mapping[str, Any]] | AsyncIterable[Mapping[str, Any]], concurrency: int = 8
    ) -> AsyncGenerator[dict[str, Any], None]:
        """The outputs of each request, in order. It reads at most `concurrency` requests ahead."""
        return ordered_map(self.run, requests, positive("concurrency", concurrency))

    def save(self, path: str | os.PathLike[str], *, key: Key | None = None, **settings: Any) -> Saved:
        """Writes the model and its build options to a `.hybrid` file. `settings` are as for `hybrid.save`."""
        return save(self, path, key=key, **settings)

    def stats(self) -> Stats:
        return Stats.of(self._flights, self._linker)

    @property
    def variables(self) -> dict[str, Array]:
        """A copy of each variable, as the last run that succeeded left it."""
        values = zip(self.model.variables, self._variables.values, strict=True)
        return {state.input.name: value.copy() for state, value in values}

    def __reduce__(self) -> tuple[Any, ...]:
        from hybrid.pickling import reduced

        return reduced(type(self), self.model, self._options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def profile(self, feeds: Mapping[str, Any], *, runs: int = 10) -> Profile:
        """Times each task and kernel, on a copy of the plan, so that other runs pay nothing for it."""
        from hybrid.inspection.profiler import profile

        return profile(self.model, feeds, runs=runs, threads=self._options.threads)

    def _repr_html_(self) -> str:
        return self.model._repr_html_()

    def __repr__(self) -> str:
        inputs = ", ".join(str(spec) for spec in self.model.inputs.values() if not spec.has_default)
        return f"<Network {self.model.name}({inputs}) -> {', '.join(self.model.outputs)}>"


def read_graph(
    source: ModelSource, *, key: Key | None = None, graph: str | None = None, **limits: int
) -> Graph:
    """A model's graph, to analyse or to call from a `GraphBuilder`, with the types that can be inferred."""
    from graph.inference import annotate

    bounds = limits_of(limits)
    found, _ = read_model(source, key=key, graph=graph, **limits)
    if found is not source:
        annotate(found, bounds)
    return found


def to_onnx(graph: Graph, opset: int | None = None) -> onnx.ModelProto:
    """The graph as an ONNX model, in the oldest opset from 21, or from `opset`, that can hold it."""
    from graph.onnx.writer import OLDEST_OPSET, write_onnx  # slow to import

    if not isinstance(graph, Graph):
        raise ModelError(f"expected a Graph, as from hybrid.read_graph, not {type(graph).__name__}")
    return write_onnx(graph, OLDEST_OPSET if opset is None else opset)


def _network(source: ModelSource | Network, given: Mapping[str, Any], abort: Abort | None = None) -> Network:
    _, options = Embedding.split(given)  # which checks them before a long build
    if isinstance(source, Network):  # nothing is built, so there is no progress
        return Network(source.model, **{name: value for name, value in given.items() if name != "progress"})
    return Network(obtain(source, options, abort), **{name: given[name] for name in given.keys() & SETTINGS})


def load(source: ModelSource | Network, **options: Any) -> Network:
    """Builds a model, or takes it from the compile cache. `hybrid.options.Options` lists the options.

    A `.hybrid` file also takes its `key`, and the name of a `graph` if it holds several.
    A `Network` as the source gives another that shares its model, and so its weights.
    """
    return _network(source, options)


async def load_async(source: ModelSource | Network, **options: Any) -> Network:
    """`load`, off the event loop and in a child process if it must build. Cancelling it stops the build."""
    parsed, abort = Options.parse({"progress": options.get("progress")}), Abort()

    def progress(done: int, total: int) -> None:
        abort.check()
        if parsed.progress is not None:
            parsed.progress(done, total)

    def build() -> Network:
        return _network(source, options | {"progress": progress}, abort)

    return await Run(blocking=False).offload(build, interrupt=abort.set)
