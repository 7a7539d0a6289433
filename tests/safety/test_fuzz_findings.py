"""What `tests/checks/fuzz.py` has found, each cut down to its cause."""

import sys

import numpy as np
import pytest

import hybrid
from hybrid import ModelError, NodeError, OptionError
from tests.children import python
from tests.packed.packing import Parts, scaled
from tests.runtime.support import assert_close, floats, parse

HUGE = 1 << 48
TREE = """ai.onnx.ml.TreeEnsembleRegressor <nodes_treeids = [0], nodes_featureids = [0], nodes_modes = ["LEAF"],
    nodes_values = [0.0], nodes_truenodeids = [0], nodes_falsenodeids = [0], target_treeids = [0],
    target_nodeids = [0], target_ids = [0], target_weights = [1.0],"""
GRAMS = (
    """TfIdfVectorizer <mode = "TF", min_gram_length = 1, pool_int64s = [1, 1, 2], ngram_indexes = [0, 1],"""
)


def model(body, inputs="float[2, 4] x", **constants):
    built = parse(
        f"g ({inputs}) => (float y) {{ {body} }}", **{k: np.asarray(v) for k, v in constants.items()}
    )
    for domain, version in ("ai.onnx.ml", 3), ("com.microsoft", 1):
        built.opset_import.add(domain=domain, version=version)
    return built


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (model(f"y, z = Split <num_outputs = {HUGE}> (x)"), "but it has 2 outputs"),
        (model(f"y = {TREE} nodes_nodeids = [0], n_targets = {HUGE}> (x)"), "max_constant_bytes"),
        (model(f"y = {TREE} n_targets = 1> (x)"), "it lacks 'nodes_nodeids'"),
        (
            model(f"y = {GRAMS} max_gram_length = 2, max_skip_count = 0, ngram_counts = [0, {HUGE}]> (x)"),
            "positions in the pool",
        ),
        (model("y = MelWeightMatrix(n, n, n, f, f)", n=1 << 20, f=np.float32(1)), "max_constant_bytes"),
        (
            model(
                f'y, i = MaxPool <kernel_shape = [{1 << 20}], auto_pad = "SAME_UPPER"> (x)',
                "float[1, 1, 4] x",
            ),
            "max_constant_bytes",
        ),
        (model("y = Neg(x)", f"float[{', '.join(['1'] * 65)}] x"), "65 axes"),
        (
            parse("""g (float x) => (float y) { y = app.F(x) } <domain: "app", opset_import: ["": 18]>
                F <a: float = @b> (v) => (r) { r = LeakyRelu <alpha: float = @a> (v) }"""),
            "refers to another",
        ),
    ],
)
def test_an_impossible_node_is_refused(source, cause):
    with pytest.raises(ModelError, match=cause):
        hybrid.load(source)


def test_ngrams_stop_at_the_length_of_the_pool_and_the_row():
    text = f"y = {GRAMS} max_gram_length = {HUGE}, max_skip_count = {HUGE}, ngram_counts = [0, 1]> (x)"
    assert hybrid.load(model(text, "int64[4] x")).run_sync({"x": [1, 0, 1, 2]})["y"].tolist() == [2, 2]


def test_a_constant_whose_kernel_needs_too_much_is_left_to_the_run():
    text = f'y = MaxPool <kernel_shape = [{HUGE}], auto_pad = "SAME_UPPER"> (w)'
    with pytest.raises(NodeError, match="MaxPool 'y'"):
        hybrid.load(model(text, "", w=floats(1, 1, 4)), executor="host").run_sync({})


def test_an_operand_of_the_wrong_dtype_fails_its_node():
    network = hybrid.load(
        model("y = NonMaxSuppression(x, s, n)", "float[1, 2, 4] x", s=floats(1, 1, 2), n=[0.5])
    )
    with pytest.raises(NodeError, match="NonMaxSuppression 'y'"):
        network.run_sync({"x": floats(1, 2, 4)})


@pytest.mark.parametrize("unread", ["MatMul(x, x)", "ReduceSum(x, zero)", "CumSum(x, zero)", "MatMul(x, w)"])
@pytest.mark.parametrize("batch", [0, 2])
def test_a_kernel_whose_result_nothing_reads_compiles(unread, batch):
    text = f"h = {unread} none = Slice(h, zero, zero, zero) y = Concat <axis = 0> (none, x)"
    source = model(text, f"float[{batch}, 8, 8] x", zero=[0], w=floats(8, 8))
    x = floats(batch, 8, 8)
    assert_close(hybrid.load(source, opt_level=0).run_sync({"x": x})["y"], x)


