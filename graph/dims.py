"""Dimensions: integers, or polynomials over symbols and a few integer functions.

The form is canonical, so `==` is structural and agrees with hashing. Unequal forms may still have
equal values: ask `proves(equal(a, b))`, whose False means only "not known". A condition is itself a
dimension, 1 where it holds and 0 elsewhere. Division rounds down, and `x // 0` is 0.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

MAX_SIZE = 2**48
INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1

FUNCTIONS: dict[str, Callable[..., int]] = {
    "floordiv": lambda a, b: a // b if b else 0,
    "min": min,
    "max": max,
    "is_zero": lambda a: int(a == 0),
    "not_negative": lambda a: int(a >= 0),
    "broadcast": lambda *sizes: next((size for size in sizes if size != 1), 1),
}
MAX_TERMS, MAX_EXTENT = 256, 4096


class Expr:
    """A sum of terms, each a product of atoms with its coefficient. Never a bare integer."""

    __slots__ = ("__weakref__", "extent", "high", "low", "order", "symbols", "terms")
    terms: tuple[tuple[Monomial, int], ...]
    symbols: frozenset[Symbol]
    low: int
    high: int
    extent: int  # the number of its parts, if it were written out
    order: int  # a hash that is the same in every process, which sorts atoms and terms

    def __hash__(self) -> int:
        return self.order

    def __reduce__(self) -> tuple[Any, ...]:
        return _total, (self.terms,)

    def __add__(self, other: Dim) -> Dim:
        if not isinstance(other, int | Expr):
            return NotImplemented
        return _total(self.terms + terms_of(other)) if other != 0 else self

    def __mul__(self, other: Dim) -> Dim:
        if not isinstance(other, int | Expr):
            return NotImplemented
        if other == 1:
            return self
        return _total((m + n, c * d) for m, c in self.terms for n, d in terms_of(other))

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other if isinstance(other, int | Expr) else NotImplemented

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return floordiv(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return floordiv(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - floordiv(self, other) * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - floordiv(other, self) * self

    def __bool__(self) -> bool:
        raise TypeError(f"the truth of {self} depends on the input sizes")

    def __repr__(self) -> str:
        def product(monomial: Monomial, scale: int) -> str:
            factors = [*([scale] if abs(scale) != 1 or not monomial else []), *monomial]
            return ("-" if scale == -1 and monomial else "") + "*".join(map(str, factors))

        ordered = sorted(self.terms, key=lambda term: (term[1] < 0, -len(term[0]), str(term[0])))
        return " + ".join(product(*term) for term in ordered).replace("+ -", "- ")


class Atom(Expr):
    """An expression that is no sum or product."""

    __slots__ = ()


class Symbol(Atom):
    """A named integer between `low` and `high`, both included."""

    __slots__ = ("name",)
    name: str

    def __new__(cls, name: str, low: int = 0, high: int = MAX_SIZE) -> Symbol:
        self = object.__new__(cls)
        self.name, self.low, self.high, self.extent = name, low, high, 1
        self.order = hash((zlib.crc32(name.encode()), low, high))
        self.terms, self.symbols = (((self,), 1),), frozenset([self])
        return _symbols.setdefault((name, low, high), self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Symbol, (self.name, self.low, self.high)

    def __repr__(self) -> str:
        return self.name


class Call(Atom):
    """One of `FUNCTIONS`, applied to arguments that do not let it simplify."""

    __slots__ = ("args", "function")
    function: str
    args: tuple[Dim, ...]

    def __new__(cls, function: str, args: tuple[Dim, ...], low: int, high: int) -> Call:
        self = object.__new__(cls)
        self.function, self.args, self.low, self.high = function, args, low, high
        self.order = hash((zlib.crc32(function.encode()), *map(_fingerprint, args)))
        self.terms, self.symbols = (((self,), 1),), symbols_in(args)
        self.extent = 1 + sum(map(extent, args))
        return _calls.setdefault((function, args), self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Call, (self.function, self.args, self.low, self.high)

    def __repr__(self) -> str:
        if self.function == "floordiv":
            a, b = (arg if isinstance(arg, int | Atom) else f"({arg})" for arg in self.args)
            return f"({a} // {b})"
        return f"{self.function}({', '.join(map(str, self.args))})"


Dim: TypeAlias = int | Expr
Monomial: TypeAlias = tuple[Atom, ...]
Shape: TypeAlias = tuple[Dim, ...]

# Expressions are interned, which makes identity their equality.
_symbols: WeakValueDictionary[object, Symbol] = WeakValueDictionary()
_calls: WeakValueDictionary[object, Call] = WeakValueDictionary()
_sums: WeakValueDictionary[object, Expr] = WeakValueDictionary()


def _fingerprint(dim: Dim) -> int:
    """Python gives -1 and -2 one hash, which would leave the order of some terms open."""
    return 2 * dim if isinstance(dim, int) else dim.order


def terms_of(dim: Dim) -> tuple[tuple[Monomial, int], ...]:
    return dim.terms if isinstance(dim, Expr) else (((), int(dim)),)


def _total(terms: Iterable[tuple[Monomial, int]]) -> Dim:
    merged: dict[Monomial, int] = {}
    for monomial, scale in terms:
        key = tuple(sorted(monomial, key=hash)) if len(monomial) > 1 else monomial
        merged[key] = merged.get(key, 0) + scale
    kept = tuple(sorted((term for term in merged.items() if term[1]), key=lambda term: hash(term[0])))
    if not kept:
        return 0
    if len(kept) == 1:
        monomial, scale = kept[0]
        if not monomial:
            return scale
        if len(monomial) == 1 and scale == 1:
            return monomial[0]
    if (known := _sums.get(kept)) is not None:
        return known
    result = Expr()
    result.extent = sum(atom.extent for monomial, _ in kept for atom in monomial) + len(kept)
    result.terms, result.low, result.high = kept, 0, 0
    result.order = hash(tuple((monomial, _fingerprint(scale)) for monomial, scale in kept))
    result.symbols = frozenset().union(*(atom.symbols for monomial, _ in kept for atom in monomial))
    for monomial, scale in kept:
        low = high = scale
        for atom in monomial:
            corners = low * atom.low, low * atom.high, high * atom.low, high * atom.high
            low, high = min(corners), max(corners)
        result.low += low
        result.high += high
    return _sums.setdefault(kept, result)


def bounds(dim: Dim) -> tuple[int, int]:
    """Limits that `dim` never leaves, by interval arithmetic."""
    return (dim.low, dim.high) if isinstance(dim, Expr) else (dim, dim)


def _never_negative(dim: Dim, depth: int = 2) -> bool:
    """Looks past the intervals, by putting a bound in the place of one min, max or quotient."""
    if bounds(dim)[0] >= 0:
        return True
    if not depth or bounds(dim)[1] < 0:
        return False
    for monomial, scale in terms_of(dim):
        if len(monomial) != 1 or not isinstance(atom := monomial[0], Call):
            continue
        rest = dim - atom * scale
        if atom.function in ("min", "max"):
            quantifier = any if (atom.function == "max") == (scale > 0) else all
            if quantifier(_never_negative(rest + arg * scale, depth - 1) for arg in atom.args):
                return True
        elif atom.function == "floordiv" and isinstance(divisor := atom.args[1], int) and divisor > 0:
            scaled = rest * divisor + (atom.args[0] - (divisor - 1) * (scale > 0)) * scale
            if _never_negative(scaled + divisor - 1, depth - 1):
                return True
    return False


def _call(function: str, args: Iterable[Dim], low: int, high: int) -> Dim:
    return low if low == high else Call(function, tuple(args), low, high)


def floordiv(a: Dim, b: Dim) -> Dim:
    """`a // b`. A factor common to both cancels, so where it is zero the result is unspecified."""
    if isinstance(b, int):
        return FUNCTIONS["floordiv"](a, b) if isinstance(a, int) or not b else _divide_by_literal(a, b)
    if a == 0:
        return 0
    if (quotient := _exact_quotient(a, b)) is not None:
        return quotient
    if len(b.terms) == 1 and (scale := b.terms[0][1]) > 1:
        quotient = _exact_quotient(a, _total([(b.terms[0][0], 1)]))
        if quotient is not None:
            return floordiv(quotient, scale)
    reach = max(map(abs, bounds(a)))
    return _call("floordiv", (a, b), 0 if bounds(a)[0] >= 0 and b.low >= 0 else -reach, reach)


def _divide_by_literal(a: Expr, b: int) -> Dim:
    if b < 0:
        return floordiv(-a, -b)
    whole = _total((m, c // b) for m, c in a.terms if not m or c % b == 0)
    rest = a - whole * b
    if isinstance(rest, int):
        return whole
    common = math.gcd(b, *(c for m, c in rest.terms if m))
    if common > 1:
        return whole + floordiv(_total((m, c // common) for m, c in rest.terms), b // common)
    for monomial, scale in rest.terms:
        if scale == 1 and len(monomial) == 1 and isinstance(inner := monomial[0], Call):
            divisor = inner.args[-1]
            if inner.function == "floordiv" and isinstance(divisor, int):
                return whole + floordiv(inner.args[0] + (rest - inner) * divisor, b * divisor)
    return whole + _call("floordiv", (rest, b), rest.low // b, rest.high // b)


def _exact_quotient(a: Dim, b: Dim) -> Dim | None:
    """Polynomial long division, where it leaves no remainder."""

    def leading(dim: Dim) -> tuple[Monomial, int]:
        return max(terms_of(dim), key=lambda term: (len(term[0]), [atom.order for atom in term[0]]))

    factors, divisor = leading(b)
    quotient: Dim = 0
    while a != 0:
        monomial, scale = leading(a)
        left = list(monomial)
        for atom in factors:
            if atom not in left:
                return None
            left.remove(atom)
        if scale % divisor:
            return None
        step = _total([(tuple(left), scale // divisor)])
        quotient, a = quotient + step, a - step * b
    return quotient


def ceildiv(a: Dim, b: Dim) -> Dim:
    """`a / b` rounded up, for a positive `b`."""
    return floordiv(a + b - 1, b)


def _flattened(function: str, dims: Iterable[Dim]) -> list[Dim]:
    nested = (dim.args if isinstance(dim, Call) and dim.function == function else (dim,) for dim in dims)
    return sorted({arg for args in nested for arg in args}, key=hash)


def _extreme(function: str, sign: int, dims: Iterable[Dim]) -> Dim:
    kept: list[Dim] = []
    for dim in _flattened(function, dims):
        if not any(_never_negative((other - dim) * sign) for other in kept):
            kept = [*(other for other in kept if not _never_negative((dim - other) * sign)), dim]
    if len(kept) == 1:
        return kept[0]
    lows, highs = zip(*map(bounds, kept), strict=True)
    return _call(function, kept, FUNCTIONS[function](lows), FUNCTIONS[function](highs))


def minimum(*dims: Dim) -> Dim:
    return _extreme("min", -1, dims)


def maximum(*dims: Dim) -> Dim:
    return _extreme("max", 1, dims)


def broadcast(*dims: Dim) -> Dim:
    """The size that is not 1, among sizes that are known to broadcast."""
    kept = [dim for dim in _flattened("broadcast", dims) if dim != 1] or [1]
    never_one = [dim for dim in kept if bounds(dim)[0] > 1 or dim == 0]
    if never_one or len(kept) == 1:
        return min(never_one or kept, key=complexity)
    lows, highs = zip(*map(bounds, kept), strict=True)
    return _call("broadcast", kept, min(lows), max(highs))


def at_least(a: Dim, b: Dim) -> Dim:
    """The condition `a >= b`."""
    if _never_negative(a - b):
        return 1
    return 0 if _never_negative(b - a - 1) else Call("not_negative", (a - b,), 0, 1)


def equal(a: Dim, b: Dim) -> Dim:
    """The condition `a == b`."""
    difference = a - b
    if isinstance(difference, int):
        return int(difference == 0)
    if _never_negative(difference - 1) or _never_negative(-difference - 1):
        return 0
    return Call("is_zero", (difference if difference.terms[0][1] > 0 else -difference,), 0, 1)


def select(condition: Dim, then: Dim, otherwise: Dim) -> Dim:
    return otherwise + condition * (then - otherwise)


def proves(condition: Dim) -> bool:
    """Whether the condition holds for every value of its symbols."""
    return bounds(condition)[0] >= 1


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def extent(dim: Dim) -> int:
    return dim.extent if isinstance(dim, Expr) else 1


def is_unwieldy(factors: Iterable[Dim]) -> bool:
    """Whether their product would have too many terms, or one of them too many parts, to work with.

    Both grow exponentially, the one with the number of factors and the other along a chain of nodes.
    """
    terms = 1
    for factor in factors:
        if isinstance(factor, Expr):
            terms *= len(factor.terms)
            if terms > MAX_TERMS or factor.extent > MAX_EXTENT:
                return True
    return False


def complexity(dim: Dim) -> int:
    """Ranks equal dimensions, so that the plainest one can stand for the others."""
    if isinstance(dim, int):
        return 0
    return sum(1 if isinstance(atom, Symbol) else 4 for m, _ in dim.terms for atom in m) + len(dim.terms)


def symbols_in(item: object) -> frozenset[Symbol]:
    """The symbols of a dimension, or of nested tuples and lists that hold some."""
    if isinstance(item, Expr):
        return item.symbols
    if isinstance(item, tuple | list):
        return frozenset().union(*map(symbols_in, item))
    return frozenset()


_SIMPLIFIERS: dict[str, Callable[..., Dim]] = {
    "floordiv": floordiv,
    "min": minimum,
    "max": maximum,
    "is_zero": lambda a: equal(a, 0),
    "not_negative": lambda a: at_least(a, 0),
    "broadcast": broadcast,
}


def _rebuild(dim: Dim, known: dict[Any, Any], functions: Mapping[str, Callable[..., Any]]) -> Any:
    if isinstance(dim, int):
        return dim
    total = 0
    for monomial, scale in dim.terms:
        for atom in monomial:
            if isinstance(atom, Call) and atom not in known:
                known[atom] = functions[atom.function](*(_rebuild(a, known, functions) for a in atom.args))
            scale = scale * known[atom]
        total = total + scale
    return total


def substitute(dim: Dim, values: Mapping[Symbol, Dim]) -> Dim:
    """Replaces some symbols, all at once, and simplifies."""
    if isinstance(dim, int) or dim.symbols.isdisjoint(values):
        return dim
    result: Dim = _rebuild(dim, {symbol: values.get(symbol, symbol) for symbol in dim.symbols}, _SIMPLIFIERS)
    return result


def evaluate(item: Any, sizes: Mapping[Symbol, int]) -> Any:
    """The value of a dimension, or of nested tuples that hold some. Anything else passes through."""
    if isinstance(item, Symbol):
        return sizes[item]
    if isinstance(item, Expr):
        return _rebuild(item, {symbol: sizes[symbol] for symbol in item.symbols}, FUNCTIONS)
    return tuple(evaluate(part, sizes) for part in item) if isinstance(item, tuple) else item
