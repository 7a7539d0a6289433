"""The `hybrid` command. Each of `COMMANDS` is a module with a `HELP`, a `configure` and a `main`.

The exit status is 0 for success, 1 for an error, 2 for bad usage, and 3 if `check` finds a fault.
"""

from __future__ import annotations

import argparse
import io
import os
import sys
from collections.abc import Sequence

from graph.analysis.text import printable
from graph.errors import HybridError
from hybrid.cli import build, check, demo, dump, inspect, profile, run

COMMANDS = (demo, run, build, inspect, profile, check, dump)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="hybrid", description="Run ONNX models, and see inside them.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in COMMANDS:
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.HELP, description=module.__doc__)
        command.set_defaults(action=module.main)
        module.configure(command)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    args, rest = parser.parse_known_args(arguments)
    if rest and ("inputs" not in args or any(item.startswith("-") for item in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:  # argparse does not resume a list of positionals after an option
        args.inputs = [*args.inputs, *rest]
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may hold what the terminal cannot encode
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status: int = args.action(args) or 0
        sys.stdout.flush()
    except BrokenPipeError:  # the reader has seen enough, and the flush at exit would fail again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (HybridError, OSError, MemoryError) as error:
        print("hybrid:", "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return status
