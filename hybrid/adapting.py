"""Applies the options that change a source graph: its inputs, its precision and its outputs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from attrs import evolve

from graph import precision
from graph.dims import Symbol
from graph.errors import OptionError
from graph.ir import Constant, Graph, Node, Origin, Parameter, Result, Value
from graph.registry import operator, operator_type, operators
from graph.scope import with_arguments
from graph.types import FLOAT32, SequenceType, TensorType, UnknownType
from hybrid.inputs import Input
from hybrid.options import Options, suggestion
from hybrid.preprocessing import preprocessors

MAX_LISTED = 10
BY_TYPE = "OpType::"


def _give(node: Node, names: Iterable[str] = ("",)) -> Node:
    node.outputs = tuple(Result(name, UnknownType(), node) for name in names)
    return node


def with_inputs(graph: Graph, options: Options) -> Graph:
    """With the shapes of `input_shape`, and taking pictures where `insert_op_conf` says so."""
    own = len(graph.parameters) - len(graph.metadata.get("variables", ()))
    if options.input_shape:
        parameters = [*_reshaped(graph.parameters[:own], options), *graph.parameters[own:]]
        graph = evolve(with_arguments(graph, parameters), parameters=parameters)
    ranks = (len(p.type.shape) for p in graph.parameters[:own] if isinstance(p.type, TensorType))
    if options.input_format != "ND" and len(options.input_format) not in ranks:
        raise OptionError(
            f"input_format: no input has the {len(options.input_format)} axes of {options.input_format}"
        )
    if not (fronts := preprocessors(graph.parameters[:own], options)):
        return graph
    made = {p: _give(node).outputs[0] for p, node in fronts.items()}
    inner = with_arguments(graph, [made.get(p, p) for p in graph.parameters])
    taken = {p: [v for v in node.inputs if isinstance(v, Parameter)] for p, node in fronts.items()}
    first = [taken[p][0] if p in taken else p for p in graph.parameters[:own]]
    settings = [setting for operands in taken.values() for setting in operands[1:]]
    parameters = [*first, *settings, *graph.parameters[own:]]
    return evolve(inner, parameters=parameters, nodes=[*fronts.values(), *inner.nodes])


def _reshaped(parameters: Sequence[Parameter], options: Options) -> list[Parameter]:
    inputs, axes = {p.name: p for p in parameters if p.default is None}, options.open_axes()
    changed = {}
    for name, shape in options.input_shape:
        if name not in inputs:
            raise OptionError(
                f"input_shape: {name!r} is no input{suggestion(name, inputs)}; the inputs are {list(inputs)}"
            )
        dtype = getattr(inputs[name].type, "dtype", None)
        if dtype is None or isinstance(inputs[name].type, SequenceType):
            raise OptionError(f"input_shape: input {name}: {inputs[name].type} is not a tensor")
        sizes = [
            Symbol(axis.name, min(axis.sizes), max(axis.sizes)) if (axis := axes.get((name, k))) else size
            for k, size in enumerate(shape)
        ]
        changed[inputs[name]] = Parameter(name, TensorType(dtype, sizes))
    return [changed.get(p, p) for p in parameters]


def with_gears(inputs: Sequence[Input], options: Options) -> list[Input]:
    """Lists the sizes of each axis that a gear fills. Preprocessing may have moved it."""
    sizes = {axis.name: axis.sizes for axis in options.open_axes().values()}
    shaped = dict(options.input_shape)

    def gears_of(spec: Input) -> tuple[tuple[int, tuple[int, ...]], ...]:
        shape = getattr(spec.type, "shape", ()) if spec.name in shaped else ()
        return tuple((axis, sizes[str(size)]) for axis, size in enumerate(shape) if str(size) in sizes)

    return [evolve(spec, gears=gears_of(spec)) for spec in inputs] if sizes else list(inputs)


def in_gears(graph: Graph, inputs: Sequence[Input]) -> Graph:
    """A graph that runs this one with literal sizes. `inputs` describe its parameters."""
    columns = {(k, axis): sizes for k, spec in enumerate(inputs) for axis, sizes in spec.gears}
    if not columns:
        return graph
    parameters = tuple(evolve(p) for p in graph.parameters)
    gears = tuple(dict.fromkeys(zip(*columns.values(), strict=True)))
    attributes = {"body": graph, "axes": tuple(columns), "sizes": gears}
    node = _give(Node(operator("Gears"), parameters, attributes, Origin("Gears")), graph.output_names)
    return evolve(graph, parameters=parameters, nodes=[node], outputs=node.outputs)


def labels(*nodes: Node) -> set[str]:
    """The lines of `keep_dtype` that would match one of the nodes."""
    types = (kind for node in nodes for kind in (node.origin.operator, operator_type(node.op)))
    return {*(node.origin.name for node in nodes), *(BY_TYPE + kind for kind in types)}


def in_precision(graph: Graph, whole: Graph, options: Options) -> Graph:
    """The names in the options are checked against the `whole` model, of which `graph` may be a part."""
    listed, mixlist = frozenset(options.keep_dtype), options.modify_mixlist

    def kept(node: Node) -> bool:
        return not listed.isdisjoint(labels(node))

    if listed:
        known = labels(*whole.walk())
        if missed := [line for line in options.keep_dtype if line not in known]:
            shown = [f"{line!r}{suggestion(line, known)}" for line in missed[:MAX_LISTED]]
            more = f" and {len(missed) - MAX_LISTED} more" if len(missed) > MAX_LISTED else ""
            raise OptionError(
                f"keep_dtype: no node matches {', '.join(shown)}{more}; "
                f"each line is a node's name or {BY_TYPE}Name"
            )
    _require_types("optypelist_for_implmode", options.optypelist_for_implmode)
    _require_types("modify_mixlist", [op for *_, op in mixlist.changes])
    if unable := mixlist.listed("white", "add") - precision.HALVABLE:
        raise OptionError(f"modify_mixlist: {', '.join(sorted(unable))} cannot be lowered to float16")

    def colour(name: str, other: str, default: frozenset[str]) -> frozenset[str]:
        return default - mixlist.listed(name, "remove") - mixlist.listed(other, "add") | mixlist.listed(
            name, "add"
        )

    match options.precision_mode:
        case "force_fp16":
            return precision.in_float16(graph, kept)
        case "force_fp32":
            return precision.in_float32(graph, kept)
        case "allow_mix_precision":
            white, black = (
                colour("white", "black", precision.WHITE),
                colour("black", "white", precision.BLACK),
            )
            return precision.in_float16(graph, kept, white, black)
    return graph  # no operator lacks float32, so allow_fp32_to_fp16 finds nothing to lower


def _require_types(option: str, names: Iterable[str]) -> None:
    for name in names:
        if name not in (known := {op for op in operators() if op == operator_type(op)} | precision.HALVABLE):
            raise OptionError(f"{option}: there is no operator type {name!r}{suggestion(name, known)}")


def shapes_of(results: dict[str, Value], names: Sequence[str]) -> tuple[dict[str, Value], list[Node]]:
    """The results with each of those named replaced by its shape, and the nodes that take the shapes."""
    nodes = {}
    for name in names:
        if name not in results:
            raise OptionError(
                f"shape_outputs: {name!r} is no output{suggestion(name, results)}; the outputs are {list(results)}"
            )
        origin = Origin("Shape", f"shape_outputs of {name}")
        nodes[name] = _give(Node(operator("Shape"), (results[name],), {}, origin))
    return results | {name: node.outputs[0] for name, node in nodes.items()}, list(nodes.values())


def cast_outputs(results: dict[str, Value], options: Options) -> tuple[dict[str, Value], list[Node]]:
    """The results in the dtypes of `output_type`, and the nodes that convert them."""
    stated = dict(options.output_type)
    dtypes = dict.fromkeys(results, stated.pop("")) if "" in stated else {}
    places = {
        name: f"{value.node.origin.name}:{value.node.outputs.index(value)}"
        for name, value in results.items()
        if isinstance(value, Result)
    }
    for target, dtype in stated.items():
        chosen = [target] if target in results else [name for name in places if places[name] == target]
        if not chosen:
            known = [f"{name!r} ({places[name]})" if name in places else repr(name) for name in results]
            raise OptionError(f"output_type: {target!r} is no output; the outputs are {', '.join(known)}")
        dtypes.update(dict.fromkeys(chosen, dtype))
    nodes: list[Node] = []

    def apply(op: str, name: str, *operands: Value, **attributes: Any) -> Value:
        nodes.append(_give(Node(operator(op), operands, attributes, Origin(op, f"output_type of {name}"))))
        return nodes[-1].outputs[0]

    def converted(name: str, value: Value) -> Value:
        if dtypes[name] == "uint8":  # a cast from outside its range has no defined result
            limits = (Constant.of(np.array(limit, FLOAT32)) for limit in (0, 255))
            value = apply("Clip", name, apply("Cast", name, value, to=FLOAT32), *limits)
        return apply("Cast", name, value, to=np.dtype(dtypes[name]))

    return {
        name: converted(name, value) if name in dtypes else value for name, value in results.items()
    }, nodes
