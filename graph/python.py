"""Python functions as nodes, and the signatures that give their results a type.

A signature is data, unlike a function, so a plan that holds one can be cached, saved and built in
another process. The function is left behind by pickling, and bound again by name.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from attrs import evolve, field, frozen

from graph.dims import Dim, Shape
from graph.errors import OptionError, ShapeError
from graph.ir import Graph, Node
from graph.registry import PYTHON
from graph.types import STRING, DType, TensorType, Type, UnknownType

if TYPE_CHECKING:
    from graph.tracer import Tracer
    from graph.var import Var

_PATTERN = re.compile(r"\s*(?:_|(\w+)\[([^\[\]]*)\])\s*(?:,|$)")
_REST = "..."


@frozen
class Pattern:
    """A dtype or a capital letter, and sizes or names. The first axis may be an ellipsis."""

    dtype: DType | str
    axes: tuple[int | str, ...]

    def __str__(self) -> str:
        return f"{getattr(self.dtype, 'name', self.dtype)}[{', '.join(map(str, self.axes))}]"


def _patterns(text: str) -> Iterator[Pattern | None]:
    position = 0
    while text[position:].strip():
        if (match := _PATTERN.match(text, position)) is None:
            raise ValueError(f"cannot read {text[position:].strip()!r}")
        position, name = match.end(), match[1]
        if name is None:
            yield None
            continue
        axes = [axis.strip() for axis in match[2].split(",")] if match[2].strip() else []
        for k, axis in enumerate(axes):
            if not (axis.isdecimal() or axis.isidentifier() or (axis == _REST and not k)):
                raise ValueError(f"{axis!r} is no size, name or leading ellipsis")
        dtype = name if len(name) == 1 and name.isupper() else STRING if name == "str" else np.dtype(name)
        yield Pattern(dtype, tuple(int(axis) if axis.isdecimal() else axis for axis in axes))


@frozen
class Signature:
    """None stands for a value of any type."""

    operands: tuple[Pattern | None, ...]
    results: tuple[Pattern | None, ...]

    @classmethod
    def parse(cls, text: str) -> Signature:
        try:
            left, arrow, right = str(text).partition("->")
            if not arrow:
                raise ValueError("it has no arrow")
            return cls(tuple(_patterns(left)), tuple(_patterns(right)) or (None,))
        except (TypeError, ValueError) as error:
            example = "a signature is written like 'int64[n], T[n, k] -> T[n, 384]'"
            raise OptionError(f"bad signature {text!r}: {error}; {example}") from None

    def apply(self, b: Tracer, operands: Sequence[Var | None]) -> list[Type]:
        """A name that no operand has is a size that the function decides."""
        if len(operands) != len(self.operands):
            raise ShapeError(f"its signature has {len(self.operands)} inputs, not {len(operands)}")
        known: dict[str, Any] = {}
        for pattern, var in zip(self.operands, operands, strict=True):
            if pattern is not None and var is not None and not isinstance(var.type, UnknownType):
                _match(b, pattern, var.type, known)
        return [_result(b, pattern, known) for pattern in self.results]


def _match(b: Tracer, pattern: Pattern, type_: Type, known: dict[str, Any]) -> None:
    misfit = ShapeError(f"its signature asks for {pattern}, not {type_}")
    if not isinstance(type_, TensorType):
        raise misfit
    dtype, axes, shape = pattern.dtype, pattern.axes, type_.shape
    if type_.dtype != (known.setdefault(f"dtype {dtype}", type_.dtype) if isinstance(dtype, str) else dtype):
        raise misfit
    wanted: Shape = ()
    if axes[:1] == (_REST,):
        axes = axes[1:]
        wanted = known.setdefault(_REST, shape[: max(len(shape) - len(axes), 0)])
    if len(wanted) + len(axes) != len(shape):
        raise misfit
    pairs = zip(axes, shape[len(wanted) :], strict=True)
    wanted += tuple(axis if isinstance(axis, int) else known.setdefault(axis, size) for axis, size in pairs)
    for size, given in zip(wanted, shape, strict=True):
        b.same(size, given, f"its signature asks for {pattern}, so size {{}} and not {{}}")


def _result(b: Tracer, pattern: Pattern | None, known: dict[str, Any]) -> Type:
    if pattern is None:
        return UnknownType()
    dtype = known.get(f"dtype {pattern.dtype}") if isinstance(pattern.dtype, str) else pattern.dtype
    if dtype is None or (_REST in pattern.axes and _REST not in known):
        return UnknownType(dtype)
    shape: list[Dim] = []
    for axis in pattern.axes:
        if isinstance(axis, str) and axis not in known:
            known[axis] = b.fresh()
        shape += known[_REST] if axis == _REST else [axis if isinstance(axis, int) else known[axis]]
    return TensorType(dtype, shape)


@frozen(eq=False, getstate_setstate=False)
class PythonOp:
    """A function, with all that the build needs to know of it."""

    function: Callable[..., Any] | None = field(repr=False)
    name: str
    signature: Signature | None = None
    group: str | None = None
    priority: int | None = None
    rowwise: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        return PythonOp, (None, self.name, self.signature, self.group, self.priority, self.rowwise)

    def result_types(self, b: Tracer, operands: Sequence[Var | None], outputs: int) -> list[Type]:
        if self.signature is None:
            return [UnknownType()] * outputs
        if len(self.signature.results) != outputs:
            raise ShapeError(f"its signature has {len(self.signature.results)} outputs, not {outputs}")
        return self.signature.apply(b, operands)


def op(
    function: Callable[..., Any],
    signature: str | None = None,
    *,
    group: str | None = None,
    priority: int | None = None,
    rowwise: bool = False,
) -> PythonOp:
    """Describes a plain or `async` function, for `ops=` or `GraphBuilder.python`.

    The nodes of a `group` run one after another. Of the nodes that are ready, the highest `priority`
    starts first. `rowwise` promises a `Batcher` that no row of the results depends on another row.
    """
    if not callable(function):
        raise OptionError(f"an operator is a function, not {type(function).__name__}")
    if not isinstance(group, str | None) or not isinstance(priority, int | None):
        raise OptionError(f"group must be a name and priority an integer, not {group!r} and {priority!r}")
    name = getattr(function, "__name__", type(function).__name__)
    parsed = None if signature is None else Signature.parse(signature)
    return PythonOp(function, name, parsed, group, priority, bool(rowwise))


def python_ops(nodes: Sequence[Node]) -> list[PythonOp]:
    """Those of the nodes and of their subgraphs."""
    return [node.attributes["call"] for node in Graph("", (), nodes, ()).walk() if node.callee is PYTHON]


def embedded_ops(graph: Graph) -> dict[str, PythonOp]:
    """The functions that a `GraphBuilder` recorded, under names that a pickled copy gives them too."""
    named: dict[str, PythonOp] = {}
    for position, call in enumerate(dict.fromkeys(python_ops(graph.nodes))):
        name = f"python::{call.name}"
        named[f"{name}#{position}" if name in named else name] = call
    return named


def bind_ops(graph: Graph, ops: Mapping[str, PythonOp]) -> Graph:
    """A copy in which each Python node holds the name of its function in `ops`, and not the function."""
    names = {call: name for name, call in embedded_ops(graph).items()}

    def bound(item: Any) -> Any:
        if isinstance(item, Graph):
            return evolve(item, nodes=list(map(bound_node, item.nodes)))
        return tuple(map(bound, item)) if type(item) is tuple else item

    def bound_node(node: Node) -> Node:
        if node.callee is PYTHON:
            name, call, settings = names[node.attributes["call"]], node.attributes["call"], {}
        elif node.op in ops and not isinstance(node.callee, Graph):
            name, call, settings = node.op, ops[node.op], node.attributes
        else:
            attributes = {key: bound(item) for key, item in node.attributes.items()}
            return evolve(node, callee=bound(node.callee), attributes=attributes)
        call = evolve(call, function=None, name=name)
        return evolve(node, callee=PYTHON, attributes={"call": call, "settings": settings})

    result: Graph = bound(graph)
    return result
