"""One HTML file that needs nothing else. All that comes from a model travels as JSON, and is set as text."""

from __future__ import annotations

import base64
import hashlib
import html
import json
import os
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from attrs import Factory, asdict, define, frozen

FRAME_HEIGHT = 680


@frozen
class Cell:
    """A number that sorts by `value`. A `share` between 0 and 1 is drawn as a bar."""

    text: str
    value: float = 0
    share: float = 0


@frozen
class Table:
    """A click on a row shows the node that has its key."""

    title: str
    note: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str | Cell]]
    keys: Sequence[str | None] = ()


@frozen
class Bar:
    """`x` and `width` are shares of the chart's width. `y` and `height` are pixels."""

    x: float
    width: float
    y: float
    height: float
    label: str
    tip: str
    tone: str
    key: str | None = None


@frozen
class Chart:
    """The horizontal axis runs from 0 to `span`, in `unit`s."""

    title: str
    note: str
    bars: Sequence[Bar]
    span: float
    unit: str


@define(repr=False)
class Page:
    """It shows in a notebook. `cards` are headline figures, and `facts` the sections of the side panel."""

    title: str
    cards: list[tuple[str, str]]
    facts: dict[str, list[tuple[str, str]]]
    picture: dict[str, Any] | None
    tabs: dict[str, list[Table | Chart]] = Factory(dict)
    first_tab: str = "Graph"

    @property
    def html(self) -> str:
        folder = files(__package__) / "assets"
        style = (folder / "page.css").read_text(encoding="utf-8")
        script = "\n".join((folder / name).read_text(encoding="utf-8") for name in ("picture.js", "page.js"))
        digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
        data = {**asdict(self, filter=lambda field, _: field.name != "picture"), "picture": self.picture}
        return (
            '<!doctype html>\n<html lang="en"><meta charset="utf-8">\n'
            '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
            '<meta http-equiv="Content-Security-Policy" '
            f"content=\"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'\">\n"
            f"<title>{html.escape(self.title)}</title>\n<style>{style}</style>\n<body>\n"
            "<noscript>This page needs JavaScript. In Jupyter, trust the notebook.</noscript>\n"
            f'<script type="application/json" id="data">{_inert(data)}</script>\n'
            f"<script>{script}</script>\n</html>\n"
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        Path(path).write_text(self.html, encoding="utf-8")

    def _repr_html_(self) -> str:
        """A frame keeps the page's styles and script apart from the notebook's."""
        style = f"width:100%;height:{FRAME_HEIGHT}px;border:1px solid #8884;border-radius:8px;box-sizing:border-box"
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(self.html)}"></iframe>'

    def __repr__(self) -> str:
        return f"<Page {self.title}>"


def _inert(data: object) -> str:
    """JSON that cannot end its script element."""
    return json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
