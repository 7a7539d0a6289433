"""What a run does with its context: fail, meter its work, and obtain memory."""

import mmap

from executors.native.llvm.function import Function
from executors.native.llvm.values import BIT, I32, I64, PTR, Reg
from executors.native.runtime.layout import (
    MAX_IDLE_BYTES,
    SIGNAL_INTERVAL,
    Frame,
    Mode,
    Pool,
    Shelf,
    Stop,
    Workspace,
)
from executors.native.runtime.words import Words, routine

_HUGE_PAGE = 2 << 20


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


@routine(PTR, PTR, I64, BIT, I64)
def reserve(f: Function, context: Reg, address: Reg, size: Reg, keep: Reg, site: Reg) -> None:
    """Makes a block hold `size` bytes. It at least doubles, since pages cost nothing until they are touched."""
    frame, block = Words(context), Words(address)
    with f.when(size <= block[1]):
        f.ret()
    place, capacity = Words(f.reserve(8)), f.cell((size * 2 + 63) & -64)
    alignment = (size >= _HUGE_PAGE // 2).select(_HUGE_PAGE, 64)
    with f.when(f.call("posix_memalign", place.address, alignment, capacity.get(), result=I32).ne(0)):
        capacity.set(size)
        with f.when(f.call("posix_memalign", place.address, 64, size, result=I32).ne(0)):
            fail(f, frame, site, size, 0)
            f.ret()
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with f.when(alignment.eq(_HUGE_PAGE)):
            f.call("madvise", place.pointer(0), capacity.get(), f.const(mmap.MADV_HUGEPAGE, I32), result=I32)
    with f.when(keep):
        f.call("memmove", place.pointer(0), block.pointer(0), block[1], result=PTR)
    f.call("free", block.pointer(0))
    workspace = frame.follow(Frame.WORKSPACE)
    workspace[Workspace.HELD] += capacity.get() - block[1]
    block[0], block[1] = place[0], capacity.get()


@routine(PTR, I64)
def discard(f: Function, address: Reg, blocks: Reg) -> None:
    with f.range(0, blocks) as block:
        f.call("free", Words(address).pointer(block * 2 + Workspace.END))
    f.call("free", address)


@routine(PTR, I64)
def clear_shelf(f: Function, address: Reg, blocks: Reg) -> None:
    shelf = Words(address)
    with shelf.locked(Shelf.LOCK), f.forever() as proceed:
        proceed(shelf[Shelf.TOP].ne(0))
        top = shelf.follow(Shelf.TOP)
        shelf[Shelf.TOP], shelf[Shelf.HELD] = top[Workspace.NEXT], shelf[Shelf.HELD] - top[Workspace.HELD]
        discard(f, top, blocks)


@routine(PTR)
def take_workspace(f: Function, context: Reg) -> None:
    """A workspace goes to a run only once it starts, so queued requests hold none and the caches stay warm."""
    frame = Words(context)
    shelf = frame.follow(Frame.SHELF)
    with shelf.locked(Shelf.LOCK):
        top = shelf.follow(Shelf.TOP)
        frame[Frame.WORKSPACE] = top.address
        with f.when(top.address.ne(0)):
            shelf[Shelf.TOP], shelf[Shelf.HELD] = top[Workspace.NEXT], shelf[Shelf.HELD] - top[Workspace.HELD]
    with f.when(frame[Frame.WORKSPACE].eq(0), rare=True):
        frame[Frame.WORKSPACE] = f.call("calloc", frame[Frame.BLOCKS] * 2 + Workspace.END, 8, result=PTR)


@routine(PTR)
def return_workspace(f: Function, context: Reg) -> None:
    frame = Words(context)
    shelf, workspace = frame.follow(Frame.SHELF), frame.follow(Frame.WORKSPACE)
    with f.when(workspace.address.ne(0)):
        frame[Frame.WORKSPACE] = 0
        with shelf.locked(Shelf.LOCK):
            held = shelf[Shelf.HELD] + workspace[Workspace.HELD]
            with f.when(held <= MAX_IDLE_BYTES):
                workspace[Workspace.NEXT] = shelf[Shelf.TOP]
                shelf[Shelf.TOP], shelf[Shelf.HELD] = workspace.address, held
        with f.when(held > MAX_IDLE_BYTES, rare=True):
            discard(f, workspace, frame[Frame.BLOCKS])
