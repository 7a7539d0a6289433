"""What the commands share: the options of `load`, a progress bar, and the two kinds of output."""

from __future__ import annotations

import argparse
import json
import math
import sys
from collections.abc import Container
from typing import Any

from graph.analysis.text import printable
from hybrid.network import Network, load
from hybrid.options import DEFINITIONS, LIMITS
from hybrid.packed.keys import add_key, key_of

BAR_WIDTH = 30


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of 1 or more")
    return int(text)


def add_model(parser: argparse.ArgumentParser, *, builds: bool = True) -> None:
    """The model, `--json`, the limits, and the options of `load` if the command `builds` a plan."""
    parser.add_argument("model", metavar="MODEL", help="an .onnx or .hybrid file")
    parser.add_argument("--graph", metavar="NAME", help="which graph of a .hybrid file (default: the first)")
    add_key(parser)
    parser.add_argument("--json", action="store_true", help="report as JSON")
    add_options(parser, LIMITS, "limits")
    if builds:
        add_options(parser, DEFINITIONS.keys() - {"enable_compress_weight", "compress_weight_conf", *LIMITS})


def add_options(
    parser: argparse.ArgumentParser, chosen: Container[str], title: str = "options of the build"
) -> None:
    add = parser.add_argument_group(title).add_argument
    for name, option in DEFINITIONS.items():
        if option.form and name in chosen:
            flags = dict.fromkeys((f"--{name}", f"--{name.replace('_', '-')}"))
            add(*flags, type=option.from_text, metavar=option.form, help=option.help)


def options_of(args: argparse.Namespace) -> dict[str, Any]:
    given = {name: getattr(args, name, None) for name in (*DEFINITIONS, "graph")} | {"key": key_of(args)}
    return {name: value for name, value in given.items() if value is not None}


def _draw_bar(done: int, total: int) -> None:
    filled = BAR_WIDTH * done // max(total, 1)
    bar = f"{'#' * filled:{BAR_WIDTH}}"
    print(f"\rcompiling [{bar}] {100 * done // max(total, 1):3}%", end="", file=sys.stderr, flush=True)


def load_showing_progress(source: Any, **options: Any) -> Network:
    if not sys.stderr.isatty():
        return load(source, **options)
    try:
        _draw_bar(0, 1)
        return load(source, progress=_draw_bar, **options)
    finally:
        print("\r\x1b[K", end="", file=sys.stderr, flush=True)


def say(*lines: str) -> None:
    for line in lines:
        print(printable(line))


def _finite(item: Any) -> Any:
    if isinstance(item, dict):
        return {key: _finite(value) for key, value in item.items()}
    if isinstance(item, list | tuple):
        return list(map(_finite, item))
    return str(item) if isinstance(item, float) and not math.isfinite(item) else item


def print_json(report: Any) -> None:
    """JSON has no NaN or infinity, so those become strings."""
    print(json.dumps(_finite(report), indent=2))
