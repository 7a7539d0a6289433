"""Arrays on the GPU, the order of streams, replays, memory, and the ways into a network."""

import asyncio
import gc
import pickle
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

import hybrid
from executors.cuda import device, memory, region
from hybrid import backend
from hybrid import onnxruntime as ort
from hybrid.cli import main
from tests.cuda import simulated
from tests.cuda.support import WEIGHTS, expected, layers, rows


def load(graph=None, **options):
    return hybrid.load(graph or layers(), **{"device": "cuda"} | options)


def check(network, x):
    assert_array_equal(network.run_sync({"x": x})["y"], expected(x), strict=True)


def test_sizes_that_repeat_are_replayed_with_one_copy_each_way_and_one_wait(counts):
    network = load()
    for seed in range(2):
        check(network, rows(5, seed))
    assert (counts["launches"], counts["products"], counts["captures"], counts["replays"]) == (4, 4, 1, 1)
    counts.clear()
    check(network, rows(5, 2))
    asked = {name: count for name, count in counts.items() if not name.startswith("bytes")}
    assert asked == {"copies to the GPU": 1, "replays": 1, "copies to the host": 1, "spins": 1}


def test_graphs_do_not_outlive_the_memory_that_they_point_into(cupy):
    network = load()
    for seed, count in enumerate([2, 2, 2, 900, 2, 2, 900, 900, 3, 2, 0, 0, 0]):
        check(network, rows(count, seed))


def test_the_graphs_are_bounded_and_the_least_recently_used_goes(counts, monkeypatch):
    monkeypatch.setattr(memory, "MAX_GRAPHS", 2)
    network = load()
    for count in (9, 9, 8, 8, 9, 7, 9):
        check(network, rows(count))
    assert (counts["captures"], counts["replays"]) == (2, 4)
    check(network, rows(8))
    assert counts["replays"] == 4


def test_a_capture_that_cuda_refuses_costs_only_the_replay(counts, monkeypatch):
    def refuse(stream):
        stream.captured = None
        raise simulated.CUDARuntimeError(901)

    monkeypatch.setattr(simulated.Stream, "end_capture", refuse)
    network = load()
    with pytest.warns(UserWarning, match="without a CUDA graph") as warned:
        for seed in range(4):
            check(network, rows(2, seed))
    assert len(warned) == 1


@pytest.mark.parametrize("in_place_from", [1, region.IN_PLACE_BYTES])
@pytest.mark.parametrize("way", ["run_sync", "submit", "run"])
def test_arrays_stay_on_the_gpu_in_order_with_the_callers_stream(cupy, way, in_place_from, monkeypatch):
    monkeypatch.setattr(region, "IN_PLACE_BYTES", in_place_from)
    network, results = load(device_outputs=["y"]), []
    run = {"submit": lambda f: network.submit(f).result(), "run": lambda f: asyncio.run(network.run(f))}
    for seed in range(4):
        with cupy.cuda.Stream(non_blocking=True):
            x = cupy.asarray(rows(6, seed))[::2]
            results.append(run.get(way, network.run_sync)({"x": x})["y"])
    for seed, y in enumerate(results):
        assert isinstance(y, cupy.ndarray)
        assert_array_equal(y.get(), expected(rows(6, seed)[::2]))


def test_only_the_status_crosses_when_both_ends_are_on_the_gpu(counts):
    network, x = load(device_outputs=["y"]), simulated.asarray(rows(1000))
    counts.clear()
    network.run_sync({"x": x})
    assert counts["bytes to the GPU"] == counts["bytes to the host"] == 256


def test_an_output_is_not_overwritten_while_the_callers_stream_still_reads_it(cupy):
    network = load(device_outputs=["y"])
    with cupy.cuda.Stream(non_blocking=True):
        copies = [network.run_sync({"x": rows(4, seed)})["y"].copy() for seed in range(3)]
        for seed, copy in enumerate(copies):
            assert_array_equal(copy.get(), expected(rows(4, seed)))


