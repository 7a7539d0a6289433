"""Buffers, and expressions for one element of a tensor.

An expression is written in the *axis symbols* of its tensor. Axes are numbered from the last, so
broadcasting needs no renaming, and an axis whose size is a literal 1 never appears.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from attrs import define

from graph import dims
from graph.dims import Call, Dim, Expr, Shape, Symbol
from graph.types import INT64, Array, DType

THREAD, THREADS = Symbol("@thread", 0, 1 << 16), Symbol("@threads", 1, 1 << 16)


@cache
def axis_symbol(from_last: int) -> Symbol:
    return Symbol(f"@{from_last}")


def axis_symbols(rank: int) -> list[Symbol]:
    return [axis_symbol(k) for k in reversed(range(rank))]


def is_axis(symbol: Symbol) -> bool:
    return symbol.name[0] == "@" and symbol.name[1:].isdigit()


@define(eq=False, repr=False)
class Buffer:
    """Memory for `product(shape)` elements. Unless it is `external`, the memory plan gives it a block."""

    dtype: DType
    shape: Shape
    external: bool = False  # an input, an output or a constant
    data: Array | None = None
    filled: Dim | None = None  # how many elements count, where it has room to spare

    @property
    def size(self) -> Dim:
        return dims.product(self.shape)


def external(data: Array) -> Buffer:
    return Buffer(data.dtype, data.shape, external=True, data=data)


class Scalar:
    """An interned expression. `op` is an element-wise primitive, or one of these:

    number   `data` holds its bytes.
    index    `data` is a dimension.
    load     `data` is (buffer, offset, strides). Each argument adds its value times a stride.
    checked  The argument as a position in range. `data` is (size, origin).
    """

    __slots__ = ("__weakref__", "args", "data", "depth", "dtype", "op", "symbols")
    op: str
    dtype: DType
    args: tuple[Scalar, ...]
    data: Any
    symbols: frozenset[Symbol]
    depth: int

    def __new__(cls, op: str, dtype: DType, args: tuple[Scalar, ...] = (), data: Any = None) -> Scalar:
        key = op, dtype, args, data
        if (known := _scalars.get(key)) is not None:
            return known
        self = object.__new__(cls)
        self.op, self.dtype, self.args, self.data = key
        self.symbols = dims.symbols_in(data).union(*(arg.symbols for arg in args))
        self.depth = 1 + max((arg.depth for arg in args), default=0)
        return _scalars.setdefault(key, self)

    @property
    def buffer(self) -> Buffer:
        buffer: Buffer = self.data[0]
        return buffer

    @property
    def offset(self) -> Dim:
        offset: Dim = self.data[1]
        return offset

    @property
    def value(self) -> Any:
        """The number of a `number`, and otherwise None."""
        return np.frombuffer(self.data, self.dtype)[0].item() if self.op == "number" else None

    @property
    def is_view(self) -> bool:
        return self.op == "load" and not self.args

    @property
    def varies(self) -> bool:
        return any(map(is_axis, self.symbols))


_scalars: WeakValueDictionary[object, Scalar] = WeakValueDictionary()


def number(value: Any, dtype: DType) -> Scalar:
    return Scalar("number", dtype, (), np.asarray(value, dtype).tobytes())


def index(dim: Dim) -> Scalar:
    return number(dim, INT64) if isinstance(dim, int) else Scalar("index", INT64, (), dim)


def load(buffer: Buffer, offset: Dim, moves: Sequence[tuple[Scalar, Dim]] = ()) -> Scalar:
    return Scalar(
        "load", buffer.dtype, tuple(m[0] for m in moves), (buffer, offset, tuple(m[1] for m in moves))
    )


def cast(x: Scalar, dtype: DType) -> Scalar:
    return x if x.dtype == dtype else Scalar("cast", dtype, (x,))


def parts(roots: Iterable[Scalar]) -> list[Scalar]:
    """Every distinct subexpression."""
    found = dict.fromkeys(roots)
    pending = list(found)
    while pending:
        for arg in pending.pop().args:
            if arg not in found:
                found[arg] = None
                pending.append(arg)
    return list(found)


def loads(roots: Iterable[Scalar]) -> list[Scalar]:
    return [part for part in parts(roots) if part.op == "load"]


def positions(roots: Iterable[Scalar]) -> Iterator[Dim]:
    """The dimensions through which the expressions depend on their axes."""
    for part in parts(roots):
        if part.op in ("load", "index"):
            yield part.offset if part.op == "load" else part.data


def rewriter(change: Callable[[Scalar], Scalar | None]) -> Callable[[Scalar], Scalar]:
    """Rebuilds expressions from the leaves up. `change` gives a replacement for a part, or None."""

    @cache
    def visit(x: Scalar) -> Scalar:
        rebuilt = Scalar(x.op, x.dtype, tuple(map(visit, x.args)), x.data) if x.args else x
        return change(rebuilt) or rebuilt

    return visit


def substitution(values: Mapping[Symbol, Dim]) -> Callable[[Scalar], Scalar]:
    moved = {symbol: value for symbol, value in values.items() if value is not symbol}

    def change(x: Scalar) -> Scalar | None:
        if x.op == "load":
            return Scalar(x.op, x.dtype, x.args, (x.buffer, dims.substitute(x.offset, moved), x.data[2]))
        return index(dims.substitute(x.data, moved)) if x.op == "index" else None

    return rewriter(change) if moved else lambda x: x


def coefficient(dim: Dim, symbol: Symbol) -> Dim | None:
    """How far `dim` moves with each step of `symbol`, or None if that is not constant."""
    if not isinstance(dim, Expr) or symbol not in dim.symbols:
        return 0
    total: Dim = 0
    for monomial, scale in dim.terms:
        if any(isinstance(atom, Call) and symbol in atom.symbols for atom in monomial):
            return None
        if symbol in monomial:
            if monomial.count(symbol) > 1:
                return None
            total += dims.product(atom for atom in monomial if atom is not symbol) * scale
    return total


def can_merge(offsets: Iterable[Dim], outer: Symbol, inner: Symbol, extent: Dim) -> bool:
    """Whether `outer` always moves as far as `extent` steps of `inner`, so that one axis can do for both."""
    for offset in offsets:
        far, near = coefficient(offset, outer), coefficient(offset, inner)
        if far is None or near is None or far != near * extent:
            return False
    return True


def literal(dim: Dim) -> int:
    """A size that the code is written for, and which therefore cannot vary."""
    assert isinstance(dim, int), dim
    return dim


def typical(dim: Dim, chosen: Mapping[Symbol, int] | None = None) -> int:
    """The value at sizes that are neither tiny nor huge. It guides choices that affect speed alone."""
    usual = dict.fromkeys(dims.symbols_in(dim), 224)
    # A length that strides divide by hundreds, as in speech models, must not come out as 0 or 1.
    for atom in (atom for atoms, _ in dims.terms_of(dim) for atom in atoms if isinstance(atom, Call)):
        if atom.function == "floordiv" and isinstance(divisor := atom.args[1], int):
            usual.update({s: max(usual[s], 7 * divisor) for s in atom.symbols})
    sizes = {s: 0 if is_axis(s) else max(s.low, min(s.high, size)) for s, size in usual.items()}
    return int(dims.evaluate(dim, {**sizes, **(chosen or {})}))
