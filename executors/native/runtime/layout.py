"""The structures that generated code and Python share. Each is an array of 64-bit words.

Words that different threads write lie on different cache lines, of eight words each.
"""

from enum import IntEnum


class Frame(IntEnum):
    """The run context, which every step of a region receives. The region's own words follow it."""

    # Read by every thread of the run.
    STATUS = 0  # 0, a `Stop`, or the number of the site that failed
    DETAIL = 1  # two words, for the message of a failure
    CANCEL = 3
    WORKSPACE = 4
    THREADS = 5
    POOL = 6
    PROFILE = 7  # null, or nanoseconds for each site
    # The thread that owns the run.
    METER = 8  # estimated cycles of work so far
    LIMIT = 9  # the meter's reading at which `pause` is next called
    MODE = 10
    PYTHON = 11  # the saved thread state, while the GIL is released
    BOARD = 12
    NEXT = 13  # in the queue of posted runs
    PIPE = 14
    ESTIMATE = 15
    # The region.
    PREPARE = 16
    BODY = 17
    FINISH = 18
    SHELF = 19
    BLOCKS = 20
    LATE_OUTPUTS = 21  # whether `finish` reads the workspace
    IN_PLACE = 22  # the largest estimate that `begin` runs itself
    TARGETS = 23  # null, or a tuple that has for each output None or an array to write it in
    # The run's memory, in bytes.
    MAX_BYTES = 24
    USED = 25
    ELSEWHERE = 26  # what the next run holds already, from its other tasks
    ABORTED = 27  # every run is cancelled from its start
    DECLARED = 28  # its part of `Spares.IN_FLIGHT`
    END = 32


class Stop(IntEnum):
    CANCELLED = -1
    TOO_LONG = -2
    RAISED = -3  # a Python exception is set
    MISMATCH = -4


class Mode(IntEnum):
    """What `pause` does when a run proves not to be tiny."""

    BLOCKING = 0  # releases the GIL, and from then on looks for signals
    ATTEMPT = 1  # gives up, so that a worker can start over
    POSTED = 2


class Workspace(IntEnum):
    """Scratch memory for one run: a `Slot` follows for each block of the memory plan."""

    NEXT = 0
    HELD = 1
    BLOCKS = 2
    EPOCH = 3  # of its shelf, when it was last trimmed
    END = 4


class Slot(IntEnum):
    ADDRESS = 0
    CAPACITY = 1
    USED = 2  # the most that this run has asked of it
    PEAK = 3  # the most that any run has, in this epoch
    END = 4


class Shelf(IntEnum):
    """The idle workspaces of one region or of several, and where their blocks come from."""

    LOCK = 0
    TOP = 1
    HELD = 2
    ALLOCATE = 3  # null, or a function of (place for the address, size, alignment)
    FREE = 4
    MAX_BYTES = 5
    EPOCH = 6  # counts the sweeps
    END = 7


class Pool(IntEnum):
    WORKERS = 0
    MAIN_THREAD = 1
    NEW_ARRAY = 2  # PyArray_NewFromDescr
    ARRAY_TYPE = 3
    SEATS = 4  # a `Seat` for each worker
    BOARDS = 5  # a `Board` for each worker, and then `GUESTS` more
    SPARES = 6
    DISMISSED = 7
    LOCK = 8
    HEAD = 9
    TAIL = 10
    ACTIVE = 16  # runs that hold a board
    MISSED = 17  # cycles of recent work that a sleeping worker could have shared
    MISSED_AT = 18
    END = 24


class Spares(IntEnum):
    """The memory of the process: what large runs hold, and dead outputs in a list for each class of size."""

    HELD = 0
    EPOCH = 1
    SWEEPING = 2  # whether a sweep is due
    STARTER = 3  # the Python callable that starts the thread of a sweep
    IN_FLIGHT = 4  # the bytes of the large runs that are computing
    MAX_IN_FLIGHT = 5
    LISTS = 6
    END = 128


class Seat(IntEnum):
    STATE = 0
    SEMAPHORE = 1
    POOL = 2
    INDEX = 3
    END = 8


class State(IntEnum):
    UNBORN = 0
    IDLE = 1
    ASLEEP = 2
    BUSY = 3


class Board(IntEnum):
    """Where a run offers the shares of one kernel."""

    CLAIMS = 0  # four 16-bit fields: next share, end of shares, first helper, number of helpers
    FRAME = 1
    KERNEL = 2
    TABLE = 3
    ITEMS = 4
    SHARES = 5
    DONE = 8
    TAKEN = 16
    FIRST_HELPER = 17
    END = 24


class ArrayObject(IntEnum):
    """The start of NumPy's PyArrayObject, which `pool` tests before anything relies on it."""

    TYPE = 1
    DATA = 2
    RANK = 3
    SHAPE = 4
    BASE = 6
    DTYPE = 7
    FLAGS = 8


GUESTS = 4  # boards for threads that are not workers
TUPLE_SIZE = 2
CONTIGUOUS_AND_ALIGNED = 0x101

TINY = 120_000  # cycles that may run on the event loop's thread, or without releasing the GIL
SIGNAL_INTERVAL = 100_000_000  # cycles between looks for Ctrl-C
MAX_SPARE_BYTES = 128 << 20  # of dead outputs, in the whole process
MAX_IDLE_BYTES = 1 << 30  # of scratch memory that one region keeps between runs
UNSWEPT_BYTES = 8 << 20  # up to this, idle memory starts no sweep
LARGE_RUN = 16 << 20
MIN_RETURNED = 64 << 10  # a smaller block is left to the C library's heap
