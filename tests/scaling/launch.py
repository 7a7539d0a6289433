"""Starts ranks on this machine alone: `gforker` opens no port, and MPI gets only shared memory."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).parents[2]
LOCAL = {"MPIR_CVAR_CH4_NETMOD": "ucx", "UCX_TLS": "self,sm"}


def on_ranks(count, *arguments, timeout=300):
    """Runs `python *arguments` on each rank, and gives the finished launcher."""
    launcher = Path(sysconfig.get_path("scripts"), "mpiexec.gforker")
    # The launcher's own limit ends the ranks too.
    settings = LOCAL | {"PYTHONPATH": str(ROOT), "MPIEXEC_TIMEOUT": str(timeout)}
    return subprocess.run(
        [launcher, "-n", str(count), sys.executable, *map(str, arguments)],
        env=os.environ | settings,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",  # the launcher can garble what is not ASCII
        timeout=timeout + 30,
    )
