"""Scratch memory: how a run obtains it, within its limit, and how what is no longer needed goes back."""

import mmap

from executors.native.llvm.function import Function
from executors.native.llvm.values import BIT, I32, I64, PTR, Reg
from executors.native.runtime.context import fail
from executors.native.runtime.layout import (
    LARGE_RUN,
    MIN_RETURNED,
    UNSWEPT_BYTES,
    Frame,
    Pool,
    Shelf,
    Slot,
    Spares,
    Workspace,
)
from executors.native.runtime.words import Words, routine

_HUGE_PAGE = 2 << 20
_OVERSIZED = 8  # times the most that a block has lately held. It starts at twice


def _slot(workspace: Words, index: Reg) -> Words:
    return Words(workspace.at(index * Slot.END + Workspace.END))


def exceeds_limit(frame: Words, more: Reg, size: Reg, site: Reg) -> Reg:
    """Fails the run if it has no room for `more` bytes, which a tensor of `size` bytes needs."""
    over = frame[Frame.USED] + more > frame[Frame.MAX_BYTES]
    with over.f.when(over, rare=True):
        fail(over.f, frame, site, size, frame[Frame.MAX_BYTES])
    return over


def _spares(frame: Words) -> Words:
    return frame.follow(Frame.POOL).follow(Pool.SPARES)


def _declare(frame: Words, size: Reg | int) -> Reg:
    """Makes `size` this run's part of the bytes in flight, and gives those."""
    more = size - frame[Frame.DECLARED]
    frame[Frame.DECLARED] = size
    return _spares(frame).add(Spares.IN_FLIGHT, more) + more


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


@routine(PTR, I64)
def give_back(f: Function, address: Reg, size: Reg) -> None:
    """`free` alone may keep the pages, for as long as anything above them in the heap lives."""
    with f.when(size >= MIN_RETURNED):
        skipped = (0 - address.to(I64)) & (mmap.PAGESIZE - 1)
        pages = address.at(skipped), (size - skipped) & -mmap.PAGESIZE
        f.call("madvise", *pages, f.const(mmap.MADV_DONTNEED, I32), result=I32)
    f.call("free", address)


@routine(PTR, PTR, PTR)
def free_block(f: Function, shelf: Reg, workspace: Reg, address: Reg) -> None:
    slot, custom = Words(address), Words(shelf).pointer(Shelf.FREE)
    block, capacity = slot.pointer(Slot.ADDRESS), slot[Slot.CAPACITY]
    with f.when(block.ne(0)):
        f.either(custom.eq(0), lambda: give_back(f, block, capacity), lambda: f.call(custom, block))
    Words(workspace)[Workspace.HELD] -= capacity
    slot[Slot.ADDRESS] = slot[Slot.CAPACITY] = 0


@routine(PTR, PTR, I64, BIT, I64)
def reserve(f: Function, context: Reg, address: Reg, size: Reg, keep: Reg, site: Reg) -> None:
    """Makes a block hold `size` bytes. It at least doubles, so that a growing value seldom moves."""
    frame, slot = Words(context), Words(address)
    more = size - slot[Slot.USED]
    with f.when(more <= 0):
        f.ret()
    with f.when(exceeds_limit(frame, keep.select(size, more), size, site)):  # a move holds it twice
        f.ret()
    frame[Frame.USED] = used = frame[Frame.USED] + more
    with f.when(used > LARGE_RUN, rare=True):
        with f.when(_declare(frame, used) > _spares(frame)[Spares.MAX_IN_FLIGHT].max(frame[Frame.MAX_BYTES])):
            fail(f, frame, site, size, -1)
            f.ret()
    slot[Slot.USED], slot[Slot.PEAK] = size, slot[Slot.PEAK].max(size)
    with f.when(size <= slot[Slot.CAPACITY]):
        f.ret()
    shelf, place = frame.follow(Frame.SHELF), Words(f.reserve(16))  # an address and a capacity
    place[0], place[1] = 0, (size.max(slot[Slot.CAPACITY] * 2) + 63) & -64
    custom, workspace = shelf.pointer(Shelf.ALLOCATE), frame.follow(Frame.WORKSPACE)
    f.either(
        custom.eq(0), lambda: _allocate(place, size), lambda: f.call(custom, place.address, place[1], 64)
    )
    with f.when(place[0].eq(0)):
        fail(f, frame, site, size, 0)
        f.ret()
    with f.when(keep):
        f.call("memmove", place.pointer(0), slot.pointer(Slot.ADDRESS), size - more, result=PTR)
    free_block(f, shelf, workspace, slot)
    workspace[Workspace.HELD] += place[1]
    slot[Slot.ADDRESS], slot[Slot.CAPACITY] = place[0], place[1]


@routine(PTR, PTR)
def discard(f: Function, shelf: Reg, address: Reg) -> None:
    workspace = Words(address)
    with f.range(0, workspace[Workspace.BLOCKS]) as index:
        free_block(f, shelf, workspace, _slot(workspace, index))
    f.call("free", address)


@routine(PTR, result=PTR)
def pop_workspace(f: Function, address: Reg) -> None:
    shelf = Words(address)
    with shelf.locked(Shelf.LOCK):
        top = shelf.follow(Shelf.TOP)
        with f.when(top.address.ne(0)):
            shelf[Shelf.TOP], shelf[Shelf.HELD] = top[Workspace.NEXT], shelf[Shelf.HELD] - top[Workspace.HELD]
    f.ret(top.address)


