"""An asyncio inference runtime that compiles ONNX models once for every input shape."""

from hybrid import _clash  # noqa: F401  # must precede the imports that it protects

# isort: split
from graph.builder import GraphBuilder
from graph.errors import (
    HybridError,
    InputError,
    ModelError,
    NodeError,
    OptionError,
    ShapeRangeError,
    SizeMismatchError,
)
from graph.ir import Graph
from hybrid.builder import HybridModelBuilder
from hybrid.executor import HybridModelExecutor
from hybrid.model import HybridModel
from hybrid.network import Network, load, load_async, read_graph

__all__ = [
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
    "ShapeRangeError",
    "SizeMismatchError",
    "load",
    "load_async",
    "read_graph",
]
