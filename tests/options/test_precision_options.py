import json

import numpy as np
import pytest

import hybrid
from hybrid.inspection import check
from tests.runtime.support import assert_close, floats, parse

FINE = np.float32(1 + 2**-12)  # float16 rounds it to 1
HALF, MIXED = {"precision_mode": "force_fp16"}, {"precision_mode": "allow_mix_precision"}
FAST = {"op_select_implmode": "high_performance"}


def branches():
    """Each output is 1 + 2**-12 in float32, and 1 if its last node is in float16."""
    return parse(
        """g (float[1,1] x) => (float[] product, float[] alone, float[] follower, float[] total) {
            [product] product = MatMul(x, one)
            [alone] alone = Mul(x, one)
            [follower] follower = Mul(product, fine)
            [total] total = ReduceSum(x)
        }""",
        one=np.ones((1, 1), np.float32),
        fine=np.array(FINE),
    )


def rounded(**options):
    outputs = hybrid.load(branches(), **options).run_sync({"x": [[FINE]]})
    assert {value.dtype.name for value in outputs.values()} == {"float32"}
    return {name for name, value in outputs.items() if value == 1}


def operations(graph, **options):
    return [node.op for node in hybrid.HybridModelBuilder(graph, **options).lower().nodes]


def unary(function, dtype=np.float32):
    b = hybrid.GraphBuilder()
    return b.build(y=function(b, b.input("x", dtype, ["n"])))


def run(graph, x, **options):
    return hybrid.load(graph, **options).run_sync({"x": x})["y"]


@pytest.mark.parametrize("mode", [None, "must_keep_origin_dtype", "allow_fp32_to_fp16", "force_fp32"])
def test_float32_stays_as_it_is_unless_a_mode_lowers_it(mode):
    assert "cast" not in operations(hybrid.read_graph(branches()), precision_mode=mode)
    assert rounded(precision_mode=mode) == set()


@pytest.mark.parametrize("executor", ["native", "host"])
def test_force_fp16_lowers_every_node(executor):
    assert rounded(**HALF, executor=executor) == {"product", "alone", "follower", "total"}


def test_force_fp16_halves_the_weights():
    w = floats(256, 256)
    graph = unary(lambda b, x: x @ w)
    sizes = [
        sum(
            data.nbytes
            for data in hybrid.load(graph, **options).model.tasks[0].work.program.constants.values()
        )
        for options in ({}, HALF)
    ]
    assert sizes[1] < 0.6 * sizes[0]
    x = floats(256).astype(np.float16).astype(np.float32)
    np.testing.assert_allclose(
        run(graph, x, **HALF), x @ w.astype(np.float16).astype(np.float32), rtol=2**-10
    )


def test_force_fp16_keeps_masks_finite_and_sizes_exact():
    assert run(unary(lambda b, x: x * np.finfo(np.float32).min), [0, 1], **HALF).tolist() == [0, -65504]
    assert run(unary(lambda b, x: x / (x + 1e-12)), [0], **HALF).tolist() == [0]
    counting = unary(lambda b, x: b.op.Shape(x).astype(np.float32) * 3)
    assert run(counting, np.zeros(2049), **HALF).tolist() == [6147]


def test_precision_reaches_loops_and_values_of_unknown_rank():
    looping = unary(lambda b, x: b.fori_loop(0, 3, lambda i, x: b.op.Abs(x, name="inner"), x))
    assert run(looping, [FINE], **HALF) == 1
    assert run(looping, [FINE], **HALF, keep_dtype=["inner"]) == FINE
    b = hybrid.GraphBuilder()
    assert run(b.build(y=b.op.Abs(b.input("x", np.float32, None))), [FINE], **HALF) == 1


def test_force_fp32_does_not_round_between_operators():
    def through_a_cast(b, x):
        return b.op.Sub(b.op.Cast(b.op.Cast(x, to=np.float32) * FINE, to=np.float16), x)

    graph, one = unary(through_a_cast, np.float16), np.ones(1, np.float16)
    assert run(graph, one) == 0
    exact = run(graph, one, precision_mode="force_fp32")
    assert (exact.dtype, exact) == (np.float16, 2**-12)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, {"product", "follower"}),
        ({"white-list": {"to-add": ["Mul"]}}, {"product", "follower", "alone"}),
        ({"white-list": {"to-add": ["ReduceSum"], "to-remove": ["MatMul"]}}, {"total"}),
        ({"black-list": {"to-add": ["Mul"], "to-remove": []}}, {"product"}),
    ],
)
def test_mixed_precision_follows_its_lists(changes, expected, tmp_path):
    (path := tmp_path / "mixlist.json").write_text(json.dumps(changes))
    assert rounded(**MIXED, modify_mixlist=path) == expected


