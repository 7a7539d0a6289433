"""Small models that ask for a great deal, and a process with little memory in which to load them."""

import json
import os
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import hybrid
from tests.children import python
from tests.packed.packing import Parts, holding
from tests.runtime.support import parse
from tests.safety.isolation import cap_memory

SPARE_BYTES = 1 << 30
FUNCTION = '<domain: "app", opset_import: ["": 18, "app": 1]>'


def graph(body, **constants):
    arrays = {name: np.asarray(value) for name, value in constants.items()}
    return parse(f"g (float x) => (float y) {{ {body} }}", **arrays)


def calls(levels, body="t = app.F{0}(v) r = app.F{0}(t)"):
    """By default it adds 1 to its input 2**levels times."""
    functions = [f"{FUNCTION} F{k + 1} <a, b> (v) => (r) {{ {body.format(k)} }}" for k in range(levels)]
    first = f"{FUNCTION} F0 (v) => (r) {{ one = Constant <value_float = 1.0> () r = Add(v, one) }}"
    return parse(f"g (float x) => (float y) {{ y = app.F{levels}(x) }} {first} {' '.join(functions)}")


def chain(count):
    model = graph("y = Neg(x)")
    step = helper.make_graph([helper.make_node("Neg", ["x"], ["y"])], "", [], []).SerializeToString()
    model.graph.MergeFromString(step * (count - 1))  # only their number matters
    return model


def nested_loops(levels):
    """The state of each grows, so each body is traced twice for each tracing of the one around it."""
    body = "t = Identity(one)"
    for k in range(levels):
        inner = body.replace("t = ", f"t{k} = ", 1)
        body = f"""t = Loop(once, "", one) <body = b (int64 i{k}, bool c{k}, float[] s{k}) => (bool c{k}, float[] u{k})
            {{ {inner} u{k} = Concat <axis = 0> (s{k}, t{k}) }}>"""
    return graph(f"{body} y = Add(t, x)", once=1, one=np.float32([1]))


def doubling(count, step="v{1} = Concat <axis = 0> (v{0}, v{0})"):
    steps = " ".join(step.format(k, k + 1) for k in range(count))
    return graph(f"{steps} s = ReduceMax(v{count}) y = Add(s, x)", v0=np.float32([1, 2]), two=[2])


def sparse(size):
    model = graph("s = ReduceSum(w) y = Add(s, x)")
    parts = numpy_helper.from_array(np.float32([5]), "w"), numpy_helper.from_array(np.int64([0]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [size]))
    return model


def summed(node, **constants):
    return graph(f"w = {node} s = ReduceSum(w) y = Add(s, x)", **constants)


def of_sizes(count, step):
    steps = " ".join(step.format(k, k + 1) for k in range(count))
    constants = {"three": np.array([3]), "count": np.array([64]), "steps": np.arange(2, 66)}
    return parse(
        f"g (float[n] x) => (int64 v{count}) {{ s = Shape(x) v0 = Add(s, three) {steps} }}", **constants
    )


def compressed(folder, size):
    hybrid.save(holding(w=np.zeros(4096, np.uint8)), folder / "bomb.hybrid", enable_compress_weight=True)
    parts = Parts(folder / "bomb.hybrid")
    parts.tables["chunks"][0]["size"], parts.tables["tensors"][0]["shape"] = size, [size]
    return parts.write()


def shared_bytes(folder, tensors):
    (folder / "data").write_bytes(bytes(1 << 18))
    model = graph("y = Neg(x)")
    for k in range(tensors):
        tensor = model.graph.initializer.add(name=f"w{k}", data_type=1, dims=[1 << 16], data_location=1)
        tensor.external_data.add(key="location", value="data")
    (folder / "shared.onnx").write_bytes(model.SerializeToString())
    return folder / "shared.onnx"


