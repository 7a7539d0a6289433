import sys

import numpy as np
import onnx
import pytest

from hybrid.cli import main
from tests.runtime.support import assert_close, floats, parse


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(parse("g (float[n, 3] x, float gain) => (float[n, 3] y) { y = Mul(x, gain) }"), "model.onnx")
    np.save("x.npy", floats(2, 3))
    np.save("gain.npy", np.float32(2))
    np.savez("both.npz", x=floats(2, 3), gain=np.float32(2))


def test_the_demo_prints_its_plan_and_agrees_with_numpy(capsys):
    assert main(["demo"]) == 0
    text = capsys.readouterr().out
    errors = [float(line.split()[-1]) for line in text.splitlines() if " ms " in line]
    assert "partition 0: native, dynamic" in text and len(errors) == 4 and max(errors) < 1e-3


@pytest.mark.parametrize(
    "inputs", [["both.npz"], ["x.npy", "gain.npy"], ["gain=2", "--threads", "1", "x=x.npy"]]
)
def test_inputs_come_from_files_and_outputs_go_to_one(inputs):
    assert main(["run", "model.onnx", *inputs, "--save", "out.npz"]) == 0
    with np.load("out.npz") as outputs:
        assert_close(outputs["y"], 2 * floats(2, 3))


@pytest.mark.parametrize(
    ("arguments", "rows"),
    [([], 1), (["--shape", "x=5,3"], 5), (["--shape", "n=4"], 4), (["--input_shape_range", "x:[2~9,3]"], 2)],
)
def test_other_inputs_are_random(capsys, arguments, rows):
    assert main(["run", "model.onnx", "--plan", *arguments]) == 0
    text = capsys.readouterr().out
    assert "partition 0" in text and f"output y: float32[{rows}, 3]" in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.onnx"], "cannot read"),
        (["x.npy"], "no ONNX model"),
        (["model.onnx", "missing.npy"], "cannot read missing.npy"),
        (["model.onnx", "model.onnx"], "not a .npy or .npz file"),
        (["model.onnx", "z=x.npy"], "unknown input 'z'"),
        (["model.onnx", "x.npy", "x.npy", "x.npy"], "more files than inputs"),
        (["model.onnx", "--shape", "x=2,4"], "size 4 on axis 1"),
        (["model.onnx", "--shape", "x=two"], "--shape takes"),
        (["model.onnx", "--threads", "0"], "threads must be"),
        (["model.onnx", "--save", "nowhere/out.npz"], "nowhere"),
    ],
)
def test_a_mistake_gets_a_message_and_no_traceback(capsys, arguments, message):
    assert main(["run", *arguments]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("terminal", [False, True])
def test_a_progress_bar_is_drawn_only_on_a_terminal(capsys, monkeypatch, tmp_path, terminal):
    monkeypatch.setenv("HYBRID_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    main(["run", "model.onnx"])
    assert ("100%" in capsys.readouterr().err) == terminal
