"""What goes into a network and comes out: descriptions, borrowed memory, chosen outputs and placement."""

import asyncio
import gc
import time
import tracemalloc
import weakref

import numpy as np
import pytest

import hybrid
from hybrid.scheduler import Scheduler
from tests.network.classifier import DATA, FEEDS, PICTURE, Exported, assert_scores, classifier
from tests.runtime.support import assert_close, begin, floats, heavy, heavy_in_numpy, on_host, parse, uncached


def bytes_allocated(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def pairs():
    """Each element of the output needs two of the input, so it cannot be computed over that."""
    b, x = begin("n")
    return b.build(y=x + b.op.Slice(x, [-1], [-(2**62)], [0], [-1]) * 2)


async def test_every_way_to_run_gives_the_scores():
    network = hybrid.load(classifier())
    for outputs in (network.run_sync(FEEDS), await network.run(FEEDS), network.submit(FEEDS).result()):
        assert_scores(outputs["scores"])


def test_inputs_and_outputs_are_described_before_any_run():
    network = hybrid.load(classifier())
    ((name, data),), (scores,) = network.inputs.items(), network.outputs.values()
    assert (name, data.name, data.dtype, data.shape) == ("data", "data", np.float32, PICTURE)
    assert (scores.name, scores.dtype, scores.shape) == ("scores", np.float32, (1, 1000))
    assert not (data.is_optional or data.is_sequence) and data.is_host and scores.is_host


def test_descriptions_cover_open_axes_defaults_sequences_and_punctuation():
    model = parse(
        "g (float[n, 2] x, float[2] w, seq(float[2]) s) => (float[n, 2] y, int64 k) "
        "{ y = Add(x, w) k = SequenceLength(s) }",
        w=floats(2),
    )
    model.graph.node[0].output[0] = model.graph.output[0].name = "TRUE_DIV(a[1],b)[7]:0"
    network = hybrid.load(model)
    found = [(port.shape, port.is_optional, port.is_sequence) for port in network.inputs.values()]
    assert found == [(("n", 2), False, False), ((2,), True, False), (None, False, True)]
    assert [(name, port.shape) for name, port in network.outputs.items()] == [
        ("TRUE_DIV(a[1],b)[7]:0", ("n", 2)),
        ("k", ()),
    ]


@pytest.mark.parametrize("lend", [np.asarray, memoryview, Exported])
def test_borrowed_inputs_are_read_in_place(lend):
    seen = []
    watched = hybrid.load(classifier(), on_start=seen.append)
    assert_scores(watched.run_sync({"data": lend(DATA)})["scores"])
    assert seen[0]["data"].ctypes.data == DATA.ctypes.data
    network = hybrid.load(watched)
    assert bytes_allocated(lambda: network.run_sync({"data": lend(DATA)})) < DATA.nbytes / 10


def test_a_strided_dlpack_input_is_copied_and_an_unreadable_one_refused():
    network = hybrid.load(classifier())
    assert_scores(network.run_sync({"data": Exported(np.asfortranarray(DATA))})["scores"])
    with pytest.raises(hybrid.InputError, match="'data' cannot be read as an array"):
        network.run_sync({"data": Exported(DATA.astype(">f4"))})


@pytest.mark.parametrize("executor", ["native", "host"])
async def test_a_callers_buffer_receives_the_scores(executor):
    network = hybrid.load(classifier(features=True), executor=executor)
    buffers = np.zeros((3, 1, 1000), np.float32)
    first, second, third = ({"scores": buffer} for buffer in buffers)
    results = (
        network.run_sync(FEEDS, first),
        await network.run(FEEDS, second),
        network.submit(FEEDS, third).result(),
    )
    for outputs, out in zip(results, (first, second, third), strict=True):
        assert list(outputs) == ["scores", "features"] and outputs["scores"] is out["scores"]
        assert_scores(out["scores"])
    buffers[:] = 0
    assert_scores(network.run_sync(FEEDS)["scores"])
    assert not buffers.any()


@pytest.mark.parametrize("lend", [np.asarray, memoryview, Exported])
@pytest.mark.parametrize("ending", ["alone", "after the host", "sized by the data"])
async def test_a_region_writes_into_the_buffer_without_a_copy(lend, ending, monkeypatch):
    b, x = begin("n", 64)
    y = heavy(on_host(x) if ending == "after the host" else x)
    network = uncached(
        b.build(y=b.op.Compress(y, b.op.Gather(x, 0, axis=1) < 99, axis=0) if "data" in ending else y)
    )
    data = floats(500, 64)
    buffers = np.zeros((2, 500, 64), np.float32)
    monkeypatch.delattr(np, "copyto")
    network.run_sync({"x": data}, out={"y": lend(buffers[0])})
    await network.run({"x": data}, out={"y": lend(buffers[1])})
    monkeypatch.undo()
    assert_close(buffers, [heavy_in_numpy(data)] * 2)


@pytest.mark.parametrize("shift", [0, 7, -7])
def test_an_output_may_overlap_an_input(shift):
    memory = floats(50_014)
    x, y = memory[7:-7], memory[7 + shift :][:50_000]
    expected = x + x[::-1] * 2
    hybrid.load(pairs()).run_sync({"x": x}, out={"y": y})
    assert_close(y, expected)


@pytest.mark.parametrize("executor", ["native", "host"])
def test_outputs_may_swap_their_inputs_or_be_one_value(executor):
    b, x = begin(9)
    z = b.input("z", np.float32, [9])
    network = hybrid.load(b.build(a=x, b=z, c=(total := x + z), d=total), executor=executor)
    memory = floats(4, 9)
    x, z = memory[:2].copy()
    network.run_sync({"x": memory[0], "z": memory[1]}, out=dict(zip("bacd", memory, strict=True)))
    np.testing.assert_array_equal(memory, [z, x, x + z, x + z])


def test_a_strided_buffer_is_filled_and_its_gaps_are_left():
    x, memory = floats(100), np.zeros(200, np.float32)
    hybrid.load(pairs()).run_sync({"x": x}, out={"y": memory[::2]})
    assert_close(memory[::2], x + x[::-1] * 2)
    assert not memory[1::2].any()


@pytest.mark.parametrize(
    ("out", "problem"),
    [
        ([], "out is a dict"),
        ({"score": np.zeros((1, 1000), np.float32)}, "did you mean 'scores'"),
        ({"scores": np.zeros((1, 999), np.float32)}, r"\[1, 999\], but the output is .*\[1, 1000\]"),
        ({"scores": np.zeros(1000, np.float32)}, "but the output is"),
        ({"scores": np.zeros((1, 1000))}, "but the output is"),
        ({"scores": np.broadcast_to(np.float32(0), (1, 1000))}, "read-only"),
        ({"scores": [[0.0] * 1000]}, "unlike list"),
        ({"scores": (both := np.zeros((1, 1000), np.float32)), "features": both[:, :16]}, "share memory"),
    ],
)
def test_a_buffer_that_does_not_fit_is_refused_and_left_alone(out, problem):
    network = hybrid.load(classifier(features=True))
    with pytest.raises(hybrid.InputError, match=problem):
        network.run_sync(FEEDS, out=out)
    assert not any(np.any(out[name]) for name in out)
    assert_scores(network.run_sync(FEEDS)["scores"])


@pytest.mark.parametrize("settings", [{}, {"on_finish": len}, {"stream_id": 3}], ids=str)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
async def test_one_region_needs_no_scheduler(settings, dtype, monkeypatch):
    network, x, buffers = hybrid.load(pairs(), **settings), floats(9), np.zeros((2, 9), np.float32)
    feeds = {"x": x.astype(dtype)}
    monkeypatch.delattr(Scheduler, "run")
    network.run_sync(feeds, out={"y": buffers[0]})
    await network.run(feeds, out={"y": buffers[1]})
    assert_close([*buffers, network.run_sync(feeds)["y"]], [x + x[::-1] * 2] * 3)


def test_a_buffer_is_filled_by_the_general_plan_when_a_guard_fails():
    b, x = begin("n")
    z = b.input("z", np.float32, ["m"])
    network, buffer = hybrid.load(b.build(y=x + z[z > 0])), np.zeros(3, np.float32)
    network.run_sync({"x": np.float32([1, 2, 3]), "z": np.float32([-1, 10, -1])}, out={"y": buffer})
    assert buffer.tolist() == [11, 12, 13]
    assert network.stats().compiles == 2


def test_a_buffer_gets_the_draws_that_a_new_output_would():
    b, x = begin("n")
    graph, feeds = b.build(y=b.op.RandomUniformLike(x)), {"x": floats(9)}
    buffer = np.zeros(9, np.float32)
    hybrid.load(graph, seed=5).run_sync(feeds, out={"y": buffer})
    np.testing.assert_array_equal(buffer, hybrid.load(graph, seed=5).run_sync(feeds)["y"])


async def twice(x):
    return x * 2


@pytest.mark.parametrize("plan", ["native", "host", "async"])
@pytest.mark.parametrize("way", ["run_sync", "run", "submit", "map", "batcher"])
async def test_the_arrays_of_a_run_do_not_wait_for_the_garbage_collector(plan, way):
    b, x = begin("n", 64)
    y = b.python(twice, x, signature="float32[n, 64] -> float32[n, 64]", rowwise=True)
    network = hybrid.load(
        b.build(y=y if plan == "async" else x * 2), executor="host" if plan == "host" else "native"
    )

    async def answer(feeds):
        if way == "batcher":
            return await batcher.run(feeds)
        if way == "map":
            return [outputs async for outputs in network.map([feeds])].pop()
        outputs = getattr(network, way)(feeds)
        return await outputs if way == "run" else outputs.result() if way == "submit" else outputs

    async with hybrid.Batcher(network, {"x": 0}) as batcher:
        gc.disable()
        try:
            feeds = {"x": floats(5000, 64)}
            arrays = [weakref.ref(feeds["x"]), weakref.ref((await answer(feeds))["y"])]
            del feeds
            deadline = time.monotonic() + 10  # another thread may still be on its way out of the run
            while any(array() is not None for array in arrays) and time.monotonic() < deadline:
                await asyncio.sleep(0.001)
            assert [array() is None for array in arrays] == [True, True]
        finally:
            gc.enable()


def test_a_variable_does_not_live_in_the_callers_buffer():
    b, x = begin(3)
    total = b.variable("total", np.zeros(3, np.float32))
    total.assign(total.value + x)
    network, buffer = hybrid.load(b.build(y=total.value)), np.zeros(3, np.float32)
    network.run_sync({"x": [1, 2, 3]}, out={"y": buffer})
    buffer[:] = 99
    with pytest.raises(hybrid.InputError):
        network.run_sync({"x": [1, 2, 3]}, out={"y": buffer[:2]})
    assert network.variables["total"].tolist() == [1, 2, 3]


def test_an_input_takes_another_shape():
    data = floats(2, 3, 200, 200)
    fixed = hybrid.load(classifier(), input_shape={"data": data.shape})
    assert fixed.outputs["scores"].shape == (2, 1000)
    for network in (fixed, hybrid.load(classifier(["n", 3, "h", "w"]))):
        assert_scores(network.run_sync({"data": data})["scores"], data)


def test_choosing_an_output_prunes_the_other():
    whole, chosen = (hybrid.load(classifier(features=True), outputs=names) for names in (None, ["features"]))
    assert (list(whole.outputs), list(chosen.outputs)) == (["scores", "features"], ["features"])
    assert_close(chosen.run_sync(FEEDS)["features"], whole.run_sync(FEEDS)["features"])
    assert "MatMul" in {n.origin.operator for n in whole.model.nodes} - {
        n.origin.operator for n in chosen.model.nodes
    }
    with pytest.raises(hybrid.OptionError, match="did you mean 'features'"):
        hybrid.load(classifier(features=True), outputs=["feature"])


def test_a_shape_output_computes_no_values():
    network = hybrid.load(classifier(["n", 3, "h", "w"]), shape_outputs=["scores"])
    assert network.run_sync(FEEDS)["scores"].tolist() == [1, 1000]
    assert network.run_sync({"data": floats(5, 3, 9, 9)})["scores"].tolist() == [5, 1000]
    assert not {"Conv", "MatMul"} & {node.origin.operator for node in network.model.nodes}
    with pytest.raises(hybrid.OptionError, match="did you mean 'scores'"):
        hybrid.load(classifier(), shape_outputs=["score"])


def test_a_shape_output_may_depend_on_the_data():
    b, x = begin("n")
    network = hybrid.load(b.build(where=b.op.NonZero(x), twice=x * 2), shape_outputs="where")
    outputs = network.run_sync({"x": [0, 3, 0, 4]})
    assert {name: value.tolist() for name, value in outputs.items()} == {
        "where": [1, 2],
        "twice": [0, 6, 0, 8],
    }


def test_placement_lists_are_reported_and_harmless_on_the_cpu():
    network = hybrid.load(classifier(features=True), device_inputs=["data"], device_outputs=["scores"])
    assert [port.is_host for port in (network.inputs | network.outputs).values()] == [False, False, True]
    assert_scores(np.from_dlpack(network.run_sync({"data": Exported(DATA)})["scores"]))


@pytest.mark.parametrize(("option", "name"), [("device_inputs", "data"), ("device_outputs", "scores")])
def test_a_wrong_name_in_a_placement_list_only_warns(option, name):
    with pytest.warns(UserWarning, match=f"{option}: .* '{name}x' .did you mean '{name}'") as caught:
        network = hybrid.load(classifier(), **{option: [name, name + "x"]})
    assert [warning.filename for warning in caught] == [__file__]
    assert_scores(network.run_sync(FEEDS)["scores"])
