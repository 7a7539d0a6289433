"""The part of `GraphBuilder` that records source nodes: inputs, constants, operators, calls and variables."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Any

import numpy as np
from attrs import frozen
from numpy.typing import DTypeLike

from graph import dims
from graph.dims import Dim, Symbol
from graph.errors import ModelError, ShapeError
from graph.inference import Inference
from graph.ir import Constant, Graph, Node, Origin, Parameter, Result, Value
from graph.registry import PYTHON, Operator, operator, operators
from graph.scope import Scope, live_nodes
from graph.tensor import Tensor, common_dtype, dtype_of
from graph.types import (
    FLOAT32,
    INT64,
    STRING,
    Array,
    DType,
    OptionalType,
    SequenceType,
    TensorType,
    Type,
    UnknownType,
    is_float,
)
from graph.var import Emitter, Var

Axes = Sequence[int | str | None] | None

# Operators whose operands share a dtype, which a Python number or list among them takes too.
_ONE_DTYPE = frozenset(
    "Add Sub Mul Div Mod Pow Max Min Sum Mean Clip PRelu Where Range Concat MatMul Gemm BitShift "  # noqa: SIM905
    "Equal Less LessOrEqual Greater GreaterOrEqual BitwiseAnd BitwiseOr BitwiseXor".split()
)


@frozen(eq=False)
class Storage:
    """What identifies a variable. A graph lists its own in `metadata["variables"]`, takes them as its
    last parameters, and gives their new values as its last outputs.
    """

    name: str
    type: TensorType
    initial: Array


@frozen(eq=False)
class Variable:
    """A tensor that a network keeps between runs."""

    builder: Recorder
    name: str

    @property
    def value(self) -> Tensor:
        """The value at this point of the graph."""
        return self.builder.read(self.name)

    def assign(self, value: Any) -> None:
        self.builder.assign(self.name, value)


def _declared(name: str, dtype: DTypeLike, shape: Axes) -> TensorType | UnknownType:
    element = STRING if np.dtype(dtype).kind in "SU" else np.dtype(dtype)
    if shape is None:
        return UnknownType(element)
    is_listed = isinstance(shape, Iterable) and not isinstance(shape, str)
    if not is_listed or not all(isinstance(size, int | np.integer | str | None) for size in shape):
        raise ModelError(f"the shape of {name!r} must list sizes, names and Nones, not {shape!r}")

    def size_of(axis: int, size: int | str | None) -> Dim:
        if isinstance(size, str | None):
            return Symbol(size or f"{name}[{axis}]")
        return int(size) if size >= 0 else size_of(axis, None)

    return TensorType(element, [size_of(*pair) for pair in enumerate(shape)])


class Recorder(Emitter):
    def __init__(self, name: str = "graph") -> None:
        self.name = name
        self._root = self._scope = Scope()
        self._inference = Inference()
        self._homes: dict[Value, Scope] = {}
        self._counts: Counter[str] = Counter()
        self._storage: dict[Storage, Parameter] = {}
        self._assigned: dict[Storage, Tensor] = {}

    def input(self, name: str, dtype: DTypeLike, shape: Axes, *, default: Any = None) -> Tensor:
        """Each axis is a size, a name or None. A shape of None leaves even the rank open."""
        type_ = _declared(name, dtype, shape)
        if default is None:
            return self._input(name, type_)
        value = self.constant(default, type_.dtype)
        if not _may_fit(value.type, type_):
            raise ShapeError(f"input {name!r} is {type_}, but its default is {value.type}")
        return self._input(name, type_, value.known)

    def sequence_input(self, name: str, dtype: DTypeLike, rank: int | None = None) -> Tensor:
        """An input that takes a list of arrays."""
        return self._input(name, SequenceType(np.dtype(dtype), None if rank is None else frozenset([rank])))

    def optional_input(self, name: str, dtype: DTypeLike, shape: Axes) -> Tensor:
        """An input that may be None or left out."""
        return self._input(name, OptionalType(_declared(name, dtype, shape)))

    def _input(self, name: str, type_: Type, default: Any = None) -> Tensor:
        self._root.parameters.append(self._root_parameter(name, type_, default))
        return Tensor(self, self._root.parameters[-1])

    def _root_parameter(self, name: str, type_: Type, default: Any = None) -> Parameter:
        if name in self._names():
            raise ModelError(f"there is already an input or a variable named {name!r}")
        parameter = Parameter(name, type_, default)
        self._homes[parameter] = self._root
        return parameter

    def _names(self) -> set[str]:
        return {parameter.name for parameter in (*self._root.parameters, *self._storage.values())}

    def constant(self, data: Any, dtype: DTypeLike | None = None) -> Tensor:
        """A copy of the data. Python's floats become float32, and its integers int64."""
        array = np.array(data, dtype)
        if array.dtype.kind in "SU":
            array = array.astype(str).astype(STRING)
        elif array.dtype.hasobject and not all(isinstance(item, str) for item in array.flat):
            raise ModelError(f"cannot make a constant of {data!r}")
        elif dtype is None and not isinstance(data, np.ndarray | np.generic) and array.dtype.kind == "f":
            array = array.astype(FLOAT32)
        array.flags.writeable = False
        return Tensor(self, Constant.of(array))

    def _lift(self, item: Any, dtype: DType | None = None) -> Tensor:
        """`dtype` is for Python's numbers, and lists of them."""
        if isinstance(item, Var):
            return self._visible(item)
        if dims.symbols_in(item):
            raise ModelError(
                f"{item} holds a size from a type: take sizes from `.shape`, not from `.type.shape`"
            )
        if any(isinstance(element, Var) for element in _elements(item)):
            joint = common_dtype(list(_elements(item)))
            parts = (self._lift(part, joint) for part in item)
            rows = [(part if joint is None else part.astype(joint))[None] for part in parts]
            stacked: Tensor = self.apply("Concat", *rows, axis=0)
            return stacked
        if isinstance(item, tuple | list) and not item and dtype is None:
            dtype = INT64
        constant = self.constant(item)
        if dtype is None or isinstance(item, np.ndarray | np.generic):
            return constant
        if is_float(constant.dtype) and constant.known.size and dtype.kind in "iub":
            raise ShapeError(f"{item!r} stands where {dtype.name} is needed")
        return self.constant(item, dtype)

    def _visible(self, var: Var) -> Tensor:
        if isinstance(var.value, Constant):
            return Tensor(self, var.value)
        if var.builder is not self:
            raise ModelError(f"{var!r} belongs to another builder")
        scope: Scope | None = self._scope
        while scope is not None and scope is not self._homes[var.value]:
            scope = scope.parent
        if scope is None:
            raise ModelError(f"{var!r} was made inside a branch or a loop body: return it from there")
        return Tensor(self, var.value)

    def apply(self, op: str, /, *operands: Any, outputs: int = 1, name: str = "", **attributes: Any) -> Any:
        """Applies an ONNX operator, in its newest opset. `outputs` is how many results it is to give."""
        if op not in operators() and "::" not in op:
            known = {name.lower(): name for name in operators() if name[0].isupper()}
            hint = "".join(f": try {known[match]!r}" for match in get_close_matches(op.lower(), known, 1))
            raise ModelError(f"there is no operator {op!r}{hint}")
        if dims.symbols_in(list(attributes.values())):
            raise ModelError(f"the attributes of {op} cannot hold sizes that are not fixed")
        dtypes = [dtype_of(item) for item in operands[op == "Where" :] if isinstance(item, Var)]
        shared = next((d for d in dtypes if d is not None and (op in _ONE_DTYPE or is_float(d))), None)

        def lift(k: int, item: Any) -> Tensor | None:
            takes_shared = isinstance(item, float) or (op in _ONE_DTYPE and (op, k) != ("Where", 0))
            return None if item is None else self._lift(item, shared if takes_shared else None)

        lifted = [lift(k, item) for k, item in enumerate(operands)]
        settings = {key: tuple(item) if isinstance(item, list) else item for key, item in attributes.items()}
        results = self._record(operator(op), lifted, settings, outputs, name)
        return results[0] if outputs == 1 else tuple(results)

    def _record(
        self,
        callee: Operator | Graph,
        operands: Sequence[Var | None],
        attributes: dict[str, Any],
        outputs: int,
        name: str = "",
    ) -> list[Tensor]:
        label = attributes["call"].name if callee is PYTHON else callee.name
        self._counts[label] += 1
        name = name or f"{label}_{self._counts[label]}"
        inputs = tuple(None if var is None else var.value for var in operands)
        node = Node(callee, inputs, attributes, Origin(callee.name, name))
        node.outputs = tuple(
            Result(f"{name}:{k}" if k else name, UnknownType(), node) for k in range(outputs)
        )
        self._inference.visit(node)
        self._scope.add(node)
        self._homes.update(dict.fromkeys(node.outputs, self._scope))
        return [Tensor(self, value) for value in node.outputs]

    @contextmanager
    def _nested(self, types: Sequence[Type] = ()) -> Iterator[tuple[Scope, list[Tensor]]]:
        """A subgraph and its parameters. What it assigns is forgotten afterwards."""
        outer, assigned = self._scope, self._assigned
        scope = Scope(outer, [Parameter("", type_) for type_ in types])
        self._homes.update(dict.fromkeys(scope.parameters, scope))
        self._scope, self._assigned = scope, dict(assigned)
        try:
            with self._inference.tracer.nested():
                yield scope, [Tensor(self, parameter) for parameter in scope.parameters]
        finally:
            self._scope, self._assigned = outer, assigned

    def call(self, graph: Graph, /, *arguments: Any, **named: Any) -> Any:
        """Calls a graph like a function. Gives its only output, or a tuple of them."""
        if not isinstance(graph, Graph):
            raise ModelError(f"call takes a Graph, as from hybrid.read_graph, not {type(graph).__name__}")
        storage = graph.metadata.get("variables", ())
        parameters = graph.parameters[: len(graph.parameters) - len(storage)]
        names = [parameter.name for parameter in parameters]
        given = dict(zip(names, arguments, strict=False))
        missing = [p.name for p in parameters if p.default is None and not isinstance(p.type, OptionalType)]
        missing = [name for name in missing if name not in given and name not in named]
        extra = [name for name in named if name in given or name not in names]
        if len(arguments) > len(names) or missing or extra:
            raise ModelError(
                f"graph {graph.name!r} takes {names}, but was given {len(arguments)} values and {list(named)}"
            )
        operands = [self._argument(graph, p, (given | named).get(p.name, p.default)) for p in parameters]
        results = self._record(graph, [*operands, *map(self._current, storage)], {}, len(graph.outputs))
        own = len(results) - len(storage)
        self._assigned.update(zip(storage, results[own:], strict=True))
        return results[0] if own == 1 else tuple(results[:own])

    def _argument(self, graph: Graph, parameter: Parameter, item: Any) -> Tensor:
        wanted = parameter.type
        if item is None:
            return Tensor(self, Constant("", wanted, None))
        tensor = self._lift(item, getattr(wanted, "dtype", None))
        if isinstance(wanted, OptionalType) and isinstance(tensor.type, TensorType):
            wrapped: Tensor = self.apply("Optional", tensor)
            return wrapped
        if not _may_fit(tensor.type, wanted):
            raise ShapeError(
                f"input {parameter.name!r} of graph {graph.name!r} is {wanted}, not {tensor.type}"
            )
        return tensor

    def variable(self, name: str, initial: Any, shape: Axes = None) -> Variable:
        """It keeps the dtype of `initial`, and its shape too unless `shape` leaves some axes open."""
        if self._scope is not self._root:
            raise ModelError(f"declare the variable {name!r} outside branches and loop bodies")
        value = self.constant(initial)
        type_ = _declared(name, value.dtype, value.shape if shape is None else shape)
        if not isinstance(type_, TensorType) or not _may_fit(value.type, type_):
            raise ShapeError(f"variable {name!r} is {type_}, but starts as {value.type}")
        self._storage[Storage(name, type_, value.known)] = self._root_parameter(name, type_)
        return Variable(self, name)

    def read(self, name: str) -> Tensor:
        return self._current(self._find(name))

    def assign(self, name: str, value: Any) -> None:
        """Later reads see the value. A run that succeeds keeps the last one for the next run."""
        storage = self._find(name)
        tensor = self._lift(value, storage.type.dtype)
        if not _may_fit(tensor.type, storage.type):
            raise ShapeError(f"variable {name!r} is {storage.type}, so it cannot hold {tensor.type}")
        self._assigned[storage] = tensor

    def _find(self, name: str) -> Storage:
        known = {parameter.name: storage for storage, parameter in self._storage.items()}
        if name not in known:
            raise ModelError(f"there is no variable {name!r}; the variables are {list(known)}")
        return known[name]

    def _current(self, storage: Storage) -> Tensor:
        if storage not in self._storage:  # it belongs to a graph that is being called
            name = storage.name
            while name in self._names():
                name += "'"
            self._storage[storage] = self._root_parameter(name, storage.type)
        return self._assigned[storage] if storage in self._assigned else Tensor(self, self._storage[storage])

    def build(self, outputs: Mapping[str, Any] | None = None, /, **named: Any) -> Graph:
        """The graph with these outputs, in this order. The builder stays usable."""
        if self._scope is not self._root:
            raise ModelError("cannot build a graph from inside a branch or a loop body")
        if not isinstance(outputs, Mapping | None) or not (results := {**(outputs or {}), **named}):
            raise ModelError("name the outputs, as in build(y=y)")
        values = [self._lift(item).value for item in (*results.values(), *map(self._current, self._storage))]
        return Graph(
            self.name,
            [*self._root.parameters, *self._storage.values()],
            live_nodes(self._root.nodes, values),
            values,
            (*results, *(parameter.name for parameter in self._storage.values())),
            {"variables": tuple(self._storage)} if self._storage else {},
        )


def _elements(item: Any) -> Iterator[Any]:
    if isinstance(item, tuple | list):
        for part in item:
            yield from _elements(part)
    else:
        yield item


def _may_fit(given: Type, wanted: Type) -> bool:
    dtypes = {dtype for type_ in (given, wanted) if (dtype := getattr(type_, "dtype", None)) is not None}
    if isinstance(given, UnknownType) or isinstance(wanted, UnknownType):
        return len(dtypes) < 2
    if isinstance(given, TensorType) and isinstance(wanted, TensorType):
        if len(given.shape) != len(wanted.shape):
            return False
        pairs = zip(given.shape, wanted.shape, strict=True)
        if any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs):
            return False
    return type(given) is type(wanted) and len(dtypes) < 2
