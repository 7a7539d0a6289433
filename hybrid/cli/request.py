"""Makes a request from the command line: files and numbers where given, and random data elsewhere."""

from __future__ import annotations

import argparse
import os
import zipfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from attrs import frozen

from graph.errors import HybridError, InputError, NodeError, OptionError
from graph.types import Array, SequenceType, TensorType, is_float, type_of
from hybrid.inputs import Input
from hybrid.options import suggestion


def add_request(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "inputs",
        nargs="*",
        metavar="INPUT",
        help="FILE.npz, NAME=FILE.npy, NAME=NUMBER, or FILE.npy in order",
    )
    add(
        "--shape", action="append", default=[], metavar="NAME=2,3", help="of a random input, or one dimension"
    )
    add("--seed", type=int, metavar="N", help="for random inputs and random operators")


@frozen
class Request:
    feeds: dict[str, Any]
    random: list[str]

    @classmethod
    def of(cls, args: argparse.Namespace, inputs: Iterable[Input]) -> Request:
        if args.seed is not None and args.seed < 0:
            raise OptionError("--seed must not be negative")
        specs = [spec for spec in inputs if spec.is_required]
        given = _given_inputs(args.inputs, [spec.name for spec in specs])
        try:
            made_up = _random_inputs(specs, given, args)
        except ValueError as error:
            raise error if isinstance(error, HybridError) else InputError(f"--shape: {error}") from None
        return cls(given | made_up, list(made_up))

    def types(self) -> dict[str, str]:
        return {name: str(type_of(np.asarray(value))) for name, value in self.feeds.items()}

    def lines(self) -> list[str]:
        return [f"input {name}: {t}{' (random)' * (name in self.random)}" for name, t in self.types().items()]

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            yield
        except (InputError, NodeError) as error:
            if not self.random:
                raise
            hint = "The random inputs may not suit the model: give files, or --shape NAME=2,3."
            raise HybridError(f"{error}\n{hint}") from error


def _read(path: str) -> Array | dict[str, Array]:
    try:
        content = np.load(path, allow_pickle=False)
        if isinstance(content, np.ndarray):
            return content
        with content:
            return dict(content)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is not a .npy or .npz file of plain arrays") from error


def _number(text: str) -> float | None:
    for parse in (int, float):
        try:
            return parse(text)
        except ValueError:
            continue
    return None


def _given_inputs(items: Sequence[str], order: Sequence[str]) -> dict[str, Any]:
    feeds: dict[str, Any] = {}
    unnamed = []
    for item in items:
        name, text = item.split("=", 1) if "=" in item and not os.path.exists(item) else ("", item)
        content = _read(text) if not name or (number := _number(text)) is None else number
        if isinstance(content, dict):
            if name:
                raise InputError(f"{text} holds named arrays, so give it without {name}=")
            feeds |= content
        elif name:
            feeds[name] = content
        else:
            unnamed.append(content)
    left = [name for name in order if name not in feeds]
    if len(unnamed) > len(left):
        raise InputError(f"there are more files than inputs; the inputs are {list(order)}")
    return feeds | dict(zip(left, unnamed, strict=False))


def stated_shapes(items: Sequence[str], inputs: Sequence[str], axes: Collection[str]) -> dict[str, list[int]]:
    known = [*inputs, *sorted(axes)]
    shapes = {}
    for item in items:
        name, _, text = item.rpartition("=")
        sizes = [size.strip() for size in text.split(",")] if text.strip() else []
        if not name or not all(size.isdecimal() for size in sizes):
            raise OptionError(f"--shape takes NAME=2,3 or DIMENSION=2, not {item!r}")
        if name not in known:
            raise OptionError(f"--shape: {name!r} is not one of {known}{suggestion(name, known)}")
        if name in axes and len(sizes) != 1:
            raise OptionError(f"--shape: {name!r} is a dimension, so it takes one size")
        shapes[name] = list(map(int, sizes))
    return shapes


def _random_inputs(specs: Sequence[Input], given: dict[str, Any], args: argparse.Namespace) -> dict[str, Any]:
    """An open axis takes the size that its name has elsewhere, or else its first gear or the least above 0."""
    named = {
        str(size) for spec in specs for size in getattr(spec.type, "shape", ()) if not isinstance(size, int)
    }
    stated = stated_shapes(args.shape, [spec.name for spec in specs], named)
    shapes = stated | {name: list(np.shape(value)) for name, value in given.items()}
    sizes = {name: shape[0] for name, shape in stated.items() if len(shape) == 1}
    for spec in specs:
        sizes = {str(getattr(spec.type, "shape", ())[axis]): gears[0] for axis, gears in spec.gears} | sizes
        axes = map(str, getattr(spec.type, "shape", ()))
        sizes |= dict(zip(axes, shapes.get(spec.name, ()), strict=False))
    rng, feeds = np.random.default_rng(args.seed), {}
    for spec in (spec for spec in specs if spec.name not in given):
        dtype = getattr(spec.type, "dtype", None)
        if dtype is None or dtype.hasobject or isinstance(spec.type, SequenceType):
            raise InputError(f"cannot make up a value for input {spec}")
        if spec.name in shapes:
            shape = shapes[spec.name]
        elif isinstance(spec.type, TensorType):
            shape = [
                size if isinstance(size, int) else sizes.get(str(size), max(allowed.low, 1))
                for size, allowed in zip(spec.type.shape, spec.ranges, strict=True)
            ]
        else:
            raise InputError(f"input {spec.name!r} has no declared rank: give it a file or a --shape")
        # Zeros and ones are valid as indices, masks and counts alike.
        feeds[spec.name] = (
            rng.standard_normal(shape) if is_float(dtype) else rng.integers(0, 2, shape)
        ).astype(dtype)
    return feeds
