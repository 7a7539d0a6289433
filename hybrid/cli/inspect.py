"""Shows a model's sizes, costs and plan, and writes its interactive page. It never runs the model."""

import argparse
from pathlib import Path

from attrs import asdict

from graph.errors import ModelError
from hybrid.cli.common import add_model, load_showing_progress, options_of, print_json, say
from hybrid.cli.request import stated_shapes
from hybrid.report import plan_lines

HELP = "show a model's sizes, costs and plan"


def configure(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add = parser.add_argument
    add("-o", "--html", metavar="FILE.html", help="write the interactive page there")
    add("--dot", metavar="FILE.dot", help="write the graph there, for Graphviz")
    add(
        "--shape",
        action="append",
        default=[],
        metavar="NAME=2,3",
        help="of an input, or one size in the formulas",
    )
    add("--no-plan", action="store_true", help="analyse the graph alone, without compiling it")


def main(args: argparse.Namespace) -> None:
    from hybrid.inspection import analyze
    from hybrid.inspection.analysis import ANALYSED

    options, model, refusal = options_of(args), None, ""
    if not args.no_plan:
        try:
            with load_showing_progress(args.model, **options) as network:
                model = network.model
        except ModelError as error:  # the graph may still be worth a look
            refusal = str(error)
            options = {name: options[name] for name in options.keys() & ANALYSED}
    analysis = analyze(args.model, **options) if model is None else analyze(model)
    words = analysis.vocabulary
    axes = {*words.aliases, *words.meanings}
    shapes = stated_shapes(args.shape, list(words.shapes), axes)
    sizes = {name: shape[0] if name in axes else shape for name, shape in shapes.items()}
    if args.json:
        tables = {"node_table": analysis.nodes(sizes), "rewrite_table": list(map(asdict, analysis.rewrites))}
        print_json(analysis.summary(sizes) | tables | ({"no_plan": refusal} if refusal else {}))
    else:
        print(analysis.describe(sizes))
        if model is not None:
            say("", *plan_lines(model.plan))
        elif refusal:
            say("", f"There is no plan: {refusal}")
    if args.html:
        analysis.page(sizes).save(args.html)
    if args.dot:
        Path(args.dot).write_text(analysis.to_dot(), encoding="utf-8")
