"""How the code of one statement finds its operands.

A step's code never names a symbol, a buffer or a node. It reads entries of a constant table that
say where these lie in the frame or the workspace. Steps of equal structure therefore have equal
text, and compile once.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
from attrs import Factory, define

from executors.budget import OUT_OF_MEMORY
from executors.native.kernels.arithmetic import DIMENSION_FUNCTIONS
from executors.native.llvm.function import Function, Module
from executors.native.llvm.values import BIT, F32, F64, I32, I64, PTR, U64, Kind, Operand, Reg
from executors.native.program import Site
from executors.native.runtime import context, memory
from executors.native.runtime.layout import Frame, Slot, Workspace
from executors.native.runtime.words import Words
from executors.native.scalars import THREADS, Buffer
from graph import dims
from graph.analysis.costs import flops
from graph.dims import INT64_MAX, INT64_MIN, MAX_SIZE, Atom, Call, Dim, Shape, Symbol
from graph.ir import Check, Node, Origin

I128 = Kind("i128", 128, signed=True)
Bindings = Mapping[Symbol, Reg]


@define
class FramePlan:
    """Gives out the region's own words of the frame, and the numbers of its sites."""

    blocks: Mapping[Buffer, int]
    words: dict[object, int] = Factory(dict)
    sites: list[Site] = Factory(list)
    counters: tuple[Symbol, ...] = ()

    def word(self, key: object) -> int:
        return Frame.THREADS if key is THREADS else self.words.setdefault(key, Frame.END + len(self.words))

    def site(
        self,
        origin: Origin,
        problem: str | Check,
        *,
        on_entry: bool = False,
        kernel: str = "",
        nodes: Sequence[Node] = (),
    ) -> int:
        work = tuple((node.origin, flops(node)) for node in dict.fromkeys(nodes))
        self.sites.append(Site(origin, problem, self.counters, on_entry, kernel, work))
        return len(self.sites)


class Step:
    """The table that the functions of one statement share. Its first entry is the statement's own site."""

    def __init__(
        self, module: Module, plan: FramePlan, origin: Origin, kernel: str = "", nodes: Sequence[Node] = ()
    ) -> None:
        self.module, self.plan = module, plan
        self.table = [plan.site(origin, OUT_OF_MEMORY, kernel=kernel, nodes=nodes)]
        self.positions: dict[object, int] = {}

    def function(self, *extra: Kind) -> Code:
        return Code(self, Function(self.module, [PTR, PTR, *extra]))

    def data(self) -> str:
        return self.module.constant(np.array(self.table, np.int32).tobytes())


