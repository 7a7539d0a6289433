"""Restates what a node meant in an old opset in the operators of the newest."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
from attrs import define

from graph.errors import ModelError
from graph.ir import Constant, Graph, Node, Origin, Parameter, Result, Value
from graph.onnx.tensors import frozen
from graph.registry import operator
from graph.types import FLOAT32, INT64, DType, UnknownType


@define
class Draft:
    """A node that is being read. `nodes` is where it will be appended."""

    op: str
    inputs: list[Value | None]
    attributes: dict[str, Any]
    outputs: int
    origin: Origin
    nodes: list[Node]

    def before(self, op: str, *inputs: Value | None, **attributes: Any) -> Value:
        """Puts another node ahead of this one."""
        node = Node(operator(op), inputs, attributes, self.origin)
        node.outputs = (Result("", UnknownType(), node),)
        self.nodes.append(node)
        return node.outputs[0]

    def set_input(self, position: int, value: Value) -> None:
        self.inputs += [None] * (position + 1 - len(self.inputs))
        self.inputs[position] = value

    def move_to_input(
        self, name: str, position: int, dtype: DType = INT64, *, like_first: bool = False
    ) -> None:
        if name in self.attributes:
            value: Value = Constant.of(frozen(np.array(self.attributes.pop(name), dtype)))
            self.set_input(position, self.before("CastLike", value, self.inputs[0]) if like_first else value)


Upgrade = Callable[[Draft], None]
_UPGRADES: defaultdict[str, list[tuple[int, Upgrade]]] = defaultdict(list)


def _until(opset: int, *ops: str) -> Callable[[Upgrade], Upgrade]:
    """Registers a step for nodes older than `opset`. Steps apply in the order of this file."""

    def declare(step: Upgrade) -> Upgrade:
        for op in ops:
            _UPGRADES[op].append((opset, step))
        return step

    return declare


def upgrade(node: Draft, since: int) -> None:
    """`since` is the opset whose definition the node follows."""
    node.attributes.pop("consumed_inputs", None)
    for opset, step in _UPGRADES.get(node.op, ()):
        if since < opset:
            step(node)


def _refuse(node: Draft) -> None:
    raise ModelError("this early version of the operator is not supported: convert the model to opset 7")


_until(2, "Pad", "Split", "Upsample", "Tile", "Reshape", "Concat", "Cast", "LpPool", "GlobalLpPool")(_refuse)
_until(7, "RNN", "GRU", "LSTM", "PRelu")(_refuse)


@_until(7, "Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Xor", "Equal", "Less", "Greater", "Gemm")
def _explicit_broadcast(node: Draft) -> None:
    if node.attributes.pop("broadcast", 0) and "axis" in node.attributes:
        _refuse(node)
    node.attributes.pop("axis", None)


@_until(7, "BatchNormalization", "Dropout")
def _test_mode(node: Draft) -> None:
    if not node.attributes.pop("is_test", 0):
        _refuse(node)


@_until(14, "BatchNormalization")
def _batch_statistics(node: Draft) -> None:
    # Parameters for each activation, which `spatial=0` asks for, show in their own shape.
    node.attributes.pop("spatial", None)
    if node.outputs > 1:
        raise ModelError("training outputs are supported from opset 14")


@_until(13, "Squeeze", "Unsqueeze", "ReduceSum")
@_until(18, "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceSumSquare")
@_until(18, "ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp")
def _axes_attribute(node: Draft) -> None:
    if node.attributes.get("axes") == () and node.op == "Squeeze":
        del node.attributes["axes"]
    node.move_to_input("axes", 1)


@_until(18, "Split")
def _split_attribute(node: Draft) -> None:
    node.move_to_input("split", 1)
    if len(node.inputs) == 1:
        node.attributes["num_outputs"] = node.outputs


@_until(10, "Slice")
def _slice_attributes(node: Draft) -> None:
    for position, name in enumerate(("starts", "ends", "axes"), 1):
        node.move_to_input(name, position)


@_until(11, "Pad")
def _pad_attributes(node: Draft) -> None:
    node.move_to_input("pads", 1)
    node.move_to_input("value", 2, FLOAT32, like_first=True)


@_until(11, "Clip")
def _clip_attributes(node: Draft) -> None:
    largest = float(np.finfo(FLOAT32).max)
    node.attributes = {"min": -largest, "max": largest, **node.attributes}
    node.move_to_input("min", 1, FLOAT32, like_first=True)
    node.move_to_input("max", 2, FLOAT32, like_first=True)


@_until(10, "TopK")
def _count_attribute(node: Draft) -> None:
    node.attributes["k"] = (node.attributes["k"],)
    node.move_to_input("k", 1)


@_until(12, "Dropout")
def _ratio_attribute(node: Draft) -> None:
    node.move_to_input("ratio", 1, FLOAT32)


@_until(20, "DFT")
def _fourier_axis(node: Draft) -> None:
    node.attributes.setdefault("axis", 1)
    node.move_to_input("axis", 2)


@_until(29, "HammingWindow")
def _hamming_coefficients(node: Draft) -> None:
    node.attributes.update(alpha=25 / 46, beta=21 / 46)


@_until(20, "GridSample")
def _sampling_modes(node: Draft) -> None:
    mode = node.attributes.get("mode", "linear")
    node.attributes["mode"] = {"bilinear": "linear", "bicubic": "cubic"}.get(mode, mode)


@_until(16, "RoiAlign")
def _unshifted_regions(node: Draft) -> None:
    node.attributes["coordinate_transformation_mode"] = "output_half_pixel"


@_until(12, "Scatter")
def _scatter_name(node: Draft) -> None:
    node.op = "ScatterElements"


@_until(11, "Upsample", "Resize")
def _asymmetric_resize(node: Draft) -> None:
    node.move_to_input("scales", 1, FLOAT32)
    node.op, node.inputs = "Resize", [node.inputs[0], None, *node.inputs[1:]]
    node.attributes.update(coordinate_transformation_mode="asymmetric", nearest_mode="floor")
    if node.attributes.get("mode", "nearest") == "nearest":  # which rounded up on the axes that shrink
        x, _, scales = node.inputs
        one = Constant.of(np.array(1, FLOAT32))
        shrinking = {**node.attributes, "nearest_mode": "ceil"}
        x = node.before("Resize", x, None, node.before("Min", scales, one), **shrinking)
        node.inputs = [x, None, node.before("Max", scales, one)]


@_until(13, "Softmax", "LogSoftmax", "Hardmax")
def _flattening_softmax(node: Draft) -> None:
    """These used to work on all the axes from `axis` on."""
    x, axis = node.inputs[0], node.attributes.pop("axis", 1)
    if axis != -1:
        rows = node.before(node.op, node.before("Flatten", x, axis=axis))
        node.op, node.inputs, node.attributes = "Reshape", [rows, node.before("Shape", x)], {"allowzero": 1}


@_until(21, "GroupNormalization")
def _parameters_by_group(node: Draft) -> None:
    """The scale and the bias used to have one element for each group."""
    channels = node.before("Shape", node.inputs[0], start=1, end=2)
    width = node.before("Div", channels, Constant.of(np.array([node.attributes["num_groups"]], INT64)))
    first = Constant.of(np.array([0], INT64))
    positions = node.before("Range", first, channels, Constant.of(np.array([1], INT64)))
    groups = node.before("Div", positions, width)
    node.inputs[1:] = [node.before("Gather", value, groups) for value in node.inputs[1:]]


@_until(9, "Scan")
def _batched_scan(node: Draft) -> None:
    """Scan used to have a batch axis, which becomes an outer Scan."""
    lengths, *operands = node.inputs
    if lengths is not None:
        raise ModelError("sequence lengths are not supported: convert the model to opset 9")
    if "directions" in node.attributes:
        node.attributes["scan_input_directions"] = node.attributes.pop("directions")
    parameters = [Parameter("", UnknownType()) for _ in operands]
    inner = Node(operator("Scan"), tuple(parameters), node.attributes, node.origin)
    inner.outputs = tuple(Result("", UnknownType(), inner) for _ in range(node.outputs))
    captures = node.attributes.get("captures", 0)
    node.inputs = operands
    node.attributes = {
        "body": Graph("batch", parameters, [inner], inner.outputs),
        "num_scan_inputs": len(operands) - captures,
        "captures": captures,
    }
