"""Writes graphs in Python, with control flow in the manner of `jax.lax`.

Branches and bodies are Python functions, which may use any value around them. They are called while
the graph is written, a loop body until the types of its state settle. State and results may be
nested tuples, lists and dicts. Variables that a subgraph assigns travel with them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import Any

from attrs import frozen

from graph.dims import Dim, Symbol
from graph.errors import ModelError, ShapeError
from graph.ir import Graph
from graph.python import PythonOp, op
from graph.recorder import Recorder, Storage
from graph.registry import AFTER, PYTHON, operator
from graph.scope import Scope
from graph.tensor import Tensor, dtype_of
from graph.types import BOOL, INT64, TensorType, Type, UnknownType, join

# Takes a subgraph's other parameters and its state. Gives its other outputs and its next state.
Step = Callable[[list[Tensor], Any], tuple[Any, Any]]


def _leaves(tree: Any) -> list[Any]:
    if isinstance(tree, dict):
        return _leaves([tree[key] for key in sorted(tree)])
    if isinstance(tree, tuple | list):
        return [leaf for part in tree for leaf in _leaves(part)]
    return [] if tree is None else [tree]


def _refill(tree: Any, leaves: Iterator[Any]) -> Any:
    if isinstance(tree, dict):
        filled = {key: _refill(tree[key], leaves) for key in sorted(tree)}
        return {key: filled[key] for key in tree}
    if isinstance(tree, tuple | list):
        parts = [_refill(part, leaves) for part in tree]
        return getattr(type(tree), "_make", type(tree))(parts)
    return None if tree is None else next(leaves)


def _outline(tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: _outline(part) for key, part in tree.items()}
    if isinstance(tree, tuple | list):
        return tuple(map(_outline, tree))
    return None if tree is None else "value"


@frozen(eq=False)
class _Body:
    """A traced loop body. Its state is the leaves of the user's, and then the variables it assigns."""

    scope: Scope
    storage: list[Storage]
    initial: list[Tensor]
    extras: Any  # what it gives besides its state


