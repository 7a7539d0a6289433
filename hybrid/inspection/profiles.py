"""A profile, as a table, a timeline and a Chrome trace. All three show the mean run."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from attrs import Factory, define

from graph.analysis.analysis import Row
from graph.analysis.page import Bar, Cell, Chart, Page, Table
from graph.analysis.survey import Entry
from graph.analysis.text import clipped, columns, counted, duration, printable
from graph.analysis.views import graph_page
from graph.ir import Origin
from hybrid.inspection.analysis import ModelAnalysis
from hybrid.model import HybridModel

LANE = 26  # pixels
SHOWN_ROWS = 20
_TONES = {"contraction": "product", "winograd": "product", "attention": "control", "window": "python"}


@define(eq=False)
class Tally:
    """A run, a task or a kernel. `work` has the FLOPs of each of its nodes in one run."""

    kind: str
    executor: str
    name: str
    work: dict[Origin, int] = Factory(dict)
    seconds: float = 0
    calls: int = 0
    parts: dict[object, Tally] = Factory(dict)

    def add(self, seconds: float, calls: int = 1) -> None:
        self.seconds += seconds
        self.calls += calls

    @property
    def flops(self) -> int:
        return sum(self.work.values()) + sum(part.flops for part in self.parts.values())


class Profile:
    """`seconds` is the mean time of a run. Printing it shows the slowest kernels."""

    def __init__(self, model: HybridModel, run: Tally, runs: int, sizes: dict[str, int]) -> None:
        self.model, self.runs, self.seconds, self.flops = model, runs, run.seconds / runs, run.flops
        self._run, self._sizes = run, sizes

    @cached_property
    def _analysis(self) -> ModelAnalysis:
        return ModelAnalysis(self.model)

    def _entries(self, tally: Tally) -> dict[Entry, int]:
        """With their FLOPs, the largest first."""
        found: dict[Entry, int] = {}
        for origin, flops in tally.work.items():
            entries = self._analysis.survey.behind(origin)
            for entry in entries:
                found[entry] = found.get(entry, 0) + flops // len(entries)
        return dict(sorted(found.items(), key=lambda item: -item[1]))

    def _walk(self, tally: Tally, start: float = 0, depth: int = 0) -> Iterator[tuple[Tally, float, int]]:
        """Lays the parts of each tally end to end, from its own start."""
        for part in tally.parts.values():
            if part.calls:
                yield part, start, depth
                yield from self._walk(part, start, depth + 1)
                start += part.seconds / self.runs

    def rows(self) -> list[Row]:
        """Each task, followed by the kernels or tasks inside it."""
        rows = []
        for tally, start, depth in self._walk(self._run):
            seconds, flops = tally.seconds / self.runs, tally.flops
            rows.append(
                {
                    "kind": tally.kind,
                    "depth": depth,
                    "executor": tally.executor,
                    "name": printable(tally.name),
                    "nodes": [entry.key for entry in self._entries(tally)],
                    "calls": tally.calls / self.runs,
                    "start": start,
                    "seconds": seconds,
                    "own_seconds": seconds - sum(part.seconds for part in tally.parts.values()) / self.runs,
                    "flops": flops,
                    "gflops": flops / seconds / 1e9 if seconds else 0.0,
                }
            )
        return rows

    def slowest(self) -> list[Row]:
        """The rows by their own time, which leaves out what is inside them."""
        return sorted(self.rows(), key=lambda row: -row["own_seconds"])

    def chrome_trace(self) -> dict[str, Any]:
        """In the trace event format, which ui.perfetto.dev and chrome://tracing open."""
        events: list[Row] = [{"ph": "M", "pid": 1, "name": "process_name", "args": {"name": self.model.name}}]
        for row in self.rows():
            # Whole nanoseconds, so that rounding cannot make neighbours overlap.
            start, end = (round(time * 1e9) for time in (row["start"], row["start"] + row["seconds"]))
            details = {name: row[name] for name in ("executor", "nodes", "calls", "flops", "gflops")}
            place = {"ph": "X", "pid": 1, "tid": 1, "ts": start / 1e3, "dur": (end - start) / 1e3}
            events.append({"name": _label(row), "cat": row["kind"], **place, "args": details})
        return {"traceEvents": events, "displayTimeUnit": "ns"}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the Chrome trace."""
        Path(path).write_text(json.dumps(self.chrome_trace()), encoding="utf-8")

    def _cells(self, row: Row, most: float = 1) -> list[Cell]:
        own, is_leaf = row["own_seconds"], row["own_seconds"] == row["seconds"]
        rate = row["gflops"] * is_leaf
        return [
            Cell(duration(own), own, own / most),
            Cell(f"{own / self.seconds:.1%}", own),
            Cell(f"{rate:.1f}" if rate else "", rate),
            Cell(f"{row['calls']:g}", row["calls"]),
        ]

    def describe(self, top: int = SHOWN_ROWS) -> str:
        rows = self.slowest()
        lines = [["time", "share", "GFLOP/s", "calls", "kernel", "nodes"]]
        lines += [[*(c.text for c in self._cells(r)), clipped(_name(r), 56), _nodes(r)] for r in rows[:top]]
        rest = sum(row["own_seconds"] for row in rows[top:])
        if rows[top:]:
            lines.append(
                [duration(rest), f"{rest / self.seconds:.1%}", "", "", f"{len(rows) - top} more", ""]
            )
        outside = self.seconds - sum(row["own_seconds"] for row in rows)
        lines.append(
            [duration(outside), f"{outside / self.seconds:.1%}", "", "", "checks and the profiler", ""]
        )
        rate = self.flops / self.seconds / 1e9
        heading = (
            f"{duration(self.seconds)} a run, the mean of {counted(self.runs, 'run')}, at {rate:.1f} GFLOP/s"
        )
        return f"{heading}\n{columns(lines, right=range(4))}"

    def page(self) -> Page:
        """The model's page, with a timeline, and with time as the cost of each node."""
        analysis, times = self._analysis, dict[Entry, float]()
        for tally, _, _ in self._walk(self._run):
            if not tally.parts and (entries := self._entries(tally)):
                total = sum(entries.values())
                for entry, flops in entries.items():
                    share = flops / total if total else 1 / len(entries)
                    times[entry] = times.get(entry, 0) + share * tally.seconds / self.runs
        known = analysis.example_sizes({})
        known |= {name: size for name, size in self._sizes.items() if name in known and size >= 0}
        page = analysis.complete(graph_page(analysis, analysis.diagram(times, duration), known), known)
        page.cards[:0] = [
            (duration(self.seconds), "mean run"),
            (f"{self.flops / self.seconds / 1e9:.1f}", "GFLOP/s"),
        ]
        page.tabs, page.first_tab = {"Profile": [self._timeline(), self._table()], **page.tabs}, "Profile"
        return page

    def _timeline(self) -> Chart:
        bars = [
            Bar(
                row["start"] / self.seconds,
                row["seconds"] / self.seconds,
                row["depth"] * LANE,
                LANE - 2,
                "/".join(_label(row).split("/")[-3:]),
                f"{_name(row)}\n{_nodes(row)}\n{duration(row['seconds'])}, {row['gflops']:.1f} GFLOP/s",
                _TONES.get(row["name"].split()[0], "arithmetic")
                if row["kind"] == "kernel"
                else row["executor"],
                next(iter(row["nodes"]), None),
            )
            for row in self.rows()
        ]
        note = f"The mean of {counted(self.runs, 'run')}. All the calls of a kernel in a loop make one bar."
        scale, unit = (1e3, "ms") if self.seconds > 2e-3 else (1e6, "µs")
        return Chart("Timeline", note, bars, self.seconds * scale, unit)

    def _table(self) -> Table:
        rows = self.slowest()
        cells: list[list[str | Cell]] = [
            [_name(row), _nodes(row), *self._cells(row, rows[0]["own_seconds"])] for row in rows
        ]
        names = "kernel", "nodes", "time", "share", "GFLOP/s", "calls"
        note = "A task's time leaves out the kernels and tasks inside it."
        return Table(
            "Kernels and tasks", note, names, cells, [next(iter(row["nodes"]), None) for row in rows]
        )

    def _repr_html_(self) -> str:
        return self.page()._repr_html_()

    def __repr__(self) -> str:
        return self.describe()


def _name(row: Row) -> str:
    if row["kind"] == "kernel":
        return str(row["name"])
    return "native region" if row["name"] == "compiled" else f"{row['executor']} {row['name']}"


def _nodes(row: Row) -> str:
    first, more = row["nodes"][:1], len(row["nodes"]) - 1
    return clipped("".join(first), 80) + f" and {more} more" * (more > 0)


def _label(row: Row) -> str:
    return row["nodes"][0] if row["kind"] == "kernel" and row["nodes"] else _name(row)
