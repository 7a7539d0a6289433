"""Graphs that reach every generator and each of its forms, with sizes around those of vectors and tiles."""

from itertools import cycle, islice

import numpy as np

from graph.dims import evaluate
from tests.native.harness import graph_of, whole
from tests.native.test_native_products import CONVOLUTIONS
from tests.native.test_native_targets import loops
from tests.runtime.support import floats

ODD = (1, 2, 3, 5, 7, 9, 15, 17, 31, 33, 47, 63, 65, 129)


def rows(b, x, gain):
    return b.op.Softmax(x), b.op.LayerNormalization(x, gain), b.op.CumSum(x, 1), b.op.ArgMax(x, axis=0)


def movement(b, x, small):
    padded = [
        b.op.Pad(y, np.array([1, 2, 0, 3]), mode=mode) for y, mode in ((x, "edge"), (small, "constant"))
    ]
    return *padded, b.op.Concat(x, x[:, ::-3] * 2, axis=1), b.op.Tile(small, np.array([2, 3]))


def transposes(b, x, small, wide):
    return x.transpose(0, 2, 1), x.transpose(2, 1, 0) + 1, small.T, wide.T


def selections(b, x, small):
    best = [b.op.TopK(y, [1], axis=axis, outputs=2)[1] for y, axis in ((x, 0), (small, 1))]
    return *best, b.op.TopK(x, b.op.Shape(x)[1:], outputs=2)[1], b.op.NonZero(small), small[small > -9]


def products(b, x, y):
    return x @ y, b.op.Relu(x @ y[0] + 1), y.transpose(0, 2, 1) @ x.transpose(0, 2, 1)


def weighted(b, x):
    """Weights that are stored as bfloat16, as float16 and as they are, and some that are on the left."""
    w = whole("float32", 259, 131)
    return x @ w, x @ (w * 1025), x @ (w * 4097)[:, :37], x @ w[:, :1], w.T[:21] @ x.T


def noisy(b, x, image):
    """Weights like those that training gives, which some processors multiply in pairs."""
    return x @ floats(259, 131), b.op.Conv(image, floats(67, 83, 1, 2), strides=[1, 2], pads=[0, 1, 0, 1])