class GraphBuilder(Recorder):
    """Declare inputs, compute with them, and `build` a `Graph` to load or to call from another."""

    def __init__(self, name: str = "graph") -> None:
        super().__init__(name)
        self._serial = count()

    def python(
        self,
        function: Callable[..., Any] | PythonOp,
        /,
        *operands: Any,
        outputs: int | None = None,
        name: str = "",
        **description: Any,
    ) -> Any:
        """Calls a plain or `async` function when the graph runs. `description` is as for `hybrid.op`."""
        if isinstance(function, PythonOp) and description:
            raise ModelError(f"{function.name} is described already, so it takes no {', '.join(description)}")
        call = function if isinstance(function, PythonOp) else op(function, **description)
        outputs = outputs or (len(call.signature.results) if call.signature else 1)
        lifted = [None if item is None else self._lift(item) for item in operands]
        results = self._record(PYTHON, lifted, {"call": call}, outputs, name)
        return results[0] if outputs == 1 else tuple(results)

    def after(self, value: Any, *earlier: Any) -> Tensor:
        """A control edge: `value`, but only once the `earlier` values have been computed."""
        return self._record(AFTER, [self._lift(value), *map(self._lift, _leaves(earlier))], {}, 1)[0]

    def cond(
        self, predicate: Any, then: Callable[..., Any], otherwise: Callable[..., Any], *operands: Any
    ) -> Any:
        """Runs `then(*operands)` or `otherwise(*operands)`. Their results may differ in shape and rank."""

        def attributes(graphs: Sequence[Graph]) -> dict[str, Any]:
            return {"then_branch": graphs[0], "else_branch": graphs[1]}

        return self._branch("If", predicate, [then, otherwise], operands, attributes)

    def switch(self, index: Any, branches: Sequence[Callable[..., Any]], *operands: Any) -> Any:
        """Runs `branches[index](*operands)`, or the last branch if the index is out of range."""
        if not branches:
            raise ShapeError("a switch needs at least one branch")
        return self._branch("Case", index, branches, operands, lambda graphs: {"branches": tuple(graphs)})

    def _branch(
        self,
        kind: str,
        selector: Any,
        functions: Sequence[Callable[..., Any]],
        operands: Sequence[Any],
        attributes: Callable[[Sequence[Graph]], dict[str, Any]],
    ) -> Any:
        selector = self._lift(selector)
        operands = _refill(operands, map(self._lift, _leaves(operands)))
        scopes, trees, assignments = [], [], []
        for function in functions:
            with self._nested() as (scope, _):
                tree = function(*operands)
                for leaf in _leaves(tree):
                    self._lift(leaf)  # refuses what is out of reach, while this scope is still open
                scopes.append(scope)
                trees.append(tree)
                assignments.append(self._assigned)
            if _outline(tree) != _outline(trees[0]):
                raise ShapeError(f"one branch gives {_outline(trees[0])}, and another {_outline(tree)}")
        storage = list(dict.fromkeys(key for assigned in assignments for key in self._changed(assigned)))
        for leaves in zip(*map(_leaves, trees), strict=True):
            dtypes = {dtype for dtype in map(dtype_of, leaves) if dtype is not None}
            if len(dtypes) > 1:
                raise ShapeError(
                    f"the branches give {' and '.join(sorted(d.name for d in dtypes))} in one place"
                )
            dtype = next(iter(dtypes), None)
            for scope, leaf in zip(scopes, leaves, strict=True):
                scope.outputs.append((leaf if isinstance(leaf, Tensor) else self._lift(leaf, dtype)).value)
        for scope, assigned in zip(scopes, assignments, strict=True):
            scope.outputs += [assigned.get(key, self._current(key)).value for key in storage]
        results = iter(self._control(kind, [selector], scopes, attributes, len(scopes[0].outputs)))
        return self._unpack(trees[0], storage, results)

    def while_loop(self, condition: Callable[[Any], Any], body: Callable[[Any], Any], initial: Any) -> Any:
        """`while condition(state): state = body(state)`. The state's shapes may change on the way."""
        traced = self._trace(lambda _, state: (None, body(state)), initial)
        with self._nested([parameter.type for parameter in traced.scope.parameters]) as (test, parameters):
            state = self._unpack(initial, traced.storage, iter(parameters))
            before = dict(self._assigned)
            test.outputs = [self._lift(condition(state)).value]
            if before.keys() != self._assigned.keys() or any(
                self._assigned[k] is not before[k] for k in before
            ):
                raise ShapeError("the condition of a loop cannot assign to variables")

        def attributes(graphs: Sequence[Graph]) -> dict[str, Any]:
            return {"condition": graphs[0], "body": graphs[1]}

        results = self._control(
            "While", traced.initial, [test, traced.scope], attributes, len(traced.initial)
        )
        return self._unpack(initial, traced.storage, iter(results))

    def loop(self, body: Callable[[Tensor, Any], Any], initial: Any, limit: Any = None) -> tuple[Any, Any]:
        """Repeats `go_on, state, row = body(i, state)` until `go_on` is false or `limit` trips are done.

        Gives the last state and the rows, stacked.
        """

        def step(parameters: list[Tensor], state: Any) -> tuple[Any, Any]:
            go_on, state, row = _parts(body(parameters[0], state), "go_on", "state", "row")
            return (self._lift(go_on), row), state

        traced = self._trace(step, initial, [TensorType(INT64, ()), TensorType(BOOL, ())])
        scope, carried = traced.scope, len(traced.initial)
        scope.parameters = [*scope.parameters[carried:], *scope.parameters[:carried]]
        scope.outputs.insert(0, scope.outputs.pop(carried))
        operands = [None if limit is None else self._lift(limit, INT64), self.constant(True), *traced.initial]
        results = iter(self._control("Loop", operands, [scope], _as_body, len(scope.outputs) - 1))
        return self._unpack(initial, traced.storage, results), _refill(traced.extras[1], results)

    def fori_loop(self, lower: Any, upper: Any, body: Callable[[Any, Any], Any], initial: Any) -> Any:
        """`for i in range(lower, upper): state = body(i, state)`."""
        if isinstance(lower, int) and lower == 0:
            return self.loop(lambda i, state: (True, body(i, state), None), initial, upper)[0]
        return self.fori_loop(0, upper - lower, lambda i, state: body(i + lower, state), initial)

    def scan(self, body: Callable[[Any, Any], Any], initial: Any, xs: Any, *, reverse: bool = False) -> Any:
        """`state, y = body(state, x)` for each row `x` of `xs`. Gives the last state and the stacked `y`."""
        inputs = [self._lift(leaf) for leaf in _leaves(xs)]
        if not inputs:
            raise ShapeError("there is nothing to scan: use loop or fori_loop")

        def step(rows: list[Tensor], state: Any) -> tuple[Any, Any]:
            state, y = _parts(body(state, _refill(xs, iter(rows))), "state", "y")
            return y, state

        traced = self._trace(step, initial, [_row_type(x.type) for x in inputs])
        total = len(traced.scope.outputs)
        settings = {
            "num_scan_inputs": len(inputs),
            "scan_input_directions": (int(reverse),) * len(inputs),
            "scan_output_directions": (int(reverse),) * (total - len(traced.initial)),
        }
        operands = [*traced.initial, *inputs]
        results = iter(
            self._control("Scan", operands, [traced.scope], lambda g: _as_body(g) | settings, total)
        )
        return self._unpack(initial, traced.storage, results), _refill(traced.extras, results)

    def _trace(self, step: Step, tree: Any, others: Sequence[Type] = ()) -> _Body:
        """Calls the body until its state has settled, so that no size that changes is taken for fixed."""
        leaves = _leaves(tree)
        initial = [self._lift(leaf) for leaf in leaves]
        numbers = {k for k, leaf in enumerate(leaves) if isinstance(leaf, int | float)}
        storage: list[Storage] = []
        types = [tensor.type for tensor in initial]
        varying: set[Dim] = set()

        def merge(axis: int, assumed: Dim, found: Dim) -> Dim:
            if assumed != found and assumed not in varying:
                varying.add(assumed := Symbol(f"%{next(self._serial)}"))
            return assumed

        while True:
            with self._nested([*types, *others]) as (scope, parameters):
                extras, state = step(parameters[len(types) :], self._unpack(tree, storage, iter(parameters)))
                if _outline(state) != _outline(tree):
                    raise ShapeError(f"the state is {_outline(tree)}, but the body gives {_outline(state)}")
                new = [
                    self._lift(leaf, dtype_of(old))
                    for leaf, old in zip(_leaves(state), initial, strict=False)
                ]
                new += map(self._current, storage)
                scope.outputs = [tensor.value for tensor in (*new, *map(self._lift, _leaves(extras)))]
                assigned = self._assigned
            added = [key for key in self._changed(assigned) if key not in storage]
            wider = [join(type_, tensor.type, merge) for type_, tensor in zip(types, new, strict=True)]
            for k, (old, tensor) in enumerate(zip(initial, new, strict=True)):
                if (dtype := dtype_of(tensor)) is None or dtype_of(old) in (None, dtype):
                    continue
                if k not in numbers:
                    raise ShapeError(f"the state starts as {old.type}, but the body makes it {tensor.type}")
                numbers.remove(k)  # a Python number takes the dtype that the body gives it
                initial[k] = self._lift(leaves[k], dtype)
                wider[k] = initial[k].type
            if wider == types and not added:
                return _Body(scope, storage, initial, extras)
            storage += added
            initial += map(self._current, added)
            types = wider + [tensor.type for tensor in initial[len(wider) :]]

    def _changed(self, assigned: dict[Storage, Tensor]) -> list[Storage]:
        return [key for key, tensor in assigned.items() if self._assigned.get(key) is not tensor]

    def _unpack(self, tree: Any, storage: Sequence[Storage], values: Iterator[Tensor]) -> Any:
        """Takes values for the leaves of a tree, and then for some variables."""
        filled = _refill(tree, values)
        self._assigned.update(zip(storage, values, strict=False))
        return filled

    def _control(
        self,
        kind: str,
        operands: Sequence[Tensor | None],
        scopes: Sequence[Scope],
        attributes: Callable[[Sequence[Graph]], dict[str, Any]],
        outputs: int,
    ) -> list[Tensor]:
        for scope in scopes:
            scope.drop_dead_nodes()
        captures = list(dict.fromkeys(value for scope in scopes for value in scope.captures()))
        graphs = [scope.close(f"subgraph {k}", captures, lowered=False) for k, scope in enumerate(scopes)]
        inputs = [*operands, *(Tensor(self, value) for value in captures)]
        return self._record(operator(kind), inputs, attributes(graphs) | {"captures": len(captures)}, outputs)


def _parts(returned: Any, *names: str) -> Sequence[Any]:
    """A lone tensor would otherwise be unpacked into its rows."""
    if not isinstance(returned, tuple | list) or len(returned) != len(names):
        raise ShapeError(f"the body must return ({', '.join(names)}), not {_outline(returned)!r}")
    return returned


def _as_body(graphs: Sequence[Graph]) -> dict[str, Any]:
    return {"body": graphs[0]}


def _row_type(type_: Type) -> Type:
    if isinstance(type_, UnknownType):
        return type_
    if not isinstance(type_, TensorType) or not type_.shape:
        raise ShapeError(f"cannot scan {type_}")
    return TensorType(type_.dtype, type_.shape[1:])
