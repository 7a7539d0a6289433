"""Each kind of bad model, through every way in. `tests/graph/test_onnx_reader.py` has the finer cases."""

import asyncio
import os

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import hybrid
import hybrid.onnxruntime as ort
from hybrid import ModelError
from hybrid.cli import main
from tests.graph.test_onnx_reader import external, parse, weighted
from tests.safety.bombs import FUNCTION

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 90405214\n"
PAGE = b"\xef\xbb\xbf\n<!doctype html><html><body>Sign in</body></html>"


def written(data):
    def make(folder):
        (folder / "model.onnx").write_bytes(data if isinstance(data, bytes) else data.SerializeToString())
        return folder / "model.onnx"

    return make


def body(text, functions=""):
    return written(parse(f"g (float[3] x) => (float[3] y) {{ {text} }} {functions}"))


def with_tensor(**fields):
    model = weighted()
    model.graph.initializer[0].CopyFrom(
        onnx.TensorProto(**{"name": "w", "data_type": 1, "dims": [3]} | fields)
    )
    return written(model)


def repeating(field):
    model = weighted()
    getattr(model.graph, field).add().CopyFrom(getattr(model.graph, field)[0])
    return written(model)


def with_data(content=None, **fields):
    def make(folder):
        (folder / "other.bin").write_bytes(bytes(16))
        given = {key: str(value).format(folder) for key, value in fields.items()}
        path = external(folder / "model", **given)
        path.with_name("link.bin").symlink_to(folder / "other.bin")
        path.with_name("up").symlink_to(folder)
        path.with_name("loop").symlink_to("loop")
        os.mkfifo(path.with_name("pipe"))
        if content is not None:
            path.with_name("weights.bin").write_bytes(content)
        return path

    return make


EACH_KIND = {
    "a cycle": (body("y = Add(x, z) z = Neg(y)"), "has a cycle"),
    "a dangling name": (body("y = Add(x, lost)"), "nothing defines the value 'lost'"),
    "a repeated name": (body("y = Neg(x) y = Abs(x)"), "'y' is defined twice"),
    "an attribute's type": (body('y = Softmax <axis = "last"> (x)'), "'axis' must be INT, not STRING"),
    "a short tensor": (
        with_tensor(raw_data=bytes(8)),
        r"tensor 'w': its shape \[3\] needs 12 bytes, but it has 8",
    ),
    "data outside": (with_data(location="../other.bin"), "outside the model's folder"),
    "data past the end": (with_data(offset=8, length=12), "bytes 8 to 20 lie outside"),
    "a pointer": (written(POINTER), "Git LFS pointer"),
    "a page": (written(PAGE), "HTML page"),
}
SUBGRAPH = "then_branch = a () => (float t) { t = Neg(y) }, else_branch = b () => (float x) {}"
OTHERS = {
    "a cycle through a subgraph": (body(f"y = If(x) <{SUBGRAPH}>"), "has a cycle"),
    "functions that call each other": (
        body(
            "y = app.A(x)",
            f"{FUNCTION} A (v) => (r) {{ r = app.B(v) }} {FUNCTION} B (v) => (r) {{ r = app.A(v) }}",
        ),
        "function 'A' calls itself",
    ),
    "a graph that is passed to itself": (
        body(
            "y = app.A <g = b () => (float t) { t = If(v) <then_branch: graph = @g, else_branch: graph = @g> }> (x)",
            f"{FUNCTION} A <g> (v) => (r) {{ r = If(v) <then_branch: graph = @g, else_branch: graph = @g> }}",
        ),
        "cannot refer to attributes",
    ),
    "a repeated function": (
        body("y = app.A(x)", f"{FUNCTION} A (v) => (r) {{ r = Neg(v) }}" * 2),
        "function 'app::A' is defined twice",
    ),
    "a repeated attribute": (body("y = Softmax <axis = 0, axis = -1> (x)"), "'axis' is defined twice"),
    "a repeated initializer": (repeating("initializer"), "initializer 'w' is defined twice"),
    "a repeated input": (repeating("input"), "input 'x' is defined twice"),
    "a long tensor": (with_tensor(float_data=[1] * 4), "needs 3 numbers, but it has 4"),
    "a huge tensor without data": (with_tensor(dims=[1 << 40]), "needs 1099511627776 numbers, but it has 0"),
    "too few nibbles": (with_tensor(data_type=22, raw_data=b"\0"), "needs 2 bytes, but it has 1"),
    "too few strings": (with_tensor(data_type=8, string_data=[b"a"]), "needs 3 strings, but it has 1"),
    "an absolute location": (with_data(location="{}/other.bin"), "outside the model's folder"),
    "a link that leads out": (with_data(location="link.bin"), "outside the model's folder"),
    "a folder that leads out": (with_data(location="up/other.bin"), "outside the model's folder"),
    "a loop of links": (with_data(location="loop"), "is missing"),
    "a pipe": (with_data(location="pipe"), "is missing"),
    "long data": (with_data(offset=0), "needs 12 bytes, but it has 16"),
    "a pointer for data": (with_data(POINTER), r"weights\.bin is a Git LFS pointer"),
    "a pointer that is long enough": (with_data(POINTER, length=12), r"weights\.bin is a Git LFS pointer"),
    "a page for data": (with_data(PAGE), r"weights\.bin is an HTML page"),
}


