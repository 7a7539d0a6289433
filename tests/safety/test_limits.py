"""The limits on what loading a model may take."""

import asyncio
import re
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import hybrid
import hybrid.onnxruntime as ort
from graph.limits import DEFAULTS
from hybrid import ModelError, OptionError
from hybrid.cli import main
from hybrid.options import LIMITS
from tests.packed.packing import Parts
from tests.runtime.support import parse
from tests.safety import bombs

ROOT = Path(__file__).parents[2]
# A model, the least limit that it is within, and its result for an input of 0.
EDGES = {
    "max_depth": (bombs.calls(3), 4, 8),
    "max_nodes": (bombs.graph("a = Cos(x) b = Neg(a) y = Neg(b)"), 3, 1),
    "max_expanded_nodes": (bombs.calls(3), 22, 8),
    "max_constant_bytes": (bombs.summed("Expand(c, n)", c=np.float32(1), n=[1 << 16]), 1 << 18, 1 << 16),
    "max_decompressed_bytes": (bombs.sparse(1000), 4012, 5),
}


def result_of(network):
    return network.run_sync({"x": 0})["y"].item()


@pytest.fixture(scope="module")
def outcomes():
    if sys.platform != "linux":
        pytest.skip("needs RLIMIT_AS")
    return bombs.outcomes()


@pytest.mark.parametrize("name", bombs.BOMBS)
def test_a_bomb_is_refused_within_two_seconds_under_a_memory_cap(outcomes, name):
    message, cpu_seconds = outcomes[name]
    assert f"the option {bombs.BOMBS[name][0]} raises it" in message and len(message) < 400
    assert cpu_seconds < 2


@pytest.mark.parametrize("name", bombs.HARMLESS)
def test_what_is_too_much_to_fold_is_left_to_the_run(outcomes, name):
    assert outcomes[name][0] == "loaded"


def test_constants_that_are_left_to_the_run_keep_their_values():
    network = hybrid.load(bombs.doubling(12), max_constant_bytes=1 << 15)
    assert result_of(network) == 2 and "Concat" in {node.origin.operator for node in network.model.nodes}
    assert [node.origin.operator for node in hybrid.load(bombs.doubling(12)).model.nodes] == ["Add"]


@pytest.mark.parametrize("option", LIMITS)
def test_each_limit_can_be_set_and_binds_a_model_that_is_cached(option):
    model, least, result = EDGES[option]
    assert result_of(hybrid.load(model)) == result_of(hybrid.load(model, **{option: least})) == result
    with pytest.raises(ModelError, match=f"the limit is {least - 1:,}: the option {option} raises it"):
        hybrid.load(model, **{option: least - 1})
    with pytest.raises(OptionError, match=f"{option} must be an integer of at least 1"):
        hybrid.load(model, **{option: 0})


def test_every_way_in_takes_a_raised_limit(tmp_path, capsys):
    onnx.save(bombs.calls(70, "r = app.F{0}(v)"), path := tmp_path / "deep.onnx")
    graph = hybrid.read_graph(path, max_depth=80)
    hybrid.save(path, packed := tmp_path / "deep.hybrid", max_depth=80)
    ways = [
        lambda **limit: hybrid.load(path, **limit),
        lambda **limit: hybrid.load(graph, **limit),
        lambda **limit: hybrid.load(packed, **limit),
        lambda **limit: asyncio.run(hybrid.load_async(path, **limit)),
        lambda **limit: hybrid.Network(hybrid.HybridModelBuilder(graph, **limit).build()),
        lambda **limit: ort.InferenceSession(path, **limit).network,
    ]
    for way in ways:
        assert result_of(way(max_depth=80)) == 1
        with pytest.raises(ModelError, match="max_depth"):
            way()
    for command in (
        ["run"],
        ["inspect"],
        ["build", "-o", tmp_path / "out"],
        ["dump", "-o", tmp_path / "dump"],
    ):
        arguments = list(map(str, [*command, path]))
        assert main([*arguments, "--max-depth", "80"]) == 0
        assert main(arguments) == 1 and "max_depth" in capsys.readouterr().err


