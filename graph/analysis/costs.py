"""The arithmetic and the memory of lowered nodes, as dimensions.

A multiply-add counts as two operations. Any other arithmetic counts as one for each element, however
hard the function is, and moving or converting data counts as none.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Iterable

from graph import dims
from graph.dims import INT64_MAX, Dim, Shape, Symbol
from graph.ir import Constant, Graph, Node, Value
from graph.registry import CASE, LOOP, Primitive
from graph.types import TensorType, Type

_CONVERSIONS = frozenset({"cast", "bitcast"})
_VIEWS = frozenset({"reshape", "transpose", "expand", "slice", "bitcast", "bind"})


def _shape(value: Value | None) -> Shape:
    return value.type.shape if value is not None and isinstance(value.type, TensorType) else (0,)


def bytes_of(type_: Type) -> Dim:
    """0 for anything but a tensor of known rank."""
    return dims.product(type_.shape) * type_.dtype.itemsize if isinstance(type_, TensorType) else 0


def multiply_adds(node: Node) -> Dim:
    """Those of a matrix product or a convolution."""
    if node.op in ("matmul", "matmul_integer", "matmul_coded"):
        return dims.product(_shape(node.outputs[0])) * _shape(node.inputs[0])[-1]
    if node.op == "conv":
        return dims.product(_shape(node.outputs[0]) + _shape(node.inputs[1])[1:])
    return 0


def flops(node: Node) -> Dim:
    """The node's own operations, without those of its subgraphs."""
    if isinstance(node.callee, Primitive) and node.callee.elementwise and node.op not in _CONVERSIONS:
        return dims.product(_shape(node.outputs[0]))
    if node.op in ("reduce", "accumulate"):
        return dims.product(_shape(node.inputs[0]))
    if node.op == "pool":
        return dims.product((*_shape(node.outputs[0]), *node.attributes["window"]))
    return 2 * multiply_adds(node)


def add_up(amounts: Iterable[Dim]) -> Dim:
    total: Dim = 0
    for amount, repeats in Counter(amounts).items():  # adding polynomials is slow
        total += amount * repeats
    return total


def trips(loop: Node) -> Dim:
    """How often a loop runs: its limit if nothing stops it sooner, or else a symbol named after it."""
    limit, go = loop.inputs[:2]
    assert limit is not None
    flags = go, loop.attributes["body"].outputs[0]
    known = (int(limit.data),) if isinstance(limit, Constant) else getattr(limit.type, "elements", None)
    if known and known[0] != INT64_MAX and all(isinstance(flag, Constant) and flag.data for flag in flags):
        return dims.maximum(known[0], 0)
    return Symbol(f"trips({loop.origin.name})")


def total(graph: Graph, count: Callable[[Node], Dim]) -> Dim:
    """The count for one run of a graph, which takes the dearest of its branches."""

    def whole(node: Node) -> Dim:
        if node.callee is CASE:
            return dims.maximum(*(total(branch, count) for branch in node.subgraphs))
        return trips(node) * total(node.attributes["body"], count) if node.callee is LOOP else count(node)

    return add_up(map(whole, graph.nodes))


def peak_bytes(graph: Graph, stored: Container[Value] | None = None) -> Dim:
    """The most that the results of the nodes, or just the `stored` ones, hold at once. Views share memory."""
    owners: dict[Value | None, Value] = {}
    last_use: dict[Value, int] = {}
    for position, node in enumerate(graph.nodes):
        last_use.update((owners[value], position) for value in node.inputs if value in owners)
        if node.op in _VIEWS and node.inputs[0] in owners:
            owners[node.outputs[0]] = owners[node.inputs[0]]
        elif node.op not in _VIEWS or stored is not None:
            for result in node.outputs:
                if stored is None or result in stored:
                    owners[result], last_use[result] = result, position
    last_use.update((owners[value], len(graph.nodes)) for value in graph.outputs if value in owners)
    freed: dict[int, Dim] = {}
    for value, position in last_use.items():
        freed[position] = freed.get(position, 0) + bytes_of(value.type)
    held: Dim = 0
    peaks: set[Dim] = set()
    for position, node in enumerate(graph.nodes):
        inner = [peak_bytes(body, stored) for body in node.subgraphs if body.lowered]
        peaks.update(held + amount for amount in inner)
        held += add_up(bytes_of(value.type) for value in node.outputs if value in last_use)
        if position in freed:
            peaks.add(held)
            held -= freed[position]
    return largest({held, *peaks})


def largest(amounts: Iterable[Dim]) -> Dim:
    """The maximum of amounts whose every factor is a size.

    Comparing coefficients is far quicker than a proof, and leaves few for `dims.maximum` to compare.
    """

    def covers(a: dict[object, int], b: dict[object, int]) -> bool:
        return all(a.get(term, 0) >= b.get(term, 0) for term in a.keys() | b.keys())

    kept: dict[Dim, dict[object, int]] = {}
    for amount in amounts:
        terms: dict[object, int] = dict(dims.terms_of(amount))
        if not any(covers(other, terms) for other in kept.values()):
            kept = {dim: other for dim, other in kept.items() if not covers(terms, other)} | {amount: terms}
    return dims.maximum(*kept) if kept else 0
