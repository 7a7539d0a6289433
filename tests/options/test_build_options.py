import asyncio
import json
import logging
import re
from pathlib import Path

import numpy as np
import onnx
import pytest

import hybrid
from hybrid.cli import main
from hybrid.log import logger
from hybrid.options import DEFINITIONS, Options
from tests.runtime.support import assert_close, begin, floats, parse

CHECKED = """input_format output_type precision_mode keep_dtype enable_compress_weight compress_weight_conf
    insert_op_conf buffer_optimize disable_reuse_memory enable_single_stream op_select_implmode log"""


def layers():
    b, x = begin("n", 32)
    for seed in range(4):
        x = b.op.Softmax(b.op.Relu(x @ floats(32, 32, seed=seed)) + 1)
    return b.build(y=b.fori_loop(0, 2, lambda i, x: b.op.Concat(x, b.op.Tanh(x) * 2, axis=0), x))


@pytest.fixture
def path(tmp_path):
    text = "g (float[n,3,4,4] x) => (float[] y) { [conv] c = Conv(x, w) y = Relu(c) }"
    onnx.save(parse(text, w=np.sign(floats(512, 3, 3, 3)) / 3), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


@pytest.mark.parametrize("name", CHECKED.split())
def test_an_invalid_value_is_refused_by_load_and_by_the_command(name, path, capsys):
    with pytest.raises(hybrid.OptionError, match=f"{name}.*'invalid'"):
        hybrid.load(path, **{name: "invalid"})
    out = path.with_suffix(".hybrid")
    assert main(["build", str(path), "-o", str(out), f"--{name}", "invalid"]) == 1
    assert name in capsys.readouterr().err
    assert not out.exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"enable_compress_weight": "true", "compress_weight_conf": "./"}, "mutually exclusive"),
        ({"enable_compress_weight": "yes"}, "'true' or 'false'"),
        ({"compress_weight_conf": "./"}, "cannot read"),
        ({"op_select_implmode": "1"}, "'high_precision' or 'high_performance'"),
        ({"input_format": "NC1HWC0"}, "'NCHW' or 'NHWC'"),
        ({"precison_mode": "force_fp16"}, "did you mean 'precision_mode'"),
    ],
)
def test_bad_options_are_refused_with_the_valid_forms(options, message):
    with pytest.raises(hybrid.OptionError, match=message):
        Options.parse(options)


def test_the_compression_list_ignores_spaces_and_line_ends(tmp_path):
    (conf := tmp_path / "nodes.cfg").write_bytes("\ufeffa; b ;\r\n\r\nc\r\n".encode())
    options = Options.parse({"enable_compress_weight": "false", "compress_weight_conf": conf})
    assert options.compress_weight_conf == ("a", "b", "c")


def test_a_file_in_another_encoding_is_refused_by_name(tmp_path):
    (conf := tmp_path / "keep.cfg").write_text("conv", encoding="utf-16")
    with pytest.raises(hybrid.OptionError, match="must be saved as UTF-8"):
        Options.parse({"keep_dtype": conf})


def test_off_optimize_gives_the_same_result_from_more_kernels():
    modes = ("l2_optimize", "l1_optimize", "l1_and_l2_optimize", "off_optimize")
    networks = [hybrid.load(layers(), buffer_optimize=mode) for mode in modes]
    *fused, separate = (len(network.model.tasks[0].work.kernels) for network in networks)
    assert len(set(fused)) == 1
    assert separate > 2 * fused[0]
    assert_close(*(networks[k].run_sync({"x": floats(5, 32)})["y"] for k in (3, 0)))


def test_disable_reuse_memory_gives_the_same_result_from_distinct_buffers():
    shared, distinct = (hybrid.load(layers(), disable_reuse_memory=value) for value in ("0", "1"))
    for network, reuses in ((shared, True), (distinct, False)):
        program = network.model.tasks[0].work.program
        assert (program.blocks < len(program.leases)) == reuses
    np.testing.assert_array_equal(*(n.run_sync({"x": floats(5, 32)})["y"] for n in (shared, distinct)))


@pytest.mark.parametrize(("value", "most"), [("false", 2), ("true", 1)])
async def test_a_single_stream_never_overlaps_nodes(value, most):
    active, seen = [], []

    async def wait(x):
        active.append(x)
        await asyncio.sleep(0.01)
        seen.append(len(active))
        return active.pop()

    b, x = begin(1)
    graph = b.build(a=b.python(wait, x), b=b.python(wait, x))
    await hybrid.load(graph, enable_single_stream=value).run({"x": [1]})
    assert max(seen) == most


