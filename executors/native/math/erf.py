"""The error function of float32, as one rational function."""

from executors.native.llvm.values import Reg
from executors.native.math import coefficients
from executors.native.math.floats import fma, polynomial


def erf(x: Reg) -> Reg:
    """x P / (z P / 4 + R) for z = x^2.

    With P on both sides, its rounding errors cancel for large x, where a plain P / Q is off by 6 ULP.
    Beyond the bound on z the quotient grows with x, so the last clamp gives exactly 1 or -1.
    """
    z = (x * x).min(16)
    p, r = polynomial(z, coefficients.ERF[:6]), polynomial(z, coefficients.ERF[6:])
    return (x * p / fma(z * 0.25, p, r)).min(1).max(-1)
