"""Rewrites that trade the last digits, or the behaviour at the ends of the range, for speed."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from attrs import define

from graph.registry import Primitive, operator_type
from graph.rewrites import producer
from graph.tracer import Tracer
from graph.types import FLOAT32, FLOAT64, TensorType, Type
from graph.var import Var

MAX_POWER = 8


def cancel_log_of_exp(out: TensorType, x: Var) -> Var | None:
    """Differs where the exponential overflows or underflows."""
    inner = producer(x, "exp")
    return inner[1][0] if inner else None


def multiply_by_reciprocal(out: TensorType, x: Var, y: Var) -> Var | None:
    """For a divisor that is broadcast. It rounds twice, and a subnormal divisor overflows."""
    return x * (1 / y) if y.size != x.size and out.shape == x.shape else None


def expand_power(out: TensorType, x: Var, y: Var) -> Var | None:
    """Small whole and half powers, as products and a square root. Each step rounds."""
    if y.known is None or y.known.size != 1 or out.shape != x.shape:
        return None
    power = float(y.known.item())
    if not 0 < abs(power) <= MAX_POWER or power % 0.5:
        return None
    first, *others = [x] * int(abs(power)) + ([x.apply("sqrt", x)] if power % 1 else [])
    for factor in others:
        first = first * factor
    return first if power > 0 else 1 / first


RULES: dict[str, Callable[..., Var | None]] = {
    "log": cancel_log_of_exp,
    "div": multiply_by_reciprocal,
    "pow": expand_power,
}


@define(eq=False)
class ApproximatingTracer(Tracer):
    """Approximates within the nodes of the types in `only`, or within all if there are none."""

    only: Collection[str] = ()

    def _rewrite(
        self, op: Primitive, operands: list[Var], attributes: dict[str, Any], out: Type
    ) -> tuple[str, Var] | None:
        exact = super()._rewrite(op, operands, attributes, out)
        if exact or not self.rewrite or op.name not in RULES or operands[0].dtype not in (FLOAT32, FLOAT64):
            return exact
        if self.only and operator_type(self.origin.operator) not in self.only:
            return None
        result = RULES[op.name](out, *operands)
        return None if result is None else (RULES[op.name].__name__, result)
