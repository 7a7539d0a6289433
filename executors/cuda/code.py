"""The text of one kernel, and the module that becomes PTX.

A kernel never names a buffer, a symbol or a node: each is a parameter. Statements of equal structure
therefore have equal text, and compile once.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from attrs import Factory, define, evolve

from executors.cuda import libm
from executors.cuda.program import MAX_THREADS, Header
from executors.native.kernels.arithmetic import COMBINERS, KINDS, apply
from executors.native.kernels.loops import Point, nested
from executors.native.kernels.selection import KEY_STATE
from executors.native.kernels.step import Code
from executors.native.llvm.function import Function, Module
from executors.native.llvm.jit import compile_module
from executors.native.llvm.values import F32, F64, I32, I64, PTR, U32, Operand, Reg
from executors.native.math.floats import fma
from executors.native.program import Site
from executors.native.scalars import Buffer, Scalar
from executors.native.target import Target
from graph.dims import Atom, Dim, Symbol
from graph.ir import Check, Origin
from graph.primitives.reduction import identity
from graph.types import INT64

# The oldest that CUDA 13 runs. The driver compiles PTX for the GPU at hand, so no plan depends on that.
TARGET = Target("nvptx64-nvidia-cuda", "sm_75", "+ptx81", lanes=1, registers=128)
HEADER = Buffer(INT64, (), external=True)


def assemble(module: Module) -> bytes:
    return compile_module(module, assembly=True, optimize=True)


@define(eq=False)
class Unit:
    """The kernels of one region, and the places where they can fail."""

    module: Module = Factory(lambda: Module(TARGET))
    entries: dict[str, int] = Factory(dict)
    sites: dict[Site, int] = Factory(dict)
    counters: tuple[Symbol, ...] = ()  # of the loops around the kernel in hand

    def add(self, text: str) -> int:
        number = self.entries.setdefault(text, len(self.entries))
        self.module.declare(f"k{number}", f"define ptx_kernel void @k{number}{text}")
        return number


class _Function(Function):
    def text(self) -> str:
        """A GPU would fuse a product into a sum even where others use it rounded, so that `p - max(p, q)` is not 0."""
        return super().text().replace(" contract ", " ")

    def call(self, callee: str | Reg, *args: Operand, **how: Any) -> Reg:
        if isinstance(callee, str) and (compute := libm.FUNCTIONS.get(callee)):

            def write() -> Function:
                f = Function(self.module, [F64] * len(args), "double")
                f.ret(compute(*f.args))
                return f

            callee = self.symbol(self.module.shared(callee, write))
        return super().call(callee, *args, **how)


class KernelCode(Code):
    """Gathers the parameters as the kernel asks for them."""

    def __init__(self, unit: Unit) -> None:
        no_step: Any = None
        super().__init__(no_step, _Function(unit.module, [PTR]))
        self.unit, self.f.args = unit, []  # a kernel has neither a table nor a frame
        self.buffers: dict[Buffer, Reg] = {}
        self.numbers: dict[object, tuple[Reg, Dim]] = {}

    def text(self, written: set[Buffer]) -> str:
        """Everything after the kernel's name. What is only read may come through the read-only cache."""
        pointers = (
            f"ptr {'' if buffer in written or buffer is HEADER else 'noalias readonly '}{reg.name}"
            for buffer, reg in self.buffers.items()
        )
        parameters = ", ".join([*pointers, *(str(reg) for reg, _ in self.numbers.values())])
        body = self.f.text().removeprefix("() #0")
        return f'({parameters}) convergent nounwind "nvvm.maxntid"="{MAX_THREADS}"{body}'

    def pointer(self, buffer: Buffer) -> Reg:
        return self.buffers.setdefault(buffer, Reg(self.f, f"%p{len(self.buffers)}", PTR))

    def _number(self, key: object, value: Dim) -> Reg:
        return self.numbers.setdefault(key, (Reg(self.f, f"%n{len(self.numbers)}", I64), value))[0]

    def size(self, dim: Dim) -> Reg:
        """A dimension that the host works out, which no thread then repeats."""
        return self.f.const(dim) if isinstance(dim, int) else self._number(dim, dim)

    def _atom(self, atom: Atom, values: dict[Atom, Reg]) -> Reg:
        if atom not in values and atom.symbols.isdisjoint(values):
            return self.size(atom)
        return super()._atom(atom, values)

    def float32(self, bits: bytes) -> Reg:
        with self.f.outermost():
            return self._number(bits, int(np.frombuffer(bits, np.int32)[0])).to(I32).bits(F32)

    def word(self, key: object) -> Reg:
        assert key == KEY_STATE
        return self.pointer(HEADER).at(int(Header.KEY), I64)

    def fail_if(
        self, condition: Reg, origin: Origin, problem: str | Check, *details: Reg, on_entry: bool = False
    ) -> None:
        """The first thread to fail is the one that reports."""
        f, header, site = self.f, self.pointer(HEADER), Site(origin, problem, self.unit.counters)
        number = self._number(site, self.unit.sites.setdefault(site, len(self.unit.sites) + 1))
        with f.when(condition, rare=True):
            outcome = f.effect(f"cmpxchg {header}, i64 0, {number} monotonic monotonic", I64)
            with f.when(f.effect(f"extractvalue {{i64, i1}} {outcome.name}, 0", I64).eq(0)):
                for position, detail in enumerate(details, Header.DETAIL):
                    f.store(header.at(position, I64), detail)

    def place(self, name: str) -> Reg:
        """One of PTX's special registers, such as `tid.x`."""
        with self.f.outermost():
            return self.f.call(f"llvm.nvvm.read.ptx.sreg.{name}", result=U32, pure=True).to(I64)

    def barrier(self) -> None:
        """The kind that does not need the threads of a warp to arrive together."""
        self.f.call("llvm.nvvm.barrier.cta.sync.all", self.f.const(0, I32))

    def shared(self) -> Reg:
        """A word of the block's shared memory for each thread."""
        self.unit.module.declare(
            "shared", f"@shared = internal addrspace(3) global [{MAX_THREADS} x i64] undef, align 8"
        )
        return Reg(self.f, "addrspacecast (ptr addrspace(3) @shared to ptr)", PTR)


@define
class Thread(Point):
    """One element, whose expression may also hold these:

    guarded  The second argument where the first is not 0, and otherwise the third. It reads nothing in vain.
    fold     Combines its argument over some axes, in a loop. `data` is (kind, axes).
    """

    def _compute(self, x: Scalar) -> Reg:
        f, kind = self.code.f, KINDS[x.dtype]
        if x.op == "guarded":
            condition, value, otherwise = x.args
            cell = f.cell(self.value(otherwise))
            with f.when(self.value(condition).ne(0)):
                cell.set(evolve(self, values=dict(self.values)).value(value))
            return cell.get()
        if x.op == "fold":
            how, axes = x.data
            cell = f.cell(f.const(identity(how, x.dtype), kind))
            with nested(self.code, axes, self.bindings) as bindings:
                (term,), point = x.args, evolve(self, bindings=bindings, values=dict(self.values))
                if (how, term.op) == ("sum", "mul") and kind in (F32, F64):
                    left, right = map(point.value, term.args)
                    cell.set(fma(left, right, cell.get()))
                else:
                    cell.set(apply(COMBINERS[how], kind, cell.get(), point.value(term)))
            return cell.get()
        return super()._compute(x)
