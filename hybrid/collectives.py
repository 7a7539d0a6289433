"""Collectives on the values of a `GraphBuilder`, for a program that `mpiexec` starts on every rank."""

from __future__ import annotations

from typing import Any

from executors.collective.channel import place
from graph import groups
from graph.errors import ModelError
from graph.tensor import Tensor

__all__ = ["all_gather", "all_reduce", "broadcast", "rank", "recv", "reduce_scatter", "send", "size"]


def rank() -> int:
    return place()[0]


def size() -> int:
    return place()[1]


def _apply(op: str, x: Tensor, **attributes: Any) -> Tensor:
    if not isinstance(x, Tensor):
        raise ModelError(f"a collective takes a value of a GraphBuilder, not {type(x).__name__}")
    result: Tensor = x.builder.apply(op, x, **attributes)
    return result


def all_reduce(x: Tensor, reduction: str = "sum") -> Tensor:
    """The "sum", "prod", "max" or "min" of every rank's `x`, element by element."""
    return _apply(groups.ALL_REDUCE, x, reduction=reduction)


def all_gather(x: Tensor, axis: int = 0, *, ranks: int | None = None) -> Tensor:
    """Every rank's `x`, concatenated in order. Given the number of `ranks`, writing it needs no MPI."""
    return _apply(groups.ALL_GATHER, x, axis=axis, ranks=size() if ranks is None else ranks)


def reduce_scatter(x: Tensor, axis: int = 0, reduction: str = "sum", *, ranks: int | None = None) -> Tensor:
    """This rank's equal share of `all_reduce(x)`, along the axis."""
    count = size() if ranks is None else ranks
    return _apply(groups.REDUCE_SCATTER, x, axis=axis, reduction=reduction, ranks=count)


def broadcast(x: Tensor, root: int = 0) -> Tensor:
    """The root's `x`. On other ranks `x` gives only the dtype and the shape."""
    return _apply(groups.BROADCAST, x, root=root)


def send(x: Tensor, peer: int) -> Tensor:
    """Sends `x` without waiting for the peer, and gives it back. An output must depend on the result."""
    return _apply(groups.SEND, x, peer=peer)


def recv(like: Tensor, peer: int) -> Tensor:
    """The next value that the peer sends in this run, which must have the dtype and shape of `like`."""
    return _apply(groups.RECV, like, peer=peer)
