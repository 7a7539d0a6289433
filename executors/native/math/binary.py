"""pow and fmod of float32, both through float64 arithmetic."""

import math

from executors.native.llvm.values import F32, F64, I32, Reg
from executors.native.math import libm
from executors.native.math.exponential import exp_to_float32
from executors.native.math.floats import copysign, fma
from executors.native.math.logarithmic import log_to_float64


def _is_fraction(x: Reg) -> Reg:
    """True of NaN, and false of the infinities."""
    return x.intrinsic("trunc").ne(x)


def power(x: Reg, y: Reg) -> Reg:
    a = abs(x)
    magnitude = (a.eq(1) | y.eq(0)).select(1, exp_to_float32(log_to_float64(a) * y.to(F64)))
    fraction = _is_fraction(y)
    negative = (x.bits(I32) < 0) & ~fraction & _is_fraction(y * 0.5)
    undefined = (x < 0) & (x > -math.inf) & fraction
    return undefined.select(math.nan, negative.select(-magnitude, magnitude))


def fmod(x: Reg, y: Reg) -> Reg:
    """Exact: below 2^24, rounding to float64 never carries a quotient of float32 up to an integer."""
    a, b = abs(x), abs(y)
    wide_a, wide_b = a.to(F64), b.to(F64)
    rest = fma(-(wide_a / wide_b).intrinsic("trunc"), wide_b, wide_a).to(F32)
    easy = (a * 2**-24 < b) & (b < math.inf)
    return libm.patch("fmod", ~easy, copysign(rest, x), x, y)
