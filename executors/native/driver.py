"""The code that runs a region's statements in order: one small function for each, and calls to them."""

from __future__ import annotations

from attrs import define

from executors.native.kernels.loops import Point
from executors.native.kernels.step import Code, FramePlan, Step
from executors.native.kernels.winograd import EVEN
from executors.native.llvm.function import Function, Module
from executors.native.llvm.values import I64, PTR, Reg
from executors.native.lowering.memory import MemoryPlan
from executors.native.runtime.context import tick
from executors.native.runtime.layout import Frame, Slot
from executors.native.runtime.words import Words
from executors.native.runtime.workers import launch
from executors.native.scalars import THREAD
from executors.native.statements import Assign, Block, Branch, Grow, Kernel, Move, Repeat, Require, Statement
from graph import dims
from graph.dims import INT64_MAX, Dim, Symbol

MAX_CALLS = 50  # in one function, since long functions compile superlinearly
TRIP_CYCLES = 20
TOO_MANY = "its operand has too many elements to count"


def stop_on_failure(frame: Words) -> None:
    with frame.address.f.when(frame[Frame.STATUS].ne(0), rare=True):
        frame.address.f.ret()


def estimate(block: Block, known: frozenset[Symbol]) -> Dim:
    """Cycles for one trip through the block, as far as the known sizes tell."""
    total: Dim = 0
    for statement in block:
        if isinstance(statement, Kernel) and dims.symbols_in(cycles := statement.cycles) <= known:
            total += cycles
        elif (
            isinstance(statement, Branch)
            and dims.symbols_in(index := dims.substitute(statement.index, {EVEN: 1})) <= known
        ):
            *others, last = (estimate(inner, known) for inner in statement.choices)
            total += last + sum(dims.equal(index, k) * (cost - last) for k, cost in enumerate(others))
        elif statement.blocks():
            total += dims.maximum(*(estimate(inner, known) for inner in statement.blocks()))
    return total


@define
class Driver:
    module: Module
    plan: FramePlan
    memory: MemoryPlan

    def step(self, statement: Statement) -> tuple[Step, Code]:
        label = statement.label if isinstance(statement, Kernel) else ""
        step = Step(self.module, self.plan, statement.origin, label, statement.nodes)
        return step, step.function()

    def call(self, frame: Words, step: Step, code: Code, result: bool = False) -> Reg:
        f = frame.address.f
        return f.call(
            self.module.add(code.f), frame.address, f.symbol(step.data()), result=I64 if result else None
        )

    def run(self, frame: Words, block: Block) -> None:
        """Appends the block to the function that `frame` belongs to, which returns if the run stops."""
        if len(block) > MAX_CALLS:
            size = max(MAX_CALLS, -(-len(block) // MAX_CALLS))
            for start in range(0, len(block), size):
                part = Function(self.module, [PTR])
                self.run(Words(part.args[0]), block[start : start + size])
                frame.address.f.call(self.module.add(part), frame.address)
                stop_on_failure(frame)
            return
        for statement in block:
            if isinstance(statement, Branch):
                self._branch(frame, self.evaluate(frame, statement, statement.index), statement.choices)
            elif isinstance(statement, Repeat):
                self._repeat(frame, statement)
            else:
                step, code = self.step(statement)
                self._write(statement, step, code)
                self.call(frame, step, code)
                stop_on_failure(frame)

    def evaluate(self, frame: Words, statement: Statement, dim: Dim) -> Reg:
        step, code = self.step(statement)
        code.f.result = "i64"
        code.f.ret(code.dim(dim))
        return self.call(frame, step, code, result=True)

    def _branch(self, frame: Words, index: Reg, choices: list[Block], first: int = 0) -> None:
        if first == len(choices) - 1:
            self.run(frame, choices[first])
        else:
            index.f.either(
                index.eq(first),
                lambda: self.run(frame, choices[first]),
                lambda: self._branch(frame, index, choices, first + 1),
            )

    def _repeat(self, frame: Words, loop: Repeat) -> None:
        outer = self.plan.counters
        self.plan.counters = (*outer, loop.counter)
        with frame.address.f.forever() as proceed:
            tick(frame, TRIP_CYCLES)
            stop_on_failure(frame)
            self.run(frame, loop.body)
            proceed(self.evaluate(frame, loop, loop.condition).ne(0))
        self.plan.counters = outer

    def _write(self, statement: Statement, step: Step, code: Code) -> None:
        f = code.f
        match statement:
            case Kernel():
                body = step.function(I64, I64, I64)
                body.known[THREAD] = body.f.args[4]
                statement.emit(body, *body.f.args[2:4])
                if dims.bounds(statement.visited)[1] > INT64_MAX:
                    code.is_checking = True
                    too_many = code.dim(dims.at_least(statement.visited, 1 << 62))
                    code.fail_if(too_many.ne(0), statement.origin, TOO_MANY)
                    code.is_checking = False
                for buffer in self.memory.reserves[statement]:
                    code.reserve(buffer, buffer.shape)
                kernel = f.symbol(self.module.add(body.f))
                items = code.dim(statement.items)
                if dims.bounds(statement.stored)[0] < 1:
                    items = code.dim(statement.stored).eq(0).select(0, items)
                costs = map(code.dim, (statement.cycles, statement.setup_cycles))
                launch(f, code.frame, kernel, f.args[1], items, *costs)
            case Require():
                code.is_checking = True
                for check in statement.checks:
                    for symbol in check.symbols:
                        self.plan.word(symbol)
                    code.fail_if(
                        code.dim(check.condition) < 1, check.origin, check, on_entry=statement.on_entry
                    )
            case Assign():
                point = Point(code)
                for symbol, value in [(symbol, point.value(x)) for symbol, x in statement.values.items()]:
                    f.store(code.word(symbol), value)
            case Grow() if not statement.buffer.external:
                code.reserve(statement.buffer, statement.shape, keep=statement.keep)
            case Move():
                for source, target in ((code.block(a), code.block(b)) for a, b in statement.pairs):
                    for word in range(Slot.END):
                        source[word], target[word] = target[word], source[word]
