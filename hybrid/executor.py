"""Runs a `HybridModel`: checks each request, picks a plan whose guards hold, and schedules it.

Most models are one native region, which checks its own arguments. A request goes straight to it, and
meets the checks in Python only if the region declines.
"""

from __future__ import annotations

import asyncio
import secrets
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import count, islice
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from attrs import evolve

from executors.protocol import Binding, Run, derive_key
from graph.dims import Symbol
from graph.errors import GuardFailure, HybridError, NodeError, OptionError, SizeMismatchError
from graph.types import type_of
from hybrid.builder import HybridModelBuilder
from hybrid.inputs import convert_request, fits, symbolic_types
from hybrid.model import HybridModel, Variant
from hybrid.options import Options
from hybrid.partition import NATIVE
from hybrid.scheduler import PlanLinker, Scheduler, complete
from hybrid.variables import Variables

# Each set of overridden defaults has plans of its own, so their number needs a bound.
MAX_VARIANTS = 16


class _Direct(NamedTuple):
    """The way into a model that is one native region."""

    arity: int
    pick: Callable[[Any], tuple[Any, ...]]
    region: Any
    names: tuple[str, ...]


def _picker(names: Sequence[str]) -> Callable[[Any], tuple[Any, ...]]:
    if len(names) > 1:
        return itemgetter(*names)
    if names:
        (name,) = names
        return lambda feeds: (feeds[name],)
    return lambda feeds: ()


def _owned(value: Any) -> Any:
    if isinstance(value, list):
        return [_owned(item) for item in value]
    if isinstance(value, dict):  # an item of ZipMap's result
        return dict(value)
    return value if value is None else np.array(value, order="C")


