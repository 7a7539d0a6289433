import numpy as np

import hybrid
from tests.native.harness import Native, graph_of


class OnGpu(Native):
    """Compares a graph on the GPU with the host kernels, exactly."""

    def __init__(self, function, *inputs, executors=("cuda",), **options):
        super().__init__(graph_of(function, *inputs))
        self.network = hybrid.load(self.graph, device="cuda", **options)
        assert {partition.executor for partition in self.network.model.partitions} == set(executors)

    @property
    def kernels(self):
        return [kernel.split(" [")[0] for task in self.network.model.tasks for kernel in task.work.kernels]

    def run(self, *arrays, at_end=True):
        return list(self.network.run_sync({f"x{k}": array for k, array in enumerate(arrays)}).values())


WEIGHTS = np.arange(-32, 32, dtype=np.float32).reshape(8, 8) % 3 - 1


def layers():
    """Four launches, whose results `expected` gives exactly."""
    b = hybrid.GraphBuilder()
    x = b.input("x", np.float32, ["n", 8])
    return b.build(y=b.op.Relu(b.op.Relu(x @ WEIGHTS) @ WEIGHTS.T) + 1)


def rows(count, seed=0):
    return np.random.default_rng(seed).integers(-3, 4, (count, 8)).astype(np.float32)


def expected(x):
    return np.maximum(np.maximum(x @ WEIGHTS, 0) @ WEIGHTS.T, 0) + 1
