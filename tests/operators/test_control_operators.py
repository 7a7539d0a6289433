"""If, Loop and Scan, traced and interpreted."""

import numpy as np
import pytest
from onnx import parser

from graph.errors import GuardFailure
from graph.lower import interpret, lower
from graph.onnx.reader import read_onnx
from tests.operators.lowered_runner import run_lowered
from tests.operators.oracle import assert_agrees, ints, normal


def model(text, opset=18):
    return parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> {text}')


@pytest.mark.parametrize("trips", [0, 1, 4])
def test_a_carried_value_grows(trips):
    grow = model("""
    grow (int64 trips, float[n] x) => (float[m] y, float[t, 1] sums) {
        y, sums = Loop(trips, "", x) <body = step (int64 i, bool c, float[k] old)
                => (bool d, float[j] new, float[1] sum) {
            d = Identity(c)
            sum = ReduceSum(old)
            new = Concat <axis = 0> (old, sum, x)
        }>
    }""")
    assert_agrees(grow, {"trips": np.array(trips), "x": normal(3)})


@pytest.mark.parametrize("flag", [False, True])
def test_a_body_with_values_of_unknown_rank(flag):
    shrink = model("""
    shrink (float[2, 3, 4] x, int64[1] axes, bool flag) => (float[] y, float[] totals) {
        two = Constant <value = int64 {2}> ()
        y, totals = Loop(two, "", x) <body = step (int64 i, bool c, float[] old)
                => (bool d, float[] new, float[] total) {
            d = Identity(c)
            new = If(flag) <
                then_branch = reduce () => (float[] less) { less = ReduceSum <keepdims = 0> (old, axes) },
                else_branch = keep () => (float[] same) { same = Neg(old) }>
            total = ReduceMax <keepdims = 0> (new)
        }>
    }""")
    assert_agrees(shrink, {"x": normal(2, 3, 4), "axes": ints(0), "flag": np.array(flag)}, primitive=False)


@pytest.mark.parametrize("direction", [0, 1])
def test_a_scan_with_rows_of_unknown_rank(direction):
    rows = model(f"""
    rows (float[n, 3, 4] x, int64[1] axes) => (float[] y) {{
        y = Scan <num_scan_inputs = 1, scan_output_directions = [{direction}],
                body = step (float[3, 4] row) => (float[] sum) {{
            sum = ReduceSum <keepdims = 0> (row, axes)
        }}> (x)
    }}""")
    x = normal(2, 3, 4)
    assert_agrees(rows, {"x": x, "axes": ints(1)}, [x.sum(2)[:: -1 if direction else 1]], primitive=False)


def test_the_batch_axis_of_the_first_scan():
    total = model(
        """
    total (float[b, 2] start, float[b, t, 2] x) => (float[b, 2] y, float[b, t, 2] z) {
        y, z = Scan <num_scan_inputs = 1, directions = [1], body = step (float[2] old, float[2] row)
                => (float[2] new, float[2] seen) {
            new = Add(old, row)
            seen = Neg(new)
        }> ("", start, x)
    }""",
        opset=8,
    )
    assert_agrees(total, {"start": normal(3, 2), "x": normal(3, 4, 2)})


def test_an_error_that_follows_from_an_assumption_waits_for_its_guard():
    """Taking `n` to equal the number kept would make one element too few for TopK."""
    graph = read_onnx(
        model("""
    best (float[n] x, float[m] y, bool[m] keep) => (float[2] top) {
        two = Constant <value = int64[1] {2}> ()
        kept = Compress(y, keep)
        sum = Add(x, kept)
        top, places = TopK(sum, two)
    }""")
    )
    arguments = [normal(1), normal(3), np.ones(3, bool)]
    with pytest.raises(GuardFailure):
        run_lowered(lower(graph), arguments)
    np.testing.assert_array_equal(
        run_lowered(lower(graph, optimistic=False), arguments), interpret(graph, arguments)
    )


def test_a_body_can_end_a_loop_that_has_no_condition():
    """This is how onnxscript writes a `for` with a `break`."""
    doubling = model("""
    doubling (int64 trips, float x) => (float y) {
        y = Loop(trips, "", x) <body = step (int64 i, bool c, float old) => (bool more, float new) {
            new = Add(old, old)
            limit = Constant <value = float {8}> ()
            more = Less(new, limit)
        }>
    }""")
    assert_agrees(doubling, {"trips": np.array(5), "x": np.array(1, "f")}, [np.array(8, "f")])


@pytest.mark.parametrize(("counter", "flag"), [("[1]", "[1]"), ("[1]", ""), ("", "[1]"), ("", "")])
def test_a_body_gets_its_counter_and_flag_in_the_rank_that_it_declares(counter, flag):
    picking = model(f"""
    picking (int64 trips, bool{flag} go, float[n, 2] x) => (float[] rows, bool[] flags) {{
        rows, flags = Loop(trips, go) <body = step (int64{counter} i, bool{flag} c)
                => (bool{flag} d, float[] row, bool{flag} e) {{
            d = Identity(c)
            e = Not(c)
            row = Gather(x, i)
        }}>
    }}""")
    assert_agrees(picking, {"trips": np.array(3), "go": np.ones([1] * bool(flag), bool), "x": normal(4, 2)})
