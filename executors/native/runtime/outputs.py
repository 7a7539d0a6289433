"""The arrays that a run returns.

The C allocator gives large blocks back to the system when they are freed, and touching fresh pages
costs more than most kernels that fill them. So a large output lies in a block that returns to a
bounded store when its array dies. All of this runs under the GIL.
"""

from executors.native.llvm.function import Function
from executors.native.llvm.values import BIT, I32, I64, PTR, Reg
from executors.native.runtime.context import fail
from executors.native.runtime.entry import shape_if_fit
from executors.native.runtime.layout import MAX_SPARE_BYTES, ArrayObject, Frame, Pool, Spares
from executors.native.runtime.memory import exceeds_limit, give_back, sweep_later
from executors.native.runtime.words import Words, routine

MIN_STORED = 8 << 10
_HEADER = 64  # before the data
_NEXT, _CLASS, _SIZE, _STORE, _EPOCH = range(5)
_WRITABLE_C_ARRAY = 0x501


@routine(PTR, I64)
def free_spares(f: Function, address: Reg, epoch: Reg) -> None:
    """Frees those that died before this epoch."""
    spares = Words(address)
    with f.range(Spares.LISTS, Spares.END) as each:
        link = f.cell(spares.at(each))
        with f.forever() as proceed:
            block = Words(link.get()).follow(0)
            proceed(block.address.ne(0))
            f.either(
                block[_EPOCH] < epoch,
                lambda: _free_spare(spares, Words(link.get()), block),
                lambda: link.set(block.at(_NEXT)),
            )


def _free_spare(spares: Words, link: Words, block: Words) -> None:
    link[0] = block[_NEXT]
    spares[Spares.HELD] -= block[_SIZE]
    give_back(block.address.f, block, block[_SIZE])


@routine(PTR)
def release_output(f: Function, capsule: Reg) -> None:
    block = Words(f.call("PyCapsule_GetPointer", capsule, f.const(0, PTR), result=PTR))
    spares = block.follow(_STORE)
    with f.when(spares[Spares.HELD] + block[_SIZE] > MAX_SPARE_BYTES):
        free_spares(f, spares, spares[Spares.EPOCH] + 1)  # what it holds may be of sizes that no longer come
    block[_NEXT], spares[block[_CLASS]] = spares[block[_CLASS]], block.address
    block[_EPOCH] = spares[Spares.EPOCH]
    spares[Spares.HELD] += block[_SIZE]
    sweep_later(spares, spares[Spares.HELD])


@routine(PTR, I64, result=PTR)
def take_block(f: Function, address: Reg, size: Reg) -> None:
    """Sizes are rounded up to one of four in each power of two. A spare block may be nearly twice too large."""
    spares, place = Words(address), Words(f.reserve(8))
    shift = 61 - f.call("llvm.ctlz.i64", size - 1, f.const(1, BIT), result=I64)
    units = ((size - 1) >> shift) + 1
    kind = shift * 4 + units + (Spares.LISTS - 5)
    with f.range(kind, (kind + 4).min(Spares.END)) as larger:
        known = spares.follow(larger)
        with f.when(known.address.ne(0)):
            spares[larger], spares[Spares.HELD] = known[_NEXT], spares[Spares.HELD] - known[_SIZE]
            f.ret(known.address)
    with f.when(f.call("posix_memalign", place.address, 64, (units << shift) + _HEADER, result=I32).ne(0)):
        f.ret(f.const(0, PTR))
    block = place.follow(0)
    block[_CLASS], block[_SIZE], block[_STORE] = kind, units << shift, address
    f.ret(block.address)


@routine(PTR, PTR, PTR, I64, PTR, I64, I64, result=PTR)
def output_array(
    f: Function, context: Reg, word: Reg, dtype: Reg, rank: Reg, shape: Reg, size: Reg, site: Reg
) -> None:
    """The array for the output that this word of the frame is to hold: its target if that fits, or a new one.

    Null, with the run failed and no exception set, if there is no memory for its `size` bytes.
    """
    frame = Words(context)
    with f.when(frame[Frame.TARGETS].ne(0), rare=True):
        position = ((word.to(I64) - context.to(I64)) >> 3) - Frame.END
        target = f.call("PyTuple_GetItem", frame.pointer(Frame.TARGETS), position, result=PTR)
        sizes = shape_if_fit(f, frame, target, dtype, rank)
        with f.when(sizes.ne(0)), f.when(f.call("memcmp", sizes, shape, rank * 8, result=I32).eq(0)):
            f.call("Py_IncRef", target)
            f.ret(target)
    pool, null = frame.follow(Frame.POOL), f.const(0, PTR)
    with f.when(exceeds_limit(frame, size, size, site)):
        f.ret(null)
    frame[Frame.USED] += size
    data, owner = f.cell(null), f.cell(null)
    with f.when((size >= MIN_STORED) & (size <= MAX_SPARE_BYTES // 2)):
        block = take_block(f, pool.pointer(Pool.SPARES), size)
        with f.when(block.ne(0)):
            owner.set(f.call("PyCapsule_New", block, null, f.symbol("hybrid_release_output"), result=PTR))
            f.either(owner.get().eq(0), lambda: f.call("free", block), lambda: data.set(block.at(_HEADER)))
    f.call("Py_IncRef", dtype)
    flags = data.get().eq(0).select(0, _WRITABLE_C_ARRAY).to(I32)
    arguments = pool.pointer(Pool.ARRAY_TYPE), dtype, rank.to(I32), shape, null, data.get(), flags, null
    array = Words(f.call(pool.pointer(Pool.NEW_ARRAY), *arguments, result=PTR))
    with f.when(array.address.eq(0), rare=True):
        f.call("PyErr_Clear")
        f.call("Py_DecRef", owner.get())
        fail(f, frame, site, size, 0)
        f.ret(null)
    array[ArrayObject.BASE] = owner.get()
    f.ret(array.address)
