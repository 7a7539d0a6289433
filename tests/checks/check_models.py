"""Compare Hybrid with ONNX Runtime on the models that `export_models.py` wrote.

    python tests/checks/check_models.py [--plan] [name ...]

A model passes if every output is right, and one native region serves all its requests. Only a ZipMap,
whose result is Python's own dicts, may run on the host.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import onnxruntime

import hybrid

FOLDER = Path.home() / ".cache" / "hybrid-checks"
# Of the largest magnitude in an output.
TOLERANCE = 1e-4


def difference(got, want) -> float:
    if isinstance(want, list):
        if [list(row) for row in got] != [list(row) for row in want]:
            return np.inf
        got, want = (np.array([list(row.values()) for row in rows]) for rows in (got, want))
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return np.inf
    if want.dtype.kind != "f":
        return 0 if np.array_equal(got, want) else np.inf
    return float(np.nan_to_num(np.abs(got - want).max() / np.abs(want).max(), nan=np.inf))


def faults_of_plan(network: hybrid.Network) -> list[str]:
    model = network.model
    away = {
        model.nodes[k].origin.operator for p in model.partitions if p.executor != "native" for k in p.nodes
    }
    regions = sum(p.executor == "native" for p in model.partitions)
    faults = [f"{regions} native regions"] * (regions != 1)
    faults += [f"{name} is not native" for name in sorted(away - {"ZipMap"})]
    return faults + ["a guard failed"] * (len(network._entries) > 1)


def check(path: Path, show_plan: bool) -> bool:
    session = onnxruntime.InferenceSession(path)
    errors = []
    with hybrid.load(path) as network:
        if show_plan:
            print(network.model)
        for file in sorted(FOLDER.glob(f"{path.stem}.*.npz")):
            request = dict(np.load(file))
            pairs = zip(network.run_sync(request).values(), session.run(None, request), strict=True)
            errors.append(max(difference(*pair) for pair in pairs))
    faults = ["WRONG"] * (max(errors) > TOLERANCE) + faults_of_plan(network)
    plan = " + ".join(p.executor for p in network.model.partitions)
    listed = " ".join(f"{error:.0e}" for error in errors)
    print(f"{path.stem:24} {listed:24} {plan}  {', '.join(faults)}", flush=True)
    return not faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help="parts of the models' names (default: all)")
    parser.add_argument("--plan", action="store_true", help="print each plan in full")
    args = parser.parse_args()
    onnxruntime.set_default_logger_severity(3)
    names = [file.name.removesuffix(".0.npz") for file in sorted(FOLDER.glob("*.0.npz"))]
    chosen = [name for name in names if any(part in name for part in args.names or [""])]
    if not chosen:
        parser.error(f"no such model in {FOLDER}: run export_models.py first")
    passed = 0
    for name in chosen:
        try:
            passed += check(FOLDER / f"{name}.onnx", args.plan)
        except hybrid.HybridError as error:
            print(f"{name:24} refused: {error}", flush=True)
    print(f"{passed} of {len(chosen)} pass")
    return int(passed < len(chosen))


if __name__ == "__main__":
    sys.exit(main())
