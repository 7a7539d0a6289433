"""The built model: plain immutable data, which holds neither the graph nor the state of any run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from enum import IntEnum
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeVar

from attrs import field, frozen

from executors.protocol import Binding, TaskDef
from graph import dims
from graph.dims import Dim
from graph.errors import ModelError
from graph.ir import Graph, Origin
from graph.types import Type
from hybrid.inputs import Input
from hybrid.options import Options

if TYPE_CHECKING:
    import networkx as nx

    from graph.growth import Growth


V = TypeVar("V")


class FrozenMap(Mapping[str, V]):
    """A read-only dict that, unlike `MappingProxyType`, can be pickled."""

    def __init__(self, items: Mapping[str, V]) -> None:
        self._items = dict(items)

    def __getitem__(self, key: str) -> V:
        return self._items[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __repr__(self) -> str:
        return repr(self._items)


class Dependency(IntEnum):
    """What it takes to know the shapes of a node's results."""

    IN_SHAPE = 1  # the shapes of its inputs
    CONST_VALUE = 2  # the values of some inputs
    SHAPE_RANGE = 3  # running it, though there is a bound beforehand
    COMPUTE = 4  # running it


@frozen
class NodeInfo:
    """A node of the user's graph, of which something is left to run."""

    origin: Origin
    dependency: Dependency


Kind = Literal["static", "symbolic", "dynamic"]


@frozen
class Partition:
    """Neighbouring nodes on one executor.

    Its sizes are all literal (static), follow from the input sizes (symbolic), or depend on data
    (dynamic). `reason` says why it is not part of a larger native region.
    """

    executor: str
    kind: Kind
    reason: str
    nodes: tuple[int, ...]
    tasks: tuple[int, ...]


@frozen(eq=False)
class Plan:
    """The tasks of one graph, in an order that can run.

    The first slots hold the arguments. `slots` has the data of each constant, and None elsewhere.
    """

    entry: Binding
    nodes: tuple[NodeInfo, ...] = ()
    tasks: tuple[TaskDef, ...] = ()
    partitions: tuple[Partition, ...] = ()
    slots: tuple[Any, ...] = ()
    results: tuple[int, ...] = ()
    task_index: tuple[tuple[int, ...], ...] = field(init=False)  # the tasks of each node, in order

    @task_index.default
    def _index_tasks(self) -> tuple[tuple[int, ...], ...]:
        index: list[list[int]] = [[] for _ in self.nodes]
        for position, task in enumerate(self.tasks):
            for node in task.nodes:
                if not 0 <= node < len(index):
                    raise ModelError(
                        f"task {position} belongs to node {node}, but there are {len(index)} nodes"
                    )
                index[node].append(position)
        for info, tasks in zip(self.nodes, index, strict=True):
            if not tasks:
                raise ModelError(f"no task was compiled for {info.origin}")
        return tuple(map(tuple, index))

    @property
    def is_one_region(self) -> bool:
        """Whether one native call takes all the arguments and gives all the results."""
        if len(self.tasks) != 1 or (task := self.tasks[0]).executor != "native":
            return False
        return task.inputs == tuple(range(len(self.entry.types))) and task.outputs == self.results

    @property
    def readers(self) -> list[int]:
        """How often each slot is read. A run lets go of a value after its last use."""
        counts = Counter([*self.results, *(slot for task in self.tasks for slot in task.inputs)])
        return [counts[slot] for slot in range(len(self.slots))]

    def walk(self) -> Iterator[Plan]:
        """This plan, and those of all its subgraphs."""
        yield self
        for task in self.tasks:
            for plan in task.work.plans.values():
                yield from plan.walk()


@frozen
class MemoryPlan:
    """Scratch memory. Each block lists the byte sizes of the buffers that take turns in it."""

    blocks: tuple[tuple[Dim, ...], ...]

    def bytes(self, **sizes: int) -> int:
        """The total for the given sizes of named dimensions, without blocks that depend on others."""
        values: dict[dims.Symbol, Dim] = {
            symbol: sizes[symbol.name] for symbol in dims.symbols_in(self.blocks) if symbol.name in sizes
        }
        known = ([dims.substitute(size, values) for size in block] for block in self.blocks)
        return sum(max((size for size in block if isinstance(size, int)), default=0) for block in known)


@frozen
class Variant:
    """What a plan takes for granted. A request that breaks it is run by another."""

    trust_names: bool = True  # equally named axes are equal
    optimistic: bool = True  # broadcast partners match, and the like
    overridden: tuple[str, ...] = ()  # the inputs with defaults that are not constants
    grown: tuple[tuple[str, str], ...] = ()  # outputs to grow in the memory of an input, where they can


class Source(Protocol):
    """Where the plans come from that a model needs only later."""

    def graph(self) -> Graph: ...

    def build(self, options: Options, variant: Variant) -> HybridModel: ...

    def remember(self, key: object, options: Options, build: Callable[[], Plan]) -> Plan:
        """The plan of a deferred partition, which `key` describes in full."""


@frozen
class State:
    """A variable: the input that it feeds, and its value before the first run."""

    input: Input
    initial: Any


@frozen(eq=False, repr=False)
class HybridModel:
    """Printing it shows the plan. The plan takes `arguments` and then the variables, and gives
    `outputs` and then the variables' new values.
    """

    name: str
    inputs: Mapping[str, Input]
    outputs: Mapping[str, Type]
    arguments: tuple[str, ...]
    variables: tuple[State, ...]
    plan: Plan
    draws: bool
    options: Options
    variant: Variant
    metadata: Mapping[str, Any]
    source: Source
    growths: tuple[Growth, ...] = ()
    communicates: bool = False  # whether it has collectives

    @property
    def partitions(self) -> tuple[Partition, ...]:
        return self.plan.partitions

    @property
    def tasks(self) -> tuple[TaskDef, ...]:
        return self.plan.tasks

    @property
    def nodes(self) -> tuple[NodeInfo, ...]:
        return self.plan.nodes

    @property
    def memory(self) -> MemoryPlan:
        tasks = (task for plan in self.plan.walk() for task in plan.tasks)
        return MemoryPlan(tuple(block for task in tasks for block in task.work.blocks))

    def tasks_of(self, name: str) -> tuple[TaskDef, ...]:
        """The tasks that compute the named node. There are none for one that the build dissolved."""
        return tuple(
            plan.tasks[task]
            for plan in self.plan.walk()
            for info, tasks in zip(plan.nodes, plan.task_index, strict=True)
            if info.origin.name == name
            for task in tasks
        )

    def to_networkx(self, *, nested: bool = False) -> nx.DiGraph[int | str]:
        """The tasks by position, with an edge to each from those that it awaits."""
        from hybrid.inspection.tasks import task_graph

        return task_graph(self, nested)

    def _repr_html_(self) -> str:
        from hybrid.inspection import analyze

        return analyze(self)._repr_html_()

    def __repr__(self) -> str:
        return f"HybridModel({self.name!r}, {len(self.partitions)} partitions, {len(self.tasks)} tasks)"

    def __str__(self) -> str:
        from hybrid.report import describe_model

        return describe_model(self)
