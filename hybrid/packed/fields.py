"""Takes values from JSON that nobody has vouched for."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from reprlib import repr as brief
from typing import Any, TypeVar

from graph.errors import ModelError

T = TypeVar("T")


@contextmanager
def well_formed(label: str) -> Iterator[None]:
    """Blames the file for whatever goes wrong while its structure is read."""
    try:
        yield
    except KeyError as error:
        raise ModelError(f"{label} is malformed: it lacks {error}") from None
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise ModelError(f"{label} is malformed: {error}") from None
    except MemoryError:
        raise ModelError(f"there is not enough memory to read {label}") from None


def expect(item: Any, kind: type[T]) -> T:
    if type(item) is not kind:
        raise TypeError(f"expected {kind.__name__}, not {brief(item)}")
    return item


def optional(item: Any, kind: type[T]) -> T | None:
    return None if item is None else expect(item, kind)


def each(items: Any, kind: type[T]) -> list[T]:
    return [expect(item, kind) for item in expect(items, list)]


def natural(item: Any, below: int = 1 << 63) -> int:
    if not 0 <= (number := expect(item, int)) < below:
        raise ValueError(f"expected a number from 0 and below {below}, not {brief(item)}")
    return number


def pick(items: Sequence[T], index: Any, what: str) -> T:
    if not 0 <= (position := expect(index, int)) < len(items):
        raise ValueError(f"it refers to {what} {brief(index)}, but there are {len(items)}")
    return items[position]


def to_json(item: Any) -> bytes:
    return json.dumps(item, separators=(",", ":"), allow_nan=False).encode()


def from_json(data: memoryview) -> dict[str, Any]:
    return expect(json.loads(str(data, "utf-8")), dict)