def test_another_library_is_asked_to_order_its_stream(counts):
    class Foreign:
        def __init__(self, values):
            self.stream = simulated.Stream(non_blocking=True)
            with self.stream:
                self.array = simulated.asarray(values)

        def __dlpack_device__(self):
            return 2, 0

        def __dlpack__(self, stream):
            simulated.live_streams[stream].wait_event(self.stream.record())
            return self.array

    target = Foreign(np.zeros((3, 8), np.float32))
    assert load().run_sync({"x": Foreign(rows(3))}, out={"y": target})["y"] is target
    assert_array_equal(target.array.values, expected(rows(3)))


@pytest.mark.gpu
def test_pytorch_tensors_come_and_go_on_a_busy_stream(hardware):
    torch = pytest.importorskip("torch")
    network, source = load(device_outputs=["y"]), torch.from_numpy(rows(3)).cuda()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for factor in range(1, 5):
            torch.cuda._sleep(50_000_000)
            y = torch.from_dlpack(network.run_sync({"x": source * factor})["y"])
            assert_array_equal(y.cpu().numpy(), expected(rows(3) * factor))


@pytest.mark.gpu
@pytest.mark.filterwarnings("error")
def test_cuda_captures_kernels_and_cublas_together(hardware):
    network = load()
    for seed in range(3):
        check(network, rows(5, seed))
    (workspace,) = network._linker.resources.store._idle.values()
    assert [callable(graph) for graph in workspace.graphs.values()] == [True]


def test_buffers_of_the_caller_are_filled_on_either_side(cupy):
    network, x = load(), cupy.asarray(rows(3))
    on_host = np.empty((3, 8), np.float32)
    assert network.run_sync({"x": x}, out={"y": on_host})["y"] is on_host
    assert network.run_sync({"x": x}, out={"y": x})["y"] is x
    assert_array_equal([on_host, x.get()], [expected(rows(3))] * 2)


def test_the_host_gets_what_it_reads_and_gives_what_should_stay(cupy):
    b = hybrid.GraphBuilder()
    x = b.input("x", np.float64, ["n", 8])
    product = x @ WEIGHTS.astype(np.float64)
    graph = b.build(
        same=x, sine=b.op.Sin(x), product=product, again=product, kept=b.op.Compress(x[0], x[0] > 0)
    )
    network, data = load(graph, device_outputs=graph.output_names), rows(3).astype(np.float64)
    outputs = network.run_sync({"x": (given := cupy.asarray(data))})
    assert len({array.data.ptr for array in (given, *outputs.values())}) == 6
    right = data, np.sin(data), data @ WEIGHTS, data @ WEIGHTS, data[0][data[0] > 0]
    for got, want in zip(outputs.values(), right, strict=True):
        assert_array_equal(got.get(), want)


def test_wrong_arrays_on_the_gpu_are_refused(cupy):
    network, x = load(input_shape_range="x:[1~4, 8]"), cupy.asarray(rows(2))
    for feeds, out, message in (
        (cupy.asarray(np.ones((2, 8))), None, r"float64\[2, 8\] on the GPU, but must be exactly float32"),
        (x[0], None, r"float32\[8\] on the GPU"),
        (cupy.asarray(rows(5)), None, "has size 5 on axis 0"),
        (x, {"y": cupy.asarray(rows(3))}, r"out: 'y' is float32\[3, 8\], but the output is float32\[2, 8\]"),
        (x, {"y": cupy.asarray(rows(4))[::2]}, "must be C-contiguous"),
    ):
        with pytest.raises(hybrid.InputError, match=message):
            network.submit({"x": feeds}, out).result()
    check(network, rows(2))


def test_an_array_of_another_gpu_is_refused(counts):
    with pytest.raises(hybrid.InputError, match="'x' is on cuda:0, but the network is on cuda:1"):
        load(device="cuda:1").run_sync({"x": simulated.asarray(rows(2))})


