"""The arrays that a caller gives a run for its outputs.

A native region writes straight into one that is dense and shares no memory with an input. Any other
is filled by a copy once the run has read all its inputs, so an output may replace an input.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from attrs import frozen

from executors.protocol import Run, Task
from graph.errors import InputError
from graph.types import Array, Type, type_of
from hybrid.inputs import UNREADABLE, as_array
from hybrid.options import suggestion
from hybrid.scheduler import Scheduler


@frozen(eq=False)
class Targets:
    names: tuple[str, ...]  # of all the outputs
    arrays: dict[int, Array]  # by the position of the output

    @classmethod
    def of(cls, outputs: Mapping[str, Type], given: Any) -> Targets:
        names = tuple(outputs)
        if not isinstance(given, Mapping):
            raise InputError(f"out is a dict with keys among {list(names)}, not {type(given).__name__}")
        arrays: dict[int, Array] = {}
        for name, value in given.items():
            if name not in outputs:
                raise InputError(
                    f"out: unknown output {name!r}{suggestion(name, names)}; the model gives {list(names)}"
                )
            array = _writable(name, value)
            for position, other in arrays.items():
                if np.shares_memory(array, other):
                    raise InputError(f"out: {names[position]!r} and {name!r} share memory")
            arrays[names.index(name)] = array
        return cls(names, arrays)

    def apart_from(self, read: Sequence[Array]) -> tuple[Array | None, ...]:
        """For each output, its target if that overlaps none of these arrays."""
        free: list[Array | None] = [None] * len(self.names)
        for position, array in self.arrays.items():
            for other in read:
                if np.may_share_memory(array, other):
                    break
            else:
                free[position] = array
        return tuple(free)

    def for_tasks(self, scheduler: Scheduler, arguments: Sequence[Any]) -> dict[Task, tuple[Any, ...]]:
        """What each task may write in place, as `Run.targets` holds it."""
        read = (a for value in arguments for a in (value if isinstance(value, list) else (value,)))
        free: dict[int, Array] = {}
        for position, array in enumerate(self.apart_from([a for a in read if a is not None])):
            if array is not None:
                free.setdefault(scheduler.plan.results[position], array)
        return {
            task: tuple(map(free.get, definition.outputs))
            for task, definition in zip(scheduler.tasks, scheduler.plan.tasks, strict=True)
            if not free.keys().isdisjoint(definition.outputs)
        }

    async def fill(self, results: list[Any], run: Run) -> list[Any]:
        """The results, with each target in the place of its own."""
        left = [(array, results[k], k) for k, array in self.arrays.items() if results[k] is not array]
        if not left:
            return results
        for array, result, position in left:
            if not isinstance(result, np.ndarray) or (array.dtype, array.shape) != (
                result.dtype,
                result.shape,
            ):
                found = "absent" if result is None else type_of(result)
                raise InputError(
                    f"out: {self.names[position]!r} is {type_of(array)}, but the output is {found}"
                )

        def copy() -> None:
            for array, result, _ in left:
                np.copyto(array, result)

        await run.compute(copy, (array for array, _, _ in left))
        return [self.arrays.get(position, result) for position, result in enumerate(results)]


def _writable(name: str, value: Any) -> Array:
    try:
        array = as_array(value)
    except UNREADABLE as error:
        raise InputError(f"out: {name!r} cannot be read as an array: {error}") from error
    if array is not value and array.base is None:
        raise InputError(
            f"out: {name!r} must be an array or export its memory, unlike {type(value).__name__}"
        )
    if not array.flags.writeable:
        raise InputError(f"out: {name!r} is read-only")
    return array
