"""Functions and modules of LLVM IR, with structured control flow.

IR is written as text, which is many times faster than building `llvmlite.ir` objects. A pure
instruction is shared with an earlier equal one and placed outside every loop that it does not depend
on, so the compiler needs almost no passes. Nothing moves out of a `when`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count

from attrs import Factory, define

from executors.native.llvm.values import (
    BIT,
    I32,
    I64,
    PTR,
    U8,
    Kind,
    Operand,
    Reg,
    literal,
    type_text,
    wrapped,
)
from executors.native.target import Target


@define
class _Block:
    floor: int  # the outermost depth that an instruction may move to
    lines: list[str] = Factory(list)
    known: dict[str, Reg] = Factory(dict)


@define
class Cell:
    """A local variable."""

    address: Reg
    kind: Kind
    lanes: int

    def get(self) -> Reg:
        text = f"load {type_text(self.kind, self.lanes)}, {self.address}"
        return self.address.f.effect(text, self.kind, self.lanes)

    def set(self, value: Operand) -> None:
        f = self.address.f
        f.line(f"store {f.lift(value, self.kind).splat(self.lanes)}, {self.address}")


class Function:
    def __init__(
        self, module: Module, parameters: Sequence[Kind | tuple[Kind, int]], result: str = "void"
    ) -> None:
        self.module, self.target, self.result = module, module.target, result
        self._serial = count()
        self._blocks = [_Block(0)]
        self._stack: list[str] = []
        typed = [(item, 1) if isinstance(item, Kind) else item for item in parameters]
        self.args = [Reg(self, f"%a{k}", *item) for k, item in enumerate(typed)]

    def text(self) -> str:
        """Everything after the function's name."""
        last = "ret void" if self.result == "void" else "unreachable"
        body = "\n".join([*self._stack, *self._blocks[0].lines, last])
        return f"({', '.join(map(str, self.args))}) #0 {{\n{body}\n}}"

    def const(self, number: float, kind: Kind = I64, lanes: int = 1) -> Reg:
        number = wrapped(number, kind)
        name = literal(number, kind)
        return Reg(self, name if lanes == 1 else f"splat ({kind.name} {name})", kind, lanes, 0, number)

    def vector(self, numbers: Sequence[float], kind: Kind) -> Reg:
        if len(numbers) == 1:
            return self.const(numbers[0], kind)
        return Reg(self, f"<{', '.join(str(self.const(n, kind)) for n in numbers)}>", kind, len(numbers))

    def lift(self, operand: Operand, kind: Kind = I64) -> Reg:
        return operand if isinstance(operand, Reg) else self.const(operand, kind)

    def unify(self, *operands: Operand, lanes: int = 1) -> list[Reg]:
        kind = I64
        for operand in reversed(operands):
            if isinstance(operand, Reg):
                kind, lanes = operand.kind, max(lanes, operand.lanes)
        return [self.lift(operand, kind).splat(lanes) for operand in operands]

    def symbol(self, name: str) -> Reg:
        """The address of a function or a global."""
        return Reg(self, f"@{name}", PTR)

    def line(self, text: str) -> None:
        self._blocks[-1].lines.append(text)

    def effect(self, text: str, kind: Kind, lanes: int = 1) -> Reg:
        """An instruction that stays where it is written."""
        reg = Reg(self, f"%v{next(self._serial)}", kind, lanes, len(self._blocks) - 1)
        self.line(f"{reg.name} = {text}")
        return reg

    def pure(self, text: str, kind: Kind, lanes: int, *operands: Reg) -> Reg:
        depth = max([self._blocks[-1].floor, *(operand.depth for operand in operands)])
        for block in self._blocks[: depth + 1]:
            if (known := block.known.get(text)) is not None:
                return known if known.kind == kind else known.bits(kind)
        reg = self._blocks[depth].known[text] = Reg(self, f"%v{next(self._serial)}", kind, lanes, depth)
        self._blocks[depth].lines.append(f"{reg.name} = {text}")
        return reg

    @contextmanager
    def outermost(self) -> Iterator[None]:
        """Lets pure instructions leave a `when` too. They must be cheap, and safe wherever their operands exist."""
        block = self._blocks[-1]
        floor, block.floor = block.floor, 0
        yield
        block.floor = floor

    def call(
        self,
        callee: str | Reg,
        *args: Operand,
        result: Kind | None = None,
        lanes: int = 1,
        pure: bool = False,
    ) -> Reg:
        """Calls a function by name, declaring it if need be, or through a pointer. Numbers pass as int64."""
        regs = [self.lift(arg) for arg in args]
        returned = "void" if result is None else type_text(result, lanes)
        if isinstance(callee, str):
            self.module.declare(
                callee, f"declare {returned} @{callee}({', '.join(reg.type for reg in regs)})"
            )
        name = f"@{callee}" if isinstance(callee, str) else callee.name
        text = f"call {returned} {name}({', '.join(map(str, regs))})"
        if result is None:
            self.line(text)
            return self.const(0)
        return self.pure(text, result, lanes, *regs) if pure else self.effect(text, result, lanes)

    def reserve(self, size: int) -> Reg:
        """Bytes on the stack."""
        self._stack.append(f"%s{len(self._stack)} = alloca i8, i64 {size}, align 64")
        return Reg(self, f"%s{len(self._stack) - 1}", PTR)

    def cell(self, initial: Operand) -> Cell:
        value = self.lift(initial)
        self._stack.append(f"%s{len(self._stack)} = alloca {value.type}")
        cell = Cell(Reg(self, f"%s{len(self._stack) - 1}", PTR), value.kind, value.lanes)
        cell.set(value)
        return cell

    def load(
        self, address: Reg, kind: Kind = I64, lanes: int = 1, mask: Reg | None = None, *, pure: bool = False
    ) -> Reg:
        """Lanes outside `mask` read as zero. A vector of addresses gathers. A pure load may be moved."""
        if kind == BIT:
            return self.load(address, U8, lanes, mask, pure=pure).ne(0)
        if mask is None and address.lanes == 1:
            text = f"load {type_text(kind, lanes)}, {address}, align {kind.size}"
            return self.pure(text, kind, lanes, address) if pure else self.effect(text, kind, lanes)
        mask = self.const(1, BIT) if mask is None else mask
        if mask.lanes == 1 and address.lanes == 1:
            zeros = self.symbol(self.module.constant(bytes(512)))
            return self.load(mask.select(address, zeros), kind, lanes, pure=pure)
        zero = self.const(0, kind, lanes)
        name = f"llvm.masked.{'load' if address.lanes == 1 else 'gather'}.{zero.suffix}.{address.suffix}"
        return self.call(
            name,
            address,
            self.const(kind.size, I32),
            mask.splat(lanes),
            zero,
            result=kind,
            lanes=lanes,
            pure=pure,
        )

    def store(self, address: Reg, value: Operand, mask: Reg | None = None) -> None:
        """A vector of addresses scatters, in the order of its lanes."""
        data = self.lift(value).splat(address.lanes)
        data = data.to(U8) if data.kind == BIT else data
        if mask is None and address.lanes == 1:
            self.line(f"store {data}, {address}, align {data.kind.size}")
        elif mask is not None and data.lanes == 1:
            with self.when(mask):
                self.store(address, data)
        else:
            name = (
                f"llvm.masked.{'store' if address.lanes == 1 else 'scatter'}.{data.suffix}.{address.suffix}"
            )
            chosen = self.const(1, BIT) if mask is None else mask
            chosen = chosen.splat(data.lanes)
            if address.lanes == 1 and not data.kind.is_float and self.target.has("avx512bw"):
                chosen = self._opaque(chosen)
            self.call(name, data, address, self.const(data.kind.size, I32), chosen)

    def _opaque(self, mask: Reg) -> Reg:
        """Where LLVM sees that a store which narrows integers has one lane, it writes that at its old width."""
        bits = f"i{mask.lanes}"
        word = self.effect(f"zext {bits} {self.effect(f'bitcast {mask} to {bits}', I64).name} to i64", I64)
        word = self.effect(f'call i64 asm "", "=r,0"({word})', I64)
        short = self.effect(f"trunc {word} to {bits}", I64)
        return self.effect(f"bitcast {bits} {short.name} to {mask.type}", BIT, mask.lanes)

    def prefetch(self, address: Reg, locality: int = 3) -> None:
        self.call("llvm.prefetch.p0", address, *(self.const(n, I32) for n in (0, locality, 1)))

    def ret(self, value: Operand | None = None) -> None:
        self.line("ret void" if value is None else f"ret {self.lift(value)}")
        self.line(f"b{next(self._serial)}:")

    def _branch(self, condition: Reg, otherwise: str, *, rare: bool = False) -> None:
        taken = f"b{next(self._serial)}"
        self.line(
            f"br {condition}, label %{taken}, label %{otherwise}{', !prof !0' if rare else ''}\n{taken}:"
        )

    @contextmanager
    def _block(self, floor: int) -> Iterator[None]:
        self._blocks.append(_Block(floor))
        yield
        lines = self._blocks.pop().lines
        self._blocks[-1].lines += lines

    @contextmanager
    def when(self, condition: Reg, *, rare: bool = False) -> Iterator[None]:
        end = f"b{next(self._serial)}"
        with self._block(len(self._blocks)):
            self._branch(condition, end, rare=rare)
            yield
            self.line(f"br label %{end}\n{end}:")

    def either(self, condition: Reg, then: Callable[[], object], otherwise: Callable[[], object]) -> None:
        if condition.number is not None:
            (then if condition.number else otherwise)()
            return
        end = f"b{next(self._serial)}"
        with self.when(condition):
            then()
            self.line(f"br label %{end}\nb{next(self._serial)}:")
        with self._block(len(self._blocks)):
            otherwise()
            self.line(f"br label %{end}\n{end}:")

    @contextmanager
    def forever(self) -> Iterator[Callable[[Reg], None]]:
        """A loop. Yields `proceed(condition)`, which leaves it unless the condition holds."""
        head, end = f"b{next(self._serial)}", f"b{next(self._serial)}"
        with self._block(self._blocks[-1].floor):
            self.line(f"br label %{head}\n{head}:")
            yield lambda condition: self._branch(condition, end)
            self.line(f"br label %{head}\n{end}:")

    @contextmanager
    def range(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Reg]:
        """Counts upward. A single trip that is certain leaves no loop."""
        first, last, stride = self.unify(start, stop, step)
        if (
            None not in (first.number, last.number, stride.number)
            and 0 < last.number - first.number <= stride.number
        ):
            yield first
            return
        counter = self.cell(first)
        end = f"b{next(self._serial)}"
        entered = first < last
        with self._block(self._blocks[-1].floor):
            self._branch(entered, end)
            with self.forever() as proceed:
                index = counter.get()
                yield index
                following = self.effect(f"add nsw {index}, {stride.name}", index.kind)
                counter.set(following)
                proceed(following < last)
            self.line(f"br label %{end}\n{end}:")


