"""Sequences, which run as Python lists that share their tensors, and optionals.

A sequence whose items are known while tracing dissolves into those items. A present optional is
simply its content, and an absent one is None.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from graph.allowance import ARRAY_OBJECT, admit
from graph.dtypes import dtype_of
from graph.errors import ShapeError
from graph.ir import Constant, Graph
from graph.ops.common import pick, size_of, take
from graph.primitives.control import trace_loop
from graph.primitives.elementwise import shared_dtype
from graph.registry import composite, primitive
from graph.rewrites import producer
from graph.tracer import Tracer
from graph.types import BOOL, INT64, Array, OptionalType, SequenceType, TensorType, Type, UnknownType
from graph.var import Var

# A split into more parts than this stays one node.
MAX_TRACED_ITEMS = 64


def _type(sequence: Var) -> SequenceType:
    if not isinstance(sequence.type, SequenceType):
        raise ShapeError(f"expected a sequence, not {sequence.type}")
    return sequence.type


def _items(b: Tracer, sequence: Var) -> list[Var] | None:
    """The items, if tracing can tell them. An eager tracer has no use for them."""
    _type(sequence)
    if b.draw is None and sequence.known is not None:
        return [b.constant(item) for item in sequence.known]
    made = producer(sequence, "sequence_of")
    return made[1] if made else None


def _position(position: Any, length: int, *, past_end: bool = False) -> int:
    index = int(np.asarray(position).item())
    if not -length <= index < length + past_end:
        raise IndexError(f"position {index} is out of range for a sequence of {length}")
    return index + length if index < 0 else index


def _item_type(b: Tracer, sequence: Var, new_axes: int = 0) -> Type:
    type_ = _type(sequence)
    if type_.ranks is None or len(type_.ranks) != 1:
        return UnknownType(type_.dtype)
    return TensorType(type_.dtype, [b.fresh() for _ in range(min(type_.ranks) + new_axes)])


@primitive("sequence_of", lambda b, *xs: SequenceType(shared_dtype(*xs), frozenset(x.rank for x in xs)))
def sequence_of(*items: Array) -> list[Array]:
    return list(items)


def inserted_type(b: Tracer, sequence: Var, item: Var, position: Var | None) -> SequenceType:
    type_ = _type(sequence)
    if type_.ranks and type_.dtype != item.dtype:
        raise ShapeError(f"cannot put {item.dtype.name} into a {type_}")
    return SequenceType(item.dtype, None if type_.ranks is None else type_.ranks | {item.rank})


@primitive("insert_item", inserted_type)
def insert_item(items: list[Any], item: Any, position: Array | None) -> list[Any]:
    index = len(items) if position is None else _position(position, len(items), past_end=True)
    return [*items[:index], item, *items[index:]]


@primitive("erase_item", lambda b, sequence, position: _type(sequence))
def erase_item(items: list[Any], position: Array) -> list[Any]:
    index = _position(position, len(items))
    return items[:index] + items[index + 1 :]


@primitive("item_at", lambda b, sequence, position: _item_type(b, sequence))
def item_at(items: list[Any], position: Array) -> Any:
    return items[_position(position, len(items))]


@primitive("count_items", lambda b, sequence: TensorType(INT64, (), (b.fresh(),)))
def count_items(items: list[Array]) -> Array:
    return np.array(len(items), INT64)


@primitive("join_items", lambda b, sequence, *, axis, new_axis: _item_type(b, sequence, new_axis))
def join_items(items: list[Array], *, axis: int, new_axis: bool) -> Array:
    admit(sum(item.nbytes for item in items))
    return np.stack(items, axis) if new_axis else np.concatenate(items, axis)


def split_type(b: Tracer, x: Var, split: Var, *, axis: int, keep: bool) -> SequenceType:
    return SequenceType(x.dtype, frozenset([x.rank - (not keep)]))


def _part_sizes(split: Array, size: int) -> list[int]:
    if not split.ndim and split > 0:
        admit(size // int(split) * ARRAY_OBJECT)
        return [min(int(split), size - start) for start in range(0, size, int(split))]
    admit(split.size * ARRAY_OBJECT)
    if not split.ndim or split.sum(dtype=object) != size or (split < 0).any():
        raise ValueError(f"cannot split an axis of size {size} by {split.tolist()}")
    return [int(part) for part in split]


@primitive("split_into_items", split_type)
def split_into_items(x: Array, split: Array, *, axis: int, keep: bool) -> list[Array]:
    parts = np.split(x, list(accumulate(_part_sizes(split, x.shape[axis]))), axis)[:-1]
    return parts if keep else [part.squeeze(axis) for part in parts]


@composite("SequenceEmpty")
def sequence_empty(b: Tracer, *, dtype: Any = 1) -> Var:
    return Var(b, Constant("", SequenceType(dtype_of(dtype), frozenset()), []))


@composite("SequenceConstruct")
def sequence_construct(b: Tracer, *items: Var) -> Var:
    return b.op.sequence_of(*items)


@composite("SequenceInsert")
def sequence_insert(b: Tracer, sequence: Var, item: Var, position: Var | None = None) -> Var:
    items = _items(b, sequence)
    if items is None or (position is not None and position.known is None):
        return b.op.insert_item(sequence, item, position)
    return b.op.sequence_of(*insert_item(items, item, None if position is None else position.known))


@composite("SequenceErase")
def sequence_erase(b: Tracer, sequence: Var, position: Var | None = None) -> Var:
    items, position = _items(b, sequence), b.constant(-1) if position is None else position
    if items is None or len(items) < 2 or position.known is None:
        return b.op.erase_item(sequence, position)
    return b.op.sequence_of(*erase_item(items, position.known))


@composite("SequenceAt")
def sequence_at(b: Tracer, sequence: Var, position: Var) -> Var:
    items = _items(b, sequence)
    if not items or position.known is None:
        return b.op.item_at(sequence, position)
    return items[_position(position.known, len(items))]


@composite("SequenceLength")
def sequence_length(b: Tracer, sequence: Var) -> Var:
    items = _items(b, sequence)
    return b.op.count_items(sequence) if items is None else b.tensor_of(len(items))


@composite("SplitToSequence")
def split_to_sequence(
    b: Tracer, x: Var, split: Var | None = None, *, axis: int = 0, keepdims: int = 1
) -> Var:
    axis, keep = x.axis(axis), split is not None or bool(keepdims)
    split, size = b.constant(1) if split is None else split, x.shape[axis]
    sizes = _part_sizes(split.known, size) if isinstance(size, int) and split.known is not None else []
    if not 0 < len(sizes) <= MAX_TRACED_ITEMS:
        return b.op.split_into_items(x, split, axis=axis, keep=keep)
    spans = zip(accumulate(sizes, initial=0), sizes, strict=False)
    return b.op.sequence_of(*(take(x, axis, at, n) if keep else pick(x, axis, at) for at, n in spans))


@composite("ConcatFromSequence")
def concat_from_sequence(b: Tracer, sequence: Var, *, axis: int, new_axis: int = 0) -> Var:
    items = _items(b, sequence)
    if not items:
        return b.op.join_items(sequence, axis=axis, new_axis=bool(new_axis))
    if new_axis:
        items = [b.op.Unsqueeze(item, (axis,)) for item in items]
    return b.op.concat(*items, axis=items[0].axis(axis))


@composite("SequenceMap")
def sequence_map(b: Tracer, *operands: Var, body: Graph, captures: int = 0) -> list[Var]:
    own = len(operands) - captures
    mapped = [k for k in range(own) if isinstance(operands[k].type, SequenceType)]
    length = size_of(b, sequence_length(b, operands[0]))
    for k in mapped[1:]:
        b.same(length, size_of(b, sequence_length(b, operands[k])), "the sequences have lengths {} and {}")

    def step(i: Var, done: Sequence[Var]) -> list[Var]:
        arguments = [b.op.SequenceAt(x, i) if k in mapped else x for k, x in enumerate(operands)]
        results = b.inline(body, arguments, "body of SequenceMap")
        return [b.constant(True), *(b.op.SequenceInsert(*pair) for pair in zip(done, results, strict=True))]

    empty = [sequence_empty(b) for _ in body.outputs]
    return empty if length == 0 else trace_loop(b, b.tensor_of(length), b.constant(True), empty, step)


@primitive("is_present", lambda b, optional: TensorType(BOOL, ()))
def is_present(content: Any) -> Array:
    return np.array(content is not None)


def content_type(b: Tracer, optional: Var) -> Type:
    assert isinstance(optional.type, OptionalType)
    content = optional.type.content
    if isinstance(content, TensorType):
        return TensorType(content.dtype, [b.fresh() for _ in content.shape])
    return content


@primitive("content_of", content_type)
def content_of(content: Any) -> Any:
    if content is None:
        raise ValueError("the optional is empty")
    return content


@composite("Optional")
def optional(b: Tracer, x: Var | None = None, *, type: Type | None = None) -> Var:
    return Var(b, Constant("", OptionalType(type or UnknownType()), None)) if x is None else x


@composite("OptionalHasElement")
def optional_has_element(b: Tracer, x: Var | None = None) -> Var:
    if x is not None and isinstance(x.type, OptionalType):
        return b.op.is_present(x)
    return b.constant(x is not None)


@composite("OptionalGetElement")
def optional_get_element(b: Tracer, x: Var) -> Var:
    return b.op.content_of(x) if isinstance(x.type, OptionalType) else x
