"""Builds a model into an archive, here or in a child process.

A child keeps the parent's event loop responsive and gives all its memory back. It reads a pickled
`Job` from its standard input, and answers with pickled progress reports and then None or an error.
"""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import sys
import time
import traceback
from concurrent.futures import CancelledError
from contextlib import suppress
from pathlib import Path
from typing import Any

from attrs import Factory, evolve, frozen

from graph.errors import HybridError, ModelError
from graph.ir import Graph
from hybrid import archive, cache
from hybrid.model import HybridModel, Variant
from hybrid.options import Options
from hybrid.packed.cipher import Cipher
from hybrid.packed.sources import graph_of


class Abort:
    """Lets another thread stop a build."""

    def __init__(self) -> None:
        self._is_set = False
        self._child: subprocess.Popen[bytes] | None = None

    def set(self) -> None:
        self._is_set = True
        if self._child is not None:
            self._child.kill()

    def check(self) -> None:
        if self._is_set:
            raise CancelledError

    def watch(self, child: subprocess.Popen[bytes]) -> None:
        self._child = child
        self.check()


@frozen(eq=False)
class Built:
    """`externals` has the digest of each file of external data, or is None if one changed meanwhile."""

    model: HybridModel
    graph: Graph
    externals: dict[str, str] | None

    def write(self, path: Path, cipher: Cipher | None) -> None:
        model = evolve(self.model, source=None)  # type: ignore[arg-type]  # the reader supplies one
        sections: dict[str, object] = {"externals": self.externals, "model": model}
        if self.model.variant == Variant():  # the other variants are built from this copy
            sections["graph"] = self.graph
        archive.write(path, sections, cipher)


@frozen(eq=False)
class Job:
    """`cipher` seals whatever of the model is written down."""

    source: Any
    options: Options
    variant: Variant
    cipher: Cipher | None = None
    abort: Abort = Factory(Abort)

    def run(self) -> Built:
        from hybrid.builder import HybridModelBuilder  # a cached load needs no compiler

        self.abort.check()
        start = time.time_ns()
        graph = graph_of(self.source, self.options.limits)
        externals: dict[str, str] | None = {}
        if isinstance(self.source, Path):
            files = graph.metadata["external_files"]
            externals = {os.path.relpath(path, self.source.parent): cache.file_digest(path) for path in files}
            if any(path.stat().st_ctime_ns > start for path in files):
                externals = None
        return Built(HybridModelBuilder.of(graph, self.options, self.variant).build(), graph, externals)

    def run_in_child(self, target: Path) -> None:
        """Raises OSError if no child can be started, or if it cannot write to `target`."""
        if not sys.executable or getattr(sys, "frozen", False):
            raise OSError("there is no interpreter to start")
        search = [os.path.abspath(entry) for entry in sys.path]
        code = f"import sys; sys.path[:] = {search!r}; from hybrid.worker import serve; serve()"
        pipe, progress = subprocess.PIPE, self.options.progress
        with subprocess.Popen([sys.executable, "-P", "-c", code], stdin=pipe, stdout=pipe) as child:
            assert child.stdin is not None and child.stdout is not None
            try:
                with child.stdin:
                    self.abort.watch(child)
                    pickle.dump(
                        (Job(self.source, self.options.of_plan(), self.variant, self.cipher), target),
                        child.stdin,
                        protocol=5,
                    )
                while isinstance(message := pickle.load(child.stdout), tuple):
                    if progress is not None:
                        progress(*message)
            except (EOFError, pickle.UnpicklingError):
                raise ModelError(
                    f"the process that builds the model ended with status {child.wait()}"
                ) from None
            finally:
                child.kill()
        if message is not None:
            raise message


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent sees Ctrl-C, and ends this process
    channel = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)

    def send(message: object) -> None:
        channel.write(pickle.dumps(message))
        channel.flush()

    with suppress(BrokenPipeError, EOFError):  # the parent has gone
        job, target = pickle.load(sys.stdin.buffer)
        try:
            options = evolve(job.options, progress=lambda *counts: send(counts))
            evolve(job, options=options).run().write(target, job.cipher)
        except (HybridError, OSError) as error:
            send(type(error)(*error.args))
        except Exception:
            send(ModelError(f"the build failed:\n{traceback.format_exc()}"))
        else:
            send(None)
    os._exit(0)
