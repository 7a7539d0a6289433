"""Lowers operators to primitives, one application at a time.

Each application is expanded or typed, then folded, rewritten or merged with an earlier one where
possible, so one pass over a graph does shape inference and all the cleanup. An application that
cannot be expanded yet, because an operand's rank or value is unknown, is kept whole, with results
of unknown type.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any

import numpy as np
from attrs import Factory, define, evolve
from numpy.typing import DTypeLike

from graph import dims, rewrites, symbolic
from graph.allowance import ADMIT, ARRAY_OBJECT, admit
from graph.dims import MAX_SIZE, Dim, Expr, Shape, Symbol
from graph.errors import ModelError, NeedsValue, ShapeError
from graph.ir import Check, Constant, Graph, Node, Origin, Result, Value
from graph.limits import TooMuch, Usage, literal_bytes
from graph.registry import AFTER, KERNEL_ERRORS, PYTHON, Composite, Operator, Primitive, operator
from graph.scope import Scope, live_nodes
from graph.types import INT64, Array, TensorType, Type, UnknownType, is_float, plain, symbols_of
from graph.var import Emitter, Var

# Folding may double the elements that it was given and add this many. Larger results are made by the run.
FOLD_ALLOWANCE = 1 << 14
# These only copy elements, so a chain of float32 arithmetic on narrow floats runs on through them.
_COPYING = frozenset(("reshape", "transpose", "expand", "slice", "concat", "pad", "index", "where"))
# A node with this attribute is kept whole, so that every run infers its shapes afresh.
FORCE_INFERENCE = "_force_infershape_when_running"


def run_kernel(op: Primitive, operands: Sequence[Any], attributes: dict[str, Any]) -> tuple[Any, ...]:
    """Runs a primitive on arrays, with attributes that hold no symbols."""
    with np.errstate(all="ignore"):
        results = op.kernel(*operands, **attributes)
    results = results if isinstance(results, tuple) else (results,)
    return tuple(np.asarray(item) if isinstance(item, np.generic) else item for item in results)


@define(eq=False)
class Tracer(Emitter):
    """The `b` of shape rules and expansions.

    An `optimistic` tracer may assume what is nearly always true, and leaves a guard for it. One with
    `draw`, a source of random keys, is eager: it folds everything, and so is an interpreter.
    """

    optimistic: bool = False
    draw: Callable[[], int] | None = None
    rewrite: bool = True
    without: Collection[str] = ()  # the rewrites that are turned off
    picks_branches: bool = True  # whether a known condition leaves only its branch
    prefix: str = "?"  # of the symbols that it makes
    usage: Usage = Factory(Usage)
    scope: Scope = Factory(Scope)
    origin: Origin = Factory(Origin)
    assumed: list[Check] = Factory(list)
    _serial: Iterator[int] = Factory(count)
    _fresh: list[Symbol] = Factory(list)
    _constants: dict[object, Constant] = Factory(dict)

    def constant(self, data: Any, dtype: DTypeLike | None = None) -> Var:
        array = np.asarray(data, dtype)
        if array.nbytes > 256 or array.dtype.hasobject:
            return Var(self, Constant.of(array))
        key = array.dtype, array.shape, array.tobytes()
        return Var(self, self._constants.setdefault(key, Constant.of(array)))

    def tensor_of(self, sizes: Dim | Sequence[Dim]) -> Var:
        """An int64 scalar or vector that holds dimensions."""
        if isinstance(sizes, int | Expr):
            return self.op.sizes(elements=(sizes,), shape=(), dtype=INT64)
        return self.op.sizes(elements=tuple(sizes), shape=(len(sizes),), dtype=INT64)

    def value_of(self, var: Var) -> Array:
        """The data of an operand. If it is no constant, the node is left for the host to expand."""
        if var.known is None:
            raise NeedsValue
        return np.asarray(var.known)

    def sizes_of(self, var: Var) -> Shape:
        """The elements of an integer operand as dimensions. Those that depend on data become symbols."""
        if var.known is not None:
            if var.known.size > symbolic.MAX_ELEMENTS:
                admit(var.known.size * ARRAY_OBJECT)
            return tuple(int(element) for element in var.known.flat)
        if not isinstance(var.size, int) or var.size > symbolic.MAX_ELEMENTS:
            raise NeedsValue
        known = var if var.tensor_type.elements is not None else self.op.bind(var.astype(INT64))
        return known.tensor_type.elements or ()

    def fresh(self, low: int = 0, high: int = MAX_SIZE) -> Symbol:
        """A new symbol. The next node that has it in an output type binds it."""
        self._fresh.append(Symbol(f"{self.prefix}{next(self._serial)}", low, high))
        return self._fresh[-1]

    def require(self, condition: Dim, message: str, *details: Any) -> None:
        """Fails the build or the run unless the condition holds. `message` has a {} for each detail."""
        check = Check(condition, message, details, self.origin)
        if dims.bounds(condition)[1] < 1:
            raise ShapeError(check.problem())
        if not self.holds(condition):
            self.scope.check(check)

    def assume(self, condition: Dim) -> bool:
        """Whether what follows may rely on the condition. The caller must also handle a no."""
        if self.holds(condition):
            return True
        if not self.optimistic or dims.bounds(condition)[1] < 1:
            return False
        self.assumed.append(
            Check(condition, "an assumption about sizes does not hold", (), self.origin, True)
        )
        self.scope.check(self.assumed[-1])
        return True

    def holds(self, condition: Dim) -> bool:
        return dims.proves(condition) or self.scope.holds(condition)

    def same(self, a: Dim, b: Dim, message: str = "sizes {} and {} must be equal") -> Dim:
        """Requires two sizes to be equal, and gives the plainer."""
        if a != b:
            self.require(dims.equal(a, b), message, a, b)
        return min(a, b, key=dims.complexity)

    def broadcast_shapes(self, *shapes: Shape) -> Shape:
        rank = max(map(len, shapes))
        message = f"shapes {' and '.join(['{}'] * len(shapes))} do not broadcast"
        result = []
        for axis in range(-rank, 0):
            size: Dim = 1
            for other in (shape[axis] for shape in shapes if len(shape) >= -axis):
                if size == 1 or other in (1, size):
                    size = other if size == 1 else size
                    continue
                equal = dims.equal(size, other)
                if not self.holds(equal):
                    self.require(equal + dims.equal(size, 1) + dims.equal(other, 1), message, *shapes)
                may_stretch = min(dims.bounds(size)[1], dims.bounds(other)[1]) <= 1
                if not may_stretch and self.assume(equal):
                    size = min(size, other, key=dims.complexity)
                else:
                    size = dims.broadcast(size, other)
            result.append(size)
        return tuple(result)

    def align(self, *operands: Var, keep: int = 0) -> list[Var]:
        """Leaves only literal 1s to stretch when the operands broadcast, their last `keep` axes aside."""
        leading = [var.shape[: var.rank - keep] for var in operands]
        result = self.broadcast_shapes(*leading)

        def aligned(var: Var, shape: Shape) -> Var:
            pairs = zip(shape, result[len(result) - len(shape) :], strict=True)
            target = tuple(a if a in (1, b) or self.holds(dims.equal(a, b)) else b for a, b in pairs)
            return var if target == shape else var.expand(target + var.shape[len(shape) :])

        return list(map(aligned, operands, leading))

    @contextmanager
    def nested(self) -> Iterator[Scope]:
        outer, self.scope = self.scope, Scope(self.scope)
        try:
            yield self.scope
        finally:
            self.scope = outer

    def inline(self, graph: Graph, arguments: Sequence[Var], label: str | None = None) -> list[Var]:
        """Applies the nodes of a source graph. Errors name `label` as a step of the path."""
        if len(arguments) != len(graph.parameters):
            raise ShapeError(
                f"graph {graph.name!r} takes {len(graph.parameters)} inputs, not {len(arguments)}"
            )
        outer = self.origin
        path = outer.path if label is None else (*outer.path, label)
        known: dict[Value, Var] = dict(zip(graph.parameters, arguments, strict=True))

        def find(value: Value) -> Var:
            if isinstance(value, Constant) and value not in known:
                if is_array := isinstance(value.data, np.ndarray):
                    self.usage.add_weight(value.data)
                known[value] = self.constant(value.data) if is_array else Var(self, value)
            return known[value]

        outer_limit = ADMIT.set(ADMIT.get() if self.draw else self.usage.admit)
        try:
            for node in live_nodes(graph.nodes, graph.outputs):
                self.origin = evolve(node.origin, path=path + node.origin.path) if path else node.origin
                operands = [None if value is None else find(value) for value in node.inputs]
                known.update(zip(node.outputs, self._replay(node, operands), strict=False))
        finally:
            self.origin = outer
            ADMIT.reset(outer_limit)
        return [find(value) for value in graph.outputs]

    def _replay(self, node: Node, operands: list[Any]) -> Sequence[Var]:
        try:
            if isinstance(node.callee, Graph):
                return self.inline(node.callee, operands, f"call {node.origin.name or node.op!r}")
            if node.callee is None:
                raise ShapeError("there is nothing to apply")
            try:
                attributes = dict(node.attributes)
                if attributes.pop(FORCE_INFERENCE, False) and self.draw is None:
                    raise NeedsValue
                results = self._apply(node.callee, operands, attributes, len(node.outputs))
            except NeedsValue:
                results = self.emit(
                    node.callee, operands, node.attributes, [UnknownType()] * len(node.outputs)
                )
            if len(results) < len(node.outputs):
                raise ShapeError(f"it gives {len(results)} outputs, not {len(node.outputs)}")
            if self.draw is None:
                self.usage.add_node((v.value for v in operands if v is not None), [v.value for v in results])
            return results
        except (ModelError, TypeError, AttributeError, KeyError, *KERNEL_ERRORS) as error:
            if hasattr(error, "origin"):
                raise
            given = ", ".join(str(var.type) for var in operands if var is not None)
            kind = ShapeError if isinstance(error, (ShapeError, *KERNEL_ERRORS)) else ModelError
            problem = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
            located = kind(f"{self.origin}: {problem}; inputs {given}")
            vars(located).update(origin=self.origin, problem=problem)
            raise located from error

    def apply(self, op: str, /, *operands: Any, outputs: int = 1, **attributes: Any) -> Any:
        typed = [item for item in operands[op == "where" :] if isinstance(item, Var)]
        dtype = getattr(typed[0].type, "dtype", None) if typed else None
        definition = operator(op)

        def lift(item: Any) -> Var | None:
            if item is None or isinstance(item, Var):
                return item
            if isinstance(item, Expr):
                return self.tensor_of(item).astype(dtype or INT64)
            if isinstance(item, tuple | list):
                return self.tensor_of(item)
            return self.constant(item, None if isinstance(item, np.ndarray | np.generic) else dtype)

        results = self._apply(definition, list(map(lift, operands)), attributes, outputs)
        return results[0] if len(results) == 1 else tuple(results)

    def _apply(
        self, op: Operator, operands: list[Any], attributes: dict[str, Any], outputs: int
    ) -> Sequence[Var]:
        if op is PYTHON:
            return self.emit(
                op, operands, attributes, attributes["call"].result_types(self, operands, outputs)
            )
        if op is AFTER:
            return operands[:1] if self.draw else self.emit(op, operands, {}, [plain(operands[0].type)])
        if any(var is not None and isinstance(var.type, UnknownType) for var in operands):
            raise NeedsValue
        if isinstance(op, Primitive):
            return self._primitive(op, operands, attributes)
        if not isinstance(op, Composite):
            raise NeedsValue
        results = op.expand(
            self, *operands, **attributes, **({"outputs": outputs} if op.counts_outputs else {})
        )
        return [results] if isinstance(results, Var) else list(results)

    def _primitive(self, op: Primitive, operands: list[Any], attributes: dict[str, Any]) -> Sequence[Var]:
        if op.name in _COPYING and (computed := [var for var in operands if var.unrounded is not None]):
            dtype = computed[0].dtype
            if all(var.dtype == dtype for var in operands if is_float(var.dtype)):
                return [
                    self._primitive(op, [var.widened() for var in operands], attributes)[0].narrowed(dtype)
                ]
        if op.elementwise and len(operands) > 1:
            operands = self.align(*operands)
        key: object = op, *(None if var is None else var.value for var in operands), *attributes.items()
        try:
            earlier = None if op.effect else self.scope.find(key)
        except TypeError:  # an attribute that cannot be hashed, such as an array
            key = earlier = None
        if earlier is not None:
            return [Var(self, value) for value in earlier.outputs]
        inferred = op.infer(self, *operands, **attributes)
        types = inferred if isinstance(inferred, tuple) else (inferred,)
        if not op.elementwise and any(dims.is_unwieldy(t.shape) for t in types if isinstance(t, TensorType)):
            raise NeedsValue  # the host runs it, and what follows gets plain symbols
        if self._folds(op, operands, attributes, types):
            settings = {**attributes, "key": self.draw()} if op.effect and self.draw else attributes
            with suppress(TooMuch):  # and then it is left to the run
                if self.draw is None:
                    self.usage.admit(sum(map(literal_bytes, types)))
                data = run_kernel(op, [None if var is None else var.known for var in operands], settings)
                return [
                    self.constant(item)
                    if isinstance(item, np.ndarray)
                    else Var(self, Constant("", type_, item))
                    for item, type_ in zip(data, types, strict=True)
                ]
        simpler = symbolic.compute(self, op, operands, attributes, types[0])
        if simpler is None and (rewritten := self._rewrite(op, operands, attributes, types[0])):
            _, simpler = rewritten
        if simpler is not None:
            return [simpler]
        results = self.emit(op, operands, attributes, types)
        if key is not None:
            self.scope.shared[key] = self.scope.nodes[-1]
        return results

    def _rewrite(
        self, op: Primitive, operands: list[Var], attributes: dict[str, Any], out: Type
    ) -> tuple[str, Var] | None:
        return rewrites.simplify(op.name, operands, attributes, out, self.without) if self.rewrite else None

    def _folds(
        self, op: Primitive, operands: list[Any], attributes: dict[str, Any], types: Sequence[Type]
    ) -> bool:
        given = [var.value for var in operands if var is not None]
        if not all(isinstance(value, Constant) for value in given) or dims.symbols_in(
            list(attributes.values())
        ):
            return False
        if self.draw is not None:
            return True

        def elements(types: Sequence[Type]) -> int:
            sizes = (dims.product(item.shape) for item in types if isinstance(item, TensorType))
            return sum(size for size in sizes if isinstance(size, int))

        return not op.effect and elements(types) <= 2 * elements([v.type for v in given]) + FOLD_ALLOWANCE

    def emit(
        self, op: Operator, operands: Sequence[Any], attributes: dict[str, Any], types: Sequence[Type]
    ) -> list[Var]:
        """Appends a node as it is."""
        node = Node(
            op, tuple(None if var is None else var.value for var in operands), attributes, self.origin
        )
        node.outputs = tuple(Result("", type_, node) for type_ in types)
        node.binds = self.claim(types)
        self.scope.add(node)
        return [Var(self, value) for value in node.outputs]

    def claim(self, types: Sequence[Type]) -> tuple[Symbol, ...]:
        """The fresh symbols in these types that nothing binds yet, for the caller to bind."""
        if not self._fresh:
            return ()
        present = frozenset[Symbol]().union(*map(symbols_of, types))
        claimed = tuple(symbol for symbol in self._fresh if symbol in present)
        self._fresh = [symbol for symbol in self._fresh if symbol not in present]
        return claimed
