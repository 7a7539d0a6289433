"""An asyncio inference runtime that compiles ONNX models once for every input shape."""

from hybrid import _clash  # noqa: F401  # must precede the imports that it protects

# isort: split
from importlib import import_module
from typing import TYPE_CHECKING

from graph.errors import (
    ClosedError,
    HybridError,
    InputError,
    ModelError,
    NodeError,
    OptionError,
    OverloadError,
    ShapeRangeError,
    SizeMismatchError,
)
from graph.ir import Graph
from graph.python import op
from hybrid.embedding import Allocator, Scratch
from hybrid.executor import HybridModelExecutor
from hybrid.model import HybridModel
from hybrid.network import Network, load, load_async, read_graph, to_onnx
from hybrid.packed.api import save
from hybrid.packed.file import PackedFile
from hybrid.ports import Device, Port

__all__ = [
    "Allocator",
    "Batcher",
    "ClosedError",
    "Device",
    "Graph",
    "GraphBuilder",
    "HybridError",
    "HybridModel",
    "HybridModelBuilder",
    "HybridModelExecutor",
    "InputError",
    "ModelError",
    "Network",
    "NodeError",
    "OptionError",
    "OverloadError",
    "PackedFile",
    "Port",
    "Scratch",
    "ShapeRangeError",
    "SizeMismatchError",
    "Stream",
    "load",
    "load_async",
    "op",
    "read_graph",
    "save",
    "to_onnx",
]

# These load on first use, which a cached load would otherwise pay for. `backend` even imports `onnx`.
_MODULES = ("backend", "collectives", "inspection", "onnxruntime")
_HOMES = {
    "Batcher": "hybrid.batcher",
    "GraphBuilder": "graph.builder",
    "HybridModelBuilder": "hybrid.builder",
    "Stream": "hybrid.stream",
}

if TYPE_CHECKING:
    from graph.builder import GraphBuilder
    from hybrid import backend as backend
    from hybrid import collectives as collectives
    from hybrid import inspection as inspection
    from hybrid import onnxruntime as onnxruntime
    from hybrid.batcher import Batcher
    from hybrid.builder import HybridModelBuilder
    from hybrid.stream import Stream
else:

    def __getattr__(name):
        if name in _MODULES:
            return import_module(f"{__name__}.{name}")
        if name in _HOMES:
            return getattr(import_module(_HOMES[name]), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return [*globals(), *_HOMES]
