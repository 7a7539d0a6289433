"""Access to shared words from generated code: plain, atomic and under a lock."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from attrs import frozen

from executors.native.llvm.function import Function, Module
from executors.native.llvm.values import BIT, I32, I64, PTR, Kind, Operand, Reg


@frozen
class Words:
    """A structure of `layout`, at an address."""

    address: Reg

    def at(self, field: Operand) -> Reg:
        return self.address.at(field, I64)

    def __getitem__(self, field: Operand) -> Reg:
        return self.address.f.load(self.at(field))

    def __setitem__(self, field: Operand, value: Operand) -> None:
        self.address.f.store(self.at(field), value)

    def pointer(self, field: Operand) -> Reg:
        return self.address.f.load(self.at(field), PTR)

    def follow(self, field: Operand) -> Words:
        return Words(self.pointer(field))

    def watch(self, field: Operand) -> Reg:
        return self.address.f.effect(f"load atomic i64, {self.at(field)} seq_cst, align 8", I64)

    def publish(self, field: Operand, value: Operand, order: str = "release") -> None:
        f = self.address.f
        f.line(f"store atomic {f.lift(value)}, {self.at(field)} {order}, align 8")

    def add(self, field: Operand, amount: Operand) -> Reg:
        f = self.address.f
        return f.effect(f"atomicrmw add {self.at(field)}, {f.lift(amount)} seq_cst", I64)

    def swap_if(self, field: Operand, old: Operand, new: Operand) -> Reg:
        f = self.address.f
        pair = f.effect(f"cmpxchg {self.at(field)}, {f.lift(old)}, {f.lift(new)} seq_cst seq_cst", BIT)
        return f.effect(f"extractvalue {{i64, i1}} {pair.name}, 1", BIT)

    @contextmanager
    def locked(self, field: int) -> Iterator[None]:
        with self.address.f.forever() as proceed:
            proceed(~self.swap_if(field, 0, 1))
            give_way(self.address.f)
        yield
        self.publish(field, 0)


def relax(f: Function) -> None:
    if f.target.is_x86:
        f.call("llvm.x86.sse2.pause")


def give_way(f: Function) -> None:
    f.call("sched_yield", result=I32)


def nanoseconds(f: Function) -> Reg:
    moment = Words(f.reserve(16))
    f.call("clock_gettime", f.const(time.CLOCK_MONOTONIC, I32), moment.address, result=I32)
    return moment[0] * 1_000_000_000 + moment[1]


Writer = Callable[..., None]
ROUTINES: list[Callable[[Module], None]] = []


def routine(*parameters: Kind, result: Kind | None = None) -> Callable[[Writer], Callable[..., Reg]]:
    """Declares a function of the runtime library, from `write(f, *arguments)`, and gives a way to call it."""

    def declare(write: Writer) -> Callable[..., Reg]:
        name = f"hybrid_{write.__name__}"

        def define(module: Module) -> None:
            f = Function(module, parameters, "void" if result is None else result.name)
            write(f, *f.args)
            module.add(f, name)

        def call(f: Function, *args: Operand | Words) -> Reg:
            regs = (arg.address if isinstance(arg, Words) else arg for arg in args)
            return f.call(name, *map(f.lift, regs, parameters), result=result)

        define.__name__ = name
        ROUTINES.append(define)
        return call

    return declare
