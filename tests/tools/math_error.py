"""Measures the error of the vector math, in units in the last place (ULP).

python -m tests.tools.math_error [--stride N] [--between LOW HIGH] [function ...]
"""

import argparse
import ctypes
from functools import cache, partial

import numpy as np

from executors.native.llvm import jit
from executors.native.llvm.function import Function, Module
from executors.native.llvm.values import F32, F64, I64, PTR
from executors.native.math import FUNCTIONS, libm
from executors.native.target import host

BINARY = ("pow", "fmod")


def loop(generate, arity, kind, lanes, target):
    """A module whose `run(count, out, *operands)` applies `generate` to whole vectors."""
    module = Module(target)
    f = Function(module, [I64, *[PTR] * (arity + 1)])
    count, out, *operands = f.args
    with f.range(0, count, lanes) as i:
        f.store(out.at(i, kind), generate(*(f.load(x.at(i, kind), kind, lanes) for x in operands)))
    module.add(f, "run")
    return module


@cache
def _library(*arguments):
    return jit.link([jit.compile_module(loop(*arguments))], ["run"])


def apply(generate, *operands, lanes=16, target=None):
    dtype, count = operands[0].dtype, len(operands[0])
    library = _library(generate, len(operands), F32 if dtype == np.float32 else F64, lanes, target or host())
    padded = [np.concatenate([x, np.zeros(-count % lanes, dtype)]) for x in operands]
    out = np.empty_like(padded[0])
    run = ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.c_void_p] * (len(operands) + 1))(library["run"])
    run(count, *(array.ctypes.data for array in (out, *padded)))
    return out[:count]


_libm_erf = partial(libm.call, "erf")
_NOT_IN_NUMPY = {
    "erf": lambda x: apply(_libm_erf, x.astype(np.float64)),
    "sigmoid": lambda x: np.exp(np.minimum(x, 0)) / (1 + np.exp(-abs(x))),
}


@np.errstate(all="ignore")
def reference(name, *operands):
    """In the next wider type."""
    wide = np.float64 if operands[0].dtype == np.float32 else np.longdouble
    return (_NOT_IN_NUMPY.get(name) or getattr(np, name))(*(x.astype(wide) for x in operands))


@np.errstate(all="ignore")
def ulp_error(actual, exact):
    """Infinite where a NaN, an infinity or a sign is wrong."""
    rounded = exact.astype(actual.dtype)
    # The gap below, so that a result next to a power of two is held to the smaller unit.
    magnitude = abs(rounded)
    below = (magnitude.view(f"u{actual.itemsize}") - (magnitude > 0)).view(actual.dtype)
    unit = np.maximum(magnitude - below, np.finfo(actual.dtype).smallest_subnormal)
    error = abs(actual - exact) / unit
    error[~np.isfinite(error) | (np.signbit(actual) != np.signbit(rounded))] = np.inf
    error[(np.isinf(rounded) & (actual == rounded)) | (np.isnan(rounded) & np.isnan(actual))] = 0
    return error


def floats(start, stop, stride):
    """The float32 with these bit patterns."""
    return np.arange(start, stop, stride, dtype=np.int64).astype(np.uint32).view(np.float32)


@np.errstate(all="ignore")
def operands_for(name, x):
    """A second operand is drawn so that the results spread over all that the function can give."""
    if name not in BINARY:
        return [x]
    random = np.random.default_rng(0)
    if name == "fmod":
        return [x, (x * 2 ** random.uniform(-30, 2, len(x)) * random.choice([-1, 1], len(x))).astype(x.dtype)]
    y = random.uniform(-155, 130, len(x)) / np.log2(abs(x))
    return [x, np.where(x < 0, np.rint(y), y).astype(x.dtype)]


def worst(name, *operands, **options):
    """The largest error, and the operands that give it."""
    error = ulp_error(apply(FUNCTIONS[name], *operands, **options), reference(name, *operands))
    at = error.argmax()
    return float(error[at]), [float(x[at]) for x in operands]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("functions", nargs="*", default=list(FUNCTIONS))
    parser.add_argument("--stride", type=int, default=15, help="between the float32 bit patterns tried")
    parser.add_argument("--between", type=float, nargs=2, help="try only these magnitudes")
    options = parser.parse_args()
    low, high = np.float32(options.between).view(np.uint32).tolist() if options.between else (0, 2**31)
    span = options.stride * 15_000  # small enough to stay in the cache
    for name in options.functions:
        chunks = (
            floats(sign + start, sign + min(start + span, high), options.stride)
            for sign in (0, 2**31)
            for start in range(low, high, span)
        )
        error, at = max(worst(name, *operands_for(name, x)) for x in chunks)
        print(f"{name:8} {error:5.2f} ULP at {at}", flush=True)


if __name__ == "__main__":
    main()
