"""Code for other processors: it runs here where it can, and otherwise must at least compile."""

import numpy as np
import pytest
from attrs import astuple

from executors.native.compiler import compile_graph
from executors.native.kernels.tile import Tile
from executors.native.llvm.values import I32
from executors.native.target import LEVELS, describe
from graph.lower import lower
from tests.children import python
from tests.native.harness import MaskedTarget, Native, graph_of, other_targets, whole
from tests.native.test_native_products import check_attention, check_convolution, check_winograd

FOREIGN = {
    "avx512": describe("x86_64-unknown-linux-gnu", *LEVELS["avx512"]),
    "avx512-vnni": describe("x86_64-unknown-linux-gnu", *LEVELS["avx512-vnni"]),
    "avx-vnni": describe("x86_64-unknown-linux-gnu", "alderlake", LEVELS["avx2"][1] + ",+avxvnni"),
    "aarch64": describe("aarch64-unknown-linux-gnu", "generic", "+neon"),
}


def loops(b, x, small, wide):
    picked = x[:, wide[0] % x.shape[1]]
    return [
        (x - x.max(1, keepdims=True)).sum(0),
        x[:, ::-1] + picked[:, ::-1],
        x[:, ::2],
        small.T * small.T,
        small.min(1),
        wide.sum(1),
        *(y[y > 0] for y in (x, small, wide)),
        b.op.TopK(x, [1], outputs=2)[1],
        b.op.ScatterElements(x, wide % x.shape[1], x, axis=1, reduction="add"),
    ]


def products(b, x, y):
    narrow, half = whole("float32", 259, 131), whole("float32", 259, 131) * 1025
    return x @ narrow, x @ half, x @ y, x.astype("float64") @ y.astype("float64")


def short_vectors(b, x):
    return [x[:size].astype(dtype)[x[:size] > 0] for size in (2, 7) for dtype in ("int8", "uint16", "int64")]


def integer_products(b, x):
    return [b.op.matmul_integer(x, whole("int8", 67, 37, reach=reach)) for reach in (3, 127)]


def functions(b, x, w):
    y = b.op.Conv(b.op.Conv(x, whole("float32", 16, 16, 3, 3)), w, group=16, pads=[1] * 4)
    y = b.op.Softmax(b.op.Erf(y) + b.op.Sigmoid(y) * b.op.Log(y) + b.op.Sin(y) * b.op.Tanh(y) ** y)
    return b.op.Round(y).astype("float16"), b.op.MaxPool(y.astype("uint8"), kernel_shape=[2, 2])


LOOPS = loops, "float32 a b", "int8 a b", "int64 a b"
PRODUCTS = products, "float32 a 259", "float32 259 b"
SHORT_VECTORS = short_vectors, "float32 9"
INTEGER_PRODUCTS = integer_products, "uint8 a 67"
FUNCTIONS = functions, "float32 a 16 h w", "float32 16 1 3 3"


@pytest.fixture(params=other_targets())
def target(request):
    return other_targets()[request.param]


@pytest.mark.parametrize("sample", [LOOPS, PRODUCTS, SHORT_VECTORS], ids=["loops", "products", "short"])
def test_other_vector_widths(sample, target):
    Native(graph_of(*sample), target).check_sizes(a=[23, 1, 8], b=[147, 1, 16])


def test_windows_and_attention_at_other_vector_widths(target):
    check_convolution("grouped", target=target)
    check_convolution("depthwise", target=target)
    check_winograd((33, 35, 3, 3), {"pads": [1] * 4}, target)
    check_attention(32, target)


@pytest.mark.parametrize("level", ["sse2", "avx2"])
def test_integer_products_at_each_level(level):
    if level not in other_targets():
        pytest.skip(f"this processor lacks {level}")
    Native(graph_of(*INTEGER_PRODUCTS), other_targets()[level]).check(whole("uint8", 23, 67, reach=255))


def test_the_weight_layout_of_vnni(monkeypatch):
    """Everything but the one instruction, which is spelt out."""

    class Vnni(MaskedTarget):
        def has(self, feature):
            return feature == "avx512vnni" or super().has(feature)

    def multiply_add(tile, total, left, right):
        terms = ((left >> 8 * k & 255) * (right.bits(I32) << 24 - 8 * k >> 24) for k in range(4))
        return sum(terms, total)

    monkeypatch.setattr(Tile, "multiply_add", multiply_add)
    w = whole("int8", 67, 13, reach=127)
    graph = graph_of(lambda b, x: b.op.matmul_integer(x, w), "uint8 a 67")
    Native(graph, Vnni(*astuple(other_targets()["wide"]))).check(whole("uint8", 23, 67, reach=255))


def compile_samples(name):
    for sample in [
        SHORT_VECTORS,
        INTEGER_PRODUCTS,
        *([] if "vnni" in name else [LOOPS, PRODUCTS, FUNCTIONS]),
    ]:
        (code,) = compile_graph(lower(graph_of(*sample)), FOREIGN[name]).code
        print(name, np.frombuffer(code, "<u2", 1, offset=18)[0])  # the machine, in the ELF header


def test_foreign_targets_compile():
    """In a child, since LLVM aborts on an instruction that a target lacks."""
    script = f"from {__name__} import *\nfor name in FOREIGN: compile_samples(name)"
    machines = dict(map(str.split, python("-c", script).stdout.splitlines()))
    assert machines == {name: "183" if name == "aarch64" else "62" for name in FOREIGN}
