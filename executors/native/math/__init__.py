"""Elementary functions of float32 and float64 registers with any power-of-two number of lanes.

The inline code relies on fused multiply-add. A target without it calls the C library, and so do
the float64 functions that have no inline form. docs/numerics.md lists the errors.
"""

from collections.abc import Callable
from functools import partial

from executors.native.llvm.values import F32, Reg
from executors.native.math import binary, erf, exponential, libm, logarithmic, trigonometric

_INLINE: dict[str, Callable[..., Reg]] = {
    "exp": exponential.exp,
    "expm1": exponential.expm1,
    "sigmoid": exponential.sigmoid,
    "sinh": exponential.sinh,
    "cosh": exponential.cosh,
    "tanh": exponential.tanh,
    "log": logarithmic.log,
    "log1p": logarithmic.log1p,
    "asinh": logarithmic.asinh,
    "acosh": logarithmic.acosh,
    "atanh": logarithmic.atanh,
    "sin": trigonometric.sin,
    "cos": trigonometric.cos,
    "tan": trigonometric.tan,
    "asin": trigonometric.asin,
    "acos": trigonometric.acos,
    "atan": trigonometric.atan,
    "erf": erf.erf,
    "pow": binary.power,
    "fmod": binary.fmod,
}
INLINE_FLOAT64 = {"exp", "sigmoid", "tanh", "log"}


def _generate(name: str, *operands: Reg) -> Reg:
    x = operands[0]
    fuses = x.f.target.has("fma") or not x.f.target.is_x86
    if fuses and (x.kind == F32 or name in INLINE_FLOAT64):
        return _INLINE[name](*operands)
    return libm.sigmoid(x) if name == "sigmoid" else libm.call(name, *operands)


FUNCTIONS: dict[str, Callable[..., Reg]] = {name: partial(_generate, name) for name in _INLINE}
