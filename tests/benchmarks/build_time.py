"""Time a cold load of ever longer graphs, to show that it grows linearly.

    python build_time.py [NODES ...]

A graph repeats a residual block of ten nodes, each block with weights of its own.
"""

import os
import sys
import tempfile
import time

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import hybrid


def chain(blocks):
    rng, nodes, weights = np.random.default_rng(0), [], []
    for k in range(blocks):
        weights.append(numpy_helper.from_array(rng.standard_normal((16, 16)).astype(np.float32), f"w{k}"))
        steps = [
            ("MatMul", "x w", "a"),
            ("Tanh", "a", "b"),
            ("Shape", "b", "s"),
            ("Reshape", "b s", "c"),
            ("Add", "c x", "d"),
            ("Softmax", "d", "e"),
            ("Mul", "e d", "f"),
            ("Relu", "f", "g"),
            ("Sub", "g e", "h"),
        ]
        nodes += [helper.make_node(op, [f"{x}{k}" for x in xs.split()], [f"{y}{k}"]) for op, xs, y in steps]
        nodes.append(helper.make_node("Neg", [f"h{k}"], [f"x{k + 1}"]))
    first, last = (helper.make_tensor_value_info(f"x{k}", TensorProto.FLOAT, ["n", 16]) for k in (0, blocks))
    graph = helper.make_graph(nodes, "chain", [first], [last], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)])


if __name__ == "__main__":
    for count in map(int, sys.argv[1:] or (1_000, 10_000, 100_000)):
        model = chain(count // 10)
        with tempfile.TemporaryDirectory() as os.environ["HYBRID_CACHE_DIR"]:
            start = time.perf_counter()
            hybrid.load(model).run_sync({"x0": np.ones((3, 16), np.float32)})
            seconds = time.perf_counter() - start
        print(f"{count:8} nodes {seconds:8.1f} s {seconds / count * 1e3:6.2f} ms a node", flush=True)