@pytest.mark.parametrize("width", [0, 7])
def test_an_expansion_never_slices_beyond_an_operand(width):
    text = "y = com.microsoft.RotaryEmbedding(x, ids, cos, sin)"
    network = hybrid.load(
        model(text, "float[1, 3, 16] x, float[4, n] sin", ids=[[0, 1, 3]], cos=floats(4, 8))
    )
    with pytest.raises(NodeError, match=rf"RotaryEmbedding 'y': .*\[1, 3, {width}\] has no 8 elements"):
        network.run_sync({"x": floats(1, 3, 16), "sin": floats(4, width)})


def test_sizes_whose_product_has_thousands_of_terms_are_left_to_the_run():
    x = floats(*[3] * 8)
    text = 'p = Pad <mode = "reflect"> (x, pads) y = Neg(p)'
    network = hybrid.load(model(text, f"float{list(x.shape)} x, int64[16] pads"))
    y = network.run_sync({"x": x, "pads": [-1, *[0] * 14, 2]})["y"]
    assert_close(y, -np.pad(x[1:], [(0, 0)] * 7 + [(0, 2)], "reflect"))


def test_a_product_of_countless_empty_matrices_takes_no_time():
    x = np.empty((HUGE, 0, 0), np.float32)
    network = hybrid.load(model("y = MatMul(x, x)", "float[a, b, c] x"), executor="host")
    assert network.run_sync({"x": x})["y"].shape == x.shape


@pytest.mark.parametrize("inputs", [[0], [0, 0, 0]])
def test_a_file_cannot_give_a_primitive_another_number_of_inputs(tmp_path, inputs):
    hybrid.save(scaled(), tmp_path / "model.hybrid")
    parts = Parts(tmp_path / "model.hybrid")
    parts.model["graphs"][0]["nodes"][0] |= {"op": "hybrid::Add", "inputs": inputs}
    with pytest.raises(ModelError, match=f"add takes 2 inputs, not {len(inputs)}"):
        hybrid.load(parts.write())


@pytest.mark.parametrize(
    "options",
    [{"opt_level": 10**5000}, {"outputs": np.array(1)}, {"dynamic_batch_size": np.array(1)}],
    ids=lambda options: next(iter(options)),
)
def test_an_odd_value_of_an_option_is_an_option_error(options):
    with pytest.raises(OptionError, match=next(iter(options))):
        hybrid.load(scaled(), **options)


def test_an_option_file_may_not_nest_without_bound(tmp_path):
    (tmp_path / "lists.json").write_text("[" * 100_000)
    with pytest.raises(OptionError, match="modify_mixlist"):
        hybrid.load(scaled(), precision_mode="allow_mix_precision", modify_mixlist=tmp_path / "lists.json")


@pytest.mark.skipif(sys.platform != "linux", reason="the fuzzer needs Linux")
def test_the_fuzzer_reports_errors_crashes_and_hangs():
    code = """
import ctypes, itertools, sys
import hybrid
from tests.checks import fuzz
from tests.checks.fuzzing.mutations import prepared_by

@prepared_by(lambda: None)
def faulty(rng, folder, show):
    mark = folder / "turn"
    mark.write_text(turn := (mark.read_text() if mark.exists() else "") + ".")
    eval(["0", "hybrid.load(b'')", "1 / 0", "ctypes.string_at(0)", "any(itertools.repeat(0))"][len(turn) - 1])

fuzz.main(["options", "files", "--cases", "100"])
fuzz.TARGETS["faulty"], fuzz.CPU_SECONDS = (faulty, 1), 0.2
sys.exit(fuzz.main(["faulty", "--cases", "5"]))"""
    options, files, error, crash, hang, total = python("-c", code, status=1).stdout.splitlines()
    assert all("100 cases" in line and " 0 findings" in line for line in (options, files))
    assert "ZeroDivisionError" in error and "Segmentation fault" in crash and "timer expired" in hang
    assert "5 cases, 1 accepted, 1 refused, 3 findings" in total
