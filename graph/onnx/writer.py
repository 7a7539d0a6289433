"""Writes a source graph as an ONNX model.

Calls are inlined, Case becomes nested Ifs, and While becomes a Loop. The model gets the oldest opset
that can hold it, so that as many runtimes as possible can read it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx
from attrs import Factory, define
from onnx import TensorProto, helper, numpy_helper

from graph.errors import ModelError, OptionError
from graph.inference import annotate
from graph.ir import Constant, Graph, Node, Result, Value
from graph.limits import UNLIMITED
from graph.onnx.protos import attribute_proto, first_opset, type_proto
from graph.primitives.elementwise import FLOAT_FUNCTIONS
from graph.registry import AFTER, PYTHON, Primitive
from graph.scope import live_nodes
from graph.tracer import FORCE_INFERENCE
from graph.types import BOOL, INT64, DType, OptionalType, TensorType, Type, UnknownType, is_float, symbols_of

# From this opset on, a node means what it does in the newest. HammingWindow is the one exception.
OLDEST_OPSET = 21
_RENAMED = {
    **{name: name.capitalize() for name in FLOAT_FUNCTIONS},
    **{name: name.capitalize() for name in ("add", "sub", "mul", "div", "pow", "neg", "abs", "sign")},
    **{name: name.capitalize() for name in ("equal", "less", "where")},
    **{"less_equal": "LessOrEqual", "maximum": "Max", "minimum": "Min", "matmul": "MatMul"},
}
_COUNTER_AND_FLAG = (TensorType(INT64, ()), TensorType(BOOL, ()))


def write_onnx(graph: Graph, opset: int = OLDEST_OPSET) -> onnx.ModelProto:
    """The model of an imported graph, or of one from `GraphBuilder`, in `opset` or a later one."""
    newest = onnx.defs.onnx_opset_version()
    if not isinstance(opset, int) or opset > newest:
        raise OptionError(f"opset must be an integer of at most {newest}, not {opset!r}")
    if graph.lowered:
        raise ModelError("only a source graph can be written, not a lowered one")
    if graph.metadata.get("variables"):
        raise ModelError("ONNX has no variables: make the state an input and an output")
    annotate(graph, UNLIMITED)
    inputs = [parameter.name for parameter in graph.parameters]
    writer = Writer({"": max(opset, OLDEST_OPSET)}, Counter([*inputs, *graph.output_names]))
    wanted = {
        v: name for v, name in zip(graph.outputs, graph.output_names, strict=True) if name not in inputs
    }
    results = writer.inline(graph, inputs, wanted)
    for name, result in dict(zip(graph.output_names, results, strict=True)).items():
        if name != result and name in inputs:
            raise ModelError(f"ONNX cannot give an input and an output the same name {name!r}")
        if name != result:
            writer.emit("Identity", [result], [name])
    defaults = [numpy_helper.from_array(p.default, p.name) for p in graph.parameters if p.default is not None]
    body = helper.make_graph(
        writer.nodes, graph.name or "graph", *_interface(graph), defaults + writer.initializers
    )
    opsets = [helper.make_opsetid(*entry) for entry in writer.opsets.items()]
    version = helper.find_min_ir_version_for(opsets, ignore_unknown=True)
    model = helper.make_model(body, opset_imports=opsets, ir_version=version, producer_name="hybrid")
    model.doc_string = graph.metadata.get("doc_string", "")
    helper.set_model_props(model, graph.metadata.get("properties", {}))
    return model


def _interface(graph: Graph) -> tuple[list[onnx.ValueInfoProto], list[onnx.ValueInfoProto]]:
    named = {symbol for parameter in graph.parameters for symbol in symbols_of(parameter.type)}
    for parameter in graph.parameters:
        if parameter.type == UnknownType():
            raise ModelError(f"the type of input {parameter.name!r} is not known")
    types = graph.metadata.get("output_types") or [UnknownType()] * len(graph.outputs)

    def output_type(value: Value, declared: Type) -> onnx.TypeProto:
        type_ = value.type if isinstance(declared, UnknownType) and value.type != UnknownType() else declared
        while isinstance(value, Result) and value.node.op == "Identity" and value.node.inputs[0]:
            value = value.node.inputs[0]
        node = value.node if isinstance(value, Result) else Node()
        if node.op == "ai.onnx.ml::ZipMap":
            key = TensorProto.STRING if "classlabels_strings" in node.attributes else TensorProto.INT64
            score = helper.make_tensor_type_proto(TensorProto.FLOAT, None)
            return helper.make_sequence_type_proto(helper.make_map_type_proto(key, score))
        is_wrapped = node.op == "Optional" and not isinstance(type_, OptionalType)
        return type_proto(OptionalType(type_) if is_wrapped else type_, named)

    outputs = zip(graph.output_names, map(output_type, graph.outputs, types), strict=True)
    inputs = [helper.make_value_info(p.name, type_proto(p.type, named)) for p in graph.parameters]
    return inputs, [helper.make_value_info(*output) for output in outputs]


def _declare_rows(rows: Sequence[onnx.ValueInfoProto], stacks: Sequence[Value]) -> None:
    """After no trips, only a body's declarations tell the shapes of what it would have scanned."""
    for row, stack in zip(rows, stacks, strict=False):
        if isinstance(stack.type, TensorType):
            row.type.CopyFrom(type_proto(TensorType(stack.type.dtype, stack.type.shape[1:])))


