"""Fills a page from an analysis: its picture, its side panel and its tables."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from graph.analysis import layout
from graph.analysis.diagram import Box, Diagram, Facts, shape_text
from graph.analysis.formula import value_at
from graph.analysis.page import Cell, Page, Table
from graph.analysis.survey import Entry
from graph.analysis.text import clipped, printable, scaled
from graph.ir import Constant, Graph

if TYPE_CHECKING:
    from graph.analysis.analysis import GraphAnalysis

MAX_TITLE, MAX_NOTE, MAX_REASON, MAX_LABEL, MAX_FACT = 36, 40, 84, 52, 3000  # characters
TITLE_WIDTH, NOTE_WIDTH, LABEL_WIDTH = 7.6, 6.1, 5.5  # of a character, in pixels
FATES = {
    "unknown": "only a run can tell its shapes and cost",
    "constant": "folded into a constant",
    "sizes": "dissolved into size formulas",
    "removed": "changes nothing, repeats another node, or only gives its shape",
    "unused": "no output needs it",
}


def amount_cell(amount: float | None, unit: str, most: float = 0) -> Cell:
    return Cell(scaled(amount, unit), amount, amount / most if most else 0) if amount else Cell("")


def graph_page(analysis: GraphAnalysis, diagram: Diagram, known: Mapping[str, int]) -> Page:
    """`known` has a size for every symbol."""
    summary = analysis.summary()
    flops, peak = (value_at(formula.dim, known) or 0 for formula in (analysis.flops, analysis.peak_bytes))
    at_least = "≥ " * bool(analysis.uncounted)
    live = sum(summary["operators"].values())
    cards = [
        (f"{live:,} of {summary['nodes']:,}", "nodes run"),
        (scaled(summary["parameter_bytes"], "B"), "parameters"),
        (at_least + scaled(flops, "FLOP"), "a run"),
        (at_least + scaled(peak, "B"), "peak memory"),
    ]
    facts = {
        "Inputs": list(summary["inputs"].items()),
        "Outputs": list(summary["outputs"].items()),
        "Unknown operators": [
            (op, f"{count} in the model") for op, count in summary["unknown_operators"].items()
        ],
        "Problems": [("", problem) for problem in summary["problems"]],
        "Figures are for": [(f"{name} = {known[name]}", text) for name, text in summary["symbols"].items()],
        "Formulas": [("FLOPs", str(analysis.flops)), ("peak bytes", str(analysis.peak_bytes))],
    }
    page = Page(
        printable(analysis.graph.name),
        cards,
        {title: _cleaned(section) for title, section in facts.items() if section},
        _picture(diagram) if layout.is_available() else None,
    )
    page.tabs["Nodes"] = [_node_table(analysis, known)]
    if rewrites := analysis.rewrites:
        note = (
            "Each acts on a primitive that the node expands to. The option disable_rewrites turns a rule off."
        )
        rows = [(r.rule, r.node, r.before, r.after) for r in rewrites]
        columns = "rule", "node", "found", "replaced by"
        page.tabs["Rewrites"] = [Table("Rewrites", note, columns, rows, [r.node for r in rewrites])]
    return page


def _cleaned(facts: Facts) -> Facts:
    return [(printable(name), clipped(printable(text), MAX_FACT)) for name, text in facts]


def _node_table(analysis: GraphAnalysis, known: Mapping[str, int]) -> Table:
    table = analysis.nodes(known)
    most = max((row["flops"] or 0 for row in table), default=0)
    rows = [
        (
            row["key"],
            row["operator"],
            row["status"],
            clipped(row["outputs"], MAX_REASON),
            amount_cell(row["flops"], "FLOP", most),
            amount_cell(row["output_bytes"], "B"),
            amount_cell(row["parameter_bytes"], "B"),
        )
        for row in table
    ]
    columns = "node", "operator", "status", "outputs", "FLOPs", "writes", "parameters"
    note = "Amounts are for one execution of the node. Click a heading to sort, and a row to see its node."
    return Table("Nodes", note, columns, rows, [row["key"] for row in table])


def _node_facts(entry: Entry) -> Facts:
    node = entry.node
    facts = [("node", entry.key)]
    if (status := entry.status) in FATES:
        facts.append((status, entry.problem or FATES[status]))
    for value, lowered in zip(node.inputs, entry.operands or node.inputs, strict=True):
        if value is not None and lowered is not None:
            data = lowered.data if isinstance(lowered, Constant) else None
            shown = f" = {data.tolist()}" if data is not None and getattr(data, "size", 9) <= 8 else ""
            facts.append(("input" if data is None else "constant", f"{value.name}\n{lowered.type}{shown}"))
    facts += [("output", f"{v.name}\n{type_}") for v, type_ in zip(node.outputs, entry.types, strict=True)]
    for name, value in node.attributes.items():
        if not isinstance(value[0] if isinstance(value, tuple) and value else value, Graph):
            facts.append((name, repr(value)))
    if entry.flops != 0:
        facts.append(("FLOPs", str(entry.flops)))
    if entry.lowered:
        facts.append(("lowers to", ", ".join(inner.op for inner in entry.lowered)))
    return [
        (printable(name), clipped("\n".join(map(printable, text.strip().split("\n"))), MAX_FACT))
        for name, text in facts
    ]


def _picture(diagram: Diagram) -> dict[str, Any]:
    diagram.finish()
    boxes = list(diagram.root.walk())
    numbers = {box: number for number, box in enumerate(boxes)}
    drawn = [_drawn(box, diagram) for box in boxes]
    total = drawn[0]["weight"] or 1
    for box, item in zip(boxes, drawn, strict=True):
        item["share"] = round(item.pop("weight") / total, 4)
        if box.children:
            item["children"] = [numbers[child] for child in box.children]
            item |= _arranged(box, [(drawn[k]["width"], drawn[k]["height"]) for k in item["children"]])
    dissolved = [
        {"title": entry.operator, "key": entry.key, "facts": _node_facts(entry)}
        for entry in diagram.survey.entries
        if entry.key not in diagram.homes
    ]
    return {"boxes": drawn, "dissolved": dissolved}


def _drawn(box: Box, diagram: Diagram) -> dict[str, Any]:
    title = clipped(box.title, MAX_TITLE)
    note = clipped(box.note, MAX_REASON if box.kind == "partition" else MAX_NOTE)
    weight = diagram.weight(box)
    facts = [
        *(_node_facts(box.entry) if box.entry else ()),
        *([("cost", diagram.unit(weight))] * bool(weight)),
    ]
    return {
        "kind": box.kind,
        "tone": box.tone,
        "title": title,
        "note": note,
        "key": box.entry and box.entry.key,
        "width": round(max(len(title) * TITLE_WIDTH, len(note) * NOTE_WIDTH, 40))
        + (52 if box.children else 28),
        "height": 42 if note else 30,
        "weight": weight,
        "facts": facts + _cleaned(box.facts),
    }


def _arranged(box: Box, sizes: list[tuple[int, int]]) -> dict[str, Any]:
    places = {child: place for place, child in enumerate(box.children)}
    edges: list[dict[str, Any]] = []
    labelled: set[tuple[Box, str]] = set()
    for (source, target), values in box.edges.items():
        shapes = list(dict.fromkeys(map(shape_text, values.values())))
        label = clipped(shapes[0], MAX_LABEL) + f" +{len(shapes) - 1}" * (len(shapes) > 1) if shapes else ""
        # A port shows its own shape, and one label serves all the readers of a value.
        if "port" in (source.kind, target.kind) or (source, label) in labelled:
            label = ""
        labelled.add((source, label))
        tip = "\n".join(f"{name}: {printable(str(type_))}" for name, type_ in values.items())
        edges.append({"from": places[source], "to": places[target], "label": label, "tip": tip})
    ends = [(e["from"], e["to"], round(len(e["label"]) * LABEL_WIDTH) + 8 * bool(e["label"])) for e in edges]
    return {"edges": edges, **layout.place(sizes, ends)}
