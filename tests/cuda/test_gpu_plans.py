"""What is placed where, and what happens without a GPU. None of this needs a device."""

import re
import sys

import numpy as np
import pytest

import hybrid
from executors.cuda import device
from hybrid import backend
from hybrid import onnxruntime as ort
from tests.children import python
from tests.cuda import simulated
from tests.cuda.simulated_kernels import run_assembler
from tests.cuda.support import layers


def build(graph, **options):
    return hybrid.HybridModelBuilder(graph, device="cuda", **options).build()


def test_a_model_is_one_region_with_one_copy_each_way():
    model = build(layers())
    assert [(p.executor, p.kind, p.reason) for p in model.partitions] == [
        ("cuda", "symbolic", "the whole graph")
    ]
    assert "copies: 1 to the GPU, 1 to the host" in str(model)
    assert model.memory.bytes(n=10) == 2 * 10 * 8 * 4 == hybrid.inspection.analyze(model).scratch_bytes(n=10)


def test_values_cross_to_the_host_only_for_what_it_runs():
    b = hybrid.GraphBuilder()
    x = b.input("x", np.float64, ["n", 8])
    best, _ = b.op.TopK(x @ np.eye(8) + 1, np.array([2]), outputs=2)
    model = build(b.build(y=b.op.Sin(best) @ np.eye(2)))
    assert [(task.executor, task.work.copies) for task in model.tasks] == [
        ("cuda", (1, 0)),
        ("cupy", (0, 0)),
        ("cuda", (0, 1)),
        ("host", (0, 0)),
        ("cuda", (1, 1)),
    ]
    assert model.partitions[3].reason == "no cuda form of sin(float64[n, 2])"


@pytest.mark.parametrize("architecture", ["sm_75", "sm_120"])
def test_one_ptx_serves_the_oldest_and_the_newest_gpus(architecture):
    b = hybrid.GraphBuilder()
    x = b.input("x", np.float16, ["n", "m"])
    (task,) = build(b.build(y=b.op.Softmax(b.op.Sin(x)))).tasks
    assert "0 bytes spill stores" in run_assembler(task.work.program.ptx, architecture)


def test_a_product_is_rounded_once_for_all_its_users():
    """The assembler may fuse only instructions that name no rounding."""
    b = hybrid.GraphBuilder()
    p = b.input("x", np.float32, ["n"]) * 0.1
    (task,) = build(b.build(y=p - b.op.Floor(p))).tasks
    found = re.findall(rb"(?:add|sub|mul|fma)\S*f32", task.work.program.ptx)
    assert found == [b"mul.rn.f32", b"sub.rn.f32"]


@pytest.fixture
def no_gpu(counts, monkeypatch):
    def count():
        raise simulated.CUDARuntimeError(35)

    monkeypatch.setattr(simulated.cupy.cuda.runtime, "getDeviceCount", count)


@pytest.mark.usefixtures("no_gpu")
def test_without_a_gpu_nothing_runs_on_the_cpu_in_silence():
    for attempt in (
        lambda: hybrid.load(layers(), device="cuda", progress=lambda *_: pytest.fail("it was built first")),
        lambda: hybrid.HybridModelExecutor(build(layers())),
        lambda: backend.prepare(layers(), "CUDA"),
    ):
        with pytest.raises(hybrid.OptionError, match="needs an NVIDIA GPU and its driver: CUDA error 35"):
            attempt()
    assert not backend.supports_device("CUDA") and ort.get_available_providers() == [ort.CPU]
    with pytest.warns(UserWarning, match="'CUDAExecutionProvider' is not available"):
        assert ort.InferenceSession(layers(), providers=[ort.CUDA]).get_providers() == [ort.CPU]


@pytest.mark.usefixtures("counts")
def test_without_cupy_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    device._cupy.cache_clear()
    with pytest.raises(hybrid.OptionError, match=r"needs CuPy, which hybrid-executor\[cuda\] brings"):
        hybrid.load(layers(), device="cuda:0")


@pytest.mark.usefixtures("counts")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cuda:2"}, "no device 'cuda:2': CUDA sees 2 GPUs"),
        ({"device": "cuda:-1"}, "device must be 'cpu' or 'cuda'"),
        ({"device": "cuda", "executor": "host"}, "executor='host' needs device='cpu'"),
        ({"device": "cuda", "affinity": print}, "affinity is for the threads of native code"),
    ],
)
def test_options_that_cannot_hold_are_refused(options, message):
    with pytest.raises(hybrid.OptionError, match=message):
        hybrid.load(layers(), **options)


def test_the_cpu_imports_nothing_of_cuda():
    script = """
import sys, hybrid, hybrid.backend, hybrid.onnxruntime as ort, numpy as np
b = hybrid.GraphBuilder()
ort.InferenceSession(b.build(y=-b.input("x", np.float32, [1])), providers=[ort.CPU]).run(None, {"x": [1]})
print([name for name in sys.modules if "cuda" in name or "cupy" in name or "gpu" in name])
"""
    assert python("-c", script).stdout == "[]\n"
