"""The state of lowering one region, and the table of rules."""

from __future__ import annotations

from collections import ChainMap, Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any

from attrs import Factory, define

from executors.native.kernels.nest import Nest
from executors.native.lowering.sharing import stored_values
from executors.native.lowering.tensors import Order, Tensor, axes_of, innermost
from executors.native.scalars import Buffer, Scalar, coefficient, external, loads, number, parts
from executors.native.statements import Block, Kernel, Move, Require, Stage, Statement, Store
from executors.native.target import Target
from graph import dims
from graph.dims import INT64_MAX, INT64_MIN, Dim, Shape, Symbol
from graph.ir import Check, Constant, Graph, Node, Origin, Value
from graph.types import Array, DType, TensorType

Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}
MAX_PARTS, MAX_DEPTH = 160, 60  # of one expression


def lowers(*ops: str, table: dict[str, Rule] = RULES) -> Callable[[Rule], Rule]:
    """Registers `rule(lowering, node, *operands, **attributes)`, which gives a tensor or a list of them."""

    def declare(rule: Rule) -> Rule:
        table.update(dict.fromkeys(ops, rule))
        return rule

    return declare


def dtype_of(value: Value) -> DType:
    assert isinstance(value.type, TensorType)
    return value.type.dtype


def shape_of(value: Value | None) -> Shape:
    assert value is not None and isinstance(value.type, TensorType)
    return value.type.shape


