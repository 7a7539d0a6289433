"""Checks that every rank runs, in one order. Each rank writes their outcomes to a file in the given folder."""

import asyncio
import json
import pickle
import sys
import traceback
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import hybrid
from hybrid import collectives as c
from tests.runtime.support import assert_close, begin, floats, heavy, heavy_in_numpy, parse

CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function
    return function


def load(graph, **options):
    return hybrid.load(graph, **{"threads": 1, "rank_timeout": 120, "executor": "host"} | options)


def uncached(graph, **options):
    """Quicker for a large graph, which `load` builds in a child process."""
    return hybrid.Network(
        hybrid.HybridModelBuilder(graph, executor="host", rank_timeout=120, **options).build()
    )


def both_ways(network, feeds):
    return [network.run_sync(feeds), asyncio.run(network.run(feeds))]


def ones(*shape):
    return np.ones(shape, np.float32)


@check
def each_collective_agrees_with_numpy(rank, size):
    for dtype in (np.float32, ml_dtypes.bfloat16, np.int8):
        b = hybrid.GraphBuilder()
        x = b.input("x", dtype, ["rows", "columns"]).T
        outputs = {kind: c.all_reduce(x, kind) for kind in ("sum", "prod", "max", "min")}
        outputs |= {f"gather {axis}": c.all_gather(x, axis) for axis in (0, -1)}
        outputs |= {f"scatter {kind}": c.reduce_scatter(x, 1, kind) for kind in ("sum", "max")}
        sent = c.send(x, (rank + 1) % size)
        outputs |= {"root": c.broadcast(x, 1), "ring": c.recv(sent, (rank - 1) % size)}
        network = load(b.build(outputs))
        for shape in ((2 * size, 3), (size, 0), (128 * size, 257)):
            given = np.random.default_rng(0).integers(-4, 5, (size, *shape)).astype(dtype)
            xs = given.transpose(0, 2, 1).astype(np.float64)
            expected = {kind: getattr(np, kind)(xs, 0) for kind in ("sum", "prod", "max", "min")}
            expected |= {f"gather {axis}": np.concatenate(xs, axis) for axis in (0, -1)}
            expected |= {f"scatter {k}": np.split(expected[k], size, 1)[rank] for k in ("sum", "max")}
            expected |= {"root": xs[1], "ring": xs[rank - 1]}
            for found in both_ways(network, {"x": given[rank]}):
                for name, wanted in expected.items():
                    np.testing.assert_array_equal(found[name], wanted.astype(dtype), name, strict=True)


@check
def scalars_booleans_and_nan_travel(rank, size):
    b, x = begin(size)
    graph = b.build(
        top=c.all_reduce(x, "max"), count=c.all_reduce(b.constant(1)), flag=c.broadcast(x[0] > 0, 1)
    )
    found = load(graph).run_sync({"x": np.where(np.arange(size) == rank, np.nan, 1)})
    assert np.isnan(found["top"]).all() and found["count"] == size and found["flag"]


@check
def a_batcher_refuses_collectives(rank, size):
    b, x = begin("n")
    network = load(b.build(y=x + c.all_reduce(b.constant(1.0))))
    with pytest.raises(hybrid.ModelError, match="each rank"):
        asyncio.run(hybrid.Batcher(network, axes={"x": 0}).__aenter__())


@check
def files_and_pickles_hold_collectives(rank, size):
    model = parse('m (float[n] x) => (float[n] y) { y = hybrid.AllReduce<reduction="max">(x) }')
    model.opset_import.add(domain="hybrid", version=1)
    network = load(model)
    network.save(path := Path(sys.argv[1], f"{rank}.hybrid"))
    assert [task.kind for task in hybrid.PackedFile(path).tasks()] == ["collective"]
    for copy in (network, load(path), pickle.loads(pickle.dumps(network))):
        assert copy.run_sync({"x": [rank]})["y"].tolist() == [size - 1]


@check
def collectives_work_in_control_flow_and_after_unknown_ranks(rank, size):
    b, x = begin("n", 8)
    looped = b.fori_loop(0, 3, lambda i, x: c.all_reduce(heavy(x)) / size, x)
    unknown = c.all_gather(b.input("any", np.float32, None)) + 1
    network = load(b.build(y=looped, z=unknown), executor="native")
    for found in both_ways(network, {"x": floats(2, 8), "any": [rank]}):
        assert_close(found["y"], heavy_in_numpy(heavy_in_numpy(heavy_in_numpy(floats(2, 8)))))
        assert found["z"].tolist() == list(range(1, size + 1))


