"""Rules for `case` and `loop`.

A value leaves a block by handing over its memory, never by a copy. A carried value that only ever
has rows appended lies with that axis outermost, and grows in place. What a loop's body computes from
its captures alone runs once, before the first trip.
"""

from collections.abc import Sequence

from executors.native.lowering.context import Lowering, dtype_of, lowers, shape_of
from executors.native.lowering.sharing import VIEWS, stored_values
from executors.native.lowering.tensors import Order, Tensor
from executors.native.scalars import Buffer, Scalar, cast, index
from executors.native.statements import Assign, Block, Branch, Grow, Move, Repeat, Require, walk
from graph import dims
from graph.dims import Dim, Shape, Symbol
from graph.ir import Graph, Node, Result, Value
from graph.types import INT64, symbols_of


def _sizes(
    shapes: Sequence[Shape], actual: Sequence[Shape], wanted: Sequence[Symbol]
) -> dict[Symbol, Scalar]:
    pairs = (
        pair for formal, given in zip(shapes, actual, strict=True) for pair in zip(formal, given, strict=True)
    )
    return {symbol: index(size) for symbol, size in pairs if isinstance(symbol, Symbol) and symbol in wanted}


def _hand_over(
    lw: Lowering, values: Sequence[Tensor], orders: Sequence[Order | None], own: Block
) -> list[Buffer]:
    """A buffer for each value that nothing outside the statements `own` knows."""
    free = {buffer for statement in walk(own) for buffer in statement.writes()}.difference(
        lw.growing.values()
    )
    buffers = []
    for x, order in zip(values, orders, strict=True):
        whole = x if x.is_dense(order) and x.element.buffer in free else lw.copy(x, order)
        free.discard(whole.element.buffer)
        buffers.append(whole.element.buffer)
    return buffers


def _as_dimension(lw: Lowering, x: Tensor) -> Dim:
    if x.element.op in ("index", "number"):
        known: Dim = x.element.data if x.element.op == "index" else int(x.element.value)
        return known
    symbol = lw.fresh()
    lw.add(Assign({symbol: cast(x.element, INT64)}))
    return symbol


def _capture(lw: Lowering, x: Tensor) -> Tensor:
    return x if x.element.depth == 1 else lw.view(x)


@lowers("case")
def case(
    lw: Lowering, node: Node, choice: Tensor, *captured: Tensor, branches: Sequence[Graph]
) -> list[Tensor]:
    arguments = [_capture(lw, x) for x in captured]
    branch = Branch(_as_dimension(lw, choice), [[] for _ in branches])
    results: list[Tensor] = []
    for graph, block in zip(branches, branch.choices, strict=True):
        with lw.inside(block):
            lw.tensors.update(zip(graph.parameters, arguments, strict=True))
            lw.add(Require(graph.checks))
            lw.lower(graph)
            values = list(map(lw.tensor, graph.outputs))
            if not results:
                orders = [
                    lw.layouts.get(value) or x.order() for value, x in zip(node.outputs, values, strict=True)
                ]
                results = [
                    Tensor.empty(x.dtype, shape_of(v), order)
                    for v, x, order in zip(node.outputs, values, orders, strict=True)
                ]
            buffers = _hand_over(lw, values, orders, block)
            lw.add(Assign(_sizes([x.shape for x in results], [x.shape for x in values], node.binds)))
            lw.add(Move([(buffer, x.element.buffer) for buffer, x in zip(buffers, results, strict=True)]))
    lw.add(branch)
    return results


def _appended_axis(parameter: Value, following: Value, outputs: Sequence[Value]) -> int | None:
    if (
        isinstance(following, Result)
        and following.node.op == "concat"
        and following.node.inputs[0] is parameter
    ):
        axis: int = following.node.attributes["axis"]
        return axis if outputs.count(following) == 1 else None
    return None


def _split_invariants(body: Graph, varying: int) -> tuple[list[Node], list[Node], set[Symbol]]:
    """The nodes that are the same in every trip, the others, and the symbols that change."""
    values: set[Value | None] = set(body.parameters[:varying])
    symbols = set(body.binds)
    once, every = [], []
    guarded = False  # what follows a guard may rely on it, and on the checks that wait for it
    for node in body.nodes:
        varies = not values.isdisjoint(node.inputs) or not symbols.isdisjoint(node.free_symbols)
        if varies or guarded or node.has_effect:
            guarded = guarded or any(check.guard for check in node.checks)
            values.update(node.outputs)
            symbols.update(node.binds)
            every.append(node)
        else:
            once.append(node)
    return once, every, symbols


