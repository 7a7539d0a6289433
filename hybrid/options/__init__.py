"""The options of `load`, `HybridModelBuilder` and the command line, each defined once."""

# ruff: noqa: RUF009  # the helpers make attrs fields

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from attrs import evolve, field, fields, frozen

from graph.errors import OptionError
from graph.ir import Graph, Origin
from graph.limits import DEFAULTS, Limits
from graph.python import PythonOp, embedded_ops
from graph.registry import operator_type
from hybrid.log import LEVELS
from hybrid.options import values
from hybrid.options.files import Mixlist, name_list, parse_mixlist
from hybrid.options.pictures import Block, parse_pictures
from hybrid.options.shapes import (
    BATCH,
    DIMS,
    IMAGE,
    OpenAxis,
    Shapes,
    Sizes,
    gear_parser,
    open_axes,
    parse_shapes,
)
from hybrid.options.values import positive, suggestion
from hybrid.ports import Device
from hybrid.ranges import Ranges, parse_ranges, write_ranges

__all__ = [
    "DEFINITIONS",
    "GEARS",
    "LIMITS",
    "Definition",
    "Options",
    "limits_among",
    "limits_of",
    "positive",
    "suggestion",
]

GEARS = (BATCH, IMAGE, DIMS)
LIMITS = tuple(limit.name for limit in fields(Limits))
FORMATS = ("ND", "NCHW", "NHWC", "CHWN", "NCDHW", "NDHWC")
PRECISIONS = (
    "must_keep_origin_dtype",
    "force_fp16",
    "force_fp32",
    "allow_fp32_to_fp16",
    "allow_mix_precision",
)
_EXCLUSIVE = (
    ("input_shape_range", *GEARS),
    (DIMS, "insert_op_conf"),
    ("enable_compress_weight", "compress_weight_conf"),
)
# The option that each needs, and the value that it must have, if any.
_NEEDS: dict[str, tuple[str, str | None]] = {
    **dict.fromkeys(GEARS, ("input_shape", None)),
    "modify_mixlist": ("precision_mode", "allow_mix_precision"),
    "optypelist_for_implmode": ("op_select_implmode", None),
}


def _listed(value: Any) -> Any:
    return list(map(_listed, value)) if isinstance(value, tuple) else value


def _keyed(pairs: Any) -> dict[str, Any]:
    return dict(_listed(pairs))


@frozen
class Definition:
    """`parse` raises OptionError, or ValueError with what it expects."""

    parse: Callable[[Any], Any]
    form: str = ""  # of its value on the command line, which offers only options that have one
    help: str = ""
    from_text: Callable[[str], Any] = str
    shapes_plan: bool = True  # and so keys the cache
    write: Callable[[Any], Any] | None = _listed  # for a saved model, which omits those without it
    reads_file: bool = False


def _option(default: Any, *arguments: Any, **settings: Any) -> Any:
    return field(default=default, metadata={"definition": Definition(*arguments, **settings)})


def _choice(default: Any, choices: tuple[str, ...], help: str, **settings: Any) -> Any:
    return _option(default, values.one_of(*choices), "MODE", f"{help}: {', '.join(choices)}", **settings)


def _file(default: Any, parse: Callable[[Any], Any], help: str, **settings: Any) -> Any:
    return _option(default, parse, "FILE", help, reads_file=True, **settings)


def _gears(option: str, form: str, help: str) -> Any:
    return _option((), gear_parser(option), form, help)


def _setting(default: Any, *arguments: Any, **settings: Any) -> Any:
    """An option of one load or one save, which is no part of the model."""
    return _option(default, *arguments, shapes_plan=False, write=None, **settings)


def _limit(default: int | None, help: str) -> Any:
    """No file holds one, so a model cannot raise its own. It keys the cache, so that a lower one is enforced."""
    return _option(default, values.integer(1), "N", f"the most {help}", int, write=None)


