"""The GPU's own passes of fusion: each nest is spread over threads, and maps are bundled into fewer launches."""

from collections.abc import Sequence

from attrs import evolve

from executors.cuda.kernels import PART, Bundle, Map, Reduction, Threaded
from executors.cuda.program import Grid
from executors.native.kernels.nest import Nest
from executors.native.lowering.fusion import Uses
from executors.native.scalars import Buffer, load, loads, positions, substitution, typical
from executors.native.statements import (
    Block,
    Grow,
    Kernel,
    Require,
    Stage,
    dense_offset,
    merge_axes,
    targets,
    volume,
)
from graph import dims
from graph.dims import Dim

# A long reduction with few results is cut into parts, so that there are enough blocks.
FEW_RESULTS, MAX_PARTS = 4096, 128
PART_LENGTH = {Grid.ROWS: 4096, Grid.COLUMNS: 256}
LOOK_BACK, MAX_BUNDLED = 16, 8


def spread_nests(block: Block, uses: Uses) -> Block:
    result: Block = []
    for statement in block:
        if not isinstance(statement, Nest):
            result.append(statement)
            continue
        kernels = _spread(statement)
        kernels[0].nodes = statement.nodes
        for kernel in kernels:
            kernel.origin = statement.origin
            private = {b for b in targets(kernel.stages) if uses[b] == 1 and not b.external}
            kernel.unstored = private - _reread(kernel) if not statement.ordered else set()
        result += kernels
    return result


def _reread(kernel: Threaded) -> set[Buffer]:
    """The buffers that carry elements from one stage to a later one."""
    found = set()
    for position, stage in enumerate(kernel.stages):
        if kernel.inner(stage):
            later = {x.buffer for other in kernel.stages[position + 1 :] for x in loads(other.sources)}
            found |= later.intersection(store.target.buffer for store in stage.stores if not store.kind)
    return found


def _spread(nest: Nest) -> Sequence[Threaded]:
    first, rows = nest.stages[0], nest.rows()
    if len(nest.stages) > 1:
        assert rows is not None
        outer, dropped = merge_axes(rows, list(positions(x for stage in nest.stages for x in stage.scalars)))
        inner = (stage.map(substitution(dropped)).merged(stage.axes[len(rows) :])[0] for stage in nest.stages)
        return [Reduction(outer, [evolve(stage, axes=outer + stage.axes) for stage in inner], Grid.ROWS)]
    # Updates that differ along an axis of the target cannot meet.
    apart = dims.symbols_in(first.stores[0].target.offset) if nest.ordered else None
    kept = tuple(a for a in first.axes if (a[0] not in first.reduced if apart is None else a[0] in apart))
    stage, (kept, rest) = first.merged(kept, tuple(axis for axis in first.axes if axis not in kept))
    if not first.reduced or first.stores[0].running:
        return [Map(kept, [stage], Grid.POINTS, ordered=nest.ordered)]
    grid = Grid.COLUMNS if rows is None else Grid.ROWS
    if not _pays_in_parts(stage, volume(kept), volume(rest), PART_LENGTH[grid]):
        return [Reduction(kept, [stage], grid)]
    parts = dims.maximum(dims.minimum(dims.ceildiv(volume(rest), PART_LENGTH[grid]), MAX_PARTS), 1)
    outer, partial, final = ((PART, parts), *kept), [], []
    for store in stage.stores:
        place = load(Buffer(store.value.dtype, (volume(outer),)), dense_offset(outer))
        partial.append(evolve(store, target=place) if store.kind else store)
        final += [evolve(store, value=place)] if store.kind else []
    return [
        Reduction(outer, [Stage(outer + rest, tuple(partial))], grid, parts=parts),
        Reduction(kept, [Stage((*kept, outer[0]), tuple(final))], Grid.COLUMNS),
    ]


def _pays_in_parts(stage: Stage, results: Dim, length: Dim, part: int) -> bool:
    if typical(results) > FEW_RESULTS or dims.bounds(length)[1] < 4 * part:
        return False
    return typical(length) >= 4 * part or (isinstance(results, int) and results <= 8)


def bundle_maps(block: Block) -> Block:
    """A map moves up to the nearest bundle that it does not need. It may pass checks, which a segment makes first."""
    result: Block = []
    for statement in block:
        if not isinstance(statement, Map) or statement.ordered:
            result.append(statement)
        elif (bundle := _bundle_for(statement, result[-LOOK_BACK:])) is not None:
            bundle.maps.append(statement)
        else:
            result.append(Bundle([statement], origin=statement.origin))
    return result


def _bundle_for(kernel: Map, earlier: Block) -> Bundle | None:
    reads, writes = set(kernel.reads()), set(kernel.writes())
    for other in reversed(earlier):
        if not isinstance(other, Kernel | Grow | Require):
            break
        if not reads.isdisjoint(other.writes()) or not writes.isdisjoint(other.reads()):
            break
        if isinstance(other, Bundle) and len(other.maps) < MAX_BUNDLED:
            return other
    return None
