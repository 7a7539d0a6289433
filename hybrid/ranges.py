"""Parses `input_shape_range`. What the ranges apply to is settled in `hybrid.inputs`."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple, NoReturn

from graph.dims import MAX_SIZE
from graph.errors import OptionError

FORMS = '"ids:[1~64, 1~512];mask:[-1, 8]", "[1~64, 8],[]", {"ids": [(1, 64), 8]} or {"batch": (1, 64)}'


class Range(NamedTuple):
    """The sizes that an axis may have, both ends included."""

    low: int = 0
    high: int = MAX_SIZE

    def __str__(self) -> str:
        if self.low == self.high:
            return str(self.low)
        return f"{self.low} or more" if self.high == MAX_SIZE else f"{self.low}~{self.high}"


# Keyed by an input's position, or by the name of an input or a dimension. The value of a name stays as it was
# written, since `(1, 64)` is a range for a dimension and a shape for an input.
Ranges = tuple[tuple[int | str, Any], ...]


def _refuse(problem: str) -> NoReturn:
    raise OptionError(f"input_shape_range: {problem}. Valid forms are {FORMS}")


def parse_axis(item: Any) -> Range:
    """From `n`, `-1`, `"a~b"`, `(a, b)`, `(a, None)` or a `range`."""
    bounds = item
    if isinstance(item, str):
        if not re.fullmatch(r"\s*(-1|[0-9]+|[0-9]+\s*~\s*[0-9]+)\s*", item):
            _refuse(f"{item.strip()!r} is not a size, a~b with no negative bound, or -1")
        bounds = [int(part) for part in item.split("~")] if "~" in item else int(item)
    elif isinstance(item, range) and item.step == 1:
        bounds = item.start, item.stop - 1
    if isinstance(bounds, Integral):
        bounds = (1, None) if bounds == -1 else (bounds, bounds)
    if not isinstance(bounds, tuple | list) or len(bounds) != 2:
        _refuse(f"{item!r} is not a size or a pair of bounds")
    low, high = bounds[0], MAX_SIZE if bounds[1] is None else bounds[1]
    if not isinstance(low, Integral) or not isinstance(high, Integral) or int(low) < 0:
        _refuse(f"the bounds of {item!r} must be integers, and not negative")
    if int(low) > min(int(high), MAX_SIZE):
        _refuse(f"the bounds of {item!r} are reversed or too large")
    return Range(int(low), min(int(high), MAX_SIZE))


def parse_shape(item: Any) -> tuple[Range, ...]:
    """From `"[1~2, 3]"` or a list of axes."""
    if isinstance(item, str):
        match = re.fullmatch(r"\s*\[([^\[\]]*)\]\s*", item)
        if match is None:
            _refuse(f"{item.strip()!r} is not a list of sizes in square brackets")
        item = match[1].split(",") if match[1].strip() else []
    if not isinstance(item, tuple | list):
        _refuse(f"{item!r} is not a list with one entry for each axis")
    return tuple(map(parse_axis, item))


def parse_ranges(value: Any) -> Ranges:
    if value is None:
        return ()
    if isinstance(value, Mapping):
        if not all(isinstance(name, str) for name in value):
            _refuse("the keys must be names")
        return tuple((name, tuple(item) if isinstance(item, list) else item) for name, item in value.items())
    if isinstance(value, str) and (":" in value or not value.lstrip().startswith("[")):
        return _parse_named(value)
    if isinstance(value, str):
        value = re.split(r"(?<=\])\s*,", value)
    if not isinstance(value, Sequence):
        _refuse(f"{value!r} is no string, dict or list")
    return tuple(enumerate(map(parse_shape, value)))


def _parse_named(text: str) -> Ranges:
    found: dict[int | str, Any] = {}
    for entry in filter(str.strip, text.split(";")):
        name, colon, shape = (part.strip() for part in entry.rpartition(":"))
        if not colon or not name:
            _refuse(f"{entry.strip()!r} lacks a name and a colon")
        if name in found:
            _refuse(f"{name!r} is given twice")
        found[name] = parse_shape(shape)
    return tuple(found.items())


def write_ranges(ranges: Ranges) -> Any:
    """As JSON holds them, in a form that `parse_ranges` takes."""

    def plain(item: Any) -> Any:
        if isinstance(item, range):
            return plain(parse_axis(item))
        if isinstance(item, tuple | list):
            return list(map(plain, item))
        return int(item) if isinstance(item, Integral) else item

    written = {key: plain(item) for key, item in ranges}
    return list(written.values()) if 0 in written else written