@frozen
class Options:
    input_shape: Shapes = _option(
        (), parse_shapes, "SHAPES", 'replaces declared shapes, such as "image:1,3,224,224"', write=_keyed
    )
    input_shape_range: Ranges = _option(
        (), parse_ranges, "RANGES", 'limits the sizes, such as "ids:[1~64, 1~512]"', write=write_ranges
    )
    dynamic_batch_size: tuple[Sizes, ...] = _gears(BATCH, "N,N", "the batch sizes to compile")
    dynamic_image_size: tuple[Sizes, ...] = _gears(IMAGE, "H,W;H,W", "the picture sizes to compile")
    dynamic_dims: tuple[Sizes, ...] = _gears(DIMS, "A,B;A,B", "the sizes to compile, for every -1")
    input_format: str = _option(
        "ND",
        lambda value: values.one_of(*FORMATS)(value or "ND"),
        "AXES",
        f"labels axes: {', '.join(FORMATS)}",
    )
    insert_op_conf: tuple[Block, ...] = _file(
        (), parse_pictures, "preprocesses uint8 pictures", write=lambda blocks: list(map(dict, blocks))
    )
    outputs: tuple[str, ...] | None = _option(
        None, values.names, "A,B", "computes only these values", values.comma_separated
    )
    shape_outputs: tuple[str, ...] | None = _option(
        None, values.names, "A,B", "gives only the shapes of these outputs", values.comma_separated
    )
    output_type: tuple[tuple[str, str], ...] = _option(
        (), values.output_types, "TYPE", 'FP32, FP16, UINT8 or "node:index:type;..."', write=_keyed
    )
    precision_mode: str = _choice(PRECISIONS[0], PRECISIONS, "the dtypes to compute in")
    modify_mixlist: Mixlist = _file(
        Mixlist(), parse_mixlist, "changes the lists of allow_mix_precision", write=Mixlist.written
    )
    keep_dtype: tuple[str, ...] = _file((), name_list("keep_dtype", "\n"), "nodes that keep their precision")
    op_select_implmode: str | None = _choice(
        None, ("high_precision", "high_performance"), "whether to approximate"
    )
    optypelist_for_implmode: tuple[str, ...] = _option(
        (), values.comma_separated, "A,B", "the operator types that op_select_implmode is for"
    )
    opt_level: int = _option(1, values.one_of(0, 1), "N", "0 turns all rewrites off", int)
    disable_rewrites: tuple[str, ...] = _option(
        (), values.rewrite_names, "A,B", "turns these rewrites off", values.comma_separated
    )
    buffer_optimize: str = _choice(
        "l2_optimize", ("l2_optimize", "l1_optimize", "l1_and_l2_optimize", "off_optimize"), "kernel fusion"
    )
    disable_reuse_memory: bool = _option(False, values.bit, "0|1", "gives each buffer its own memory")
    enable_single_stream: bool = _option(
        False, values.flag, "true|false", "no two nodes of a run overlap", shapes_plan=False
    )
    enable_compress_weight: bool = _setting(False, values.flag, "true|false", "compresses all saved weights")
    compress_weight_conf: tuple[str, ...] | None = _setting(
        None,
        name_list("compress_weight_conf", ";\n"),
        "FILE",
        "compresses the saved weights of these nodes",
        reads_file=True,
    )
    executor: str = _option(
        "native", values.one_of("native", "host"), "native|host", "host runs NumPy alone", write=None
    )
    device: str = _option("cpu", values.device, "cpu|cuda[:N]", "where it runs")
    ops: tuple[tuple[str, PythonOp], ...] = _option((), values.python_operators, write=None)
    shard: tuple[int, int] | None = _option(None, values.shard, write=None)
    max_depth: int = _limit(DEFAULTS.max_depth, "levels of subgraphs and calls")
    max_nodes: int = _limit(DEFAULTS.max_nodes, "nodes in the model")
    max_expanded_nodes: int = _limit(DEFAULTS.max_expanded_nodes, "nodes that expanding calls and loops adds")
    max_constant_bytes: int | None = _limit(None, "bytes in a tensor that constants alone determine")
    max_decompressed_bytes: int | None = _limit(None, "bytes of weights, once they are decoded")
    rank_timeout: float = _setting(300.0, values.seconds)
    threads: int | None = _setting(None, values.integer(1), "N", "the most that a run uses", int)
    max_run_bytes: int | None = _setting(
        None, values.integer(1), "BYTES", "the most memory that a run holds (default: half of all)", int
    )
    seed: int | None = _setting(None, values.integer(0))
    progress: Callable[[int, int], object] | None = _setting(None, values.progress_function)
    log: str = _choice("default", ("default", *LEVELS), "what to report", shapes_plan=False, write=None)

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Options:
        """None stands for the default. A conflict is reported before any file is read."""
        for name in given:
            if name not in DEFINITIONS:
                known = f"the options are {', '.join(DEFINITIONS)}"
                raise OptionError(f"unknown option {name!r}{suggestion(name, DEFINITIONS)}; {known}")
        stated = {name: value for name, value in given.items() if value is not None}
        files = {name: value for name, value in stated.items() if DEFINITIONS[name].reads_file}
        parsed = {name: _parse(name, value) for name, value in stated.items() if name not in files}
        _check_conflicts({name: value for name, value in parsed.items() if value} | files)
        options = cls(**parsed, **{name: _parse(name, value) for name, value in files.items()})
        options.open_axes()
        if options.place.type != "cpu" and options.executor == "host":
            raise OptionError(f"executor='host' needs device='cpu', not {options.device!r}")
        return options

    def open_axes(self) -> dict[tuple[str, int], OpenAxis]:
        """The sizes that the gears give each -1 of `input_shape`, by input and axis."""
        for option in GEARS:
            if gears := getattr(self, option):
                return open_axes(option, gears, self.input_shape, self.input_format)
        for name, shape in self.input_shape:
            if -1 in shape:
                raise OptionError(
                    f"input_shape: the -1 of {name!r} needs gears from one of {', '.join(GEARS)}; "
                    "input_shape_range takes any size in a range"
                )
        return {}

    @property
    def limits(self) -> Limits:
        return Limits(**{name: getattr(self, name) for name in LIMITS})

    @property
    def place(self) -> Device:
        return Device.parse(self.device)

    def approximates(self, origin: Origin) -> bool:
        """Whether a node may trade accuracy for speed."""
        only = self.optypelist_for_implmode
        chosen = not only or operator_type(origin.operator) in only
        return chosen and self.op_select_implmode == "high_performance"

    def lowering(self) -> dict[str, Any]:
        """The keyword arguments that these options give `graph.lower.lower`."""
        settings: dict[str, Any] = {"rewrite": self.opt_level > 0, "without": self.disable_rewrites}
        settings["limits"] = self.limits
        if self.op_select_implmode == "high_performance":
            from graph.approximation import ApproximatingTracer

            settings["tracer"] = partial(ApproximatingTracer, only=self.optypelist_for_implmode)
        return settings

    def saved(self) -> dict[str, Any]:
        """The options that define the built model, as JSON holds them and as `parse` takes them back."""
        defaults = Options()
        return {
            name: definition.write(value)
            for name, definition in DEFINITIONS.items()
            if definition.write and (value := getattr(self, name)) != getattr(defaults, name)
        }

    def with_ops_of(self, graph: Graph) -> Options:
        """Adds the functions that a `GraphBuilder` recorded, which no copy of the graph will hold."""
        return evolve(self, ops=tuple((embedded_ops(graph) | dict(self.ops)).items()))

    def of_plan(self) -> Options:
        """With defaults for those that do not shape the plan."""
        shaping = {name: getattr(self, name) for name, each in DEFINITIONS.items() if each.shapes_plan}
        return evolve(Options(**shaping), device=self.place.type)


