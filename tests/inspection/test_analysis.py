import io
import tracemalloc

import networkx as nx
import numpy as np
import pandas as pd
import pygraphviz
import pytest

import hybrid
from hybrid.inspection import analyze
from tests import models
from tests.children import python
from tests.inspection.graphs import countdown, cut_in_three, hostile, parsed, two_layers, weights


def test_importing_and_loading_leave_the_tools_unloaded():
    script = (
        "import sys, hybrid\n"
        "tools = 'hybrid.inspection', 'graph.analysis.survey', 'networkx', 'pygraphviz'\n"
        "b = hybrid.GraphBuilder(); hybrid.load(b.build(y=b.input('x', 'float32', [2]) * 2), executor='host')\n"
        "assert not set(tools) & set(sys.modules)\n"
        "assert hybrid.inspection.analyze"
    )
    python("-c", script)


@pytest.mark.parametrize(("n", "h", "w"), [(1, 32, 32), (3, 17, 50)])
def test_flops_of_a_convolution_network_agree_with_a_hand_calculation(n, h, w):
    b = hybrid.GraphBuilder()
    x = b.input("x", np.float32, ["n", 3, "h", "w"])
    x = b.op.Relu(b.op.Conv(x, weights(16, 3, 3, 3), weights(16), pads=[1] * 4, strides=[2, 2]))
    x = b.op.Conv(x, weights(16, 1, 3, 3), pads=[1] * 4, group=16)
    x = b.op.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2])
    analysis = analyze(b.build(y=x.sum((2, 3)) @ weights(16, 10)))
    rows, columns = (h + 1) // 2, (w + 1) // 2
    mapped, pooled = n * 16 * rows * columns, n * 16 * (rows // 2) * (columns // 2)
    products = mapped * 3 * 9 + mapped * 9 + n * 16 * 10
    assert analysis.multiply_adds(n=n, h=h, w=w) == products
    assert analysis.flops(x=(n, 3, h, w)) == 2 * products + 2 * mapped + 4 * pooled + pooled
    assert analysis.parameter_bytes == pytest.approx(
        4 * (16 * 27 + 16 + 16 * 9 + 160), abs=16
    )  # and the axes


def test_flops_of_a_transformer_agree_with_a_hand_calculation():
    analysis = analyze(models.minilm())
    for batch, length in (1, 7), (8, 128):
        projections, feed_forward = 4 * length * 384 * 384, 2 * length * 384 * 1536
        products = 6 * batch * (projections + feed_forward + 2 * length * length * 384)
        assert analysis.multiply_adds(input_ids=(batch, length)) == products
        assert 2 * products < analysis.flops(batch_size=batch, sequence_length=length) < 2.03 * products
    assert analysis.output_ranges == {"last_hidden_state": [(0, None), (0, None), (384, 384)]}


def test_a_loop_multiplies_its_body_and_a_branch_takes_the_dearest():
    b = hybrid.GraphBuilder()
    x = b.input("x", np.float32, ["n", 4])
    chosen = b.cond(b.input("flag", bool, []), lambda: x @ weights(4, 4), lambda: -x)
    assert analyze(b.build(y=chosen)).flops(n=5) == 2 * 5 * 4 * 4
    _, rows = b.scan(lambda state, row: (state, row @ weights(4, 6)), x, x)
    assert analyze(b.build(y=rows)).multiply_adds(n=5) == 5 * 4 * 6
    flops = analyze(
        b.build(y=b.while_loop(lambda v: v.max() < 9, lambda v: v @ weights(4, 4), x))
    ).multiply_adds
    assert flops({"n": 2, "trips(While_1)": 10}) == 10 * 2 * 16
    with pytest.raises(hybrid.OptionError, match="the iterations of While 'While_1'"):
        flops(n=2)


@pytest.mark.parametrize(
    ("sizes", "problem"),
    [
        ({"bach": 1}, "not one of"),
        ({"batch": -1}, "takes 1 size"),
        ({"x": (2, 31)}, "31 does not fit"),
        ({"x": (2, 32), "batch": 3}, "cannot be both"),
    ],
)
def test_bad_sizes_are_refused(sizes, problem):
    with pytest.raises(hybrid.OptionError, match=problem):
        analyze(two_layers()).flops(sizes)


def test_the_peak_is_what_the_host_path_holds():
    analysis, x = analyze(two_layers()), weights(20_000, 32)
    assert analysis.peak_bytes(batch=1) == 4 * (32 + 64 + 64)
    network = hybrid.load(two_layers(), executor="host")
    tracemalloc.start()
    network.run_sync({"x": x})
    held = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert held + x.nbytes == pytest.approx(analysis.peak_bytes(x=x.shape), rel=0.02)


def test_the_memory_plan_never_lends_a_block_twice_and_leaves_results_unchanged():
    b = hybrid.GraphBuilder()
    x = b.input("x", np.float32, ["batch", 32])
    for _ in range(5):
        x = b.op.Tanh(x @ weights(32, 32))
    network, feeds = hybrid.load(b.build(y=x)), {"x": weights(100, 32)}
    before, analysis = network.run_sync(feeds), analyze(network)
    buffers = pd.DataFrame(analysis.memory(batch=100))
    assert len(buffers) > buffers.block.nunique()
    for _, turns in buffers.sort_values("first").groupby("block"):
        assert (turns["first"].values[1:] > turns["last"].values[:-1]).all()
    scratch = buffers.groupby("block").bytes.max().sum()
    assert analysis.scratch_bytes(batch=100) == scratch >= 2 * feeds["x"].nbytes
    assert analysis.peak_bytes(batch=100) == scratch + 2 * feeds["x"].nbytes
    np.testing.assert_array_equal(network.run_sync(feeds)["y"], before["y"])


def test_the_largest_batch_just_fits():
    analysis = analyze(two_layers())
    budget = analysis.parameter_bytes + 640 * 37
    assert [analysis.largest_batch(budget + more, "batch") for more in (-1, 0, 639)] == [36, 37, 37]
    assert analysis.largest_batch(100, "batch") == 0
    assert analyze(two_layers(), input_shape_range={"batch": (1, 8)}).largest_batch(budget, "batch") == 8
    with pytest.raises(hybrid.OptionError, match="open axes"):
        analysis.largest_batch(budget, "rows")


def test_ranges_of_outputs_follow_from_those_of_inputs():
    b = hybrid.GraphBuilder()
    x = b.input("x", np.float32, ["n"])
    graph = b.build(twice=b.op.Concat(x, x, axis=0), even=x[::2], positive=x[x > 0])
    ranges = analyze(graph, input_shape_range="x:[3~9]").output_ranges
    assert ranges == {"twice": [(6, 18)], "even": [(2, 5)], "positive": [(0, 9)]}
    assert analyze(graph).output_ranges["even"] == [(0, None)]


def test_the_critical_path_depends_on_the_sizes():
    b = hybrid.GraphBuilder()
    left = b.op.MatMul(b.input("a", np.float32, ["m", 8]), weights(8, 8), name="left")
    right = b.op.MatMul(b.input("b", np.float32, ["n", 8]), weights(8, 8), name="right")
    analysis = analyze(b.build(y=b.op.Concat(left, right, axis=0, name="join")))
    assert [row["key"] for row in analysis.critical_path(m=9, n=2)] == ["left", "join"]
    assert [row["key"] for row in analysis.critical_path(m=2, n=9)] == ["right", "join"]


def test_unknown_operators_leave_the_rest_analysed():
    analysis = analyze(
        parsed("""g (float[n, 4] x, float[4, 4] w) => (float[n, 4] y) {
            [known] a = MatMul(x, w)  [mystery] b = app.Mystery(a)  [after] y = Relu(b) }""")
    )
    assert analysis.unknown_operators == {"app::Mystery": 1}
    assert analysis.uncounted == ["mystery", "after"]
    assert [row["flops"] for row in analysis.nodes(n=2)] == [64, None, None]
    assert nx.dag_longest_path(analysis.to_networkx())[1:] == ["known", "mystery", "after", "output:y"]
    assert "app::Mystery" in analysis.page().html


def test_a_node_that_can_never_run_is_reported():
    analysis = analyze(parsed("g (float[2, 3] x) => (float[2, 3] y) { a = Neg(x) [bad] y = MatMul(a, x) }"))
    assert analysis.uncounted == ["bad"]
    assert "cannot contract 3 with 2" in analysis.describe()


def test_the_table_says_what_became_of_each_node():
    model = parsed("""g (float[n, 4] x) => (float[n, 4] y) <float[4] w = {1, 2, 3, 4}> {
        shape = Shape(x)  same = Reshape(x, shape)  negated = Neg(w)  idle = Exp(x)  y = Mul(same, negated) }""")
    analysis = analyze(model)
    table = pd.DataFrame(analysis.nodes(n=3)).set_index("key")
    fates = {"shape": "sizes", "same": "removed", "negated": "constant", "idle": "unused", "y": "runs"}
    assert table.status.to_dict() == fates
    assert table.flops.sum() == analysis.flops(n=3) == 12
    assert table.loc["y", "outputs"] == "float32[n, 4]" and table.loc["negated", "parameter_bytes"] == 16
    assert ("drop_idle_shape_change", "same") in [(use.rule, use.node) for use in analysis.rewrites]


def test_one_rewrite_can_be_turned_off():
    model = parsed("""g (float[n] x) => (float[n] y) <float two = {2}> {
        [idle] a = Cast <to = 1> (x)  [square] y = Pow(a, two) }""")
    rule = "multiply_out_small_power"
    assert [(use.node, use.after) for use in analyze(model).rewrites if use.rule == rule] == [
        ("square", "mul(float32[n], float32[n])")
    ]
    for disabled, op in ((), "mul"), ([rule], "pow"):
        network = hybrid.load(model, executor="host", disable_rewrites=disabled)
        assert [task.work.op.name for task in network.model.tasks] == [op]
    assert {use.rule for use in analyze(network).rewrites} == {"drop_idle_cast"}
    with pytest.raises(hybrid.OptionError, match=rule):
        hybrid.load(model, disable_rewrites=["multiply"])


def round_trip(graph):
    file = io.BytesIO()
    nx.write_graphml(graph, file)
    return nx.read_graphml(io.BytesIO(file.getvalue()))


def test_networkx_has_bodies_captures_and_parallel_edges():
    graph = hybrid.read_graph(countdown()).to_networkx()
    assert (graph.nodes["scale"]["parent"], graph.nodes["scale"]["body"]) == ("choice", "then_branch")
    assert graph.edges["input:x", "scale", 1] == {"value": "x", "type": "float32[n]", "capture": True}
    assert not graph.edges["loop:body:2", "log", 0]["capture"] and graph.has_edge("input:x", "loop:body:2")
    assert nx.dag_longest_path(graph)[-3:-1] == ["choice", "loop"]
    assert set(round_trip(graph)) == set(graph)
    squared = analyze(parsed("g (float[2] x) => (float[2] y) { y = Mul(x, x) }")).to_networkx()
    assert list(squared.edges) == [("input:x", "y", 0), ("input:x", "y", 1), ("y", "output:y", 0)]


def test_repeated_and_hostile_names_give_stable_keys_and_stay_text():
    analysis = analyze(hostile())
    first, second = (row["key"] for row in analysis.nodes())
    assert second == f"{first}#2" and first.endswith("\\x1b[2J")
    assert list(analysis.to_networkx()) == list(analyze(hostile()).to_networkx())
    assert first in round_trip(analysis.to_networkx())
    drawn = pygraphviz.AGraph(string=analysis.to_dot())
    assert (drawn.number_of_nodes(), drawn.number_of_edges()) == (4, 3)
    assert (
        drawn.get_node("n2")
        .attr["label"]
        .startswith('Relu\\n</script><img src=x onerror="window.ran=1">"\\\\N')
    )


def test_the_task_graph_can_hold_the_tasks_of_subgraphs():
    model = hybrid.load(countdown(), executor="host").model
    flat, nested = model.to_networkx(), model.to_networkx(nested=True)
    (loop,) = (task for task, executor in flat.nodes(data="executor") if executor == "control")
    inner = set(nested) - set(flat)
    assert any("/branch 1/" in key for key in inner) and inner <= nx.ancestors(nested, loop)
    assert nx.dag_longest_path(nested)[-1] == loop and len(round_trip(nested)) == len(nested)


def test_a_plan_adds_executors_and_reasons():
    analysis = analyze(hybrid.load(cut_in_three()))
    executors = {row["key"]: row["executor"] for row in analysis.nodes()}
    assert [executors[key] for key in ("mix", "volume", "squash")] == ["native", "host", "native"]
    assert "no native form" in analysis.summary()["partitions"][1]["reason"]
    with pytest.raises(hybrid.OptionError, match="no effect"):
        analyze(cut_in_three(), executor="host")


def test_the_picture_of_a_large_model_has_every_live_node_in_small_groups_without_cycles():
    analysis = analyze(models.piper())
    diagram = analysis.diagram({}, str)
    diagram.finish()
    boxes = list(diagram.root.walk())
    live = [row["key"] for row in analysis.nodes() if row["status"] == "runs"]
    assert sorted(box.entry.key for box in boxes if box.entry) == sorted(live)
    assert max(len(box.children) for box in boxes) <= 40
    assert {"enc_p", "dp", "flow", "dec"} <= {box.title for box in diagram.root.children}
    assert all(nx.is_directed_acyclic_graph(nx.DiGraph(list(box.edges))) for box in boxes)


def test_a_node_with_work_on_both_sides_of_a_cut_draws_no_edge_backwards():
    b = hybrid.GraphBuilder()
    query = b.input("x", np.float32, ["n", 32]) @ weights(32, 32)
    found = b.python(hybrid.op(np.asarray, "float32[n, 32] -> float32[n, hits, 32]"), query)
    graph = b.build(y=b.op.Einsum(found, query, equation="nhd,nd->nh", name="scores"))
    diagram = analyze(hybrid.load(graph)).diagram({}, str)
    diagram.finish()
    assert len(diagram.homes["scores"]) == 2
    assert nx.is_directed_acyclic_graph(nx.DiGraph(list(diagram.root.edges)))
