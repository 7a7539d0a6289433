"""Runs a model. Inputs that no file supplies are random."""

from __future__ import annotations

import argparse
import statistics
import time
import zipfile
from typing import Any

import numpy as np

from graph.errors import OptionError
from graph.types import is_float, type_of
from hybrid.cli.common import add_model, load_showing_progress, options_of, print_json, say
from hybrid.cli.request import Request, add_request

HELP = "run a model"
SHOWN_ELEMENTS = 6


def configure(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add_request(parser)
    parser.add_argument("-o", "--save", metavar="FILE.npz", help="write the outputs there")
    parser.add_argument("--plan", action="store_true", help="print the plan")
    parser.add_argument("--repeat", type=int, default=1, metavar="N", help="report the median time of N runs")


def _summary(value: Any) -> str:
    if not isinstance(value, np.ndarray):
        return "None" if value is None else f"a list of {len(value)} arrays"
    shown = [
        f"{float(item):.5g}" if is_float(value.dtype) else str(item) for item in value.flat[:SHOWN_ELEMENTS]
    ]
    return f"{type_of(value)}  {' '.join(shown)}{' ...' * (value.size > SHOWN_ELEMENTS)}"


def _save(path: str, outputs: dict[str, Any]) -> None:
    for name, value in outputs.items():
        if not isinstance(value, np.ndarray):
            raise OptionError(f"--save: output {name!r} is not a tensor")
    # np.savez takes names as keywords, so it cannot write one called "file".
    with zipfile.ZipFile(path, "w") as bundle:
        for name, value in outputs.items():
            with bundle.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, value.astype(str) if value.dtype.hasobject else value)


def main(args: argparse.Namespace) -> None:
    if args.repeat < 1:
        raise OptionError("--repeat must be at least 1")
    with load_showing_progress(args.model, **options_of(args)) as network:
        if args.plan and not args.json:
            print(network.model, end="\n\n")
        request, times = Request.of(args, network.model.inputs.values()), []
        if not args.json:
            say(*request.lines())
        for _ in range(args.repeat):
            with request.running():
                start = time.perf_counter()
                outputs = network.run_sync(request.feeds)
                times.append(time.perf_counter() - start)
    seconds = statistics.median(times)
    if args.json:
        types = {name: str(type_of(value)) for name, value in outputs.items()}
        report = {"inputs": request.types(), "random": request.random, "outputs": types, "seconds": seconds}
        print_json(report | ({"plan": str(network.model)} if args.plan else {}))
    else:
        say(
            *(f"output {name}: {_summary(value)}" for name, value in outputs.items()),
            f"{seconds * 1e3:.3f} ms",
        )
    if args.save:
        _save(args.save, outputs)
