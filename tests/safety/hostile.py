"""Spoils a good request in many ways, and checks that each gets a result or an error that names the node."""

import asyncio
import faulthandler
import logging
from itertools import product

import numpy as np

import hybrid
from tests.native.harness import guarded
from tests.safety.fences import is_plain
from tests.safety.isolation import MB
from tests.safety.operator_cases import NODE

INTEGERS = (0, -1, 1000, -1000, 2**31 - 1, -(2**31), 2**32, 2**32 + 1, 2**47, 2**62, 2**63 - 1, -(2**63))
FLOATS = (0, -1, np.nan, np.inf, -np.inf, 1e-30, 3e9, 1e30, -1e30)
HUGE_AXES = (2**32 + 1, 2**40)
FEW = 12  # floats in an operand that may be a setting, such as a scale or a box
HANG = 20  # seconds


def spoilt_values(values):
    """Each extreme number in the first element of an operand, in its last, and in all."""
    for name, value in values.items():
        if not is_plain(value) or not value.size or (value.dtype.kind == "f" and value.size > FEW):
            continue
        numbers = np.array(FLOATS if value.dtype.kind == "f" else INTEGERS)
        with np.errstate(all="ignore"):
            numbers = np.unique(numbers.astype(value.dtype))
        for number, place in product(numbers, [0, -1, slice(None)][: value.size]):
            spoilt = value.copy()
            spoilt.reshape(-1)[place] = number
            yield f"{name}[{place}] = {number}", {**values, name: spoilt}


def spoilt_shapes(values, huge_axes):
    """Empty tensors, with or without a huge axis. A size changes in one operand, or wherever it appears."""
    tensors = {name: value for name, value in values.items() if is_plain(value) and value.ndim}
    seen = set()
    for name, value in tensors.items():
        for empty, other, size in product(range(value.ndim), range(value.ndim), huge_axes):
            shape = list(value.shape)
            shape[other], shape[empty] = size, 0
            changes = {value.shape[other]: size, value.shape[empty]: 0}
            everywhere = {k: tuple(changes.get(n, n) for n in v.shape) for k, v in tensors.items()}
            alike = {k: tuple(shape) for k, v in tensors.items() if v.shape == value.shape}
            for shapes in ({name: tuple(shape)}, alike, everywhere):
                shapes = {k: s for k, s in shapes.items() if 0 in s and s.count(size) < 2}
                if (label := str(shapes)) not in seen:
                    seen.add(label)
                    yield label, values | {k: np.empty(s, values[k].dtype) for k, s in shapes.items()}


def both_ways(network):
    return network.run_sync, lambda feeds: asyncio.run(network.run(feeds))


def outcome(network, feeds, loop=None):
    """The outputs, or None for a proper refusal."""
    placed = {name: guarded(value) if is_plain(value) else value for name, value in feeds.items()}
    try:
        return network.run_sync(placed) if loop is None else loop.run_until_complete(network.run(placed))
    except hybrid.NodeError as error:
        assert NODE in str(error), error
    except hybrid.InputError:
        pass
    return None


def check_graph(graph, values, huge_axes=HUGE_AXES):
    """Gives the number of requests that were refused. A hang ends the process, with a traceback."""
    logging.getLogger("hybrid").disabled = True  # of the plans that odd sizes need
    loop, refused = asyncio.new_event_loop(), 0
    for executor in ("native", "host"):
        model = hybrid.HybridModelBuilder(graph, executor=executor, max_run_bytes=16 * MB).build()
        network = hybrid.Network(model)
        right = network.run_sync(values)
        for number, (label, feeds) in enumerate([*spoilt_values(values), *spoilt_shapes(values, huge_axes)]):
            print(executor, label, flush=True)
            faulthandler.dump_traceback_later(HANG, exit=True)
            if outcome(network, feeds, loop if number % 3 == 0 else None) is None:
                refused += 1
                if not model.draws:
                    np.testing.assert_equal(network.run_sync(values), right)
        faulthandler.cancel_dump_traceback_later()
    loop.close()
    return refused