def _dtype(value: Value | None) -> DType | None:
    return None if value is None else getattr(value.type, "dtype", None)


@define
class Writer:
    """Values are passed by name. Names are unique in the whole model, and constants lie in its main graph."""

    opsets: dict[str, int]
    used: Counter[str]
    nodes: list[onnx.NodeProto] = Factory(list)
    initializers: list[TensorProto] = Factory(list)
    _constants: dict[Constant, str] = Factory(dict)

    def name(self, hint: str = "") -> str:
        name = hint = hint or "value"
        while self.used[name]:
            self.used[hint] += 1
            name = f"{hint}_{self.used[hint]}"
        self.used[name] += 1
        return name

    def emit(
        self,
        op: str,
        inputs: Sequence[str],
        outputs: Sequence[str] = (),
        dtypes: Sequence[DType | None] = (),
        /,
        **attributes: Any,
    ) -> str:
        """Appends a node, and gives the name of its first output."""
        domain, _, kind = op.rpartition("::")
        node = helper.make_node(kind, inputs, outputs or [self.name(kind)], domain=domain or None)
        node.name = node.output[0]
        node.attribute.extend(attribute_proto(domain, kind, *item) for item in attributes.items())
        self.opsets[domain] = first_opset(node, dtypes, self.opsets.get(domain, 1))
        self.nodes.append(node)
        return node.name

    def array(self, data: Any, hint: str = "") -> str:
        self.initializers.append(numpy_helper.from_array(np.asarray(data), self.name(hint or "constant")))
        return self.initializers[-1].name

    def constant(self, value: Constant) -> str:
        if isinstance(value.type, OptionalType) and value.data is None:
            return self.emit("Optional", [], type=value.type.content)
        if isinstance(value.data, list) and not value.data:
            return self.emit("SequenceEmpty", [], dtype=_dtype(value))
        if isinstance(value.data, list):
            return self.emit("SequenceConstruct", list(map(self.array, value.data)))
        if value not in self._constants:
            self._constants[value] = self.array(value.data, value.name)
        return self._constants[value]

    def inline(self, graph: Graph, arguments: Sequence[str], wanted: Mapping[Value, str] = {}) -> list[str]:
        """Writes a graph's nodes where the writer stands. `wanted` has names for some results."""
        for domain, version in graph.metadata.get("opsets", {}).items():
            self.opsets[domain] = max(self.opsets.get(domain, 1), version)
        names: dict[Value | None, str] = {None: ""}
        names.update(zip(graph.parameters, arguments, strict=True))

        def find(value: Value | None) -> str:
            return self.constant(value) if isinstance(value, Constant) else names[value]

        for node in live_nodes(graph.nodes, graph.outputs):
            inputs = list(map(find, node.inputs))
            if isinstance(node.callee, Graph):
                outputs = self.inline(node.callee, inputs)
            else:
                outputs = [wanted.get(value) or self.name(value.name) for value in node.outputs]
                try:
                    self._node(node, inputs, outputs)
                except ModelError as error:
                    raise ModelError(f"{node.origin}: {error}") from error
            names.update(zip(node.outputs, outputs, strict=False))
        return list(map(find, graph.outputs))

    @contextmanager
    def _nested(self) -> Iterator[list[onnx.NodeProto]]:
        outer, self.nodes = self.nodes, []
        yield self.nodes
        self.nodes = outer

    def subgraph(self, types: Sequence[Type], write: Callable[[list[str]], Sequence[str]]) -> onnx.GraphProto:
        def declare(name: str, type_: Type) -> onnx.ValueInfoProto:
            return onnx.ValueInfoProto(name=name, type=None if type_ == UnknownType() else type_proto(type_))

        parameters = [self.name("parameter") for _ in types]
        with self._nested() as nodes:
            # A subgraph must make each of its outputs itself.
            outputs = [declare(self.emit("Identity", [name]), UnknownType()) for name in write(parameters)]
        return helper.make_graph(nodes, self.name("subgraph"), list(map(declare, parameters, types)), outputs)

    def _scalar(self, name: str, value: Value | None, dtype: DType) -> str:
        """Control flow here takes any tensor of one element, where ONNX is strict."""
        if value is None or value.type == TensorType(dtype, ()):
            return name
        return self.emit("Reshape", [self.emit("Cast", [name], to=dtype), self.array(np.empty(0, INT64))])

    def _node(self, node: Node, inputs: list[str], outputs: list[str]) -> None:
        attributes = {name: value for name, value in node.attributes.items() if name != FORCE_INFERENCE}
        own = len(inputs) - attributes.pop("captures", 0)
        inputs, captured = inputs[:own], inputs[own:]
        if node.callee is PYTHON:
            raise ModelError(
                "ONNX cannot hold a Python function: write the node as b.apply('app::Name', ...), "
                "and give the function to load in ops="
            )
        if node.callee is AFTER:  # what ONNX can hold has no effects to order
            self.emit("Identity", inputs[:1], outputs)
            return None
        if isinstance(node.callee, Primitive):
            return self._primitive(node, inputs, outputs)
        if node.op == "While":
            return self._while(inputs, captured, outputs, **attributes)
        if node.op == "Case":
            return self._case(self._scalar(inputs[0], node.inputs[0], INT64), captured, outputs, **attributes)
        selectors = {"If": (BOOL,), "Loop": (INT64, BOOL)}.get(node.op, ())
        inputs[: len(selectors)] = map(self._scalar, inputs, node.inputs, selectors)
        for name, graph in attributes.items():
            if isinstance(graph, Graph):
                attributes[name] = self._body(graph, captured, _COUNTER_AND_FLAG if node.op == "Loop" else ())
        if node.op == "Loop":
            _declare_rows(attributes["body"].output[own - 1 :], node.outputs[own - 2 :])
        if node.op == "HammingWindow":
            attributes.setdefault("alpha", 0.54)  # older opsets have another, and no such attribute
        self.emit(node.op, inputs, outputs, [] if selectors else list(map(_dtype, node.inputs)), **attributes)

    def _body(self, graph: Graph, captured: Sequence[str], first: Sequence[Type] = ()) -> onnx.GraphProto:
        own = graph.parameters[len(first) : len(graph.parameters) - len(captured)]
        types = [*first, *(p.type if isinstance(p.type, TensorType) else UnknownType() for p in own)]
        return self.subgraph(types, lambda parameters: self.inline(graph, [*parameters, *captured]))

    def _case(
        self, index: str, captured: list[str], outputs: list[str], branches: Sequence[Graph], at: int = 0
    ) -> None:
        def rest(_: list[str]) -> list[str]:
            if at + 2 >= len(branches):
                return self.inline(branches[-1], captured)
            results = [self.name() for _ in outputs]
            self._case(index, captured, results, branches, at + 1)
            return results

        chosen = self.emit("Equal", [index, self.array(np.int64(at))])
        then = self._body(branches[at], captured)
        self.emit("If", [chosen], outputs, then_branch=then, else_branch=self.subgraph([], rest))

    def _while(
        self, initial: list[str], captured: list[str], outputs: list[str], condition: Graph, body: Graph
    ) -> None:
        def test(state: list[str]) -> str:
            return self._scalar(self.inline(condition, state + captured)[0], condition.outputs[0], BOOL)

        def step(parameters: list[str]) -> list[str]:
            state = self.inline(body, parameters[2:] + captured)
            return [test(state), *state]

        types: list[Type] = [*_COUNTER_AND_FLAG, *[UnknownType()] * len(initial)]
        self.emit("Loop", ["", test(initial), *initial], outputs, body=self.subgraph(types, step))

    def _primitive(self, node: Node, inputs: list[str], outputs: list[str]) -> None:
        """The element-wise ones that Python's operators record."""
        op, dtypes = node.op, list(map(_dtype, node.inputs))
        dtype = next((dtype for dtype in dtypes if dtype is not None), None)
        if op in _RENAMED:
            self.emit(_RENAMED[op], inputs, outputs, dtypes)
        elif op in ("shift_left", "shift_right"):
            self.emit("BitShift", inputs, outputs, dtypes, direction=op.removeprefix("shift_").upper())
        elif op in ("and", "or", "xor", "not") and dtype is not None:
            self.emit(("" if dtype == BOOL else "Bitwise") + op.capitalize(), inputs, outputs, dtypes)
        elif op == "fmod" or (op == "mod" and dtype is not None and not is_float(dtype)):
            self.emit("Mod", inputs, outputs, dtypes, fmod=int(op == "fmod"))
        elif op == "mod" and dtype is not None:
            # Most opsets have only C's remainder for floats, which takes the dividend's sign.
            rest = self.emit("Mod", inputs, fmod=1)
            signs = self.emit("Mul", [self.emit("Sign", [name]) for name in (rest, inputs[1])])
            differ = self.emit("Less", [signs, self.array(np.zeros((), dtype))])
            self.emit("Where", [differ, self.emit("Add", [rest, inputs[1]]), rest], outputs)
        else:
            raise ModelError(
                f"ONNX has no operator for {op!r}" + (" on an unknown dtype" if dtype is None else "")
            )
