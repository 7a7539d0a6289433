"""Branches and loops, natively and through the scheduler."""

import numpy as np
import pytest

import hybrid
from tests.runtime.support import assert_close, executors_of, floats, heavy, heavy_in_numpy, on_host, uncached


@pytest.fixture
def b():
    return hybrid.GraphBuilder()


def test_only_the_chosen_branch_runs(load, b):
    x, k = b.input("x", np.float32, ["n"]), b.input("k", np.int64, [])
    network = load(b.build(y=b.cond(k < x.shape[0], lambda: x[k], lambda: -1)))
    assert [network.run_sync({"x": [5, 6], "k": k})["y"] for k in (1, 2)] == [6, -1]


def test_branches_may_differ_in_shape_and_rank(load, b):
    x, flag = b.input("x", np.float32, ["n", 3]), b.input("flag", bool, [1])
    cut, flat = b.cond(flag, lambda x: (x[:1], x.reshape(-1)), lambda x: (x, x), x)
    network, data = load(b.build(cut=cut + 1, flat=flat * 2)), floats(2, 3)
    for flag, (cut, flat) in [(True, (data[:1], data.ravel())), (False, (data, data))]:
        outputs = network.run_sync({"x": data, "flag": [flag]})
        assert_close(outputs["cut"], cut + 1)
        assert_close(outputs["flat"], flat * 2)


def test_a_switch_out_of_range_takes_the_last_branch(load, b):
    x, k = b.input("x", np.int64, []), b.input("k", np.int32, [])
    network = load(b.build(y=b.switch(k, [lambda x: x + 1, lambda x: x * 2, lambda x: -x], x)))
    assert [network.run_sync({"x": 5, "k": k})["y"] for k in (0, 1, 2, 3, -1)] == [6, 10, -5, -5, -5]


def test_a_while_loop_may_grow_its_state_or_make_no_trip(load, b):
    x, limit = b.input("x", np.float32, [1]), b.input("limit", np.int64, [])
    grown = b.while_loop(
        lambda x: x.shape[0] < limit, lambda x: b.op.Concat(x, x[-1:] + x.shape[0], axis=0), x
    )
    network = load(b.build(y=grown))
    assert network.run_sync({"x": [1], "limit": 4})["y"].tolist() == [1, 2, 4, 7]
    assert network.run_sync({"x": [1], "limit": 0})["y"].tolist() == [1]


def test_a_while_needs_one_condition_and_as_many_outputs_as_inputs(b):
    x = b.input("x", np.float32, [])
    test, two = b.build(go=x < 1), b.build(p=x, q=x)
    for condition, body in [(two, b.build(p=x)), (test, two)]:
        with pytest.raises(hybrid.ModelError, match="must give one output, and the body 1"):
            b.op.While(x, condition=condition, body=body)


def test_a_loop_may_change_the_rank_of_its_state(load, b):
    x, trips = b.input("x", np.float32, [2]), b.input("trips", np.int64, [])
    network = load(b.build(y=b.fori_loop(0, trips, lambda i, x: x[None] + 1, x)))
    assert network.run_sync({"x": [0, 1], "trips": 2})["y"].tolist() == [[[2, 3]]]
    assert network.run_sync({"x": [0, 1], "trips": 0})["y"].tolist() == [0, 1]


def test_a_loop_stops_early_and_stacks_its_rows(load, b):
    x, limit = b.input("x", np.float32, ["n"]), b.input("limit", np.int64, [])
    last, rows = b.loop(lambda i, x: (x.max() < 4, x * 2, {"i": i, "x": x}), x, limit)
    network = load(b.build(last=last, **rows))
    outputs = network.run_sync({"x": [1, 0], "limit": 9})
    assert outputs["last"].tolist() == [8, 0] and outputs["i"].tolist() == [0, 1, 2]
    assert outputs["x"].tolist() == [[1, 0], [2, 0], [4, 0]]
    assert network.run_sync({"x": [1, 0], "limit": 0})["x"].shape == (0, 2)


@pytest.mark.parametrize("reverse", [False, True])
def test_scan_carries_state_along_rows(load, b, reverse):
    xs = b.input("xs", np.float32, ["t", 2])
    total, sums = b.scan(lambda s, x: (s + x, s + x), np.zeros(2, np.float32), xs, reverse=reverse)
    network, step = load(b.build(total=total, sums=sums)), -1 if reverse else 1
    for data in (floats(5, 2), floats(0, 2)):
        outputs = network.run_sync({"xs": data})
        assert_close(outputs["total"], data.sum(0))
        assert_close(outputs["sums"], data[::step].cumsum(0)[::step])


