"""`max_run_bytes` bounds what a run holds, on every executor, before the memory is taken."""

import asyncio
import time
from unittest.mock import patch

import numpy as np
import onnx
import pytest

import hybrid
from executors.budget import cgroup_limits, default_limit
from executors.native.runtime.layout import Spares
from hybrid.cli import main
from tests.runtime.support import assert_close, begin, floats, on_host, parse, uncached
from tests.safety.hostile import both_ways
from tests.safety.isolation import MB, cap_memory, isolated, status

LIMIT = 32 * MB


def square(b, n):
    """An n by n matrix that has to be stored."""
    column = b.op.Range(0, n, 1, name="large").astype("float32")[:, None]
    return b.op.MatMul(column, column.T, name="large")


def scanning(b, n):
    return b.loop(lambda i, x: (True, x, x), np.ones(4096, "f"), n)[1]


def doubling(b, n):
    return b.fori_loop(0, n, lambda i, x: b.op.Concat(x, x, axis=0, name="large"), b.op.Range(0, n, 1))


def listing(b, n):
    def insert(i, items):
        return b.op.SequenceInsert(items, b.op.Add(np.ones(1 << 16, "i8"), i, name="large"))

    return b.op.SequenceLength(b.fori_loop(0, n, insert, b.op.SequenceEmpty(dtype=7)))


def repeating(b, n):
    item = np.ones(1 << 18, "i8") + n
    return b.fori_loop(0, n, lambda i, items: b.op.SequenceInsert(items, item), b.op.SequenceEmpty(dtype=7))


def splitting(b, n):
    empty = b.op.ConstantOfShape(b.op.Concat(n[None], np.array([0]), axis=0))
    return b.op.SequenceLength(b.op.SplitToSequence(empty, name="large"))


def aligning(b, n):
    box = np.float32([[0, 0, 1, 1]]) * n.astype("float32")
    return b.op.RoiAlign(
        floats(1, 8, 9, 9), box, np.array([0]), output_height=7, output_width=7, name="large"
    )


def lengthening(b, n):
    def double(i, text):
        return b.op.StringConcat(text, text, name="large")

    return b.fori_loop(0, n, double, np.array(["ab"], object))


def of_open_rank(b, n):
    return b.op.ConstantOfShape(b.op.Range(n, n + 1 + (n > 0).astype("int64"), 1), name="large")


# Each takes a number. Beside it is one that asks for gigabytes or more, and how the error names the node.
GROWING = {
    "output": (square, 40_000, "'large'"),
    "scratch": (lambda b, n: square(b, n)[::2].max(0)[:3], 40_000, "'large'"),
    "fill": (lambda b, n: b.op.ConstantOfShape(n[None], name="large"), 1 << 30, "'large'"),
    "scanning": (scanning, 1 << 62, "Loop"),
    "doubling": (doubling, 60, "'large'"),
    "listing": (listing, 1 << 62, "'large'"),
    "repeating": (repeating, 1000, "Loop"),
    "joining": (lambda b, n: b.op.ConcatFromSequence(repeating(b, n), axis=0, name="large"), 1000, "'large'"),
    "splitting": (splitting, 1 << 40, "'large'"),
    "aligning": (aligning, 20_000, "'large'"),
    "lengthening": (lengthening, 60, "'large'"),
    "open rank": (of_open_rank, 40_000, "'large'"),
}


def graph_of(write):
    b = hybrid.GraphBuilder()
    return b.build(y=write(b, b.input("n", np.int64, [])))


def refuse_each(executor):
    """Refusing must be quick, which is measured in processor time so that a busy machine does not matter."""
    networks = {
        name: hybrid.load(graph_of(write), executor=executor, max_run_bytes=LIMIT)
        for name, (write, *_) in GROWING.items()
    }
    expected = {name: network.run_sync({"n": 3})["y"] for name, network in networks.items()}
    cap_memory(1024 * MB)
    resident = status("VmRSS")
    for name, (_, huge, node) in GROWING.items():
        print(name, flush=True)
        for run in both_ways(networks[name]):
            start = time.process_time()
            with pytest.raises(hybrid.NodeError, match=f"{node}.*max_run_bytes={LIMIT}"):
                run({"n": np.array(huge)})
            assert time.process_time() - start < 2
            np.testing.assert_array_equal(run({"n": 3})["y"], expected[name])
    assert status("VmHWM") - resident < 8 * LIMIT


@pytest.mark.parametrize("executor", ["native", "host"])
def test_a_run_past_the_limit_is_refused_quickly_under_a_memory_cap(executor):
    isolated(refuse_each, executor)


def exhaust(executor):
    networks = [
        hybrid.load(graph_of(GROWING[name][0]), executor=executor, max_run_bytes=1 << 50)
        for name in ("output", "scratch", "fill", "doubling", "scanning")
    ]
    runs = [run for network in networks for run in both_ways(network)]
    expected = [run({"n": 3})["y"] for run in runs]
    cap_memory(160 * MB)
    for run, huge, right in zip(
        runs, np.repeat([40_000, 40_000, 1 << 30, 60, 6000], 2), expected, strict=True
    ):
        with pytest.raises(hybrid.NodeError, match=r"('large'|Loop).*(not enough memory|Unable to alloc)"):
            run({"n": huge})
        np.testing.assert_array_equal(run({"n": 3})["y"], right)


@pytest.mark.parametrize("executor", ["native", "host"])
def test_memory_that_the_system_refuses_fails_only_that_run(executor):
    isolated(exhaust, executor)


