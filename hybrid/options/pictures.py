"""Parses `insert_op_conf`: `aipp_op` blocks in protobuf's text format, or dicts with the same fields."""

from __future__ import annotations

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any, NoReturn

from graph.errors import OptionError
from hybrid.options.files import is_path, read_text
from hybrid.options.values import is_whole, suggestion

Block = tuple[tuple[str, Any], ...]  # the fields that were given

CHANNELS = {"RGB888_U8": 3, "XRGB8888_U8": 4, "YUV400_U8": 1, "YUV420SP_U8": 3}
CHOICES = {"aipp_mode": ("static", "dynamic"), "input_format": tuple(CHANNELS)}
SIDES = ("top", "bottom", "left", "right")
# The fields that count only when their switch is on.
SWITCHED = {
    "crop": ("load_start_pos_h", "load_start_pos_w", "crop_size_h", "crop_size_w"),
    "padding": (*(f"{side}_padding_size" for side in SIDES), "padding_value"),
    "csc_switch": (
        *(f"matrix_r{row}c{column}" for row in range(3) for column in range(3)),
        *(f"{end}_bias_{k}" for end in ("input", "output") for k in range(3)),
    ),
}
DEFAULTS: dict[str, Any] = {
    "aipp_mode": "static",
    "input_format": "RGB888_U8",
    "related_input_name": "",
    **dict.fromkeys(("related_input_rank", "max_src_image_size", "src_image_size_h", "src_image_size_w"), 0),
    **dict.fromkeys(("rbuv_swap_switch", "ax_swap_switch", *SWITCHED), False),
    **{name: 0 for fields in SWITCHED.values() for name in fields},
    "padding_value": 0.0,
    **{
        f"{name}_chn_{k}": float(name == "var_reci") for name in ("mean", "min", "var_reci") for k in range(4)
    },
}


def _refuse(problem: str) -> NoReturn:
    raise OptionError(f"insert_op_conf: {problem}")


def _read(path: Any) -> list[dict[str, Any]]:
    text = read_text("insert_op_conf", path)
    from google.protobuf import descriptor_pb2, message_factory, text_format  # slow to import

    kinds = descriptor_pb2.FieldDescriptorProto
    types = {bool: kinds.TYPE_BOOL, int: kinds.TYPE_INT64, float: kinds.TYPE_DOUBLE, str: kinds.TYPE_STRING}
    schema = descriptor_pb2.FileDescriptorProto(name="aipp.proto")
    fields = schema.message_type.add(name="aipp_op").field
    for number, (name, default) in enumerate(DEFAULTS.items(), 1):
        entry = fields.add(name=name, number=number, type=types[type(default)])
        if name in CHOICES:
            entry.type, entry.type_name = kinds.TYPE_ENUM, name
            choices = schema.enum_type.add(name=name).value
            for k, choice in enumerate(CHOICES[name]):
                choices.add(name=choice, number=k)
    schema.message_type.add(name="insert_op_conf").field.add(
        name="aipp_op", number=1, type=kinds.TYPE_MESSAGE, type_name="aipp_op", label=kinds.LABEL_REPEATED
    )
    message: Any = message_factory.GetMessages([schema])["insert_op_conf"]()
    try:
        text_format.Parse(text, message)
    except text_format.ParseError as error:
        choice = "; ".join(f"{name} is {' or '.join(values)}" for name, values in CHOICES.items())
        _refuse(f"{path}:{error} The form is aipp_op {{ field: value ... }}, where {choice}")
    return [
        {f.name: CHOICES[f.name][value] if f.name in CHOICES else value for f, value in block.ListFields()}
        for block in message.aipp_op
    ]


def _value(name: str, value: Any) -> Any:
    if name not in DEFAULTS:
        _refuse(f"there is no field {name!r}{suggestion(name, DEFAULTS)}")
    kind = type(DEFAULTS[name])
    if name in CHOICES:
        fits, expected = value in CHOICES[name], " or ".join(CHOICES[name])
    elif kind is float:
        fits, expected = isinstance(value, Real) and math.isfinite(value), "a finite number"
    elif kind is int and name in SWITCHED["csc_switch"]:
        fits, expected = is_whole(value) and abs(value) < 2**15, "an integer of 16 bits"
    elif kind is int:
        fits, expected = is_whole(value) and 0 <= value < 2**31, "an integer from 0 to 2**31 - 1"
    else:
        fits, expected = isinstance(value, kind), f"a {kind.__name__}"
    return kind(value) if fits else _refuse(f"{name} must be {expected}, not {value!r}")


def _block(given: Mapping[str, Any]) -> Block:
    block = {name: _value(name, value) for name, value in given.items()}
    if "aipp_mode" not in block:
        _refuse("each aipp_op needs an aipp_mode, static or dynamic")
    needed = "input_format" if block["aipp_mode"] == "static" else "max_src_image_size"
    if not block.get(needed):
        _refuse(f"aipp_mode {block['aipp_mode']} needs {needed}")
    for switch, fields in SWITCHED.items():
        if switch not in block and (idle := [name for name in fields if block.get(name)]):
            _refuse(f"{idle[0]} would have no effect without '{switch}: true'")
    picture = block.get("input_format", DEFAULTS["input_format"])
    for switch, channels in (("rbuv_swap_switch", 3), ("csc_switch", 3), ("ax_swap_switch", 4)):
        if block.get(switch) and CHANNELS[picture] < channels:
            _refuse(f"{switch} needs {channels} channels, and {picture} has {CHANNELS[picture]}")
    if block.get("csc_switch") and not any(block.get(name) for name in SWITCHED["csc_switch"][:9]):
        _refuse("csc_switch needs a matrix, in matrix_r0c0 to matrix_r2c2")
    return tuple(sorted(block.items()))


def parse_pictures(value: Any) -> tuple[Block, ...]:
    blocks = _read(value) if is_path(value) else [value] if isinstance(value, Mapping) else value
    if not isinstance(blocks, list | tuple) or not all(isinstance(block, Mapping) for block in blocks):
        raise ValueError("the path of a file, or a dict of fields for each aipp_op")
    return tuple(map(_block, blocks)) or _refuse("there is no aipp_op")
