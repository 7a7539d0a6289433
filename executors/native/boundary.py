"""The three functions that a region exports: `prepare` and `finish`, which hold the GIL, and `body`."""

from __future__ import annotations

from attrs import define

from executors.budget import OUT_OF_MEMORY
from executors.native.driver import Driver, estimate, stop_on_failure
from executors.native.kernels.arithmetic import KINDS
from executors.native.kernels.selection import KEY_STATE
from executors.native.kernels.step import Code, Step
from executors.native.llvm.function import Function
from executors.native.llvm.values import I32, I64, PTR, Reg
from executors.native.lowering.context import shape_of
from executors.native.lowering.region import LoweredRegion
from executors.native.runtime.context import fail
from executors.native.runtime.entry import shape_if_fit
from executors.native.runtime.layout import TUPLE_SIZE, ArrayObject, Frame, Stop
from executors.native.runtime.outputs import output_array
from executors.native.runtime.words import Words
from executors.native.scalars import Buffer
from executors.native.statements import Require, Statement
from graph.dims import Dim, Symbol
from graph.ir import Graph, Origin, Result
from graph.types import UINT64, TensorType

KEY = Symbol("@key")


def _mismatch_if(frame: Words, condition: Reg) -> None:
    with condition.f.when(condition, rare=True):
        frame[Frame.STATUS] = Stop.MISMATCH
        condition.f.ret()


def _require_tuple(frame: Words, item: Words) -> None:
    f = item.address.f
    f.module.declare("PyTuple_Type", "@PyTuple_Type = external global i8")
    _mismatch_if(frame, item.pointer(ArrayObject.TYPE).ne(f.symbol("PyTuple_Type")))