def test_an_operator_taken_off_the_black_list_follows_its_producer():
    graph = unary(lambda b, x: b.op.Exp(x @ np.ones((1, 1), np.float32)))
    assert np.isfinite(run(graph, [12], **MIXED))
    assert np.isinf(run(graph, [12], **MIXED, modify_mixlist={"black-list": {"to-remove": ["Exp"]}}))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"modify_mixlist": "/mixlist.json"}, "needs precision_mode='allow_mix_precision'"),
        ({**HALF, "modify_mixlist": {}}, "needs precision_mode"),
        ({**MIXED, "modify_mixlist": "/mixlist.json"}, "cannot read"),
        ({**MIXED, "modify_mixlist": {"whitelist": {}}}, "expected the keys"),
        ({**MIXED, "modify_mixlist": {"white-list": {"to-add": [1]}}}, "must list operator types"),
        ({**MIXED, "modify_mixlist": {"white-list": {"to-add": ["Matmul"]}}}, "did you mean 'MatMul'"),
        ({**MIXED, "modify_mixlist": {"white-list": {"to-add": ["Range"]}}}, "cannot be lowered"),
        ({**MIXED, "modify_mixlist": {f"{c}-list": {"to-add": ["Mul"]} for c in ("white", "black")}}, "both"),
        ({"keep_dtype": ["Test", "OpType::Sub", "Optype::Mul"]}, "'Test'.*'OpType::Sub'.*'Optype::Mul'"),
        ({"keep_dtype": [f"n{k}" for k in range(12)]}, "'n9' and 2 more"),
        ({"optypelist_for_implmode": "Log"}, "needs op_select_implmode"),
        ({**FAST, "optypelist_for_implmode": "Log,Expp"}, "did you mean 'Exp'"),
        ({"output_type": "alone:1:FP16"}, r"'alone:1' is no output.*\(alone:0\)"),
        ({"output_type": "alone:0:FP16;alone:0:FP32"}, "each output once"),
    ],
)
def test_names_and_lists_that_do_not_suit_are_refused(options, message):
    with pytest.raises(hybrid.OptionError, match=message):
        hybrid.load(branches(), **options)


@pytest.mark.parametrize("text", ["product\nOpType::Mul", "\ufeff product \r\n\r\nOpType::Mul\t\r\n"])
def test_keep_dtype_exempts_nodes_by_name_and_by_type(text, tmp_path):
    (path := tmp_path / "keep.cfg").write_bytes(text.encode())
    assert rounded(**HALF, keep_dtype=str(path)) == {"total"}


def test_a_changed_option_file_is_not_served_from_the_cache(tmp_path):
    for name in ("alone", "total"):
        (path := tmp_path / "keep.cfg").write_text(name)
        assert rounded(**HALF, keep_dtype=path) == {"product", "alone", "follower", "total"} - {name}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("FP16", ["float16"] * 4),
        (np.uint8, ["uint8"] * 4),
        ("alone:0:FP16; total:0:UINT8;", ["float32", "float16", "float32", "uint8"]),
        ({"product": np.float16}, ["float16", "float32", "float32", "float32"]),
    ],
)
def test_output_type_converts_all_outputs_or_some(given, expected):
    outputs = hybrid.load(branches(), output_type=given).run_sync({"x": [[3]]})
    assert [value.dtype.name for value in outputs.values()] == expected
    assert outputs["alone"] == outputs["total"] == 3


def test_check_looks_past_output_types_and_names_the_node_that_float16_spoils():
    assert check(hybrid.load(branches(), output_type="FP16"), {"x": [[FINE]]}).agrees
    graph = unary(
        lambda b, x: b.op.Neg(b.fori_loop(0, 2, lambda i, x: b.op.Exp(x, name="grow"), x), name="last")
    )
    assert check(graph, {"x": [3]}, **HALF, keep_dtype=["last"], tolerance=0.01).culprit.origin.name == "grow"


def test_uint8_outputs_saturate_and_fp32_widens():
    assert run(unary(lambda b, x: -x), [5, -7.9, -300], output_type="UINT8").tolist() == [0, 7, 255]
    assert run(unary(lambda b, x: -x, np.float16), [5], output_type="FP32").dtype == np.float32


def test_log_of_exp_cancels_only_under_high_performance():
    graph = unary(lambda b, x: b.op.Log(b.op.Exp(x)))
    assert operations(graph, **FAST) == operations(graph, **FAST, optypelist_for_implmode="Log, Div") == []
    for exact in ({}, {"op_select_implmode": "high_precision"}, FAST | {"opt_level": 0}):
        assert operations(graph, **exact) == ["exp", "log"]
        assert run(graph, [100], **exact) == np.inf
    assert operations(graph, **FAST, optypelist_for_implmode=["Div"]) == ["exp", "log"]
    assert run(graph, [100], **FAST) == 100


@pytest.mark.parametrize("power", [0.5, -0.5, -1, 1.5, 4, -3])
def test_high_performance_multiplies_out_powers(power):
    graph, x = unary(lambda b, x: b.op.Pow(x, np.float32(power))), np.abs(floats(64)) + 0.1
    assert "pow" in operations(graph)
    assert "pow" not in operations(graph, **FAST)
    assert_close(run(graph, x, **FAST), x**power)


def test_high_performance_multiplies_by_the_reciprocal_of_a_broadcast_divisor():
    graph = unary(lambda b, x: x / 3)
    assert (operations(graph), operations(graph, **FAST)) == (["div"], ["mul"])
    assert_close(run(graph, floats(9), **FAST), floats(9) / 3)
    assert run(unary(lambda b, x: b.op.Div(x, 3), np.int64), [7], **FAST) == 2
