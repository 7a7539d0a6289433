"""From a lowered graph to a program: lower it to statements, write their kernels, and cut it into segments."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import groupby

import numpy as np
from attrs import Factory, define

from executors.cuda.code import HEADER, KernelCode, Unit, assemble
from executors.cuda.kernels import Bundle, Map, Product, Threaded
from executors.cuda.lowering import lower_region
from executors.cuda.program import (
    Bind,
    Choose,
    Grid,
    Header,
    Launch,
    Loop,
    Multiply,
    Program,
    Segment,
    Steps,
    Swap,
)
from executors.native.kernels.selection import Draw
from executors.native.lowering.context import dtype_of, shape_of
from executors.native.lowering.memory import MemoryPlan
from executors.native.program import Site, Switches
from executors.native.scalars import Buffer, Scalar, coefficient, is_axis, load
from executors.native.statements import (
    Assign,
    Block,
    Branch,
    Grow,
    Kernel,
    Move,
    Repeat,
    Require,
    Stage,
    Statement,
    Store,
    dense_offset,
    walk,
)
from graph import dims
from graph.dims import Dim, Symbol
from graph.ir import Graph, Origin, Value
from graph.types import TensorType

# Says whether the products of a node may round their operands to TF32.
Rounds = Callable[[Origin], bool]


def compile_graph(
    graph: Graph, switches: Switches, rounds: Rounds, report: Callable[[int, int], None]
) -> Program:
    """`graph.binds` are the symbols that the caller gives."""
    region = lower_region(graph, switches)
    report(1, 4)
    early = [buffer for buffer in region.outputs if buffer.external]
    slots = dict(region.memory.blocks)
    slots.update((b, k) for k, b in enumerate([HEADER, *region.inputs, *early], len(region.memory.sizes)))
    writer = _Writer(region.memory, rounds, slots, len(region.memory.sizes) + 1 + len(region.inputs + early))
    steps = writer.steps(region.block)
    report(2, 4)
    ptx = assemble(writer.unit.module)
    report(4, 4)
    statements = list(walk(region.block))
    return Program(
        ptx=ptx,
        kernels=len(writer.unit.entries),
        steps=steps,
        inputs=tuple(map(_type, graph.parameters)),
        # An empty output that no kernel writes has no block.
        outputs=tuple(
            (_type(v), slots.get(b, -1)) for v, b in zip(graph.outputs, region.outputs, strict=True)
        ),
        symbols=tuple(graph.binds),
        constants=tuple(np.require(buffer.data, requirements=["C", "A"]) for buffer in writer.constants),
        blocks=tuple(map(tuple, region.memory.sizes)),
        header_words=Header.VALUES
        + max((len(s.values) for s in statements if isinstance(s, Assign)), default=0),
        sites=tuple(writer.unit.sites),
        draws=any(isinstance(statement, Draw) for statement in statements),
        multiplies=any(isinstance(statement, Product) for statement in statements),
        labels=tuple(f"{s.label} for {s.origin}" for s in statements if isinstance(s, Kernel)),
        leases=tuple(region.memory.leases),
    )


def _type(value: Value) -> TensorType:
    return TensorType(dtype_of(value), shape_of(value))


def _off_axes(dim: Dim) -> Dim:
    """An axis that no kernel runs along has a size that a check has found to be 1."""
    return dims.substitute(dim, dict.fromkeys(filter(is_axis, dims.symbols_in(dim)), 0))


def _known(x: Scalar) -> Dim | None:
    """Its value, if the host can tell without the GPU."""
    x = x.args[0] if x.op == "cast" and x.args[0].op == "number" and x.args[0].dtype.kind in "bi" else x
    return x.data if x.op == "index" else int(x.value) if x.op == "number" else None


def _with_reports(block: Block) -> Iterator[Statement]:
    """Puts a kernel before each `Assign` that needs data, which writes that in the header."""
    for statement in block:
        if isinstance(statement, Assign):
            unknown = [x for x in statement.values.values() if _known(x) is None]
            stores = tuple(Store(load(HEADER, k), x) for k, x in enumerate(unknown, Header.VALUES))
            if stores:
                yield Map((), [Stage((), stores)], Grid.POINTS, origin=statement.origin)
        yield statement


@define(eq=False)
class _Writer:
    memory: MemoryPlan
    rounds: Rounds
    slots: dict[Buffer, int]
    first_constant: int
    constants: list[Buffer] = Factory(list)
    unit: Unit = Factory(Unit)

    def steps(self, block: Block) -> Steps:
        steps: Steps = ()
        for straight, group in groupby(
            _with_reports(block), lambda s: isinstance(s, Kernel | Require | Grow)
        ):
            run = list(group)
            steps += (self._segment(run),) if straight else tuple(map(self._control, run))
        return steps

    def _control(self, statement: Statement) -> Bind | Swap | Choose | Loop:
        match statement:
            case Assign():
                values = {symbol: _known(x) for symbol, x in statement.values.items()}
                known = {symbol: value for symbol, value in values.items() if value is not None}
                listens = any(counter in values for site in self.unit.sites for counter in site.counters)
                return Bind(known, tuple(symbol for symbol in values if symbol not in known), listens)
            case Move():
                return Swap(
                    tuple((self.slots[source], self.slots[target]) for source, target in statement.pairs)
                )
            case Branch():
                return Choose(statement.index, tuple(map(self.steps, statement.choices)))
        assert isinstance(statement, Repeat)
        outer = self.unit.counters
        self.unit.counters = (*outer, statement.counter)
        body = self.steps(statement.body)
        self.unit.counters = outer
        return Loop(statement.condition, body)

    def _slot(self, buffer: Buffer) -> int:
        if buffer not in self.slots:
            assert buffer.data is not None
            self.slots[buffer] = self.first_constant + len(self.constants)
            self.constants.append(buffer)
        return self.slots[buffer]

    def _segment(self, statements: Collection[Statement]) -> Segment:
        """Its checks are all made first, and its blocks all reserved, since neither needs the GPU."""
        numbers: dict[Dim, int] = {}

        def positions(values: Iterable[Dim]) -> tuple[int, ...]:
            return tuple(numbers.setdefault(value, len(numbers)) for value in map(_off_axes, values))

        checks, launches = [], []
        reserves: dict[tuple[int, int], Origin] = {}
        for statement in statements:
            wanted = [(buffer, buffer.shape) for buffer in self.memory.reserves[statement]]
            if isinstance(statement, Require):
                checks += [Site(check.origin, check, self.unit.counters) for check in statement.checks]
            elif isinstance(statement, Grow):
                wanted += [] if statement.buffer.external else [(statement.buffer, statement.shape)]
            else:
                launches.append(self._launch(statement, positions))
            for buffer, shape in wanted:
                (size,) = positions([dims.product(shape) * buffer.dtype.itemsize])
                reserves.setdefault((self.slots[buffer], size), statement.origin)
        symbols = dims.symbols_in([*numbers, *(getattr(site.problem, "condition", 0) for site in checks)])
        used = {*(slot for launch in launches for slot in launch.slots), *(block for block, _ in reserves)}
        return Segment(
            tuple(checks),
            tuple(numbers),
            tuple((*place, origin) for place, origin in reserves.items()),
            tuple(launches),
            tuple(sorted(symbols, key=hash)),
            tuple(sorted(slot for slot in used if slot < self.first_constant)),
        )

    def _launch(
        self, kernel: Statement, positions: Callable[[Iterable[Dim]], tuple[int, ...]]
    ) -> Launch | Multiply:
        if isinstance(kernel, Product):
            slots = tuple(map(self._slot, (kernel.left.buffer, kernel.right.buffer, kernel.result)))
            numbers = positions(_geometry(kernel))
            return Multiply(kernel.result.dtype, self.rounds(kernel.origin), slots, numbers, kernel.origin)
        code = KernelCode(self.unit)
        if isinstance(kernel, Threaded | Bundle):
            kernel.write(code)
            grid, extent = kernel.grid, (kernel.items, kernel.length)
        else:
            assert isinstance(kernel, Draw)
            kernel.emit(code, code.f.const(0), code.f.const(1))
            grid, extent = Grid.POINTS, (1, 1)
        items, length = positions(extent)
        return Launch(
            self.unit.add(code.text(set(kernel.writes()))),
            tuple(map(self._slot, code.buffers)),
            positions(value for _, value in code.numbers.values()),
            grid,
            items,
            length,
            kernel.origin,
        )


def _geometry(kernel: Product) -> list[Dim]:
    """As `matrices.calls` takes it."""
    axes = (kernel.depth, kernel.columns, *kernel.leading)
    offsets = kernel.left.offset, kernel.right.offset, dense_offset((*kernel.leading, kernel.columns))
    origin: dict[Symbol, Dim] = {symbol: 0 for symbol, _ in axes}
    numbers = [dims.substitute(offset, origin) for offset in offsets[:2]]
    for symbol, extent in axes:
        strides = [coefficient(offset, symbol) for offset in offsets]
        numbers += [extent, *(stride for stride in strides if stride is not None)]
    assert len(numbers) == 2 + 4 * len(axes)
    return numbers
