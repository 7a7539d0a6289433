"""The entry points: `load`, `load_async` and `read_graph`, and the `Network` that they give."""

from __future__ import annotations

import asyncio
from typing import Any, Self

from graph.ir import Graph
from hybrid.builder import HybridModelBuilder
from hybrid.executor import HybridModelExecutor


class Network(HybridModelExecutor):
    """A loaded model."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def read_graph(source: Any) -> Graph:
    from graph.onnx.reader import read_onnx

    return source if isinstance(source, Graph) else read_onnx(source)


def load(source: Any, **options: Any) -> Network:
    return Network(HybridModelBuilder(read_graph(source), **options).build())


async def load_async(source: Any, **options: Any) -> Network:
    return await asyncio.to_thread(load, source, **options)
