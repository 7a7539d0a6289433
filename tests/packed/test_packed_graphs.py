"""What survives a save and a load."""

import asyncio

import ml_dtypes
import numpy as np
import onnx
import pytest

import hybrid
from graph.ir import Constant
from graph.python import python_ops
from hybrid import ModelError, OptionError, PackedFile, cache
from hybrid.packed.container import Reader
from tests.packed.packing import assert_identical, gain_of, holding, reloaded, scaled
from tests.runtime.support import ORACLE, assert_close, begin, floats, on_host, parse


def plus_one():
    b, x = begin("rows", "columns")
    return b.build(y=x + 1)


def test_saving_reports_what_it_wrote_and_an_output_keeps_its_position_and_names(path):
    b = hybrid.GraphBuilder()
    saved = hybrid.save(b.build(varz=b.constant(1926.0817)), path)
    (report,) = saved.graphs.values()
    assert (report.operators, report.inputs, report.outputs, report.parameters) == (1, (), ("varz",), ())
    assert (saved.file_bytes, saved.weight_bytes, saved.stored_weight_bytes) == (path.stat().st_size, 4, 4)
    assert hybrid.load(path).run_sync({})["varz"] == np.float32(1926.0817)
    assert hybrid.read_graph(path).outputs[0].data == np.float32(1926.0817)
    hybrid.save(plus_one(), path)
    graph = hybrid.read_graph(path)
    assert (graph.output_names, graph.outputs[0].name) == (("y",), plus_one().outputs[0].name)


def test_a_file_holds_several_graphs(path):
    hybrid.save({"double": scaled(2), "triple": hybrid.load(scaled(3))}, path)
    assert [gain_of(hybrid.load(path, graph=name)) for name in ("double", "triple", None)] == [2, 3, 2]
    with PackedFile(path) as file:
        assert [gain_of(hybrid.load(file.graph(name))) for name in file.names] == [2, 3]
    with pytest.raises(OptionError, match=r"no graph 'tripel' \(did you mean 'triple'"):
        hybrid.read_graph(path, graph="tripel")
    with pytest.raises(OptionError, match="which this model is not"):
        hybrid.load(scaled(), graph="double")


def test_input_names_shapes_constants_and_repeated_outputs_survive(path):
    b, x = begin(2, 3)
    z = x + b.input("y", np.float32, [2, 3])
    network = reloaded(b.build(z=z, again=z, next=x + 1), path)
    assert list(map(str, network.model.inputs.values())) == ["x: float32[2, 3]", "y: float32[2, 3]"]
    x, y = floats(2, 3), floats(2, 3, seed=1)
    assert_identical(network.run_sync({"x": x, "y": y}), {"z": x + y, "again": x + y, "next": x + 1})
    hybrid.save(parse("g (float[2] x) => (float[2] z, float[2] z) { z = Neg(x) }"), path)
    graph = hybrid.read_graph(path)
    assert graph.output_names == ("z", "z") and graph.outputs[0] is graph.outputs[1]


def test_a_parameter_is_no_input_is_found_by_name_and_is_read_once_by_a_loader(path):
    report = hybrid.save(scaled(), path).graphs["main"]
    assert (report.inputs, report.parameters) == (("x",), ("w",))
    with PackedFile(path) as file, PackedFile(path) as other:
        first, second, third = (loader.graph().nodes[0].inputs[1].data for loader in (file, file, other))
        assert np.shares_memory(first, second) and not np.shares_memory(first, third)
        assert np.shares_memory(first, file.tensor(file.weights()["w"]))


def test_hooks_write_and_read_tensors_and_a_loader_asks_once_for_each(path):
    text = "g (float[n] x) => (float[n] z) { one = Constant <value = float {1}> () t = Add(x, one) z = Mul(t, y) }"
    written, read = [], []

    def encode(name, array):
        written.append(name)
        return repr(array.tolist()).encode()

    def decode(data, dtype, shape):
        read.append(data)
        return np.full(shape, float(data), dtype)

    hybrid.save(parse(text, y=np.float32(2.3)), path, encode=encode)
    with PackedFile(path, decode=decode) as file:
        for _ in range(2):
            assert_close(hybrid.load(file.graph()).run_sync({"x": [1, 2]})["z"], [4.6, 6.9])
    assert written == ["one", "y"] and len(read) == 2
    with pytest.raises(ModelError, match="saved with encode="):
        hybrid.load(path)
    with (
        PackedFile(path, decode=lambda *_: np.zeros(3)) as file,
        pytest.raises(ModelError, match="decode gave"),
    ):
        file.graph()


