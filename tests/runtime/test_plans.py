"""Partitions, shape dependencies, task definitions and memory."""

import itertools
import random

import attrs
import networkx as nx
import numpy as np
import pytest

import hybrid
from executors.protocol import Binding, Run, TaskContext, TaskDef, Work
from graph.ir import Origin
from graph.types import TensorType
from hybrid.model import Dependency, NodeInfo, Plan
from tests.runtime.support import (
    ORACLE,
    assert_close,
    begin,
    executors_of,
    floats,
    heavy,
    heavy_in_numpy,
    on_host,
    parse,
    uncached,
)


def dependency_of(model, name):
    return next(info.dependency for info in model.nodes if info.origin.name == name)


@pytest.mark.parametrize(
    ("rows", "filtered", "kind"), [(4, False, "static"), ("n", False, "symbolic"), (4, True, "dynamic")]
)
def test_a_native_graph_is_one_partition_that_says_how_its_sizes_are_known(rows, filtered, kind):
    b, x = begin(rows, 8)
    model = hybrid.load(b.build(y=heavy(x[x[:, 0] > 0] if filtered else x))).model
    assert [(p.executor, p.kind) for p in model.partitions] == [("native", kind)]


def test_a_static_region_follows_a_reduction_of_unknown_sizes():
    b, x = begin("n", 512)
    model = uncached(b.build(y=b.op.Relu(on_host(x.sum(0))))).model
    assert [p.kind for p in model.partitions] == ["symbolic", "static", "static"]


def test_adjacent_host_nodes_merge_with_the_small_work_between_them():
    b, x = begin(4)
    first = on_host(x, name="A")
    network = uncached(b.build(y=on_host(first, -first, kernel=np.subtract, name="B")))
    assert executors_of(network.model) == ["host"]
    assert_close(network.run_sync({"x": floats(4)})["y"], 2 * floats(4))


def test_regions_that_a_host_node_also_joins_stay_apart():
    b, x = begin("n", 8)
    first = heavy(x)
    network = uncached(b.build(y=heavy(first + on_host(first))))
    assert executors_of(network.model) == ["native", "host", "native"]
    assert "no native form of probe" in network.model.partitions[1].reason
    expected = heavy_in_numpy(2 * heavy_in_numpy(floats(3, 8)))
    assert_close(network.run_sync({"x": floats(3, 8)})["y"], expected)


@pytest.mark.parametrize(("size", "nodes", "native"), [(4, 3, False), (4, 4, True), (100_000, 1, True)])
def test_a_fragment_is_demoted_by_its_cost(size, nodes, native):
    b, x = begin(size)
    x = on_host(x)
    for _ in range(nodes):
        x = b.op.Sin(x)
    assert ("native" in executors_of(uncached(b.build(y=on_host(x))).model)) == native


def test_light_work_joins_the_region_that_reads_it():
    b, x = begin("n", 8)
    assert executors_of(uncached(b.build(y=heavy(on_host(x)) * b.op.Exp(x))).model) == ["host", "native"]


def test_heavy_work_does_not_wait_for_a_host_node_that_it_does_not_need():
    b, x = begin("n", 8)
    model = uncached(b.build(y=on_host(heavy(x)) + heavy(-x))).model
    tasks = model.to_networkx()
    (host,) = (task for task, executor in tasks.nodes(data="executor") if executor == "host")
    assert len(tasks) == 4 and len(nx.ancestors(tasks, host) | nx.descendants(tasks, host)) == 2


def test_sizes_cross_the_borders_of_regions():
    b, x = begin("n", 8)
    kept = heavy(x)[x[:, 0] > 0]
    flat = on_host(kept.reshape(-1))
    network = uncached(b.build(y=heavy(flat.reshape(kept.shape[0], 8)) + x.shape[0]))
    assert executors_of(network.model) == ["native", "host", "native"]
    data = floats(9, 8)
    expected = heavy_in_numpy(heavy_in_numpy(data)[data[:, 0] > 0]) + 9
    assert_close(network.run_sync({"x": data})["y"], expected)