@pytest.mark.parametrize("option", LIMITS)
def test_a_file_cannot_raise_its_own_limits(tmp_path, option):
    hybrid.load(bombs.calls(1), **{option: 1 << 50}).save(tmp_path / "model.hybrid")
    parts = Parts(tmp_path / "model.hybrid")
    assert parts.manifest["models"][0]["options"] == {}
    parts.manifest["models"][0]["options"] = {option: 1 << 50}
    with pytest.raises(ModelError, match=f"a file cannot hold .*{option}"):
        hybrid.load(parts.write())


def test_the_default_depth_fits_the_stack_and_a_greater_one_fails_cleanly():
    def nested(levels):
        b = hybrid.GraphBuilder()
        x = b.input("x", np.float32, [])

        def step(level):
            return b.cond(x < level, lambda: step(level - 1), lambda: -x) if level else x + 3

        return b.build(y=step(levels))

    assert result_of(hybrid.load(nested(DEFAULTS.max_depth))) == 3
    with pytest.raises(ModelError, match="too deeply for Python's stack"):
        hybrid.load(bombs.calls(2000, "r = app.F{0}(v)"), max_depth=9999)


def test_a_loop_that_is_traced_many_times_counts_each_time():
    """A change of size reaches one more carried value with each tracing."""
    names = [f"s{k}" for k in range(40)]
    declared = ", ".join(f"float[] {name}" for name in names)
    shifted = ", ".join(f"float[] {name}" for name in ["t", *names[:-1]])
    model = bombs.graph(
        f"""y, {", ".join(f"r{name}" for name in names[1:])} = Loop(n, "", {", ".join(["c"] * 40)})
        <body = b (int64 i, bool go, {declared}) => (bool go, {shifted}) {{ t = Concat <axis = 0> (s0, c) }}>""",
        n=2,
        c=np.float32([1]),
    )
    assert hybrid.load(model, executor="host").run_sync({"x": 0})["y"].tolist() == [1, 1, 1]
    with pytest.raises(ModelError, match="max_expanded_nodes"):
        hybrid.load(model, max_nodes=10, max_expanded_nodes=10)


def test_the_defaults_admit_100000_nodes_and_weights_of_over_2_gb(tmp_path):
    model, size = parse("g (float v0) => (float v100000, uint8[] w) {}"), (2 << 30) + 1
    for k in range(100_000):
        model.graph.node.add(op_type="Neg", input=[f"v{k}"], output=[f"v{k + 1}"])
    tensor = model.graph.initializer.add(name="w", data_type=2, dims=[size], data_location=1)
    tensor.external_data.add(key="location", value="data")
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    with (tmp_path / "data").open("wb") as file:  # a hole, which takes no room on the disk
        file.seek(size - 1)
        file.write(b"\7")
    graph, _ = hybrid.packed.sources.read_model(tmp_path / "model.onnx")
    assert len(graph.nodes) == 100_000 and graph.outputs[1].data[size - 1] == 7


def test_each_guarantee_in_the_manual_names_tests_that_exist():
    page = (ROOT / "docs" / "limits.md").read_text(encoding="utf-8")
    defined = {
        name
        for path in (ROOT / "tests").rglob("test_*.py")
        for name in re.findall(r"def (test_\w+)", path.read_text(encoding="utf-8"))
    }
    assert set(re.findall(r"`(test_\w+)`", page)) - defined == set()
    tables = re.findall(r"^\| Guarantee .*\n.*\n((?:\|.*\n)+)", page, re.MULTILINE)
    rows = "".join(tables).splitlines()
    assert rows and [row for row in rows if "`test_" not in row] == []
    assert all(f"| `{option}` |" in page for option in LIMITS)