def _prelude(lw: Lowering, body: Graph, carried: int) -> tuple[list[Node], set[Value], Require]:
    """Lowers the invariants. Gives the nodes that are left, the values to store and the checks for each trip."""
    once, every, changing = _split_invariants(body, 1 + carried)
    stored = stored_values(body)
    needed = {value for node in every for value in node.inputs}.union(body.outputs)
    stored.update(value for node in once if node.op not in VIEWS for value in node.outputs if value in needed)
    lw.add(Require(body.checks))  # all in their order, since one may follow from a guard before it
    lw.lower(body, once, stored)
    for value in (value for node in once for value in node.outputs if value in needed):
        lw.tensors[value] = _capture(lw, lw.tensors[value])
    return every, stored, Require([check for check in body.checks if not changing.isdisjoint(check.symbols)])


@lowers("loop")
def loop(
    lw: Lowering, node: Node, limit: Tensor, go: Tensor, *operands: Tensor, body: Graph, carried: int
) -> list[Tensor]:
    initial, captured = operands[:carried], [_capture(lw, x) for x in operands[carried:]]
    state, following, scanned = (
        body.parameters[1 : 1 + carried],
        body.outputs[1 : 1 + carried],
        body.outputs[1 + carried :],
    )
    (counter,) = symbols_of(body.parameters[0].type)
    orders: list[Order] = []
    current = []
    for x, parameter, value in zip(initial, state, following, strict=True):
        axis = _appended_axis(parameter, value, body.outputs[: 1 + carried])
        orders.append(x.order() if axis is None else [axis, *(other for other in x.order() if other != axis)])
        current.append(Tensor.empty(x.dtype, shape_of(parameter), orders[-1]))
        if axis is not None:
            lw.growing[value] = current[-1].element.buffer
        if axis is not None or value not in lw.layouts:
            lw.layouts[value] = orders[-1]
    shapes, trips, more = [x.shape for x in current], _as_dimension(lw, limit), lw.fresh()
    starts = [lw.copy(x, order).element.buffer for x, order in zip(initial, orders, strict=True)]
    sizes = _sizes(shapes, [x.shape for x in initial], body.binds)
    lw.add(Assign({counter: index(0), more: cast(go.element, INT64), **sizes}))
    lw.add(Move([(buffer, x.element.buffer) for buffer, x in zip(starts, current, strict=True)]))
    stacks = [Tensor.empty(dtype_of(value), shape_of(value)) for value in node.outputs[carried:]]
    for stack in stacks:
        lw.add(Grow(stack.element.buffer, (0,), keep=False))

    repeat = Repeat(dims.at_least(more, 1) * dims.at_least(trips - 1, counter), counter)
    entered: Block = []
    with lw.inside(entered):
        lw.tensors.update(
            zip(body.parameters, [Tensor((), index(counter)), *current, *captured], strict=True)
        )
        every, stored, checks = _prelude(lw, body, carried)
        lw.add(repeat)
    with lw.inside(repeat.body):
        lw.add(checks)
        lw.owned.update(x.element.buffer for x in current)
        lw.lower(body, every, stored)
        for stack, x in zip(stacks, map(lw.tensor, scanned), strict=True):
            lw.add(Grow(stack.element.buffer, (counter + 1, *x.shape)))
            lw.write(stack.moved(x.shape, [counter, *x.symbols]), x)
        values = list(map(lw.tensor, following))
        changed = [
            k for k in range(carried) if following[k] not in lw.growing and following[k] is not state[k]
        ]
        buffers = _hand_over(lw, [values[k] for k in changed], [orders[k] for k in changed], repeat.body)
        again = cast(lw.tensor(body.outputs[0]).element, INT64)
        lw.add(
            Assign(
                {
                    counter: index(counter + 1),
                    more: again,
                    **_sizes(shapes, [x.shape for x in values], body.binds),
                }
            )
        )
        lw.add(
            Move([(buffer, current[k].element.buffer) for buffer, k in zip(buffers, changed, strict=True)])
        )
    lw.add(Branch(repeat.condition, [[], entered]))

    results = [
        Tensor.empty(x.dtype, shape_of(value), order)
        for x, value, order in zip(current, node.outputs, orders, strict=False)
    ]
    final = [*shapes, *((counter, *x.shape[1:]) for x in stacks)]
    lw.add(Assign(_sizes([x.shape for x in results + stacks], final, node.binds)))
    lw.add(
        Move([(x.element.buffer, result.element.buffer) for x, result in zip(current, results, strict=True)])
    )
    return results + stacks
