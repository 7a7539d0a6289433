"""If, Case, While, Loop and Scan, each traced to `case` or `loop`.

The last `captures` inputs of a node are passed on to each of its subgraphs as trailing arguments.
"""

from collections.abc import Sequence
from functools import partial

from graph import dims
from graph.errors import NeedsValue, ShapeError
from graph.ir import Graph
from graph.ops.common import flip, move_axis, row_of, size_of
from graph.primitives.control import trace_case, trace_loop
from graph.registry import composite
from graph.tracer import Tracer
from graph.types import BOOL, INT64, UnknownType
from graph.var import Var


def _split(operands: Sequence[Var], count: int) -> tuple[list[Var], list[Var]]:
    return list(operands[: len(operands) - count]), list(operands[len(operands) - count :])


def _single(b: Tracer, var: Var, what: str) -> Var:
    if isinstance(var.type, UnknownType):
        return var  # the control executor reads its element
    b.require(dims.equal(var.size, 1), f"the {what} must have one element, but has shape {{}}", var.shape)
    return var.reshape(())


def _flag(b: Tracer, var: Var) -> Var:
    flag = _single(b, var, "condition")
    return flag if isinstance(flag.type, UnknownType) else flag.astype(BOOL)


def _label(b: Tracer, part: str) -> str:
    return f"{part} of {b.origin.operator}" + (f" {b.origin.name!r}" if b.origin.name else "")


@composite("If")
def if_(
    b: Tracer, condition: Var, *captured: Var, then_branch: Graph, else_branch: Graph, captures: int = 0
) -> list[Var]:
    named = {"else_branch": else_branch, "then_branch": then_branch}
    branches = [partial(b.inline, graph, captured, _label(b, name)) for name, graph in named.items()]
    return trace_case(b, _flag(b, condition).astype(INT64), branches)


@composite("Case")
def case(b: Tracer, index: Var, *captured: Var, branches: tuple[Graph, ...], captures: int = 0) -> list[Var]:
    """An index that is out of range picks the last branch."""
    traced = [
        partial(b.inline, graph, captured, _label(b, f"branch {k}")) for k, graph in enumerate(branches)
    ]
    return trace_case(b, _single(b, index, "index").astype(INT64), traced)


@composite("While")
def while_(b: Tracer, *operands: Var, condition: Graph, body: Graph, captures: int = 0) -> list[Var]:
    initial, captured = _split(operands, captures)
    if len(condition.outputs) != 1 or len(body.outputs) != len(initial):
        raise ShapeError(f"the condition must give one output, and the body {len(initial)}")

    def test(state: Sequence[Var]) -> Var:
        return _flag(b, b.inline(condition, [*state, *captured], _label(b, "condition"))[0])

    def step(i: Var, state: Sequence[Var]) -> list[Var]:
        state = b.inline(body, [*state, *captured], _label(b, "body"))
        return [test(state), *state]

    return trace_loop(b, b.tensor_of(dims.INT64_MAX), test(initial), initial, step, rows=())


@composite("Loop")
def loop(
    b: Tracer, limit: Var | None = None, go: Var | None = None, *operands: Var, body: Graph, captures: int = 0
) -> list[Var]:
    """The body can end the loop even without `go`. ONNX's text says otherwise, but exporters rely on it."""
    initial, captured = _split(operands, captures)
    always = b.constant(True)

    def step(i: Var, state: Sequence[Var]) -> list[Var]:
        more, *results = b.inline(body, [i, always, *state, *captured], _label(b, "body"))
        return [_flag(b, more), *results]

    trips = b.tensor_of(dims.INT64_MAX) if limit is None else _single(b, limit, "trip count").astype(INT64)
    rows = [value.type for value in body.outputs[1 + len(initial) :]]
    return trace_loop(b, trips, always if go is None else _flag(b, go), initial, step, rows)


@composite("Scan")
def scan(
    b: Tracer,
    *operands: Var,
    body: Graph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    captures: int = 0,
) -> list[Var]:
    own, captured = _split(operands, captures)
    initial, inputs = _split(own, num_scan_inputs)
    for k, x in enumerate(inputs):
        x = move_axis(x, scan_input_axes[k] if scan_input_axes else 0, 0)
        inputs[k] = flip(x, 0) if scan_input_directions and scan_input_directions[k] else x
        b.same(inputs[0].shape[0], x.shape[0], "the scanned inputs have lengths {} and {}")
    length = inputs[0].shape[0]

    def row(x: Var, i: Var) -> Var:
        return row_of(x, size_of(b, i)) if length != 0 else b.constant(0, x.dtype).expand(x.shape[1:])

    def step(i: Var, state: Sequence[Var]) -> list[Var]:
        arguments = [*state, *(row(x, i) for x in inputs)]
        return [b.constant(True), *b.inline(body, [*arguments, *captured], _label(b, "body"))]

    rows = [value.type for value in body.outputs[len(initial) :]]
    results = trace_loop(b, b.tensor_of(length), b.constant(True), initial, step, rows)
    final, outputs = results[: len(initial)], results[len(initial) :]
    for k, y in enumerate(outputs):
        if isinstance(y.type, UnknownType):
            if any([*scan_output_axes, *scan_output_directions]):
                raise NeedsValue
            continue
        y = y.reshape((length, *y.shape[1:]))
        y = flip(y, 0) if scan_output_directions and scan_output_directions[k] else y
        outputs[k] = move_axis(y, 0, scan_output_axes[k] if scan_output_axes else 0)
    return [*final, *outputs]