@pytest.mark.parametrize(
    ("level", "expected"),
    [
        ("null", set()),
        ("error", {"ERROR"}),
        ("warning", {"ERROR", "WARNING"}),
        ("info", {"ERROR", "WARNING", "INFO"}),
        ("debug", {"ERROR", "WARNING", "INFO", "DEBUG"}),
    ],
)
def test_log_sets_what_is_reported_and_default_leaves_it(level, expected, caplog, request):
    request.addfinalizer(lambda: logger.setLevel(logging.NOTSET))
    b, x = begin("n")
    network = hybrid.load(b.build(y=x + b.input("z", np.float32, ["n"])), log=level)
    network.run_sync({"x": [1, 2], "z": [1]})
    with pytest.raises(hybrid.ModelError):
        hybrid.load(b"no model", log="default")
    assert {record.levelname for record in caplog.records if record.name == "hybrid"} == expected


@pytest.mark.parametrize(
    "given",
    [
        {"input_shape": "x:-1,2;s:3", "dynamic_batch_size": "1,2", "output_type": "FP16", "opt_level": 0},
        {"input_shape": "x:1,3,-1,-1", "input_format": "NCHW", "dynamic_image_size": "1,2;3,4"},
        {"input_shape": {"x": [-1], "s": [2]}, "dynamic_dims": "1;2", "output_type": "n:0:UINT8"},
        {"input_shape_range": "[1~2, -1],[]", "outputs": "y", "disable_rewrites": ["merge_reshapes"]},
        {"precision_mode": "allow_mix_precision", "modify_mixlist": {"black-list": {"to-add": ["Add"]}}},
        {"op_select_implmode": "high_precision", "optypelist_for_implmode": "Log", "keep_dtype": ["a"]},
        {"buffer_optimize": "off_optimize", "disable_reuse_memory": 1, "enable_single_stream": "true"},
        {"insert_op_conf": {"aipp_mode": "dynamic", "max_src_image_size": 9, "mean_chn_0": np.float32(2)}},
    ],
)
def test_saved_options_come_back_through_json(given):
    options = Options.parse(given | {"threads": 1, "log": "null"})
    assert options.saved().keys() == given.keys()
    assert Options.parse(json.loads(json.dumps(options.saved()))) == Options.parse(given)


def test_the_build_command_writes_a_file_that_stands_alone(path, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("HYBRID_CACHE_DIR", str(tmp_path / "cache"))
    key, out = bytes(range(32)), tmp_path / "out.hybrid"
    monkeypatch.setenv("MODEL_KEY", key.hex())
    (conf := tmp_path / "aipp.cfg").write_text("aipp_op { aipp_mode: static input_format: RGB888_U8 }")
    options = {"input_shape": "x:-1,3,4,4", "dynamic_batch_size": "1,2", "output_type": "FP16"}
    options["insert_op_conf"] = str(conf)
    flags = [f"--{name}={value}" for name, value in options.items()]
    assert main(["build", str(path), "-o", str(out), "--key_env", "MODEL_KEY", *flags]) == 0
    assert "encrypted" in capsys.readouterr().out
    assert not (tmp_path / "cache").exists()
    feeds = {"x": np.arange(96, dtype=np.uint8).reshape(2, 4, 4, 3)}
    expected = hybrid.load(path, **options).run_sync(feeds)["y"]
    conf.unlink()
    np.testing.assert_array_equal(hybrid.load(out, key=key).run_sync(feeds)["y"], expected, strict=True)
    assert hybrid.load(out, key=key, output_type=None).run_sync(feeds)["y"].dtype == np.float32


def test_the_build_command_compresses_all_weights_or_those_listed(path, tmp_path, capsys):
    def stored(*flags):
        assert main(["build", str(path), "-o", str(tmp_path / "out.hybrid"), "--json", *flags]) == 0
        return json.loads(capsys.readouterr().out)["stored_weight_bytes"]

    (conf := tmp_path / "nodes.cfg").write_text("conv;absent")
    with pytest.warns(UserWarning, match="no node 'absent'"):
        listed = stored("--compress_weight_conf", str(conf))
    assert listed == stored("--enable-compress-weight", "true") < stored() / 2


def test_the_manual_lists_every_option_once():
    page = (Path(__file__).parents[2] / "docs" / "options.md").read_text(encoding="utf-8")
    table = page.partition("## All options")[2].partition("\n## ")[0]
    assert sorted(re.findall(r"^\| `(\w+)` \|", table, re.MULTILINE)) == sorted(DEFINITIONS)
