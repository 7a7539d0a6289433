"""Fits the coefficients of the vector math, and prints executors/native/math/coefficients.py.

Each fit minimises the largest relative error by Lawson's reweighted least squares. Coefficients are
rounded one at a time, and the rest are fitted again to make up for it. The float64 fits need a long
double that is wider than a double, as on x86-64.
"""

import math

import numpy as np

WIDE = np.longdouble
LN2 = np.log(WIDE(2))


def nodes(low, high, count=600):
    """Chebyshev points, which are dense at the ends, where the error swings fastest."""
    return low + (high - low) * (1 - np.cos(np.pi * (np.arange(count, dtype=WIDE) + 0.5) / count)) / 2


def powers(x, exponents):
    return np.stack([x**k for k in exponents], axis=1)


def fit(target, top, top_terms, bottom, bottom_terms, dtype):
    """Finds c such that (top + top_terms @ c) / (bottom + bottom_terms @ c) is near `target`.

    Returns c and the largest relative error.
    """
    c = np.zeros(top_terms.shape[1], WIDE)
    weights = np.ones_like(target)
    slopes = top_terms - target[:, None] * bottom_terms

    def error():
        return (top + top_terms @ c) / (bottom + bottom_terms @ c) / target - 1

    for first in range(len(c)):
        for step in range(200 if first == 0 else 40):
            denominator = bottom + bottom_terms @ c
            scale = np.sqrt(weights) / (target * denominator)
            matrix = (slopes[:, first:] * scale[:, None]).astype(float)
            residual = ((target * denominator - top - top_terms @ c) * scale).astype(float)
            norms = np.linalg.norm(matrix, axis=0)
            c[first:] += np.linalg.lstsq(matrix / norms, residual, rcond=1e-15)[0] / norms
            # The weights mean nothing until the denominator has settled.
            if step >= 10:
                weights = weights * abs(error())
                weights = weights / weights.max() + 1e-12
        c[first] = dtype(c[first])
    return [float(value) for value in c], float(abs(error()).max())


def polynomial(function, x, start, exponents, dtype=np.float32):
    """function(x) = start + the sum of c * x**exponent."""
    terms = powers(x, exponents)
    return fit(function(x), start, terms, 1, 0 * terms, dtype)


def exp(degree, dtype):
    return polynomial(np.exp, nodes(-LN2 / 2, LN2 / 2), 1, range(1, degree + 1), dtype)


def expm1(degree):
    x = nodes(-LN2 / 2, LN2 / 2)
    return polynomial(np.expm1, x, x, range(2, degree + 1))


def log(degree, dtype):
    x = nodes(np.sqrt(WIDE(0.5)) - 1, np.sqrt(WIDE(2)) - 1)
    return polynomial(np.log1p, x, x, range(2, degree + 1), dtype)


def odd(function, high, degree, dtype=np.float32):
    x = nodes(0, high)
    return polynomial(function, x, x, range(3, degree + 1, 2), dtype)


def tan(high):
    """(x + c0 x^3) / (1 + c1 x^2 + c2 x^4)."""
    x = nodes(0, high)
    terms = powers(x, [3, 2, 4])
    return fit(np.tan(x), x, terms * [1, 0, 0], 1, terms * [0, 1, 1], np.float32)


def erf(high):
    """x P / (z P / 4 + R) for z = x^2, as the six coefficients of P and then the six of R."""
    x = nodes(0, high)
    target = np.array([math.erf(value) for value in x], WIDE)
    z = x * x
    p_terms, r_terms = powers(z, range(1, 6)), powers(z, range(6))
    top_terms = np.hstack([p_terms * x[:, None], 0 * r_terms])
    bottom_terms = np.hstack([p_terms * z[:, None] / 4, r_terms])
    c, error = fit(target, x, top_terms, z / 4, bottom_terms, np.float32)
    return [1.0, *c], error


def main():
    # The ranges of SIN and TAN allow for a quotient that is rounded the wrong way at 2**20.
    # That of SIN is also one whose rounding gives sin(pi / 2) = 1 and nothing larger.
    fits = {
        "EXP": exp(5, np.float32),
        "EXP_FLOAT64": exp(11, np.float64),
        "EXP_FOR_POW": exp(6, np.float64),
        "EXPM1": expm1(6),
        "LOG": log(9, np.float32),
        "LOG_FLOAT64": log(21, np.float64),
        "LOG_FOR_POW": log(12, np.float64),
        "TANH": odd(np.tanh, LN2 / 4, 5),
        "TANH_FLOAT64": odd(np.tanh, LN2 / 4, 13, np.float64),
        "SIN": odd(np.sin, np.pi / 2 + 0.115, 9),
        "TAN": tan(np.pi / 4 + 0.045),
        "ASIN": odd(np.arcsin, 0.5, 11),
        "ATAN": odd(np.arctan, 1, 17),
        "ERF": erf(3.8),
    }
    print('"""Written by tests/tools/fit_polynomials.py. The lowest power comes first."""\n')
    for name, (coefficients, error) in fits.items():
        print(f"# Relative error {error:.1e}\n{name} = {tuple(coefficients)}")


if __name__ == "__main__":
    main()
