"""Branches and loops inside one region."""

import itertools

import numpy as np
import pytest

from graph.errors import NodeError
from tests.native.harness import FIRST, native, whole


def check_trips(function, *inputs, shapes=((9, 35), (1, 1), (0, 2), (2, 0))):
    """The function takes a number of trips and a matrix."""
    model = native(function, "int64", "float32 a b", *inputs)
    for shape, trips in itertools.product(shapes, [5, 2, 1, 0, FIRST]):
        model.check(np.array(trips), whole("float32", *shape))


def test_branches_give_different_shapes_and_layouts():
    def write(b, choice, x):
        y = x + 1
        branches = [lambda: (y, y), lambda: (x.T * 2, x[::2]), lambda: (y[y.sum(1) > 0], x @ x.T)]
        first, second = b.switch(choice, branches)
        return first, second.sum(0), y

    check_trips(write)


def test_a_branch_that_is_not_taken_cannot_fail():
    def write(b, choice, x):
        return b.cond(choice == 77, lambda: x[100] + x.reshape(7), lambda: x.sum(0))

    check_trips(write)


def test_nested_branches():
    def write(b, choice, x):
        def inner():
            return b.cond(choice > 1, lambda: x[1:], lambda: b.constant(np.ones((2, 3), "f"))) * 2

        return b.cond(choice > 0, inner, lambda: x)

    check_trips(write)


BODIES = {
    "swapped": lambda b, i, x, p, q: (q, p),
    "swapped and changed": lambda b, i, x, p, q: (q + 1, p),
    "one value twice": lambda b, i, x, p, q: (r := p + q, r),
    "unchanged and copied": lambda b, i, x, p, q: (p, p),
    "captured": lambda b, i, x, p, q: (x, p + q),
    "invariant": lambda b, i, x, p, q: (x * 3, p + q),
    "constant": lambda b, i, x, p, q: (b.constant(np.ones((2, 3), "f")), p),
    "transposed": lambda b, i, x, p, q: (p.T, q.T + 1),
    "reversed": lambda b, i, x, p, q: (p[::-1, ::-1] + 1, q),
    "shrinking": lambda b, i, x, p, q: (p[1:], q[:, ::2]),
    "filtered": lambda b, i, x, p, q: (p[p.sum(1) > 0] - 1, q),
    "appended": lambda b, i, x, p, q: (b.op.Concat(p, q, axis=0), q + 1),
    "appended on the inside": lambda b, i, x, p, q: (
        b.op.Concat(p, q, x, axis=1),
        q + p.sum(1, keepdims=True),
    ),
    "prepended": lambda b, i, x, p, q: (b.op.Concat(x, p, axis=0), q),
    "doubled": lambda b, i, x, p, q: (b.op.Concat(p, p + 1, axis=1), p),
    "appended for both": lambda b, i, x, p, q: (r := b.op.Concat(p, x, axis=0), r),
    "appended and swapped": lambda b, i, x, p, q: (b.op.Concat(q, x, axis=0), b.op.Concat(p, x * 2, axis=0)),
    "appended and read": lambda b, i, x, p, q: (r := b.op.Concat(p, x, axis=0), x @ r.T),
    "sized by the counter": lambda b, i, x, p, q: (x[:i], q + p.sum(0)),
    "branching": lambda b, i, x, p, q: b.cond(i % 2 == 0, lambda: (q, p[1:]), lambda: (p + 1, x)),
    "nested": lambda b, i, x, p, q: (b.fori_loop(0, i, lambda j, r: b.op.Concat(r, q + j, axis=0), p), q - 1),
}


@pytest.mark.parametrize("name", BODIES)
def test_carried_values(name):
    check_trips(lambda b, n, x: b.fori_loop(0, n, lambda i, s: BODIES[name](b, i, x, *s), (x, x * 2)))


def test_scan_outputs():
    def write(b, n, x):
        state, rows = b.loop(lambda i, s: (i < 3, s + x, (s, s.T * 2, i, x, s.sum() > 0)), x, n)
        return state, *rows, rows[0].sum(0)

    check_trips(write)


def test_a_scan_inside_a_loop():
    def write(b, n, x):
        return b.fori_loop(
            0, n, lambda i, y: b.scan(lambda s, row: (s + row, s - row), y.sum(0), y, reverse=True)[1] % 5, x
        )

    check_trips(write)


def test_a_while_loop_with_scalars():
    def write(b, start):
        def step(state):
            n, steps = state
            return b.op.Where(n % 2 == 0, n // 2, 3 * n + 1), steps + 1

        return b.while_loop(lambda state: state[0] != 1, step, (start, 0))

    model = native(write, "int64")
    for start in (27, 1, 2):
        model.check(np.array(start))


@pytest.mark.parametrize(
    "invariant",
    [lambda x, k: x[k], lambda x, k: x[0] + 7 // (k - 99), lambda x, k: x.reshape([k]).sum()],
    ids=["index", "division", "reshape"],
)
def test_an_invariant_fails_only_if_the_loop_is_entered(invariant):
    def write(b, n, x, k):
        return b.loop(lambda i, total: (True, total + invariant(x, k), i), x, n)

    model = native(write, "int64", "float32 a", "int64")
    x, k = whole("float32", 5), np.array(99)
    model.check(np.array(0), x, k)
    with pytest.raises(NodeError):
        model.run(np.array(1), x, k)


def test_an_invariant_waits_for_the_check_that_it_relies_on():
    def write(b, n, x, y, z):
        def body(i, total):
            kept = x[x > i.astype("float32") - 9]
            return total + (kept + x).sum() + b.op.Concat(y, z, axis=0).sum(0).sum()

        return b.fori_loop(0, n, body, np.float32(0))

    model = native(write, "int64", "float32 a", "float32 2 b", "float32 2 c")
    x = whole("float32", 5)
    model.check(np.array(2), x, whole("float32", 2, 3), whole("float32", 2, 3))
    with pytest.raises(NodeError, match="cannot join"):
        model.run(np.array(2), x, whole("float32", 2, 3000), whole("float32", 2, 3))
    with pytest.raises(NodeError, match="cannot join"):
        model.run(np.array(2), x, whole("float32", 2, 3), whole("float32", 2, 3000))


def test_a_guard_inside_a_loop_leads_to_the_general_plan():
    def write(b, n, x, y, z):
        return b.fori_loop(0, n, lambda i, s: b.op.Concat(s + y, z, axis=0).max(0, keepdims=True), x)

    model = native(write, "int64", "float32 1 a", "float32 1 b", "float32 1 c")
    for a, b, c in [(4, 4, 4), (1, 4, 4), (4, 1, 4)]:
        model.check(np.array(3), *(whole("float32", 1, size) for size in (a, b, c)))


def test_many_trips_of_a_growing_value():
    model = native(
        lambda b, n, x: b.fori_loop(0, n, lambda i, s: b.op.Concat(s, x + i, axis=1), x),
        "int64",
        "float32 a b",
    )
    for trips in (300, 3):
        model.check(np.array(trips), whole("float32", 40, 33))


def test_each_trip_draws_its_own_numbers():
    model = native(
        lambda b, n: b.loop(lambda i, s: (True, s, b.op.RandomUniform(shape=[50])), 0, n)[1], "int64"
    )
    first, again, other = (model.run(np.array(4), np.array(key, np.uint64))[0] for key in (1, 1, 2))
    np.testing.assert_array_equal(first, again)
    assert len({row.tobytes() for row in (*first, *other)}) == 8
