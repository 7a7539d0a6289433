"""How much work an awaited run may do on the event loop's own thread.

Handing a run to a worker and back costs tens of microseconds, which only a run of a millisecond or more can ignore.
The limit is in the meter's cycles, so it also ends a loop that goes on longer than it did before.
"""

from executors.native.runtime.layout import TINY

# With this many runs in flight the workers stay awake, so posting one costs little more than these cycles.
CROWDED, POSTING_CYCLES = 8, 15_000
LONE_SECONDS, MAX_LONE_CYCLES = 500e-6, 4_000_000


def patience_after(estimate: int, cycles: int, seconds: float) -> int:
    """The cycles that a lone run may take next, from what the sizes foretold of one and what it then took.

    It is 0 if this one seemed short enough and was not, since a dropped attempt is wasted.
    """
    if cycles <= TINY:
        return TINY
    fitting = max(TINY, min(int(cycles * LONE_SECONDS / seconds), MAX_LONE_CYCLES))
    return 0 if estimate <= fitting < cycles else fitting
