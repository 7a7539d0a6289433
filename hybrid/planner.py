"""Turns a lowered graph into a plan: picks executors, cuts partitions, and numbers tasks and values."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from attrs import define, evolve

from executors.collective import CollectiveExecutor
from executors.control import ControlExecutor
from executors.deferred import DeferredExecutor, reads_unknown
from executors.host import HostExecutor
from executors.protocol import Binding, NodeExecutor, Piece, TaskDef, read_only
from executors.python import PythonExecutor
from graph.dims import Symbol, symbols_in
from graph.ir import Constant, Graph, Node, Origin, Value
from graph.python import python_ops
from graph.registry import Composite, Primitive
from graph.types import TensorType, UnknownType
from hybrid.model import Dependency, Kind, NodeInfo, Partition, Plan
from hybrid.options import Options
from hybrid.partition import COMPILED, CUDA, HOST, NATIVE, ON_GPU, partition, predecessors

MAX_DESCRIBED = 6
# Each value of unknown rank in a chain nests one more deferred plan. Beyond this the host takes the rest.
MAX_DEFERRED_DEPTH = 32


def dependency(node: Node) -> Dependency:
    unknown = any(isinstance(value.type, UnknownType) for value in node.outputs)
    if not node.binds and not unknown:
        return Dependency.IN_SHAPE
    if reads_unknown(node):
        return Dependency.IN_SHAPE
    if node.op == "bind" or isinstance(node.callee, Composite):
        return Dependency.CONST_VALUE
    return (
        Dependency.SHAPE_RANGE if isinstance(node.callee, Primitive) and not unknown else Dependency.COMPUTE
    )


def _inside(nodes: Iterable[Node]) -> list[Node]:
    """The nodes, and those of their lowered subgraphs."""
    found = []
    for node in nodes:
        found += [node, *_inside(inner for graph in node.subgraphs if graph.lowered for inner in graph.nodes)]
    return found


def _kind(nodes: Sequence[Node], given: frozenset[Symbol]) -> Kind:
    types = {v.type for node in _inside(nodes) for v in (*node.inputs, *node.outputs) if v is not None}
    if not all(isinstance(type_, TensorType) for type_ in types):
        return "dynamic"
    symbols = symbols_in([getattr(type_, "shape", ()) for type_ in types])
    return "dynamic" if not symbols <= given else "symbolic" if symbols else "static"


def _signature(values: Sequence[Value | None]) -> str:
    types = ["_" if value is None else str(value.type) for value in values]
    return ", ".join([*types[:MAX_DESCRIBED], "..."] if len(types) > MAX_DESCRIBED else types)


@define(eq=False)
class GraphPlanner:
    """Plans one root graph and its subgraphs. Progress is counted in lowered nodes."""

    options: Options
    executors: dict[str, NodeExecutor]
    given: frozenset[Symbol]  # the symbols that the request's shapes bind
    total: int
    done: int = 0
    in_hand: int = 0

    @classmethod
    def plan_root(cls, graph: Graph, options: Options, depth: int = 0) -> Plan:
        """`depth` counts the deferred partitions around the graph."""
        executors: list[NodeExecutor] = [
            PythonExecutor(),
            CollectiveExecutor(),
            ControlExecutor(),
            HostExecutor(),
        ]
        fuse, reuse_memory = options.buffer_optimize != "off_optimize", not options.disable_reuse_memory
        if options.place.type == CUDA:
            from executors.cuda.executor import CudaExecutor, CupyExecutor

            regions = CudaExecutor(fuse=fuse, reuse_memory=reuse_memory, rounds=options.approximates)
            executors[:0] = [regions, CupyExecutor()]
        elif options.executor == NATIVE:
            from executors.compiled import CompiledExecutor

            executors.insert(0, CompiledExecutor(fuse=fuse, reuse_memory=reuse_memory))
        if depth < MAX_DEFERRED_DEPTH:
            executors.insert(0, DeferredExecutor())
        by_name = {executor.name: executor for executor in executors}
        planner = cls(options, by_name, frozenset(graph.binds), len(_inside(graph.nodes)))
        return planner.plan(graph, is_model=depth == 0)

    def report(self, done: int, total: int) -> None:
        if self.options.progress is not None:
            self.options.progress(self.done + self.in_hand * done // max(total, 1), self.total)

    def plan(self, graph: Graph, is_model: bool = False) -> Plan:
        """Only a whole model's entry checks go into its region, since they blame the request."""
        chosen = [next(name for name, e in self.executors.items() if e.accepts(node)) for node in graph.nodes]
        layout = _Layout(graph)
        whole = chosen[0] if len(set(chosen)) == 1 else HOST
        if whole in COMPILED and self._passes(whole, [*graph.parameters, *graph.outputs]):
            checks = graph.checks if is_model and whole == NATIVE else ()
            piece = Piece(tuple(graph.nodes), tuple(graph.parameters), tuple(graph.outputs), (), checks)
            results = self._add_task(layout, whole, piece, ()).outputs
            layout.add_partition(whole, _kind(graph.nodes, self.given), "the whole graph", 1)
            return layout.finish(results)
        before = predecessors(graph)
        groups = partition(graph.nodes, before, chosen)
        task_of: dict[int, int] = {}
        # A value or symbol crosses a border if a node of another group, or the caller, needs it.
        group_of = {k: number for number, (_, members) in enumerate(groups) for k in members}
        home: dict[object, int] = {
            item: group_of[k] for k, node in enumerate(graph.nodes) for item in (*node.outputs, *node.binds)
        }
        crossing: set[object] = set(graph.outputs)
        for k, node in enumerate(graph.nodes):
            crossing.update(
                item for item in (*node.inputs, *node.free_symbols) if home.get(item) != group_of[k]
            )
        resident = _resident(graph, groups)
        for name, members in groups:
            units = [members] if self.executors[name].fuses else [[k] for k in members]
            for unit in units:
                nodes = [graph.nodes[k] for k in unit]
                after = sorted({task_of[p] for k in unit for p in before[k] if p in task_of})
                task_of.update(dict.fromkeys(unit, len(layout.tasks)))
                if self.executors[name].fuses:
                    piece = _cut(nodes, crossing)
                else:
                    piece = Piece((nodes[0],), nodes[0].inputs, nodes[0].outputs)
                self._add_task(layout, name, evolve(piece, resident=resident), tuple(after))
            nodes = [graph.nodes[k] for k in members]
            outside = [graph.nodes[p] for k in members for p in before[k] if group_of[p] != group_of[k]]
            reason = self._reason(name, [graph.nodes[k] for k in members if chosen[k] == name], outside)
            layout.add_partition(name, _kind(nodes, self.given), reason, len(units))
        return layout.finish(tuple(map(layout.slot, graph.outputs)))

    def _passes(self, name: str, values: Sequence[Value]) -> bool:
        executor: Any = self.executors[name]
        return all(map(executor.passes, values))

    def _add_task(self, layout: _Layout, name: str, piece: Piece, after: tuple[int, ...]) -> TaskDef:
        executor = self.executors[name]
        covered = _inside(piece.nodes) if executor.fuses else piece.nodes
        self.in_hand = len(covered)
        work = executor.prepare(piece, self)
        self.done, self.in_hand = self.done + len(covered), 0
        self.report(0, 1)
        first = piece.nodes[0]
        label = f"{first.origin}: {first.op}" if len(piece.nodes) == 1 else f"{len(piece.nodes)} operations"
        description = f"{label}({_signature(piece.inputs)}) -> {_signature(piece.outputs)}"
        inputs = tuple(map(layout.slot, piece.inputs))
        outputs = tuple(map(layout.new_slot, piece.outputs))
        priority = max((c.priority for c in python_ops(piece.nodes) if c.priority is not None), default=None)
        layout.tasks.append(
            TaskDef(name, work, description, layout.index(covered), inputs, outputs, after, priority)
        )
        return layout.tasks[-1]

    def _reason(self, name: str, nodes: Sequence[Node], awaited: Sequence[Node]) -> str:
        compiled = CUDA if CUDA in self.executors else NATIVE
        if name == compiled:
            return f"follows {awaited[-1].origin}" if awaited else f"precedes work that is not {compiled}"
        if name == CollectiveExecutor.name:
            return "communicates with the other ranks"
        if name == PythonExecutor.name:
            return "Python functions and control edges"
        if self.options.executor == HOST and name != DeferredExecutor.name:
            return "native code is turned off"
        if name == DeferredExecutor.name:
            return "built on first sight of each rank and dtype"
        if name == ControlExecutor.name:
            return f"a subgraph is not wholly {compiled}"
        if not nodes:
            return "too small to be worth compiling"
        if isinstance(nodes[0].callee, Composite):
            return f"{nodes[0].origin} needs the values of its inputs"
        return f"no {compiled} form of {nodes[0].op}({_signature(nodes[0].inputs)})"


