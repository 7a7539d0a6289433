"""The core primitives: those that compiled executors lower, and that composites aim for."""

from graph.primitives import contraction, control, elementwise, indexing, movement, reduction, sources

__all__ = ["contraction", "control", "elementwise", "indexing", "movement", "reduction", "sources"]
