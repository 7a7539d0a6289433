"""Runs a model on the host, and writes its inner values to files, once for each iteration of a loop."""

import argparse
import os

from graph.analysis.text import counted
from hybrid.cli.common import add_model, options_of, print_json, say
from hybrid.cli.request import Request, add_request
from hybrid.inputs import describe
from hybrid.network import read_graph
from hybrid.options import limits_among

HELP = "write inner values to files"


def configure(parser: argparse.ArgumentParser) -> None:
    add_model(parser, builds=False)
    add_request(parser)
    add = parser.add_argument
    add("-o", "--folder", required=True, metavar="FOLDER", help="where the files and their index go")
    add("--value", action="append", metavar="NAME", help="write only this value; may be repeated")
    add("--text", action="store_true", help="write text, not .npy")


def main(args: argparse.Namespace) -> None:
    from hybrid.inspection import dump

    options = options_of(args)
    graph = read_graph(
        args.model, key=options.pop("key", None), graph=options.pop("graph", None), **limits_among(options)
    )
    request = Request.of(args, describe(graph.parameters, ()))
    with request.running():
        index = dump(graph, request.feeds, args.folder, args.value, text=args.text, **options)
    if args.json:
        print_json(index)
    else:
        say(
            *request.lines(),
            f"wrote {counted(len(index), 'file')}, listed in {os.path.join(args.folder, 'index.json')}",
        )
