"""Amounts that depend on the sizes of a request."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, TypeAlias

from attrs import frozen

from graph import dims
from graph.analysis.text import printable
from graph.dims import Dim, Symbol
from graph.errors import OptionError

Sizes: TypeAlias = Mapping[str, int | Sequence[int]]


@frozen
class Vocabulary:
    """The names that sizes can be given by: those of inputs, of their axes, and of what a run binds."""

    shapes: Mapping[str, Sequence[Dim]]
    aliases: Mapping[str, Dim]  # a broadcast may have joined two axes under one of their names
    meanings: Mapping[str, str]

    def resolve(self, sizes: Sizes) -> dict[str, int]:
        found: dict[str, int] = {}
        for name, given in sizes.items():
            values: list[Any] = list(given) if isinstance(given, Sequence) else [given]
            if name in self.shapes and (isinstance(given, Sequence) or name not in self.aliases):
                axes = self.shapes[name]
            elif name in self.aliases or name in self.meanings:
                axes = [self.aliases.get(name, Symbol(name))]
            else:
                raise OptionError(
                    f"{name!r} is not one of {[*self.shapes, *{**self.aliases, **self.meanings}]}"
                )
            if len(values) != len(axes) or not all(isinstance(v, Integral) and int(v) >= 0 for v in values):
                raise OptionError(f"{name!r} takes {len(axes)} size{'s' * (len(axes) != 1)}, not {given!r}")
            for axis, value in zip(axes, map(int, values), strict=True):
                low, high = dims.bounds(axis)
                if not low <= value <= high:
                    raise OptionError(
                        f"{value} does not fit {name!r}, where the size is from {low} to {high}"
                    )
                if isinstance(axis, Symbol) and found.setdefault(axis.name, value) != value:
                    raise OptionError(f"{axis.name!r} cannot be both {found[axis.name]} and {value}")
        return found


def value_at(dim: Dim, known: Mapping[str, int]) -> int | None:
    """None if it depends on a size that is not known."""
    symbols = dims.symbols_in(dim)
    if not all(symbol.name in known for symbol in symbols):
        return None
    return int(dims.evaluate(dim, {symbol: known[symbol.name] for symbol in symbols}))


@frozen(repr=False)
class Formula:
    """Printing it shows the formula, and calling it with sizes gives the number."""

    dim: Dim
    vocabulary: Vocabulary

    @property
    def symbols(self) -> list[str]:
        return sorted(symbol.name for symbol in dims.symbols_in(self.dim))

    def __call__(self, sizes: Sizes | None = None, /, **named: int | Sequence[int]) -> int:
        known = self.vocabulary.resolve({**(sizes or {}), **named})
        if (value := value_at(self.dim, known)) is None:
            meanings = self.vocabulary.meanings
            missing = (
                f"{name!r} ({meanings.get(name, 'a size')})" for name in self.symbols if name not in known
            )
            raise OptionError(f"the formula also needs {', '.join(missing)}")
        return value

    def __repr__(self) -> str:
        return printable(str(self.dim))
