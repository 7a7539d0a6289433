"""The `hybrid` command."""

from __future__ import annotations

import argparse
import os
import statistics
import sys
import time
import zipfile
from collections.abc import Sequence
from typing import Any

import numpy as np

from graph.errors import HybridError, InputError, OptionError
from graph.types import Array, SequenceType, TensorType, is_float, type_of
from hybrid import demo
from hybrid.inputs import Input
from hybrid.network import Network, load
from hybrid.options import suggestion

BAR_WIDTH = 30
SHOWN_ELEMENTS = 6


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="hybrid", description="Run ONNX models.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("demo", help="run a small built-in graph on several shapes").set_defaults(
        action=_demo
    )
    run = commands.add_parser(
        "run", help="run a model", description="Runs a model. Inputs that no file supplies are random."
    )
    run.set_defaults(action=_run)
    add = run.add_argument
    add("model", metavar="MODEL", help="an .onnx file")
    add(
        "inputs",
        nargs="*",
        metavar="INPUT",
        help="FILE.npz, NAME=FILE.npy, NAME=NUMBER, or FILE.npy in order",
    )
    add(
        "--shape", action="append", default=[], metavar="NAME=2,3", help="of a random input, or one dimension"
    )
    add("-o", "--save", metavar="FILE.npz", help="write the outputs there")
    add("--plan", action="store_true", help="print the plan")
    add("--repeat", type=int, default=1, metavar="N", help="report the median time of N runs")
    add("--input_shape_range", "--input-shape-range", metavar="RANGES", help='such as "ids:[1~64, 1~512]"')
    add("--outputs", type=lambda text: text.split(","), metavar="A,B", help="compute only these values")
    add("--threads", type=int)
    add("--seed", type=int, help="for random inputs and random operators")
    add("--executor", choices=["native", "host"], help="host runs NumPy alone")
    return parser


def _draw_bar(done: int, total: int) -> None:
    filled = BAR_WIDTH * done // max(total, 1)
    bar = f"{'#' * filled:{BAR_WIDTH}}"
    print(f"\rcompiling [{bar}] {100 * done // max(total, 1):3}%", end="", file=sys.stderr, flush=True)


def _load(source: Any, **options: Any) -> Network:
    if not sys.stderr.isatty():
        return load(source, **options)
    try:
        _draw_bar(0, 1)
        return load(source, progress=_draw_bar, **options)
    finally:
        print("\r\x1b[K", end="", file=sys.stderr, flush=True)


def _demo(args: argparse.Namespace) -> None:
    with _load(demo.principal_axis()) as network:
        demo.show(network)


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


def _stated_shapes(items: Sequence[str], specs: Sequence[Input]) -> dict[str, list[int]]:
    axes = {
        str(size) for spec in specs for size in getattr(spec.type, "shape", ()) if not isinstance(size, int)
    }
    known = [*(spec.name for spec in specs), *sorted(axes)]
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
    """An open axis takes the size that its name has elsewhere, or else the least above 0."""
    stated = _stated_shapes(args.shape, specs)
    shapes = stated | {name: list(np.shape(value)) for name, value in given.items()}
    sizes = {name: shape[0] for name, shape in stated.items() if len(shape) == 1}
    for spec in specs:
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


def _summary(value: Any) -> str:
    if not isinstance(value, np.ndarray):
        return "None" if value is None else f"a list of {len(value)} arrays"
    shown = [
        f"{float(item):.5g}" if is_float(value.dtype) else str(item) for item in value.flat[:SHOWN_ELEMENTS]
    ]
    return f"{type_of(value)}  {' '.join(shown)}{' ...' * (value.size > SHOWN_ELEMENTS)}"


def _save(path: str, outputs: dict[str, Any]) -> None:
    for name, value in outputs.items():
        if not isinstance(value, np.ndarray):
            raise OptionError(f"--save: output {name!r} is not a tensor")
    # np.savez takes names as keywords, so it cannot write one called "file".
    with zipfile.ZipFile(path, "w") as bundle:
        for name, value in outputs.items():
            with bundle.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, value.astype(str) if value.dtype.hasobject else value)


def _run(args: argparse.Namespace) -> None:
    if args.repeat < 1:
        raise OptionError("--repeat must be at least 1")
    names = ("input_shape_range", "outputs", "threads", "seed", "executor")
    options = {name: value for name in names if (value := getattr(args, name)) is not None}
    with _load(args.model, **options) as network:
        if args.plan:
            print(network.model, end="\n\n")
        specs = [spec for spec in network.model.inputs.values() if spec.is_required]
        given = _given_inputs(args.inputs, [spec.name for spec in specs])
        made_up = _random_inputs(specs, given, args)
        for name, value in (given | made_up).items():
            print(f"input {name}: {type_of(np.asarray(value))}{' (random)' * (name in made_up)}")
        times = []
        for _ in range(args.repeat):
            start = time.perf_counter()
            try:
                outputs = network.run_sync(given | made_up)
            except HybridError as error:
                if not made_up:
                    raise
                hint = "The random inputs may not suit the model: give files, or --shape NAME=2,3."
                raise HybridError(f"{error}\n{hint}") from error
            times.append(time.perf_counter() - start)
    for name, value in outputs.items():
        print(f"output {name}: {_summary(value)}")
    print(f"{statistics.median(times) * 1e3:.3f} ms")
    if args.save:
        _save(args.save, outputs)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    args, rest = parser.parse_known_args(arguments)
    if rest and (args.action is not _run or any(item.startswith("-") for item in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:  # argparse does not resume a list of positionals after an option
        args.inputs = [*args.inputs, *rest]
    try:
        args.action(args)
    except (HybridError, OSError, MemoryError) as error:
        print(f"hybrid: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