def test_the_order_of_many_inputs_and_outputs_and_the_choice_of_streams_survive(path):
    b = hybrid.GraphBuilder()
    names = [str(7 * k % 32) for k in range(32)]
    joined = b.op.Concat(*(b.input(f"in{name}", np.float32, [1]) for name in names), axis=0) * 2 + 1
    parts = b.op.Split(joined, num_outputs=32, outputs=32)
    graph = b.build({f"out{name}": part for name, part in zip(names, parts, strict=True)})
    hybrid.save(graph, path, enable_single_stream=True)
    network = hybrid.load(path)
    outputs = network.run_sync({f"in{name}": [int(name)] for name in names})
    assert_identical(outputs, {f"out{name}": np.float32([2 * int(name) + 1]) for name in names})
    assert list(network.model.inputs) == [f"in{name}" for name in names]
    assert network.model.options.enable_single_stream


@pytest.mark.parametrize(
    "body", ["s = Add(x, y) z = {marker}(s)", "a = {marker}(x) b = {marker}(y) z = Add(a, b)"]
)
@pytest.mark.parametrize("marker", ["app.StopGradient", "app.SetGrad"])
def test_markers_that_only_affect_gradients_are_dropped(path, body, marker):
    model = parse(f"g (float[n] x, float[n] y) => (float[n] z) {{ {body.format(marker=marker)} }}")
    assert reloaded(model, path).run_sync({"x": [1, 2], "y": [3, 4]})["z"].tolist() == [4, 6]
    assert [node.op for node in hybrid.read_graph(path).nodes] == ["Add"]


@pytest.mark.parametrize("compress", [False, True])
def test_parameters_keep_their_order_shape_dtype_and_exact_bytes(path, compress):
    rng = np.random.default_rng(0)
    dtypes = np.float32, np.float16, ml_dtypes.bfloat16, np.int32, np.int16, np.int8, np.uint8
    shapes = [*((3,) * rank for rank in range(1, 8)), (2, 3), (1,), (3, 2), (1, 1), (), (0, 2)]
    weights = {
        f"w{k}_{rank}": np.frombuffer(
            rng.bytes(int(np.prod(shape)) * np.dtype(dtype).itemsize), dtype
        ).reshape(shape)
        for rank, shape in enumerate(shapes)
        for k, dtype in enumerate(dtypes)
    }
    hybrid.save(holding(**weights), path, enable_compress_weight=compress)
    with PackedFile(path) as file:
        assert list(file.weights()) == list(weights)
    outputs = hybrid.load(path, **ORACLE).run_sync({})
    assert list(outputs) == list(weights)
    for name, weight in weights.items():
        found = outputs[name]
        assert (found.dtype, found.shape, found.tobytes()) == (weight.dtype, weight.shape, weight.tobytes())


def test_input_shapes_stay_open_unless_they_are_frozen_at_load(path):
    assert reloaded(plus_one(), path).run_sync({"x": floats(4, 5)})["y"].shape == (4, 5)
    frozen = hybrid.load(path, input_shape="x:2,3")
    assert_close(frozen.run_sync({"x": floats(2, 3)})["y"], floats(2, 3) + 1)
    with pytest.raises(hybrid.ShapeRangeError):
        frozen.run_sync({"x": floats(4, 5)})


def test_a_hook_sees_each_input_and_constant_and_may_change_them(path):
    hybrid.save(plus_one(), path)
    seen = []

    def modify(name, value):
        seen.append((name, value is not None))
        return (7, 6) if value is None else value * 5

    with PackedFile(path) as file:
        network = hybrid.load(file.graph(modify=modify))
        assert file.graph().nodes[0].inputs[1].data == 1
    assert seen == [("x", False), ("", True)]
    assert_close(network.run_sync({"x": floats(7, 6)})["y"], floats(7, 6) + 5)
    with pytest.raises(hybrid.ShapeRangeError):
        network.run_sync({"x": floats(2, 3)})


def test_arithmetic_on_a_frozen_shape_folds_and_keeps_its_name(path):
    b, x = begin("rows", "columns")
    network = reloaded(b.build(out=b.op.Shape(x) + 1), path, input_shape="x:2,3")
    assert_identical(network.run_sync({"x": floats(2, 3)}), {"out": np.int64([3, 4])})
    lowered = hybrid.HybridModelBuilder(hybrid.read_graph(path), input_shape="x:2,3").lower()
    assert (
        lowered.output_names == ("out",)
        and isinstance(lowered.outputs[0], Constant)
        and not network.model.nodes
    )


