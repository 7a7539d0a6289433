"""Parsers of simple option values. Each raises ValueError with what it expects."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from difflib import get_close_matches
from numbers import Integral, Real
from typing import Any

import numpy as np

from executors.collective.channel import place
from graph.errors import OptionError
from graph.python import PythonOp, op

OUTPUT_TYPES = {"FP32": "float32", "FP16": "float16", "UINT8": "uint8"}
MAX_DEPTH, MAX_BITS = 16, 512


def suggestion(name: object, known: Iterable[str]) -> str:
    nearest = get_close_matches(str(name), list(known), 1)
    return f" (did you mean {nearest[0]!r}?)" if nearest else ""


def plain(name: str, value: Any, depth: int = 0) -> Any:
    """With lists in place of NumPy's arrays. It refuses what no option takes and no message could show."""
    if depth > MAX_DEPTH:
        raise OptionError(f"{name} nests too deeply")
    if isinstance(value, int) and value.bit_length() > MAX_BITS:
        raise OptionError(f"{name} holds an integer of more than {MAX_BITS} bits")
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if type(value) in (list, tuple):
        return type(value)(plain(name, item, depth + 1) for item in value)
    if type(value) is dict:
        return {key: plain(name, item, depth + 1) for key, item in value.items()}
    return value


def is_whole(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def integer(low: int) -> Callable[[Any], int]:
    def parse(value: Any) -> int:
        if not is_whole(value) or value < low:
            raise ValueError(f"an integer of at least {low}")
        return int(value)

    return parse


def device(value: Any) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"(cpu|cuda)(:[0-9]{1,9}){0,2}", value):
        raise ValueError(
            "'cpu' or 'cuda', or either with a device id and a stream id, as in 'cuda:1' or 'cuda:1:2'"
        )
    return value


def seconds(value: Any) -> float:
    if not isinstance(value, Real) or isinstance(value, bool) or not 0 < float(value) < float("inf"):
        raise ValueError("a positive number of seconds")
    return float(value)


def shard(value: Any) -> tuple[int, int] | None:
    if isinstance(value, bool):
        return place() if value else None
    pair = tuple(value) if isinstance(value, tuple | list) else ()
    if len(pair) != 2 or not all(map(is_whole, pair)) or not 0 <= pair[0] < pair[1]:
        raise ValueError("True, or a rank and the number of ranks")
    return int(pair[0]), int(pair[1])


def positive(name: str, value: Any) -> int:
    if not is_whole(value) or value < 1:
        raise OptionError(f"{name} must be an integer of at least 1, not {value!r}")
    return int(value)


def one_of(*choices: object) -> Callable[[Any], Any]:
    def parse(value: Any) -> Any:
        if not isinstance(value, str | Integral) or value not in choices:
            raise ValueError(" or ".join(map(repr, choices)))
        return choices[choices.index(value)]

    return parse


def names(value: Any) -> tuple[str, ...]:
    given = (value,) if isinstance(value, str) or not isinstance(value, Iterable) else tuple(value)
    if not given or not all(isinstance(name, str) for name in given):
        raise ValueError("a list of one or more names")
    return tuple(dict.fromkeys(given))


def comma_separated(value: Any) -> tuple[str, ...]:
    return names(list(filter(None, map(str.strip, value.split(",")))) if isinstance(value, str) else value)


def rewrite_names(value: Any) -> tuple[str, ...]:
    from graph import rewrites

    given = names(value) if value else ()
    if not set(given) <= set(rewrites.names()):
        raise ValueError(f"among {', '.join(rewrites.names())}")
    return tuple(sorted(given))


def progress_function(value: Any) -> Any:
    if not callable(value):
        raise ValueError("a function of (done, total)")
    return value


def flag(value: Any) -> bool:
    if not isinstance(value, bool | str) or value not in (True, False, "true", "false"):
        raise ValueError("True, False, 'true' or 'false'")
    return value in (True, "true")


def bit(value: Any) -> bool:
    return bool(int(one_of(0, 1, "0", "1")(value)))


def python_operators(value: Any) -> tuple[tuple[str, PythonOp], ...]:
    if not isinstance(value, Mapping) or not all(isinstance(name, str) and "::" in name for name in value):
        raise ValueError("a dict from 'domain::OpType' to a function")
    return tuple((name, f if isinstance(f, PythonOp) else op(f)) for name, f in sorted(value.items()))


def output_types(value: Any) -> tuple[tuple[str, str], ...]:
    """Pairs of a target, which is empty for all outputs, and the name of a dtype."""
    if isinstance(value, str):
        pairs = [entry.rpartition(":")[::2] for entry in value.split(";") if entry.strip()]
    else:
        pairs = list(value.items()) if isinstance(value, Mapping) else [("", value)]
    found = {}
    for target, given in pairs:
        name = str(getattr(given, "__name__", given)).strip()
        found[str(target).strip()] = OUTPUT_TYPES.get(name, name)
    if not found or len(found) < len(pairs) or not set(found.values()) <= set(OUTPUT_TYPES.values()):
        raise ValueError(
            f"{' or '.join(map(repr, OUTPUT_TYPES))}, 'node:index:FP16;...' or {{output: 'FP16'}}, "
            "with each output once"
        )
    return tuple(found.items())
