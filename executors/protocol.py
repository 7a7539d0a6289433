"""What the builder and the scheduler expect of a node executor, and what they give it.

At build time a `NodeExecutor` turns a `Piece` of a lowered graph into `Work`, which is plain
picklable data. Linking makes a `Task` of that, once for each network. A run awaits `Task.run` with a
`TaskContext`. Tasks are written once, as coroutines: in a blocking run they never suspend, so
`run_sync` needs no event loop.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Collection, Container, Iterable, Sequence
from contextvars import copy_context
from time import perf_counter
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import numpy as np
from attrs import Factory, define, evolve, frozen

from executors import threads
from executors.budget import Budget
from graph.dims import Dim, Symbol
from graph.ir import Check, Graph, Node, Parameter, Result, Value
from graph.types import Type, bind, type_of

if TYPE_CHECKING:
    from executors.collective.exchange import Exchange

T = TypeVar("T")

# Seconds of in-place work after which a run lets the event loop turn.
TIME_SLICE = 250e-6
# Up to this many elements read and written, NumPy is quicker than the hop to a thread.
TINY_ELEMENTS = 1 << 14
# What handling an array costs, in elements, however small it is.
ARRAY_OVERHEAD = 64
ABORTED = "the network was closed during the run"


def is_tiny(values: Iterable[Any], elements: int = 0) -> bool:
    """Whether a pass over these arrays and lists of arrays, and `elements` more, may hold up the loop."""
    for value in values:
        for array in value if isinstance(value, list) else (value,):
            elements += ARRAY_OVERHEAD + getattr(array, "size", 0)
            if elements > TINY_ELEMENTS:
                return False
    return elements <= TINY_ELEMENTS


def read_only(data: Any) -> Any:
    """A view that cannot be written, or a list of such views."""
    if isinstance(data, np.ndarray):
        data = data.view()
        data.setflags(False)
        return data
    return list(map(read_only, data)) if isinstance(data, list) else data


@frozen(eq=False)
class Piece:
    """The nodes of one task, with the values and symbols that cross its border."""

    nodes: tuple[Node, ...]
    inputs: tuple[Value | None, ...]
    outputs: tuple[Value, ...]
    exports: tuple[Symbol, ...] = ()  # bound here, and read by other tasks
    checks: tuple[Check, ...] = ()  # to pass on entry
    resident: Container[Value | None] = ()  # the values that pass only between tasks on the GPU

    def close(self) -> Graph:
        """A copy of the nodes as a graph of its own, which does not keep the rest alive."""
        parameters = {value: Parameter(value.name, value.type) for value in self.inputs if value is not None}
        copies: dict[Any, Value] = dict(parameters)
        nodes = []
        for old in self.nodes:
            node = evolve(old, inputs=tuple(copies.get(value, value) for value in old.inputs))
            node.outputs = tuple(Result(value.name, value.type, node) for value in old.outputs)
            copies.update(zip(old.outputs, node.outputs, strict=True))
            nodes.append(node)
        outputs = [copies.get(value, value) for value in self.outputs]
        return Graph("region", list(parameters.values()), nodes, outputs, checks=self.checks)


@frozen
class Binding:
    """How some values define symbols, and the checks that wait for those."""

    types: tuple[Type, ...]
    symbols: frozenset[Symbol]
    checks: tuple[Check, ...]

    @classmethod
    def of(cls, owner: Node | Graph) -> Binding:
        values = owner.outputs if isinstance(owner, Node) else owner.parameters
        return cls(tuple(value.type for value in values), frozenset(owner.binds), owner.checks)

    def apply(self, values: Sequence[Any], sizes: dict[Symbol, int]) -> None:
        if self.symbols:
            for type_, data in zip(self.types, values, strict=True):
                bind(type_, data, self.symbols, sizes)
        for check in self.checks:
            check.enforce(sizes)


class Session(Protocol):
    """A run's tie to the same run on the other ranks."""

    async def exchange(self) -> Exchange:
        """Waits until it is this run's turn to communicate."""

    async def end(self) -> None:
        """Raises unless the run has succeeded on every rank."""


@define(eq=False)
class Run:
    """What all the tasks of one run share."""

    blocking: bool
    key: int = 0
    _deadline: float = 0.0
    session: Session | None = None  # only for a model with collectives
    # For each output of a task, None or an array that the task may write it in.
    targets: dict[Task, tuple[Any, ...]] | None = None
    budget: Budget = Factory(Budget)  # whose limit the scheduler sets
    # Only on a GPU: the request, the caller's CUDA stream, and which outputs of each task go to the host.
    adopted: Any = None
    stream: Any = None
    to_host: dict[Task, tuple[bool, ...]] | None = None

    @property
    def overdue(self) -> bool:
        """Whether the event loop has waited long enough."""
        return not self.blocking and perf_counter() > self._deadline

    async def pause(self) -> None:
        await asyncio.sleep(0)
        self.start_slice()

    def start_slice(self) -> None:
        self._deadline = perf_counter() + TIME_SLICE

    async def compute(self, function: Callable[[], T], values: Iterable[Any], elements: int = 0) -> T:
        """Calls a function that passes over the values: in place if that is tiny, or else in a thread."""
        return function() if self.blocking or is_tiny(values, elements) else await self.offload(function)

    async def offload(
        self,
        function: Callable[[], T],
        *,
        abandon: bool = False,
        interrupt: Callable[[], object] | None = None,
    ) -> T:
        """Calls a slow function off the loop's thread.

        Cancellation calls `interrupt` and waits for the function to end, unless `abandon`.
        """
        if self.blocking:
            return function()
        job = threads.pool().submit(copy_context().run, _unless_stopped, function)
        future = asyncio.wrap_future(job)
        if abandon:
            return await future
        try:
            await asyncio.wait([future])  # in Python 3.14, `shield` logs errors after a cancellation
        except asyncio.CancelledError:
            if not job.cancel() and interrupt is not None:
                interrupt()
            await outlast([future])
            raise
        return future.result()


