"""The functions that run a tile over one panel of weights."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from executors.native.kernels.arithmetic import KINDS
from executors.native.kernels.balance import STEPS
from executors.native.kernels.tile import LINE, Tile
from executors.native.llvm.function import Cell, Function, Module
from executors.native.llvm.values import BIT, F32, I32, I64, PTR, U32, Operand, Reg
from executors.native.scalars import literal

UNROLL = 4
RUN = 240  # steps that a register sums before it starts again, since the error grows with their number
STREAM_AHEAD = 1536  # bytes, where each weight is used once

# Receives a step, as a register and a small number to add to it, with the weights of that step.
Visitor = Callable[[Reg, int, list[Reg]], None]


def multiplier(module: Module, tile: Tile, *, has_taps: bool) -> str:
    """`(table, rows, steps, panel, next panel, sums, stride of the sums)`, for any number of rows.

    One with taps also takes their number and an address of zeros. It skips a tap where every row reads that.
    """
    return module.shared((tile, has_taps), partial(_write_multiplier, module, tile, has_taps))


def widener(module: Module, tile: Tile) -> str:
    """`(panel, steps, place)` writes a panel of narrow weights as float32."""

    def write() -> Function:
        f = Function(module, [PTR, I64, PTR])
        panel, steps, place = f.args

        def visit(index: Reg, offset: int, weights: list[Reg]) -> None:
            for v, vector in enumerate(weights):
                f.store(
                    place.at(index * tile.columns, F32).at(offset * tile.columns + v * tile.lanes, F32),
                    vector,
                )

        _each_step(tile, panel, steps, f.cell(panel.at(STREAM_AHEAD)), LINE, visit)
        return f

    return module.shared((tile, "widen"), write)


def _each_step(tile: Tile, panel: Reg, steps: Reg, ahead: Cell, pace: Operand, visit: Visitor) -> None:
    """For each cache line that it reads, it fetches the one at `ahead` and moves that on by `pace`."""
    f, vectors = panel.f, range(tile.vectors)

    def fetch(lines: int) -> None:
        for _ in range(lines):
            f.prefetch(ahead.get(), 2)
            ahead.set(ahead.get().at(pace))

    if tile.block:
        each, line = 32 // tile.bits, tile.columns * 4
        with f.range(0, steps // tile.block) as block:
            header, lines = panel.at(block * literal(tile.bytes_for(tile.block))), -(-line // LINE)
            fetch(2 * lines)
            with f.range(0, tile.block // each) as word:
                scales, offsets, codes = (
                    [f.load(header.at(row * line).at(v * tile.lanes, F32), kind, tile.lanes) for v in vectors]
                    for row, kind in ((0, F32), (1, F32), (word + 2, U32))
                )
                fetch(lines)
                for k in range(each):
                    numbers = (((x >> k * tile.bits) & (2**tile.bits - 1)).bits(I32).to(F32) for x in codes)
                    weights = [x.intrinsic("fmuladd", scales[v], offsets[v]) for v, x in enumerate(numbers)]
                    visit(block * tile.block + word * each, k, weights)
        return

    if tile.paired:
        with f.range(0, steps, STEPS) as index:
            fetch(STEPS * tile.step_bytes // LINE)
            place = panel.at(index * tile.step_bytes)
            visit(index, 0, [tile.read(place, v) for v in range(STEPS * tile.vectors)])
        return

    def step(index: Reg, offset: int) -> None:
        place = panel.at(index * tile.step_bytes).at(offset * tile.step_bytes)
        visit(index, offset, [tile.read(place, v) for v in vectors])

    whole = steps & -UNROLL
    with f.range(0, whole, UNROLL) as index:
        for offset in range(UNROLL):
            fetch((offset + 1) * tile.step_bytes // LINE - offset * tile.step_bytes // LINE)
            step(index, offset)
    with f.range(whole, steps) as index:
        step(index, 0)


def _broadcast(line: Reg, offset: int, lanes: int) -> Reg:
    """LLVM would choose `vbroadcastss`, which takes a turn on an adder in AMD's processors, as this does not."""
    text = f'asm sideeffect "vpbroadcastd $1, $0", "=v,*m"(ptr elementtype(i32) {line.at(offset, F32).name})'
    return line.f.effect(f"call <{lanes} x float> {text}", F32, lanes)


