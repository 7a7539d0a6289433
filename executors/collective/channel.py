"""A private MPI communicator on which no wait is unbounded."""

from __future__ import annotations

import os
import time
from functools import cache
from typing import Any

from graph.errors import ModelError, NodeError

# A peer is usually about to arrive, and a yield can cost a whole time slice, so a wait starts by spinning.
SPIN_SECONDS = 0.0003
YIELD_SECONDS = 0.002
MAX_SLEEP_SECONDS = 0.002

# MPI may still write to the buffers of a request that was given up, and mpi4py's requests hold those.
_abandoned: list[Any] = []


@cache
def mpi() -> Any:
    """mpi4py's `MPI`, which importing initialises."""
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:  # the latter if it finds no MPI library
        raise ModelError(
            'collectives need MPI: pip install "hybrid-executor[mpi]", '
            "and start the program with `mpiexec -n 2 python ...`"
        ) from error
    if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
        raise ModelError("collectives need an MPI that was initialised with MPI_THREAD_MULTIPLE")
    return MPI


def place() -> tuple[int, int]:
    """This process's rank, and the number of ranks."""
    world = mpi().COMM_WORLD
    return world.Get_rank(), world.Get_size()


class Channel:
    """Every rank must open its channels in the same order. One user at a time.

    Once a wait is given up, nobody knows which messages are on their way, so the channel stays broken.
    """

    def __init__(self, timeout: float) -> None:
        self.timeout, self.is_broken = timeout, False
        self.rank, self.size = place()
        self.comm, request = mpi().COMM_WORLD.Idup()
        try:
            self.wait(request, "the other ranks to load the model")
        except NodeError as error:
            raise ModelError(str(error)) from None

    def wait(self, request: Any, awaited: str) -> None:
        start = time.monotonic()
        try:
            while not request.Test():
                waited = time.monotonic() - start
                if waited < SPIN_SECONDS:
                    continue
                if waited < YIELD_SECONDS:
                    os.sched_yield()
                elif waited < self.timeout:
                    time.sleep(min(waited / 16, MAX_SLEEP_SECONDS))
                else:
                    raise NodeError(f"rank {self.rank} waited {self.timeout:g} s for {awaited}")
        except BaseException as error:
            self.abandon(request)
            if isinstance(error, mpi().Exception):
                raise NodeError(f"MPI failed: {error}") from error
            raise

    def abandon(self, *requests: Any) -> None:
        from mpi4py.run import set_abort_status

        self.is_broken = True
        _abandoned.extend(requests)
        set_abort_status(1)  # or else this process would wait at its exit for a rank that is stuck

    def close(self) -> None:
        if self.comm and not self.is_broken and not mpi().Is_finalized():
            self.comm.Free()