def _resident(graph: Graph, groups: Sequence[tuple[str, Sequence[int]]]) -> set[Value | None]:
    """What tasks on the GPU give, and nothing else reads."""
    made: set[Value | None] = set()
    read: set[Value | None] = set(graph.outputs)
    for name, members in groups:
        for node in map(graph.nodes.__getitem__, members):
            if name in ON_GPU:
                made.update(node.outputs)
            else:
                read.update(node.inputs)
    return made - read


def _cut(nodes: Sequence[Node], crossing: set[object]) -> Piece:
    own = {value for node in nodes for value in node.outputs}
    used = (value for node in nodes for value in node.inputs if value is not None and value not in own)
    inputs = tuple(dict.fromkeys(value for value in used if not isinstance(value, Constant)))
    outputs = tuple(value for node in nodes for value in node.outputs if value in crossing)
    exports = tuple(symbol for node in nodes for symbol in node.binds if symbol in crossing)
    return Piece(tuple(nodes), inputs, outputs, exports)


class _Layout:
    """A plan in the making."""

    def __init__(self, graph: Graph) -> None:
        self.entry = Binding.of(graph)
        self.tasks: list[TaskDef] = []
        self.partitions: list[Partition] = []
        self.slots: list[Any] = []
        self.numbers: dict[Value | None, int] = {}
        self.origins: dict[Origin, int] = {}
        self.dependencies: dict[Origin, Dependency] = {}
        for parameter in graph.parameters:
            self.new_slot(parameter)

    def new_slot(self, value: Value | None) -> int:
        self.numbers[value] = len(self.slots)
        self.slots.append(None)
        return self.numbers[value]

    def slot(self, value: Value | None) -> int:
        if value not in self.numbers:
            number = self.new_slot(value)
            self.slots[number] = read_only(value.data) if isinstance(value, Constant) else None
        return self.numbers[value]

    def index(self, nodes: Iterable[Node]) -> tuple[int, ...]:
        found = set()
        for node in nodes:
            found.add(self.origins.setdefault(node.origin, len(self.origins)))
            known = self.dependencies.get(node.origin, Dependency.IN_SHAPE)
            self.dependencies[node.origin] = max(known, dependency(node))
        return tuple(sorted(found))

    def add_partition(self, executor: str, kind: Kind, reason: str, count: int) -> None:
        """Makes a partition of the last `count` tasks."""
        tasks = range(len(self.tasks) - count, len(self.tasks))
        nodes = sorted({node for task in tasks for node in self.tasks[task].nodes})
        self.partitions.append(Partition(executor, kind, reason, tuple(nodes), tuple(tasks)))

    def finish(self, results: tuple[int, ...]) -> Plan:
        nodes = tuple(NodeInfo(origin, self.dependencies[origin]) for origin in self.origins)
        return Plan(self.entry, nodes, tuple(self.tasks), tuple(self.partitions), tuple(self.slots), results)