def _unless_stopped(function: Callable[[], T]) -> T:
    """An asyncio future cannot hold StopIteration, and would never finish."""
    try:
        return function()
    except StopIteration as error:
        raise RuntimeError("the function raised StopIteration") from error


async def outlast(futures: Collection[asyncio.Future[Any]]) -> None:
    """Waits for the futures however often the caller is cancelled, and drops their errors."""
    cancellation = None
    while not all(future.done() for future in futures):
        try:
            await asyncio.wait(futures)
        except asyncio.CancelledError as error:
            cancellation = error
    for future in futures:
        if not future.cancelled():
            future.exception()
    if cancellation is not None:
        raise cancellation


def derive_key(*parts: int) -> int:
    """64 random-looking bits that depend only on the parts, since hashes of integers are not salted."""
    return hash(parts) & 0xFFFF_FFFF_FFFF_FFFF


@define(eq=False)
class TaskContext:
    """One invocation of a task. The list `inputs` is its own, and `sizes` is shared with its graph."""

    run: Run
    inputs: list[Any]
    sizes: dict[Symbol, int]
    place: tuple[int, ...] = ()  # the task and iteration at each level of nesting

    def input_type(self, index: int) -> Type | None:
        """The dtype and shape that an input has in this run, or None if there is no such input."""
        absent = index >= len(self.inputs) or self.inputs[index] is None
        return None if absent else type_of(self.inputs[index])

    def random_key(self, *salt: int) -> int:
        """Differs between runs, tasks and iterations, whatever order they are scheduled in."""
        return derive_key(self.run.key, *self.place, *salt)


class Task:
    """Linked work. It serves many runs at once, so it keeps no state of a run."""

    def waits(self, context: TaskContext) -> bool:
        """Whether `run` may suspend, and so is worth overlapping with other tasks."""
        return True

    async def run(self, context: TaskContext) -> Sequence[Any]:
        """Gives the outputs, and adds the symbols that it binds to `context.sizes`."""
        raise NotImplementedError

    def memory(self) -> tuple[int, int]:
        """The bytes of its own weights, and of the scratch memory that it keeps between runs."""
        return 0, 0

    def abort(self) -> None:
        """Stops the blocking runs that are inside it, if it can. Any thread may call this."""

    def close(self) -> None:
        """Frees what linking and running have gathered."""


class Work:
    """What a task does, as data that can be cached."""

    def link(self, linker: Linker) -> Task:
        raise NotImplementedError

    @property
    def kernels(self) -> tuple[str, ...]:
        """The generated kernels, described."""
        return ()

    @property
    def blocks(self) -> tuple[tuple[Dim, ...], ...]:
        """For each block of scratch memory, the byte sizes of the buffers that take turns in it."""
        return ()

    @property
    def copies(self) -> tuple[int, int]:
        """How many values it copies to the GPU, and how many back."""
        return 0, 0

    @property
    def plans(self) -> dict[str, Any]:
        """The plans of its subgraphs, by label."""
        return {}


@frozen(eq=False)
class TaskDef:
    """A task's place in a plan. Values are numbered slots, and `nodes` index the plan's nodes."""

    executor: str
    work: Work
    description: str
    nodes: tuple[int, ...] = ()
    inputs: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()
    after: tuple[int, ...] = ()  # the tasks that must finish first
    priority: int | None = None


class Subgraph(Protocol):
    """A linked plan, as the task that holds it sees it."""

    async def call(self, arguments: Sequence[Any], caller: TaskContext, turn: int = 0) -> list[Any]: ...

    def close(self) -> None: ...


class Planner(Protocol):
    """The builder's services."""

    def plan(self, graph: Graph) -> Any:
        """The plan of a lowered subgraph."""

    def report(self, done: int, total: int) -> None:
        """Tells how far the piece in hand has come."""


class Linker(Protocol):
    """The scheduler's services."""

    @property
    def threads(self) -> int | None: ...

    @property
    def max_run_bytes(self) -> int: ...

    @property
    def resources(self) -> Any:
        """Those of the native executor, or of the GPU's, if the network brings any."""

    def link(self, plan: Any) -> Subgraph: ...

    def function(self, name: str) -> Callable[..., Any]:
        """The user's function for a Python operator."""

    def specialize(
        self, graph: Graph, types: Sequence[Type], bound: Collection[Symbol], prefix: str, optimistic: bool
    ) -> Subgraph:
        """Lowers, plans and links a source graph. The arguments are those of `lower`."""


class NodeExecutor(Protocol):
    """One that `fuses` gets whole partitions. Any other gets one node at a time, with every operand."""

    name: str
    fuses: bool

    def accepts(self, node: Node) -> bool: ...

    def prepare(self, piece: Piece, planner: Planner) -> Work: ...
