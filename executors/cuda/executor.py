"""Puts the GPU behind the node-executor protocol: whole regions, and single nodes through CuPy's arrays.

A task takes each input from wherever it lies, and gives to the host those outputs that the plan or the
run wants there. Under asyncio it runs on a thread, which sleeps until the GPU has finished.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from attrs import evolve, frozen

from executors.cuda.program import Program
from executors.host import HostExecutor, Kernel
from executors.native.program import Switches
from executors.protocol import Linker, Piece, Planner, Task, TaskContext, Work
from graph import dims
from graph.dims import Dim, Symbol
from graph.errors import NodeError, OptionError
from graph.ir import Node, Origin, Value
from graph.registry import KERNEL_ERRORS, Primitive
from graph.tracer import FORCE_INFERENCE, run_kernel
from graph.types import TensorType, plain

if TYPE_CHECKING:
    from executors.cuda.device import Gpu
    from executors.cuda.memory import GpuResources
    from executors.cuda.region import Region

DTYPES = frozenset(map(np.dtype, "?bBhHiIqQefd"))
# The primitives without a generated form whose NumPy definitions CuPy can run as they stand.
ARRAY_PRIMITIVES = ("compress", "top", "determinant", "fourier")


def can_reside(value: Value | None) -> bool:
    return value is not None and isinstance(value.type, TensorType) and value.type.dtype in DTYPES


@frozen
class Border:
    """Which inputs come from the host, and which outputs go there, unless the request says otherwise."""

    from_host: tuple[bool, ...]
    to_host: tuple[bool, ...]

    @classmethod
    def of(cls, piece: Piece) -> Border:
        return cls(*(tuple(v not in piece.resident for v in side) for side in (piece.inputs, piece.outputs)))

    def wanted(self, task: Task, context: TaskContext) -> tuple[bool, ...]:
        return (context.run.to_host or {}).get(task, self.to_host)


@frozen(eq=False)
class GpuWork(Work):
    border: Border

    @property
    def copies(self) -> tuple[int, int]:
        return sum(self.border.from_host), sum(self.border.to_host)


class CudaExecutor:
    """`rounds` says of a node whether its products may use TF32."""

    name = "cuda"
    fuses = True

    def __init__(self, *, fuse: bool, reuse_memory: bool, rounds: Callable[[Origin], bool]) -> None:
        self.switches, self.rounds = Switches(fuse, reuse_memory), rounds

    def accepts(self, node: Node) -> bool:
        from executors.cuda.lowering import can_lower

        return can_lower(node)

    passes = staticmethod(can_reside)

    def prepare(self, piece: Piece, planner: Planner) -> Work:
        from executors.cuda.compiler import compile_graph

        graph = evolve(piece.close(), lowered=True)
        for parameter in graph.parameters:
            parameter.type = plain(parameter.type)
        graph = evolve(graph, binds=tuple(sorted(graph.free_symbols, key=hash)))
        program = compile_graph(graph, self.switches, self.rounds, planner.report)
        return CudaRegion(Border.of(piece), program, piece.exports)


@frozen(eq=False)
class CudaRegion(GpuWork):
    program: Program
    exports: tuple[Symbol, ...]

    @property
    def kernels(self) -> tuple[str, ...]:
        return self.program.labels

    @property
    def blocks(self) -> tuple[tuple[Dim, ...], ...]:
        return self.program.blocks

    def link(self, linker: Linker) -> Task:
        from executors.cuda.region import Region

        resources: GpuResources = linker.resources
        try:
            return _RegionTask(self, Region(self.program, resources))
        except MemoryError:
            size = sum(data.nbytes for data in self.program.constants)
            raise OptionError(
                f"device 'cuda:{resources.gpu.number}' has no room for {size:,} bytes of weights"
            ) from None


@frozen(eq=False)
class _RegionTask(Task):
    work: CudaRegion
    region: Region

    async def run(self, context: TaskContext) -> Sequence[Any]:
        from executors.cuda.region import Request

        run, work = context.run, self.work
        key = context.random_key() if work.program.draws else 0
        to_host, stream = work.border.wanted(self, context), run.stream
        request = Request(
            context.inputs, context.sizes.copy(), to_host, stream, key, not run.blocking, run.budget
        )
        outputs = await run.offload(partial(self.region.run, request), interrupt=request.cancel)
        context.sizes.update((symbol, request.sizes[symbol]) for symbol in work.exports)
        return outputs

    def memory(self) -> tuple[int, int]:
        return self.region.loaded.nbytes if self.region.loaded else 0, 0

    def abort(self) -> None:
        self.region.is_aborted = True

    def close(self) -> None:
        self.region.loaded = None


class CupyExecutor:
    name = "cupy"
    fuses = False

    def accepts(self, node: Node) -> bool:
        suits = isinstance(node.callee, Primitive) and FORCE_INFERENCE not in node.attributes
        return suits and node.op in ARRAY_PRIMITIVES and all(map(can_reside, (*node.inputs, *node.outputs)))

    def prepare(self, piece: Piece, planner: Planner) -> Work:
        kernel = HostExecutor().prepare(piece, planner)
        assert isinstance(kernel, Kernel)
        return CupyKernel(Border.of(piece), kernel)


@frozen(eq=False)
class CupyKernel(GpuWork):
    kernel: Kernel

    def link(self, linker: Linker) -> Task:
        gpu = linker.resources.gpu
        return _CupyTask(self, gpu, gpu.with_arrays(self.kernel.op.kernel))


@frozen(eq=False)
class _CupyTask(Task):
    work: CupyKernel
    gpu: Gpu
    function: Callable[..., Any]

    async def run(self, context: TaskContext) -> Sequence[Any]:
        kernel, run = self.work.kernel, context.run
        attributes = {key: dims.evaluate(value, context.sizes) for key, value in kernel.attributes.items()}
        (to_host,), stream = self.work.border.wanted(self, context), run.stream
        try:
            result = await run.offload(partial(self._call, context.inputs, attributes, to_host, stream))
        except KERNEL_ERRORS as error:
            raise NodeError(f"{kernel.origin}: {error}") from error
        kernel.results.apply([result], context.sizes)
        return [result]

    def _call(self, inputs: Sequence[Any], attributes: dict[str, Any], to_host: bool, stream: Any) -> Any:
        """On the caller's stream, whose part of CuPy's pool the result comes from."""
        gpu = self.gpu
        with gpu.current(), stream:
            if all(array.size for array in inputs):
                result = gpu.dense(self.function(*map(gpu.upload, inputs), **attributes))
            else:  # where NumPy and CuPy differ most, and there is nothing to compute
                arrays = [a if isinstance(a, np.ndarray) else gpu.download(a) for a in inputs]
                result = gpu.upload(run_kernel(self.work.kernel.op, arrays, attributes)[0])
            gpu.settle(stream, sleeps=True)
            return gpu.download(result) if to_host else result
