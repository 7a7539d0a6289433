"""The memory plan: buffers whose lifetimes do not overlap share a block.

A block has no size in the plan. The first statement to write a buffer makes its block large enough,
so one plan serves every shape, and sizes that only the data can tell.
"""

from collections import defaultdict
from itertools import count

from attrs import Factory, define

from executors.native.program import Lease
from executors.native.scalars import Buffer, typical
from executors.native.statements import Block, Kernel, Repeat, Statement
from graph.dims import Dim
from graph.ir import Origin


@define
class MemoryPlan:
    blocks: dict[Buffer, int] = Factory(dict)
    sizes: list[list[Dim]] = Factory(list)  # in bytes, of the buffers of each block
    leases: list[Lease] = Factory(list)
    reserves: defaultdict[Statement, list[Buffer]] = Factory(lambda: defaultdict(list))


def plan_memory(block: Block, kept: set[Buffer], reuse: bool) -> MemoryPlan:
    """`kept` are buffers that are read after the block."""
    plan, clock = MemoryPlan(), count()
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    origins: dict[Buffer, Origin] = {}

    def visit(statements: Block) -> set[Buffer]:
        seen: set[Buffer] = set()
        for statement in statements:
            now = next(clock)
            for buffer in dict.fromkeys([*statement.writes(), *statement.reads()]):
                if not buffer.external:
                    if first.setdefault(buffer, now) == now and isinstance(statement, Kernel):
                        plan.reserves[statement].append(buffer)
                    last[buffer] = now
                    origins.setdefault(buffer, statement.origin)
                    seen.add(buffer)
            inside = set[Buffer]().union(*map(visit, statement.blocks()))
            if isinstance(statement, Repeat):
                last.update(dict.fromkeys((buffer for buffer in inside if first[buffer] < now), next(clock)))
            seen |= inside
        return seen

    visit(block)
    last.update(dict.fromkeys(kept.intersection(first), next(clock)))
    free: list[int] = []
    held: list[int] = []
    for _, ends, buffer in sorted(
        [*((time, False, b) for b, time in first.items()), *((time, True, b) for b, time in last.items())],
        key=lambda event: event[:2],
    ):
        if ends:
            if reuse:
                free.append(plan.blocks[buffer])
            continue
        size = buffer.size * buffer.dtype.itemsize
        wanted = typical(size)
        # The tightest block that is large enough, or else the largest. Of equals, the one last used.
        chosen = min(reversed(free), key=lambda k: (held[k] < wanted, abs(held[k] - wanted)), default=None)
        if chosen is None or held[chosen] > 16 * max(wanted, 256):
            chosen = len(held)
            held.append(0)
            plan.sizes.append([])
        else:
            free.remove(chosen)
        held[chosen] = max(held[chosen], wanted)
        plan.blocks[buffer] = chosen
        plan.leases.append(Lease(chosen, first[buffer], last[buffer], size, origins[buffer]))
        if size not in plan.sizes[chosen]:
            plan.sizes[chosen].append(size)
    return plan
