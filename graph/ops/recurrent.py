"""RNN, GRU and LSTM: one product for all the inputs, and then a loop over time."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from attrs import frozen

from graph.errors import ShapeError
from graph.ops.common import check_choice, check_rank, flip, in_float32, pick, row_of, size_of, stack, take
from graph.primitives.control import trace_loop
from graph.registry import composite
from graph.tracer import Tracer
from graph.types import INT64
from graph.var import Var

Activation = Callable[[Var], Var]

# The parameters that each activation takes from `activation_alpha` and `activation_beta`.
_ACTIVATIONS = {
    **dict.fromkeys(("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus"), ()),
    **dict.fromkeys(("LeakyRelu", "ThresholdedRelu", "Elu"), ("alpha",)),
    **dict.fromkeys(("HardSigmoid", "Affine", "ScaledTanh"), ("alpha", "beta")),
}


def _activate(name: str, settings: dict[str, float], x: Var) -> Var:
    if name == "Affine":
        return x * settings.get("alpha", 1.0) + settings.get("beta", 0.0)
    if name == "ScaledTanh":
        return x.apply("tanh", x * settings.get("beta", 1.0)) * settings.get("alpha", 1.0)
    return x.apply(name, x, **settings)


def _read_activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> list[Activation]:
    left = {"alpha": list(alphas), "beta": list(betas)}
    spelled = {name.lower(): name for name in _ACTIVATIONS}
    found: list[Activation] = []
    for name in (spelled.get(name.lower(), name) for name in names):
        check_choice("an activation", name, _ACTIVATIONS)
        found.append(
            partial(_activate, name, {key: left[key].pop(0) for key in _ACTIVATIONS[name] if left[key]})
        )
    return found


@frozen(eq=False)
class Cell:
    """One direction of a layer. `recurrence` is transposed, so that the state multiplies it as it is."""

    direction: int
    recurrence: Var
    activations: Sequence[Activation]
    clip: float | None

    def gates(self, x: Var, first: int, count: int = 1) -> Var:
        hidden = self.recurrence.shape[0]
        return take(x, x.rank - 1, first * hidden, count * hidden)

    def activate(self, which: int, x: Var) -> Var:
        return self.activations[which](x if self.clip is None else x.apply("Clip", x, -self.clip, self.clip))


# From a cell, the input's share of its gates at one time, and its state, to its next state.
Step = Callable[[Cell, Var, Sequence[Var]], list[Var]]


def _scan(
    b: Tracer, step: Callable[..., list[Var]], shares: Var, state: list[Var], lengths: Var | None, back: bool
) -> list[Var]:
    """The output at every time, and then the last state."""
    count = shares.shape[0]

    def body(i: Var, old: Sequence[Var]) -> list[Var]:
        time = count - 1 - size_of(b, i) if back else size_of(b, i)
        new = step(row_of(shares, time), old)
        if lengths is None:
            return [b.constant(True), *new, new[0]]
        running = lengths > time
        kept = (b.op.where(running, *pair) for pair in zip(new, old, strict=True))
        return [b.constant(True), *kept, b.op.where(running, new[0], 0)]

    if count == 0:
        outputs = state[0].expand((0, *state[0].shape))
    elif count == 1:
        _, *state, outputs = body(b.tensor_of(0), state)
    else:
        *state, outputs = trace_loop(b, b.tensor_of(count), b.constant(True), state, body)
    outputs = outputs.reshape((count, *state[0].shape))
    if lengths is not None:
        state = [b.op.where(lengths > 0, part, 0) for part in state]
    return [flip(outputs, 0) if back else outputs, *state]


def _layer(
    b: Tracer,
    step: Step,
    defaults: tuple[str, ...],
    gates: int,
    x: Var,
    w: Var,
    r: Var,
    bias: Var | None,
    lengths: Var | None,
    initial: Sequence[Var | None],
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> list[Var]:
    """`bias` is what is added to the input's share of the gates, for each direction."""
    check_choice("direction", direction, ("forward", "reverse", "bidirectional"))
    for name, operand in ("X", x), ("W", w), ("R", r):
        check_rank(name, operand, 3)
    sides, each = 1 + (direction == "bidirectional"), len(defaults)
    functions = _read_activations(activations or defaults * sides, activation_alpha, activation_beta)
    if len(functions) < sides * each:
        raise ShapeError(f"it needs {sides * each} activations, not {len(functions)}")
    hidden = r.shape[2] if hidden_size is None else b.same(hidden_size, r.shape[2])
    for weights in w, r:
        b.same(weights.shape[0], sides, "weights for {} directions do not fit {}")
        b.same(weights.shape[1], gates * hidden, "the weights have {} rows, not {}")

    def swapped(y: Var) -> Var:
        return y.transpose((1, 0, 2)) if layout else y

    x = swapped(x)
    shape = sides, x.shape[1], hidden
    starts = [(b.constant(0, x.dtype) if part is None else swapped(part)).expand(shape) for part in initial]
    lengths = None if lengths is None else lengths.astype(INT64).reshape((x.shape[1], 1))
    results = []
    for side in range(sides):
        cell = Cell(side, pick(r, 0, side).transpose((1, 0)), functions[side * each :], clip)
        shares = x @ pick(w, 0, side).transpose((1, 0))
        shares = shares if bias is None else shares + pick(bias.reshape((sides, gates * hidden)), 0, side)
        state = [pick(part, 0, side) for part in starts]
        results.append(
            _scan(b, partial(step, cell), shares, state, lengths, side == 1 or direction == "reverse")
        )
    outputs, *final = zip(*results, strict=True)
    y = stack(outputs, 1)
    return [y.transpose((2, 0, 1, 3)) if layout else y, *(swapped(stack(parts, 0)) for parts in final)]


