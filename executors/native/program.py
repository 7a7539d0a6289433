"""A compiled region as plain data, which can be pickled and mapped from a file."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from attrs import frozen

from executors.budget import OUT_OF_MEMORY, shortage
from graph.dims import Dim, Symbol
from graph.errors import NodeError, SizeMismatchError
from graph.ir import Check, Origin
from graph.types import Array, DType

if TYPE_CHECKING:
    from executors.native.region import Region
    from executors.native.resources import Resources


@frozen
class Site:
    """A place where a run can fail. A message may show the two words that the failure recorded."""

    origin: Origin
    problem: str | Check
    counters: tuple[Symbol, ...] = ()  # of the loops around it, outermost first
    on_entry: bool = False
    kernel: str = ""
    work: tuple[tuple[Origin, Dim], ...] = ()  # the nodes that a kernel computes, with their FLOPs

    def error(self, sizes: Mapping[Symbol, int], details: tuple[int, int]) -> Exception:
        if isinstance(self.problem, str):
            problem = shortage(*details) if self.problem == OUT_OF_MEMORY else self.problem.format(*details)
        elif self.problem.guard:
            return self.problem.error(sizes)
        else:
            problem = self.problem.problem(sizes)
        if self.counters:
            problem += f" (iteration {', '.join(str(sizes[counter]) for counter in self.counters)})"
        return (SizeMismatchError if self.on_entry else NodeError)(f"{self.origin}: {problem}")


@frozen
class Lease:
    """A buffer's turn in a block of scratch memory, from one statement of the region to another."""

    block: int
    first: int
    last: int
    size: Dim  # in bytes
    origin: Origin


@frozen(eq=False, repr=False)
class Program:
    code: tuple[bytes, ...]
    runtime: tuple[bytes, tuple[str, ...]]
    words: int  # in a frame
    blocks: int  # in a workspace
    late_outputs: bool
    draws: bool
    constants: Mapping[int, Array]  # these three by the word of the frame that holds them
    dtypes: Mapping[int, DType]
    symbols: Mapping[int, Symbol]
    sites: tuple[Site, ...]  # a status of n means sites[n - 1]
    slots: tuple[tuple[Dim, ...], ...]
    leases: tuple[Lease, ...] = ()

    @property
    def kernels(self) -> tuple[str, ...]:
        return tuple(f"{site.kernel} for {site.origin}" for site in self.sites if site.kernel)

    @property
    def origin(self) -> Origin:
        """Of its first kernel."""
        return next((site for site in self.sites if site.kernel), self.sites[0]).origin

    def link(self, threads: int, resources: Resources | None = None, max_bytes: int | None = None) -> Region:
        from executors.native.region import Region

        return Region(self, threads, resources, max_bytes)


@frozen
class Switches:
    """The optimisations that a build may do without."""

    fuse: bool = True
    reuse_memory: bool = True


ALL_ON = Switches()
