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


def _allocate(place: Words, size: Reg) -> None:
    """Takes twice the size if it can, since pages cost nothing until they are touched."""
    f = size.f
    place[1], alignment = (size * 2 + 63) & -64, (size >= _HUGE_PAGE // 2).select(_HUGE_PAGE, 64)
    with f.when(f.call("posix_memalign", place.address, alignment, place[1], result=I32).ne(0)):
        place[1] = size
        with f.when(f.call("posix_memalign", place.address, 64, size, result=I32).ne(0)):
            place[0] = 0
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with f.when(alignment.eq(_HUGE_PAGE) & place[0].ne(0)):
            f.call("madvise", place.pointer(0), place[1], f.const(mmap.MADV_HUGEPAGE, I32), result=I32)


@routine(PTR, PTR)
def free_block(f: Function, shelf: Reg, address: Reg) -> None:
    custom = Words(shelf).pointer(Shelf.FREE)
    with f.when(address.ne(0)):
        f.either(custom.eq(0), lambda: f.call("free", address), lambda: f.call(custom, address))


@routine(PTR, PTR, I64, BIT, I64)
def reserve(f: Function, context: Reg, address: Reg, size: Reg, keep: Reg, site: Reg) -> None:
    """Makes a block hold `size` bytes. It at least doubles, so that a growing value seldom moves."""
    frame, block = Words(context), Words(address)
    with f.when(size <= block[1]):
        f.ret()
    shelf, place = frame.follow(Frame.SHELF), Words(f.reserve(16))  # an address and a capacity
    place[0], place[1] = 0, (size.max(block[1] * 2) + 63) & -64
    custom = shelf.pointer(Shelf.ALLOCATE)
    f.either(
        custom.eq(0), lambda: _allocate(place, size), lambda: f.call(custom, place.address, place[1], 64)
    )
    with f.when(place[0].eq(0)):
        fail(f, frame, site, size, 0)
        f.ret()
    with f.when(keep):
        f.call("memmove", place.pointer(0), block.pointer(0), block[1], result=PTR)
    free_block(f, shelf, block.pointer(0))
    frame.follow(Frame.WORKSPACE)[Workspace.HELD] += place[1] - block[1]
    block[0], block[1] = place[0], place[1]


@routine(PTR, PTR)
def discard(f: Function, shelf: Reg, address: Reg) -> None:
    workspace = Words(address)
    with f.range(0, workspace[Workspace.BLOCKS]) as block:
        free_block(f, shelf, workspace.pointer(block * 2 + Workspace.END))
    f.call("free", address)


@routine(PTR, result=PTR)
def pop_workspace(f: Function, address: Reg) -> None:
    shelf = Words(address)
    with shelf.locked(Shelf.LOCK):
        top = shelf.follow(Shelf.TOP)
        with f.when(top.address.ne(0)):
            shelf[Shelf.TOP], shelf[Shelf.HELD] = top[Workspace.NEXT], shelf[Shelf.HELD] - top[Workspace.HELD]
    f.ret(top.address)


@routine(PTR)
def clear_shelf(f: Function, shelf: Reg) -> None:
    """Frees outside the lock: a custom allocator needs the GIL, whose holder may be spinning for that lock."""
    with f.forever() as proceed:
        top = pop_workspace(f, shelf)
        proceed(top.ne(0))
        discard(f, shelf, top)


@routine(PTR)
def take_workspace(f: Function, context: Reg) -> None:
    """A workspace goes to a run only once it starts, so queued requests hold none and the caches stay warm."""
    frame = Words(context)
    shelf, blocks = frame.follow(Frame.SHELF), frame[Frame.BLOCKS]
    old = Words(pop_workspace(f, shelf))
    with f.when(old.address.ne(0)), f.when(old[Workspace.BLOCKS] >= blocks):
        frame[Frame.WORKSPACE] = old.address
        f.ret()
    new = Words(f.call("calloc", blocks * 2 + Workspace.END, 8, result=PTR))
    frame[Frame.WORKSPACE] = new.address
    with f.when(old.address.ne(0)):  # from a region with fewer blocks, which shares the shelf
        with f.when(new.address.ne(0)):
            f.call(
                "memmove",
                new.address,
                old.address,
                (old[Workspace.BLOCKS] * 2 + Workspace.END) * 8,
                result=PTR,
            )
            old[Workspace.BLOCKS] = 0
        discard(f, shelf, old)
    with f.when(new.address.ne(0)):
        new[Workspace.BLOCKS] = blocks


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
            discard(f, shelf, workspace)
