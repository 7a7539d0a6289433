"""The compile cache, and builds in a child process."""

import asyncio
import mmap
import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import onnx
import pytest

import hybrid
from hybrid import cache, store
from hybrid.worker import Job
from tests.runtime.support import assert_close, parse

TEXT = "g (float[n, 32] x, float[m, 32] z) => (float[n, 32] y) { p = MatMul(x, w) y = Add(p, z) }"
ONES = np.ones((2, 32), np.float32)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HYBRID_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "plans"


@pytest.fixture
def builds(monkeypatch):
    """Where each build ran."""
    seen = []
    for place, method in [("here", "run"), ("child", "run_in_child")]:
        original = getattr(Job, method)
        monkeypatch.setattr(Job, method, lambda *args, p=place, f=original: seen.append(p) or f(*args))
    return seen


@pytest.fixture
def large(monkeypatch):
    monkeypatch.setattr(store, "CHILD_FROM_BYTES", 0)


def save(path, gain, **options):
    onnx.save(parse(TEXT, w=np.eye(32, dtype=np.float32) * gain), path, **options)
    return path


@pytest.fixture
def path(tmp_path):
    return save(tmp_path / "model.onnx", 2)


def gain_of(network, rows=2):
    """One row of `z` needs the general plan."""
    y = network.run_sync({"x": ONES, "z": ONES[:rows]})["y"]
    assert_close(y, np.full((2, 32), y[0, 0]))
    return y[0, 0] - 1


def test_a_second_load_builds_nothing_not_even_the_general_plan(load, path, builds):
    for _ in range(2):
        network = load(path)
        assert gain_of(network) == gain_of(network, rows=1) == 2
    assert builds == ["here", "here"]


def test_deferred_partitions_are_cached_too(monkeypatch):
    b = hybrid.GraphBuilder()
    graph = b.build(y=b.op.Relu(b.input("x", np.float32, None)))
    hybrid.load(graph)
    hybrid.load(graph).run_sync({"x": ONES})
    monkeypatch.delattr("graph.lower.lower")
    assert_close(hybrid.load(graph).run_sync({"x": -ONES})["y"], 0 * ONES)


def test_only_options_that_shape_the_plan_and_the_code_itself_are_in_the_key(path, builds, monkeypatch):
    hybrid.load(path)
    assert hybrid.load(path, threads=1, seed=3).model.options.threads == 1
    assert len(builds) == 1
    hybrid.load(path, input_shape_range={"n": (1, 4)})
    monkeypatch.setattr(cache, "code_digest", lambda: "edited")
    hybrid.load(path)
    monkeypatch.setattr("executors.native.target.fingerprint", lambda: "another CPU")
    hybrid.load(path)
    assert len(builds) == 4


def test_a_warm_load_imports_neither_onnx_nor_networkx(path):
    cache.code_digest.cache_clear()  # the other process sees the source as it is now
    hybrid.load(path)
    code = f"""
import sys, hybrid
hybrid.load({str(path)!r}).run_sync({{"x": [[1] * 32], "z": [[1] * 32]}})
print(sorted({{"onnx", "networkx", "graph.tracer", "hybrid.builder"}} & set(sys.modules)))"""
    root = Path(hybrid.__file__).parents[1]
    assert subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True).strip() == "[]"


def test_cached_weights_are_aligned_views_of_the_mapped_file(path):
    hybrid.load(path, executor="host")
    (weight,) = (data for data in hybrid.load(path, executor="host").model.plan.slots if data is not None)
    assert weight.ctypes.data % 64 == 0
    while isinstance(weight, np.ndarray):
        weight = weight.base
    assert isinstance(weight.obj, mmap.mmap)


