"""The options of `load` and `HybridModelBuilder`, each defined once."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from difflib import get_close_matches
from numbers import Integral
from typing import Any

from attrs import evolve, field, fields, frozen

from graph import rewrites
from graph.errors import OptionError
from graph.ir import Graph
from graph.python import PythonOp, embedded_ops, op
from hybrid.ranges import Ranges, parse_ranges, write_ranges


def suggestion(name: object, known: Iterable[str]) -> str:
    nearest = get_close_matches(str(name), list(known), 1)
    return f" (did you mean {nearest[0]!r}?)" if nearest else ""


def _integer(low: int) -> Callable[[Any], int | None]:
    def parse(value: Any) -> int | None:
        if value is not None and (
            not isinstance(value, Integral) or isinstance(value, bool) or int(value) < low
        ):
            raise ValueError(f"an integer of at least {low}")
        return None if value is None else int(value)

    return parse


def positive(name: str, value: Any) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < 1:
        raise OptionError(f"{name} must be an integer of at least 1, not {value!r}")
    return int(value)


def _one_of(*choices: object) -> Callable[[Any], Any]:
    def parse(value: Any) -> Any:
        if value not in choices:
            raise ValueError(" or ".join(map(repr, choices)))
        return choices[choices.index(value)]

    return parse


def _names(value: Any) -> tuple[str, ...] | None:
    if value is None:
        return None
    names = (value,) if isinstance(value, str) or not isinstance(value, Iterable) else tuple(value)
    if not names or not all(isinstance(name, str) for name in names):
        raise ValueError("a list of one or more names")
    return tuple(dict.fromkeys(names))


def _rewrites(value: Any) -> tuple[str, ...]:
    names = _names(value or None) or ()
    if not set(names) <= set(rewrites.names()):
        raise ValueError(f"among {', '.join(rewrites.names())}")
    return tuple(sorted(names))


def _function(value: Any) -> Any:
    if value is not None and not callable(value):
        raise ValueError("a function of (done, total)")
    return value


def _flag(value: Any) -> bool:
    if not isinstance(value, bool | str) or value not in (True, False, "true", "false"):
        raise ValueError("True, False, 'true' or 'false'")
    return value in (True, "true")


def _operators(value: Any) -> tuple[tuple[str, PythonOp], ...]:
    given = {} if value is None else value
    if not isinstance(given, Mapping) or not all(isinstance(name, str) and "::" in name for name in given):
        raise ValueError("a dict from 'domain::OpType' to a function")
    return tuple((name, f if isinstance(f, PythonOp) else op(f)) for name, f in sorted(given.items()))


def _parsed_by(parse: Callable[[Any], Any], *, shapes_plan: bool = False) -> dict[str, Any]:
    """`parse` raises ValueError with what it expects. Options that shape the plan key the cache."""
    return {"parse": parse, "shapes_plan": shapes_plan}


@frozen
class Options:
    input_shape_range: Ranges = field(default=(), metadata=_parsed_by(parse_ranges, shapes_plan=True))
    outputs: tuple[str, ...] | None = field(default=None, metadata=_parsed_by(_names, shapes_plan=True))
    executor: str = field(default="native", metadata=_parsed_by(_one_of("native", "host"), shapes_plan=True))
    opt_level: int = field(default=1, metadata=_parsed_by(_one_of(0, 1), shapes_plan=True))
    disable_rewrites: tuple[str, ...] = field(default=(), metadata=_parsed_by(_rewrites, shapes_plan=True))
    device: str = field(default="cpu", metadata=_parsed_by(_one_of("cpu"), shapes_plan=True))
    ops: tuple[tuple[str, PythonOp], ...] = field(
        default=(), metadata=_parsed_by(_operators, shapes_plan=True)
    )
    enable_compress_weight: bool = field(default=False, metadata=_parsed_by(_flag))
    compress_weight_conf: tuple[str, ...] | None = field(default=None, metadata=_parsed_by(_names))  # nodes
    enable_single_stream: bool = field(default=False, metadata=_parsed_by(_flag))
    threads: int | None = field(default=None, metadata=_parsed_by(_integer(1)))
    seed: int | None = field(default=None, metadata=_parsed_by(_integer(0)))
    progress: Callable[[int, int], object] | None = field(default=None, metadata=_parsed_by(_function))

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Options:
        parsers = {option.name: option.metadata["parse"] for option in fields(cls)}
        parsed = {}
        for name, value in given.items():
            if name not in parsers:
                known = f"the options are {', '.join(parsers)}"
                raise OptionError(f"unknown option {name!r}{suggestion(name, parsers)}; {known}")
            try:
                parsed[name] = parsers[name](value)
            except OptionError:
                raise
            except ValueError as error:
                raise OptionError(f"{name} must be {error}, not {value!r}") from None
        return cls(**parsed)

    def saved(self) -> dict[str, Any]:
        """The options that define the built model, as JSON holds them and as `parse` takes them back."""
        saved: dict[str, Any] = {"opt_level": self.opt_level} if self.opt_level != 1 else {}
        if self.input_shape_range:
            saved["input_shape_range"] = write_ranges(self.input_shape_range)
        return saved | {
            name: list(v) for name in ("outputs", "disable_rewrites") if (v := getattr(self, name))
        }

    def with_ops_of(self, graph: Graph) -> Options:
        """Adds the functions that a `GraphBuilder` recorded, which no copy of the graph will hold."""
        return evolve(self, ops=tuple((embedded_ops(graph) | dict(self.ops)).items()))

    def of_plan(self) -> Options:
        """With defaults for those that do not shape the plan."""
        return Options(
            **{f.name: getattr(self, f.name) for f in fields(Options) if f.metadata["shapes_plan"]}
        )
