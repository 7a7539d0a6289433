"""A network inside a program: callbacks, devices and streams, threads, and shared or custom memory."""

import asyncio
import gc
import os
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hybrid
from tests.network.classifier import DATA, FEEDS, assert_scores, classifier
from tests.runtime.support import PATIENCE, assert_close, begin, counting_loop, floats, heavy, heavy_in_numpy


class Ledger:
    """An allocator that knows what is outstanding, and which threads asked."""

    def __init__(self):
        self.blocks, self.requests, self.threads = {}, [], set()

    def allocate(self, device, size, alignment):
        block = np.full(size + alignment + 64, 0xFF, np.uint8)
        start = -block.ctypes.data % alignment
        self.blocks[block.ctypes.data + start] = block[start + size :]
        self.requests.append((str(device), size, alignment))
        self.threads.add(threading.get_ident())
        return block.ctypes.data + start

    def free(self, device, address):
        if (self.blocks[address] == 0xFF).all():  # one that was overrun stays outstanding
            del self.blocks[address]


def layers(count):
    b, x = begin("n", 64)
    skips = [x := heavy(x) / 8 for _ in range(count)]
    return b.build(y=heavy(x) + b.op.Sum(*skips))


def workers():
    return {thread for thread in threading.enumerate() if thread.name.startswith("hybrid-worker")}


def test_the_outputs_are_valid_when_a_submitted_run_signals():
    buffer, copies = np.zeros((1, 1000), np.float32), queue.Queue()
    future = hybrid.load(classifier()).submit(FEEDS, out={"scores": buffer})
    future.add_done_callback(lambda _: copies.put(buffer.copy()))
    assert_scores(copies.get(timeout=PATIENCE))


async def test_callbacks_see_the_inputs_and_then_the_outputs_of_every_run():
    seen = []
    network = hybrid.load(classifier(), on_start=seen.append, on_finish=seen.append)
    network.run_sync({"data": DATA.astype(np.float64)})
    await network.run(FEEDS)
    network.submit(FEEDS).result()
    assert [list(tensors) for tensors in seen] == [["data"], ["scores"]] * 3
    for inputs, outputs in zip(seen[::2], seen[1::2], strict=True):
        np.testing.assert_array_equal(inputs["data"], DATA, strict=True)
        assert not inputs["data"].flags.writeable
        assert_scores(outputs["scores"])


def test_callbacks_see_each_step_of_a_growing_stream():
    b, x = begin("n")
    graph, seen = b.build(y=b.op.Concat(x, b.input("new", np.float32, [1]), axis=0)), []
    stream = hybrid.load(graph, on_finish=seen.append).stream({"y": "x"}, {"x": [0]})
    for step in (1, 2):
        stream.run_sync({"new": [step]})
    assert [outputs["y"].tolist() for outputs in seen] == [[0, 1], [0, 1, 2]]


def test_a_failing_callback_fails_only_its_own_run():
    divisors, finished = [1, 0], []
    settings = {"on_start": lambda _: 1 / divisors.pop(), "on_finish": finished.append, "stream_id": 0}
    network = hybrid.load(classifier(), **settings)
    with pytest.raises(ZeroDivisionError):
        network.run_sync(FEEDS)
    assert_scores(network.run_sync(FEEDS)["scores"])
    assert (len(finished), network.stats().failures) == (1, 1)


def test_the_device_is_the_cpu_and_its_ids_are_logical():
    assert hybrid.load(classifier()).device == hybrid.Device("cpu", 0, None)
    network = hybrid.load(classifier(), device="cpu", device_id=4, stream_id=1)
    assert network.inputs["data"].device == network.outputs["scores"].device == hybrid.Device("cpu", 4, 1)
    assert_scores(network.run_sync(FEEDS)["scores"])


@pytest.mark.parametrize(
    ("first", "second", "waits"),
    [
        ({"stream_id": 1}, {"stream_id": 1}, True),
        ({"stream_id": 1}, {"stream_id": 2}, False),
        ({"stream_id": 1}, {"stream_id": 1, "device_id": 4}, False),
        ({"stream_id": 1}, {}, False),
        ({"scratch": (scratch := hybrid.Scratch())}, {"scratch": scratch}, True),
        ({"scratch": hybrid.Scratch()}, {"scratch": hybrid.Scratch()}, False),
    ],
)
async def test_runs_take_turns_on_one_stream_or_scratch(first, second, waits):
    events = []
    slow = hybrid.load(counting_loop(), on_start=lambda _: events.append("slow"), **first)
    quick = hybrid.load(slow, on_start=lambda _: events.append("quick"), **second)
    endless = asyncio.create_task(slow.run({"x": 1, "trips": 2**60}))
    later = asyncio.create_task(quick.run({"x": 0, "trips": 1}))
    await asyncio.sleep(0.05)
    assert events == (["slow"] if waits else ["slow", "quick"])
    if waits:
        with pytest.raises(hybrid.HybridError, match="would block the event loop"):
            quick.run_sync({"x": 0, "trips": 1})
    endless.cancel()
    assert (await asyncio.wait_for(later, PATIENCE))["y"] == 1


def test_one_thread_computes_on_the_callers():
    ledger = Ledger()
    assert_scores(hybrid.load(classifier(), threads=1, allocator=ledger).run_sync(FEEDS)["scores"])
    assert ledger.threads == {threading.get_ident()}


