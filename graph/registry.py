"""The operator registry. Each operator is defined once, in one of two ways.

A *primitive* has a shape rule and a NumPy kernel. Its name is in lower case, its attributes may
hold dimensions, and its kernel sees those as integers. A *composite* is an expansion into other
operators. Those of ONNX keep their names, as `domain::OpType` outside the default domain. Running a
composite on the host means expanding it over constants.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any, TypeVar

from attrs import frozen

Function = TypeVar("Function", bound=Callable[..., Any])


@frozen(eq=False, getstate_setstate=False)
class Operator:
    """A bare `Operator` has no definition here: the user supplies a function for it, or loading fails."""

    name: str
    effect: bool

    def __reduce__(self) -> tuple[Any, ...]:
        return operator, (self.name,)


@frozen(eq=False, getstate_setstate=False)
class Primitive(Operator):
    """`infer(b, *operands, **attributes)` gives the output type or a tuple of them.

    `kernel(*arrays, **attributes)` may rely on all that `infer` required. It must not write to its
    operands, but may return views of them. For bad data it raises one of `KERNEL_ERRORS`.
    """

    infer: Callable[..., Any]
    kernel: Callable[..., Any]
    elementwise: bool


@frozen(eq=False, getstate_setstate=False)
class Composite(Operator):
    """`expand(b, *operands, **attributes)` gives the result or a tuple of them.

    It also receives `outputs`, the node's number of outputs, if it has a parameter of that name.
    """

    expand: Callable[..., Any]
    counts_outputs: bool


class Control(Operator):
    """A lowered form of control flow: see `graph.primitives.control`."""


class Opaque(Operator):
    """Stays as it is, whatever is known of its operands: a Python function, or a control edge."""


KERNEL_ERRORS = (ArithmeticError, IndexError, MemoryError, ValueError)
CASE, LOOP = Control("case", effect=False), Control("loop", effect=False)
PYTHON, AFTER = Opaque("python", effect=True), Opaque("after", effect=False)
_defined: dict[str, Operator] = {op.name: op for op in (CASE, LOOP, PYTHON, AFTER)}


def _register(definition: Operator) -> None:
    if _defined.setdefault(definition.name, definition) is not definition:
        raise ValueError(f"operator {definition.name} is defined twice")


def primitive(
    name: str, infer: Callable[..., Any], *, elementwise: bool = False, effect: bool = False
) -> Callable[[Function], Function]:
    def declare(kernel: Function) -> Function:
        _register(Primitive(name, effect, infer, kernel, elementwise))
        return kernel

    return declare


def composite(name: str, *, effect: bool = False) -> Callable[[Function], Function]:
    def declare(expand: Function) -> Function:
        _register(Composite(name, effect, expand, "outputs" in inspect.signature(expand).parameters))
        return expand

    return declare


def is_defined(name: str) -> bool:
    """Whether one of the modules imported so far defines the operator."""
    return name in _defined


@cache
def operators() -> dict[str, Operator]:
    """Every defined operator, by name."""
    import_module("graph.primitives")
    import_module("graph.ops")
    return _defined


def operator(name: str) -> Operator:
    return operators().get(name) or Operator(name, effect=True)


def operator_type(name: str) -> str:
    """What options call an operator. A `GraphBuilder` records `x + y` as the primitive "add", of type Add."""
    return name if "::" in name else name[:1].upper() + name[1:]
