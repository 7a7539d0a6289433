"""Compares the compiled plan with the host path, and names the first node where they part.

It also names the first node that gives NaN. The exit status is 3 if it finds either.
"""

import argparse

from hybrid.cli.common import add_model, load_showing_progress, options_of, print_json, say
from hybrid.cli.request import Request, add_request

HELP = "find the first node that is wrong, or gives NaN"
FOUND_A_FAULT = 3


def configure(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add_request(parser)
    meaning = "the largest difference, as a share of a value's largest magnitude (default 0.001)"
    parser.add_argument("--tolerance", type=float, metavar="SHARE", help=meaning)


def main(args: argparse.Namespace) -> int:
    from hybrid.inspection import check, first_nan

    with load_showing_progress(args.model, **options_of(args)) as network:
        request = Request.of(args, network.model.inputs.values())
        with request.running():
            given = {} if args.tolerance is None else {"tolerance": args.tolerance}
            comparison, nan = check(network, request.feeds, **given), first_nan(network, request.feeds)
    if args.json:
        print_json(
            {
                "inputs": request.types(),
                "agrees": comparison.agrees,
                "errors": comparison.errors,
                "tolerance": comparison.tolerance,
                "shared": comparison.shared,
                "culprit": comparison.culprit and comparison.culprit.as_dict(),
                "first_nan": nan and nan.as_dict(),
            }
        )
    else:
        say(*request.lines())
        print(comparison)
        say("no node gives NaN" if nan is None else f"the first NaN is from {nan}")
    return 0 if comparison.agrees and nan is None else FOUND_A_FAULT