@pytest.mark.parametrize(("keep", "order"), [(True, ["high", "low"]), (False, ["low", "high"])])
def test_priorities_persist_only_on_request(path, keep, order):
    calls = []

    def low(x):
        return calls.append("low") or x

    def high(x):
        return calls.append("high") or x

    b, x = begin(2)
    hybrid.save(
        b.build(a=b.python(low, x, priority=1), b=b.python(high, x, priority=2)), path, keep_opr_priority=keep
    )
    assert [call.priority for call in python_ops(hybrid.read_graph(path).nodes)] == (
        [1, 2] if keep else [None] * 2
    )
    hybrid.load(path, ops={"python::low": low, "python::high": high}).run_sync({"x": [1, 2]})
    assert calls == order


def test_quantisation_parameters_and_stated_output_types_persist(path):
    text = """g (uint8[1, 1, 2, 3] x, int8[1, 1, 2, 3] s) => (float[?] t, int32[?] wide, int8[?] narrow) {
        moved = Transpose(x)
        t = DequantizeLinear(moved, scale, zero)
        wide = ConvInteger(s, w)
        narrow = QLinearConv(s, small, none, w, unit, none, large, none)
    }"""
    scales = {"scale": 0.01, "small": 0.05, "unit": 1, "large": 0.3}
    weights = {"zero": np.uint8(123), "none": np.int8(0), "w": np.full((1, 1, 1, 1), 12, np.int8)}
    model = parse(text, **weights, **{name: np.float32(value) for name, value in scales.items()})
    x, s = (
        np.arange(121, 127, dtype=np.uint8).reshape(1, 1, 2, 3),
        np.arange(6, dtype=np.int8).reshape(1, 1, 2, 3),
    )
    hybrid.save(model, path, output_type={"t": "FP16"})
    expected = {
        "t": ((x.T - np.float32(123)) * np.float32(0.01)).astype(np.float16),
        "wide": s * np.int32(12),
        "narrow": s * 2,
    }
    assert_identical(hybrid.load(path).run_sync({"x": x, "s": s}), expected)


def test_what_no_file_can_hold_is_refused_and_nothing_is_written(path):
    b, x = begin(2)
    twins, clash, odd = (hybrid.read_graph(scaled()) for _ in range(3))
    twins.parameters = [*twins.parameters, *hybrid.read_graph(scaled()).parameters]
    clash.outputs, clash.output_names = [*clash.outputs, *clash.parameters], ("y", "y")
    odd.nodes[0].attributes["hook"] = print
    for source, problem in [
        (hybrid.Graph("empty", [], [], []), "it has no outputs"),
        (twins, "2 inputs are named 'x'"),
        (clash, "2 different outputs are named 'y'"),
        (b.build(y=on_host(x)), "cannot hold the operator 'probe'"),
        (odd, "attribute 'hook' of MatMul 'y': a file cannot hold builtin_function"),
        (hybrid.HybridModelBuilder(plus_one()).lower(), "it is lowered"),
        ({}, "one or more"),
    ]:
        with pytest.raises(ModelError, match=problem):
            hybrid.save(source, path)
    assert not list(path.parent.iterdir())


def test_python_operators_are_saved_by_name_and_bound_again(path):
    async def fetch(x):
        return x * 3

    b, x = begin("n")
    graph = b.build(y=b.python(fetch, x, signature="T[n] -> T[n]", group="io") + b.apply("app::Twice", x))
    ops = {"app::Twice": lambda x: x * 2}
    hybrid.load(graph, ops=ops).save(path)
    network = hybrid.load(path, ops=ops | {"python::fetch": fetch})
    assert asyncio.run(network.run({"x": [1, 2]}))["y"].tolist() == [5, 10]
    (call,), (original,) = python_ops(hybrid.read_graph(path).nodes), python_ops(graph.nodes)
    assert (call.signature, call.group) == (original.signature, "io")
    for source in (path, hybrid.read_graph(path)):
        with pytest.raises(ModelError, match=r"must supply \['python::fetch'\]"):
            hybrid.load(source, ops=ops)
    with pytest.raises(ModelError, match="app::Twice"):
        hybrid.load(path, ops={"python::fetch": fetch})


def test_functions_of_one_name_stay_apart_through_repeated_saves(path):
    b, x = begin("n")
    hybrid.save(b.build(y=b.python(lambda x: x + 1, b.python(lambda x: x * 2, x))), path)
    ops = {"python::<lambda>": lambda x: x * 2, "python::<lambda>#1": lambda x: x + 1}
    hybrid.load(path, ops=ops).save(path)
    assert hybrid.load(path, ops=ops).run_sync({"x": [3]})["y"] == 7


