"""Feeds damaged input to the parsers and importers, and reports whatever is neither a result nor a HybridError.

    python -m tests.checks.fuzz --minutes 21 --seed 1
    python -m tests.checks.fuzz onnx --seed 1 --case 4711     # repeats one case, and shows it

A case depends only on its target, the seed and its number. Cases run in a forked process with bounded
memory and time, so a crash, a hang and a blow-up are findings too. So is a run that generated code completes
and NumPy refuses. It needs Linux.
"""

import argparse
import faulthandler
import mmap
import os
import random
import re
import resource
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from contextlib import chdir
from pathlib import Path

import numpy as np

import hybrid
from tests.checks.fuzzing import onnx_models, options, packed_files

# Each with its share of the time.
TARGETS = {
    "options": (options.strings, 2),
    "files": (options.files, 2),
    "packed": (packed_files.case, 5),
    "onnx": (onnx_models.case, 12),
}
CPU_SECONDS, WALL_SECONDS = 10, 200
ADDRESS_SPACE, MOST_RESIDENT = 6 << 30, 3 << 29
CASES_PER_PROCESS = 2000
NEXT, ACCEPTED, REFUSED, FOUND = range(4)


def attempt(target, seed, number, folder, show=lambda item: None):
    """Gives ACCEPTED or REFUSED, or raises."""
    try:
        with warnings.catch_warnings(action="ignore"):
            TARGETS[target][0](random.Random(f"{target} {seed} {number}"), folder, show)
    except hybrid.HybridError as error:
        show(error)
        if isinstance(error, hybrid.ModelError) and isinstance(error.__cause__, MemoryError | RecursionError):
            raise  # only the bound on this process stopped the build
        return REFUSED
    return ACCEPTED


def work(target, seed, folder, counts, deadline, last):
    resource.setrlimit(resource.RLIMIT_AS, (ADDRESS_SPACE, ADDRESS_SPACE))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    trace = (folder / "trace").open("w")
    faulthandler.enable(trace, all_threads=False)
    for alarm in signal.SIGPROF, signal.SIGALRM:
        faulthandler.register(alarm, trace, chain=True)
    while time.monotonic() < deadline and counts[NEXT] < last:
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        signal.alarm(WALL_SECONDS)
        number = int(counts[NEXT])
        counts[NEXT] += 1
        try:
            outcome = attempt(target, seed, number, folder)
        except Exception as error:
            cause = error.__cause__ if isinstance(error, hybrid.HybridError) else error
            place = traceback.extract_tb(cause.__traceback__)[-1]
            outcome = FOUND
            report(target, number, f"{cause!r:.160} at {Path(place.filename).name}:{place.lineno}")
        if (peak := resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10) > MOST_RESIDENT:
            report(target, number, f"{peak >> 20} MiB resident")
            counts[FOUND] += 1
            return
        counts[outcome] += 1


def report(target, number, problem):
    print(f"{target} --case {number}: {problem}", flush=True)


def fuzz(target, seed, folder, seconds=float("inf"), cases=sys.maxsize):
    TARGETS[target][0].prepare()
    counts = np.frombuffer(mmap.mmap(-1, 32), np.int64)
    start, cpu = time.monotonic(), 0.0
    while time.monotonic() < start + seconds and counts[NEXT] < cases:
        if not (child := os.fork()):
            try:
                last = min(cases, counts[NEXT] + CASES_PER_PROCESS)
                work(target, seed, folder, counts, start + seconds, last)
                os._exit(0)
            finally:
                traceback.print_exc()
                os._exit(1)
        _, status, usage = os.wait4(child, 0)
        cpu += usage.ru_utime + usage.ru_stime
        if code := os.waitstatus_to_exitcode(status):
            frames = re.findall(
                r'/(?:executors|graph|hybrid)/(\S+)", line (\d+)', (folder / "trace").read_text()
            )
            cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            report(target, counts[NEXT] - 1, f"{cause} at {' < '.join(map(':'.join, frames[:4]))}")
            counts[FOUND] += 1
    totals = dict(zip(("cases", "accepted", "refused", "findings"), map(int, counts), strict=True))
    return Counter(totals | {"seconds": round(time.monotonic() - start), "CPU seconds": round(cpu)})


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "targets", nargs="*", metavar="TARGET", help=f"of {', '.join(TARGETS)} (default: all)"
    )
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--minutes", type=float, default=21, help="in all")
    parser.add_argument("--cases", type=int, default=sys.maxsize, help="the most for each target")
    parser.add_argument("--case", type=int)
    args = parser.parse_args(arguments)
    targets = args.targets or list(TARGETS)
    os.environ["HYBRID_CACHE_BYTES"] = "0"
    with tempfile.TemporaryDirectory() as name, chdir(name):  # where any path that a case makes up leads
        os.environ["HYBRID_CACHE_DIR"] = name
        if args.case is not None:
            faulthandler.enable()
            attempt(targets[0], args.seed, args.case, Path(name), lambda item: print(item, flush=True))
            return 0
        findings, share = 0, 60 * args.minutes / sum(TARGETS[target][1] for target in targets)
        for target in targets:
            totals = fuzz(target, args.seed, Path(name), share * TARGETS[target][1], args.cases)
            print(f"{target}:", ", ".join(f"{count} {what}" for what, count in totals.items()), flush=True)
            findings += totals["findings"]
    return int(findings > 0)


if __name__ == "__main__":
    sys.exit(main())