def _write_multiplier(module: Module, tile: Tile, has_taps: bool) -> Function:
    f, kind = (
        Function(module, [PTR, I64, I64, PTR, PTR, PTR, I64, *([I64, PTR] if has_taps else [])]),
        KINDS[tile.dtype],
    )
    table, rows, steps, panel, following, sums, stride = f.args[:7]
    taps = f.args[7] if has_taps else f.const(1)
    # Rows are spread evenly over the tiles, and each tile fetches its share of the next panel.
    tiles = ((rows + (tile.rows - 1)) // tile.rows).to(U32)
    pace, short, longer = (
        x.to(I64) for x in ((tiles + (LINE - 1)) // tiles, rows.to(U32) // tiles, rows.to(U32) % tiles)
    )
    ahead = f.cell(tiles.eq(1).select(panel.at(STREAM_AHEAD), following))
    in_runs = kind == F32 and not (has_taps or tile.block)
    run = f.const(RUN) if in_runs else steps

    def multiply(first: Reg, count: int, begin: Reg) -> None:
        places = [(r, v) for r in range(count) for v in range(tile.vectors)]
        # A short tile splits its sums, to have enough independent chains for the multiply-add units.
        chains = 4 if tile.block else 12
        copies = next((n for n in (4, 2) if n * len(places) <= min(chains, 16 // n + 4)), 1)
        cells = [{place: f.cell(f.const(0, kind, tile.lanes)) for place in places} for _ in range(copies)]
        with f.range(0, taps) as tap:
            lines = [f.load(table.at((first + r) * taps + tap, PTR), PTR) for r in range(count)]
            lines = [line.at(begin, kind) for line in lines]

            def visit(index: Reg, offset: int, weights: list[Reg]) -> None:
                for r, line in enumerate(lines):
                    left = f.load(line.at(index, kind).at(offset, kind), kind).splat(tile.lanes)
                    for v, right in enumerate(weights):
                        cell = cells[offset % copies][r, v]
                        cell.set(tile.multiply_add(cell.get(), left, right))

            def visit_three(index: Reg, offset: int, weights: list[Reg]) -> None:
                for r, line in enumerate(lines):
                    x0, x1, x2 = (_broadcast(line.at(index, kind), k, tile.lanes) for k in range(STEPS))
                    for v in range(tile.vectors):
                        w0, w1, w2 = weights[v :: tile.vectors]
                        plain, pair = cells[0][r, v], cells[-1][r, v]
                        plain.set(tile.multiply_add(plain.get(), x2, w2))
                        pair.set(tile.multiply_add(pair.get(), x0 + w1, x1 + w0))

            needed = f.const(not has_taps, BIT)
            for line in lines if has_taps else ():
                needed |= line.ne(f.args[8])
            with f.when(needed):
                start = panel.at((tap * steps + begin) * tile.step_bytes)
                _each_step(
                    tile, start, (steps - begin).min(run), ahead, pace, visit_three if tile.paired else visit
                )
        targets = {(r, v): sums.at((first + r) * stride + v * tile.lanes, kind) for r, v in places}
        if in_runs:
            with f.when(begin > 0):
                for place, target in targets.items():
                    cells[0][place].set(cells[0][place].get() + f.load(target, kind, tile.lanes))
        for place, target in targets.items():
            f.store(target, sum((copy[place].get() for copy in cells[1:]), cells[0][place].get()))

    row = f.cell(0)
    with f.range(0, tiles.to(I64)) as index:
        first, height = row.get(), short + (index < longer).to(I64)
        row.set(first + height)
        for count in range(tile.rows, 0, -1):
            with f.when(height.eq(count)), f.range(0, steps.max(1) if in_runs else 1, RUN) as begin:
                multiply(first, count, begin)
    return f
