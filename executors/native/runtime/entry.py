"""The way in from Python: functions with CPython's one-argument convention, whose `self` is a frame's address.

Each returns the tuple of outputs, None if the arrays do not fit, or a status as an integer, where 0
means that the run is now with a worker.
"""

from executors.native.llvm.function import Function
from executors.native.llvm.values import I32, I64, PTR, Reg
from executors.native.runtime.layout import (
    CONTIGUOUS_AND_ALIGNED,
    TINY,
    ArrayObject,
    Frame,
    Mode,
    Pool,
    Shelf,
    Stop,
)
from executors.native.runtime.memory import return_workspace, sweep_later
from executors.native.runtime.words import Words, routine
from executors.native.runtime.workers import dequeue, execute, post


@routine(PTR, PTR, PTR, I64, result=PTR)
def shape_if_fit(f: Function, context: Reg, candidate: Reg, dtype: Reg, rank: Reg) -> None:
    """The sizes of an array that generated code can read as it is, and otherwise null."""
    array, null = Words(candidate), f.const(0, PTR)
    with f.when(array[ArrayObject.TYPE].ne(Words(context).follow(Frame.POOL)[Pool.ARRAY_TYPE])):
        f.ret(null)
    flags = f.load(array.at(ArrayObject.FLAGS), I32) & CONTIGUOUS_AND_ALIGNED
    with f.when(flags.ne(CONTIGUOUS_AND_ALIGNED) | f.load(array.at(ArrayObject.RANK), I32).to(I64).ne(rank)):
        f.ret(null)
    given = array.pointer(ArrayObject.DTYPE)
    with f.when(f.call("PyObject_RichCompareBool", given, dtype, f.const(2, I32), result=I32).ne(1)):
        f.call("PyErr_Clear")
        f.ret(null)
    f.ret(rank.eq(0).select(candidate, array.pointer(ArrayObject.SHAPE)))


def _frame(f: Function, handle: Reg) -> Words:
    return Words(f.call("PyLong_AsVoidPtr", handle, result=PTR))


def _rewind(frame: Words, mode: Mode) -> None:
    frame[Frame.STATUS], frame[Frame.METER], frame[Frame.LIMIT], frame[Frame.MODE] = 0, 0, TINY, mode


@routine(PTR, result=PTR)
def conclude(f: Function, context: Reg) -> None:
    frame = Words(context)
    outputs = f.call(frame.pointer(Frame.FINISH), context, result=PTR)
    return_workspace(f, frame)
    sweep_later(frame.follow(Frame.POOL).follow(Pool.SPARES), frame.follow(Frame.SHELF).watch(Shelf.HELD))
    status = frame[Frame.STATUS]
    with f.when(status.eq(0) | status.eq(Stop.RAISED)):
        f.ret(outputs)
    with f.when(status.eq(Stop.MISMATCH)):
        f.call("Py_IncRef", f.symbol("_Py_NoneStruct"))
        f.ret(f.symbol("_Py_NoneStruct"))
    f.ret(f.call("PyLong_FromLongLong", status, result=PTR))


def _prepare(frame: Words, arrays: Reg, mode: Mode) -> None:
    f = arrays.f
    f.module.declare("_Py_NoneStruct", "@_Py_NoneStruct = external global i8")
    _rewind(frame, mode)
    frame[Frame.CANCEL] = frame[Frame.ABORTED]
    frame[Frame.USED], frame[Frame.ELSEWHERE] = frame[Frame.ELSEWHERE], 0
    f.call(frame.pointer(Frame.PREPARE), frame.address, arrays)
    with f.when(frame[Frame.STATUS].ne(0), rare=True):
        f.ret(conclude(f, frame))


@routine(PTR, PTR, result=PTR)
def call(f: Function, handle: Reg, arrays: Reg) -> None:
    frame = _frame(f, handle)
    _prepare(frame, arrays, Mode.BLOCKING)
    execute(f, frame)
    with f.when(frame[Frame.PYTHON].ne(0)):
        f.call("PyEval_RestoreThread", frame.pointer(Frame.PYTHON))
        frame[Frame.PYTHON] = 0
    f.ret(conclude(f, frame))


@routine(PTR, PTR, result=PTR)
def begin(f: Function, handle: Reg, arrays: Reg) -> None:
    """Runs in place what the sizes show to be short enough. If a loop then goes on, a worker starts it over."""
    frame = _frame(f, handle)
    _prepare(frame, arrays, Mode.ATTEMPT)
    with f.when(frame[Frame.ESTIMATE] <= frame[Frame.IN_PLACE]):
        prepared, frame[Frame.LIMIT] = frame[Frame.USED], frame[Frame.IN_PLACE].max(TINY)
        execute(f, frame)
        with f.when(frame[Frame.STATUS].ne(Stop.TOO_LONG)):
            f.ret(conclude(f, frame))
        frame[Frame.USED] = prepared
    _rewind(frame, Mode.POSTED)
    with f.when(~post(f, frame), rare=True):
        execute(f, frame)
        f.ret(conclude(f, frame))
    f.ret(f.call("PyLong_FromLongLong", 0, result=PTR))


@routine(PTR, PTR, result=PTR)
def collect(f: Function, handle: Reg, unused: Reg) -> None:
    f.ret(conclude(f, _frame(f, handle)))


@routine(PTR, PTR, result=PTR)
def cancel(f: Function, handle: Reg, unused: Reg) -> None:
    """True if the run had not started, so that no worker will report it."""
    frame = _frame(f, handle)
    frame.publish(Frame.CANCEL, 1)
    withdrawn = dequeue(f, frame.follow(Frame.POOL), frame).ne(0)
    with f.when(withdrawn):
        frame[Frame.STATUS] = Stop.CANCELLED
    f.ret(f.call("PyBool_FromLong", withdrawn.to(I64), result=PTR))
