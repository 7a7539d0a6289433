import os
import re
import subprocess
import sys

from tests.scaling.launch import ROOT


def test_replicas_on_a_local_ray_answer_as_one_process_does():
    done = subprocess.run(
        [sys.executable, ROOT / "docs" / "examples" / "ray_replicas.py"],
        env=os.environ | {"PYTHONPATH": str(ROOT), "RAY_raylet_start_wait_time_s": "180"},
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0, done.stderr
    served = dict(re.findall(r"process (\d+) served (\d+) requests", done.stdout))
    assert list(served.values()) == ["100", "100"]
    assert float(re.search(r"from one process: (\S+)", done.stdout)[1]) < 1e-5
