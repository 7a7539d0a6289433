"""Rewrites a lowered graph so that each rank holds a share of the weights of its large matrix products.

A product is cut by *columns*, which leaves its result split along the last axis. The split follows the
result through whatever works on each share alone, such as an activation or attention heads. A product
that then reads it is cut by *rows*, and an AllReduce adds up the parts. Where a split value would reach
anything else, the product that it came from is gathered at once instead.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from attrs import evolve

from graph import dims
from graph.dims import Shape
from graph.groups import ALL_GATHER, ALL_REDUCE
from graph.ir import Constant, Graph, Node, Origin, Result, Value
from graph.registry import Primitive, operator
from graph.types import TensorType

# With fewer weights, a product takes less time than a collective.
MIN_WEIGHTS = 1 << 16
_PRODUCTS = ("matmul", "matmul_integer")


class _Split(NamedTuple):
    axis: int
    sources: frozenset[Node]  # the products whose columns it comes from


class _Cut(NamedTuple):
    """The axis along which each operand, and the result, is split. None is for one that is whole."""

    operands: Sequence[int | None]
    result: int | None


def shard(graph: Graph, rank: int, ranks: int) -> int:
    """Changes the graph and its subgraphs in place, and gives the number of products that it cut."""
    count = sum(shard(sub, rank, ranks) for node in graph.nodes for sub in node.subgraphs if sub.lowered)
    gathered: set[Node] = set()
    while (cuts := _choose(graph, ranks, gathered)) is None:
        pass
    count += sum(_is_large(node) for node in {*cuts, *gathered})
    graph.nodes = _Rewriter(rank, ranks).rewritten(graph.nodes, cuts, gathered - cuts.keys())
    return count


def _type(value: Value | None) -> TensorType:
    assert value is not None and isinstance(value.type, TensorType)
    return value.type


def _weights(node: Node) -> Any:
    return getattr(node.inputs[1], "data", None)


def _is_large(node: Node) -> bool:
    weights = _weights(node) if node.op in _PRODUCTS and _has_known_types(node) else None
    return weights is not None and weights.ndim == 2 and weights.size >= MIN_WEIGHTS


def _has_known_types(node: Node) -> bool:
    return all(isinstance(getattr(v, "type", None), TensorType) for v in (*node.inputs, *node.outputs))


def _choose(graph: Graph, ranks: int, gathered: set[Node]) -> dict[Node, _Cut] | None:
    """None if more products turned out to need gathering, which changes what follows them."""
    splits: dict[Value | None, _Split] = {}
    cuts, stuck = {}, set[Node]()
    for node in graph.nodes:
        given = [splits[value].axis if value in splits else None for value in node.inputs]
        sources = frozenset[Node]().union(*(splits[v].sources for v in node.inputs if v in splits))
        cut = _follow(node, given, ranks) if sources else None
        if cut is None:
            stuck |= sources
            if _is_large(node) and node not in gathered and not _weights(node).shape[1] % ranks:
                cut, sources = _Cut((None, 1), len(_type(node.outputs[0]).shape) - 1), frozenset([node])
        if cut is not None:
            cuts[node] = cut
            if cut.result is not None:
                splits[node.outputs[0]] = _Split(cut.result, sources)
    stuck.update(*(splits[value].sources for value in graph.outputs if value in splits))
    gathered |= stuck
    return None if stuck else cuts


def _follow(node: Node, given: Sequence[int | None], ranks: int) -> _Cut | None:
    """How a node works on the shares of its split operands, if it can."""
    if not isinstance(node.callee, Primitive) or node.binds or not _has_known_types(node):
        return None
    position, axis = next((k, axis) for k, axis in enumerate(given) if axis is not None)
    shapes = [_type(value).shape for value in node.inputs]
    shape, result = shapes[position], _type(node.outputs[0]).shape
    is_product = node.op in _PRODUCTS
    if _is_large(node) and axis == len(shape) - 1:
        return _Cut((axis, 0), None)
    if node.callee.elementwise or (is_product and axis < len(shape) - 2):
        back = axis - len(shape)
        axes = [len(s) + back if len(s) >= -back and s[back] != 1 else None for s in shapes]
        fits = all(old in (None, new) for old, new in zip(given, axes, strict=True))
        return _Cut(axes, len(result) + back) if fits else None
    moved = None
    if node.op == "transpose":
        moved = node.attributes["perm"].index(axis)
    elif node.op == "reshape":
        moved = _after_reshape(shape[:axis], result, ranks)
    elif node.op == "reduce" and axis not in node.attributes["axes"]:
        moved = axis
    return None if moved is None else _Cut((axis,), moved)


def _after_reshape(leading: Shape, shape: Shape, ranks: int) -> int | None:
    """The axis that has as many elements before it, and divides, and so has the same shares."""
    for axis, size in enumerate(shape):
        divides = isinstance(size, int) and size > 0 and not size % ranks
        if divides and dims.product(shape[:axis]) == dims.product(leading):
            return axis
    return None


def _resized(type_: TensorType, axis: int, size: Any) -> TensorType:
    shape = list(type_.shape)
    shape[axis] = size
    return TensorType(type_.dtype, shape)


class _Rewriter:
    def __init__(self, rank: int, ranks: int) -> None:
        self.rank, self.ranks = rank, ranks
        self.nodes: list[Node] = []
        self.origin = Origin()
        self.shares: dict[tuple[Value, int], Value] = {}

    def rewritten(self, nodes: Sequence[Node], cuts: dict[Node, _Cut], gathered: set[Node]) -> list[Node]:
        siblings = defaultdict(list)
        for node in nodes:
            if node in gathered:
                siblings[node.inputs[0]].append(node)
        for node in nodes:
            self.origin = node.origin
            if node in cuts:
                self._cut(node, cuts[node])
            elif node not in gathered:
                self.nodes.append(node)
            elif node.inputs[0] in siblings:
                self._gather(siblings.pop(node.inputs[0]))
        return self.nodes

    def _emit(self, op: str, inputs: Sequence[Any], type_: TensorType, **attributes: Any) -> Result:
        node = Node(operator(op), tuple(inputs), attributes, self.origin)
        node.outputs = (Result("", type_, node),)
        self.nodes.append(node)
        return node.outputs[0]

    def _become(self, node: Node, op: str, operand: Value, **attributes: Any) -> None:
        """Keeps the node's result, and so its readers."""
        node.callee, node.inputs, node.attributes = operator(op), (operand,), attributes
        self.nodes.append(node)

    def _slice(self, value: Value, axis: int, start: Any, size: Any) -> Result:
        type_ = _resized(_type(value), axis, size)
        starts = [0] * len(type_.shape)
        starts[axis] = start
        steps = (1,) * len(starts)
        return self._emit("slice", [value], type_, starts=tuple(starts), steps=steps, sizes=type_.shape)

    def _share(self, value: Any, axis: int) -> Value:
        if (value, axis) not in self.shares:
            if isinstance(value, Constant):
                share: Value = Constant.of(np.split(value.data, self.ranks, axis)[self.rank].copy())
            else:
                size = _type(value).shape[axis] // self.ranks
                share = self._slice(value, axis, self.rank * size, size)
            self.shares[value, axis] = share
        return self.shares[value, axis]

    def _cut(self, node: Node, cut: _Cut) -> None:
        (result,) = node.outputs
        pairs = zip(node.inputs, cut.operands, strict=True)
        node.inputs = tuple(value if axis is None else self._share(value, axis) for value, axis in pairs)
        if cut.result is None:
            return self._become(node, ALL_REDUCE, self._emit(node.op, node.inputs, _type(result)))
        result.type = _resized(_type(result), cut.result, _type(result).shape[cut.result] // self.ranks)
        self.shares[result, cut.result] = result
        if node.op == "reshape":
            node.attributes = {"shape": result.type.shape}
        self.nodes.append(node)

    def _gather(self, products: Sequence[Node]) -> None:
        """Products of one operand, as queries, keys and values are, take a single collective."""
        first = products[0]
        shares = [np.split(_weights(node), self.ranks, 1)[self.rank] for node in products]
        weights = Constant.of(np.concatenate(shares, 1))
        *leading, width = (type_ := _resized(_type(first.outputs[0]), -1, weights.data.shape[1])).shape
        part = self._emit(first.op, [first.inputs[0], weights], type_)
        whole = _resized(type_, -1, self.ranks * width)
        if len(products) == 1:
            return self._become(first, ALL_GATHER, part, axis=-1, ranks=self.ranks)
        joined = self._emit(ALL_GATHER, [part], whole, axis=-1, ranks=self.ranks)
        shape = (*leading, self.ranks, width)
        by_rank, start = self._emit("reshape", [joined], evolve(whole, shape=shape), shape=shape), 0
        for node, share in zip(products, shares, strict=True):
            columns = self._slice(by_rank, -1, start, share.shape[1])
            self._become(node, "reshape", columns, shape=_type(node.outputs[0]).shape)
            start += share.shape[1]