@pytest.mark.parametrize("executor", ["native", "host"])
def test_the_default_refuses_what_the_system_would_grant_but_could_not_supply(executor):
    network = hybrid.load(graph_of(GROWING["fill"][0]), executor=executor)
    with pytest.raises(hybrid.NodeError, match=f"'large'.*max_run_bytes={default_limit()}"):
        network.run_sync({"n": default_limit() // 4 + 1})


def test_the_verdict_does_not_depend_on_earlier_runs():
    scratch, graph = hybrid.Scratch(), graph_of(GROWING["scratch"][0])
    roomy = hybrid.load(graph, scratch=scratch)
    tight = hybrid.load(roomy, scratch=scratch, max_run_bytes=MB)
    roomy.run_sync({"n": 2000})
    assert scratch.nbytes > 4 * MB
    for _ in range(3):
        assert tight.run_sync({"n": 400})["y"].tolist() == [0, 398, 796]
        with pytest.raises(hybrid.NodeError, match="max_run_bytes"):
            tight.run_sync({"n": 1000})


async def test_a_run_that_starts_over_on_a_worker_is_counted_once():
    network = hybrid.load(graph_of(scanning), max_run_bytes=2 * 1000 * 4096 * 4 + 100_000)
    for _ in range(3):
        assert (await network.run({"n": np.array(1000)}))["y"].shape == (1000, 4096)


def crowd_out():
    def write(b, n):
        matrix = square(b, n)
        return b.fori_loop(
            0, b.input("trips", np.int64, []), lambda i, s: s + matrix[i % 2].max(), np.float32(0)
        )

    async def main():
        first = asyncio.create_task(network.run({"n": 3000, "trips": 2**62}))
        while not network._direct.region._runtime.sweeper.spares[Spares.IN_FLIGHT]:
            await asyncio.sleep(0.001)
        with pytest.raises(hybrid.NodeError, match=r"'large'.*beside the other runs in flight"):
            network.run_sync({"n": 3000, "trips": 2})
        assert network.run_sync({"n": 10, "trips": 2})["y"] == 9
        first.cancel()
        await asyncio.wait([first])
        assert network.run_sync({"n": 3000, "trips": 2})["y"] == 2999

    with patch("executors.budget.cgroup_limits", lambda: [80 * MB]):
        network = hybrid.load(graph_of(write))
    asyncio.run(main())


def test_runs_that_each_fit_cannot_fill_the_memory_together():
    isolated(crowd_out)


def test_values_between_tasks_count_until_they_die():
    b, x = begin("n", 64)
    chain = [x]
    for _ in range(6):
        chain.append(on_host(chain[-1] @ np.eye(64, dtype="f"), kernel=np.negative))
    feeds, options = {"x": floats(4096, 64)}, {"max_run_bytes": 4 * MB}
    for run in both_ways(uncached(b.build(y=chain[-1]), **options)):
        assert_close(run(feeds)["y"], feeds["x"])
    for run in both_ways(uncached(b.build({f"y{k}": y for k, y in enumerate(chain[1:])}), **options)):
        with pytest.raises(hybrid.NodeError, match="max_run_bytes"):
            run(feeds)


def test_a_stream_whose_cache_outgrows_the_limit_keeps_its_state():
    b, x = begin("new")
    present = b.op.Concat(b.input("past", np.float32, ["seen"]), x, axis=0)
    network = hybrid.load(b.build(total=present.sum(), present=present), max_run_bytes=MB)
    stream = network.stream({"present": "past"}, {"past": []})
    with pytest.raises(hybrid.NodeError, match=r"'past'.*max_run_bytes"):
        for _ in range(100):
            stream.run_sync({"x": np.ones(10_000, "f")})
    assert 0 < stream.state["past"].size == stream.run_sync({"x": []})["total"] <= MB // 4


def test_the_limit_is_no_part_of_a_model(tmp_path, capsys):
    path, saved = tmp_path / "model.onnx", tmp_path / "model.hybrid"
    onnx.save(parse("g (float[n] x) => (float[n] y) { [large] y = Neg(x) }"), path)
    hybrid.load(path)
    hybrid.load(path, max_run_bytes=100, progress=lambda *_: pytest.fail("built again")).save(saved)
    assert hybrid.load(saved).run_sync({"x": floats(1000)})["y"].shape == (1000,)
    assert main(["run", str(saved), "--shape", "x=25", "--max_run_bytes", "100"]) == 0
    assert main(["run", str(saved), "--shape", "x=26", "--max_run_bytes", "100"]) == 1
    assert "104 bytes or more within max_run_bytes=100" in capsys.readouterr().err
    with pytest.raises(hybrid.OptionError, match="max_run_bytes"):
        hybrid.load(path, max_run_bytes=0)


@pytest.mark.parametrize(
    ("membership", "files", "limits"),
    [
        ("0::/pod/app", {"pod/app/memory.max": "max", "pod/memory.max": "500"}, [500]),
        ("0::/outside/the/container", {"memory.max": "700"}, [700]),
        ("5:cpu:/\n4:memory:/app", {"memory/app/memory.limit_in_bytes": "900"}, [900]),
        ("0::/", {}, []),
    ],
)
def test_the_limits_of_cgroups_are_found(membership, files, limits, tmp_path):
    texts = {"proc/self/cgroup": membership} | {f"sys/fs/cgroup/{name}": n for name, n in files.items()}
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cgroup_limits(tmp_path) == limits