class HybridModelExecutor:
    """Serves any number of runs at once, from any threads and event loops.

    It takes `threads` and `seed`, which otherwise are those that the model was built with.
    """

    def __init__(self, model: HybridModel, **options: Any) -> None:
        given = Options.parse(options)
        if extra := options.keys() - {"threads", "seed"}:
            raise OptionError(f"{', '.join(sorted(extra))} must be given when the model is built")
        self.model = model
        self._options = evolve(model.options, **{name: getattr(given, name) for name in options})
        self._linker = PlanLinker(self._options, model.source)
        self._schedulers = {model.variant: self._linker.link(model.plan)}
        self._entries = {model.variant: model.plan.entry}
        self._building = threading.Lock()
        self._variables = Variables(model.variables)
        self._inputs = dict(model.inputs)
        self._runs = count()
        self._closed = False
        specs = [*(model.inputs[name] for name in model.arguments), *(s.input for s in model.variables)]
        self._named_types = symbolic_types(specs, trust_names=True)
        self._direct = self._find_direct()

    def _find_direct(self) -> _Direct | None:
        model, plan = self.model, self.model.plan
        if model.variables or not plan.is_one_region:
            return None
        task: Any = self._schedulers[model.variant].tasks[0]
        if not task.is_bare:
            return None
        return _Direct(len(model.arguments), _picker(model.arguments), task.region, tuple(model.outputs))

    def run_sync(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """Runs a request and blocks until it is done. It also works under a running event loop."""
        failed_guard = False
        if (direct := self._direct) is not None:
            arity, pick, region, names = direct
            try:
                if len(feeds) == arity and (outputs := region.run_sync(pick(feeds))) is not None:
                    return dict(zip(names, outputs))  # noqa: B905  # the keyword costs as much as the rest
            except GuardFailure:
                failed_guard = True
            except (LookupError, TypeError, SizeMismatchError):
                pass  # the checked path explains it
        return complete(self._run_checked(feeds, Run(blocking=True), failed_guard))

    async def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """Runs a request without blocking the event loop. It always yields to the loop at least once."""
        await asyncio.sleep(0)
        failed_guard = False
        if (direct := self._direct) is not None:
            arity, pick, region, names = direct
            try:
                if len(feeds) == arity and (outputs := await region.run(pick(feeds))) is not None:
                    return dict(zip(names, outputs))  # noqa: B905
            except GuardFailure:
                failed_guard = True
            except (LookupError, TypeError, SizeMismatchError):
                pass
        run = Run(blocking=False)
        run.start_slice()
        return await self._run_checked(feeds, run, failed_guard)

    async def _run_checked(self, feeds: Mapping[str, Any], run: Run, failed_guard: bool) -> dict[str, Any]:
        if self._closed:
            raise HybridError("the network is closed")
        model, variables = self.model, self._variables
        request = convert_request(self._inputs, feeds)
        if not model.variables:
            results = await self._run_request(request, (), run, skip=int(failed_guard))
            return dict(zip(model.outputs, results, strict=True))
        async with variables.turn(run.blocking):
            results = await self._run_request(request, variables.values, run)
            variables.commit(results[len(model.outputs) :])
        return dict(zip(model.outputs, results, strict=False))

    async def _run_request(
        self, request: dict[str, Any], state: Sequence[Any], run: Run, skip: int = 0
    ) -> list[Any]:
        if self.model.draws:
            seed = self._options.seed
            run.key = secrets.randbits(64) if seed is None else derive_key(seed, next(self._runs))
        arguments = [*request.values(), *state]
        for variant in islice(self._variants(request, state), skip, None):
            try:
                entry = self._entries.get(variant) or await run.offload(
                    partial(self._lower, variant), abandon=True
                )
                sizes = _enter(entry, arguments, request)
                scheduler = self._schedulers.get(variant) or await run.offload(
                    partial(self._build, variant), abandon=True
                )
                results = await scheduler.run(arguments, sizes, run)
            except GuardFailure:
                continue
            if scheduler.plan.is_one_region:
                return results
            return await run.compute(partial(_hand_over, scheduler, results), results)
        raise NodeError("a guard failed in a plan that assumes nothing")

    def _variants(self, request: dict[str, Any], state: Sequence[Any]) -> Iterator[Variant]:
        """The plans to try, from the fastest to the most general."""
        model = self.model
        if len(request) == len(model.arguments):
            first = model.variant
        else:
            first = Variant(overridden=tuple(name for name in request if model.inputs[name].has_default))
        yield first
        if not fits(self._named_types, [*(request[name] for name in model.arguments), *state]):
            yield evolve(first, trust_names=False)
        yield evolve(first, trust_names=False, optimistic=False)

    def _lower(self, variant: Variant) -> Binding:
        """Only the entry of a plan, so that a request which no plan can take costs no compile."""
        with self._building:
            if variant not in self._entries:
                builder = HybridModelBuilder.of(self.model.source.graph(), self._options, variant)
                entry = Binding.of(builder.lower())
                if len(self._entries) >= MAX_VARIANTS:
                    oldest = next(key for key in self._entries if key != self.model.variant)
                    del self._entries[oldest]
                    self._schedulers.pop(oldest, None)
                self._entries[variant] = entry
            return self._entries[variant]

    def _build(self, variant: Variant) -> Scheduler:
        with self._building:
            if variant not in self._schedulers:
                self._schedulers[variant] = self._linker.link(
                    self.model.source.build(self._options, variant).plan
                )
            return self._schedulers[variant]

    def close(self) -> None:
        """Refuses new runs and frees scratch memory. Runs in flight finish."""
        self._closed, self._direct = True, None
        for scheduler in list(self._schedulers.values()):
            scheduler.close()


def _enter(entry: Binding, arguments: Sequence[Any], request: Mapping[str, Any]) -> dict[Symbol, int]:
    """The sizes that the arguments bind, if they pass the plan's guards and checks."""
    if not fits(entry.types, arguments):
        raise GuardFailure
    sizes: dict[Symbol, int] = {}
    try:
        entry.apply(arguments, sizes)
    except NodeError as error:
        given = ", ".join(f"{name!r} is {type_of(data)}" for name, data in request.items())
        raise SizeMismatchError(f"{error}; input {given}") from None
    return sizes


def _hand_over(scheduler: Scheduler, results: Sequence[Any]) -> list[Any]:
    """Copies each result that may share memory with an input, a constant or another result."""
    fresh = {slot for task in scheduler.plan.tasks if task.executor == NATIVE for slot in task.outputs}
    owned = []
    for slot, value in zip(scheduler.plan.results, results, strict=True):
        owned.append(value if slot in fresh else _owned(value))
        fresh.discard(slot)
    return owned
