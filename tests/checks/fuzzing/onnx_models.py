"""ONNX models that are damaged with knowledge of their structure, and then compiled and run."""

from collections import defaultdict
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import Message
from onnx import AttributeProto, defs, helper, numpy_helper

import hybrid
from tests.checks.fuzzing import mutations
from tests.checks.fuzzing.mutations import FLOATS, WORDS, integer
from tests.runtime.support import parse
from tests.tools.operator_samples import Sample, samples

PROGRAMS = [
    """g (float[n, 4] x) => (float[n, 4] y) <float top = {1}> {
        a = app.Leak <slope = 0.5> (x)
        y = app.Leak(a, top)
    }
    <domain: "app", opset_import: ["": 18]>
    Leak <slope: float = 0.25> (v, limit) => (r) {
        leaked = LeakyRelu <alpha: float = @slope> (v)
        r = Clip(leaked, "", limit)
    }""",
    """g (float[n, 2, 9, 9] x, float[4, 2, 3, 3] w, float[36, 5] m) => (float[n, 5] y)
        <int64[2] rows = {-1, 36}, int64[8] pads = {0, 0, 1, 1, 0, 0, 0, 0}> {
        p = Pad(x, pads)
        c = Conv <strides = [1, 1], pads = [0, 0, 0, 0]> (p, w)
        r = Relu(c)
        q = MaxPool <kernel_shape = [3, 3], strides = [2, 2]> (r)
        f = Reshape(q, rows)
        s = MatMul(f, m)
        y = Softmax <axis = 1> (s)
    }""",
    """g (int64[n, s] ids, float[4, 8] table) => (float[n, s, 8] y, int64[n, s, 2] top)
        <int64[1] k = {2}, int64[1] one = {1}, int64[1] zero = {0}, int64[1] end = {99}> {
        e = Gather(table, ids)
        t = Transpose <perm = [0, 2, 1]> (e)
        a = MatMul(e, t)
        p = Softmax(a)
        h = MatMul(p, e)
        both = Concat <axis = 1> (h, e)
        y = Slice(both, zero, end, one, k)
        best, top = TopK(y, k)
    }""",
]
TEXTS = [word.encode(errors="replace") for word in WORDS]
DTYPES = list(onnx.TensorProto.DataType.values())


@cache
def corpus():
    """By operator, so that one with many samples gets no more than its share."""
    found = defaultdict(list)
    for sample in samples():
        if sample.model.ByteSize() + sum(getattr(v, "nbytes", 0) for v in sample.values.values()) < 1 << 18:
            found[sample.operator].append(sample)
    cases = sorted((Path(__file__).parents[2] / "cases").glob("*/model.onnx"))
    whole = [[Sample(model, {})] for model in (*map(onnx.load, cases), *map(parse, PROGRAMS * 8))]
    nodes = [node for group in found.values() for sample in group for node in sample.model.graph.node]
    TEXTS.extend(sorted({attribute.s for node in nodes for attribute in node.attribute}))
    hybrid.HybridModelBuilder(hybrid.read_graph(parse(PROGRAMS[1]))).build()  # imports the compiler
    return [*found.values(), *whole]


def messages(root):
    yield root
    for _, value in root.ListFields():
        for item in value if hasattr(value, "extend") else [value]:
            if isinstance(item, Message):
                yield from messages(item)


def choose(rng, model, kind):
    """Raises IndexError if there is none."""
    return rng.choice([item for item in messages(model) if isinstance(item, kind)])


def change_list(rng, items, make):
    choice = rng.random()
    if choice < 0.12 or not items:
        items.append(make())
    elif choice < 0.24:
        del items[rng.randrange(len(items))]
    elif choice < 0.35:
        items[:] = [make()] * len(items)
    else:
        items[rng.randrange(len(items))] = make()


def change_attribute(rng, model):
    node = choose(rng, model, onnx.NodeProto)
    if defs.has(node.op_type, node.domain) and rng.random() < 0.5:
        name, declared = rng.choice(sorted(defs.get_schema(node.op_type, node.domain).attributes.items()))
        attribute = next((a for a in node.attribute if a.name == name), None)
        if attribute is None:
            attribute = node.attribute.add(name=name, type=int(declared.type))
            attribute.ints.extend([1] * rng.choice([1, 2, 2, 4]) * (attribute.type == AttributeProto.INTS))
    else:
        attribute = rng.choice(node.attribute)
    makers = {
        "i": lambda: integer(rng),
        "f": lambda: rng.choice(FLOATS),
        "s": lambda: mutations.damaged(rng, attribute.s, TEXTS) if rng.random() < 0.4 else rng.choice(TEXTS),
    }
    kind = AttributeProto.AttributeType.Name(attribute.type).lower()
    if kind in ("int", "float", "string"):
        setattr(attribute, kind[0], makers[kind[0]]())
    elif kind in ("ints", "floats", "strings"):
        change_list(rng, getattr(attribute, kind), makers[kind[0]])


