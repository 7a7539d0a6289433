"""The circular functions of float32 and their inverses."""

import math

from executors.native.llvm.values import F32, I32, U32, Reg
from executors.native.math import coefficients, libm
from executors.native.math.floats import copysign, fma, nearest, odd_polynomial, polynomial, remainder

# Pi as a sum of three float32, each rounded down. They are enough for arguments up to _HUGE.
_PI_PARTS = (3.141592502593994, 1.5099578831723193e-07, 1.078060505991553e-14)
_HUGE = 2**20


def _flip(x: Reg, count: Reg) -> Reg:
    """Negates the lanes where `count` is odd."""
    return (x.bits(U32) ^ (count << 31)).bits(F32)


def _sine(x: Reg, half_turns: Reg, count: Reg) -> Reg:
    r = remainder(x, half_turns, _PI_PARTS)
    return _flip(odd_polynomial(r, r * r, coefficients.SIN), count)


def sin(x: Reg) -> Reg:
    return libm.patch("sin", abs(x) > _HUGE, _sine(x, *nearest(x, 1 / math.pi)), x)


def cos(x: Reg) -> Reg:
    a = abs(x)
    n, count = nearest(a + math.pi / 2, 1 / math.pi)
    return libm.patch("cos", a > _HUGE, _sine(a, n - 0.5, count), x)


def tan(x: Reg) -> Reg:
    n, count = nearest(x, 2 / math.pi)
    r = remainder(x, n, [part / 2 for part in _PI_PARTS])
    square = r * r
    top = odd_polynomial(r, square, coefficients.TAN[:1])
    bottom = polynomial(square, (1, *coefficients.TAN[1:]))
    odd = (count << 31).bits(I32) < 0
    return libm.patch("tan", abs(x) > _HUGE, odd.select(-bottom, top) / odd.select(top, bottom), x)


def _small_arcsine(x: Reg) -> tuple[Reg, Reg]:
    """Where |x| > 1/2, and an angle: half of acos |x| there, and asin |x| elsewhere."""
    a = abs(x)
    outer = a > 0.5
    square = (a * a).min(fma(a, -0.5, 0.5))
    return outer, odd_polynomial(outer.select(square.intrinsic("sqrt"), a), square, coefficients.ASIN)


def asin(x: Reg) -> Reg:
    outer, angle = _small_arcsine(x)
    return copysign(outer.select(fma(angle, -2, math.pi / 2), angle), x)


def acos(x: Reg) -> Reg:
    outer, angle = _small_arcsine(x)
    angle = copysign(angle, x)
    return outer.select(fma(angle, 2, (x < 0).select(x.like(math.pi), 0)), math.pi / 2 - angle)


def atan(x: Reg) -> Reg:
    a = abs(x)
    t = a.min(1) / a.max(1)
    angle = odd_polynomial(t, t * t, coefficients.ATAN)
    return copysign((a > 1).select(math.pi / 2 - angle, angle), x)