def test_a_stream_carries_its_state_on_the_gpu(cupy):
    b = hybrid.GraphBuilder()
    past, x = b.input("past", np.float32, ["t", 8]), b.input("x", np.float32, [1, 8])
    present = b.op.Concat(past, x, axis=0)
    network = load(b.build(present=present, y=present @ WEIGHTS), device_outputs=["present"])
    stream = network.stream({"present": "past"}, {"past": rows(0)})
    for step in range(1, 4):
        assert_array_equal(stream.run_sync({"x": rows(3)[step - 1 : step]})["y"], rows(3)[:step] @ WEIGHTS)
    assert isinstance(stream.state["past"], cupy.ndarray)


async def test_awaiting_sleeps_on_another_thread(counts, monkeypatch):
    network, waiters, wait = load(), set(), simulated.Event.synchronize
    monkeypatch.setattr(
        simulated.Event, "synchronize", lambda e: (waiters.add(threading.current_thread()), wait(e))
    )
    counts.clear()
    assert_array_equal((await network.run({"x": rows(2)}))["y"], expected(rows(2)))
    assert (counts["sleeps"], counts["spins"]) == (1, 0) and threading.current_thread() not in waiters


async def test_many_runs_share_a_few_streams(cupy):
    network, requests = load(), [rows(1 + seed % 3, seed) for seed in range(60)]
    with ThreadPoolExecutor(4) as threads:
        blocking = [threads.submit(check, network, x) for x in requests]
        outputs = await asyncio.gather(*(network.run({"x": x}) for x in requests))
    assert [future.result() for future in blocking] == [None] * 60
    for x, each in zip(requests, outputs, strict=True):
        assert_array_equal(each["y"], expected(x))
    assert len(device.gpu(0)._idle) <= device.MAX_LANES


