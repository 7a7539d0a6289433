"""Runs Python in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path


def python(*arguments, status=0, timeout=None, **environment):
    """It starts in the project's folder, and must exit with `status`."""
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=Path(__file__).parents[1],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == status, f"{done.stdout[-1000:]}\n{done.stderr}"
    return done
