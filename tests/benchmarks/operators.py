"""Time the 60 commonest operators beside ONNX Runtime, on small and on large inputs of odd sizes.

    python operators.py [OPERATOR ...] [--threads 2]

Each model holds one node, and its batch and length axes are dynamic. The ratio is our time over theirs.
"""

import argparse
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import onnx
import onnx.parser
from compare import ENGINES, error
from sources import CACHE

# A tensor is a kind and its axes. Letters are dynamic, and take these sizes.
SIZES = {
    "small": {"n": 1, "t": 7, "h": 9, "w": 11},
    "large": {"n": 3, "t": 1001, "h": 113, "w": 151},
}
KINDS = {"f": "float", "p": "float", "b": "bool", "i": "int64", "u": "uint8"}  # p is between 0 and 1
ROWS, PICTURE = "f n,t,389", "f n,35,h,w"


def ints(*values):
    return np.array(values, np.int64)


def weights(*shape):
    return np.random.default_rng(1).standard_normal(shape).astype(np.float32) / 8


def unary(names, kind="f"):
    return dict.fromkeys(names.split(), ("", f"{kind} n,t,389"))


CASES = {
    **unary("Relu LeakyRelu Sigmoid HardSigmoid HardSwish Tanh Erf Gelu Exp Neg Abs Floor Sin Softplus"),
    **unary("Log Sqrt Reciprocal", "p"),
    **dict.fromkeys(("Add", "Mul", "Max", "Equal", "Greater"), ("", ROWS, ROWS)),
    **dict.fromkeys(("Sub", "Div"), ("", ROWS, "p n,t,1")),
    "Pow": ("", "p n,t,389", np.float32(1.7)),
    "And": ("", "b n,t,389", "b n,t,389"),
    "Where": ("", "b n,t,389", ROWS, ROWS),
    "Cast": ("to = 6", ROWS),
    "Clip": ("", ROWS, np.float32(-0.3), np.float32(0.7)),
    "Softmax": ("", ROWS),
    "LogSoftmax": ("", ROWS),
    "LayerNormalization": ("", ROWS, weights(389), weights(389)),
    "BatchNormalization": ("", PICTURE, weights(35), weights(35), weights(35), abs(weights(35)) + 1),
    "InstanceNormalization": ("", PICTURE, weights(35), weights(35)),
    "ReduceSum": ("", ROWS, ints(1)),
    "ReduceMean": ("", ROWS, ints(-1)),
    "ReduceMax": ("", ROWS),
    "ArgMax": ("axis = -1", ROWS),
    "CumSum": ("", "p n,t,389", np.int64(2)),
    "TopK": ("", ROWS, ints(5)),
    "MatMul": ("", ROWS, "f n,389,t"),
    "Gemm": ("transB = 1", "f t,389", weights(517, 389), weights(517)),
    "Conv": ("pads = [1, 1, 1, 1]", PICTURE, weights(45, 35, 3, 3), weights(45)),
    "ConvTranspose": ("strides = [2, 2]", PICTURE, weights(35, 13, 3, 3)),
    "MaxPool": ("kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]", PICTURE),
    "AveragePool": ("kernel_shape = [3, 3], pads = [1, 1, 1, 1]", PICTURE),
    "GlobalAveragePool": ("", PICTURE),
    "Resize": ('mode = "linear"', PICTURE, None, np.float32([1, 1, 1.7, 1.7])),
    "Pad": ("", PICTURE, ints(0, 0, 1, 2, 0, 0, 3, 1)),
    "Transpose": ("perm = [0, 2, 1]", ROWS),
    "Reshape": ("", ROWS, ints(-1, 389)),
    "Concat": ("axis = 2", ROWS, ROWS),
    "Split": ("axis = 2", ROWS, ints(200, 189)),
    "Slice": ("", ROWS, ints(1), ints(388), ints(2), ints(2)),
    "Expand": ("", "f n,t,1", ints(1, 1, 389)),
    "Tile": ("", ROWS, ints(1, 1, 2)),
    "Gather": ("", weights(389, 389), "i n,t"),
    "GatherElements": ("axis = 2", ROWS, "i n,t,389"),
    "ScatterElements": ('axis = 2, reduction = "add"', ROWS, "i n,t,389", ROWS),
    "NonZero": ("", "b n,t,389"),
    "LSTM": ("hidden_size = 67", "f t,n,389", weights(1, 268, 389), weights(1, 268, 67)),
    "QuantizeLinear": ("", ROWS, np.float32(0.02), np.uint8(121)),
    "DequantizeLinear": ("", "u n,t,389", np.float32(0.02), np.uint8(121)),
}


def model(name):
    attributes, *operands = CASES[name]
    names = ["" if operand is None else f"x{k}" for k, operand in enumerate(operands)]
    given = dict(zip(names, operands, strict=True))
    inputs = ", ".join(f"{KINDS[s[0]]}[{s[2:]}] {x}" for x, s in given.items() if isinstance(s, str))
    outputs = "y, z" if name in ("TopK", "Split") else "y"
    node = f"{outputs} = {name} {attributes and f'<{attributes}>'} ({', '.join(names)})"
    proto = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": 20]> g ({inputs}) => ({outputs}) {{ {node} }}'
    )
    constants = ((x, s) for x, s in given.items() if x and not isinstance(s, str))
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(s), x) for x, s in constants)
    path = CACHE / "operators" / f"{name}.onnx"
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(proto, path)
    return str(path)


def request(name, sizes):
    rng, feeds = np.random.default_rng(0), {}
    for k, spec in enumerate(CASES[name][1:]):
        if isinstance(spec, str):
            uniform = rng.random([sizes.get(axis) or int(axis) for axis in spec[2:].split(",")], np.float32)
            kinds = {"f": 6 * uniform - 3, "p": uniform + 0.01, "b": uniform < 0.5}
            kinds |= {"i": (uniform * 388).astype(np.int64), "u": (uniform * 255).astype(np.uint8)}
            feeds[f"x{k}"] = kinds[spec[0]]
    return feeds


def measure(engine, name, threads):
    run, results = ENGINES[engine](model(name), threads), []
    for sizes in SIZES.values():
        requests, times, deadline = [request(name, sizes)], [], time.perf_counter() + 0.15
        outputs = run(requests)
        while len(times) < 5 or time.perf_counter() < deadline:
            start = time.perf_counter()
            run(requests)
            times.append(time.perf_counter() - start)
        results.append((statistics.median(times), outputs))
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(CASES))
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    print(
        f"{'':22}" + "".join(f"{size + ' µs':>12}{'ORT':>9}{'ratio':>7}" for size in SIZES) + f"{'error':>9}"
    )
    ratios = {}
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context) as ours, ProcessPoolExecutor(1, context) as theirs:
        for name in args.names:
            mine = ours.submit(measure, "hybrid", name, args.threads).result()
            pairs = list(zip(mine, theirs.submit(measure, "ort", name, args.threads).result(), strict=True))
            cells = "".join(f"{a * 1e6:12.1f}{b * 1e6:9.1f}{a / b:7.2f}" for (a, _), (b, _) in pairs)
            print(f"{name:22}{cells}{max(error(a, b) for (_, a), (_, b) in pairs):9.1e}", flush=True)
            ratios[name] = [a / b for (a, _), (b, _) in pairs]
    for size, column in zip(SIZES, zip(*ratios.values(), strict=True), strict=True):
        worst, name = max(zip(column, ratios, strict=True))
        print(f"{size}: geometric mean {statistics.geometric_mean(column):.2f}, worst {worst:.2f} ({name})")


if __name__ == "__main__":
    main()
