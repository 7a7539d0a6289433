"""What a second network adds to the memory of the first, with and without shared weights. Linux only.

    python shared_weights.py [WORKLOAD ...] [--threads 2]

Each row is a new process with a warm cache, in which both networks run the same request. Memory is counted from
just after `import hybrid`. RSS counts a page once for each mapping of it, and PSS once in all.
"""

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np
from packed_start import in_new_process
from workloads import WORKLOADS

WAYS = ("load(path)", "load(network)", "load(network), one Scratch")


def megabytes():
    rows = dict(line.split()[:2] for line in Path("/proc/self/smaps_rollup").read_text().splitlines())
    return np.array([int(rows[name]) * 1024 / 1e6 for name in ("Rss:", "Pss:")])


def one_and_two(path, feeds, way, threads):
    import hybrid

    settings = {"threads": threads, "scratch": hybrid.Scratch() if "Scratch" in way else None}
    start = megabytes()
    first = hybrid.load(path, **settings)
    first.run_sync(feeds)
    one = megabytes() - start
    second = hybrid.load(first if "network" in way else path, **settings)
    second.run_sync(feeds)
    return one, megabytes() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=["embed-query", "embed-batch", "ocr-detect", "llm-step"])
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    print(f"{'':42}" + "".join(f"{f'{kind}: one MB':>14}{'two MB':>9}{'more':>8}" for kind in ("RSS", "PSS")))
    with tempfile.TemporaryDirectory() as folder:
        os.environ["HYBRID_CACHE_DIR"] = folder
        for workload in (each for each in WORKLOADS if each.name in args.names):
            request = str(workload.model()), workload.requests(np.random.default_rng(0))[0]
            in_new_process(one_and_two, *request, WAYS[0], args.threads)
            for way in WAYS:
                pairs = zip(*in_new_process(one_and_two, *request, way, args.threads), strict=True)
                figures = "".join(f"{one:14.1f}{two:9.1f}{two / one - 1:8.1%}" for one, two in pairs)
                print(f"{workload.name:14}{way:28}{figures}", flush=True)


if __name__ == "__main__":
    main()
