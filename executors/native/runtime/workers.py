"""The thread pool: how kernels are shared out, and how whole runs are posted.

Work is claimed, never assigned. The owner of a run takes shares from the front and helpers take them
from the back, so each tends to meet the same data again, and nobody waits for a thread that holds no
share. Workers start when first needed, spin briefly after their last work, and then sleep.
"""

from signal import SIG_BLOCK

from executors.native.llvm.function import Function
from executors.native.llvm.values import BIT, I32, I64, PTR, Reg
from executors.native.runtime.context import tick
from executors.native.runtime.layout import GUESTS, Board, Frame, Pool, Seat, State
from executors.native.runtime.memory import return_workspace, take_workspace
from executors.native.runtime.words import Words, give_way, nanoseconds, relax, routine

MIN_SHARED = 8_000  # cycles below which a kernel is not worth sharing
SHARE = 20_000  # cycles in a share, where the kernel is large enough to have several for each thread
SETUPS_IN_SHARE = 32  # a share is worth at least this many times what it spends on starting
MAX_SHARE = 4_000_000  # bounds the wait for a cancellation
WORTH_WAKING = 150_000
SPIN_NANOSECONDS = 300_000
SPINS_PER_YIELD = 128


def _seat(pool: Words, index: Reg) -> Words:
    return Words(pool.follow(Pool.SEATS).at(index * Seat.END))


def _board(pool: Words, index: Reg) -> Words:
    return Words(pool.follow(Pool.BOARDS).at(index * Board.END))


def _field(claims: Reg, position: int) -> Reg:
    return (claims >> 16 * position) & 0xFFFF


def _run_share(
    frame: Words, kernel: Reg, table: Reg, items: Reg, share: Reg, shares: Reg, thread: Reg | int
) -> None:
    """The second half is numbered backward, so that a helper too moves forward through memory."""
    half = (shares + 1) >> 1
    share = (share < half).select(share, half + shares - 1 - share)
    with kernel.f.when(frame.watch(Frame.STATUS).eq(0)):
        kernel.f.call(
            kernel, frame.address, table, items * share // shares, items * (share + 1) // shares, thread
        )


@routine(PTR, result=BIT)
def wake(f: Function, address: Reg) -> None:
    """False if the worker was awake already, or cannot start."""
    seat = Words(address)
    with f.when(seat.swap_if(Seat.STATE, State.ASLEEP, State.IDLE)):
        f.call("PyThread_release_lock", seat.pointer(Seat.SEMAPHORE))
        f.ret(f.const(1, BIT))
    with f.when(seat.swap_if(Seat.STATE, State.UNBORN, State.IDLE)):
        thread = Words(f.reserve(8))
        started = f.call(
            "pthread_create", thread.address, f.const(0, PTR), f.symbol("hybrid_work"), address, result=I32
        )
        with f.when(started.eq(0)):
            f.call("pthread_detach", thread[0], result=I32)
            f.ret(f.const(1, BIT))
        seat.publish(Seat.STATE, State.UNBORN)
    f.ret(f.const(0, BIT))


def _summon(pool: Words, first: Reg, helpers: Reg, cycles: Reg) -> None:
    """Wakes helpers once enough recent work has gone without them, so that a lone small run wakes nobody."""
    f = first.f
    with f.range(0, helpers) as k:
        index = first + k
        seat = _seat(pool, (index >= pool[Pool.WORKERS]).select(index - pool[Pool.WORKERS], index))
        state = seat.watch(Seat.STATE)
        with f.when(state.eq(State.ASLEEP) | state.eq(State.UNBORN), rare=True):
            now = nanoseconds(f)
            missed = (now - pool[Pool.MISSED_AT] < SPIN_NANOSECONDS).select(pool[Pool.MISSED], 0) + cycles
            pool[Pool.MISSED], pool[Pool.MISSED_AT] = missed, now
            with f.when(missed > WORTH_WAKING):
                wake(f, seat)


@routine(PTR)
def take_board(f: Function, context: Reg) -> None:
    frame = Words(context)
    pool = frame.follow(Frame.POOL)
    with f.range(0, GUESTS) as guest:
        board = _board(pool, pool[Pool.WORKERS] + guest)
        with f.when(board.swap_if(Board.TAKEN, 0, 1)):
            frame[Frame.BOARD] = board.address
            pool.add(Pool.ACTIVE, 1)
            f.ret()