def test_nested_bodies_capture_from_every_level(load, b):
    n, gain = b.input("n", np.int64, []), b.input("gain", np.float32, [])

    def outer(i, total):
        return b.fori_loop(1, i, lambda j, t: b.cond(j % 2 == 0, lambda: t + gain * i, lambda: t - j), total)

    network = load(b.build(y=b.fori_loop(0, n, outer, 0.0)))
    expected = sum(0.5 * i if j % 2 == 0 else -j for i in range(6) for j in range(1, i))
    assert network.run_sync({"n": 6, "gain": 0.5})["y"] == expected


def test_sequences_and_optionals_are_loop_state(load, b):
    x, trips = b.input("x", np.float32, ["n"]), b.input("trips", np.int64, [])
    state = b.sequence_input("seen", np.float32), b.optional_input("last", np.float32, ["m"])
    seen, last = b.fori_loop(
        0, trips, lambda i, s: (b.op.SequenceInsert(s[0], x[: i + 1]), b.op.Optional(x[i:])), state
    )
    network = load(b.build(all=seen, final=last))
    outputs = network.run_sync({"x": [1, 2, 3], "trips": 2, "seen": []})
    assert [item.tolist() for item in outputs["all"]] == [[1], [1, 2]] and outputs["final"].tolist() == [2, 3]
    assert network.run_sync({"x": [1], "trips": 0, "seen": []}) == {"all": [], "final": None}


def test_a_native_body_compiles_into_its_region(b):
    x = b.input("x", np.float32, ["n", 8])
    looped = b.fori_loop(0, 3, lambda i, x: b.cond(i == 1, lambda: -x, lambda: heavy(x)), x)
    assert executors_of(hybrid.load(b.build(y=looped)).model) == ["native"]


async def test_any_other_body_keeps_its_native_regions(b):
    x = b.input("x", np.float32, ["n", 8])
    network = uncached(b.build(y=b.fori_loop(0, 2, lambda i, x: heavy(on_host(heavy(x))) + i, x)))
    (loop,) = network.model.tasks
    assert executors_of(loop.work.plans["body"]) == ["native", "host", "native"]
    expected = floats(3, 8)
    for i in range(2):
        expected = heavy_in_numpy(heavy_in_numpy(expected)) + i
    assert_close((await network.run({"x": floats(3, 8)}))["y"], expected)


@pytest.mark.parametrize("outer_on_host", [False, True])
def test_an_error_names_the_node_the_path_and_the_iterations(options, b, outer_on_host):
    x = b.input("x", np.float32, ["n"])

    def outer(i, total):
        total = on_host(total) if outer_on_host else total
        return b.fori_loop(0, 4, lambda j, t: t + b.op.Gather(x, i * 4 + j, name="lookup"), total)

    network = uncached(b.build(y=b.fori_loop(0, 3, outer, x.sum())), **options)
    message = (
        r"^Gather 'lookup' in body of Loop 'Loop_\d' > body of Loop 'Loop_\d': .*7.* \(iteration 1, 3\)$"
    )
    with pytest.raises(hybrid.NodeError, match=message):
        network.run_sync({"x": floats(7)})
    assert network.run_sync({"x": np.ones(12)})["y"] == 24


def test_a_scanned_output_must_keep_its_shape(load, b):
    x = b.input("x", np.float32, [3])
    network = load(b.build(y=b.loop(lambda i, s: (True, s, x[:i]), x, 3)[1]))
    with pytest.raises(hybrid.NodeError, match=r"Loop.*\(iteration 1\)"):
        network.run_sync({"x": floats(3)})


def test_random_values_differ_between_nodes_iterations_and_runs_and_repeat_under_a_seed(load, b):
    def draw():
        return b.op.RandomUniform(shape=(4,), dtype=11)

    graph = b.build(p=draw(), q=draw(), rows=b.loop(lambda i, s: (True, s, draw()), 0, 3)[1])

    def two_runs(**options):
        network = load(graph, **options)
        return np.concatenate([y.ravel() for _ in range(2) for y in network.run_sync({}).values()]).tolist()

    seeded = two_runs(seed=1)
    assert seeded == two_runs(seed=1)
    everything = seeded + two_runs(seed=2) + two_runs() + two_runs()
    assert len(set(everything)) == len(everything)


async def test_a_seed_gives_the_same_values_to_run_and_run_sync(options, b):
    x = b.input("x", np.float32, [50_000])
    graph = b.build(p=on_host(b.op.RandomNormalLike(x)), q=b.op.RandomNormalLike(on_host(x)))
    feeds = {"x": floats(50_000)}
    awaited = await uncached(graph, seed=3, **options).run(feeds)
    np.testing.assert_equal(awaited, uncached(graph, seed=3, **options).run_sync(feeds))
