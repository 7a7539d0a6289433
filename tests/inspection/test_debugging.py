import json

import numpy as np
import pytest

import hybrid
from graph import rewrites
from hybrid.inspection import check, dump, fetch, first_nan
from hybrid.inspection.comparison import difference
from tests.inspection.graphs import countdown, hostile, parsed, two_layers, weights

FEEDS = {"x": np.float32([5, 2.5]), "steps": 3}


def test_values_in_loops_come_once_for_each_iteration():
    found = fetch(countdown(), FEEDS, ["next", "scaled", "last"])
    assert np.array(found["next"]).tolist() == [[4, 1.5], [3, 0.5], [2, -0.5]]
    np.testing.assert_allclose(found["scaled"], np.log([[4, 1.5], [3, 0.5]]) * FEEDS["x"], 1e-6)
    assert found["last"].tolist() == [2, -0.5]
    assert fetch(countdown(), FEEDS | {"steps": 0}, "next") == {"next": []}
    with pytest.raises(hybrid.OptionError, match="did you mean 'logarithm'"):
        fetch(countdown(), FEEDS, "logarithms")


def test_a_value_that_no_output_needs_can_be_fetched():
    model = parsed("g (float[n] x) => (float[n] y) { idle = Neg(x)  y = Abs(x) }")
    assert fetch(model, {"x": [2]}, "idle")["idle"].tolist() == [-2]


def test_python_operators_run_while_values_are_watched():
    async def double(x):
        return x * 2

    model = parsed("g (float[n] x) => (float[n] y) { [user] twice = app.Double(x)  [root] y = Sqrt(twice) }")
    network = hybrid.load(model, ops={"app::Double": double})
    assert fetch(network, {"x": [2]}, "twice")["twice"].tolist() == [4]
    assert first_nan(network, {"x": [-2]}).node == "root"
    assert (comparison := check(network, {"x": [2]})).agrees and comparison.shared == ("user",)
    with pytest.raises(hybrid.ModelError, match="app::Double"):
        fetch(model, {"x": [2]}, "twice")


@pytest.mark.parametrize(("text", "read"), [(False, np.load), (True, np.loadtxt)])
def test_dumped_values_read_back_exactly(tmp_path, text, read):
    index = dump(countdown(), FEEDS, tmp_path / "values", text=text)
    assert index == json.loads((tmp_path / "values" / "index.json").read_text())
    files = [row for row in index if row["value"] == "logarithm"]
    assert [row["iterations"] for row in files] == [[0], [1], [2]]
    stored = np.float32([read(tmp_path / "values" / row["file"]) for row in files])
    np.testing.assert_array_equal(stored, np.log(np.float32([[5, 2.5], [4, 1.5], [3, 0.5]])))


def test_a_name_cannot_lead_a_dump_out_of_its_folder(tmp_path):
    model = hostile()
    model.graph.node[0].output[0] = model.graph.node[1].input[0] = "../../escaped"
    dump(model, {model.graph.input[0].name: [1.0]}, tmp_path / "a" / "b")
    assert [path.parent.name for path in tmp_path.rglob("*.npy")] == ["b", "b"]


def test_the_first_nan_is_placed_in_its_iteration():
    assert first_nan(countdown(), FEEDS) is None
    finding = first_nan(countdown(), FEEDS | {"steps": 5})
    assert (finding.node, finding.iterations, finding.value) == ("log", (3,), "logarithm")
    assert "1 of 2 elements, first at [1]" in str(finding) and "from -0.5 to 2" in str(finding)
    exact = {"x": [2.0], "steps": 3}
    assert first_nan(countdown(), exact) is None
    assert first_nan(countdown(), exact, infinite=True).iterations == (2,)


@pytest.mark.parametrize(
    ("found", "expected", "error"),
    [
        ([np.nan, np.inf, 1.0], [np.nan, np.inf, 1.0], 0),
        ([np.inf, 10.0, 2.0], [np.inf, 10.0, 1.0], 0.1),
        ([np.nan], [1.0], np.inf),
        ([1.0], [np.inf], np.inf),
        ([2**60], [2**60 + 1], np.inf),
        ([1.0], [[1.0]], np.inf),
        ([], [], 0),
    ],
)
def test_differences(found, expected, error):
    assert difference(np.array(found), np.array(expected))[0] == error


def test_a_sound_plan_agrees():
    comparison = check(hybrid.load(two_layers()), {"x": weights(9, 32)})
    assert comparison and comparison.culprit is None and comparison.errors["y"] < 1e-5


def test_inputs_that_the_chosen_outputs_do_not_need_may_be_left_out():
    model = parsed("g (float[n] a, float[n] b) => (float[n] y) { root = Sqrt(a)  y = Add(root, b) }")
    options = {"outputs": ["root"], "input_shape_range": "[1~4],[1~4]"}
    assert list(check(model, {"a": [4]}, **options).errors) == ["root"]
    assert first_nan(model, {"a": [-4]}, **options).node == "root"


def test_random_nodes_are_shared_between_the_paths():
    model = parsed("g (float[n] x) => (float[n] y) { [noise] r = RandomNormalLike(x)  y = Add(x, r) }")
    comparison = check(model, {"x": weights(9)})
    assert comparison.agrees and comparison.shared == ("noise",)


@pytest.fixture
def faulty_rewrite(monkeypatch):
    def forget_to_subtract(out, x, y):
        return x if y.known is not None and y.known == 1 else None

    monkeypatch.setitem(rewrites.RULES, "sub", [forget_to_subtract])
    monkeypatch.setenv("HYBRID_CACHE_BYTES", "0")


@pytest.mark.parametrize("place", [0, 3, 6])
def test_check_names_the_first_node_that_differs(faulty_rewrite, place):
    b = hybrid.GraphBuilder()
    x = b.input("x", np.float32, ["n"])
    for k in range(7):
        x = b.op.Sub(x, 1.0 if k in (place, 6) else 0.5, name=f"step {k}")
    graph, feeds = b.build(y=x), {"x": [8, 9]}
    comparison = check(graph, feeds, executor="host")
    assert not comparison and comparison.culprit.node == f"step {place}"
    assert check(graph, feeds, executor="host", disable_rewrites="forget_to_subtract").agrees


def test_check_searches_inside_a_compiled_loop(faulty_rewrite):
    culprit = check(countdown(), FEEDS).culprit
    assert (culprit.node, culprit.origin.path, culprit.iterations) == ("less", ("body of Loop 'loop'",), (0,))
    assert "is 5.0 at [0], where the host gives 4.0" in str(culprit)
