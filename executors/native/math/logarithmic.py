"""log and the functions made from it. Each writes its argument as 2^e (1 + f), with 1 + f near 1."""

import math
import struct
from collections.abc import Sequence

from executors.native.llvm.values import F32, F64, I32, Reg
from executors.native.math import coefficients
from executors.native.math.exponential import LN2
from executors.native.math.floats import copysign, fma, layout, polynomial

_LOG = {F32: coefficients.LOG, F64: coefficients.LOG_FLOAT64}
_ROOT_HALF_BITS = {
    kind: int.from_bytes(struct.pack(code, math.sqrt(0.5)), "big")
    for kind, code in ((F32, ">f"), (F64, ">d"))
}


def _split(x: Reg, scaled: Reg | None = None) -> tuple[Reg, Reg]:
    """e and f of a normal number. `scaled` marks lanes that were multiplied by 2^fraction to become one."""
    word, fraction, bias = layout(x)
    root_half = _ROOT_HALF_BITS[x.kind]
    moved = x.bits(word) + ((bias << fraction) - root_half)
    mantissa = ((moved & ((1 << fraction) - 1)) + root_half).bits(x.kind)
    # Placed in the low bits of 2^fraction, since AVX2 cannot convert 64-bit integers.
    field = ((moved >> fraction) | ((bias + fraction) << fraction)).bits(x.kind)
    zero = x.like(2**fraction + bias)
    return field - (zero if scaled is None else scaled.select(zero.number + fraction, zero)), mantissa - 1


def _join(x: Reg, e: Reg, f: Reg, terms: Sequence[float]) -> Reg:
    """log x from its parts. Where x is not positive and finite, they are arbitrary finite numbers."""
    special = x.eq(0).select(x.like(-math.inf), math.nan)
    e = (x > 0).select(x.eq(math.inf).select(x, e), special)
    return fma(e, LN2, fma(f * f, polynomial(f, terms), f))


def log(x: Reg) -> Reg:
    _, fraction, bias = layout(x)
    subnormal = x < 2.0 ** (1 - bias)
    return _join(x, *_split(subnormal.select(x * 2.0**fraction, x), subnormal), _LOG[x.kind])


def log_to_float64(x: Reg) -> Reg:
    """log of a float32, with the ten or so further bits that a product in the exponent needs."""
    wide = x.to(F64)
    return _join(wide, *_split(wide), coefficients.LOG_FOR_POW)


def log1p(x: Reg) -> Reg:
    total = x + 1
    e, f = _split(total)
    # What the sum lost is added back, times 2^-e. The bounds keep that finite whatever x is.
    lost = x.min(2**24).max(-1)
    lost = lost - ((lost + 1) - 1)
    scale = ((127 - e.min(126).to(I32)) << 23).bits(F32)
    return copysign(_join(total, e, fma(lost, scale, f), coefficients.LOG), x)


def _log_of_twice_if_huge(x: Reg, excess: Reg) -> Reg:
    """log(1 + excess), where `excess` tends to 2 x but is found through a square that may overflow."""
    huge = x > 2**26
    return log1p(huge.select(x, excess)) + huge.select(x.like(LN2), 0)


def asinh(x: Reg) -> Reg:
    a = abs(x)
    excess = fma(a, a / (fma(a, a, 1).intrinsic("sqrt") + 1), a)
    return copysign(_log_of_twice_if_huge(a, excess), x)


def acosh(x: Reg) -> Reg:
    excess = (x - 1) + fma(x, x, -1).intrinsic("sqrt")
    return (x < 1).select(math.nan, _log_of_twice_if_huge(x, excess))


def atanh(x: Reg) -> Reg:
    a = abs(x)
    return copysign(log1p((a + a) / (1 - a)) * 0.5, x)
