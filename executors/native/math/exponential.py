"""exp and the functions made from it.

Each writes x as n ln 2 + r. A lane whose result is simply 0 gets there through a scale factor of
exactly 0, never by underflow, which costs a microcode assist on many processors.
"""

import math

from executors.native.llvm.values import F32, F64, Reg
from executors.native.math import coefficients
from executors.native.math.floats import (
    copysign,
    fma,
    layout,
    nearest,
    odd_polynomial,
    polynomial,
    power_of_two,
    remainder,
)

LN2 = math.log(2)
# ln 2 rounded to each kind, and what that leaves.
_LN2_PARTS = {F32: (LN2, -1.904654299957768e-09), F64: (LN2, 2.3190468138462996e-17)}
_EXP = {F32: (1, *coefficients.EXP), F64: (1, *coefficients.EXP_FLOAT64)}
_TANH = {F32: coefficients.TANH, F64: coefficients.TANH_FLOAT64}


def _reduce(x: Reg, offset: int) -> tuple[Reg, Reg]:
    """r, and a word whose low bits are n + offset."""
    n, exponent = nearest(x, 1 / LN2, offset)
    return remainder(x, n, _LN2_PARTS[x.kind]), exponent


def exp(x: Reg) -> Reg:
    _, fraction, bias = layout(x)
    x = x.min((bias + 1.25) * LN2)
    x = (x < -(bias + fraction) * LN2).select(-2 * bias * LN2, x)
    r, exponent = _reduce(x, 2 * bias)
    # 2^n may be subnormal or too large, so it is applied in two halves.
    both = exponent << (fraction - 1)
    field = (2 * bias + 1) << fraction
    lower, upper = both & field, (both + (1 << (fraction - 1))) & field
    return polynomial(r, _EXP[x.kind]) * lower.bits(x.kind) * upper.bits(x.kind)


def exp_to_float32(x: Reg) -> Reg:
    """exp of a float64, with no more range or accuracy than a float32 result needs."""
    n, exponent = nearest(x := x.min(90).max(-110), 1 / LN2, layout(x).bias)
    r = remainder(x, n, [LN2])
    return (polynomial(r, (1, *coefficients.EXP_FOR_POW)) * power_of_two(exponent, x)).to(F32)


def sigmoid(x: Reg) -> Reg:
    """2^n / (2^n + exp(-r)), with both sides scaled so that 2^n is never subnormal."""
    _, fraction, bias = layout(x)
    lift = fraction + 1
    x = x.min((lift + 2) * LN2).max(-(bias + lift) * LN2)
    r, exponent = _reduce(x, bias + lift)
    scale = power_of_two(exponent, x)
    mirrored = [c * (-1) ** k * 2.0**lift for k, c in enumerate(_EXP[x.kind])]
    return scale / fma(polynomial(r, mirrored[1:]), r, scale + mirrored[0])


def tanh(x: Reg) -> Reg:
    """The addition formula for n ln 2 / 2 + r, where the first term has the tanh (2^n - 1) / (2^n + 1)."""
    _, fraction, bias = layout(x)
    limit = (fraction + 5) * LN2 / 2
    x = x.min(limit).max(-limit)
    n, exponent = nearest(x, 2 / LN2, bias)
    # One part of ln 2 is enough, since tanh flattens faster than the error grows.
    r = remainder(x, n, [LN2 / 2])
    t = odd_polynomial(r, r * r, _TANH[x.kind])
    scale = power_of_two(exponent, x)
    below, above = -(1 - scale), scale + 1  # negated so that -0 stays -0
    return fma(above, t, below) / fma(below, t, above)


def _quarter_expm1(x: Reg) -> Reg:
    """A quarter of expm1 is finite wherever sinh and cosh are."""
    r, exponent = _reduce(x.min(89.5), layout(x).bias - 2)
    scale = power_of_two(exponent, x)
    return fma(fma(r * r, polynomial(r, coefficients.EXPM1), r), scale, scale - 0.25)


def _unless_tiny(x: Reg, result: Reg) -> Reg:
    """A quarter of a tiny number would lose bits, and the result there is x itself."""
    return (abs(x) < 2**-25).select(x, result)


def expm1(x: Reg) -> Reg:
    return _unless_tiny(x, _quarter_expm1(x.max(-20)) * 4)


def sinh(x: Reg) -> Reg:
    quarter = _quarter_expm1(abs(x))
    return _unless_tiny(x, copysign(fma(quarter, 2, quarter / (quarter + 0.25) * 0.5), x))


def cosh(x: Reg) -> Reg:
    quarter = _quarter_expm1(abs(x)) + 0.25
    return fma(quarter, 2, 0.125 / quarter)
