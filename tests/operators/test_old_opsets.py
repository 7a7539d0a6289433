"""Each operator whose meaning or signature has changed, as it was before."""

import numpy as np
import pytest

from tests.operators.oracle import Input, check, normal

X = Input(normal(2, 4, 3, 5))
CASES = [
    (11, "Softmax", (X,), {}),
    (11, "Softmax", (X,), {"axis": 3}),
    (11, "LogSoftmax", (X,), {"axis": -2}),
    (11, "Hardmax", (X,), {"axis": 2}),
    (11, "Squeeze", (Input(normal(1, 3, 1)),), {"axes": [-1]}),
    (11, "Unsqueeze", (X,), {"axes": [5, 0]}),
    (11, "ReduceSum", (X,), {"axes": [1, 2], "keepdims": 0}),
    (13, "ReduceL2", (X,), {"axes": [-1]}),
    (13, "ReduceMax", (X,), {}),
    (11, "Split", (X,), {"axis": 3, "split": [2, 3], "outputs": 2}),
    (13, "Split", (X,), {"axis": 1, "outputs": 2}),
    (9, "Slice", (X,), {"starts": [1, -2], "ends": [1000, -1], "axes": [1, 3]}),
    (9, "Slice", (X,), {"starts": [1], "ends": [2]}),
    (10, "Pad", (X,), {"pads": [0, 0, 1, 2, 0, 0, 2, -1], "value": 1.5}),
    (10, "Clip", (Input(np.float32([-np.inf, 0, 2, np.inf])),), {"min": 1.0}),
    (9, "TopK", (X,), {"k": 2, "axis": 1, "outputs": 2}),
    (10, "Dropout", (X,), {"ratio": 0.3}),
    (7, "Upsample", (X,), {"scales": [1.0, 1.0, 2.0, 1.5]}),
    (9, "Upsample", (X, np.float32([1, 1, 2, 3])), {"mode": "linear"}),
    (10, "Resize", (X, np.float32([1, 1, 1.7, 0.6])), {}),
    (10, "Resize", (X, np.float32([1, 1, 1.7, 0.6])), {"mode": "linear"}),
    (11, "Resize", (X, np.float32([]), np.float32([]), np.int64([2, 4, 7, 2])), {}),
    (9, "Scatter", (Input(normal(3, 3)), Input([[1, 0, 2]]), Input(normal(1, 3))), {}),
    (7, "BatchNormalization", (X, *[normal(4, 3, 5) ** 2 + 1] * 4), {"spatial": 0}),
    (12, "LayerNormalization", (X, normal(5), normal(5, seed=1)), {}),
    (18, "GroupNormalization", (X, normal(2), normal(2, seed=1)), {"num_groups": 2}),
]


@pytest.mark.parametrize(
    ("opset", "op", "operands", "attributes"), CASES, ids=[f"{c[1]}-{c[0]}" for c in CASES]
)
def test_agrees_with_onnx_runtime(opset, op, operands, attributes):
    check(op, *operands, opset=opset, **attributes)
