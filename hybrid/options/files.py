"""Options that name a file. Each also takes the file's content as a list or a dict, and is saved as that."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from attrs import frozen

from graph.errors import OptionError
from hybrid.options.values import names

MIXLIST_FORM = '{"white-list": {"to-add": ["Add"], "to-remove": ["Conv"]}, "black-list": {...}}'


def is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def read_text(option: str, path: str | os.PathLike[str]) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise OptionError(f"{option}: {str(path)!r} must be saved as UTF-8: {error}") from None
    except (OSError, ValueError) as error:
        raise OptionError(f"{option}: cannot read the file {str(path)!r}: {error}") from None


def name_list(option: str, separators: str) -> Callable[[Any], tuple[str, ...]]:
    def parse(value: Any) -> tuple[str, ...]:
        given = re.split(f"[{separators}]", read_text(option, value)) if is_path(value) else value
        if not isinstance(given, list | tuple | set) or not all(isinstance(name, str) for name in given):
            raise ValueError("the path of a file, or a list of names")
        return tuple(dict.fromkeys(filter(None, map(str.strip, given))))

    return parse


@frozen
class Mixlist:
    """Changes to the lists of mixed precision, as (list, "to-add" or "to-remove", operator type)."""

    changes: tuple[tuple[str, str, str], ...] = ()

    def listed(self, colour: str, action: str) -> set[str]:
        return {op for *place, op in self.changes if place == [f"{colour}-list", f"to-{action}"]}

    def written(self) -> dict[str, Any]:
        lists: dict[str, Any] = {}
        for colour, action, op in self.changes:
            lists.setdefault(colour, {}).setdefault(action, []).append(op)
        return lists


def _entries(item: Any, *keys: str) -> list[tuple[str, Any]]:
    if not isinstance(item, Mapping) or not item.keys() <= set(keys):
        found = list(item) if isinstance(item, Mapping) else item
        raise OptionError(
            f"modify_mixlist: expected the keys {list(keys)}, not {found!r}, as in {MIXLIST_FORM}"
        )
    return sorted(item.items())


def parse_mixlist(value: Any) -> Mixlist:
    if is_path(value):
        try:
            value = json.loads(read_text("modify_mixlist", value))
        except json.JSONDecodeError as error:
            raise OptionError(f"modify_mixlist: {str(value)!r} is not JSON: {error}") from None
    changes: list[tuple[str, str, str]] = []
    for colour, actions in _entries(value, "white-list", "black-list"):
        for action, ops in _entries(actions, "to-add", "to-remove"):
            try:
                changes += [(colour, action, op.strip()) for op in (names(ops) if ops != [] else ())]
            except ValueError:
                raise OptionError(
                    f"modify_mixlist: {action} of {colour} must list operator types, not {ops!r}"
                ) from None
    mixlist = Mixlist(tuple(changes))
    if both := mixlist.listed("white", "add") & mixlist.listed("black", "add"):
        raise OptionError(f"modify_mixlist adds {', '.join(sorted(both))} to both lists")
    return mixlist
