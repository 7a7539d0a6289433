"""Sequences and optionals as inputs, outputs and loop state."""

import numpy as np
import pytest

import hybrid
from graph.lower import interpret, lower
from tests.operators.extensions import run
from tests.operators.oracle import normal


def test_appending_in_a_loop():
    b = hybrid.GraphBuilder()
    x, n = b.input("x", np.float32, [None]), b.input("n", np.int64, [])
    items = b.fori_loop(0, n, lambda i, items: b.op.SequenceInsert(items, x[: i + 1]), b.op.SequenceEmpty())
    graph = b.build(items=items, joined=b.op.ConcatFromSequence(items, axis=0) * 2, last=items[-1])
    got, joined, last = run(graph, {"x": np.float32([1, 2, 3]), "n": 3})
    assert [item.tolist() for item in got] == [[1], [1, 2], [1, 2, 3]]
    assert (joined.tolist(), last.tolist()) == ([2, 2, 4, 2, 4, 6], [1, 2, 3])


def test_inserting_shares_the_tensors_and_leaves_the_old_sequence():
    b = hybrid.GraphBuilder()
    items = b.sequence_input("items", np.float32)
    given = [normal(100), normal(200)]
    (longer,) = interpret(b.build(y=b.op.SequenceInsert(items, np.float32([7]), -1)), [given])
    assert len(given) == 2 and longer[0] is given[0] and longer[2] is given[1]


def test_a_sequence_of_known_items_dissolves():
    b = hybrid.GraphBuilder()
    parts = b.op.SplitToSequence(b.input("x", np.float32, [None, 5]), 2, axis=1)
    graph = b.build(y=b.op.ConcatFromSequence(b.op.SequenceErase(parts, 1), axis=1))
    assert {node.op for node in lower(graph).nodes} == {"slice", "concat"}
    np.testing.assert_array_equal(run(graph, {"x": normal(2, 5)})[0], normal(2, 5)[:, [0, 1, 4]])


def test_items_of_different_ranks_and_a_bad_position():
    b = hybrid.GraphBuilder()
    graph = b.build(y=-b.sequence_input("items", np.float32)[b.input("at", np.int64, [])])
    items = [normal(2), normal(2, 3)]
    with hybrid.load(graph) as network:
        for at in 0, -1:
            np.testing.assert_array_equal(network.run_sync({"items": items, "at": at})["y"], -items[at])
        with pytest.raises(hybrid.NodeError, match="position 2 is out of range"):
            network.run_sync({"items": items, "at": 2})


def test_an_optional_as_loop_state():
    b = hybrid.GraphBuilder()

    def double(i, state):
        present = b.op.OptionalHasElement(state)
        return b.op.Optional(
            b.cond(present, lambda: b.op.OptionalGetElement(state) * 2, lambda: np.float32([1]))
        )

    graph = b.build(
        y=b.fori_loop(0, b.input("n", np.int64, []), double, b.optional_input("x", np.float32, [None]))
    )
    assert run(graph, {"n": 0}) == [None]
    assert run(graph, {"n": 3})[0].tolist() == [4]
    assert run(graph, {"n": 3, "x": np.float32([1, 3])})[0].tolist() == [8, 24]


def test_an_empty_optional_has_no_element():
    b = hybrid.GraphBuilder()
    graph = b.build(y=b.op.OptionalGetElement(b.optional_input("x", np.float32, [2])))
    with pytest.raises(hybrid.NodeError, match="the optional is empty"):
        run(graph, {})