@define(eq=False)
class Lowering:
    target: Target
    fuses: bool = True  # otherwise each result is stored
    rules: Mapping[str, Rule] = RULES
    block: Block = Factory(list)
    origin: Origin = Factory(Origin)
    tensors: dict[Value, Tensor] = Factory(dict)
    layouts: dict[Value, Order] = Factory(dict)  # the order that a value's last reader needs
    growing: dict[Value, Buffer] = Factory(dict)  # concatenations that append to a carried value
    packed: dict[object, Buffer] = Factory(dict)
    most_results: dict[Value | None, float] = Factory(dict)  # of any matmul that has this right operand
    owned: set[Buffer] = Factory(set)  # those of the present block that it may hand over
    _readers: dict[Graph, Counter[Value | None]] = Factory(dict)  # the reads that are still to be lowered
    _live: Counter[Value | None] = Factory(Counter)  # those of the present graph
    _views: ChainMap[object, Tensor] = Factory(ChainMap)
    _pending: dict[Scalar, tuple[Node, ...]] = Factory(dict)  # the nodes behind what is not computed yet
    _serial: Iterator[int] = Factory(count)

    def add(self, statement: Statement) -> None:
        statement.origin = self.origin
        self.block.append(statement)
        self.owned.update(statement.writes())

    @contextmanager
    def inside(self, block: Block) -> Iterator[None]:
        outer = self.block, self._views, self.owned
        self.block, self._views, self.owned = block, self._views.new_child(), set()
        yield
        self.block, self._views, self.owned = outer

    def fresh(self) -> Symbol:
        return Symbol(f"@value{next(self._serial)}", INT64_MIN, INT64_MAX)

    def require(self, condition: Dim, message: str, *details: Any) -> None:
        if not dims.proves(condition):
            self.add(Require([Check(condition, message, details, self.origin)]))

    def constant(self, data: Array) -> Tensor:
        if data.size == 1:
            return Tensor(data.shape, number(data, data.dtype))
        return Tensor.dense(external(data), data.shape)

    def tensor(self, value: Value | None) -> Tensor:
        assert value is not None
        if isinstance(value, Constant) and value not in self.tensors:
            self.tensors[value] = self.constant(value.data)
        return self.tensors[value]

    def write(self, place: Tensor, x: Tensor) -> None:
        """Stores `x` through a view of the same shape."""
        if 0 not in place.shape:
            stage = Stage(axes_of(place.shape, place.order()), (Store(place.element, x.element),))
            self.add(Nest([stage], nodes=self._pending.get(x.element, ())))

    def copy(self, x: Tensor, order: Order | None = None) -> Tensor:
        result = Tensor.empty(x.dtype, x.shape, order)
        stage = Stage(axes_of(x.shape, order), (Store(result.element, x.element),))
        self.add(Nest([stage], nodes=self._pending.get(x.element, ())))
        return result

    def overwritable(self, value: Value | None, order: Order) -> Tensor:
        """An operand's elements, in memory that the present node may change: its own, if no later node needs it.

        Every other tensor that is still to be read from that memory is copied out first.
        """
        x = self.tensor(value)
        whole = x.is_dense(order) and x.element.buffer in self.owned.difference(self.growing.values())
        if not whole or self._live[value] > 1:
            return self.copy(x, order)
        buffer = x.element.buffer
        for other in [v for v in self._live if v is not value and v in self.tensors]:
            y = self.tensor(other)
            if any(part.buffer is buffer for part in loads([y.element])):
                assert other is not None
                self.tensors[other] = self.copy(y, y.order())
        for key in [key for key, view in self._views.maps[0].items() if view.element.buffer is buffer]:
            del self._views[key]
        result = Tensor.empty(x.dtype, x.shape, order)
        self.add(Move([(buffer, result.element.buffer)]))
        return result

    def _shared_copy(self, x: Tensor, order: Order) -> Tensor:
        if (key := (x, tuple(order))) not in self._views:
            self._views[key] = self.copy(x, order)
        return self._views[key]

    def view(self, x: Tensor) -> Tensor:
        """The same elements, in memory."""
        return x if x.element.is_view else self._shared_copy(x, x.order())

    def strided(self, x: Tensor, axes: Sequence[int], contiguous: int | None = None) -> Tensor:
        """A view with a fixed stride along each of `axes`, and a stride of 1 along `contiguous`."""
        even = x.element.is_view and all(stride(x, axis) is not None for axis in axes)
        if even and (contiguous is None or x.shape[contiguous] == 1 or stride(x, contiguous) == 1):
            return x
        return self._shared_copy(x, x.order() if contiguous is None else innermost(x.order(), contiguous))

    def reshape(self, x: Tensor, shape: Shape) -> Tensor:
        result = x.reshaped(shape) or self.copy(x).reshaped(shape)
        assert result is not None
        return result

    def lower(
        self, graph: Graph, nodes: Sequence[Node] | None = None, stored: set[Value] | None = None
    ) -> None:
        """Lowers the nodes of a graph, or some of them."""
        stored = stored_values(graph) if stored is None else stored
        if graph not in self._readers:
            self._readers[graph] = Counter(
                [*(v for node in graph.nodes for v in node.inputs), *graph.outputs]
            )
        outer, self._live = (self.origin, self._live), self._readers[graph]
        for node in graph.nodes if nodes is None else nodes:
            self.origin, start = node.origin, len(self.block)
            results = self.rules[node.op](self, node, *map(self.tensor, node.inputs), **node.attributes)
            for value, x in zip(
                node.outputs, results if isinstance(results, list) else [results], strict=True
            ):
                self.tensors[value] = self._settle(x, value, value in stored or not self.fuses)
            if not node.subgraphs:
                self._credit(node, [s for s in self.block[start:] if isinstance(s, Kernel)])
            if node.checks:
                self.add(Require(node.checks))
            for operand in node.inputs:
                self._live[operand] -= 1
                if not self._live[operand]:
                    del self._live[operand]
        self.origin, self._live = outer

    def _credit(self, node: Node, kernels: Sequence[Kernel]) -> None:
        """Notes which kernel computes a node. One that made none waits for the kernel that reads it."""
        behind = (self._pending.get(self.tensor(value).element, ()) for value in node.inputs)
        inherited = tuple(dict.fromkeys(earlier for nodes in behind for earlier in nodes))
        if not kernels:
            self._pending.update((self.tensors[value].element, (*inherited, node)) for value in node.outputs)
            return
        main = next((kernel for kernel in kernels if not isinstance(kernel, Nest)), kernels[-1])
        main.nodes += (*(n for n in inherited if not any(n in kernel.nodes for kernel in kernels)), node)

    def _settle(self, x: Tensor, value: Value, shared: bool) -> Tensor:
        size = len(parts([x.element]))
        if size > MAX_PARTS or x.element.depth > MAX_DEPTH:
            return self.copy(x, x.order())
        trivial = size <= 1 or (size <= 4 and not x.element.varies) or (size == 2 and x.element.op == "cast")
        return self.copy(x, self.layouts.get(value) or x.order()) if shared and not trivial else x


def stride(x: Tensor, axis: int) -> Dim | None:
    return coefficient(x.element.offset, x.symbols[axis])
