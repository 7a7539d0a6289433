"""Operators that exchange tensors between ranks. Only the collective executor can run them.

A shape may depend on the number of `ranks`, so that is an attribute, which a run checks.
"""

from collections.abc import Callable
from typing import Any, NoReturn

from graph import dims
from graph.errors import ShapeError
from graph.groups import ALL_GATHER, ALL_REDUCE, BROADCAST, RECV, REDUCE_SCATTER, SEND
from graph.primitives.indexing import COMBINERS
from graph.registry import primitive
from graph.tracer import Tracer
from graph.types import TensorType, is_float
from graph.var import Var

Rule = Callable[..., TensorType]


def _alone(*operands: Any, **attributes: Any) -> NoReturn:
    raise ValueError("a collective runs only in a loaded network, together with the other ranks")


def _collective(name: str) -> Callable[[Rule], Rule]:
    def declare(rule: Rule) -> Rule:
        primitive(name, rule, effect=True)(_alone)
        return rule

    return declare


def _sendable(x: Var, low: int = 0, **numbers: Any) -> TensorType:
    for name, number in numbers.items():
        if not isinstance(number, int) or number < low:
            raise ShapeError(f"{name} must be an integer of at least {low}, not {number!r}")
    if x.dtype.hasobject:
        raise ShapeError("strings cannot travel between ranks")
    return TensorType(x.dtype, x.shape)


@_collective(ALL_REDUCE)
def all_reduce(b: Tracer, x: Var, *, reduction: str = "sum") -> TensorType:
    if reduction not in COMBINERS:
        raise ShapeError(f"reduction must be one of {', '.join(COMBINERS)}, not {reduction!r}")
    if not (is_float(x.dtype) or x.dtype.kind in "iu"):
        raise ShapeError(f"cannot reduce {x.dtype.name} over ranks")
    return _sendable(x)


@_collective(ALL_GATHER)
def all_gather(b: Tracer, x: Var, *, ranks: int, axis: int = 0) -> TensorType:
    shape = list(_sendable(x, 1, ranks=ranks).shape)
    shape[x.axis(axis)] *= ranks
    return TensorType(x.dtype, shape)


@_collective(REDUCE_SCATTER)
def reduce_scatter(b: Tracer, x: Var, *, ranks: int, axis: int = 0, reduction: str = "sum") -> TensorType:
    all_reduce(b, x, reduction=reduction)
    shape = list(_sendable(x, 1, ranks=ranks).shape)
    size = shape[x.axis(axis)]
    b.require(dims.equal(size % ranks, 0), "an axis of size {} does not divide among {} ranks", size, ranks)
    shape[axis] = size // ranks
    return TensorType(x.dtype, shape)


@_collective(BROADCAST)
def broadcast(b: Tracer, x: Var, *, root: int = 0) -> TensorType:
    return _sendable(x, root=root)


@_collective(SEND)
def send(b: Tracer, x: Var, *, peer: int) -> TensorType:
    """Gives its operand, so that an output can depend on it."""
    return _sendable(x, peer=peer)


@_collective(RECV)
def recv(b: Tracer, like: Var, *, peer: int) -> TensorType:
    return _sendable(like, peer=peer)