@define
class Boundary:
    graph: Graph
    region: LoweredRegion
    driver: Driver
    draws: bool

    def write(self) -> None:
        for name, write in (("prepare", self._prepare), ("body", self._body), ("finish", self._finish)):
            self.driver.module.add(write(), name)

    def _step(self, origin: Origin | None = None, *extra: object) -> tuple[Step, Code]:
        step = Step(self.driver.module, self.driver.plan, origin or Origin("the model's boundary"))
        return step, step.function(*(PTR for _ in extra))

    def _prepare(self) -> Function:
        """The inputs may be followed by a tuple of targets, which must be writable and overlap nothing."""
        f = Function(self.driver.module, [PTR, PTR])
        frame, arrays = Words(f.args[0]), Words(f.args[1])
        types = [parameter.type for parameter in self.graph.parameters]
        inputs = list(zip(self.region.inputs, types, strict=True))
        if self.draws:
            inputs.append((Buffer(UINT64, (), external=True), TensorType(UINT64, (), (KEY,))))
        _require_tuple(frame, arrays)
        frame[Frame.TARGETS] = 0
        with f.when(arrays[TUPLE_SIZE].ne(len(inputs)), rare=True):
            _mismatch_if(frame, arrays[TUPLE_SIZE].ne(len(inputs) + 1))
            targets = Words(f.call("PyTuple_GetItem", arrays.address, len(inputs), result=PTR))
            _require_tuple(frame, targets)
            _mismatch_if(frame, targets[TUPLE_SIZE].ne(len(self.region.outputs)))
            frame[Frame.TARGETS] = targets.address
        bound: set[Symbol] = set()
        # A size that is a formula can be checked only once every symbol is bound.
        formulas = [
            k
            for k, (_, t) in enumerate(inputs)
            if isinstance(t, TensorType) and any(map(_is_formula, t.shape))
        ]
        for again, positions in ((False, range(len(inputs))), (True, formulas)):
            for position in positions:
                buffer, type_ = inputs[position]
                assert isinstance(type_, TensorType)
                step, code = self._step(None, "array")
                self._accept(code, buffer, type_, bound, formulas=again)
                array = f.call("PyTuple_GetItem", arrays.address, position, result=PTR)
                f.call(f.module.add(code.f), frame.address, f.symbol(step.data()), array)
                stop_on_failure(frame)
        self.driver.run(frame, [Require(self.graph.checks, on_entry=True)])
        for position, buffer in enumerate(self.region.outputs):
            if buffer.external:
                self._create(frame, position)
                stop_on_failure(frame)
        frame[Frame.ESTIMATE] = self.driver.evaluate(
            frame, Statement(), estimate(self.region.block, frozenset(bound))
        )
        return f

    def _accept(
        self, code: Code, buffer: Buffer, type_: TensorType, bound: set[Symbol], *, formulas: bool
    ) -> None:
        f, array = code.f, Words(code.f.args[2])
        sizes = Words(
            shape_if_fit(f, code.frame, array, f.load(code.word(type_.dtype), PTR), len(type_.shape))
        )
        _mismatch_if(code.frame, sizes.address.eq(0))
        data, kind = array.pointer(ArrayObject.DATA), KINDS[type_.dtype]
        f.store(code.word(buffer), data)
        found = [(dim, sizes[axis]) for axis, dim in enumerate(type_.shape)]
        for dim, value in found:
            self._match(code, dim, value, bound, formulas=formulas)
        for position, dim in enumerate(type_.elements or ()):
            self._match(code, dim, f.load(data.at(position, kind), kind).to(I64), bound, formulas=False)

    def _match(self, code: Code, dim: Dim, value: Reg, bound: set[Symbol], *, formulas: bool) -> None:
        if isinstance(dim, Symbol) and dim not in bound:
            bound.add(dim)
            code.f.store(code.word(dim), value)
            code.known[dim] = value
            if dim is not KEY:
                _mismatch_if(code.frame, (value < dim.low) | (value > dim.high))
        elif formulas or not _is_formula(dim):
            _mismatch_if(code.frame, value.ne(code.dim(dim)))

    def _create(self, frame: Words, position: int) -> None:
        """Obtains the array of one output, and fills it if the run has already computed that."""
        value, buffer = self.graph.outputs[position], self.region.outputs[position]
        step, code = self._step(value.node.origin if isinstance(value, Result) else None)
        f, shape = code.f, shape_of(value)
        sizes, size = Words(f.reserve(8 * len(shape) + 8)), code.bytes_for(buffer, shape)
        for axis, dim in enumerate(shape):
            sizes[axis] = code.dim(dim)
        word, dtype = code.word(("output", position)), f.load(code.word(buffer.dtype), PTR)
        site = f.load(f.args[1], I32).to(I64)
        array = Words(output_array(f, code.frame, word, dtype, len(shape), sizes, size, site))
        f.store(word, array.address)
        with f.when(array.address.eq(0), rare=True):
            f.ret()
        if buffer.external:
            f.store(code.word(buffer), array[ArrayObject.DATA])
        else:
            f.call("memmove", array.pointer(ArrayObject.DATA), code.pointer(buffer), size, result=PTR)
        self.driver.call(frame, step, code)

    def _body(self) -> Function:
        f = Function(self.driver.module, [PTR])
        frame, plan = Words(f.args[0]), self.driver.plan
        with f.when(frame[Frame.WORKSPACE].eq(0), rare=True):
            fail(f, frame, plan.site(Origin("the model's boundary"), OUT_OF_MEMORY), 8, 0)
            f.ret()
        if self.draws:
            frame[plan.word(KEY_STATE)] = frame[plan.word(KEY)]
        self.driver.run(frame, self.region.block)
        return f

    def _finish(self) -> Function:
        """Gives the tuple of outputs, or frees them and gives null if the run has stopped."""
        f = Function(self.driver.module, [PTR], "ptr")
        frame, count = Words(f.args[0]), len(self.region.outputs)
        for position, buffer in enumerate(self.region.outputs):
            if not buffer.external:
                with f.when(frame[Frame.STATUS].eq(0)):
                    self._create(frame, position)
        outputs = f.cell(f.const(0, PTR))
        with f.when(frame[Frame.STATUS].eq(0)):
            outputs.set(f.call("PyTuple_New", count, result=PTR))
            frame[Frame.STATUS] = outputs.get().eq(0).select(Stop.RAISED, 0)
        with f.range(0, count) as index:
            word = index + self.driver.plan.word(("output", 0))
            array = frame.pointer(word)
            frame[word] = 0
            f.either(
                outputs.get().eq(0),
                lambda: f.call("Py_DecRef", array),
                lambda: f.call("PyTuple_SetItem", outputs.get(), index, array, result=I32),
            )
        f.ret(outputs.get())
        return f


def _is_formula(dim: Dim) -> bool:
    return not isinstance(dim, int | Symbol)
