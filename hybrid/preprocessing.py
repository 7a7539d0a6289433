"""Puts the preprocessing of `insert_op_conf` in front of a graph's inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graph.dims import Dim, Symbol
from graph.errors import OptionError
from graph.ir import Constant, Node, Origin, Parameter, Value
from graph.registry import operator
from graph.types import FLOAT32, INT64, Array, TensorType, type_of
from hybrid.options import Options, suggestion
from hybrid.options.pictures import CHANNELS, DEFAULTS, SWITCHED

Settings = Mapping[str, Any]


def _settings(block: Settings) -> Settings:
    """With defaults, also for the fields whose switch is off."""
    off = {
        name: DEFAULTS[name] for switch, names in SWITCHED.items() if not block.get(switch) for name in names
    }
    return {**DEFAULTS, **block, **off}


def _target(block: Settings, inputs: Sequence[Parameter]) -> Parameter:
    named = {p.name: p for p in inputs if p.default is None}
    name, rank = block.get("related_input_name"), block.get("related_input_rank", 0)
    if name and name not in named:
        raise OptionError(
            f"insert_op_conf: {name!r} is no input{suggestion(name, named)}; they are {list(named)}"
        )
    if not name and rank >= len(named):
        raise OptionError(f"insert_op_conf: related_input_rank is {rank}, but the inputs are {list(named)}")
    return named[name or list(named)[rank]]


def _operands(s: Settings) -> dict[str, Array]:
    """Those of the Preprocess operator that follow the picture, by the names that dynamic mode gives them."""
    count = CHANNELS[s["input_format"]]
    order = [1, 2, 3, 0] if s["ax_swap_switch"] else list(range(count))
    if s["rbuv_swap_switch"]:
        first = int(s["input_format"] == "YUV420SP_U8")
        order[first], order[2] = order[2], order[first]
    colours = np.array([s[name] for name in SWITCHED["csc_switch"]], FLOAT32)
    return {
        "channels": np.array(order, INT64),
        "crop": np.array([s[name] for name in SWITCHED["crop"]], INT64),
        "matrix": colours[:9].reshape(3, 3) if s["csc_switch"] else 256 * np.eye(3, dtype=FLOAT32),
        "input_bias": colours[9:12],
        "output_bias": colours[12:],
        **{
            name: np.array([s[f"{name}_chn_{k}"] for k in range(count)], FLOAT32)
            for name in ("mean", "min", "var_reci")
        },
        "padding": np.array([s[name] for name in SWITCHED["padding"][:4]], INT64),
        "padding_value": np.array(s["padding_value"], FLOAT32),
    }


def _picture_type(s: Settings, name: str, wanted: Sequence[Dim], has_gears: bool) -> TensorType:
    """`wanted` is the model's shape, as NHWC."""
    is_planar, extent = s["input_format"] == "YUV420SP_U8", list[Dim]()
    for axis, letter, sides in ((1, "h", ("top", "bottom")), (2, "w", ("left", "right"))):
        size, padding = wanted[axis], sum(s[f"{side}_padding_size"] for side in sides)
        stated, is_free = s[f"src_image_size_{letter}"], s["aipp_mode"] == "dynamic" or s["crop"]
        if has_gears and (stated or is_free or padding or is_planar):
            raise OptionError(
                "insert_op_conf: with dynamic_image_size a picture must have the model's height and width, "
                "so no src_image_size, crop, padding, YUV420SP_U8 or dynamic aipp_mode"
            )
        if stated:
            size = stated
        elif isinstance(size, int) and not is_free:
            size = max(size - padding, 0)
        elif is_free or padding or is_planar:
            size = Symbol(f"{name}[{axis}]")
        if is_planar and isinstance(size, int):
            if size % 2:
                raise OptionError(f"insert_op_conf: a YUV420SP_U8 picture has even sizes, not {size}")
            size = size * 3 // 2 if letter == "h" else size
        extent.append(size)
    channels = [] if is_planar else [CHANNELS[s["input_format"]]]
    return TensorType(np.dtype(np.uint8), [wanted[0], *extent, *channels])


def preprocessors(inputs: Sequence[Parameter], options: Options) -> dict[Parameter, Node]:
    """The node that stands in for each chosen input. Its operands are new parameters and constants."""
    layout = "NCHW" if options.input_format == "ND" else options.input_format
    nodes: dict[Parameter, Node] = {}
    for block in map(dict, options.insert_op_conf):
        target, s = _target(block, inputs), _settings(block)
        name, type_ = target.name, target.type
        if target in nodes:
            raise OptionError(f"insert_op_conf has two aipp_op for input {name!r}")
        if not isinstance(type_, TensorType) or len(type_.shape) != 4 or layout not in ("NCHW", "NHWC"):
            raise OptionError(
                f"insert_op_conf needs an input in NCHW or NHWC, not {name}: {type_} in {layout}"
            )
        wanted = [type_.shape[layout.index(letter)] for letter in "NHWC"]
        if isinstance(wanted[3], int) and wanted[3] > CHANNELS[s["input_format"]]:
            raise OptionError(
                f"insert_op_conf: {name}: {type_} has {wanted[3]} channels as {layout}, more than "
                f"{s['input_format']} gives; the option input_format says where its channels are"
            )
        picture = _picture_type(s, name, wanted, bool(options.dynamic_image_size))
        operands: list[Value] = [Parameter(name, picture)]
        for key, data in _operands(s).items():
            is_input = s["aipp_mode"] == "dynamic"
            operands.append(
                Parameter(f"{name}.{key}", type_of(data), data) if is_input else Constant.of(data)
            )
        attributes = {
            "layout": layout,
            "shape": tuple(size if isinstance(size, int) else None for size in wanted),
            "dtype": type_.dtype,
            "max_bytes": s["max_src_image_size"],
        }
        nodes[target] = Node(operator("Preprocess"), tuple(operands), attributes, Origin("Preprocess", name))
    return nodes
