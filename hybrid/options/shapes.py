"""Parses `input_shape` and the gears, which list the sizes that its -1 entries may take."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn

from attrs import frozen

from graph.dims import MAX_SIZE
from graph.errors import OptionError
from hybrid.options.values import is_whole

Sizes = tuple[int, ...]
Shapes = tuple[tuple[str, Sizes], ...]

BATCH, IMAGE, DIMS = "dynamic_batch_size", "dynamic_image_size", "dynamic_dims"
MIN_GEARS, MAX_GEARS = 2, 100
_FORMS = {
    "input_shape": '"image:1,3,224,224;ids:-1,8" or {"image": [1, 3, 224, 224]}',
    BATCH: '"1,2,4" or [1, 2, 4]',
    IMAGE: '"224,224;480,640" or [(224, 224), (480, 640)]',
    DIMS: '"16,2;32,4", without spaces, or [(16, 2), (32, 4)]',
}


def _refuse(option: str, problem: str) -> NoReturn:
    raise OptionError(f"{option}: {problem}. Valid forms are {_FORMS[option]}")


def _sizes(option: str, item: Any, place: str) -> Sizes:
    """From `"1, 2"`, a list of integers or one integer."""
    parts = item.split(",") if isinstance(item, str) else item if isinstance(item, Iterable) else [item]
    sizes = []
    for part in parts:
        if not (re.fullmatch(r"\s*-?[0-9]{1,18}\s*", part) if isinstance(part, str) else is_whole(part)):
            _refuse(option, f"{part!r} in {place} is not an integer")
        sizes.append(int(part))
        if not 0 < sizes[-1] <= MAX_SIZE and (option, sizes[-1]) != ("input_shape", -1):
            _refuse(option, f"{sizes[-1]} in {place} is not a possible size")
    return tuple(sizes)


def parse_shapes(value: Any) -> Shapes:
    if isinstance(value, str):
        pairs = [entry.rpartition(":")[::2] for entry in value.split(";") if entry.strip()]
    elif isinstance(value, Mapping) and all(isinstance(name, str) for name in value):
        pairs = list(value.items())
    else:
        _refuse("input_shape", f"{value!r} is no string or dict of names")
    found: dict[str, Sizes] = {}
    for name, shape in pairs:
        if not (name := name.strip()):
            _refuse("input_shape", f"{shape!r} lacks a name and a colon")
        if name in found:
            _refuse("input_shape", f"{name!r} is given twice")
        found[name] = _sizes("input_shape", shape, f"the shape of {name!r}")
    return tuple(found.items())


def gear_parser(option: str) -> Callable[[Any], tuple[Sizes, ...]]:
    def parse(value: Any) -> tuple[Sizes, ...]:
        if isinstance(value, str):
            if option == DIMS and (space := re.search(r"\s", value)):
                _refuse(option, f"there is a space at position {space.start()} of {value!r}")
            separator = "," if option == BATCH else ";"
            value = value.strip().removesuffix(separator).split(separator)
        items = value if isinstance(value, Iterable) else [value]
        return tuple(_sizes(option, item, f"gear {k}") for k, item in enumerate(items, 1)) or _refuse(
            option, "there are no gears"
        )

    return parse


@frozen
class OpenAxis:
    """A -1 of `input_shape`. Axes of one name have the same size in every gear."""

    name: str
    sizes: Sizes  # in each gear


def open_axes(
    option: str, gears: tuple[Sizes, ...], shapes: Shapes, layout: str
) -> dict[tuple[str, int], OpenAxis]:
    """What the gears give each -1, by input and axis. Raises OptionError if they do not suit the shapes."""
    places = [(name, axis) for name, shape in shapes for axis, size in enumerate(shape) if size == -1]
    if not places:
        raise OptionError(f"{option} needs a -1 in input_shape, for the gears to fill")
    if option == BATCH:
        names, wanted, rule = ["batch"], [0], "-1 for its first axis and no other"
    elif option == IMAGE:
        if layout not in ("NCHW", "NHWC"):
            raise OptionError(f"{option} needs input_format 'NCHW' or 'NHWC', not {layout!r}")
        names, wanted = ["height", "width"], [layout.index("H"), layout.index("W")]
        rule = f"4 axes, with -1 for the height and the width of {layout} and no other"
    else:
        if layout != "ND":
            raise OptionError(f"{option} needs input_format 'ND', not {layout!r}")
        names, wanted, rule = [f"{name}[{axis}]" for name, axis in places], [], "1 to 4 axes"
    for name, shape in shapes:
        own = [axis for owner, axis in places if owner == name]
        if option == DIMS:
            fits = 1 <= len(shape) <= 4
        else:
            fits = not own or (own == wanted and (option == BATCH or len(shape) == 4))
        if not fits:
            raise OptionError(f"{option}: input {name!r} must have {rule}, but its shape is {list(shape)}")
    _check_gears(option, gears, names)
    axes = [OpenAxis(name, sizes) for name, sizes in zip(names, zip(*gears, strict=True), strict=True)]
    return {place: axes[k % len(axes)] for k, place in enumerate(places)}


def _check_gears(option: str, gears: tuple[Sizes, ...], names: list[str]) -> None:
    for k, gear in enumerate(gears):
        if len(gear) != len(names):
            _refuse(option, f"gear {k + 1} is {list(gear)}, but must give {', '.join(names)}")
        if gear in gears[:k]:
            _refuse(option, f"gear {k + 1} repeats {list(gear)}")
    if not MIN_GEARS <= len(gears) <= MAX_GEARS:
        _refuse(option, f"there must be {MIN_GEARS} to {MAX_GEARS} gears, not {len(gears)}")