@pytest.mark.parametrize("seed", range(6))
async def test_random_mixes_of_executors_agree_with_the_host(seed):
    rng = random.Random(seed)
    b, x = begin("n", 4)
    values = [x]
    for _ in range(14):
        p, q = rng.choice(values), rng.choice(values)
        steps = [
            lambda p, q: b.op.Tanh(p - q),
            lambda p, q: b.op.Sin(p @ floats(4, 4)),
            lambda p, q: on_host(p, q, kernel=np.maximum),
            lambda p, q: on_host(p, kernel=lambda p: p[::-1]),
        ]
        values.append(rng.choice(steps)(p, q))
    graph = b.build({f"y{k}": value for k, value in enumerate(values[-4:])})
    network, feeds = uncached(graph), {"x": floats(5, 4)}
    assert nx.is_directed_acyclic_graph(network.model.to_networkx())
    expected = uncached(graph, **ORACLE).run_sync(feeds)
    for outputs in (network.run_sync(feeds), await network.run(feeds)):
        for name in expected:
            assert_close(outputs[name], expected[name])


def test_nodes_are_classified_by_what_their_shapes_depend_on():
    b, x = begin("n")
    outputs = {
        "sum": b.op.Add(x, x, name="add"),
        "grid": b.op.Reshape(x, b.input("shape", np.int64, [2]), name="reshape"),
        "positions": b.op.NonZero(x, name="nonzero"),
        "anything": on_host(x, name="callback", known_rank=False),
    }
    model = uncached(b.build(outputs)).model
    assert [dependency_of(model, name) for name in ("add", "reshape", "nonzero", "callback")] == list(
        Dependency
    )


def test_a_size_from_a_value_awaits_only_a_producer_that_is_neither_input_nor_constant():
    b, x = begin("n")
    shape = b.input("shape", np.int64, [2])
    outputs = {
        "given": b.op.Reshape(x, shape, name="given"),
        "constant": b.op.Reshape(x, b.constant([-1, 1]) * 1, name="constant"),
        "computed": b.op.Reshape(x, on_host(shape), name="computed"),
    }
    model = uncached(b.build(outputs), executor="host").model
    tasks = model.to_networkx()

    def awaits_probe(name):
        own = [model.tasks.index(task) for task in model.tasks_of(name)]
        earlier = set().union(*(nx.ancestors(tasks, task) for task in own))
        return any(model.tasks[task] in model.tasks_of("probe") for task in earlier)

    assert [awaits_probe(name) for name in outputs] == [False, False, True]
    assert dependency_of(model, "constant") == Dependency.IN_SHAPE


def test_a_flagged_node_infers_its_shape_in_every_run(load):
    def model(**flag):
        b, x = begin(1, 1, 4, 4)
        return load(b.build(y=b.op.Conv(x, np.ones((1, 1, 3, 3), np.float32), name="conv", **flag)))

    plain, flagged = model(), model(_force_infershape_when_running=True)
    assert [network.model.partitions[0].kind for network in (plain, flagged)] == ["static", "dynamic"]
    feeds = {"x": floats(1, 1, 4, 4)}
    assert_close(flagged.run_sync(feeds)["y"], plain.run_sync(feeds)["y"])


@pytest.mark.parametrize("op", ["NonZero", "Compress", "Unique", "TopK", "Range", "NonMaxSuppression"])
def test_what_follows_a_size_from_data_is_native(op):
    b, x = begin("n")
    count = (x > 0).sum()
    boxes = b.op.Concat(*(x[None, :, None] + shift for shift in (0, 0, 1, 1)), axis=2)
    found = {
        "NonZero": lambda: b.op.NonZero(x > 0),
        "Compress": lambda: x[x > 0],
        "Unique": lambda: b.op.Unique(b.op.Round(x)),
        "TopK": lambda: b.op.TopK(x, [count]),
        "Range": lambda: b.op.Range(0, count, 1),
        "NonMaxSuppression": lambda: b.op.NonMaxSuppression(boxes, x[None, None], [9], np.float32([0.3])),
    }[op]()
    graph = b.build(y=b.op.Sigmoid(found.astype(np.float32) * 0.5 + 1, name="after") - 2)
    network, oracle = hybrid.load(graph), hybrid.load(graph, **ORACLE)
    assert [task.executor for task in network.model.tasks_of("after")] == ["native"]
    for feeds in ({"x": floats(size)} for size in (1, 12)):
        assert_close(network.run_sync(feeds)["y"], oracle.run_sync(feeds)["y"])


