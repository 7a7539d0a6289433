"""Bounds on the work and the memory that loading a model may take.

The bounds in bytes grow with what the file really stores, so they stop a small file that asks for
much, and never a large model.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn, TypeVar

from attrs import Factory, define, frozen

from graph.errors import ModelError
from graph.ir import Constant, Graph, Value
from graph.types import Array, TensorType, Type

T = TypeVar("T")
# The number of nodes in a graph, and each graph that they hold or call with the operator that does so.
Parts = tuple[int, Iterable[tuple[T, str]]]

MAX_RANK = 64  # NumPy's
# Each is a number of bytes, and a multiple of what is stored.
DECOMPRESSED = 64 << 20, 256
CONSTANT = 8 << 30, 64
FOLDED = 256 << 20, 64
# Results up to this size are always folded, since sizes and axes are among them.
TINY_BYTES = 512
# A body is traced again when the sizes that it carries change, so it counts twice.
_LOOPS = frozenset(("Loop", "Scan", "SequenceMap", "While"))


def scaled(bound: tuple[int, int], stored: int) -> int:
    return bound[0] + bound[1] * stored


class TooMuch(ModelError):
    """A limit is passed."""


def _refuse(problem: str, option: str, limit: int) -> NoReturn:
    raise TooMuch(f"{problem}, and the limit is {limit:,}: the option {option} raises it")


@frozen
class Limits:
    max_depth: int = 64
    max_nodes: int = 1 << 20
    max_expanded_nodes: int = 1 << 20
    max_constant_bytes: int | None = None
    max_decompressed_bytes: int | None = None

    def check_depth(self, depth: int) -> None:
        if depth > self.max_depth:
            _refuse(f"subgraphs and calls nest {depth} or more deep", "max_depth", self.max_depth)

    def check_nodes(self, count: int) -> None:
        if count > self.max_nodes:
            _refuse(f"the model has {count:,} or more nodes", "max_nodes", self.max_nodes)

    def check_expansion(self, added: int) -> None:
        if added > self.max_expanded_nodes:
            problem = f"expanding its calls and loops adds {added:,} or more nodes to the model"
            _refuse(problem, "max_expanded_nodes", self.max_expanded_nodes)

    def check_decompressed(self, size: int, stored: int) -> None:
        if size > (limit := self.max_decompressed_bytes or scaled(DECOMPRESSED, stored)):
            problem = f"a model of {stored:,} bytes claims to hold {size:,} bytes of weights"
            _refuse(problem, "max_decompressed_bytes", limit)

    def check_structure(self, root: T, parts: Callable[[T], Parts[T]]) -> None:
        """Checks the nesting, the nodes and their expansion, looking at each graph once."""
        measured: dict[int, tuple[T, int, int]] = {}  # it holds each graph, so that no id is reused
        entered: set[int] = set()
        written = 0

        def measure(graph: T, depth: int) -> tuple[int, int]:
            nonlocal written
            self.check_depth(depth)
            if id(graph) not in measured:
                if id(graph) in entered:
                    raise ModelError(f"function {getattr(graph, 'name', '')!r} calls itself")
                entered.add(id(graph))
                (size, inner), height = parts(graph), 0
                self.check_nodes(written := written + size)
                for subgraph, op in inner:
                    inner_size, inner_height = measure(subgraph, depth + 1)
                    size, height = size + inner_size * (1 + (op in _LOOPS)), max(height, inner_height + 1)
                self.check_depth(depth + height)
                self.check_expansion(size - written)
                measured[id(graph)] = graph, size, height
            return measured[id(graph)][1:]

        with within_means():
            self.check_depth(measure(root, 0)[1])

    def check_graph(self, root: Graph) -> None:
        self.check_structure(
            root, lambda g: (len(g.nodes), ((inner, node.op) for node in g.nodes for inner in node.subgraphs))
        )


DEFAULTS, UNLIMITED = Limits(), Limits(*[sys.maxsize] * 5)


@contextmanager
def within_means() -> Iterator[None]:
    """For where the limits allow more than the process has."""
    try:
        yield
    except RecursionError as error:
        raise ModelError(
            "the model nests too deeply for Python's stack: see sys.setrecursionlimit"
        ) from error
    except MemoryError as error:
        raise ModelError("there is not enough memory to load the model") from error


def literal_bytes(type_: Type) -> int:
    if not isinstance(type_, TensorType):
        return 0
    return math.prod(size if isinstance(size, int) else 1 for size in type_.shape) * type_.dtype.itemsize


@define(eq=False)
class Usage:
    """What one tracing pass has used of its limits."""

    limits: Limits = DEFAULTS
    nodes: int = 0
    folded_bytes: int = 0
    weight_bytes: int = 0
    _weights: dict[int, Array] = Factory(dict)
    _unfolded: set[Value] = Factory(set)  # they follow from constants alone, but are left to the run

    def add_weight(self, array: Array) -> None:
        if id(array) not in self._weights:
            self._weights[id(array)] = array
            self.weight_bytes += array.nbytes

    def add_node(self, operands: Iterable[Value], results: Sequence[Value]) -> None:
        self.nodes += 1
        self.limits.check_expansion(self.nodes - self.limits.max_nodes)
        if all(isinstance(value, Constant) or value in self._unfolded for value in operands):
            limit = self.limits.max_constant_bytes or scaled(CONSTANT, self.weight_bytes)
            for value in results:
                if (size := literal_bytes(value.type)) > limit:
                    _refuse(f"it makes a constant of {size:,} bytes", "max_constant_bytes", limit)
                if not isinstance(value, Constant):
                    self._unfolded.add(value)

    def admit(self, size: int) -> None:
        """Counts memory that the build is about to fill."""
        limit = self.limits.max_constant_bytes or scaled(FOLDED, self.weight_bytes)
        if size > max(limit - self.folded_bytes, TINY_BYTES):
            total = self.folded_bytes + size
            _refuse(
                f"it brings the constants that the build makes to {total:,} bytes",
                "max_constant_bytes",
                limit,
            )
        self.folded_bytes += size