@routine(PTR, PTR, PTR, I64, I64, I64)
def share_out(
    f: Function, context: Reg, kernel: Reg, table: Reg, items: Reg, cycles: Reg, setup: Reg
) -> None:
    frame = Words(context)
    pool, threads = frame.follow(Frame.POOL), frame[Frame.THREADS]
    with f.when((threads > 1) & frame[Frame.BOARD].eq(0)):
        take_board(f, frame)
    board, least = frame.follow(Frame.BOARD), (cycles // MAX_SHARE).min(0x7FFF) + 1

    def breathe(shares: Reg) -> None:
        with f.when(least > 1):
            tick(frame, cycles // shares)

    with f.when(threads.eq(1) | board.address.eq(0) | (pool.watch(Pool.ACTIVE) >= pool[Pool.WORKERS])):
        shares = least.min(items)
        with f.range(0, shares) as each:
            _run_share(frame, kernel, table, items, each, shares, 0)
            breathe(shares)
        f.ret()
    team = threads.min(cycles // (MIN_SHARED // 2)).min(items)
    shares = (
        ((cycles // (team * (setup * SETUPS_IN_SHARE).max(SHARE))).max(1).min(16) * team)
        .max(least)
        .min(items)
    )
    first = board[Board.FIRST_HELPER]
    board[Board.FRAME], board[Board.KERNEL], board[Board.TABLE] = context, kernel, table
    board[Board.ITEMS], board[Board.SHARES] = items, shares
    before = board.watch(Board.DONE)
    board.publish(Board.CLAIMS, shares << 16 | first << 32 | (team - 1) << 48 | 1)
    _summon(pool, first, team - 1, cycles)
    share, mine = f.cell(0), f.cell(0)
    with f.forever() as proceed:
        with f.when(share.get() >= 0):
            _run_share(frame, kernel, table, items, share.get(), shares, 0)
            mine.set(mine.get() + 1)
            breathe(shares)
        claims = board.watch(Board.CLAIMS)
        proceed(_field(claims, 0) < _field(claims, 1))
        share.set(board.swap_if(Board.CLAIMS, claims, claims + 1).select(_field(claims, 0), -1))
    spins = f.cell(0)
    with f.forever() as proceed:
        proceed(board.watch(Board.DONE) - before < shares - mine.get())
        spins.set(spins.get() + 1)
        f.either((spins.get() % SPINS_PER_YIELD).eq(0), lambda: give_way(f), lambda: relax(f))


@routine(PTR, PTR, PTR, I64, I64, I64)
def launch(f: Function, context: Reg, kernel: Reg, table: Reg, items: Reg, cycles: Reg, setup: Reg) -> None:
    """Runs `kernel(context, table, begin, end, thread)` over `items`. A table starts with its step's site."""
    frame = Words(context)
    tick(frame, cycles + 20)
    with f.when(frame[Frame.STATUS].ne(0) | (items <= 0)):
        f.ret()
    profile, start = frame.follow(Frame.PROFILE), f.cell(0)
    with f.when(profile.address.ne(0), rare=True):
        start.set(nanoseconds(f))
    f.either(
        (cycles < MIN_SHARED) | items.eq(1),
        lambda: f.call(kernel, context, table, 0, items, 0),
        lambda: share_out(f, frame, kernel, table, items, cycles, setup),
    )
    with f.when(profile.address.ne(0), rare=True):
        row = f.load(table, I32).to(I64) * 2  # a site's nanoseconds, and its launches
        profile.add(row, nanoseconds(f) - start.get())
        profile.add(row + 1, 1)


@routine(PTR)
def execute(f: Function, context: Reg) -> None:
    """Runs a prepared region on this thread."""
    frame = Words(context)
    take_workspace(f, frame)
    f.call(frame.pointer(Frame.BODY), context)
    with f.when(frame[Frame.BOARD].ne(0)):
        frame.follow(Frame.POOL).add(Pool.ACTIVE, -1)
        frame.follow(Frame.BOARD).publish(Board.TAKEN, 0)
        frame[Frame.BOARD] = 0
    with f.when(frame[Frame.LATE_OUTPUTS].eq(0) | frame[Frame.STATUS].ne(0)):
        return_workspace(f, frame)


@routine(PTR, result=BIT)
def post(f: Function, context: Reg) -> None:
    """Queues a prepared region. Its worker writes the frame's address to the frame's pipe when it is done.

    False, with the run off the queue again, if the system will not start a single worker.
    """
    frame = Words(context)
    pool = frame.follow(Frame.POOL)
    frame[Frame.NEXT], posted = 0, f.const(1, BIT)
    with pool.locked(Pool.LOCK):
        was_empty = pool[Pool.HEAD].eq(0)
        link = was_empty.select(pool.at(Pool.HEAD), pool.follow(Pool.TAIL).at(Frame.NEXT))
        Words(link).publish(0, context.to(I64), "seq_cst")
        pool[Pool.TAIL] = context
    with f.range(0, was_empty.select(pool[Pool.WORKERS], 0)) as index:
        with f.when(_seat(pool, index).watch(Seat.STATE).eq(State.IDLE)):
            f.ret(posted)
    with f.range(0, pool[Pool.WORKERS]) as index, f.when(wake(f, _seat(pool, index))):
        f.ret(posted)
    with f.range(0, pool[Pool.WORKERS]) as index:
        with f.when(_seat(pool, index).watch(Seat.STATE).ne(State.UNBORN)):
            f.ret(posted)
    f.ret(dequeue(f, pool, frame).eq(0))


@routine(PTR, PTR, result=PTR)
def dequeue(f: Function, address: Reg, wanted: Reg) -> None:
    """Takes the given frame off the queue, or the first one if that is null. Null if there is none."""
    pool = Words(address)
    previous, found = f.cell(f.const(0, PTR)), f.cell(f.const(0, PTR))
    with pool.locked(Pool.LOCK):
        found.set(pool.pointer(Pool.HEAD))
        with f.forever() as proceed:
            proceed(found.get().ne(0) & wanted.ne(0) & found.get().ne(wanted))
            previous.set(found.get())
            found.set(Words(found.get()).pointer(Frame.NEXT))
        with f.when(found.get().ne(0)):
            following = Words(found.get())[Frame.NEXT]
            Words(
                previous.get().eq(0).select(pool.at(Pool.HEAD), Words(previous.get()).at(Frame.NEXT))
            ).publish(0, following)
            with f.when(following.eq(0)):
                pool[Pool.TAIL] = previous.get()
    f.ret(found.get())


def _serve(pool: Words, seat: Words, frame: Words) -> None:
    f = frame.address.f
    seat.publish(Seat.STATE, State.BUSY, "seq_cst")
    with f.when(pool.watch(Pool.HEAD).ne(0)):  # `post` may have counted on this worker for that run too
        with f.range(0, pool[Pool.WORKERS]) as index:
            wake(f, _seat(pool, index))
    frame[Frame.BOARD] = _board(pool, seat[Seat.INDEX]).address
    pool.add(Pool.ACTIVE, 1)
    execute(f, frame)
    seat.publish(Seat.STATE, State.IDLE)
    message = Words(f.reserve(8))
    message[0] = frame.address
    f.call("write", frame[Frame.PIPE].to(I32), message.address, 8, result=I64)


@routine(PTR)
def dismiss(f: Function, address: Reg) -> None:
    """Makes the workers of an idle pool return."""
    pool = Words(address)
    pool.publish(Pool.DISMISSED, 1, "seq_cst")
    with f.range(0, pool[Pool.WORKERS]) as index:
        with f.when(_seat(pool, index).watch(Seat.STATE).eq(State.ASLEEP)):
            wake(f, _seat(pool, index))


@routine(PTR, result=PTR)
def work(f: Function, address: Reg) -> None:
    seat = Words(address)
    pool, me = seat.follow(Seat.POOL), seat[Seat.INDEX]
    workers = pool[Pool.WORKERS]
    blocked = f.reserve(128)  # signals belong to Python's threads, and must not interrupt a write
    f.call("sigfillset", blocked, result=I32)
    f.call("pthread_sigmask", f.const(SIG_BLOCK, I32), blocked, f.const(0, PTR), result=I32)
    spins, idle_since = f.cell(0), f.cell(0)
    with f.forever():
        with f.when(pool.watch(Pool.HEAD).ne(0)):
            frame = Words(dequeue(f, pool, 0))
            with f.when(frame.address.ne(0)):
                _serve(pool, seat, frame)
                spins.set(SPINS_PER_YIELD - 1)
        with f.range(0, workers + GUESTS) as index, f.forever() as proceed:
            board = _board(pool, index)
            claims = board.watch(Board.CLAIMS)
            rank = me - _field(claims, 2)
            rank = (rank < 0).select(rank + workers, rank)
            proceed((_field(claims, 0) < _field(claims, 1)) & (rank < _field(claims, 3)))
            proceed(pool.watch(Pool.HEAD).eq(0))  # `post` counts on a helper as it does on any idle worker
            with f.when(board.swap_if(Board.CLAIMS, claims, claims - (1 << 16))):
                job = board.follow(Board.FRAME), board.pointer(Board.KERNEL), board.pointer(Board.TABLE)
                _run_share(*job, board[Board.ITEMS], _field(claims, 1) - 1, board[Board.SHARES], rank + 1)
                board.add(Board.DONE, 1)
                spins.set(0)
        relax(f)
        spins.set(spins.get() + 1)
        with f.when((spins.get() % SPINS_PER_YIELD).eq(0)):
            give_way(f)
            now = nanoseconds(f)
            idle_since.set(spins.get().eq(SPINS_PER_YIELD).select(now, idle_since.get()))
            with f.when(now - idle_since.get() > SPIN_NANOSECONDS):
                seat.publish(Seat.STATE, State.ASLEEP, "seq_cst")
                with f.when(pool.watch(Pool.DISMISSED).ne(0)):
                    f.ret(f.const(0, PTR))
                with f.when(pool.watch(Pool.HEAD).ne(0)):
                    wake(f, seat)
                f.call("PyThread_acquire_lock", seat.pointer(Seat.SEMAPHORE), f.const(1, I32), result=I32)
                spins.set(0)
