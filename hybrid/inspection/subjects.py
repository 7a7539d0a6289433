"""What the tools take: a loaded network, a built model, or any source with the options of `load`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from attrs import frozen

from graph.errors import OptionError
from graph.ir import Graph
from hybrid.executor import HybridModelExecutor
from hybrid.model import HybridModel
from hybrid.options import Options
from hybrid.packed.sources import read_model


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
            return cls(graph, parsed.with_ops_of(graph))
        if options:
            raise OptionError(f"{', '.join(options)} must be given when the model is built")
        return cls(model.source.graph(), model.options, model)