def _halves(bias: Var) -> tuple[Var, Var]:
    """The biases of the input, and those of the state."""
    check_rank("B", bias, 2)
    both = bias.reshape((bias.shape[0], 2, bias.shape[1] // 2))
    return pick(both, 1, 0), pick(both, 1, 1)


def _total(b: Tracer, bias: Var | None) -> Var | None:
    return None if bias is None else b.op.add(*_halves(bias))


@composite("RNN")
@in_float32
def rnn(
    b: Tracer,
    x: Var,
    w: Var,
    r: Var,
    bias: Var | None = None,
    lengths: Var | None = None,
    h: Var | None = None,
    **attributes: Any,
) -> list[Var]:
    def step(cell: Cell, share: Var, state: Sequence[Var]) -> list[Var]:
        return [cell.activate(0, state[0] @ cell.recurrence + share)]

    return _layer(b, step, ("Tanh",), 1, x, w, r, _total(b, bias), lengths, [h], **attributes)


@composite("GRU")
@in_float32
def gru(
    b: Tracer,
    x: Var,
    w: Var,
    r: Var,
    bias: Var | None = None,
    lengths: Var | None = None,
    h: Var | None = None,
    *,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> list[Var]:
    # The state's bias cannot join the input's where the reset gate scales it.
    early, late = _halves(bias) if bias is not None and linear_before_reset else (_total(b, bias), None)

    def step(cell: Cell, share: Var, state: Sequence[Var]) -> list[Var]:
        [old] = state
        own = old @ (cell.recurrence if linear_before_reset else cell.gates(cell.recurrence, 0, 2))
        own = own if late is None else own + pick(late, 0, cell.direction)
        update, reset = (cell.activate(0, cell.gates(own, k) + cell.gates(share, k)) for k in range(2))
        kept = (
            reset * cell.gates(own, 2)
            if linear_before_reset
            else (reset * old) @ cell.gates(cell.recurrence, 2)
        )
        return [(1 - update) * cell.activate(1, kept + cell.gates(share, 2)) + update * old]

    return _layer(b, step, ("Sigmoid", "Tanh"), 3, x, w, r, early, lengths, [h], **attributes)


@composite("LSTM")
@in_float32
def lstm(
    b: Tracer,
    x: Var,
    w: Var,
    r: Var,
    bias: Var | None = None,
    lengths: Var | None = None,
    h: Var | None = None,
    c: Var | None = None,
    peepholes: Var | None = None,
    *,
    input_forget: int = 0,
    **attributes: Any,
) -> list[Var]:
    def step(cell: Cell, share: Var, state: Sequence[Var]) -> list[Var]:
        total = state[0] @ cell.recurrence + share

        def gate(k: int, memory: Var) -> Var:
            if peepholes is None:
                return cell.activate(0, cell.gates(total, k))
            weights = peepholes.reshape((w.shape[0], 3, cell.recurrence.shape[0]))
            return cell.activate(
                0, cell.gates(total, k) + memory * pick(pick(weights, 0, cell.direction), 0, k)
            )

        admit = gate(0, state[1])
        keep = 1 - admit if input_forget else gate(2, state[1])
        memory = keep * state[1] + admit * cell.activate(1, cell.gates(total, 3))
        return [gate(1, memory) * cell.activations[2](memory), memory]

    defaults = "Sigmoid", "Tanh", "Tanh"
    return _layer(b, step, defaults, 4, x, w, r, _total(b, bias), lengths, [h, c], **attributes)
