"""What the runtime's tests share."""

import numpy as np
import onnx.parser

import hybrid
from graph.registry import Primitive
from graph.types import UnknownType, plain

ORACLE = {"executor": "host", "opt_level": 0}
PATIENCE = 20  # seconds after which a test that would hang fails


def parse(text, **initializers):
    """A model in ONNX's text syntax."""
    model = onnx.parser.parse_model('<ir_version: 9, opset_import: ["": 18, "app": 1]>' + text)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(v, k) for k, v in initializers.items())
    return model


def begin(*shape):
    b = hybrid.GraphBuilder()
    return b, b.input("x", np.float32, shape)


def counting_loop():
    b, x = begin()
    return b.build(y=b.fori_loop(0, b.input("trips", np.int64, []), lambda i, x: b.op.Cos(x), x))


def floats(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def on_host(x, *others, kernel=lambda x, *others: x, name="probe", known_rank=True):
    """Applies a NumPy function that keeps the type of `x`, as a node that has no native form."""

    def infer(b, x, *others):
        return plain(x.type) if known_rank else UnknownType()

    probe = Primitive("probe", False, infer, kernel, False)
    return x.builder._record(probe, [x, *others], {}, 1, name)[0]


def uncached(graph, **options):
    """For graphs with `on_host` nodes, whose functions cannot be stored."""
    return hybrid.Network(hybrid.HybridModelBuilder(graph, **options).build())


def heavy(x):
    """Work that is always worth a native region."""
    return x.builder.op.Tanh(x @ floats(x.shape[-1], x.shape[-1])) * 2 + 1


def heavy_in_numpy(x):
    return np.tanh(x @ floats(x.shape[-1], x.shape[-1])) * 2 + 1


def executors_of(plan):
    return [partition.executor for partition in plan.partitions]


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)
    assert np.shape(actual) == np.shape(expected)
