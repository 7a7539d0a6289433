"""What the thread pool promises: it costs nothing when idle, and its timing changes no result."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import hybrid
from tests.runtime.support import begin, floats, heavy


def shared_work():
    b, x = begin(None, 512)
    y = heavy(x)
    return b.build(rows=b.op.Softmax(y), total=b.op.ReduceSum(y), columns=b.op.ReduceSum(y, [0]))


def test_the_number_of_threads_and_their_timing_change_no_bit():
    feeds = {"x": floats(301, 512)}
    alone = hybrid.load(shared_work(), threads=1)
    expected, shared = alone.run_sync(feeds), hybrid.load(shared_work(), threads=8)
    for future in [shared.submit(feeds) for _ in range(8)]:
        for outputs in shared.run_sync(feeds), future.result():
            for name, value in expected.items():
                np.testing.assert_array_equal(outputs[name], value)


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_an_idle_network_uses_no_processor_time():
    code = """
import asyncio, os, time
import hybrid
from tests.safety.test_quiet_and_repeatable import floats, shared_work

network, before = hybrid.load(shared_work()), len(os.listdir("/proc/self/task"))
asyncio.run(network.run({"x": floats(2000, 512)}))
time.sleep(0.3)
start = time.process_time()
time.sleep(0.5)
print(len(os.listdir("/proc/self/task")) - before, time.process_time() - start)"""
    output = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[2], text=True)
    workers, seconds = map(float, output.split())
    assert workers >= 1 and seconds < 0.02  # one that spun would take 0.5