class Code:
    """One function of a step. It takes the frame and the table first."""

    def __init__(self, step: Step, f: Function) -> None:
        self.step, self.f, self.frame = step, f, Words(f.args[0])
        self.known: dict[Symbol, Reg] = {}
        self.is_checking = False  # whether no product of sizes may wrap around
        self.redirected: dict[Buffer, Reg] = {}

    def _invariant(self, base: Reg, position: Operand, kind: Kind) -> Reg:
        with self.f.outermost():
            return self.f.load(base.at(position, kind), kind, pure=True)

    def _entry(self, key: object, value: int) -> Reg:
        if key not in self.step.positions:
            self.step.positions[key] = len(self.step.table)
            self.step.table.append(value)
        with self.f.outermost():
            return self._invariant(self.f.args[1], self.step.positions[key], I32).to(I64)

    def word(self, key: object) -> Reg:
        """The address of a word of the frame."""
        return self.frame.at(self._entry(key, self.step.plan.word(key)))

    def block(self, buffer: Buffer) -> Words:
        with self.f.outermost():
            workspace = self._invariant(self.frame.address, Frame.WORKSPACE, PTR)
            return Words(
                workspace.at(
                    self._entry(buffer, Workspace.END + Slot.END * self.step.plan.blocks[buffer]), I64
                )
            )

    def pointer(self, buffer: Buffer) -> Reg:
        if buffer in self.redirected:
            return self.redirected[buffer]
        with self.f.outermost():
            return self._invariant(
                self.word(buffer) if buffer.external else self.block(buffer).address, 0, PTR
            )

    def float32(self, bits: bytes) -> Reg:
        with self.f.outermost():
            return self._entry(bits, int(np.frombuffer(bits, np.int32)[0])).to(I32).bits(F32)

    def fail_if(
        self, condition: Reg, origin: Origin, problem: str | Check, *details: Reg, on_entry: bool = False
    ) -> None:
        key = origin, id(problem)
        number = 0 if key in self.step.positions else self.step.plan.site(origin, problem, on_entry=on_entry)
        site = self._entry(key, number)
        with self.f.when(condition, rare=True):
            context.fail(self.f, self.frame, site, *(*details, 0, 0)[:2])

    def bytes_for(self, buffer: Buffer, shape: Shape) -> Reg:
        """The size of `shape`, or one that no allocator can meet if that would overflow."""
        exact = self.dim(dims.product(shape) * buffer.dtype.itemsize)
        estimate = self.f.const(buffer.dtype.itemsize, F64)
        for size in shape:
            estimate *= self.dim(size).to(F64)
        return (abs(estimate) < 2.0**46).select(exact, 2**60)

    def reserve(self, buffer: Buffer, shape: Shape, *, keep: bool = False) -> None:
        site = self._invariant(self.f.args[1], 0, I32).to(I64)
        memory.reserve(
            self.f,
            self.frame,
            self.block(buffer),
            self.bytes_for(buffer, shape),
            self.f.const(keep, BIT),
            site,
        )

    def dim(self, dim: Dim, bindings: Bindings | None = None) -> Reg:
        """The value of a dimension, given those of the loop symbols in it. It is a vector if one of them is."""
        with self.f.outermost():
            return self._sum(dim, dict([*self.known.items(), *(bindings or {}).items()]), I64)

    def _sum(self, dim: Dim, values: dict[Atom, Reg], kind: Kind) -> Reg:
        # Outer values come first, so that as much as possible is computed outside the loops.
        def nested(regs: Sequence[Reg]) -> list[Reg]:
            return sorted(regs, key=lambda reg: (reg.lanes, reg.depth))

        terms, offset = [], 0
        for monomial, scale in dims.terms_of(dim):
            if not monomial:
                offset = scale
                continue
            term = self.f.const(scale, kind)
            for factor in nested([self._atom(atom, values).to(kind) for atom in monomial]):
                term = term * factor if kind == I64 else _saturating_product(term, factor)
            terms.append(term)
        total = self.f.const(0, kind)
        for term in nested(terms):
            total += term
        return total + offset

    def _atom(self, atom: Atom, values: dict[Atom, Reg]) -> Reg:
        if atom not in values:
            values[atom] = (
                self._call(atom, values)
                if isinstance(atom, Call)
                else self._invariant(self.word(atom), 0, I64)
            )
        return values[atom]

    def _call(self, call: Call, values: dict[Atom, Reg]) -> Reg:
        # A symbol that holds any integer from the data can overflow a sum, and a check must not be fooled by that.
        from_data = any(symbol.low < 0 or symbol.high > MAX_SIZE for symbol in call.symbols)
        overflows = any(low < INT64_MIN or high > INT64_MAX for low, high in map(dims.bounds, call.args))
        scalar = all(values[symbol].lanes == 1 for symbol in call.symbols if symbol in values)
        kind = I128 if (from_data or self.is_checking) and overflows and scalar else I64
        args = self.f.unify(*(self._sum(arg, values, kind) for arg in call.args))
        if call.function != "floordiv":
            return _saturated(DIMENSION_FUNCTIONS[call.function](*args))
        a, b = map(_saturated, args)
        divisor = call.args[1]
        if isinstance(divisor, int) and divisor > 0:
            if divisor.bit_count() == 1:
                return a >> (divisor.bit_length() - 1)
            if dims.bounds(call.args[0])[0] >= 0:
                return (a.bits(U64) // divisor).bits(I64)
        return DIMENSION_FUNCTIONS["floordiv"](a, b)


def _saturated(x: Reg) -> Reg:
    return (x.max(INT64_MIN).min(INT64_MAX) if x.kind == I128 else x).to(I64)


def _saturating_product(a: Reg, b: Reg) -> Reg:
    """`b` fits in 64 bits. A product too large to be any size stays too large."""
    return a.max(-(2**63)).min(2**63) * b
