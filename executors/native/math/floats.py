"""What the function families share: the layout of a float, polynomials and rounding."""

from collections.abc import Sequence
from typing import NamedTuple

from executors.native.llvm.values import F32, U32, U64, Kind, Operand, Reg


class Layout(NamedTuple):
    word: Kind  # the unsigned integer of the same width
    fraction: int  # bits
    bias: int


def layout(x: Reg) -> Layout:
    return Layout(U32, 23, 127) if x.kind == F32 else Layout(U64, 52, 1023)


def fma(a: Reg, b: Operand, c: Operand) -> Reg:
    return a.intrinsic("fma", b, c)


def copysign(magnitude: Reg, sign: Reg) -> Reg:
    return magnitude.intrinsic("copysign", sign)


def polynomial(x: Reg, coefficients: Sequence[float]) -> Reg:
    """The lowest power comes first."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def odd_polynomial(x: Reg, square: Reg, coefficients: Sequence[float]) -> Reg:
    """x + c[0] x^3 + c[1] x^5 + ..."""
    # Adding 0 makes the cube of -0 positive, so that a negative c[0] leaves the result at -0.
    return fma(fma(x, square, 0), polynomial(square, coefficients), x)


def nearest(x: Reg, factor: float, offset: int = 0) -> tuple[Reg, Reg]:
    """The integer n nearest to x * factor: as a float, and as a word whose low bits are n + offset."""
    word, fraction, _ = layout(x)
    shifter = 1.5 * 2**fraction + offset
    shifted = fma(x, factor, shifter)
    return shifted - shifter, shifted.bits(word)


def remainder(x: Reg, n: Reg, parts: Sequence[float]) -> Reg:
    """x - n * sum(parts). With positive parts, -0 stays -0."""
    for part in parts:
        x = fma(n, -part, x)
    return x


def power_of_two(exponent: Reg, like: Reg) -> Reg:
    """The float whose exponent field is the low bits of `exponent`. A field of 0 gives 0."""
    return (exponent << layout(like).fraction).bits(like.kind)
