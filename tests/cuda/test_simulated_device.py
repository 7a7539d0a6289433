"""The simulated device offers nothing that CuPy lacks, and it notices what it is there to notice."""

from types import SimpleNamespace

import numpy as np
import pytest

import hybrid
from executors.cuda import blas
from executors.cuda.code import KernelCode
from executors.cuda.device import Lane
from tests.cuda import simulated
from tests.cuda.support import OnGpu, expected, layers, rows


def test_cupy_and_cublas_have_every_name_that_is_simulated():
    cupy = pytest.importorskip("cupy", reason="it needs CuPy, though no GPU")

    def missing(double, real, path):
        for name, item in vars(double).items():
            if not hasattr(real, name):
                yield f"{path}.{name}"
            elif isinstance(item, SimpleNamespace):
                yield from missing(item, getattr(real, name), f"{path}.{name}")

    assert not list(missing(simulated.cupy, cupy, "cupy"))
    assert (cupy.cuda.runtime.memcpyDefault, cupy.cuda.runtime.streamPerThread) == (4, 2)
    assert b"unsupported value" in blas.library().cublasGetStatusString(7)


def test_a_missing_wait_gives_a_wrong_value(counts, monkeypatch):
    monkeypatch.setattr(Lane, "follow", lambda *_: None)
    with simulated.Stream(non_blocking=True):
        y = hybrid.load(layers(), device="cuda").run_sync({"x": simulated.asarray(rows(7, 99))})["y"]
    assert not np.array_equal(y, expected(rows(7, 99)))


def test_a_missing_barrier_gives_a_wrong_value(counts, monkeypatch, tmp_path):
    monkeypatch.setenv("HYBRID_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(KernelCode, "barrier", lambda _: None)
    with pytest.raises(AssertionError, match="output 0"):
        OnGpu(lambda b, x: b.op.ReduceSum(x, np.array([1])), "float32 n m").check_sizes(n=[5], m=[100])


def test_memory_that_is_freed_before_its_stream_reaches_it_is_noticed(counts):
    stream, source, target = simulated.Stream(), simulated.Memory(8), simulated.Memory(8)
    simulated.memcpyAsync(target.ptr, source.ptr, 8, 4, stream.ptr)
    del source
    with pytest.raises(AssertionError, match="freed"):
        stream.synchronize()
