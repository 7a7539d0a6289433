"""Activation functions. Each lets NaN through, unless ONNX defines it by a comparison."""

import math
from collections.abc import Callable

from graph.dims import symbols_in
from graph.ops.common import as_stored, check_choice, in_float32, positions, reduce
from graph.registry import composite
from graph.rewrites import producer
from graph.tracer import Tracer
from graph.types import FLOAT64, is_float
from graph.var import Var


@composite("Relu")
@in_float32
def relu(b: Tracer, x: Var) -> Var:
    return b.op.maximum(x, 0)


@composite("LeakyRelu")
@in_float32
def leaky_relu(b: Tracer, x: Var, *, alpha: float = 0.01) -> Var:
    return b.op.where(x < 0, x * alpha, x)


@composite("PRelu")
@in_float32
def prelu(b: Tracer, x: Var, slope: Var) -> Var:
    return b.op.where(x < 0, x * slope, x)


@composite("ThresholdedRelu")
def thresholded_relu(b: Tracer, x: Var, *, alpha: float = 1.0) -> Var:
    return b.op.where(as_stored(x) > alpha, x, 0)


@composite("Elu")
@in_float32
def elu(b: Tracer, x: Var, *, alpha: float = 1.0) -> Var:
    return b.op.where(x < 0, b.op.expm1(x) * alpha, x)


@composite("Selu")
@in_float32
def selu(b: Tracer, x: Var, *, alpha: float = 1.67326319217681884, gamma: float = 1.05070102214813232) -> Var:
    return b.op.Elu(x, alpha=alpha) * gamma


@composite("Celu")
@in_float32
def celu(b: Tracer, x: Var, *, alpha: float = 1.0) -> Var:
    return b.op.where(x < 0, b.op.expm1(x / alpha) * alpha, x)


@composite("HardSigmoid")
@in_float32
def hard_sigmoid(b: Tracer, x: Var, *, alpha: float = 0.2, beta: float = 0.5) -> Var:
    return b.op.Clip(x * alpha + beta, 0, 1)


@composite("HardSwish")
@in_float32
def hard_swish(b: Tracer, x: Var) -> Var:
    return x * b.op.HardSigmoid(x, alpha=1 / 6)


@composite("Swish")
@in_float32
def swish(b: Tracer, x: Var, *, alpha: float = 1.0) -> Var:
    return x * b.op.sigmoid(x * alpha)


@composite("Softplus")
@in_float32
def softplus(b: Tracer, x: Var) -> Var:
    return b.op.maximum(x, 0) + b.op.log1p(b.op.exp(-abs(x)))


@composite("Softsign")
@in_float32
def softsign(b: Tracer, x: Var) -> Var:
    return x / (1 + abs(x))


@composite("Mish")
@in_float32
def mish(b: Tracer, x: Var) -> Var:
    return x * b.op.tanh(b.op.Softplus(x))


@composite("Gelu")
@in_float32
def gelu(b: Tracer, x: Var, *, approximate: str = "none") -> Var:
    check_choice("approximate", approximate, ("none", "tanh"))
    if approximate == "tanh":
        return x * 0.5 * (1 + b.op.tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)))
    return x * 0.5 * (1 + b.op.erf(x * math.sqrt(0.5)))


@composite("Shrink")
@in_float32
def shrink(b: Tracer, x: Var, *, bias: float = 0.0, lambd: float = 0.5) -> Var:
    y = x if is_float(x.dtype) else x.astype(FLOAT64)
    return b.op.where(y < -lambd, y + bias, b.op.where(y > lambd, y - bias, 0)).astype(x.dtype)


def _along_axis(name: str) -> Callable[[Callable[..., Var]], None]:
    def declare(function: Callable[..., Var]) -> None:
        @composite(name)
        def expand(b: Tracer, x: Var, *, axis: int = -1) -> Var:
            # Old opsets flatten first. Looking past that keeps the axes of an attention's scores apart.
            reshape = producer(x, "reshape") if x.axis(axis) == x.rank - 1 else None
            source = reshape[1][0] if reshape else x
            keeps_literals = symbols_in(source.shape) <= symbols_in(x.shape)
            if source is not x and source.shape[-1:] == x.shape[-1:] and keeps_literals:
                return expand(b, source).reshape(x.shape)
            return in_float32(function)(b, x, axis=x.axis(axis))

    return declare


@_along_axis("Softmax")
def softmax(b: Tracer, x: Var, axis: int) -> Var:
    powers = b.op.exp(x - reduce(x, "max", [axis]))
    return powers * (1 / reduce(powers, "sum", [axis]))


@_along_axis("LogSoftmax")
def log_softmax(b: Tracer, x: Var, axis: int) -> Var:
    shifted = x - reduce(x, "max", [axis])
    return shifted - b.op.log(reduce(b.op.exp(shifted), "sum", [axis]))


@_along_axis("Hardmax")
def hardmax(b: Tracer, x: Var, axis: int) -> Var:
    return x if x.size == 0 else (positions(b, x.shape, axis) == b.op.ArgMax(x, axis=axis)).astype(x.dtype)
