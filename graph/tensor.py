"""The values of a `GraphBuilder`, with operators, indexing and methods as in NumPy.

The graph that they record is lowered again under other types, so nothing here writes a symbolic
size into a node: a size that is not literal is read from its tensor when the graph runs.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from graph.dims import INT64_MAX, INT64_MIN
from graph.errors import ShapeError
from graph.types import BOOL, FLOAT32, INT64, DType, TensorType, is_float
from graph.var import Var

Axes = int | Sequence[int] | None


def dtype_of(item: Any) -> DType | None:
    return getattr(item.type, "dtype", None) if isinstance(item, Var) else None


def common_dtype(operands: Sequence[Any]) -> DType | None:
    """As in PyTorch: floats win over integers, and tensors over constants of the same kind."""
    dtypes = [dtype_of(item) for item in operands if isinstance(item, Var)]
    known = [dtype for dtype in dtypes if dtype is not None]
    if not known or len(known) < len(dtypes):
        return None
    result: DType = np.result_type(*([dtype for dtype in known if is_float(dtype)] or known))
    for data in (np.asarray(item) for item in operands if item is not None and not isinstance(item, Var)):
        if is_float(result) or result.kind in "cO":
            break
        if is_float(data.dtype):
            result = FLOAT32
        elif (result == BOOL and data.dtype != BOOL) or not np.array_equal(data.astype(result), data):
            result = np.promote_types(result, data.dtype)
    return result


def _listed(arguments: tuple[Any, ...]) -> Any:
    """Takes `f(2, 3)`, `f((2, 3))` and `f(vector)` alike."""
    only = arguments[0] if len(arguments) == 1 else None
    if isinstance(only, Var):
        is_scalar = isinstance(only.type, TensorType) and not only.type.shape
        return [only] if is_scalar else only
    return list(only if isinstance(only, tuple | list | range) else arguments)


class Tensor(Var):
    """A value in a graph that is being written. It may also be a sequence or an optional."""

    __slots__ = ()

    def _op(self, op: str, /, *operands: Any, **attributes: Any) -> Tensor:
        result: Tensor = self.builder.apply(op, *operands, **attributes)
        return result

    def apply(self, op: str, /, *operands: Any, **attributes: Any) -> Tensor:
        """What Python's operators call. Their operands are first given one dtype."""
        dtype = common_dtype(operands)
        if op == "div" and dtype is not None and dtype.kind in "iub":
            dtype = FLOAT32
        if dtype is not None:
            operands = tuple(
                item.astype(dtype) if isinstance(item, Var) else np.asarray(item, dtype) for item in operands
            )
        else:  # only the run knows the dtype that a constant must take
            operands = tuple(
                item if isinstance(item, Var) else self._op("CastLike", np.asarray(item), self)
                for item in operands
            )
        return self._op(op, *operands, **attributes)

    def __floordiv__(self, other: Any) -> Tensor:
        return self._floor_divide(self, other)

    def __rfloordiv__(self, other: Any) -> Tensor:
        return self._floor_divide(other, self)

    def _floor_divide(self, a: Any, b: Any) -> Tensor:
        rest = a % b
        a, b = (self._op("CastLike", x if isinstance(x, Var) else np.asarray(x), rest) for x in (a, b))
        if (dtype := dtype_of(rest)) is None or not is_float(dtype):
            return self._op("Div", a - rest, b)
        # The remainder toward zero stays finite beside an infinite divisor.
        rest = self._op("Mod", a, b, fmod=1)
        below = ((rest != 0) & ((rest < 0) ^ (b < 0))).astype(dtype)
        return self._op("Where", b == 0, a / b, self._op("Round", (a - rest) / b) - below)

    @property
    def rank(self) -> int:
        return len(self.tensor_type.shape)

    @property
    def ndim(self) -> int:
        return self.rank

    @property
    def shape(self) -> tuple[Any, ...]:
        """An int for each fixed axis, and an int64 scalar for each other."""
        return tuple(
            size if isinstance(size, int) else self._op("Shape", self)[axis]
            for axis, size in enumerate(self.tensor_type.shape)
        )

    @property
    def size(self) -> Any:
        sizes = [size for size in getattr(self.type, "shape", [None]) if isinstance(size, int)]
        is_fixed = isinstance(self.type, TensorType) and len(sizes) == self.rank
        return int(np.prod(sizes)) if is_fixed else self._op("Size", self)

    @property
    def T(self) -> Tensor:
        return self._op("Transpose", self)

    def astype(self, dtype: DTypeLike) -> Tensor:
        wanted, own = np.dtype(dtype), dtype_of(self)
        return self if own is not None and own == wanted else self._op("Cast", self, to=wanted)

    def reshape(self, *shape: Any) -> Tensor:
        return self._op("Reshape", self, _listed(shape), allowzero=1)

    def expand(self, *shape: Any) -> Tensor:
        return self._op("Expand", self, _listed(shape))

    def transpose(self, *perm: Any) -> Tensor:
        axes = _listed(perm)
        return self._op("Transpose", self, perm=tuple(axis % len(axes) for axis in axes)) if axes else self.T

    def _reduce(self, op: str, axis: Axes, keepdims: bool) -> Tensor:
        dtype = dtype_of(self)
        is_narrow = dtype is not None and dtype.kind in "iub" and dtype.itemsize < INT64.itemsize
        x = self.astype(INT64) if is_narrow and op in ("ReduceSum", "ReduceProd") else self
        axes = None if axis is None else _listed((axis,))
        return self._op(op, x, axes, keepdims=int(keepdims), noop_with_empty_axes=int(axis is not None))

    def sum(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        return self._reduce("ReduceSum", axis, keepdims)

    def prod(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        return self._reduce("ReduceProd", axis, keepdims)

    def max(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        return self._reduce("ReduceMax", axis, keepdims)

    def min(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        return self._reduce("ReduceMin", axis, keepdims)

    def mean(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        dtype = common_dtype([self, 0.5])
        return (self if dtype is None else self.astype(dtype))._reduce("ReduceMean", axis, keepdims)

    def any(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        return self.astype(BOOL).max(axis, keepdims=keepdims)

    def all(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        return self.astype(BOOL).min(axis, keepdims=keepdims)

    def _position(self, op: str, axis: int | None, keepdims: bool) -> Tensor:
        if axis is not None:
            return self._op(op, self, axis=axis, keepdims=int(keepdims))
        position = self._op(op, self.reshape(-1), axis=0, keepdims=0)
        return position.reshape([1] * self.rank) if keepdims else position

    def argmax(self, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
        return self._position("ArgMax", axis, keepdims)

    def argmin(self, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
        return self._position("ArgMin", axis, keepdims)

    def __iter__(self) -> Iterator[Tensor]:
        if not self.rank or not isinstance(length := self.tensor_type.shape[0], int):
            raise TypeError(f"cannot iterate over {self.type} in Python: use GraphBuilder.scan")
        return (self[k] for k in range(length))

    def __getitem__(self, index: Any) -> Tensor:
        """Integers, slices, None, an ellipsis, and one array of positions or one mask."""
        if hasattr(self.type, "ranks"):
            return self._op("SequenceAt", self, index)
        items = list(index) if isinstance(index, tuple) else [index]
        ellipses = [k for k, item in enumerate(items) if item is Ellipsis]
        if len(ellipses) > 1 or sum(_rank_of(item) > 0 for item in items) > 1:
            raise ShapeError("an index takes one ellipsis and one array at most: for more, use op.GatherND")
        if (
            isinstance(self.type, TensorType)
            and sum(i is not None for i in items) - len(ellipses) > self.rank
        ):
            raise ShapeError(f"too many indices for {self.type}")
        split = ellipses[0] if ellipses else len(items)
        front, back = items[:split], items[split + 1 :]
        # Each side is applied from the ellipsis outward, so that no step moves the axis of a later one.
        x = self
        for k, item in reversed(list(enumerate(front))):
            x = x._index(sum(other is not None for other in front[:k]), item)
        for k, item in enumerate(back):
            x = x._index(-1 - sum(other is not None for other in back[k + 1 :]), item)
        return x

    def _index(self, axis: int, item: Any) -> Tensor:
        if item is None:
            return self._op("Unsqueeze", self, [axis])
        if isinstance(item, slice):
            if item.start is None and item.stop is None and item.step is None:
                return self
            if not isinstance(step := 1 if item.step is None else item.step, int) or step == 0:
                raise ShapeError("the step of a slice must be a Python integer other than 0")
            first, last = (0, INT64_MAX) if step > 0 else (-1, INT64_MIN)
            start, stop = (
                first if item.start is None else item.start,
                last if item.stop is None else item.stop,
            )
            if step < 0 and (isinstance(start, Var) or start < -1):
                # From before the first element NumPy gives nothing, where ONNX starts at the first.
                stop = self._op("Where", self._length(axis) + start < 0, 0, stop)
            return self._op("Slice", self, [start], [stop], [axis], [step])
        item = item if isinstance(item, Var) else np.asarray(item)
        if (dtype_of(item) if isinstance(item, Var) else item.dtype) != BOOL:
            return self._op("Gather", self, item, axis=axis)
        # Compress takes a mask of any length, so a reshape checks that.
        if _rank_of(item) == 1:
            return self._op(
                "Compress", self, self._op("Reshape", item, [self._length(axis)], allowzero=1), axis=axis
            )
        if _rank_of(item) != self.rank:
            raise ShapeError(f"a mask for {self.type} must have one axis, or all of them")
        # Joining it to nothing of this shape checks every axis.
        checked = self._op("Concat", self[None][:0].astype(BOOL), item[None], axis=0)
        return self._op("Compress", self, self._op("Reshape", checked, [self.size], allowzero=1))

    def _length(self, axis: int) -> Tensor:
        return self._op("Shape", self)[axis]


def _rank_of(item: Any) -> int:
    if isinstance(item, Var):
        return len(getattr(item.type, "shape", ()))
    return np.ndim(item) if isinstance(item, np.ndarray | list) else 0