def test_a_rewrite_is_noticed_even_with_the_same_size_and_modification_time(path, monkeypatch, folder):
    monkeypatch.setattr(cache, "REMEMBER_FROM_BYTES", 0)
    monkeypatch.setattr(cache, "SETTLED_NS", 30_000_000)
    threading.Event().wait(0.05)
    before = path.stat()
    assert gain_of(hybrid.load(path)) == 2 and list(folder.glob("*.digest"))
    save(path, 3)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    threading.Event().wait(0.05)
    assert gain_of(hybrid.load(path)) == 3


def test_external_data_is_part_of_the_key(tmp_path, builds):
    path = save(tmp_path / "model.onnx", 2, save_as_external_data=True, location="weights")
    assert gain_of(hybrid.load(path)) == gain_of(hybrid.load(path)) == 2 and len(builds) == 1
    (tmp_path / "weights").write_bytes((np.eye(32, dtype=np.float32) * 5).tobytes())
    assert gain_of(hybrid.load(path)) == 5


def test_a_loaded_network_needs_neither_its_file_nor_the_cache_entry(path, folder):
    hybrid.load(path)
    network = hybrid.load(path)
    save(path, 7)
    for entry in folder.iterdir():
        entry.unlink()
    assert gain_of(network) == gain_of(network, rows=1) == 2


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[: len(data) // 2], lambda data: data[:99] + b"\xff\0" + data[101:]],
    ids=["empty", "cut", "altered"],
)
def test_a_damaged_entry_is_built_again(path, folder, builds, damage):
    hybrid.load(path)
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert gain_of(hybrid.load(path)) == gain_of(hybrid.load(path)) == 2 and len(builds) == 2


def test_the_folder_is_private_and_entries_that_others_could_write_are_not_read(path, folder, builds):
    hybrid.load(path)
    assert folder.stat().st_mode & 0o077 == 0
    next(folder.iterdir()).chmod(0o666)
    hybrid.load(path)
    assert len(builds) == 2


@pytest.mark.parametrize("threshold", [0, 1 << 20])
def test_a_cache_that_cannot_be_written_only_costs_time(path, monkeypatch, threshold):
    monkeypatch.setenv("HYBRID_CACHE_DIR", str(path / "not a folder"))
    monkeypatch.setattr(store, "CHILD_FROM_BYTES", threshold)
    assert gain_of(hybrid.load(path)) == 2


def test_the_least_recently_used_entries_are_evicted(tmp_path, folder, monkeypatch, builds):
    first, second, third = (save(tmp_path / f"{gain}.onnx", gain) for gain in (2, 3, 4))
    hybrid.load(first)
    monkeypatch.setenv("HYBRID_CACHE_BYTES", str(next(folder.iterdir()).stat().st_size * 5 // 2))
    for path in (second, first, third, first):
        threading.Event().wait(0.02)
        hybrid.load(path)
    assert len(builds) == 3 and len(list(folder.iterdir())) == 2


def test_a_large_model_is_built_in_a_child_that_reports_progress(path, large, builds, folder):
    reports = []
    network = hybrid.load(path, progress=lambda *counts: reports.append(counts))
    assert gain_of(network) == gain_of(network, rows=1) == gain_of(hybrid.load(path)) == 2
    assert builds == ["child", "child"] and reports[-1][0] == reports[-1][1]
    assert {entry.suffix for entry in folder.iterdir()} == {".plan"}


def test_an_error_in_the_child_keeps_its_type(path, large):
    with pytest.raises(hybrid.OptionError, match="no value 'q'"):
        hybrid.load(path, outputs=["q"])


def test_a_cancelled_load_stops_and_leaves_nothing(path, large, folder):
    async def cancel_at_first_report():
        loop, cancelled = asyncio.get_running_loop(), threading.Event()

        def progress(done, total):
            loop.call_soon_threadsafe(task.cancel)
            cancelled.wait(20)

        task = asyncio.create_task(hybrid.load_async(path, executor="host", progress=progress))
        with pytest.raises(asyncio.CancelledError):
            await task
        cancelled.set()

    asyncio.run(cancel_at_first_report())
    assert not list(folder.iterdir())