HUGE = 1 << 40
# Each with the option that its refusal names.
BOMBS = {
    "deep calls": ("max_depth", lambda _: calls(500, "r = app.F{0}(v)")),
    "many nodes": ("max_nodes", lambda _: chain(1 << 20 | 1)),
    "a call tree": ("max_expanded_nodes", lambda _: calls(60)),
    "a call tree whose calls all differ": (
        "max_expanded_nodes",
        lambda _: calls(
            60, "t = app.F{0} <a = {0}, b: int = @a> (v) r = app.F{0} <a: int = @b, b = {0}> (t)"
        ),
    ),
    "nested loops": ("max_expanded_nodes", lambda _: nested_loops(28)),
    "ConstantOfShape": ("max_constant_bytes", lambda _: summed("ConstantOfShape(n)", n=[HUGE])),
    "Expand": ("max_constant_bytes", lambda _: summed("Expand(c, n)", c=np.float32(1), n=[1 << 20] * 2)),
    "Range": ("max_constant_bytes", lambda _: summed("Range(a, n, a)", a=np.float32(1), n=np.float32(HUGE))),
    "Tile": ("max_constant_bytes", lambda _: summed("Tile(c, n)", c=np.float32([1, 2]), n=[HUGE])),
    "Pad": ("max_constant_bytes", lambda _: summed("Pad(c, n)", c=np.float32([1]), n=[0, HUGE])),
    "doubling by Concat": ("max_constant_bytes", lambda _: doubling(45)),
    "doubling by Tile": ("max_constant_bytes", lambda _: doubling(45, "v{1} = Tile(v{0}, two)")),
    "a sparse initializer": ("max_decompressed_bytes", lambda _: sparse(HUGE)),
    "a compressed weight": ("max_decompressed_bytes", lambda folder: compressed(folder, HUGE)),
    "weights that share bytes": ("max_decompressed_bytes", lambda folder: shared_bytes(folder, 5000)),
}
# They are within the limits, and would exhaust the memory or the time if they were folded.
HARMLESS = {
    "many large constants": lambda _: graph(
        "w0 = Concat <axis = 0> (v, v) "
        + " ".join(f"w{k + 1} = Concat <axis = 0> (w{k}, w{k})" for k in range(22))
        + " ".join(f" w{k + 1} = Cos(w{k})" for k in range(22, 122))
        + " y = Add(w122, x)",
        v=np.float32([1]),
    ),
    "a size that is squared over and over": lambda _: of_sizes(40, "v{1} = Mul(v{0}, v{0})"),
    "a size that nests in itself twice over": lambda _: of_sizes(
        60, "h{1} = Div(v{0}, three) k{1} = Sub(v{0}, s) m{1} = Max(h{1}, k{1}) v{1} = Add(m{1}, v{0})"
    ),
    "a product of 64 sums": lambda _: of_sizes(
        1, "many = Tile(s, count) e = Div(many, steps) f = Add(e, v0) v1 = ReduceProd(f)"
    ),
    "slices of slices": lambda _: parse(
        "g (float[n] v0, int64[1] a, int64[1] z) => (float v12) {"
        + " ".join(f"v{k + 1} = Slice(v{k}, a, z)" for k in range(12))
        + "}"
    ),
    "an endless constant loop": lambda _: graph(
        """t = Loop(n, "", c) <body = b (int64 i, bool go, float s) => (bool go, float u) { u = Cos(s) }>
        y = Add(t, x)""",
        n=1 << 62,
        c=np.float32(1),
    ),
}


def outcomes():
    """What loading each gives, and the CPU seconds that it takes."""
    lines = python("-m", "tests.safety.bombs").stdout.splitlines()
    return {name: (message, seconds) for name, message, seconds in map(json.loads, lines)}


def main():
    hybrid.HybridModelBuilder(hybrid.read_graph(graph("y = Cos(x)"))).build()  # imports all that a load needs
    cap_memory(SPARE_BYTES)
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
    os.environ["HYBRID_CACHE_BYTES"] = "0"
    sys.frozen = True  # so that no child is started, which would cost more than most of these loads
    for name, make in ({name: make for name, (_, make) in BOMBS.items()} | HARMLESS).items():
        with tempfile.TemporaryDirectory() as folder:
            source = make(Path(folder))
            source = source.SerializeToString() if isinstance(source, onnx.ModelProto) else source
            start, message = time.process_time(), "loaded"
            try:
                hybrid.load(source)
            except hybrid.ModelError as error:
                message = str(error)
            print(json.dumps([name, message, time.process_time() - start]), flush=True)


if __name__ == "__main__":
    main()
