"""Places the children of each box, folded, with Graphviz. The page makes room when one is opened.

Graphviz sees only numbers and sizes. So no name can break its input, it needs no fonts, and boxes of
one structure, such as a model's layers, share a layout.
"""

from __future__ import annotations

import json
import threading
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

POINTS = 72  # in one of Graphviz's inches
LABEL_HEIGHT = 13
_SETTINGS = (
    'graph [nodesep=0.3 ranksep=0.34 nslimit=8 mclimit=0.5]; node [shape=box fixedsize=true label=""]; '
    "edge [dir=none tailport=s headport=n]"
)
_in_graphviz = threading.Lock()  # it has global state


def is_available() -> bool:
    try:
        import pygraphviz  # noqa: F401
    except ImportError:
        return False
    return True


def place(sizes: Sequence[tuple[int, int]], edges: Sequence[tuple[int, int, int]]) -> dict[str, Any]:
    """From each box's width and height, and each edge's ends and the width of its label, or 0.

    Gives the `size` of the whole, the `centres` of the boxes, each edge's Bézier points as `routes`,
    and the centres of the `labels`. The origin is at the top left.
    """
    lines = [f"{k} [width={w / POINTS:.3f} height={h / POINTS:.3f}]" for k, (w, h) in enumerate(sizes)]
    for number, (source, target, width) in enumerate(edges):
        room = f'<<table fixedsize="true" width="{width}" height="{LABEL_HEIGHT}"><tr><td></td></tr></table>>'
        lines.append(f"{source} -> {target} [id={number}{f' label={room}' if width else ''}]")
    return _run("digraph {" + "; ".join([_SETTINGS, *lines]) + "}")


@lru_cache(maxsize=256)
def _run(source: str) -> dict[str, Any]:
    import pygraphviz

    with _in_graphviz:
        result = json.loads(pygraphviz.AGraph(string=source).draw(format="json0", prog="dot"))
    _, _, width, height = map(float, result["bb"].split(","))

    def point(text: str) -> list[int]:
        x, y = map(float, text.split(","))
        return [round(x), round(height - y)]

    edges = sorted(result.get("edges", ()), key=lambda edge: int(edge["id"]))
    return {
        "size": [round(width), round(height)],
        "centres": [point(box["pos"]) for box in sorted(result["objects"], key=lambda box: int(box["name"]))],
        "routes": [[point(text) for text in edge.get("pos", "").split()] for edge in edges],
        "labels": [point(edge["lp"]) if "lp" in edge else None for edge in edges],
    }
