"""The linear models and support vector machines of ai.onnx.ml, and how any model's scores are finished."""

import math
from collections.abc import Sequence
from itertools import combinations
from statistics import NormalDist

import numpy as np

from graph.allowance import admit
from graph.errors import ShapeError
from graph.ops.common import check_choice, concat, pick, reduce
from graph.ops.ml_features import as_rows
from graph.registry import composite, primitive
from graph.tracer import Tracer
from graph.types import FLOAT32, FLOAT64, INT64, STRING, Array, TensorType
from graph.var import Var

TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
Floats = Sequence[float]


@primitive("probit", lambda b, x: TensorType(x.dtype, x.shape))
def probit(x: Array) -> Array:
    ends, inverse = {0: -math.inf, 1: math.inf}, NormalDist().inv_cdf
    values = [inverse(p) if 0 < p < 1 else ends.get(p, math.nan) for p in x.ravel().tolist()]
    return np.array(values, x.dtype).reshape(x.shape)


def transformed(b: Tracer, scores: Var, transform: str) -> Var:
    check_choice("post_transform", transform, TRANSFORMS)
    if transform == "SOFTMAX_ZERO":
        weights = b.op.where(abs(scores) > 1e-7, b.op.exp(scores - reduce(scores, "max", [1])), 0)
        return weights / reduce(weights, "sum", [1])
    op = {"SOFTMAX": "Softmax", "LOGISTIC": "sigmoid", "PROBIT": "probit"}.get(transform)
    return scores.apply(op, scores) if op else scores


def best_label(b: Tracer, scores: Var, strings: Sequence[str], ints: Sequence[int]) -> Var:
    """The first of the highest scores wins."""
    labels = np.array(strings, STRING) if strings else np.array(ints, INT64)
    b.same(scores.shape[1], len(labels), "there are {} scores for {} labels")
    return b.op.index(labels, b.op.ArgMax(scores, axis=1, keepdims=0))


def both_sides(margin: Var) -> Var:
    """The scores of two classes, from the second one's margin."""
    return concat([-margin, margin], 1)


def _affine(x: Var, weights: Floats | Array, offsets: Floats, count: int) -> Var:
    product = as_rows(x).astype(FLOAT32) @ np.array(weights, FLOAT32).reshape(count, -1).T
    return product + np.array(offsets, FLOAT32) if offsets else product


@composite("ai.onnx.ml::LinearRegressor")
def linear_regressor(
    b: Tracer,
    x: Var,
    *,
    coefficients: Floats,
    intercepts: Floats = (),
    targets: int = 1,
    post_transform: str = "NONE",
) -> Var:
    return transformed(b, _affine(x, coefficients, intercepts, targets), post_transform)