async def test_an_endless_loop_can_be_cancelled(cupy):
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 18]>
        g (float[2] x, int64 trips) => (float[2] y) {
            go = Constant <value = bool {1}> ()
            y = Loop(trips, go, x) <body = each (int64 i, bool c, float[2] a) => (bool more, float[2] b) {
                more = Identity(c)
                b = Neg(a)
            }>
        }""")
    network = load(model, stream_id=0)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(network.run({"x": [1, 2], "trips": 2**60}), 0.05)
    assert (await network.run({"x": [1, 2], "trips": 3}))["y"].tolist() == [-1, -2]


async def test_a_batcher_serves_from_the_host(cupy):
    async with hybrid.Batcher(load(), {"x": 0}) as batcher:
        outputs = await asyncio.gather(*(batcher.run({"x": rows(1, seed)}) for seed in range(5)))
    assert_array_equal([each["y"] for each in outputs], [expected(rows(1, seed)) for seed in range(5)])
    with pytest.raises(hybrid.OptionError, match="cannot be device_outputs"):
        hybrid.Batcher(load(device_outputs=["y"]), {"x": 0})


def test_weights_are_uploaded_once_for_each_gpu_and_not_for_each_stream(counts):
    first = load()
    once = counts["bytes to the GPU"]
    others = [hybrid.load(first, stream_id=1)]
    assert counts["bytes to the GPU"] == once == first.stats().weight_bytes == 2 * WEIGHTS.nbytes
    others.append(hybrid.load(first, device_id=1))
    assert counts["bytes to the GPU"] == 2 * once
    first.close()
    for network in others:
        check(network, rows(2))


def test_closing_gives_back_the_weights_and_the_scratch_memory(counts):
    with load() as warm:
        check(warm, rows(1))  # a stream keeps cuBLAS's workspace
    gc.collect()
    before, network = simulated.device_bytes(), load()
    check(network, rows(1000))
    stats = network.stats()
    assert (
        simulated.device_bytes() - before == stats.scratch_bytes + stats.weight_bytes > 4 * rows(1000).nbytes
    )
    network.close()
    assert simulated.device_bytes() == before


def test_an_allocator_and_a_shared_scratch_serve_the_gpu(cupy):
    class Ledger:
        def __init__(self):
            self.blocks, self.asked = {}, set()

        def allocate(self, device, size, alignment):
            self.asked.add((str(device), alignment))
            block = cupy.cuda.Memory(size)
            self.blocks[block.ptr] = block
            return block.ptr

        def free(self, device, address):
            del self.blocks[address]

    ledger, scratch = Ledger(), hybrid.Scratch()
    with load(allocator=ledger, scratch=scratch) as first, load(allocator=ledger, scratch=scratch) as second:
        for network in (first, first, second, second, first):
            check(network, rows(50))
        assert scratch.nbytes == sum(block.size for block in ledger.blocks.values()) > 0
        with pytest.raises(hybrid.OptionError, match="on the same device"):
            hybrid.load(layers(), scratch=scratch)
    assert ledger.asked == {("cuda:0", 256)} and not ledger.blocks


def test_a_tensor_that_does_not_fit_is_the_error_of_its_node(cupy):
    b = hybrid.GraphBuilder()
    wide = b.op.Expand(b.input("x", np.float32, [1, 8]), b.input("shape", np.int64, [2]))
    network = load(b.build(y=(wide @ WEIGHTS)[:1]))
    with pytest.raises(
        hybrid.NodeError, match=r"MatMul.*not enough GPU memory for a tensor of 35184372088832"
    ):
        network.run_sync({"x": rows(1), "shape": [2**40, 8]})
    assert_array_equal(network.run_sync({"x": rows(1), "shape": [2, 8]})["y"], rows(1) @ WEIGHTS)


@pytest.mark.parametrize(
    ("options", "rounded"),
    [
        ({}, 0),
        ({"op_select_implmode": "high_precision"}, 0),
        ({"op_select_implmode": "high_performance"}, 2),
        ({"op_select_implmode": "high_performance", "optypelist_for_implmode": "Conv"}, 0),
    ],
)
def test_tf32_is_only_for_high_performance(counts, options, rounded):
    check(load(**options), rows(2))
    assert (counts["products"], counts["TF32 products"]) == (2, rounded)


def test_the_device_and_the_stream_survive_saving_and_can_be_remapped(counts, tmp_path):
    load(device="cuda:1", stream_id=3).save(path := tmp_path / "model.hybrid")
    for options, place in (
        ({}, ("cuda", 1, 3)),
        ({"stream_id": 5, "device_id": 0}, ("cuda", 0, 5)),
        ({"device": "cpu"}, ("cpu", 0, None)),
    ):
        network = hybrid.load(path, **options)
        assert network.device == network.outputs["y"].device == hybrid.Device(*place)
        check(network, rows(2))
    assert pickle.loads(pickle.dumps(hybrid.load(path))).device == hybrid.Device("cuda", 1, 3)
    hybrid.load(layers()).save(path)
    with hybrid.PackedFile(path) as file:
        assert file.options() == {}


def test_the_other_interfaces_reach_the_gpu(cupy, tmp_path, capsys):
    onnx.save(hybrid.to_onnx(layers()), path := tmp_path / "model.onnx")
    session = ort.InferenceSession(path, providers=[(ort.CUDA, {"device_id": "0"}), ort.CPU])
    assert session.get_providers() == ort.get_available_providers() == [ort.CUDA, ort.CPU]
    prepared = backend.prepare(path, "CUDA:0")
    assert session.network.device == prepared.network.device == hybrid.Device("cuda")
    assert_array_equal(
        [*session.run(None, {"x": rows(2)}), *prepared.run([rows(2)])], [expected(rows(2))] * 2
    )
    session.set_providers([ort.CPU])
    assert session.network.device == hybrid.Device("cpu")
    assert not main(["run", str(path), "--device", "cuda", "--plan"])
    assert "partition 0: cuda" in capsys.readouterr().out
    assert [row["executor"] for row in prepared.network.profile({"x": rows(2)}, runs=2).rows()] == ["cuda"]


def test_the_code_in_the_manual_runs(cupy):
    page = (Path(__file__).parents[2] / "docs" / "gpu.md").read_text(encoding="utf-8")
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {})
