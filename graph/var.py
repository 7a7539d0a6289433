"""The handle through which Python code writes a graph, with operators as in NumPy."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np
from attrs import define
from numpy.typing import DTypeLike

from graph.dims import Dim, Shape, product
from graph.errors import ShapeError
from graph.ir import Constant, Value
from graph.types import FLOAT32, DType, TensorType, Type, is_narrow


class Emitter:
    """Appends nodes to a graph. `b.op.Conv(x, w, group=2)` is `b.apply("Conv", x, w, group=2)`."""

    def apply(self, op: str, /, *operands: Any, outputs: int = 1, **attributes: Any) -> Any:
        """Gives a `Var`, or a tuple of them from an operator with several results."""
        raise NotImplementedError

    @property
    def op(self) -> _Operators:
        return _Operators(self)


@define
class _Operators:
    emitter: Emitter

    def __getattr__(self, name: str) -> Callable[..., Var]:
        return partial(self.emitter.apply, name)


def _binary(op: str, *, swap: bool = False) -> Callable[[Var, Any], Var]:
    return lambda self, other: self.apply(op, other, self) if swap else self.apply(op, self, other)


@define(eq=False, repr=False)
class Var:
    """A value, with the builder that its operators append to. A Python number takes its dtype.

    A narrow float that was computed in float32 keeps that result as `unrounded`, for more arithmetic.
    """

    builder: Emitter
    value: Value
    unrounded: Var | None = None

    __array_ufunc__ = None  # makes `array + var` call `__radd__`

    @property
    def type(self) -> Type:
        return self.value.type

    @property
    def tensor_type(self) -> TensorType:
        if not isinstance(self.type, TensorType):
            raise ShapeError(f"expected a tensor of known rank, not {self.type}")
        return self.type

    @property
    def dtype(self) -> DType:
        return self.tensor_type.dtype

    @property
    def shape(self) -> Shape:
        return self.tensor_type.shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return product(self.shape)

    @property
    def known(self) -> Any:
        """The data of a constant, and otherwise None."""
        return self.value.data if isinstance(self.value, Constant) else None

    def axis(self, axis: int) -> int:
        """Checks an axis, and counts it from the front."""
        if not -self.rank <= axis < self.rank:
            raise ShapeError(f"axis {axis} is out of range for rank {self.rank}")
        return axis % self.rank

    def apply(self, op: str, /, *operands: Any, **attributes: Any) -> Var:
        result: Var = self.builder.apply(op, *operands, **attributes)
        return result

    def astype(self, dtype: DTypeLike) -> Var:
        return self.apply("cast", self, dtype=np.dtype(dtype))

    def widened(self) -> Var:
        """As float32 if it is a narrower float, and otherwise as it is."""
        if self.unrounded is not None:
            return self.unrounded
        return self.astype(FLOAT32) if is_narrow(self.type) else self

    def narrowed(self, dtype: DType) -> Var:
        """Undoes `widened`."""
        rounded = self.astype(dtype)
        return (
            Var(self.builder, rounded.value, self)
            if is_narrow(rounded.type) and self.dtype == FLOAT32
            else rounded
        )

    def reshape(self, shape: Sequence[Dim]) -> Var:
        return self.apply("reshape", self, shape=tuple(shape))

    def transpose(self, perm: Sequence[int]) -> Var:
        return self.apply("transpose", self, perm=tuple(perm))

    def expand(self, shape: Sequence[Dim]) -> Var:
        return self.apply("expand", self, shape=tuple(shape))

    __add__, __radd__ = _binary("add"), _binary("add", swap=True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", swap=True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", swap=True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", swap=True)
    __mod__, __rmod__ = _binary("mod"), _binary("mod", swap=True)
    __pow__, __rpow__ = _binary("pow"), _binary("pow", swap=True)
    __and__, __rand__ = _binary("and"), _binary("and", swap=True)
    __or__, __ror__ = _binary("or"), _binary("or", swap=True)
    __xor__, __rxor__ = _binary("xor"), _binary("xor", swap=True)
    __lshift__, __rshift__ = _binary("shift_left"), _binary("shift_right")
    __matmul__, __rmatmul__ = _binary("MatMul"), _binary("MatMul", swap=True)
    __lt__, __gt__ = _binary("less"), _binary("less", swap=True)
    __le__, __ge__ = _binary("less_equal"), _binary("less_equal", swap=True)

    def __eq__(self, other: object) -> Var:  # type: ignore[override]
        return self.apply("equal", self, other)

    def __ne__(self, other: object) -> Var:  # type: ignore[override]
        return ~(self == other)

    __hash__ = object.__hash__

    def __neg__(self) -> Var:
        return self.apply("neg", self)

    def __abs__(self) -> Var:
        return self.apply("abs", self)

    def __invert__(self) -> Var:
        return self.apply("not", self)

    def __bool__(self) -> NoReturn:
        raise TypeError("a graph value has no truth until the graph runs: branch with GraphBuilder.cond")

    def __repr__(self) -> str:
        return f"Var({self.value.name!r}: {self.type})"