@check
def order_holds_however_nodes_and_runs_are_timed(rank, size):
    delays = np.random.default_rng(rank)

    async def late(x):
        await asyncio.sleep(delays.uniform(0, 0.01))
        return x

    b, x = begin(1)
    parts = {f"y{k}": c.all_reduce(b.python(late, x * k, signature="T[n] -> T[n]")) for k in (1, 10, 100)}
    network = load(b.build(parts))

    async def crowd():
        return await asyncio.gather(*(network.run({"x": [run + rank]}) for run in range(24)))

    for run, found in enumerate(asyncio.run(crowd())):
        total = sum(range(run, run + size))
        assert [y.item() for y in found.values()] == [total, 10 * total, 100 * total]


@check
def a_waiting_collective_holds_up_neither_the_loop_nor_other_work(rank, size):
    """The other ranks join only once rank 0, which is waiting for them, has finished its other branch."""
    signal = Path(sys.argv[1], "computed")

    async def tell(x):
        await asyncio.sleep(0.05)
        signal.touch()
        return x

    async def hear(x):
        while not signal.exists():
            await asyncio.sleep(0.005)
        return x

    b, x = begin(2, 8)
    if rank == 0:
        graph = b.build(y=c.all_reduce(x), z=b.python(tell, heavy(x)))
    else:
        graph = b.build(y=c.all_reduce(b.python(hear, x, signature="T[a, b] -> T[a, b]")))
    assert (asyncio.run(load(graph, executor="native").run({"x": ones(2, 8)}))["y"] == size).all()


def fallible():
    """It fails before, between or after its collectives, where that entry of `at` is out of range."""
    b, x = begin("n")
    at, runs = b.input("at", np.int64, [3]), b.variable("runs", 0)
    runs.assign(runs.value + 1)
    first = c.all_reduce(x + x[at[0]] * 0)
    passed = c.recv(c.send(first + first[at[1]] * 0, (c.rank() + 1) % c.size()), (c.rank() - 1) % c.size())
    return load(b.build(y=passed[at[2]]))


@check
def a_failure_reaches_every_rank_and_the_next_run_works(rank, size):
    network, good = fallible(), {"x": ones(2), "at": [0, 0, 0]}
    for run in (network.run_sync, lambda feeds: asyncio.run(network.run(feeds))):
        for at in np.eye(3, dtype=np.int64) * 7:
            with pytest.raises(
                hybrid.NodeError, match=("rank 1 failed: .*" if rank != 1 else "") + "index 7"
            ):
                run(good | {"at": at} if rank == 1 else good)
        with pytest.raises(hybrid.NodeError if rank else hybrid.InputError, match="'at'"):
            run(good if rank else {"x": ones(2)})
        assert [run(good)["y"] for _ in range(5)] == [size] * 5
    assert network.variables["runs"] == 10


@check
def shapes_that_disagree_fail_on_every_rank(rank, size):
    network = fallible()
    with pytest.raises(hybrid.NodeError, match=r"rank 0 is at AllReduce\(float32\[2\].*float32\[3\]"):
        network.run_sync({"x": ones(2 + rank), "at": [0, 0, 0]})
    assert [network.run_sync({"x": ones(2), "at": [0, 0, 0]})["y"] for _ in range(5)] == [size] * 5


@check
def graphs_that_disagree_fail_on_every_rank(rank, size):
    def fails(message, first, others):
        b, x = begin("n")
        with load(b.build(y=(others if rank else first)(x))) as network:
            for _ in range(5):
                with pytest.raises(hybrid.NodeError, match=message):
                    network.run_sync({"x": ones(1 + rank)[:2]})

    def once(x):
        return c.all_reduce(x[0])

    fails("rank 0 has finished its run, and rank 1 is at AllReduce", once, lambda x: once(once(x)[None]))
    fails("no Recv took 1", lambda x: once(c.send(x, 1)), once)
    fails(r"rank 0 sent float32\[1\], not float32\[2\]", lambda x: c.send(x, 1), lambda x: c.recv(x, 0))
    fails("there is no rank 9", lambda x: c.broadcast(x, 9), lambda x: c.broadcast(x, 9))
    fails("built for 9 ranks", lambda x: c.all_gather(x, ranks=9), lambda x: c.all_gather(x, ranks=9))


@check
def a_run_that_is_cancelled_on_one_rank_fails_on_the_others(rank, size):
    network, feeds = fallible(), {"x": ones(2), "at": [0, 0, 0]}

    async def crowd():
        tasks = [asyncio.create_task(network.run(feeds)) for _ in range(10)]
        await asyncio.sleep(0)
        if rank == 0:
            tasks[5].cancel()
        return await asyncio.gather(*tasks, return_exceptions=True)

    found = asyncio.run(crowd())
    stopped = found.pop(5)
    assert (
        "rank 0 failed: CancelledError" in str(stopped) if rank else type(stopped) is asyncio.CancelledError
    )
    assert found == [{"y": size}] * 9


