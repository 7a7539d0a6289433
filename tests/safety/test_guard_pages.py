"""No generated kernel touches memory outside its arrays, or lets what was there before reach a result."""

import os
import signal
import sys
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest

from executors.native.driver import Driver
from executors.native.kernels.step import Code
from executors.native.statements import Kernel
from executors.native.target import LEVELS, host
from graph.lower import interpret
from tests.native.harness import graph_of, whole
from tests.safety.fences import Fenced
from tests.safety.isolation import each_in_a_fork, isolated
from tests.safety.kernel_cases import CASES, CONVOLUTIONS, ODD, case, requests

W = whole("float32", 16, 16)
# `python -m tests.checks.check_kernels` takes the other convolutions too.
QUICK = [name for name in CASES if name not in CONVOLUTIONS] + ["few channels", "grouped", "depthwise"]


def check(graph, all_feeds):
    """The host confirms that the right thing was computed. How closely is a matter for `tests/native`."""
    fenced = Fenced(graph)
    for feeds in all_feeds:
        expected = interpret(graph, list(feeds.values()))
        for got, right in zip(fenced.run(feeds).values(), expected, strict=True):
            tolerance = 1e-4 * abs(right).max(initial=0) if right.dtype.kind == "f" else 0
            np.testing.assert_allclose(got, right, 0, tolerance, strict=True)


def check_case(name, count, fixed=0):
    """On `count` sets of sizes, of which `fixed` are also compiled in."""
    all_feeds = list(requests(graph := case(name), count))
    check(graph, all_feeds)
    for feeds in all_feeds[:fixed]:
        check(case(name, feeds), [feeds])


def generators(base=Kernel):
    for kind in base.__subclasses__():
        yield from [kind] * ("emit" in vars(kind) or not kind.__subclasses__())
        yield from generators(kind)


def check_quickly():
    with patch.object(Driver, "step", autospec=True, side_effect=Driver.step) as step:
        for name in QUICK:
            print(name, flush=True)
            check_case(name, len(ODD))
    used = {kind.__name__ for call in step.call_args_list for kind in type(call.args[1]).__mro__}
    missed = {kind.__name__ for kind in generators()} - used
    missed -= set() if host().spare_adders else {"PairedContraction"}
    assert not missed, f"kernel_cases.py needs a case for {missed}"


@pytest.mark.parametrize("level", ["", "avx2", "sse2"], ids=["this processor", "avx2", "sse2"])
def test_every_generator_stays_within_its_arrays_and_ignores_poison(level):
    if level and not all(host().has(feature[1:]) for feature in LEVELS[level][1].split(",")):
        pytest.skip(f"this processor lacks {level}")
    isolated(check_quickly, HYBRID_CPU=level)


def sabotage(kind, offset):
    """Makes kernels find one kind of buffer a little way from where it is."""
    pointer = Code.pointer

    def shifted(code, buffer):
        found = "scratch" if not buffer.external else "input" if buffer.data is None else "weights"
        return pointer(code, buffer).at(offset * (found == kind))

    with patch.object(Code, "pointer", shifted):
        Fenced(graph_of(lambda b, x: b.op.Relu(x @ W) @ W, "float32 m 16")).run({"x0": W})


def sabotage_each():
    strays = [("input", 4), ("weights", -4), ("scratch", -4), ("nothing", 0)]
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), sys.stderr.fileno())
    each_in_a_fork((kind, partial(sabotage, kind, offset)) for kind, offset in strays)


def test_the_fences_catch_a_kernel_that_strays():
    crashes = [f"FAILED {kind}, with exit code {-signal.SIGSEGV}" for kind in ("input", "weights", "scratch")]
    assert isolated(sabotage_each).splitlines() == [*crashes, "3 of 4 failed"]
