"""Serves many clients with random shapes, cancellations and bad requests, and watches answers and memory.

python -m tests.checks.soak [--seconds 600] [--clients 64] [--seed 0]

Real models are compared with ONNX Runtime, and graphs with the unoptimised host path. It fails on any wrong
answer or unexpected error, and if resident memory moves by over 5% after the first fifth of the time.
"""

import argparse
import asyncio
import os
import random
import sys
import time
from collections import Counter
from contextlib import AsyncExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import hybrid
from tests import models
from tests.runtime.support import ORACLE, begin, floats
from tests.safety.isolation import MB, status

WARM_UP, WINDOWS, MAX_DRIFT = 0.2, 8, 0.05
BAD_SHARE, CANCELLED_SHARE = 0.1, 0.15
STEPS = 12  # of a stream
RUN_BYTES = 256 * MB


class Case(NamedTuple):
    feeds: dict[str, Any]
    outputs: dict[str, Any]


class Service(NamedTuple):
    """`sessions` are lists of cases: the steps of a stream if there is a `carry`, and otherwise of one."""

    source: Any
    sessions: list[list[Case]]
    spoilers: list  # each makes a bad request of a good one
    batching: dict | None = None
    carry: dict | None = None


def reference(source):
    if isinstance(source, hybrid.Graph):
        return hybrid.load(source, **ORACLE).run_sync
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.enable_cpu_mem_arena, settings.log_severity_level = 1, False, 3
    session = onnxruntime.InferenceSession(source, settings)
    names = [output.name for output in session.get_outputs()]
    return lambda feeds: dict(zip(names, session.run(None, feeds), strict=True))


def answered(source, requests):
    run = reference(source)
    return [[Case(feeds, run(feeds))] for feeds in requests]


def streamed(source, carry, sessions):
    """Each session is an initial state and the feeds of its steps. A case's feeds hold the state too."""
    run, found = reference(source), []
    for state, steps in sessions:
        found.append([])
        for feeds in steps:
            found[-1].append(Case(feeds | state, outputs := run(feeds | state)))
            state = {name: outputs[output] for output, name in carry.items()}
    return found


def changing(name, change):
    return lambda feeds: feeds | {name: change(feeds[name])}


def minilm(rng, count):
    def request():
        ids = rng.integers(0, 30_000, (rng.integers(1, 4), int(2 ** rng.uniform(0, 6))))
        return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": ids % 2}

    path, names = models.minilm(), list(request())
    spoilers = [
        changing("input_ids", lambda ids: ids + 40_000),
        changing("token_type_ids", lambda ids: ids - 2**62),
        changing("attention_mask", lambda mask: mask[0]),
    ]
    batching = {"axes": dict.fromkeys(names, 0), "pad": dict.fromkeys(names, 0)}
    return Service(path, answered(path, (request() for _ in range(count))), spoilers, batching)


