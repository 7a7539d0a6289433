"""The models of `tests/checks/export_models.py`, as workloads: `compare.py --module exported`."""

from pathlib import Path

import numpy as np
from workloads import Workload

FOLDER = Path.home() / ".cache" / "hybrid-checks"


def workload(model):
    def requests(rng):
        return [dict(np.load(path)) for path in sorted(FOLDER.glob(f"{model.stem}.*.npz"))]

    return Workload(model.stem, "exported", lambda: model, requests)


# The linear pipeline gives a list of dicts, which `compare.py` cannot check.
WORKLOADS = [workload(model) for model in sorted(FOLDER.glob("*.onnx")) if model.stem != "sklearn-linear"]
