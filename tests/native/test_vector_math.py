import ctypes
import re

import numpy as np
import pytest

from executors.native.llvm import jit
from executors.native.llvm.values import F32, F64
from executors.native.math import FUNCTIONS
from executors.native.target import LEVELS, describe, host
from tests.tools.math_error import BINARY, apply, floats, loop, operands_for, reference, ulp_error, worst

BOUND = 4  # ULP
X86 = "x86_64-unknown-linux-gnu"
TARGETS = {
    "avx2": describe(X86, *LEVELS["avx2"]),
    "avx512": describe(X86, *LEVELS["avx512"]),
    "aarch64": describe("aarch64-unknown-linux-gnu", "generic", "+neon"),
}
every_function = pytest.mark.parametrize("name", FUNCTIONS)


@np.errstate(over="ignore")
def special_values(dtype):
    """Where a function overflows, vanishes or changes formula, with the neighbours and both signs."""
    info = np.finfo(dtype)
    limits = [info.smallest_subnormal, info.smallest_normal, info.max]
    logs = [abs(np.log(np.float64(limit))) + k * np.log(2) for limit in limits for k in (0, 1)]
    plain = [
        0,
        2**-25,
        0.5,
        1,
        2,
        2.5,
        3,
        4,
        np.pi / 2,
        np.pi,
        2**20,
        2**23 + 1,
        2**24,
        2**26,
        np.inf,
        np.nan,
    ]
    x = np.array([*limits, *logs, *plain], dtype)
    x = np.concatenate([x, np.nextafter(x, dtype(0)), np.nextafter(x, dtype(np.inf))])
    return np.concatenate([x, -x])


def cases(name, x):
    special = special_values(x.dtype.type)
    grids = np.meshgrid(*[special] * (1 + (name in BINARY)))
    return [np.concatenate([a, b.ravel()]) for a, b in zip(operands_for(name, x), grids, strict=True)]


def assert_accurate(name, *operands, **options):
    error, at = worst(name, *operands, **options)
    assert error <= BOUND, f"{name}{at} is off by {error} ULP"


@every_function
def test_float32_is_accurate(name):
    assert_accurate(name, *cases(name, floats(0, 2**32, 2039)))


@every_function
@pytest.mark.parametrize("lanes", [1, 2, 8])
def test_lanes_do_not_change_the_result(name, lanes):
    operands = cases(name, floats(0, 2**32, 65521))
    narrow, wide = (apply(FUNCTIONS[name], *operands, lanes=n) for n in (lanes, 16))
    np.testing.assert_array_equal(narrow, wide)
    assert_accurate(name, *operands, lanes=lanes)


@every_function
@pytest.mark.skipif(not host().is_x86, reason="only x86-64 may lack FMA")
def test_float32_is_accurate_without_fma(name):
    target = describe(host().triple, *LEVELS["sse2"])
    assert_accurate(name, *cases(name, floats(0, 2**32, 65521)), lanes=4, target=target)


@every_function
@pytest.mark.parametrize("lanes", [1, 8])
def test_float64_is_accurate(name, lanes):
    random = np.random.default_rng(0)
    anywhere = random.integers(0, 2**64, 10_000, np.uint64).view(np.float64)
    x = np.concatenate([anywhere, *(random.uniform(-limit, limit, 10_000) for limit in (2, 20, 760))])
    assert_accurate(name, *cases(name, x), lanes=lanes)


@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
def test_reduction_survives_multiples_of_half_pi(name):
    assert_accurate(name, (np.arange(700_000) * (np.pi / 2)).astype(np.float32))


@pytest.mark.parametrize("name", ["erf", "tanh", "sigmoid", "sin", "cos"])
def test_bounded_functions_stay_within_one(name):
    x = np.concatenate([floats(0x3F000000, 0x42000000, 31), floats(0x49000000, 0x49800000, 5)])
    assert abs(apply(FUNCTIONS[name], np.concatenate([x, -x]))).max() == 1


@pytest.mark.parametrize(
    ("name", "x", "expected"),
    [
        ("exp", [0, -104, -1e4, -3.4e38, -np.inf], [1, 0, 0, 0, 0]),
        ("sigmoid", [0, 20, np.inf, -105, -np.inf], [0.5, 1, 1, 0, 0]),
        ("erf", [4, 1e30, np.inf, -4, -np.inf], [1, 1, 1, -1, -1]),
        ("tanh", [10, np.inf, -10, -np.inf], [1, 1, -1, -1]),
        ("expm1", [-20, -np.inf], [-1, -1]),
        ("log", [1], [0]),
        ("sin", [np.pi / 2], [1]),
        ("cos", [0, np.pi], [1, -1]),
        ("cosh", [0], [1]),
        ("acos", [1], [0]),
    ],
)
def test_exact_values(name, x, expected):
    assert apply(FUNCTIONS[name], np.float32(x)).tolist() == expected


@pytest.mark.skipif(not host().has("fma"), reason="reads an x86-64 flag, after inline code")
@pytest.mark.parametrize("name", ["exp", "sigmoid"])
def test_results_of_zero_do_not_underflow(name):
    def underflows(x):
        process, flag = ctypes.CDLL(None), 0x10
        apply(FUNCTIONS[name], x)  # compiles it
        process.feclearexcept(flag)
        apply(FUNCTIONS[name], x)
        return bool(process.fetestexcept(flag))

    assert underflows(np.float32([-100]))
    assert not underflows(np.float32([*np.linspace(-105, -1000, 10_000), -3.4e38, -np.inf]))


def test_integer_powers_are_exact():
    x, y = (grid.ravel() for grid in np.meshgrid(np.arange(-300.0, 301), np.arange(25.0)))
    fits = abs(x**y) <= 2**24
    assert apply(FUNCTIONS["pow"], np.float32(x[fits]), np.float32(y[fits])).tolist() == (x**y)[fits].tolist()


def test_fmod_is_exact():
    operands = cases("fmod", floats(0, 2**32, 16381))
    np.testing.assert_array_equal(apply(FUNCTIONS["fmod"], *operands), reference("fmod", *operands))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("kind", [F32, F64], ids=["float32", "float64"])
def test_inline_functions_are_vector_code(target, kind):
    names = ["exp", "log", "tanh", "sigmoid"] if kind == F64 else FUNCTIONS
    for name in names:
        module = loop(FUNCTIONS[name], 1 + (name in BINARY), kind, 16, TARGETS[target])
        text = jit.compile_module(module, assembly=True).decode()
        body = text[text.index("\nrun:") :]
        assert not re.search(
            r"\tv(fn?m\w+|add|sub|mul|div|cvt\w+)s[sd]\t|\tf(n?madd|mul|div)\t[sd]\d", body
        ), name
        assert bool(re.search(r"\t(callq|bl)\t", body)) == (name in ("sin", "cos", "tan", "fmod")), name


@pytest.mark.parametrize(
    ("actual", "exact", "expected"),
    [
        (1 + 2**-22, 1 + 2**-23, 1),
        (2**-148, 0, 2),
        (-0.0, 0, np.inf),
        (np.nan, 1, np.inf),
        (1, np.nan, np.inf),
    ],
)
def test_the_measure_sees_errors(actual, exact, expected):
    assert ulp_error(np.float32([actual]), np.float64([exact])).tolist() == [expected]