def silero(rng, count):
    def session():
        rows, (samples, rate) = rng.integers(1, 5), [(576, 16_000), (288, 8_000)][rng.integers(2)]
        chunks = rng.standard_normal((STEPS, rows, samples), "f") / 8
        return {"state": np.zeros((2, rows, 128), "f")}, [{"input": x, "sr": np.array(rate)} for x in chunks]

    path, carry = models.silero(), {"stateN": "state"}
    spoilers = [
        changing("input", lambda x: x[:, :3]),
        changing("input", lambda x: x.astype("complex64") + 1j),
    ]
    sessions = streamed(path, carry, (session() for _ in range(count // 4)))
    return Service(path, sessions, spoilers, {"axes": {"input": 0, "state": 1}}, carry)


def control_flow(rng, count, *, with_python=False):
    """A loop around a branch, a gather and a division, and then sizes that depend on data."""
    b, x = begin("n", 32)
    rows = b.input("rows", np.int64, ["m"])
    trips, divisor, copies = (b.input(name, np.int64, []) for name in ("trips", "divisor", "copies"))

    async def fetch(y):
        await asyncio.sleep(0)
        return -y

    def step(i, y):
        y = b.cond(i % 2 > 0, lambda y: b.op.Tanh(y @ floats(32, 32) / 8), lambda y: y - x[rows].mean(0), y)
        return True, b.python(fetch, y, signature="T[...] -> T[...]") if with_python else y, y.max()

    y, peaks = b.loop(step, x, trips)
    tiled = b.op.Tile(rows // divisor, copies[None])
    graph = b.build(y=y[x[:, 0] > 0], peaks=peaks, tiled=b.op.Unique(tiled) if with_python else tiled)

    def request():
        n, numbers = int(2 ** rng.uniform(0, 10)), map(np.array, rng.integers(1, 12, 3))
        feeds = {"x": rng.standard_normal((n, 32), "f"), "rows": rng.integers(-n, n, rng.integers(1, 50))}
        return feeds | dict(zip(("trips", "divisor", "copies"), numbers, strict=True))

    spoilers = [
        changing("rows", lambda rows: rows + 2**40),
        changing("divisor", np.zeros_like),
        *(changing("copies", partial(np.full_like, fill_value=n)) for n in (-1, 2**28, 2**62)),
    ]
    return Service(graph, answered(graph, (request() for _ in range(count))), spoilers)


def decoder(rng, count):
    """Attends to a cache that grows in place."""
    b = hybrid.GraphBuilder()
    new = b.op.Gather(floats(100, 64) / 4, b.input("ids", np.int64, ["new"]))
    cache = b.op.Concat(b.input("past", np.float32, ["seen", 64]), new, axis=0)
    graph, carry = b.build(y=b.op.Softmax(new @ cache.T) @ cache, cache=cache), {"cache": "past"}

    def session():
        steps = [{"ids": rng.integers(0, 100, rng.integers(1, 20))} for _ in range(STEPS)]
        return {"past": np.zeros((0, 64), "f")}, steps

    sessions = streamed(graph, carry, (session() for _ in range(count // 4)))
    return Service(graph, sessions, [changing("ids", lambda ids: ids + 100)], carry=carry)


GRAPHS = {"control": control_flow, "python": partial(control_flow, with_python=True), "decoder": decoder}
SERVICES = {"minilm": minilm, "silero": silero, **GRAPHS}


def compare(outputs, expected):
    assert outputs, "no outputs"
    for name, got in outputs.items():
        np.testing.assert_allclose(got, expected[name], 1e-3, 1e-4, err_msg=name, strict=True)
        got[...] = 77  # it is the caller's, and its memory will be used again


async def attempt(rng, run, feeds, spoilers):
    """The outputs, or the word for why there are none."""
    if rng.random() < BAD_SHARE:
        try:
            await run(rng.choice(spoilers)(feeds))
        except (hybrid.InputError, hybrid.NodeError):
            return "refused"
        raise AssertionError("a bad request was answered")
    try:
        async with asyncio.timeout(10 ** rng.uniform(-5, -1) if rng.random() < CANCELLED_SHARE else None):
            return await run(feeds)
    except TimeoutError:
        return "cancelled"


def ways(service, network, batcher):
    """Each gives a function that runs the steps of a session, from the state that it starts with."""
    if service.carry:
        streams = {"stream": network} | ({"batched stream": batcher} if batcher else {})
        return {
            way: lambda state, each=each: each.stream(service.carry, state).run
            for way, each in streams.items()
        }
    runs = {
        "run": network.run,
        "run_sync": partial(asyncio.to_thread, network.run_sync),
        "submit": lambda feeds: asyncio.wrap_future(network.submit(feeds)),
    } | ({"batcher": batcher.run} if batcher else {})
    return {way: lambda state, run=run: run for way, run in runs.items()}


async def client(rng, routes, deadline, tally):
    """A step that is refused or cancelled is sent again, so a stream must have kept its state."""
    while time.monotonic() < deadline:
        label, service, start = rng.choice(routes)
        session, carried = rng.choice(service.sessions), (service.carry or {}).values()
        run = start({name: session[0].feeds[name] for name in carried})
        for feeds, expected in session:
            feeds = {name: value for name, value in feeds.items() if name not in carried}
            while isinstance(outputs := await attempt(rng, run, feeds, service.spoilers), str):
                tally[outputs] += 1
            try:
                compare(outputs, expected)
            except AssertionError as error:
                raise AssertionError(f"a wrong answer from {label}") from error
            tally.update(("answered", label))


async def soak(makers, seconds, clients, seed=0, cases=200):
    """Gives the counts of what happened, and the resident megabytes at even times."""
    tally, routes, resident = Counter(), [], []
    async with AsyncExitStack() as stack:
        for name, make in makers.items():
            service = make(np.random.default_rng(seed), cases)
            network = await stack.enter_async_context(hybrid.load(service.source, max_run_bytes=RUN_BYTES))
            batcher = service.batching and hybrid.Batcher(network, **service.batching)
            batcher = batcher and await stack.enter_async_context(batcher)
            routes += [
                (f"{name} {way}", service, start) for way, start in ways(service, network, batcher).items()
            ]
        deadline = time.monotonic() + seconds
        async with asyncio.TaskGroup() as group:
            for number in range(clients):
                group.create_task(client(random.Random(f"{seed} {number}"), routes, deadline, tally))
            while time.monotonic() < deadline:
                await asyncio.sleep(seconds / 600)
                resident.append((1 - (deadline - time.monotonic()) / seconds, status("VmRSS") / MB))
    return tally, [size for moment, size in resident if moment > WARM_UP]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name, default in (("seconds", 600), ("clients", 64), ("seed", 0)):
        parser.add_argument(f"--{name}", type=int, default=default)
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    tally, resident = asyncio.run(soak(SERVICES, **vars(parser.parse_args())))
    for label, count in sorted(tally.items()):
        print(f"{count:10,}  {label}")
    medians = [np.median(window) for window in np.array_split(resident, WINDOWS)]
    drift = max(medians) / min(medians) - 1
    print(f"resident MB after warm-up: from {min(resident):.1f} to {max(resident):.1f}")
    print(f"its medians: {', '.join(f'{median:.1f}' for median in medians)}, which differ by {drift:.1%}")
    sys.exit(int(drift > MAX_DRIFT))


if __name__ == "__main__":
    main()
