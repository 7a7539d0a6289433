"""Elementary functions of float32 and float64 registers with any power-of-two number of lanes."""

from collections.abc import Callable
from functools import partial

from executors.native.llvm.values import Reg
from executors.native.math import libm


def _sigmoid(x: Reg) -> Reg:
    small = libm.call("exp", -abs(x))
    return (x < 0).select(small, 1) / (small + 1)


_NAMES = "exp expm1 log log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf pow fmod"
FUNCTIONS: dict[str, Callable[..., Reg]] = {name: partial(libm.call, name) for name in _NAMES.split()}
FUNCTIONS["sigmoid"] = _sigmoid
