"""Times each task and kernel of a model. Inputs that no file supplies are random."""

import argparse

from hybrid.cli.common import add_model, load_showing_progress, options_of, positive, print_json, say
from hybrid.cli.request import Request, add_request

HELP = "time each task and kernel"


def configure(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add_request(parser)
    add = parser.add_argument
    add("--repeat", type=positive, default=10, metavar="N", help="take the mean of N runs (default 10)")
    add("--top", type=positive, default=20, metavar="N", help="list the N slowest (default 20)")
    add("--trace", metavar="FILE.json", help="write a Chrome trace there, for Perfetto")
    add("-o", "--html", metavar="FILE.html", help="write the interactive page there")


def main(args: argparse.Namespace) -> None:
    with load_showing_progress(args.model, **options_of(args)) as network:
        request = Request.of(args, network.model.inputs.values())
        with request.running():
            profile = network.profile(request.feeds, runs=args.repeat)
    if args.json:
        totals = {"runs": profile.runs, "seconds": profile.seconds, "flops": profile.flops}
        print_json({"inputs": request.types(), **totals, "rows": profile.rows()})
    else:
        say(*request.lines())
        print(profile.describe(args.top))
    if args.trace:
        profile.save(args.trace)
    if args.html:
        profile.page().save(args.html)