def change_constant(rng, model):
    tensor = choose(rng, model, onnx.TensorProto)
    data, choice = numpy_helper.to_array(tensor).copy(), rng.random()
    if choice < 0.3:
        shape = list(data.shape)
        change_list(rng, shape, lambda: rng.choice([0, 1, 2, 3, 17]))
        data = np.resize(data, shape)
    elif not data.dtype.hasobject:
        value = np.array(rng.choice(FLOATS) if data.dtype.kind == "f" else integer(rng)).astype(data.dtype)
        data.flat[rng.randrange(data.size) if choice < 0.8 else slice(None)] = value
    tensor.CopyFrom(numpy_helper.from_array(data, tensor.name))


def change_input(rng, model):
    tensor, choice = rng.choice(model.graph.input).type.tensor_type, rng.random()
    if choice < 0.2:
        tensor.elem_type = rng.choice([*DTYPES, 1, 6, 7, 9, 10, 11])
    elif choice < 0.25:
        tensor.ClearField("shape")
    else:
        sizes = [dim.dim_param or dim.dim_value for dim in tensor.shape.dim]
        change_list(rng, sizes, lambda: rng.choice(["n", "m", integer(rng), integer(rng)]))
        tensor.shape.CopyFrom(helper.make_tensor_type_proto(1, sizes).tensor_type.shape)


def change_wiring(rng, model):
    node, other = choose(rng, model, onnx.NodeProto), choose(rng, model, onnx.NodeProto)
    names = ["", "new", *other.input, *other.output]
    change_list(rng, rng.choice([node.input, node.input, node.output]), lambda: rng.choice(names))


def change_operator(rng, model):
    node, other = choose(rng, model, onnx.NodeProto), rng.choice(rng.choice(corpus())).model.graph.node[0]
    node.op_type, node.domain = other.op_type, other.domain
    del node.attribute[:]
    node.attribute.extend(other.attribute)


def change_opset(rng, model):
    rng.choice(model.opset_import).version = rng.randint(1, defs.onnx_opset_version())


def change_any_field(rng, model):
    message = choose(rng, model, Message)
    field = rng.choice(message.DESCRIPTOR.fields)
    value = getattr(message, field.name)
    makers = {
        field.TYPE_STRING: lambda: rng.choice(WORDS),
        field.TYPE_BYTES: lambda: mutations.damaged_bytes(rng, value if isinstance(value, bytes) else b""),
        field.TYPE_ENUM: lambda: rng.randrange(15),
    }
    make = makers.get(field.type, lambda: integer(rng))
    if rng.random() < 0.2:
        message.ClearField(field.name)
    elif hasattr(value, "add"):
        value.add().MergeFrom(rng.choice(value)) if rng.random() < 0.7 else value.add()
    elif hasattr(value, "extend"):
        change_list(rng, value, make)
    elif isinstance(value, Message):
        value.SetInParent()
    else:
        setattr(message, field.name, make())


CHANGES = {
    change_attribute: 8,
    change_constant: 5,
    change_input: 5,
    change_wiring: 2,
    change_operator: 1,
    change_opset: 1,
    change_any_field: 3,
}


def sample_of(rng):
    """With some inputs turned into weights, and some sizes left open, since each compiles differently."""
    sample, model = rng.choice(rng.choice(corpus())), onnx.ModelProto()
    model.CopyFrom(sample.model)
    fixed, open_ = rng.choice([(0.6, 0.3), (0.6, 0.3), (0.2, 1)])
    for position, info in reversed(list(enumerate(model.graph.input))):
        value = sample.values.get(info.name)
        if isinstance(value, np.ndarray | np.generic) and rng.random() < (fixed if position else 0.1):
            model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), info.name))
            del model.graph.input[position]
        elif rng.random() < open_:
            for axis, dim in enumerate(info.type.tensor_type.shape.dim):
                dim.dim_param = f"{info.name}{axis}"
    return model, sample.values


def damage(rng, model):
    for _ in range(rng.choice([0, 1, 1, 1, 1, 2, 2, 3])):
        for change in rng.choices(list(CHANGES), list(CHANGES.values()), k=5):
            with suppress(IndexError, KeyError, OSError, TypeError, ValueError, onnx.checker.ValidationError):
                change(rng, model)  # which raises where the model has nothing that it could change
                break


@mutations.prepared_by(corpus)
def case(rng, folder, show):
    model, values = sample_of(rng)
    damage(rng, model)
    data = model.SerializeToString()
    if rng.random() < 0.08:
        data = mutations.damaged_bytes(rng, data)
        show(data)
    else:
        show(model)
    options = rng.choice(
        [{}] * 12 + [{"executor": "host"}, {"opt_level": 0}, {"precision_mode": "force_fp16"}]
    )
    show(options)
    if rng.random() < 0.1:
        str(hybrid.read_graph(data))
    mutations.exercise(rng, data, options, values, show)
