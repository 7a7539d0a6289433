"""What the importer makes of good models, and what it says about bad ones."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper, parser

from graph.dims import Symbol
from graph.errors import ModelError
from graph.lower import interpret
from graph.onnx.reader import read_onnx
from graph.registry import Operator
from graph.types import FLOAT32, UnknownType

WEIGHTS = np.float32([1, 2, 3])


def parse(text, *, opset=18, ir=8):
    return parser.parse_model(f'<ir_version: {ir}, opset_import: ["": {opset}, "app": 1]> {text}')


def weighted(**versions):
    model = parse("scale (float[3] x) => (float[3] y) { y = Mul(x, w) }", **versions)
    model.graph.initializer.append(numpy_helper.from_array(WEIGHTS, "w"))
    return model


def run(source, *arguments):
    return [
        result.tolist()
        for result in interpret(read_onnx(source), [np.array(item, FLOAT32) for item in arguments])
    ]


def test_a_path_bytes_and_a_message_read_alike(tmp_path):
    onnx.save(weighted(), tmp_path / "model.onnx")
    for source in (
        tmp_path / "model.onnx",
        str(tmp_path / "model.onnx"),
        weighted().SerializeToString(),
        weighted(),
    ):
        assert run(source, [2, 2, 2]) == [[2, 4, 6]]


def test_constants_are_read_only_copies():
    model = weighted()
    data = read_onnx(model).nodes[0].inputs[1].data
    model.graph.initializer[0].raw_data = bytes(12)
    assert data.tolist() == [1, 2, 3]
    assert not data.flags.writeable


def test_input_types():
    model = parse("g (float[n, ?, ?, 4] x) => (float[1] y) { y = Add(x, z) }")
    model.graph.input[0].type.tensor_type.shape.dim[2].dim_value = -1
    model.graph.input.append(helper.make_tensor_value_info("z", onnx.TensorProto.FLOAT, None))
    x, z = read_onnx(model).parameters
    assert x.type.shape == (Symbol("n"), Symbol("x[1]"), Symbol("x[2]"), 4)
    assert z.type == UnknownType(FLOAT32)


@pytest.mark.parametrize(("ir", "defaults"), [(8, [None, [1, 2, 3]]), (3, [None])])
def test_an_initializer_that_is_also_an_input(ir, defaults):
    model = weighted(ir=ir)
    model.graph.input.append(helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, [3]))
    assert [
        None if p.default is None else p.default.tolist() for p in read_onnx(model).parameters
    ] == defaults


@pytest.mark.parametrize("indices", [[1, 2], [[0, 1], [1, 0]]])
def test_a_sparse_initializer(indices):
    model = parse("g () => (float[2, 2] y) { y = Neg(w) }")
    parts = numpy_helper.from_array(np.float32([5, 6]), "w"), numpy_helper.from_array(np.int64(indices))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2, 2]))
    assert run(model) == [[[0, -5], [-6, 0]]]


def test_nodes_are_sorted_by_what_their_subgraphs_capture_too():
    model = parse("""g (float x) => (float y) {
        y = If(c) <
            then_branch = a () => (float t) { t = Neg(twice) },
            else_branch = b () => (float e) { e = Abs(x) }>
        c = Equal(x, x)
        twice = Add(x, x)
    }""")
    assert run(model, 3) == [-6]


def test_functions_take_attributes_defaults_and_optional_inputs():
    model = parse("""g (float[2] x) => (float[2] a, float[2] b) <float top = {1}> {
        a = app.Leak <slope = 0.5> (x)
        b = app.Leak(x, top)
    }
    <domain: "app", opset_import: ["": 18]>
    Leak <slope: float = 0.25> (v, limit) => (r) {
        leaked = LeakyRelu <alpha: float = @slope> (v)
        r = Clip(leaked, "", limit)
    }""")
    assert run(model, [-4, 4]) == [[-2, 4], [-1, 1]]


def test_an_unknown_operator_is_imported_bare():
    [node] = read_onnx(parse('g (float x) => (float y) { y = app.Fetch <keys = ["a"]> (x) }')).nodes
    assert (type(node.callee), node.op, node.attributes) == (Operator, "app::Fetch", {"keys": ("a",)})


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00", "Git LFS"),
        (b"\n<!DOCTYPE html><html></html>", "HTML"),
        (b"PK\x03\x04....", "zip archive"),
        (b"\x08\x08", "no graph"),
        (weighted().SerializeToString()[:40], "cut short"),
    ],
)
def test_a_file_that_is_no_model(tmp_path, data, cause):
    (tmp_path / "model.onnx").write_bytes(data)
    with pytest.raises(ModelError, match=cause):
        read_onnx(tmp_path / "model.onnx")


def test_a_missing_file(tmp_path):
    with pytest.raises(ModelError, match=r"cannot read .*absent\.onnx"):
        read_onnx(tmp_path / "absent.onnx")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("y = Add(x, z) z = Neg(y)", "cycle"),
        ("y = Add(x, lost)", "nothing defines the value 'lost'"),
        ("z = Neg(x)", "nothing defines the value 'y'"),
        ("y = Neg(x) y = Abs(x)", "defined twice"),
        ('y = Softmax <axis = "last"> (x)', "Softmax 'y'.*'axis' must be INT, not STRING"),
        ("y = Softmax <axes = [1]> (x)", "no attribute 'axes'"),
        ("y = Concat(x, x)", "'axis' is required"),
        ("y = Add(x)", "1 inputs"),
        ('y = Add(x, "")', "input 1 is required"),
        ("y = Gelu(x)", "does not exist in opset 18"),
        ("y = slice(x)", "no such operator"),
        ("y = Constant()", "one value"),
    ],
)
def test_an_invalid_graph(body, cause):
    with pytest.raises(ModelError, match=cause):
        read_onnx(parse(f"g (float[2] x) => (float[2] y) {{ {body} }}"))


def test_an_opset_from_the_future():
    with pytest.raises(ModelError, match="opset 999"):
        read_onnx(weighted(opset=999))


def test_a_recursive_function():
    model = parse("""g (float x) => (float y) { y = app.Again(x) }
    <domain: "app", opset_import: ["app": 1]> Again (v) => (r) { r = app.Again(v) }""")
    with pytest.raises(ModelError, match="calls itself"):
        read_onnx(model)


@pytest.mark.parametrize(
    "damage", [{"raw_data": bytes(7)}, {"dims": [-1]}, {"dims": [2**40]}, {"data_type": 99}]
)
def test_bad_tensor_data(damage):
    model = weighted()
    model.graph.initializer[0].MergeFrom(onnx.TensorProto(**damage))
    with pytest.raises(ModelError, match="tensor 'w'"):
        read_onnx(model)


def external(folder, **fields):
    """A model whose weights follow four other bytes in `weights.bin`."""
    folder.mkdir(parents=True)
    (folder / "weights.bin").write_bytes(bytes(4) + WEIGHTS.tobytes())
    model = weighted()
    tensor = model.graph.initializer[0]
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": "weights.bin", "offset": 4, **fields}.items():
        tensor.external_data.add(key=key, value=str(value))
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def test_external_data_is_copied_and_recorded(tmp_path):
    path = external(tmp_path / "model")
    graph = read_onnx(path)
    path.with_name("weights.bin").write_bytes(bytes(16))
    assert interpret(graph, [WEIGHTS])[0].tolist() == [1, 4, 9]
    assert graph.metadata["external_files"] == (path.with_name("weights.bin"),)


def test_external_data_through_the_links_of_a_download_cache(tmp_path):
    blobs = external(tmp_path / "blobs").parent
    (tmp_path / "snapshot").mkdir()
    for name in "model.onnx", "weights.bin":
        (tmp_path / "snapshot" / name).symlink_to((blobs / name).rename(blobs / name[0]))
    assert run(tmp_path / "snapshot" / "model.onnx", [1, 1, 1]) == [[1, 2, 3]]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"location": "../other.bin"}, "outside the model's folder"),
        ({"location": "link.bin"}, "outside the model's folder"),
        ({"location": "absent.bin"}, "missing"),
        ({"offset": 17}, "lie outside"),
        ({"offset": -4}, "lie outside"),
        ({"length": 16}, "lie outside"),
        ({"length": 8}, "tensor 'w'"),
        ({"offset": "four"}, "tensor 'w'"),
    ],
)
def test_bad_external_data(tmp_path, fields, cause):
    path = external(tmp_path / "model", **fields)
    (tmp_path / "other.bin").write_bytes(bytes(16))
    path.with_name("link.bin").symlink_to(tmp_path / "other.bin")
    with pytest.raises(ModelError, match=cause):
        read_onnx(path)


def test_external_data_needs_a_path(tmp_path):
    with pytest.raises(ModelError, match="load the model by its path"):
        read_onnx(external(tmp_path / "model").read_bytes())
