"""Stands in for the C library, which a GPU lacks, in the hard cases of the float32 functions.

Each takes float32 values that were widened to float64.
"""

import math
from collections.abc import Callable
from functools import cache

import numpy as np

from executors.native.llvm.values import F32, F64, I64, U32, U64, Reg
from executors.native.math.floats import copysign, polynomial

_PRECISION = 320  # bits of pi


@cache
def _turns() -> bytes:
    """For each exponent field, the first 96 bits of the fraction of a turn that one unit in the last place is."""

    def arctangent(inverse: int) -> int:
        terms = range(1, _PRECISION, 2)
        return sum((1 << _PRECISION) // (inverse**k * k) * (1 if k % 4 == 1 else -1) for k in terms)

    turn = 32 * arctangent(5) - 8 * arctangent(239)  # Machin's formula
    fractions = ((1 << (_PRECISION + 96 + field - 150)) // turn % (1 << 96) for field in range(256))
    return np.array([(bits >> 32, bits % (1 << 32)) for bits in fractions], np.uint64).tobytes()


def _sine_and_cosine(x: Reg) -> tuple[Reg, Reg]:
    """Of a large number, whose whole turns drop out of an integer product."""
    f, word = x.f, x.to(F32).bits(U32).to(U64)
    units, entry = (
        (word & 0x7FFFFF) | 0x800000,
        f.symbol(f.module.constant(_turns())).at((word >> 19) & 0xFF0),
    )
    turn = units * f.load(entry, U64) + (units * f.load(entry.at(8), U64) >> 32)
    quadrant = (turn + (1 << 61)) >> 62
    r = (turn - (quadrant << 62)).bits(I64).to(F64) * (2 * math.pi / 2**64) + (x - x)
    cosine, sine = (
        polynomial(r * r, [(-1) ** k / math.factorial(2 * k + odd) for k in range(8)]) for odd in (0, 1)
    )
    sine *= r
    swaps = (quadrant & 1).ne(0)
    sine, cosine = swaps.select(cosine, sine), swaps.select(-sine, cosine)
    flips = (quadrant & 2).ne(0)
    return (flips ^ (x < 0)).select(-sine, sine), flips.select(-cosine, cosine)


def _tan(x: Reg) -> Reg:
    sine, cosine = _sine_and_cosine(x)
    return sine / cosine


def _fmod(x: Reg, y: Reg) -> Reg:
    """Long division, in which every subtraction is exact."""
    f, divisor, fraction = x.f, abs(y), (1 << 52) - 1
    defined = (abs(x) < math.inf) & (divisor > 0)
    rest = f.cell(defined.select(abs(x), math.nan))
    with f.forever() as proceed:
        left = rest.get()
        proceed(left >= divisor)
        scaled = ((left.bits(U64) & ~fraction) | (divisor.bits(U64) & fraction)).bits(F64)
        rest.set(left - (scaled > left).select(scaled * 0.5, scaled))
    return copysign(rest.get(), x)


FUNCTIONS: dict[str, Callable[..., Reg]] = {
    "sin": lambda x: _sine_and_cosine(x)[0],
    "cos": lambda x: _sine_and_cosine(x)[1],
    "tan": _tan,
    "fmod": _fmod,
}