@define
class Module:
    target: Target
    _defined: dict[str, str] = Factory(dict)
    _declared: dict[str, str] = Factory(dict)
    _names: dict[object, str] = Factory(dict)

    def declare(self, name: str, text: str) -> None:
        self._declared.setdefault(name, text)

    def add(self, f: Function, name: str | None = None) -> str:
        """Exports a function under `name`. Without one it is private, and equal functions become one."""
        text = f.text()
        if name is None and (f.result, text) in self._names:
            return self._names[f.result, text]
        linkage = "" if name else "internal "
        name = name or self._names.setdefault((f.result, text), f"f{len(self._names)}")
        self._defined[name] = f"define {linkage}{f.result} @{name}{text}"
        return name

    def shared(self, key: object, write: Callable[[], Function]) -> str:
        """The name of a private function, which is written the first time that `key` asks for it."""
        if key not in self._names:
            name = self.add(write())
            self._names[key] = name
        return self._names[key]

    def constant(self, data: bytes) -> str:
        if data not in self._names:
            name = self._names[data] = f"c{len(self._names)}"
            escaped = "\\" + data.hex("\\") if data else ""
            align = 64 if len(data) >= 256 else 8
            self._defined[name] = f'@{name} = private constant [{len(data)} x i8] c"{escaped}", align {align}'
        return self._names[data]

    def text(self) -> str:
        declarations = (text for name, text in self._declared.items() if name not in self._defined)
        attributes = 'attributes #0 = { nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512" }'
        weights = '!0 = !{!"branch_weights", i32 1, i32 2000}'
        return "\n".join([*declarations, *self._defined.values(), attributes, weights])
