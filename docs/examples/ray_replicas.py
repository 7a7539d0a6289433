"""Serves one model from several Ray actors, each of which batches the requests that reach it.

pip install ray
python docs/examples/ray_replicas.py

It starts a private Ray on this machine. To use a cluster, replace `local_ray()` with `ray.init(address)`.
"""

import asyncio
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np

import hybrid

REPLICAS, REQUESTS, FEATURES = 2, 200, 512


class Replica:
    """An async actor. Ray runs its calls concurrently on one loop, and so they meet in the batcher."""

    def __init__(self, network: hybrid.Network) -> None:
        self.batcher = hybrid.Batcher(network, axes={"features": 0})

    async def start(self) -> None:
        await self.batcher.__aenter__()

    async def run(self, feeds: dict[str, Any]) -> dict[str, Any]:
        return await self.batcher.run(feeds)

    async def stop(self) -> str:
        await self.batcher.aclose()
        stats = self.batcher.stats()
        return f"process {os.getpid()} served {stats.requests} requests in {stats.batches} batches"


def classifier() -> hybrid.Graph:
    random = np.random.default_rng(0)
    b = hybrid.GraphBuilder("classifier")
    x = b.input("features", np.float32, ["batch", FEATURES])
    hidden = b.op.Relu(x @ random.normal(0, 0.05, (FEATURES, 1024)))
    return b.build(scores=b.op.Softmax(hidden @ random.normal(0, 0.05, (1024, 10))))


@contextmanager
def local_ray() -> Iterator[Any]:
    """Ray on the loopback interface, with no dashboard, that contacts no other address."""
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as home:
        # Even with statistics off, Ray asks the clouds' metadata servers where it runs unless it finds this.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))  # the compile cache stays
        os.environ.update(HOME=home, RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
        import ray  # reads the variables

        ray.init(
            address="local",
            num_cpus=REPLICAS,
            num_gpus=0,
            include_dashboard=False,
            object_store_memory=128 << 20,
            _node_ip_address="127.0.0.1",
            _temp_dir=home,
        )
        try:
            yield ray
        finally:
            ray.shutdown()


async def serve(ray: Any, network: hybrid.Network) -> None:
    # The network is pickled once. Replicas on one machine map the same weights from the compile cache.
    stored = ray.put(network)
    replicas = [ray.remote(num_cpus=1)(Replica).remote(stored) for _ in range(REPLICAS)]
    await asyncio.gather(*(replica.start.remote() for replica in replicas))

    rows = np.random.default_rng(1).standard_normal((REQUESTS, FEATURES), np.float32)
    calls = (replica.run.remote({"features": row[None]}) for row, replica in zip(rows, cycle(replicas)))
    scores = np.concatenate([outputs["scores"] for outputs in await asyncio.gather(*calls)])

    print(*await asyncio.gather(*(replica.stop.remote() for replica in replicas)), sep="\n")
    expected = (await network.run({"features": rows}))["scores"]
    print(f"largest difference from one process: {np.abs(scores - expected).max():.1e}")


if __name__ == "__main__":
    with hybrid.load(classifier(), threads=1) as network, local_ray() as ray:
        asyncio.run(serve(ray, network))
