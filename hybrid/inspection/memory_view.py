"""The picture of a memory plan: time runs to the right, and each block is a band as tall as it is large."""

from __future__ import annotations

from collections.abc import Sequence

from graph.analysis.analysis import Row
from graph.analysis.page import Bar, Cell, Chart, Table
from graph.analysis.text import scaled
from graph.analysis.views import amount_cell

HEIGHT = 280  # pixels, which the blocks share
THINNEST = 3


def memory_tab(buffers: Sequence[Row], total: str) -> list[Table | Chart]:
    blocks: dict[tuple[int, int], int] = {}
    steps: dict[int, int] = {}
    for row in buffers:
        block = row["region"], row["block"]
        blocks[block] = max(blocks.get(block, 0), row["bytes"])
        steps[row["region"]] = max(steps.get(row["region"], 0), row["last"] + 1)
    scale, span = HEIGHT / max(sum(blocks.values()), 1), sum(steps.values())
    starts = {region: sum(count for other, count in steps.items() if other < region) for region in steps}
    tops, top = {}, 0.0
    for block in sorted(blocks, key=lambda block: -blocks[block]):
        tops[block] = top
        top += max(blocks[block] * scale, THINNEST) + 2
    bars = [
        Bar(
            (starts[row["region"]] + row["first"]) / span,
            (row["last"] + 1 - row["first"]) / span,
            tops[row["region"], row["block"]],
            max(row["bytes"] * scale, THINNEST),
            scaled(row["bytes"], "B"),
            f"{row['node']}\n{scaled(row['bytes'], 'B')} = {row['formula']}",
            "native",
            row["node"],
        )
        for row in buffers
    ]
    unshared = scaled(sum(row["bytes"] for row in buffers), "B")
    note = (
        f"{len(buffers):,} buffers, of {unshared} in all, take turns in {len(blocks)} blocks of {total}. "
        "Each band is a block, and each bar a buffer from the step that writes it to the last that reads it."
    )
    most = max(blocks.values())
    rows = [
        (
            row["node"] or "",
            row["formula"],
            *(Cell(str(row[name]), row[name]) for name in ("region", "block", "first", "last")),
            amount_cell(row["bytes"], "B", most),
        )
        for row in buffers
    ]
    columns = "written by", "bytes", "region", "block", "first step", "last step", "size"
    return [
        Chart("Scratch memory", note, bars, span, ""),
        Table("Buffers", "", columns, rows, [row["node"] for row in buffers]),
    ]
