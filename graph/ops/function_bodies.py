"""The operators that expand through the function body which ONNX publishes for them."""

from importlib import import_module
from typing import Any

from graph.registry import composite, is_defined
from graph.tracer import Tracer
from graph.var import Var

# A list, since asking `onnx` would import it for every model.
NAMES = (
    "Attention",
    "CausalConvWithState",
    "GeGLU",
    "GroupedMatMul",
    "LinearAttention",
    "LogCumSumExp",
    "NegativeLogLikelihoodLoss",
    "RotaryEmbedding",
    "SoftmaxCrossEntropyLoss",
    "SwiGLU",
)


def expand_body(
    b: Tracer, name: str, operands: tuple[Var | None, ...], outputs: int, attributes: dict[str, Any]
) -> list[Var]:
    types = [None if var is None else var.type for var in operands]
    body = import_module("graph.onnx.functions").standard_body(name, types, outputs, attributes)
    return b.inline(body, [var for var in operands if var is not None], str(b.origin))


def _define(name: str) -> None:
    @composite(name)
    def expand(b: Tracer, *operands: Var | None, outputs: int, **attributes: Any) -> list[Var]:
        return expand_body(b, name, operands, outputs, attributes)


def define_the_rest() -> None:
    """Runs after every family has been imported, so that a definition of our own comes first."""
    for name in NAMES:
        if not is_defined(name):
            _define(name)
