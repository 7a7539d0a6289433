"""Sends hostile requests to the samples of every operator, natively and on the host.

python -m tests.checks.check_requests [--each 3] [OPERATOR ...]
"""

import argparse
import sys
from collections import defaultdict
from functools import partial

import hybrid
from tests.safety.hostile import HUGE_AXES, check_graph
from tests.safety.isolation import MB, cap_memory, each_in_a_fork
from tests.safety.operator_cases import operator_cases, with_open_sizes

# These take a step for each element of an axis, even if a step has no work. Such a run can be cancelled.
LOOPS = ("GRU", "LSTM", "RNN", "Scan")


def check_sample(sample):
    graph = hybrid.read_graph(with_open_sizes(sample.model))
    check_graph(graph, sample.values, (1000,) if sample.operator in LOOPS else HUGE_AXES)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "operators", nargs="*", metavar="OPERATOR", help="default: all but Loop, which may be endless"
    )
    parser.add_argument("--each", type=int, default=3, help="the most samples of one operator")
    args, found = parser.parse_args(), defaultdict(list)
    for name, sample in operator_cases():
        if sample.operator in args.operators or not (args.operators or sample.operator == "Loop"):
            found[sample.operator].append((name, partial(check_sample, sample)))
    cap_memory(2048 * MB)
    chosen = (check for checks in found.values() for check in checks[:: -(-len(checks) // args.each)])
    sys.exit(each_in_a_fork(chosen) > 0)


if __name__ == "__main__":
    main()
