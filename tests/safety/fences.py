"""Runs a model with a page that may not be touched against every array that its kernels see.

Inputs, weights, outputs and each buffer of scratch memory end at such a page, and then start at one. Scratch
and outputs start out full of one poison after another, and the results must not differ by a bit.
A stray access ends the process, so a test calls this through `isolated`.
"""

import numpy as np

import hybrid
from executors.compiled import Compiled
from tests.native.harness import guarded

# As floats: NaN, nearly the largest, zero and an ordinary number. Each goes with a side for the fence.
POISONS = ((0xFF, True), (0x7F, False), (0x00, True), (0x41, False))


def poisoned(shape, dtype, poison, *, at_end=True):
    data = np.full(np.prod(shape, dtype=int) * np.dtype(dtype).itemsize, poison, np.uint8)
    return guarded(data.view(dtype).reshape(shape), at_end=at_end, writable=True)


class FencedAllocator:
    """A block is unmapped when it is freed."""

    def __init__(self):
        self.blocks, self.poison, self.at_end = {}, 0, True

    def allocate(self, device, size, alignment):
        block = poisoned([size], np.uint8, self.poison, at_end=self.at_end)
        self.blocks[block.ctypes.data] = block
        return block.ctypes.data

    def free(self, device, address):
        del self.blocks[address]


def programs(plan):
    for task in plan.tasks:
        if isinstance(task.work, Compiled):
            yield task.work.program
        for inner in task.work.plans.values():
            yield from programs(inner)


def is_plain(value):
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf"


class Fenced:
    """No two buffers share a block, so that each has its own fence and its own poison."""

    def __init__(self, source):
        self.model = hybrid.HybridModelBuilder(hybrid.read_graph(source), disable_reuse_memory=1).build()
        self.allocator, self.scratch, self.networks = FencedAllocator(), hybrid.Scratch(), {}
        for at_end in (True, False):
            for program in programs(self.model.plan):
                program.constants.update({k: guarded(v, at_end=at_end) for k, v in program.constants.items()})
            self.networks[at_end] = hybrid.Network(self.model, allocator=self.allocator, scratch=self.scratch)

    def network(self, poison, at_end):
        """One whose next run has new scratch memory."""
        self.scratch._store.clear()
        self.allocator.poison, self.allocator.at_end = poison, at_end
        return self.networks[at_end]

    def run(self, feeds):
        first = None
        for poison, at_end in (POISONS[-1], *POISONS):
            placed = {k: guarded(v, at_end=at_end) if is_plain(v) else v for k, v in feeds.items()}
            out = first and {
                name: poisoned(y.shape, y.dtype, poison, at_end=at_end)
                for name, y in first.items()
                if is_plain(y)
            }
            outputs = self.network(poison, at_end).run_sync(placed, out)
            first = first or outputs
            for name in out if out and not self.model.draws else ():
                same = outputs[name].tobytes() == first[name].tobytes()
                assert same, f"{name} depends on what memory held before: here {poison:#x}"
        return first
