"""Small graphs for the tests of this folder."""

import numpy as np
from onnx import TensorProto, helper, parser

import hybrid

HOSTILE = '</script><img src=x onerror="window.ran=1">"\\N&lt;\x1b[2J'


def parsed(text):
    return parser.parse_model('<ir_version: 10, opset_import: ["" : 21, "app" : 1]>' + text)


def weights(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def two_layers():
    b = hybrid.GraphBuilder("two_layers")
    x = b.input("x", np.float32, ["batch", 32])
    hidden = b.op.Relu(b.op.MatMul(x, weights(32, 64), name="up"), name="relu")
    return b.build(y=b.op.MatMul(hidden, weights(64, 16), name="down"))


def countdown():
    """Takes the logarithm of x, x - 1, x - 2 and so on, in a Loop with an If that reads `x` from outside."""
    return parsed("""
    countdown (float[n] x, int64 steps) => (float[n] last, float[k, n] logs) {
        go = Constant <value = bool {1}> ()
        one = Constant <value = float {1}> ()
        [loop] last, logs = Loop(steps, go, x) <body = step (int64 i, bool c, float[n] now)
                => (bool more, float[n] next, float[n] row) {
            [log] logarithm = Log(now)
            [less] next = Sub(now, one)
            [flag] late = Cast <to = 9> (i)
            [choice] row = If(late) <
                then_branch = yes () => (float[n] scaled) { [scale] scaled = Mul(logarithm, x) },
                else_branch = no () => (float[n] kept) { [keep] kept = Neg(logarithm) }>
            more = Identity(c)
        }>
    }""")


def cut_in_three():
    """Det has no native form, so it parts the work before it from the work after it."""
    b = hybrid.GraphBuilder("cut")
    x = b.input("x", np.float32, ["n", 8, 8])
    volume = b.op.Det(b.op.MatMul(x, weights(8, 8), name="mix"), name="volume")
    return b.build(y=b.op.Tanh(b.op.MatMul(volume[:, None], weights(1, 24), name="spread"), name="squash"))


def hostile():
    """Every name would do harm if it were taken for markup or sent raw to a terminal."""
    given, middle, result = (f"{HOSTILE}{k}" for k in range(3))
    graph = helper.make_graph(
        [
            helper.make_node("Relu", [given], [middle], name=HOSTILE),
            helper.make_node("Log", [middle], [result], name=HOSTILE),
        ],
        HOSTILE,
        [helper.make_tensor_value_info(given, TensorProto.FLOAT, [f"{HOSTILE}3"])],
        [helper.make_tensor_value_info(result, TensorProto.FLOAT, [f"{HOSTILE}3"])],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)])
