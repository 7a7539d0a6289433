import json
import sys

import numpy as np
import onnx
import pytest

import hybrid
from hybrid.cli import main
from tests.inspection.graphs import countdown, hostile, parsed, two_layers

REPORTING = [["run"], ["inspect"], ["profile"], ["check"], ["dump", "-o", "values"]]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(hybrid.to_onnx(two_layers()), "layers.onnx")
    onnx.save(countdown(), "countdown.onnx")
    onnx.save(hostile(), "hostile.onnx")
    onnx.save(parsed("g (float[n] x) => (float[n] y) { a = Neg(x) y = app.Mystery(a) }"), "unknown.onnx")
    (tmp_path / "junk.onnx").write_text("no model")


@pytest.fixture
def report(capsys):
    def run(*arguments, status=0):
        assert main([*arguments, "--json"]) == status
        return json.loads(capsys.readouterr().out, parse_constant=pytest.fail)

    return run


@pytest.mark.parametrize("command", ["demo", "run", "inspect", "profile", "check", "dump"])
def test_help(capsys, command):
    with pytest.raises(SystemExit) as stop:
        main([command, "--help"])
    assert stop.value.code == 0 and f"usage: hybrid {command}" in capsys.readouterr().out


@pytest.mark.parametrize("command", REPORTING)
@pytest.mark.parametrize(
    "mistake",
    [
        ["absent.onnx"],
        ["junk.onnx"],
        ["layers.onnx", "--shape", "bach=2"],
        ["layers.onnx", "--shape", "x=1,2,3"],
    ],
)
def test_a_mistake_is_an_error_message(capsys, command, mistake):
    assert main([*command, *mistake]) == 1
    assert capsys.readouterr().err.startswith("hybrid: ")


@pytest.mark.parametrize("command", [*REPORTING, ["run", "--plan"], ["run", "--outputs", "nothing"]])
def test_names_cannot_drive_the_terminal(capsys, command):
    main([*command, "hostile.onnx"])
    written = "".join(capsys.readouterr())
    assert "\\x1b[2J" in written and "\x1b" not in written


def test_inspect(report, tmp_path):
    facts = report("inspect", "layers.onnx", "--shape", "batch=3", "-o", "page.html", "--dot", "graph.dot")
    assert facts["multiply_adds"] == {"formula": "3072*batch", "value": 3 * 3072}
    assert [partition["executor"] for partition in facts["partitions"]] == ["native"]
    assert "<script>" in (tmp_path / "page.html").read_text() and "->" in (tmp_path / "graph.dot").read_text()
    assert "partitions" not in report("inspect", "layers.onnx", "--no-plan")
    assert main(["inspect", "layers.onnx", "-o", "absent/page.html"]) == 1


def test_inspect_takes_a_model_that_cannot_be_loaded(report):
    facts = report("inspect", "unknown.onnx")
    assert facts["unknown_operators"] == {"app::Mystery": 1} and "app::Mystery" in facts["no_plan"]


def test_a_page_without_the_layout_library_still_has_its_tables(monkeypatch):
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    page = hybrid.inspection.analyze("layers.onnx").page()
    assert page.picture is None and len(page.tabs["Nodes"][0].rows) == 3


def test_run_and_profile(report, tmp_path):
    assert report("run", "layers.onnx", "--shape", "batch=5")["outputs"] == {"y": "float32[5, 16]"}
    facts = report("profile", "layers.onnx", "--shape", "batch=5", "--trace", "trace.json", "-o", "page.html")
    assert facts["flops"] == 5 * (2 * 3072 + 64) and facts["runs"] == 10
    assert len(json.loads((tmp_path / "trace.json").read_text())["traceEvents"]) == len(facts["rows"]) + 1


def test_check_and_dump(report):
    np.save("x.npy", np.float32([2.5]))
    assert report("check", "countdown.onnx", "x.npy", "steps=3")["agrees"]
    nan = report("check", "countdown.onnx", "x.npy", "steps=4", status=3)["first_nan"]
    assert (nan["node"], nan["iterations"]) == ("log", [3])
    index = report("dump", "countdown.onnx", "x.npy", "steps=2", "-o", "values", "--value", "next")
    assert [np.load(f"values/{row['file']}").tolist() for row in index] == [[1.5], [0.5]]