@pytest.mark.parametrize("threads", [1, 2, 4])
async def test_each_worker_calls_the_affinity_hook_and_then_serves(threads):
    idents, ledger, before = {}, Ledger(), workers()

    def hook(index):
        idents[index] = threading.get_ident()

    async with hybrid.load(classifier(), threads=threads, affinity=hook, allocator=ledger) as network:
        assert list(idents) == list(range(threads))
        assert len({*idents.values(), threading.get_ident()}) == threads + 1
        for outputs in await asyncio.gather(*(network.run(FEEDS) for _ in range(6))):
            assert_scores(outputs["scores"])
        assert ledger.threads and ledger.threads <= set(idents.values())
        assert_scores(network.run_sync(FEEDS)["scores"])
    assert workers() <= before


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="threads cannot be pinned")
def test_a_list_of_cpus_pins_a_worker_to_each():
    usable, before = os.sched_getaffinity(0), workers()
    cpus = sorted(usable, reverse=True)[:2]
    network = hybrid.load(classifier(), affinity=cpus)
    own = sorted(workers() - before, key=lambda thread: thread.name)
    assert [os.sched_getaffinity(thread.native_id) for thread in own] == [{cpu} for cpu in cpus]
    assert_scores(network.submit(FEEDS).result()["scores"])
    assert os.sched_getaffinity(0) == usable
    del network
    deadline = time.monotonic() + PATIENCE
    while workers() - before and time.monotonic() < deadline:
        gc.collect()
    assert workers() <= before


def test_a_failing_affinity_hook_fails_the_load_and_leaves_no_thread():
    before = workers()
    with pytest.raises(ZeroDivisionError):
        hybrid.load(classifier(), threads=3, affinity=lambda index: 1 / (index - 2))
    assert workers() <= before


async def test_a_network_lends_its_weights_to_another():
    seen = []
    first = hybrid.load(classifier(), on_finish=seen.append)
    others = hybrid.load(first, threads=1), await hybrid.load_async(first)
    scores = first.run_sync(FEEDS)["scores"]
    first.close()
    for other in others:
        assert other.model is first.model
        again = other.run_sync(FEEDS)["scores"]
        assert_scores(again)
        assert not np.shares_memory(again, scores)
    assert len(seen) == 1
    with pytest.raises(hybrid.OptionError, match="outputs must be given when the model is built"):
        hybrid.load(first, outputs=["scores"])


def test_networks_that_share_scratch_hold_it_once():
    ledger, scratch, x = Ledger(), hybrid.Scratch(), {"x": floats(300, 64)}
    graphs = layers(1), layers(4)
    apart = [hybrid.load(graph, threads=1, allocator=Ledger()) for graph in graphs]
    sharers = [hybrid.load(graph, threads=1, scratch=scratch, allocator=ledger) for graph in graphs]
    assert len(apart[0].model.memory.blocks) < len(apart[1].model.memory.blocks)
    expected = [network.run_sync(x)["y"] for network in apart]
    sharers[0].run_sync(x)
    with ThreadPoolExecutor(4) as threads:
        for k, outputs in enumerate(threads.map(lambda k: sharers[k % 2].run_sync(x), range(40))):
            np.testing.assert_array_equal(outputs["y"], expected[k % 2])
    assert 0 < scratch.nbytes == sharers[0].stats().scratch_bytes == apart[1].stats().scratch_bytes
    sharers[0].close()
    np.testing.assert_array_equal(sharers[1].run_sync(x)["y"], expected[1])
    sharers[1].close()
    assert scratch.nbytes == 0 and not ledger.blocks
    with pytest.raises(hybrid.OptionError, match="same allocator"):
        hybrid.load(graphs[0], scratch=scratch)


@pytest.mark.parametrize("closes", [True, False])
async def test_an_allocator_gives_the_scratch_memory_and_gets_it_all_back(closes):
    ledger = Ledger()
    network = hybrid.load(classifier(["n", 3, "h", "w"]), allocator=ledger, device_id=3)
    pictures = [floats(1, 3, side, side) for side in (20, 224, 90, 300)]
    results = await asyncio.gather(*[network.run({"data": data}) for data in pictures])
    assert ledger.blocks and network.stats().scratch_bytes > 0
    assert all(
        device == "cpu:3" and size > 0 and alignment == 64 for device, size, alignment in ledger.requests
    )
    if closes:
        network.close()
    else:
        del network
        await asyncio.sleep(0)
        gc.collect()
    assert not ledger.blocks
    for data, outputs in zip(pictures, results, strict=True):
        assert_scores(outputs["scores"], data)


@pytest.mark.parametrize("answer", [lambda: None, lambda: 1 / 0, lambda: 8])
def test_an_allocator_that_fails_fails_only_the_run(answer, monkeypatch):
    b, x = begin("n", 64)
    ledger, data = Ledger(), floats(300, 64)
    network = hybrid.load(b.build(y=heavy(heavy(x) / 8)), allocator=ledger)
    with monkeypatch.context() as patch, pytest.raises(hybrid.NodeError, match="not enough memory"):
        patch.setattr(ledger, "allocate", lambda *request: answer())
        network.run_sync({"x": data})
    assert_close(network.run_sync({"x": data})["y"], heavy_in_numpy(heavy_in_numpy(data) / 8))


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"on_start": 3}, "on_start must be a plain function"),
        ({"on_finish": asyncio.sleep}, "on_finish must be a plain function"),
        ({"on_finnish": print}, "did you mean 'on_finish'"),
        ({"device_id": -1}, "device_id must be an integer"),
        ({"stream_id": "1"}, "stream_id must be an integer"),
        ({"affinity": [10**6]}, "affinity must be a function"),
        ({"affinity": []}, "affinity must be a function"),
        ({"scratch": True}, "must be a hybrid.Scratch"),
        ({"allocator": print}, "allocator must be an object with"),
        ({"allocator": Ledger(), "executor": "host"}, "for native code"),
    ],
)
def test_a_bad_setting_is_refused(settings, problem):
    with pytest.raises(hybrid.OptionError, match=problem):
        hybrid.load(classifier(), **settings)
