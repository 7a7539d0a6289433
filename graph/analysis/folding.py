"""Folds a list of nodes into groups: by the scopes in their names, and long runs without any by position.

No group both feeds another and reads from it, so the picture always flows one way.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from heapq import heapify, heappop, heappush
from itertools import groupby

from attrs import Factory, define

from graph.analysis.survey import Entry

FEW = 12  # nodes, which need no folding
MIN_GROUP = 3
MAX_ITEMS = 32
RUN_LENGTH = 16


@define(eq=False)
class Group:
    title: str
    items: list[Entry | Group]


@define(eq=False)
class _Part:
    scope: str
    position: int
    entries: list[Entry] = Factory(list)
    readers: set[_Part] = Factory(set)

    def leads_to(self, targets: set[_Part]) -> bool:
        seen, front = set(self.readers), set(self.readers)
        while front and front.isdisjoint(targets):
            front = {reader for part in front for reader in part.readers} - seen
            seen |= front
        return bool(front)


def _scope(entry: Entry, depth: int) -> str:
    return "".join([part for part in entry.key.split("/")[:-1] if part][depth : depth + 1])


def _parts(entries: Sequence[Entry], before: Mapping[Entry, Iterable[Entry]], depth: int) -> list[_Part]:
    """In an order that can run. A scope that is left and entered again makes several."""
    homes: dict[Entry, _Part] = {}
    latest: dict[str, _Part] = {}
    for position, entry in enumerate(entries):
        scope = _scope(entry, depth)
        part = latest.get(scope) if scope else None
        read = {
            homes[other] for other in before.get(entry, ()) if other in homes and homes[other] is not part
        }
        if part is None or (read and part.leads_to(read)):
            read |= {part} if part else set()
            part = latest[scope] = _Part(scope, position)
        part.entries.append(entry)
        homes[entry] = part
        for other in read:
            other.readers.add(part)
    waiting = Counter(reader for part in set(homes.values()) for reader in part.readers)
    ready = [part.position for part in set(homes.values()) if not waiting[part]]
    heapify(ready)
    ordered = []
    while ready:
        ordered.append(homes[entries[heappop(ready)]])
        for reader in ordered[-1].readers:
            waiting[reader] -= 1
            if not waiting[reader]:
                heappush(ready, reader.position)
    return _rejoined(ordered)


def _rejoined(ordered: list[_Part]) -> list[_Part]:
    """A scope takes in the unscoped nodes that cut it, which a function that it calls has often made."""
    joined: list[_Part] = []
    last = 0  # the place of the last part that has a scope
    for part in ordered:
        if part.scope and joined and joined[last].scope == part.scope:
            joined[last].entries += [entry for cut in (*joined[last + 1 :], part) for entry in cut.entries]
            del joined[last + 1 :]
        else:
            last = len(joined) if part.scope else last
            joined.append(part)
    return joined


def fold(
    entries: Sequence[Entry], before: Mapping[Entry, Iterable[Entry]], depth: int = 0
) -> list[Entry | Group]:
    """`before` has what each entry reads. The names of the entries agree in their first `depth` scopes."""
    if len(entries) <= FEW:
        return list(entries)
    parts = _parts(entries, before, depth)
    if len(parts) == 1:
        return fold(entries, before, depth + 1)
    items: list[Entry | Group] = []
    for part in parts:
        is_group = len(part.entries) >= MIN_GROUP
        items += [Group(part.scope, fold(part.entries, before, depth + 1))] if is_group else part.entries
    if len(items) > MAX_ITEMS:
        runs = [(small, list(run)) for small, run in groupby(items, lambda item: len(_leaves(item)) <= FEW)]
        if len(runs) > 1:
            items = [x for small, run in runs for x in ([_run(run)] if small and len(run) > FEW else run)]
    return _bounded(items)


def _leaves(item: Entry | Group) -> list[Entry]:
    return [item] if isinstance(item, Entry) else [leaf for inner in item.items for leaf in _leaves(inner)]


def _run(items: list[Entry | Group]) -> Group:
    """It is named after the scopes at its ends, or else after its commonest operators."""
    titles = [item.title for item in items if isinstance(item, Group) and "…" not in item.title]
    if len(ends := list(dict.fromkeys(titles[:1] + titles[-1:]))) == 2:
        return Group(" … ".join(ends), _bounded(items))
    operators = Counter(leaf.operator for item in items for leaf in _leaves(item))
    return Group(
        ", ".join([*ends, *(name for name, _ in operators.most_common(3))][:3]) + " …", _bounded(items)
    )


def _bounded(items: list[Entry | Group]) -> list[Entry | Group]:
    if len(items) <= MAX_ITEMS:
        return items
    length = -(-len(items) // min(-(-len(items) // RUN_LENGTH), RUN_LENGTH))
    runs = (items[start : start + length] for start in range(0, len(items), length))
    return [_run(run) if len(run) > 1 else run[0] for run in runs]
