"""A graph that uses every part of the format."""

import numpy as np

import hybrid
from graph.tracer import FORCE_INFERENCE
from tests.packed.packing import scaled

SKEWED = (np.arange(2048) ** 2 % 1021 % 64 // 21 / 4).astype(np.float32)
NIBBLES = np.random.RandomState(0).randint(-8, 8, 1024).astype(np.int16)


def everything():
    b = hybrid.GraphBuilder("everything")
    x, k = b.input("x", np.float32, ["n", 4]), b.input("k", np.int64, [])
    gain = b.input("gain", np.float32, [], default=3)
    items, maybe = b.sequence_input("items", np.float32, 1), b.optional_input("maybe", np.float32, [None])
    runs = b.variable("runs", np.int64(10))
    runs.assign(runs.value + 1)
    negated = b.python(
        np.negative, x, signature="T[..., c] -> T[..., c]", group="io", priority=2, rowwise=True
    )
    return b.build(
        called=b.call(hybrid.read_graph(scaled()), x) * gain,
        branch=b.cond(k > 1, lambda: x + 1, lambda: x - 1),
        case=b.switch(k, [lambda: x, lambda: -x, lambda: abs(x) ** 2 / 4]),
        counted=b.fori_loop(0, k, lambda i, total: total + x, x),
        doubled=b.while_loop(lambda t: t <= 20, lambda t: t << 1, k),
        scanned=b.scan(lambda total, row: (total + row, total), np.zeros(4, np.float32), x)[1],
        bits=(~k & 14 | 1) ^ (k >> 1) ^ (k % 3 == 2).astype(np.int64),
        python=b.after(x, negated) + 2 * negated,
        padded=b.op.ConstantOfShape([2], value=np.float32([0.5])),
        capped=b.op.ThresholdedRelu(x, alpha=-np.inf, **{FORCE_INFERENCE: True}),
        words=b.constant(["naïve", ""]),
        length=b.op.SequenceLength(items),
        present=b.op.OptionalHasElement(maybe),
        skewed=b.constant(SKEWED),
        nibbles=b.constant(NIBBLES),
        count=runs.value,
    )
