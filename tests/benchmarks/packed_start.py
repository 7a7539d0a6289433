"""Time from a file to its first result, in a new process: packed files beside ONNX Runtime on the .onnx.

    python packed_start.py [WORKLOAD ...] [--threads 2] [--rounds 5]

Each figure is the median of the rounds, in which the engines take turns. Hybrid's compile cache and the
system's page cache are warm. `import` is the time to import the engine once NumPy has been imported.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path

import numpy as np
from workloads import WORKLOADS

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
KEY = os.urandom(32)
PACKINGS = {"packed": {}, "compressed": {"enable_compress_weight": True}, "encrypted": {"key": KEY}}


def first_result(engine, path, key, feeds, threads):
    marks = [time.perf_counter()]
    module = import_module(engine)
    marks.append(time.perf_counter())
    if engine == "hybrid":
        run = module.load(path, key=key, threads=threads).run_sync
    else:
        options = module.SessionOptions()
        options.intra_op_num_threads = threads
        session = module.InferenceSession(path, options)

        def run(feeds):
            return session.run(None, feeds)

    marks.append(time.perf_counter())
    run(feeds)
    return np.diff([*marks, time.perf_counter()])


def pack(source, path, settings):
    import hybrid

    start = time.perf_counter()
    hybrid.save(source, path, **settings)
    return time.perf_counter() - start


def in_new_process(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def measure(workload, folder, threads, rounds):
    source, feeds = str(workload.model()), workload.requests(np.random.default_rng(0))[0]
    starts, notes = {"onnxruntime": ("onnxruntime", source, None)}, {"onnxruntime": ""}
    for name, settings in PACKINGS.items():
        path = Path(folder, f"{name}.hybrid")
        seconds = in_new_process(pack, source, path, settings)
        starts[name] = "hybrid", path, settings.get("key")
        cold = in_new_process(first_result, *starts[name], feeds, threads).sum()
        notes[name] = f"{cold:8.2f}{seconds:8.2f}{path.stat().st_size / 1e6:8.1f}"
    times = {name: [] for name in starts}
    for _ in range(rounds + 1):
        for name, start in starts.items():
            times[name].append(in_new_process(first_result, *start, feeds, threads))
    for name, (_, *rows) in times.items():
        medians = [*np.median(rows, axis=0), statistics.median(map(sum, rows))]
        print(f"{workload.name:13}{name:13}{''.join(f'{t:8.3f}' for t in medians)}{notes[name]}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=["embed-query", "llm-step"])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    columns = "import", "load", "run", "total s", "cold s", "save s", "MB"
    print(f"{'':26}{''.join(f'{column:>8}' for column in columns)}")
    for workload in WORKLOADS:
        if workload.name in args.names:
            with tempfile.TemporaryDirectory() as folder:
                os.environ["HYBRID_CACHE_DIR"] = folder
                measure(workload, folder, args.threads, args.rounds)


if __name__ == "__main__":
    main()
