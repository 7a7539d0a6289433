"""Everything that needs a GPU, in one command.

    python -m tests.checks.gpu [tests] [workloads] [timings] [--every N]

`tests` runs those marked `gpu`, which include ONNX's conformance suite. `workloads` compares each workload
with the CPU, and names those whose model cannot be had. `timings` is `tests/benchmarks/beside_pytorch.py`.
"""

import argparse
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import hybrid
from executors.cuda.device import count

ROOT = Path(__file__).parents[2]
BENCHMARKS = ROOT / "tests" / "benchmarks"


def python(*arguments, **variables):
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths} | variables
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment).returncode == 0


def tests(args):
    workers = ["-n", str(min(8, os.cpu_count()))] if find_spec("xdist") else []
    return python(
        "-m", "pytest", "-q", "-m", "gpu", *workers, "tests/cuda", HYBRID_TEST_EVERY=str(args.every)
    )


def workloads(args):
    sys.path.insert(0, str(BENCHMARKS))
    from compare import error
    from workloads import WORKLOADS

    passed = []
    for workload in WORKLOADS:
        try:
            path = workload.model()
        except Exception as problem:
            print(f"{workload.name:14}not checked, since its model cannot be had: {type(problem).__name__}")
            continue
        # Each request comes three times: launched, captured and replayed.
        requests = [feeds for feeds in workload.requests(np.random.default_rng(0))[:3] for _ in range(3)]
        with hybrid.load(path, device="cuda") as gpu, hybrid.load(path) as cpu:
            worst = error(
                *([list(each.run_sync(feeds).values()) for feeds in requests] for each in (gpu, cpu))
            )
        passed.append(worst <= workload.tolerance)
        print(
            f"{workload.name:14}{'agrees' if passed[-1] else 'WRONG'}: {worst:.1e} of {workload.tolerance:.0e}"
        )
    return bool(passed) and all(passed)


def timings(args):
    if missing := [name for name in ("torch", "transformers", "onnxscript") if not find_spec(name)]:
        print(f"nothing is timed without {', '.join(missing)}")
        return None
    return python(str(BENCHMARKS / "beside_pytorch.py"))


PARTS = {part.__name__: part for part in (tests, workloads, timings)}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="takes one conformance case in N")
    args = parser.parse_args()
    if unknown := set(args.parts) - PARTS.keys():
        parser.error(f"the parts are {', '.join(PARTS)}, not {', '.join(unknown)}")
    try:
        count()
    except hybrid.OptionError as problem:
        sys.exit(f"nothing was checked: {problem}")
    outcomes = {name: PARTS[name](args) for name in args.parts or PARTS}
    for name, outcome in outcomes.items():
        print(f"{name}: {'skipped' if outcome is None else 'passed' if outcome else 'FAILED'}")
    sys.exit(False in outcomes.values())


if __name__ == "__main__":
    main()