@routine(PTR, PTR)
def push_workspace(f: Function, address: Reg, idle: Reg) -> None:
    """Once in each epoch it frees the blocks that are far larger than the runs since then have needed."""
    shelf, workspace = Words(address), Words(idle)
    epoch = shelf.watch(Shelf.EPOCH)
    with f.when(workspace[Workspace.EPOCH].ne(epoch), rare=True):
        workspace[Workspace.EPOCH] = epoch
        with f.range(0, workspace[Workspace.BLOCKS]) as index:
            slot = _slot(workspace, index)
            with f.when(slot[Slot.CAPACITY] > slot[Slot.PEAK] * _OVERSIZED + 64):
                free_block(f, shelf, workspace, slot)
            slot[Slot.PEAK] = 0
    with shelf.locked(Shelf.LOCK):
        held = shelf[Shelf.HELD] + workspace[Workspace.HELD]
        with f.when(held <= shelf[Shelf.MAX_BYTES]):
            workspace[Workspace.NEXT] = shelf[Shelf.TOP]
            shelf[Shelf.TOP], shelf[Shelf.HELD] = idle, held
    with f.when(held > shelf[Shelf.MAX_BYTES], rare=True):
        discard(f, shelf, workspace)


@routine(PTR)
def clear_shelf(f: Function, shelf: Reg) -> None:
    """Frees outside the lock: a custom allocator needs the GIL, whose holder may be spinning for that lock."""
    with f.forever() as proceed:
        top = pop_workspace(f, shelf)
        proceed(top.ne(0))
        discard(f, shelf, top)


@routine(PTR)
def sweep_shelf(f: Function, address: Reg) -> None:
    """Starts an epoch. The idle workspaces meet it now, in their order, and the others as their runs end."""
    shelf, reversed_ = Words(address), f.cell(f.const(0, PTR))
    shelf.add(Shelf.EPOCH, 1)
    with f.forever() as proceed:
        top = Words(pop_workspace(f, shelf))
        proceed(top.address.ne(0))
        top[Workspace.NEXT] = reversed_.get()
        reversed_.set(top.address)
    with f.forever() as proceed:
        bottom = Words(reversed_.get())
        proceed(bottom.address.ne(0))
        reversed_.set(bottom.pointer(Workspace.NEXT))
        push_workspace(f, shelf, bottom)


@routine(PTR)
def start_sweeper(f: Function, address: Reg) -> None:
    """Under the GIL. The starter runs no bytecode, so Ctrl-C cannot surface in it."""
    spares, saved = Words(address), Words(f.reserve(24))
    with f.when(spares[Spares.SWEEPING].eq(0)):
        spares[Spares.SWEEPING] = 1
        f.call("PyErr_Fetch", *map(saved.at, range(3)))
        thread = f.call("PyObject_CallNoArgs", spares.pointer(Spares.STARTER), result=PTR)
        spares[Spares.SWEEPING] = thread.ne(0).to(I64)
        f.call("Py_DecRef", thread)
        f.call("PyErr_Restore", *map(saved.pointer, range(3)))


def sweep_later(spares: Words, held: Reg) -> None:
    """Has the sweeper visit, if that is worth it for so many idle bytes."""
    with held.f.when(held > UNSWEPT_BYTES, rare=True):
        start_sweeper(held.f, spares)


@routine(PTR)
def take_workspace(f: Function, context: Reg) -> None:
    """A workspace goes to a run only once it starts, so queued requests hold none and the caches stay warm."""
    frame = Words(context)
    shelf, blocks = frame.follow(Frame.SHELF), frame[Frame.BLOCKS]
    old = Words(pop_workspace(f, shelf))
    with f.when(old.address.ne(0)):
        with f.range(0, old[Workspace.BLOCKS].min(blocks)) as index:
            _slot(old, index)[Slot.USED] = 0
        with f.when(old[Workspace.BLOCKS] >= blocks):
            frame[Frame.WORKSPACE] = old.address
            f.ret()
    new = Words(f.call("calloc", blocks * Slot.END + Workspace.END, 8, result=PTR))
    frame[Frame.WORKSPACE] = new.address
    with f.when(old.address.ne(0)):  # from a region with fewer blocks, which shares the shelf
        with f.when(new.address.ne(0)):
            size = (old[Workspace.BLOCKS] * Slot.END + Workspace.END) * 8
            f.call("memmove", new.address, old.address, size, result=PTR)
            old[Workspace.BLOCKS] = 0
        discard(f, shelf, old)
    with f.when(new.address.ne(0)):
        new[Workspace.BLOCKS], new[Workspace.EPOCH] = blocks, shelf.watch(Shelf.EPOCH)


@routine(PTR)
def return_workspace(f: Function, context: Reg) -> None:
    frame = Words(context)
    workspace = frame.pointer(Frame.WORKSPACE)
    with f.when(workspace.ne(0)):
        frame[Frame.WORKSPACE] = 0
        with f.when(frame[Frame.DECLARED].ne(0), rare=True):
            _declare(frame, 0)
        push_workspace(f, frame.follow(Frame.SHELF), workspace)