@pytest.mark.parametrize("kind", EACH_KIND)
def test_every_way_in_names_what_is_wrong_with_a_model(kind, tmp_path, capsys):
    make, cause = EACH_KIND[kind]
    path = make(tmp_path)
    for way in (
        hybrid.load,
        hybrid.read_graph,
        ort.InferenceSession,
        lambda p: asyncio.run(hybrid.load_async(p)),
    ):
        with pytest.raises(ModelError, match=cause) as caught:
            way(path)
        assert "Traceback" not in str(caught.value)
    assert main(["run", str(path)]) == 1
    assert capsys.readouterr().err == f"hybrid: {caught.value}\n"


@pytest.mark.parametrize("kind", OTHERS)
def test_the_cause_is_named(kind, tmp_path):
    make, cause = OTHERS[kind]
    with pytest.raises(ModelError, match=cause):
        hybrid.read_graph(make(tmp_path))


@pytest.mark.parametrize(("data", "cause"), [(POINTER, "Git LFS pointer"), (PAGE, "HTML page")])
def test_a_failed_download_of_a_packed_file_is_named(tmp_path, data, cause):
    (tmp_path / "model.hybrid").write_bytes(data)
    with pytest.raises(ModelError, match=cause):
        hybrid.load(tmp_path / "model.hybrid")


def test_a_boolean_that_is_neither_zero_nor_one_is_true():
    model = parse("g (bool[2] x) => (int32[2] y) { both = Xor(x, w) y = Cast <to = 6> (both) }")
    model.graph.initializer.add(name="w", data_type=9, dims=[2], raw_data=b"\2\xff")
    assert hybrid.load(model).run_sync({"x": [True, False]})["y"].tolist() == [0, 1]


def test_a_model_in_the_hugging_face_cache_loads_and_follows_its_links(tmp_path, monkeypatch):
    def download(revision, gain):
        model = weighted()
        model.graph.initializer[0].CopyFrom(numpy_helper.from_array(np.float32([gain] * 3), "w"))
        snapshot = tmp_path / "snapshots" / revision / "onnx"
        snapshot.mkdir(parents=True)
        onnx.save(
            model, snapshot / "model.onnx", save_as_external_data=True, location="data", size_threshold=0
        )
        for name, blob in ("model.onnx", "same"), ("data", revision):
            (snapshot / name).rename(tmp_path / "blobs" / blob)
            (snapshot / name).symlink_to(f"../../../blobs/{blob}")
        return snapshot / "model.onnx"

    (tmp_path / "blobs").mkdir()
    old, new = download("old", 2), download("new", 3)
    for path, gain in (old, 2), (new, 3), (new, 3):
        assert hybrid.load(path).run_sync({"x": [1, 1, 1]})["y"].tolist() == [gain] * 3
