"""What a run does with its context: fail, and meter its work."""

from executors.native.llvm.function import Function
from executors.native.llvm.values import I32, I64, PTR, Reg
from executors.native.runtime.layout import SIGNAL_INTERVAL, Frame, Mode, Pool, Stop
from executors.native.runtime.words import Words, routine


@routine(PTR, I64, I64, I64)
def fail(f: Function, context: Reg, site: Reg, first: Reg, second: Reg) -> None:
    """The first failure stands. The run stops after the present kernel."""
    frame = Words(context)
    with f.when(frame.swap_if(Frame.STATUS, 0, site)):
        frame[Frame.DETAIL], frame[Frame.DETAIL + 1] = first, second


@routine(PTR)
def pause(f: Function, context: Reg) -> None:
    frame = Words(context)
    frame[Frame.LIMIT] = frame[Frame.METER] + SIGNAL_INTERVAL
    with f.when(frame.watch(Frame.CANCEL).ne(0)):
        fail(f, frame, Stop.CANCELLED, 0, 0)
    with f.when(frame[Frame.MODE].eq(Mode.ATTEMPT)):
        fail(f, frame, Stop.TOO_LONG, 0, 0)
    with f.when(frame[Frame.MODE].eq(Mode.BLOCKING)):
        with f.when(frame[Frame.PYTHON].ne(0)):
            with f.when(f.call("pthread_self", result=I64).ne(frame.follow(Frame.POOL)[Pool.MAIN_THREAD])):
                f.ret()
            with f.when(frame.watch(Frame.STATUS).ne(0)):
                f.ret()
            f.call("PyEval_RestoreThread", frame.pointer(Frame.PYTHON))
            with f.when(f.call("PyErr_CheckSignals", result=I32).ne(0)):
                frame.publish(Frame.STATUS, Stop.RAISED)
        frame[Frame.PYTHON] = f.call("PyEval_SaveThread", result=PTR)


def tick(frame: Words, cycles: Reg | int) -> None:
    """Counts work that is about to be done. This is where a run notices that it must stop or let go."""
    f = frame.address.f
    frame[Frame.METER] = meter = frame[Frame.METER] + cycles
    with f.when((meter > frame[Frame.LIMIT]) | frame.watch(Frame.CANCEL).ne(0), rare=True):
        pause(f, frame)
