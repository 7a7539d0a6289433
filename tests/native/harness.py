"""Compiles a graph as one region and compares it with the host kernels.

Inputs are small whole numbers unless a test says otherwise. Their sums are exact in any order, so
results are compared with no tolerance. Every input lies against a page that may not be read.
"""

import ctypes
import mmap

import numpy as np
from attrs import astuple, evolve

from executors.native.compiler import compile_graph
from executors.native.lowering.region import can_lower
from executors.native.target import LEVELS, Target, describe, host
from graph.builder import GraphBuilder
from graph.dims import evaluate
from graph.errors import GuardFailure
from graph.lower import interpret, lower

FLOATS = ["float16", "float32", "float64"]
INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
DTYPES = ["bool", *INTEGERS, *FLOATS]
FIRST, LAST = -(2**63), 2**63 - 1  # the ends of a slice

mprotect = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
    ("mprotect", ctypes.CDLL(None))
)


class MaskedTarget(Target):
    """Makes the choices of AVX-512, and leaves it to LLVM to split the vectors and emulate the masks."""

    def has(self, feature):
        return feature == "avx512bw" or super().has(feature)


def other_targets():
    """Those that this processor can run, by name."""
    base, found = host(), {}
    for level in ("sse2", "avx2"):
        if all(base.has(feature[1:]) for feature in LEVELS[level][1].split(",")):
            found[level] = describe(base.triple, *LEVELS[level])
    found["wide"] = MaskedTarget(*astuple(evolve(base, lanes=16, registers=32)))
    found["narrow"] = evolve(base, lanes=4, registers=32)
    return found


def guarded(data, *, at_end=True, writable=False):
    """A copy that ends where its mapping does, or starts there."""
    data, page = np.asarray(data), mmap.PAGESIZE
    room = -(-data.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    start = page + (room - data.nbytes) * at_end
    copy = np.ndarray(data.shape, data.dtype, memory, start)
    copy[...] = data
    allowed = mmap.PROT_READ | mmap.PROT_WRITE * writable
    for offset, size, access in ((0, room + 2 * page, 0), (page, room, allowed)):
        assert mprotect(memory.ctypes.data + offset, size, access) == 0
    return copy


def whole(dtype, *shape, seed=0, reach=3):
    dtype = np.dtype(dtype)
    low, high = (0, 1) if dtype.kind == "b" else (0 if dtype.kind == "u" else -reach, reach)
    return np.random.default_rng([seed, *shape]).integers(low, high + 1, shape).astype(dtype)


def graph_of(function, *inputs):
    """Each input is a dtype and then its axes, as in "float32 rows 3". `function` takes the builder first."""
    b = GraphBuilder()
    parameters = [
        b.input(f"x{k}", dtype, [int(axis) if axis.isdigit() else axis for axis in axes])
        for k, (dtype, *axes) in enumerate(map(str.split, inputs))
    ]
    results = function(b, *parameters)
    results = results if isinstance(results, tuple | list) else [results]
    return b.build({f"y{k}": result for k, result in enumerate(results)})


def assert_same(actual, expected):
    assert len(actual) == len(expected)
    for position, (got, right) in enumerate(zip(actual, expected, strict=True)):
        np.testing.assert_array_equal(got, right, f"output {position}", strict=True)


class Native:
    """A graph as a native region, with the general plan behind it for when a guard fails."""

    def __init__(self, graph, target=None):
        self.graph, self.target, self._regions = graph, target or host(), {}

    def region(self, optimistic=True):
        if optimistic not in self._regions:
            lowered = lower(self.graph, optimistic=optimistic)
            assert all(can_lower(node, self.target) for node in lowered.nodes)
            self._regions[optimistic] = compile_graph(lowered, self.target).link(4)
        return self._regions[optimistic]

    def run(self, *arrays, at_end=True):
        arrays = tuple(guarded(array, at_end=at_end) for array in arrays)
        try:
            outputs = self.region().run_sync(arrays)
        except GuardFailure:
            outputs = None
        return self.region(optimistic=False).run_sync(arrays) if outputs is None else outputs

    def check(self, *arrays):
        expected = interpret(self.graph, [np.asarray(array) for array in arrays])
        for at_end in (True, False):
            assert_same(self.run(*arrays, at_end=at_end), expected)

    def sample(self, **sizes):
        types = [parameter.type for parameter in self.graph.parameters]
        known = {axis: sizes[axis.name] for t in types for axis in t.shape if not isinstance(axis, int)}
        return [whole(t.dtype, *evaluate(t.shape, known), seed=k) for k, t in enumerate(types)]

    def check_sizes(self, **sizes):
        """Each name has a list of sizes. The first run holds NaN, to poison scratch memory for the rest."""
        samples = [
            self.sample(**dict(zip(sizes, row, strict=True))) for row in zip(*sizes.values(), strict=True)
        ] or [self.sample()]
        self.run(*(np.full_like(x, np.nan) if x.dtype.kind == "f" else x for x in samples[0]))
        for arrays in samples:
            self.check(*arrays)


def native(function, *inputs, target=None):
    return Native(graph_of(function, *inputs), target)
