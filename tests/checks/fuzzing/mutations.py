"""What the fuzzer's targets share: awkward values, ways to damage text and JSON, and running a network."""

import asyncio
import copy
import math
import time
from contextlib import suppress
from functools import cache, partial

import numpy as np

import hybrid
from graph.types import OptionalType, SequenceType

SMALL = [0, 0, 1, 1, 2, 3, 4, 5, 7, 8, 17, 64, 65, -1, -1, -2, -3, -5]
LARGE = [2**31 - 1, 2**31, 2**32 + 1, 2**40, 2**48, 2**62, 2**63 - 1, -(2**31), -(2**40), -(2**63)]
FLOATS = [0.0, -0.0, 0.5, 1.0, -1.0, 2.5, 1e-30, 1e12, 3e38, -3e38, math.inf, -math.inf, math.nan]
WORDS = [
    "",
    " ",
    "x",
    "x",
    "y",
    "n",
    "\0",
    "é",
    "\ud800",
    "{}",
    "{0.a}",
    "%s",
    "...",
    "->",
    "(",
    "a::b",
    "²",
    "٣",
]
RUNS, RUN_BYTES, RUN_SECONDS = 10, 256 << 20, 1
MOST_ELEMENTS = 1 << 18


def prepared_by(corpus):
    """Names what a target computes once, before the fuzzer forks."""
    return lambda case: vars(case).update(prepare=corpus) or case


def integer(rng):
    return rng.choice(LARGE if rng.random() < 0.25 else SMALL)


def damaged(rng, data, pieces):
    """A string or bytes after a few cuts, repeats and insertions."""
    for _ in range(rng.choice([1, 1, 2, 4])):
        start = rng.randint(0, len(data))
        end = min(len(data), start + rng.choice([0, 1, 1, 2, 8, 40]))
        piece = rng.choice([data[:0], data[start:end] * 2, *rng.choices(pieces, k=4)])
        data = data[:start] + piece * rng.choice([1] * 30 + [5000]) + data[end:] * (rng.random() > 0.03)
    return data


def damaged_bytes(rng, data):
    if data and rng.random() < 0.6:
        place = rng.randrange(len(data))
        return data[:place] + bytes([data[place] ^ 1 << rng.randrange(8)]) + data[place + 1 :]
    return damaged(rng, data, [b"\0", b"\xff", b"\x80", b"\x7f", b"\x01", b"\xff" * 8])


def places(item):
    for key in list(item) if isinstance(item, dict) else range(len(item)) if isinstance(item, list) else ():
        yield item, key
        yield from places(item[key])


def nonsense(rng):
    simple = [None, True, integer(rng), 10**30, rng.choice(FLOATS), rng.choice(WORDS)]
    return rng.choice([*simple, [], {}, [rng.choice(simple)], [simple[2:4]], {"x": rng.choice(simple)}])


def damage_json(rng, root):
    """Mostly keeps the type of what it changes, so as to get past the first checks."""
    if not (spots := list(places(root))):
        return
    holder, key = rng.choice(spots)
    old, choice = holder[key], rng.random()
    if choice < 0.1:
        del holder[key]
    elif choice < 0.2 and isinstance(holder, list):
        holder.insert(key, copy.deepcopy(old))
    elif choice < 0.35:
        holder[key] = nonsense(rng)
    elif choice < 0.7 and type(old) is int:
        holder[key] = rng.choice([old + 1, old - 1, integer(rng)])
    else:
        alike = [h[k] for h, k in spots if (k == key or choice > 0.9) and type(h[k]) is type(old)]
        holder[key] = copy.deepcopy(rng.choice(alike))


def array(rng, dtype, shape):
    numbers = np.random.default_rng(rng.getrandbits(32))
    if dtype.hasobject:
        return numbers.choice(["", "a", "a b", "7"], shape).astype(object).reshape(shape)
    values = numbers.integers(rng.choice([0, 0, -3]), 4, shape)
    if values.size and rng.random() < 0.2:
        values.flat[rng.randrange(values.size)] = integer(rng)
    return np.asarray(values).astype(dtype)


def _value(rng, type_, known, sizes):
    if isinstance(type_, OptionalType):
        return _value(rng, type_.content, known, sizes) if rng.random() < 0.7 else None
    dtype = np.dtype(type_.dtype or np.float32)
    if isinstance(type_, SequenceType):
        return known if isinstance(known, list) else [array(rng, dtype, [2, 3])] * rng.randrange(3)
    axes = getattr(type_, "shape", getattr(known, "shape", [2] * rng.randrange(4)))
    hints = known.shape if getattr(known, "ndim", None) == len(axes) else [3] * len(axes)
    shape = tuple(
        axis if isinstance(axis, int) else sizes.setdefault(axis, rng.choice([hint] * 8 + [0, 1, 2, 17]))
        for axis, hint in zip(axes, hints, strict=True)
    )
    if isinstance(known, np.ndarray) and (known.shape, known.dtype) == (shape, dtype) and rng.random() < 0.7:
        return known
    fits = len(shape) <= 32 and math.prod(size or 1 for size in shape) <= MOST_ELEMENTS
    return array(rng, dtype, shape if fits else ())


def _run(network, feeds):
    """A model may ask for an endless loop, so a run need only stop when it is cancelled."""
    with suppress(TimeoutError):
        return asyncio.run(asyncio.wait_for(network.run(feeds), RUN_SECONDS))
    while True:  # a plan may still be building, and its time belongs to this case
        used = time.process_time()
        time.sleep(0.5)
        if time.process_time() - used < 0.005:
            return None


def _compare(outputs, oracle, feeds):
    """Code that reads outside an array seldom crashes, but NumPy would have refused to."""
    try:
        expected = _run(oracle(), feeds) or {}
    except hybrid.HybridError as error:
        # It stores more than generated code does, and bounds the sizes even of an empty array.
        if any(word in str(error) for word in ("memory", "max_", "array is too big")):
            return
        raise AssertionError(f"only the host refuses: {error}") from None
    for name, value in expected.items():
        if isinstance(value, np.ndarray):
            assert (outputs[name].dtype, outputs[name].shape) == (value.dtype, value.shape)


def exercise(rng, source, options, known, show):
    """Loads it, and runs it on several sizes. `known` has values that suited the inputs before the damage."""
    options = {"max_run_bytes": RUN_BYTES, "seed": 0} | options
    oracle = cache(partial(hybrid.load, source, **options | {"executor": "host"}))
    with hybrid.load(source, **options) as network:
        str(network.model)
        for _ in range(RUNS):
            sizes = {}
            needed = (spec for spec in network.model.inputs.values() if not spec.has_default)
            show(feeds := {s.name: _value(rng, s.type, known.get(s.name), sizes) for s in needed})
            try:
                outputs = _run(network, feeds)
            except hybrid.HybridError as error:
                show(error)
                continue
            if outputs is None:
                return
            if any(part.executor == "native" for part in network.model.partitions):
                _compare(outputs, oracle, feeds)