def transformer(heads, cached):
    width, seeds = 384, iter(range(99))

    def dense(x, columns):
        rows = x.shape[-1]
        return x @ (floats(rows, columns, seed=next(seeds)) / rows**0.5) + floats(columns, seed=next(seeds))

    b, x = begin("tokens", width)
    q, k, v = (dense(x, width).reshape((-1, heads, width // heads)).transpose((1, 0, 2)) for _ in range(3))
    outputs = {}
    if cached:
        outputs["present"] = k = b.op.Concat(
            b.input("past", np.float32, [heads, "seen", width // heads]), k, axis=1
        )
        v = k
    weights = b.op.Softmax(q @ k.transpose((0, 2, 1)) / 8 + b.input("bias", np.float32, [heads, 1, 1]))
    x = x + dense((weights @ v).transpose((1, 0, 2)).reshape((-1, width)), width)
    x = b.op.LayerNormalization(x, ones(width))
    x = x + dense(b.op.Gelu(dense(x, 768)) * dense(x, 768), width)
    return b.build(outputs, y=dense(x, 192))


def collectives_of(network):
    tasks = (task for plan in network.model.plan.walk() for task in plan.tasks)
    return [task.work.op.removeprefix("hybrid::") for task in tasks if task.executor == "collective"]


@check
def a_sharded_model_agrees_with_one_process(rank, size):
    graph = transformer(6, cached=False)
    whole, sharded = uncached(graph), load(graph, shard=True, executor="native")
    assert collectives_of(sharded) == ["AllReduce", "AllReduce", "AllGather"]
    matrices = 4 * (4 * 384 * 384 + 3 * 384 * 768 + 384 * 192)
    assert matrices / size <= sharded.stats().weight_bytes < 1.1 * matrices / size
    for tokens in (1, 7):
        feeds = {"x": floats(tokens, 384), "bias": floats(6, 1, 1)}
        for found in both_ways(sharded, feeds):
            assert_close(found["y"], whole.run_sync(feeds)["y"])


@check
def a_sharded_stream_gathers_heads_that_it_cannot_keep_apart(rank, size):
    graph = transformer(3, cached=True)
    whole, sharded = uncached(graph), uncached(graph, shard=True)
    attention = "AllGather" if 3 % size else "AllReduce"
    assert collectives_of(sharded) == ["AllGather", attention, "AllReduce", "AllGather"]
    state = {"present": "past"}, {"past": ones(3, 0, 128)}, {"bias": floats(3, 1, 1)}
    expected, stream = whole.stream(*state), sharded.stream(*state)
    for step in range(4):
        feeds = {"x": floats(2, 384, seed=step)}
        found = asyncio.run(stream.run(feeds)) if step % 2 else stream.run_sync(feeds)
        assert_close(found["y"], expected.run_sync(feeds)["y"])


@check
def products_in_loops_and_integer_products_are_sharded(rank, size):
    b, x = begin(2, 384)
    up, down = floats(384, 384) / 20, floats(384, 384, seed=1) / 20
    codes = np.random.default_rng(0).integers(-9, 9, (384, 384), np.int8)
    y = b.fori_loop(0, b.input("n", np.int64, []), lambda i, x: b.op.Tanh(x @ up) @ down, x)
    graph = b.build(y=y, z=b.op.MatMulInteger(abs(x * 9).astype(np.uint8), codes))
    sharded, feeds = uncached(graph, shard=True), {"x": floats(2, 384), "n": 3}
    assert sorted(collectives_of(sharded)) == ["AllGather", "AllReduce"]
    found, expected = sharded.run_sync(feeds), uncached(graph).run_sync(feeds)
    assert_close(found["y"], expected["y"])
    np.testing.assert_array_equal(found["z"], expected["z"])
    with pytest.raises(hybrid.OptionError, match="this process's rank"):
        uncached(graph, shard=((rank + 1) % size, size))


if __name__ == "__main__":
    outcomes = {}
    for name in sys.argv[2:] or CHECKS:
        try:
            CHECKS[name](c.rank(), c.size())
            outcomes[name] = "passed"
        except (Exception, pytest.fail.Exception):
            outcomes[name] = traceback.format_exc()
        Path(sys.argv[1], f"{c.rank()}.json").write_text(json.dumps(outcomes))
