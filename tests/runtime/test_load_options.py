"""Sources, options and shape ranges."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import hybrid
from tests.runtime.support import assert_close, floats, parse

TWO_INPUTS = """g (float[a, b, c] input1, float[d, e] input2) => (float[a, b, c] y, float[d, e] z) {
    addn1 = Add(input1, input1)
    y = Relu(addn1)
    z = Neg(input2)
}"""


def ranged(ranges, text=TWO_INPUTS):
    return hybrid.load(parse(text), input_shape_range=ranges, executor="host")


def known_sizes(network):
    shapes = (spec.type.shape for spec in network.model.inputs.values())
    return [[size if isinstance(size, int) else -1 for size in shape] for shape in shapes]


@pytest.mark.parametrize(
    "ranges",
    [
        "input1:[1, 2~3, -1];input2:[3~5, 10]",
        " input1 : [1,2 ~ 3,-1] ; input2:[3~5,10];",
        "[1, 2~3, -1],[3~5, 10]",
        [[1, (2, 3), -1], [range(3, 6), 10]],
        {"input1": [1, (2, 3), (1, None)], "input2": "[3~5, 10]"},
        {"a": 1, "b": "2~3", "c": -1, "d": (3, 5), "e": 10},
    ],
)
def test_every_form_of_range_fixes_and_bounds_the_same_axes(ranges):
    network = ranged(ranges)
    assert known_sizes(network) == [[1, -1, -1], [-1, 10]]
    network.run_sync({"input1": floats(1, 3, 1), "input2": floats(3, 10)})
    with pytest.raises(
        hybrid.ShapeRangeError, match="'input1' has size 0 on axis 2, but it must be 1 or more"
    ):
        network.run_sync({"input1": floats(1, 3, 0), "input2": floats(3, 10)})
    with pytest.raises(hybrid.ShapeRangeError, match="'input2' has size 6 on axis 0, but it must be 3~5"):
        network.run_sync({"input1": floats(1, 3, 1), "input2": floats(6, 10)})


@pytest.mark.parametrize(
    ("ranges", "message"),
    [
        ("input1;[1, 2~3, -1]", "lacks a name and a colon"),
        ("input1:[1, 2~3, -1)", "square brackets"),
        ("input1:[1, 3~2, -1];input2:[3~5, 10]", "reversed"),
        ("input1:[1, 2~-3, -1]", "negative"),
        ("input:[1, 2~3, -1]", "'input' is no input or dimension"),
        ("addn1:[1, 2~3, -1]", "'addn1' is no input or dimension"),
        ("input1:[1, 2~3]", "gives 2 axes"),
        ("input2:[1, 2];input2:[1, 2]", "twice"),
        ("[1, 2~3, -1]", "has 1 shapes"),
        ({"a": (1.5, 2)}, "integers"),
        (7, "no string, dict or list"),
    ],
)
def test_bad_ranges_are_refused(ranges, message):
    with pytest.raises(hybrid.OptionError, match=message):
        ranged(ranges)


def test_a_range_must_hold_the_declared_size():
    text = "g (float[4, 10] x) => (float[4, 10] y) { y = Neg(x) }"
    network = ranged("x:[3~5, 10]", text)
    assert known_sizes(network) == [[-1, 10]]
    assert network.run_sync({"x": floats(5, 10)})["y"].shape == (5, 10)
    with pytest.raises(hybrid.OptionError, match="5~6 does not fit axis 0"):
        ranged("x:[5~6, 10]", text)


def test_a_positional_range_gives_a_shapeless_input_its_rank():
    b = hybrid.GraphBuilder()
    graph = b.build(y=b.input("x", np.float32, None) * b.input("gain", np.float32, []))
    assert known_sizes(hybrid.load(graph, input_shape_range="[1~2],[]")) == [[-1], []]


def test_ranges_are_inclusive_and_checked_before_any_work(load):
    network = load(
        parse("g (float[a, b] x) => (float[a, b] y) { y = Exp(x) }"), input_shape_range="x:[1~3,2~4]"
    )
    for shape in [(2, 3), (1, 2), (3, 4)]:
        assert network.run_sync({"x": floats(*shape)})["y"].shape == shape
    for feeds in [{}, {"x": floats(4, 3)}, {"x": floats(3)}, {"x": 1.0}]:
        with pytest.raises(hybrid.InputError, match="'x'"):
            network.run_sync(feeds)


def test_the_range_of_one_input_does_not_bind_another_with_the_same_axis_name(load):
    text = "g (float[n] x, float[n] z) => (float[m] y) { y = Concat <axis = 0> (x, z) }"
    network = load(parse(text), input_shape_range="x:[1~2]")
    assert network.run_sync({"x": floats(2), "z": floats(5)})["y"].shape == (7,)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"thread": 2}, "unknown option 'thread' .did you mean 'threads'"),
        ({"threads": 0}, "threads must be an integer of at least 1, not 0"),
        ({"device": "tpu"}, "device must be 'cpu' or 'cuda'"),
        ({"seed": "x"}, "seed must be an integer"),
        ({"progress": True}, "progress must be a function"),
        ({"outputs": []}, "one or more names"),
        ({"outputs": ["addn"]}, "did you mean 'addn1'"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(hybrid.OptionError, match=message):
        hybrid.load(parse(TWO_INPUTS), **options)


def test_chosen_outputs_may_be_inner_values_and_prune_the_rest(load):
    network = load(parse(TWO_INPUTS), outputs=["y", "addn1"])
    assert not network.model.tasks_of("z")
    x = floats(1, 2, 3)
    for unused in ({}, {"input2": floats(1, 1)}):
        outputs = network.run_sync({"input1": x, **unused})
        assert list(outputs) == ["y", "addn1"]
        assert_close(outputs["addn1"], x + x)


def test_opt_level_zero_turns_rewrites_off():
    model = parse("g (float[n, m] x) => (float[n, m] y) { t = Transpose(x) y = Transpose(t) }")
    tasks = [len(hybrid.load(model, executor="host", opt_level=level).model.tasks) for level in (0, 1)]
    assert tasks == [2, 0]


def test_progress_rises_to_its_total(tmp_path, monkeypatch):
    monkeypatch.setenv("HYBRID_CACHE_DIR", str(tmp_path))
    reports = []
    hybrid.load(parse(TWO_INPUTS), progress=lambda done, total: reports.append((done, total)))
    assert reports == sorted(reports) and reports[-1][0] == reports[-1][1] > 0


def test_every_kind_of_source_loads(tmp_path):
    model, path = parse(TWO_INPUTS), tmp_path / "model.onnx"
    path.write_bytes(model.SerializeToString())
    feeds = {"input1": floats(1, 2, 3), "input2": floats(2, 2)}
    for source in (model, path, str(path), path.read_bytes(), hybrid.read_graph(path)):
        assert_close(hybrid.load(source).run_sync(feeds)["z"], -feeds["input2"])


def test_what_is_no_model_is_refused(tmp_path):
    (tmp_path / "text.onnx").write_text("not a model")
    for source in (tmp_path / "text.onnx", tmp_path / "missing.onnx", tmp_path, b"", 7, None):
        with pytest.raises(hybrid.ModelError):
            hybrid.load(source)


def test_every_missing_operator_is_listed():
    text = """g (float[n] x, bool c) => (float[n] y) {
        a = app.First(x)
        y = If(c) <then_branch = t () => (float[n] p) { p = app.Second(a) },
                   else_branch = e () => (float[n] q) { q = app.First(a) }>
    }"""
    with pytest.raises(hybrid.ModelError, match=r"app::First \(2 nodes\), app::Second \(1 node\)"):
        hybrid.load(parse(text))


def test_read_graph_gives_source_nodes_with_inferred_types():
    graph = hybrid.read_graph(parse(TWO_INPUTS))
    assert {node.op for node in graph.nodes} == {"Add", "Relu", "Neg"}
    assert [str(value.type) for value in graph.outputs] == ["float32[a, b, c]", "float32[d, e]"]


@pytest.mark.parametrize("name", ["graph", "executors"])
def test_a_module_that_hides_one_of_ours_is_named(tmp_path, name):
    (tmp_path / f"{name}.py").touch()
    code = f"import sys; sys.path.append({str(Path(hybrid.__file__).parents[1])!r}); import hybrid"
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert f"{name}.py hides the package {name!r}" in result.stderr