def test_a_variable_is_saved_with_its_first_value(path):
    b, x = begin()
    total = b.variable("total", np.float32(10))
    total.assign(total.value + x)
    network = hybrid.load(b.build(y=total.value))
    network.run_sync({"x": 5})
    assert network.save(path).graphs["main"].outputs == ("y",)
    again = hybrid.load(path)
    assert [again.run_sync({"x": 1})["y"] for _ in range(2)] == [11, 12]


def test_options_and_metadata_travel_with_the_model_and_the_callers_options_win(path):
    model, notes = scaled(), {"labels": ["cat", "dog"], "revision": 7}
    onnx.helper.set_model_props(model, {"licence": "MIT"})
    hybrid.load(model, input_shape="x:-1,4", dynamic_batch_size="1,2", threads=1).save(path, metadata=notes)
    network = hybrid.load(path)
    assert (network.model.metadata["user"], network.model.metadata["properties"]) == (
        notes,
        {"licence": "MIT"},
    )
    assert gain_of(network) == 2 and network.model.options.threads is None
    with pytest.raises(hybrid.InputError):
        network.run_sync({"x": floats(3, 4)})
    for given in {"dynamic_batch_size": "3,4"}, {"input_shape": "x:3,4"}, {"input_shape_range": "x:[1~3, 4]"}:
        assert_close(hybrid.load(path, **given).run_sync({"x": floats(3, 4)})["y"], 2 * floats(3, 4))
    network.save(path)
    with PackedFile(path) as file:
        assert file.metadata == notes and file.options() == network.model.options.saved() != {}
    with pytest.raises(OptionError, match="metadata must be a dict that JSON can hold"):
        network.save(path, metadata={"x": object()})
    with pytest.raises(OptionError, match="input_shape must be given when the model is built"):
        network.save(path, input_shape="x:1,4")
    with pytest.raises(OptionError, match="a file does not keep the option threads"):
        hybrid.save(model, path, threads=2)


def test_a_saved_option_file_is_not_needed_again(path, tmp_path):
    names = tmp_path / "keep.txt"
    names.write_text("y\n")
    hybrid.save(scaled(), path, precision_mode="force_fp16", keep_dtype=names)
    names.unlink()
    assert hybrid.load(path).model.options.keep_dtype == ("y",)


def test_the_task_index_names_the_nodes_of_the_main_graph(path):
    b, x = begin("n", 4)
    looped = b.fori_loop(
        0, 3, lambda i, x: b.op.Cos(x), b.python(np.sin, x * 2, signature="T[n, k] -> T[n, k]")
    )
    hybrid.load(b.build(y=b.call(hybrid.read_graph(scaled()), looped))).save(path)
    with PackedFile(path) as file:
        nodes = file.graph().nodes
        found = [(task.kind, [nodes[k].op for k in task.nodes]) for task in file.tasks()]
    assert found == [("kernel", ["mul"]), ("kernel", ["Loop", "scale"])]


def test_a_file_loads_from_bytes_under_any_name_and_asynchronously(path):
    hybrid.save(scaled(), path)
    assert gain_of(hybrid.load(path.read_bytes())) == 2
    assert gain_of(asyncio.run(hybrid.load_async(path.rename(path.with_suffix(".bin"))))) == 2


def test_a_load_from_the_cache_reads_only_the_header_and_the_manifest(path, monkeypatch):
    monkeypatch.setattr(cache, "REMEMBER_FROM_BYTES", 0)
    monkeypatch.setattr(cache, "SETTLED_NS", 0)
    reloaded(scaled(size=64), path)
    lengths, read = [], Reader._read
    monkeypatch.setattr(Reader, "_read", lambda *args: lengths.append(args[2]) or read(*args))
    monkeypatch.delattr(cache.hashlib, "file_digest")
    assert gain_of(hybrid.load(path), 64) == 2 and len(lengths) == 2 and sum(lengths) < 1024


def test_a_loaded_network_and_a_read_graph_outlive_their_file(path):
    hybrid.save(scaled(2), path)
    network, graph = hybrid.load(path), hybrid.read_graph(path)
    path.write_bytes(b"")
    network.save(path)
    assert gain_of(network) == gain_of(hybrid.load(graph)) == gain_of(hybrid.load(path)) == 2
    assert gain_of(reloaded(scaled(3), path)) == 3