DEFINITIONS: dict[str, Definition] = {
    option.name: option.metadata["definition"] for option in fields(Options)
}


def limits_of(given: Mapping[str, Any]) -> Limits:
    """For what only reads a model, and so takes no other option."""
    for name in given.keys() - LIMITS:
        raise OptionError(
            f"unknown option {name!r}{suggestion(name, LIMITS)}; the limits are {', '.join(LIMITS)}"
        )
    return Options.parse(given).limits


def limits_among(given: Mapping[str, Any]) -> dict[str, Any]:
    return {name: given[name] for name in LIMITS if name in given}


def _parse(name: str, value: Any) -> Any:
    value = values.plain(name, value)
    try:
        return DEFINITIONS[name].parse(value)
    except OptionError:
        raise
    except ValueError as error:
        raise OptionError(f"{name} must be {error}, not {value!r}") from None
    except RecursionError:
        raise OptionError(f"{name} nests too deeply") from None


def _check_conflicts(stated: Mapping[str, Any]) -> None:
    for group in _EXCLUSIVE:
        if len(present := [name for name in group if name in stated]) > 1:
            raise OptionError(f"{' and '.join(present)} are mutually exclusive")
    for name, (needed, value) in _NEEDS.items():
        if name in stated and (needed not in stated or value not in (None, stated[needed])):
            raise OptionError(f"{name} needs {needed}" + (f"={value!r}" if value else ""))