def test_calls_are_unfolded_but_a_loop_keeps_its_body():
    inner, x = begin(4)
    callee = inner.build(y=inner.while_loop(lambda x: x.sum() < 9, lambda x: on_host(x) + 1, x))
    b, x = begin(4)
    network = uncached(b.build(y=b.call(callee, x)))
    (loop,) = (task for task in network.model.tasks if task.executor == "control")
    assert list(loop.work.plans) == ["body"]
    assert network.run_sync({"x": [0, 0, 0, 0]})["y"].tolist() == [3] * 4


def test_tasks_attach_to_nodes_by_index():
    entry, node = Binding((), frozenset(), ()), NodeInfo(Origin("Add", "add"), Dependency.IN_SHAPE)

    def task(index):
        return TaskDef("host", Work(), "add", nodes=(index,))

    assert Plan(entry, (node,), (task(0), task(0))).task_index == ((0, 1),)
    with pytest.raises(hybrid.ModelError, match="node 1, but there are 0 nodes"):
        Plan(entry, (), (task(1),))
    with pytest.raises(hybrid.ModelError, match="no task was compiled for Add 'add'"):
        Plan(entry, (node,), ())


def test_a_task_reads_and_updates_its_inputs_through_its_context():
    context = TaskContext(Run(blocking=True), [floats(2, 16), floats(2, 16)], {})
    assert context.input_type(2) is None
    context.inputs[1] = floats(8, 2)
    assert context.input_type(1) == TensorType(np.dtype(np.float32), (8, 2))


def test_a_task_describes_its_operator_dtypes_and_shapes():
    model = hybrid.load(parse("g (float[n, 2] x) => (float[n, 2] y) { y = Add(x, x) }"), **ORACLE).model
    (task,) = model.tasks_of("y")
    assert task.description == "Add 'y': add(float32[n, 2], float32[n, 2]) -> float32[n, 2]"


def test_a_model_with_no_tasks_runs():
    model = hybrid.HybridModelBuilder(hybrid.GraphBuilder().build(y=3)).build()
    assert not model.tasks
    assert hybrid.HybridModelExecutor(model).run_sync({}) == {"y": 3}


def test_a_weight_is_held_once_and_cannot_be_written():
    b, x = begin(64)
    weight = b.constant(floats(64, 64))
    model = hybrid.HybridModelBuilder(b.build(y=x @ weight @ weight), **ORACLE).build()
    (held,) = (data for data in model.plan.slots if data is not None)
    assert np.shares_memory(held, weight.known) and not held.flags.writeable


def test_a_model_is_immutable_and_serves_several_executors():
    b, x = begin("n", 8)
    model = hybrid.HybridModelBuilder(b.build(y=heavy(x))).build()
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        model.name = "other"
    with pytest.raises(TypeError):
        model.inputs["x"] = None
    with pytest.raises(hybrid.OptionError, match="when the model is built"):
        hybrid.HybridModelExecutor(model, opt_level=0)
    executors = [hybrid.HybridModelExecutor(model, threads=threads) for threads in (1, 2)]
    for executor, rows in itertools.product(executors, (1, 5)):
        assert_close(executor.run_sync({"x": floats(rows, 8)})["y"], heavy_in_numpy(floats(rows, 8)))


def test_the_memory_plan_reuses_blocks_and_grows_with_the_input():
    b, x = begin("n", 64)
    for _ in range(6):
        x = heavy(x)
    memory = hybrid.load(b.build(y=x)).model.memory
    assert len(memory.blocks) < 5
    assert memory.bytes(n=1000) >= 1000 * 64 * 4 > memory.bytes(n=1)


def test_the_printed_plan_shows_inputs_partitions_reasons_and_bodies():
    b, x = begin("n", 8)
    graph = b.build(y=b.fori_loop(0, 3, lambda i, x: on_host(heavy(x)), x))
    text = str(uncached(graph, input_shape_range={"n": (1, 9)}).model)
    for part in (
        "input x: float32[n=1~9, 8]",
        "control, symbolic, 1 node in 1 task (a subgraph is not wholly native)",
        "body of Loop 'Loop_1':",
        "      partition 0: native, symbolic",
    ):
        assert part in text
