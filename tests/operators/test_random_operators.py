"""Random operators have the right distributions, differ between runs, and repeat under a seed."""

import numpy as np
import pytest

import hybrid
from tests.operators.extensions import run
from tests.operators.oracle import Input, one_node

COUNT = 40_000
# Five standard errors of a mean, for a standard deviation of 1.
ERROR = 5 / COUNT**0.5


def draw(op, *operands, **attributes):
    return run(*one_node(op, *operands, **attributes), seed=0)


@pytest.mark.parametrize(("code", "dtype"), [(1, np.float32), (11, np.float64)])
def test_uniform(code, dtype):
    (x,) = draw("RandomUniform", shape=[COUNT], low=2.0, high=4.0, dtype=code)
    assert x.dtype == dtype and x.min() >= 2 and x.max() <= 4
    np.testing.assert_allclose(np.histogram(x, 4, (2, 4))[0] / COUNT, 0.25, atol=ERROR / 2)
    assert abs(np.corrcoef(x[1:], x[:-1])[0, 1]) < ERROR


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_normal(dtype):
    (x,) = draw("RandomNormalLike", Input(np.zeros((COUNT // 4, 4), dtype)), mean=1.0, scale=2.0)
    assert (x.dtype, x.shape) == (dtype, (COUNT // 4, 4))
    below = (x.reshape(-1, 1) < [-3, -1, 1, 3, 5]).mean(0)
    np.testing.assert_allclose(below, [0.02275, 0.15866, 0.5, 0.84134, 0.97725], atol=ERROR / 2)


def test_bernoulli():
    (x,) = draw("Bernoulli", Input(np.tile(np.float32([0, 0.3, 1]), (COUNT, 1))), dtype=9)
    assert not x[:, 0].any() and x[:, 2].all() and abs(x[:, 1].mean() - 0.3) < ERROR / 2


def test_multinomial():
    logits = np.float32([[500, -np.inf, 500 + np.log(3)], [-np.inf, 0, -np.inf]])
    (x,) = draw("Multinomial", Input(logits), sample_size=COUNT)
    assert set(x[0]) == {0, 2} and set(x[1]) == {1} and abs((x[0] == 2).mean() - 0.75) < ERROR / 2


@pytest.mark.parametrize("training", [False, True])
def test_dropout(training):
    y, mask = draw("Dropout", Input(np.ones(COUNT, np.float32)), np.float32(0.75), Input(training), outputs=2)
    np.testing.assert_array_equal(y, mask * (4 if training else 1))
    assert abs(mask.mean() - 0.25) < ERROR / 2 if training else mask.all()


def test_draws_differ_and_repeat_under_a_seed():
    b = hybrid.GraphBuilder()
    graph = b.build(**{name: b.op.RandomNormal(shape=[8], seed=1.0) for name in "xy"})

    def history(seed):
        with hybrid.load(graph, seed=seed) as network:
            return [value.tobytes() for _ in range(2) for value in network.run_sync({}).values()]

    assert history(1) == history(1)
    assert len({*history(1), *history(2)}) == 8


def test_the_seed_attribute_changes_the_stream():
    one, other = (draw("RandomUniform", shape=[8], seed=seed)[0] for seed in (1.0, 2.0))
    assert not np.isin(one, other).any()
