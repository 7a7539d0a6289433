"""The algebra of dimensions, against the same arithmetic on sampled integers."""

import operator
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from graph import dims
from graph.dims import Symbol

A, B, C = SYMBOLS = Symbol("a"), Symbol("b", 1, 9), Symbol("c", -6, 6)


class Unspecified(Exception):
    pass


def divide(a, b):
    if b == 0:
        raise Unspecified
    return a // b


# Each operation on dimensions, and on integers.
OPERATIONS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (dims.floordiv, divide),
    (lambda a, b: a - dims.floordiv(a, b) * b, lambda a, b: a - divide(a, b) * b),
    (dims.minimum, min),
    (dims.maximum, max),
    (dims.equal, lambda a, b: int(a == b)),
    (dims.at_least, lambda a, b: int(a >= b)),
]
leaves = st.sampled_from(SYMBOLS) | st.integers(-8, 8)
trees = st.recursive(leaves, lambda inner: st.tuples(st.sampled_from(OPERATIONS), inner, inner), max_leaves=9)
seeded = settings(max_examples=500, derandomize=True, deadline=None, database=None)
POINTS = [
    dict(zip(SYMBOLS, (a, b, c), strict=True))
    for a in (0, 1, 7, 40)
    for b in (1, 2, 9)
    for c in (-6, -1, 0, 5)
]


def build(tree):
    return tree[0][0](build(tree[1]), build(tree[2])) if isinstance(tree, tuple) else tree


def compute(tree, point):
    if isinstance(tree, tuple):
        return tree[0][1](compute(tree[1], point), compute(tree[2], point))
    return point.get(tree, tree)


@seeded
@given(trees)
def test_simplifying_keeps_the_value_and_bounds_contain_it(tree):
    dim = build(tree)
    low, high = dims.bounds(dim)
    for point in POINTS:
        try:
            value = compute(tree, point)
        except Unspecified:
            continue
        assert dims.evaluate(dim, point) == value
        assert low <= value <= high
        assert dims.substitute(dims.substitute(dim, {A: point[A]}), point) == value


@settings(seeded, max_examples=150)
@given(trees, trees, trees)
def test_the_form_is_canonical(one, two, three):
    x, y, z = map(build, (one, two, three))
    assert (x + y) * z == z * y + x * z
    assert pickle.loads(pickle.dumps(x)) == x


@pytest.mark.parametrize(
    ("found", "plain"),
    [
        (A * B * 12 // (B * 4), 3 * A),
        (((A + 1) // 2 + 1) // 2, (A + 3) // 4),
        ((2 * A + 1) // 2, A),
        (dims.minimum(A, A + B), A),
        (dims.maximum(dims.minimum(A, 5), A), A),
        (dims.at_least(A, A // 2), 1),
        (dims.at_least(3, A % 4), 1),
        (dims.broadcast(A, 1, A), A),
        (dims.broadcast(A, 4), 4),
        (dims.equal(A, 1) + dims.equal(A, 2), dims.equal(A, 2) + dims.equal(A, 1)),
    ],
)
def test_common_forms_simplify(found, plain):
    assert found == plain


def test_an_open_question_is_neither_proved_nor_false():
    assert not dims.proves(dims.equal(A, B))
    with pytest.raises(TypeError, match="depends on the input sizes"):
        bool(dims.equal(A, B))