@composite("ai.onnx.ml::LinearClassifier")
def linear_classifier(
    b: Tracer,
    x: Var,
    *,
    coefficients: Floats,
    intercepts: Floats = (),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> tuple[Var, Var]:
    count = len(intercepts or classlabels_strings or classlabels_ints)
    scores = _affine(x, coefficients, intercepts, count)
    scores = both_sides(scores) if count == 1 else scores
    return best_label(b, scores, classlabels_strings, classlabels_ints), transformed(
        b, scores, post_transform
    )


def _similarities(b: Tracer, x: Var, vectors: Floats, count: int, kind: str, parameters: Floats) -> Var:
    """The kernel between each sample and each support vector."""
    check_choice("kernel_type", kind, ("LINEAR", "POLY", "RBF", "SIGMOID"))
    gamma, shift, degree = parameters or (0, 0, 0)
    if kind == "RBF":
        x = as_rows(x).astype(FLOAT32)
        gaps = x.reshape((x.shape[0], 1, x.shape[1])) - np.array(vectors, FLOAT32).reshape(count, -1)
        return b.op.exp(pick(reduce(gaps * gaps, "sum", [2]), 2, 0) * -gamma)
    products = _affine(x, vectors, (), count)
    if kind == "LINEAR":
        return products
    return (products * gamma + shift) ** degree if kind == "POLY" else b.op.tanh(products * gamma + shift)


@composite("ai.onnx.ml::SVMRegressor")
def svm_regressor(
    b: Tracer,
    x: Var,
    *,
    coefficients: Floats,
    rho: Floats,
    support_vectors: Floats = (),
    n_supports: int = 0,
    kernel_type: str = "LINEAR",
    kernel_params: Floats = (),
    one_class: int = 0,
    post_transform: str = "NONE",
) -> Var:
    if n_supports:
        x = _similarities(b, x, support_vectors, n_supports, kernel_type, kernel_params)
    y = _affine(x, coefficients, rho, 1)
    return transformed(b, (y > 0).astype(FLOAT32) * 2 - 1 if one_class else y, post_transform)


@primitive("couple_pairs", lambda b, wins, *, classes: TensorType(wins.dtype, (wins.shape[0], classes)))
def couple_pairs(wins: Array, *, classes: int) -> Array:
    """Class probabilities from pairwise ones, by the second method of Wu, Lin and Weng (2004).

    It stops as early as LIBSVM does, so that the results are those of the trained model.
    """
    odds = np.zeros((len(wins), classes, classes), FLOAT64)
    first, second = np.triu_indices(classes, 1)
    odds[:, first, second], odds[:, second, first] = wins, 1 - wins
    q = np.eye(classes) * (odds**2).sum(1)[:, None] - odds * odds.mT
    p = np.full((len(wins), classes), 1 / classes)
    for _ in range(max(100, classes)):
        slopes = np.einsum("nij,nj->ni", q, p)
        unsettled = np.abs(slopes - (p * slopes).sum(1, keepdims=True)).max(1) >= 0.005 / classes
        if not unsettled.any():
            break
        for k in range(classes):
            slopes = np.einsum("nij,nj->ni", q, p)
            p[:, k] += unsettled * ((p * slopes).sum(1) - slopes[:, k]) / q[:, k, k]
            p /= p.sum(1, keepdims=True)
    return p.astype(wins.dtype)


@composite("ai.onnx.ml::SVMClassifier")
def svm_classifier(
    b: Tracer,
    x: Var,
    *,
    coefficients: Floats,
    rho: Floats,
    support_vectors: Floats = (),
    vectors_per_class: Sequence[int] = (),
    prob_a: Floats = (),
    prob_b: Floats = (),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    kernel_type: str = "LINEAR",
    kernel_params: Floats = (),
    post_transform: str = "NONE",
) -> tuple[Var, Var]:
    classes, count = len(classlabels_strings or classlabels_ints), sum(vectors_per_class)
    if not count:
        scores = votes = _affine(x, coefficients, rho[:1], classes)
    else:
        fits = len(coefficients) == (classes - 1) * count and len(rho) == math.comb(classes, 2)
        if not fits or min(vectors_per_class) < 0:
            raise ShapeError(f"its coefficients and rho do not fit {classes} classes and {count} vectors")
        b.usage.add_weight(duals := np.reshape(coefficients, (classes - 1, count)))
        admit(len(rho) * (count + classes) * FLOAT64.itemsize)
        # Each pair of classes has a machine of its own, over the vectors of those two classes.
        pairs, owner = list(combinations(range(classes), 2)), np.repeat(range(classes), vectors_per_class)
        weights = np.array([duals[j - 1] * (owner == i) + duals[i] * (owner == j) for i, j in pairs])
        similar = _similarities(b, x, support_vectors, count, kernel_type, kernel_params)
        margins = _affine(similar, weights, rho, len(pairs))
        first, second = np.eye(classes, dtype=FLOAT32)[np.transpose(pairs)]
        votes = (margins > 0).astype(FLOAT32) @ (first - second) + second.sum(0)
        scores = both_sides(margins) if classes == 2 else margins
        if prob_a:
            wins = b.op.sigmoid(-(margins * np.array(prob_a, FLOAT32) + np.array(prob_b, FLOAT32)))
            scores = b.op.couple_pairs(b.op.minimum(b.op.maximum(wins, 1e-7), 1 - 1e-7), classes=classes)
    return best_label(b, votes, classlabels_strings, classlabels_ints), transformed(b, scores, post_transform)
