"""The model that these tests share: pictures in, a thousand scores and the pooled features out."""

import numpy as np

import hybrid
from tests.runtime.support import floats

PICTURE = (1, 3, 224, 224)
FILTERS, WEIGHTS = floats(16, 3, 3, 3, seed=1) / 5, floats(16, 1000, seed=2)
DATA = floats(*PICTURE)
FEEDS = {"data": DATA}


def classifier(shape=PICTURE, features=False):
    b = hybrid.GraphBuilder()
    hidden = b.op.Relu(b.op.Conv(b.input("data", np.float32, shape), FILTERS, strides=[2, 2]))
    pooled = b.op.Flatten(b.op.GlobalAveragePool(hidden))
    return b.build(scores=pooled @ WEIGHTS, **({"features": pooled} if features else {}))


def assert_scores(scores, data=DATA):
    windows = np.lib.stride_tricks.sliding_window_view(data, (3, 3), (2, 3))[:, :, ::2, ::2]
    hidden = np.maximum(np.einsum("nchwij,fcij->nfhw", windows, FILTERS, optimize=True), 0)
    expected = hidden.mean((2, 3), np.float64) @ WEIGHTS
    assert scores.shape == expected.shape
    np.testing.assert_allclose(scores, expected, rtol=1e-4, atol=1e-4)


class Exported:
    """A tensor of another library, which offers nothing but DLPack."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **settings):
        return self._array.__dlpack__(**settings)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()
