"""Runs a small built-in graph on several shapes."""

import argparse

from hybrid import demo
from hybrid.cli.common import load_showing_progress

HELP = "run a small built-in graph on several shapes"


def configure(parser: argparse.ArgumentParser) -> None:
    """It takes no arguments."""


def main(args: argparse.Namespace) -> None:
    with load_showing_progress(demo.principal_axis()) as network:
        demo.show(network)
