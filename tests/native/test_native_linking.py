from tests.children import python

SCRIPT = """
import mmap
import numpy as np
import hybrid

def load(factor):
    b = hybrid.GraphBuilder()
    network = hybrid.load(b.build(y=b.op.Exp(b.input("x", np.float32, ["n"])) * factor))
    assert network.run_sync({"x": np.zeros(3, np.float32)})["y"][0] == factor
    return network

pages = [mmap.mmap(-1, mmap.PAGESIZE) for _ in range(40)]
networks = [load(7)]
weights = mmap.mmap(-1, 4 << 30, mmap.MAP_PRIVATE, prot=0)
pages += [mmap.mmap(-1, mmap.PAGESIZE) for _ in range(20_000)]  # which fill every gap above the weights
for k in range(8):
    pages[2 * k].close()
    networks.append(load(8 + k))
"""


def test_code_links_when_the_free_pages_lie_gigabytes_apart():
    python("-c", SCRIPT, HYBRID_CACHE_BYTES="0")
