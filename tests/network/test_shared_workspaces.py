"""Networks on one model use the same idle scratch memory."""

import numpy as np

import hybrid


def test_a_second_network_takes_no_scratch_memory_of_its_own_and_outlives_the_first():
    b = hybrid.GraphBuilder()
    x, w = b.input("x", np.float32, ["rows", 8]), np.eye(8, dtype=np.float32) * 2
    first = hybrid.load(b.build(y=(x @ w + 1) @ w))
    second, feeds = hybrid.load(first), {"x": np.ones((5000, 8), np.float32)}
    first.run_sync(feeds)
    held = first.stats().scratch_bytes
    assert second.stats().scratch_bytes == held > 0
    second.run_sync(feeds)
    assert second.stats().scratch_bytes == held
    first.close()
    assert (second.run_sync(feeds)["y"] == 6).all()