def narrowing(b, x):
    """Fixed lengths that leave one lane for the last store. LLVM would write it at the width of the source."""
    pairs = ("int32", "int8", 49), ("int32", "uint16", 17), ("int64", "int32", 9), ("int64", "uint8", 25)
    return [(x[0, :size].astype(wide) * 3 // 2).astype(narrow) for wide, narrow, size in pairs]


def integer_products(b, x, y):
    weights = (whole("int8", 67, 37, reach=reach) for reach in (3, 127))
    return *(b.op.matmul_integer(x, w) for w in weights), b.op.matmul_integer(x, y)


def coded_products(b, x):
    def product(bits, columns):
        codes = whole("uint8", 3, 32, columns, reach=2**bits - 1)
        scales, points = (whole("float32", 3, 1, columns, seed=seed) for seed in (1, 2))
        return b.op.matmul_coded(x, codes, scales, points, bits=bits)

    return product(4, 37), product(4, 1), product(8, 67), product(2, 17)


def convolution(name):
    shape, attributes = CONVOLUTIONS[name]
    channels, w = shape[1] * attributes.get("group", 1), whole("float32", *shape)
    axes = " ".join(["a", str(channels), *"dhw"[5 - len(shape) :]])
    return lambda b, x: b.op.Conv(x, w, whole("float32", shape[0]), **attributes), f"float32 {axes}"


def winograd(b, x):
    return b.op.Conv(
        b.op.Conv(x, whole("float32", 33, 35, 3, 3), pads=[1] * 4), whole("float32", 5, 33, 1, 1)
    )


def winograd_line(b, x):
    return b.op.Conv(x, whole("float32", 32, 17, 7), pads=[9, 9], dilations=[3])


def pools(b, x, small):
    geometry = {"kernel_shape": [3, 2], "strides": [2, 1], "pads": [1, 1, 2, 1]}
    return b.op.AveragePool(x, **geometry), b.op.MaxPool(small, **geometry)


def attention(b, queries, keys, values, mask):
    return b.op.Softmax(queries @ keys.transpose(0, 1, 3, 2) * 0.125 + mask) @ values


def trees(b, x):
    """More trees than descend together, some of which read the last feature."""
    count, nodes = 11, np.arange(55)
    return b.apply(
        "ai.onnx.ml::TreeEnsembleRegressor",
        x,
        nodes_treeids=(nodes // 5).tolist(),
        nodes_nodeids=(nodes % 5).tolist(),
        nodes_modes=["BRANCH_LEQ", "LEAF", "BRANCH_GT", "LEAF", "LEAF"] * count,
        nodes_featureids=(nodes % 7).tolist(),
        nodes_values=(nodes % 3 - 0.5).tolist(),
        nodes_truenodeids=[1, 0, 3, 0, 0] * count,
        nodes_falsenodeids=[2, 0, 4, 0, 0] * count,
        target_treeids=np.repeat(range(count), 3).tolist(),
        target_nodeids=[1, 3, 4] * count,
        target_ids=[0] * 3 * count,
        target_weights=np.arange(3.0 * count).tolist(),
    )


def growing(b, x):
    def step(i, state):
        return True, b.op.Concat(state, x[:1] + 1, axis=0), state.sum(0)

    return b.loop(step, x, b.op.Shape(x)[0] % 7)


CASES = {
    "loops": (loops, "float32 m n", "int8 m n", "int64 m n"),
    "rows": (rows, "float32 m n", "float32 n"),
    "movement": (movement, "float32 m n", "uint16 m n"),
    "transposes": (transposes, "float32 a m n", "uint8 m n", "float64 m n"),
    "selections": (selections, "float32 m n", "int8 m n"),
    "products": (products, "float32 a m k", "float32 a k n"),
    "weighted": (weighted, "float32 m 259"),
    "noisy": (noisy, "float32 m 259", "float32 a 83 h w"),
    "narrowing": (narrowing, "float32 a 49"),
    "integer products": (integer_products, "uint8 m 67", "int8 67 n"),
    "coded products": (coded_products, "float32 m 96"),
    "winograd": (winograd, "float32 a 35 h w"),
    "winograd line": (winograd_line, "float32 a 17 m"),
    "pools": (pools, "float32 a k h w", "uint8 a k h w"),
    "attention": (attention, "float32 a 3 m 21", "float32 a 3 n 21", "float32 a 3 n 19", "float32 a 1 1 n"),
    "trees": (trees, "float32 m 7"),
    "growing": (growing, "float32 m n"),
    "draws": (lambda b, x: b.op.Floor(b.op.RandomUniformLike(x)) + x, "float32 m n"),
    **{name: convolution(name) for name in CONVOLUTIONS},
}


def case(name, feeds=None):
    """With `feeds`, its sizes are fixed to theirs, which gives other code."""
    write, *inputs = CASES[name]
    fixed = [" ".join(map(str, [x.dtype, *x.shape])) for x in (feeds or {}).values()]
    return graph_of(write, *(fixed or inputs))


def requests(graph, count):
    """Each axis takes the odd sizes in an order of its own."""
    rng = np.random.default_rng(0)
    choices = {"a": (1, 2, 3), "d": (2, 3, 5), "h": ODD[2:-4], "w": ODD[2:-2]}
    axes = sorted(
        {axis for p in graph.parameters for axis in p.type.shape if not isinstance(axis, int)}, key=str
    )
    orders = [cycle(rng.permutation(choices.get(axis.name, ODD)).tolist()) for axis in axes]
    for sizes in islice(zip(*orders, strict=True), count):
        known = dict(zip(axes, sizes, strict=True))
        yield {
            p.name: whole(p.type.dtype, *evaluate(p.type.shape, known), seed=k)
            for k, p in enumerate(graph.parameters)
        }
