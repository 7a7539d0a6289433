"""Runs a check in a process of its own, which may crash, exit or run out of memory."""

import faulthandler
import os
import resource
import signal
import sys
import tempfile
import traceback
from pathlib import Path

from tests.children import python

PATIENCE = 120  # seconds, after which a child counts as hung
MB = 1 << 20


def isolated(function, *arguments, **environment):
    """Calls a function of a test module with literal arguments. It must exit with 0 and no complaint."""
    script = f"from {function.__module__} import *\n{function.__name__}(*{arguments!r})"
    done = python("-X", "faulthandler", "-c", script, timeout=PATIENCE, **environment)
    assert not done.stderr, f"{done.stdout[-1000:]}\n{done.stderr}"
    return done.stdout


def status(field):
    """A number from /proc/self/status, in bytes if it is a size."""
    lines = Path("/proc/self/status").read_text().splitlines()
    number, *unit = next(line for line in lines if line.startswith(f"{field}:")).split()[1:]
    return int(number) * (1024 if unit else 1)


def cap_memory(room):
    """Lets this process map only so many bytes more."""
    resource.setrlimit(resource.RLIMIT_AS, (status("VmSize") + room, resource.RLIM_INFINITY))


def each_in_a_fork(checks):
    """Calls each named function in a process of its own. Gives how many failed, and their last output."""
    codes = []
    for name, check in checks:
        with tempfile.TemporaryFile("w+") as log:
            if not (child := os.fork()):
                os.dup2(log.fileno(), sys.stdout.fileno())
                _exit_after(check)
            codes.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
            if codes[-1]:
                log.seek(0)
                print(f"FAILED {name}, with exit code {codes[-1]}", *log.read().splitlines()[-1:], flush=True)
    failures = sum(map(bool, codes))
    print(f"{failures} of {len(codes)} failed", flush=True)
    return failures


def _exit_after(check):
    signal.alarm(PATIENCE)
    faulthandler.enable()
    try:
        check()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
