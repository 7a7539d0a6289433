"""Runs a `HybridModel`: checks each request, picks a plan whose guards hold, and schedules it.

Most models are one native region, which checks its own arguments. A request goes straight to it, and
meets the checks in Python only if the region declines. Even then it needs no scheduler.
"""

from __future__ import annotations

import os
import random
import threading
from collections.abc import Callable, Container, Coroutine, Iterator, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import count, islice
from operator import itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from attrs import evolve

from executors import threads
from executors.protocol import Binding, Run, derive_key
from executors.python import is_async
from graph.dims import Symbol
from graph.errors import GuardFailure, NodeError, OptionError, SizeMismatchError
from graph.types import UINT64, type_of
from hybrid.embedding import Embedding
from hybrid.flights import Flight, Flights
from hybrid.handover import hand_over
from hybrid.inputs import conversion_cost, convert_request, fits, symbolic_types
from hybrid.log import logger
from hybrid.model import HybridModel, Variant
from hybrid.options import Options
from hybrid.scheduler import PlanLinker, Scheduler, complete
from hybrid.targets import Targets
from hybrid.variables import Variables

if TYPE_CHECKING:
    from hybrid.gpu import GpuBorder
    from hybrid.team import Team

# Each set of overridden defaults has plans of its own, so their number needs a bound.
MAX_VARIANTS = 16
RUN_OPTIONS = frozenset(("threads", "seed", "enable_single_stream", "max_run_bytes"))

_entropy = random.Random()
os.register_at_fork(after_in_child=_entropy.seed)


class _Direct(NamedTuple):
    """The way into a model that is one native region."""

    arity: int
    pick: Callable[[Any], tuple[Any, ...]]
    region: Any
    names: tuple[str, ...]


def picker(names: Sequence[str]) -> Callable[[Any], tuple[Any, ...]]:
    if len(names) > 1:
        return itemgetter(*names)
    if names:
        (name,) = names
        return lambda feeds: (feeds[name],)
    return lambda feeds: ()


class HybridModelExecutor:
    """Serves any number of runs at once, from any threads and event loops.

    It takes the `RUN_OPTIONS`, which otherwise are as the model was built, and the settings of `Embedding`.
    """

    def __init__(self, model: HybridModel, **options: Any) -> None:
        embedding, options = Embedding.split(options)
        given = Options.parse(options)
        if extra := options.keys() - RUN_OPTIONS:
            raise OptionError(f"{', '.join(sorted(extra))} must be given when the model is built")
        self.model = model
        self._options = evolve(model.options, **{name: getattr(given, name) for name in options})
        self._options = evolve(self._options, threads=embedding.threads(self._options))
        embedding.warn_of_unknown_names(model)
        self._embedding, self._passage = embedding, embedding.passage(self._options)
        self._linker = PlanLinker(self._options, model.source, resources=embedding.resources(self._options))
        self._gpu = _gpu_border(model, embedding, self._linker)
        self._schedulers = {model.variant: self._linker.link(model.plan)}
        self._entries = {model.variant: model.plan.entry}
        self._building = threading.Lock()
        self._variables = Variables(model.variables)
        self._inputs = dict(model.inputs)
        self._runs = count()
        self._team = _team(self._options) if model.communicates else None
        self._flights = Flights(
            "the network", partial(_free, self._linker, self._team), self._linker.ledger.abort
        )
        self._draws = model.draws
        self._needs_loop = any(is_async(call.function) for _, call in self._options.ops)
        specs = [*(model.inputs[name] for name in model.arguments), *(s.input for s in model.variables)]
        self._named_types = symbolic_types(specs, trust_names=True)
        self._whole = self._find_direct()
        self._direct = self._whole if self._passage is None else None

    def _find_direct(self) -> _Direct | None:
        model, plan = self.model, self.model.plan
        if model.variables or not plan.is_one_region:
            return None
        task: Any = self._schedulers[model.variant].tasks[0]
        if not task.is_bare:
            return None
        return _Direct(len(model.arguments), picker(model.arguments), task.region, tuple(model.outputs))

    def _next_key(self) -> int:
        seed = self._options.seed
        return _entropy.getrandbits(64) if seed is None else derive_key(seed, next(self._runs))

    def run_sync(self, feeds: Mapping[str, Any], out: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Runs a request and blocks until it is done. It also works under a running event loop."""
        flight = self._flights.enter()
        try:
            key, skip = self._next_key() if self._draws else None, 0
            if (direct := self._direct) is not None and out is None:
                arity, pick, region, names = direct
                try:
                    arrays = pick(feeds) if key is None else (*pick(feeds), _region_key(key))
                    if len(feeds) == arity and (outputs := region.run_sync(arrays)) is not None:
                        return dict(zip(names, outputs))  # noqa: B905  # the keyword costs as much as the rest
                except GuardFailure:
                    skip = 1
                except (LookupError, TypeError, SizeMismatchError):
                    pass  # the checked path explains it
            if self._gpu is not None:
                feeds, out = self._gpu.adopt(feeds, out)
            checked = partial(self._run_checked, feeds, key=key, tries=slice(skip, None), out=out)
            return self._block(checked, flight)
        except BaseException:
            flight.failed = True
            raise
        finally:
            self._flights.leave(flight)

    def _block(
        self, work: Callable[[Run], Coroutine[Any, Any, dict[str, Any]]], flight: Flight
    ) -> dict[str, Any]:
        if self._team is not None:
            work = partial(self._team.span, work=work)
        if not self._needs_loop:
            return complete(work(Run(blocking=True)))
        for turns in (self._variables.turns, *(self._passage.queues if self._passage else ())):
            turns.require_unblocked()
        outputs: dict[str, Any] = threads.wait_for(
            partial(self._flights.fly, work, Run(blocking=False), flight)
        )
        return outputs

    async def run(self, feeds: Mapping[str, Any], out: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Runs a request without blocking the event loop. It always yields to the loop at least once.

        `out` has arrays for some of the outputs to be written in.
        """
        return await self._flights.fly(self._run if out is None else partial(self._run, out=out), feeds)

    def submit(
        self, feeds: Mapping[str, Any], out: Mapping[str, Any] | None = None
    ) -> Future[dict[str, Any]]:
        """Starts a request, from any thread. Cancelling the future stops the run."""
        request, targets = (dict(given) if isinstance(given, Mapping) else given for given in (feeds, out))
        if self._gpu is not None:
            request, targets = self._gpu.adopt(request, targets)
        flight = self._flights.reserve()
        work = partial(self._flights.fly, partial(self._run, out=targets), request, flight)
        return threads.submit(work, partial(self._flights.leave, flight))

    async def _run(
        self, feeds: Mapping[str, Any], plans: int | None = None, out: Any = None
    ) -> dict[str, Any]:
        """`plans` limits how many to try."""
        key, skip = self._next_key() if self._draws else None, 0
        if (direct := self._direct) is not None and out is None:
            arity, pick, region, names = direct
            try:
                arrays = pick(feeds) if key is None else (*pick(feeds), _region_key(key))
                crowd = len(self._flights.active)
                if len(feeds) == arity and (outputs := await region.run(arrays, True, crowd)) is not None:
                    return dict(zip(names, outputs))  # noqa: B905
            except GuardFailure:
                skip = 1
            except (LookupError, TypeError, SizeMismatchError):
                pass
        if self._gpu is not None:
            feeds, out = self._gpu.adopt(feeds, out)
        run = Run(blocking=False)
        if self._team is not None:
            work = partial(self._run_checked, feeds, key=key, tries=slice(plans), out=out)
            return await self._team.span(run, work)
        await run.pause()
        return await self._run_checked(feeds, run, key, slice(skip, plans), out)

    async def _convert(self, feeds: Mapping[str, Any], run: Run, kept: Container[str] = ()) -> dict[str, Any]:
        cost = 0 if run.blocking else conversion_cost(self._inputs, feeds, kept)
        return await run.compute(partial(convert_request, self._inputs, feeds, kept), (), cost)

    async def _run_checked(
        self, feeds: Mapping[str, Any], run: Run, key: int | None, tries: slice, out: Any = None
    ) -> dict[str, Any]:
        run.key, targets = key or 0, None if out is None else Targets.of(self.model.outputs, out)
        if self._passage is None:
            if targets is not None and self._direct is not None and _holds_only_arrays(feeds):
                results, tries = await self._run_region(self._direct, feeds, run, tries, targets)
                if results is not None:
                    return dict(zip(targets.names, results, strict=True))
            return await self._run_with_state(feeds, run, tries, targets)
        async with self._passage.turn(run):
            return await self._run_with_state(feeds, run, tries, targets)

    async def _run_with_state(
        self, feeds: Mapping[str, Any], run: Run, tries: slice, targets: Targets | None
    ) -> dict[str, Any]:
        model, variables = self.model, self._variables
        kept = () if self._gpu is None else self._gpu.begin(feeds, run)
        if not model.variables:
            results = await self._run_request(await self._convert(feeds, run, kept), (), run, tries, targets)
            return dict(zip(model.outputs, results, strict=True))
        turn = variables.turns.join(run.blocking)
        try:
            request = await self._convert(feeds, run, kept)
            await turn.wait()
            results = await self._run_request(request, variables.values, run, tries, targets)
            if run.session is not None:  # the variables change on every rank or on none
                await run.session.end()
            variables.commit(results[len(model.outputs) :])
        finally:
            variables.turns.leave(turn)
        return dict(zip(model.outputs, results, strict=False))

    async def _run_request(
        self, request: dict[str, Any], state: Sequence[Any], run: Run, tries: slice, targets: Targets | None
    ) -> list[Any]:
        if self._passage is not None:
            self._passage.start(request)
        results = None
        if self._whole is not None:
            results, tries = await self._run_region(self._whole, request, run, tries, targets)
        if results is None:
            results = await self._run_plans(request, state, run, tries, targets)
        if self._passage is not None:
            self._passage.finish(dict(zip(self.model.outputs, results, strict=False)))
        return results

    async def _run_region(
        self, direct: _Direct, feeds: Mapping[str, Any], run: Run, tries: slice, targets: Targets | None
    ) -> tuple[list[Any] | None, slice]:
        """The results, unless the region declines these arrays, and the plans that are left to try."""
        if tries.start or len(feeds) != direct.arity:
            return None, tries
        try:
            given = direct.pick(feeds)
            arrays = (*given, _region_key(run.key)) if self._draws else given
            if targets is not None:
                arrays = (*arrays, targets.apart_from(given))
            outputs = direct.region.run_sync(arrays) if run.blocking else await direct.region.run(arrays)
        except GuardFailure:
            return None, slice(1, tries.stop)
        except (LookupError, SizeMismatchError):
            return None, tries
        if outputs is None:
            return None, tries
        return list(outputs) if targets is None else await targets.fill(list(outputs), run), tries

    async def _run_plans(
        self, request: dict[str, Any], state: Sequence[Any], run: Run, tries: slice, targets: Targets | None
    ) -> list[Any]:
        arguments = [*request.values(), *state]
        for variant in islice(self._variants(request, state), tries.start, tries.stop):
            try:
                entry = self._entries.get(variant) or await run.offload(
                    partial(self._lower, variant), abandon=True
                )
                sizes = enter(entry, arguments, request)
                scheduler = self._schedulers.get(variant) or await run.offload(
                    partial(self._build, variant), abandon=True
                )
                if self._gpu is not None:
                    arguments = await self._gpu.enter(scheduler, arguments, run)
                elif targets is not None:
                    run.targets = targets.for_tasks(scheduler, arguments)
                results = await hand_over(scheduler, await scheduler.run(arguments, sizes, run), run)
            except GuardFailure:
                continue
            if targets is not None:
                results = await targets.fill(results, run)
            if self._gpu is not None:
                results = await self._gpu.leave(results, run)
            return results
        raise NodeError("a guard failed in the last plan")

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
        from hybrid.builder import HybridModelBuilder  # a cached load needs no compiler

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
                self._schedulers[variant] = self._compile(variant)[1]
            return self._schedulers[variant]

    def _compile(self, variant: Variant) -> tuple[HybridModel, Scheduler]:
        logger.warning("%r: a request waits for another plan, %s", self.model.name, variant)
        model = self.model.source.build(self._options, variant)
        self._linker.ledger.compiles += 1
        return model, self._linker.link(model.plan)

    def close(self) -> None:
        """Refuses new runs, and frees scratch memory once those in flight have finished."""
        self._flights.close()

    async def aclose(self) -> None:
        """Closes, and waits for the runs in flight. If it is cancelled, it cancels them."""
        await self._flights.aclose()


def _gpu_border(model: HybridModel, embedding: Embedding, linker: PlanLinker) -> GpuBorder | None:
    if (gpu := getattr(linker.resources, "gpu", None)) is None:
        return None
    from hybrid.gpu import GpuBorder

    return GpuBorder(gpu, model, embedding.device_outputs)


def _team(options: Options) -> Team:
    from hybrid.team import Team  # few models need it

    return Team(options)


def _free(linker: PlanLinker, team: Team | None) -> None:
    if team is not None:
        team.close()
    for scheduler in linker.ledger.linked():
        scheduler.close()
    if linker.resources is not None:
        linker.resources.release()


def _holds_only_arrays(feeds: Any) -> bool:
    return type(feeds) is dict and {np.ndarray}.issuperset(map(type, feeds.values()))


def _region_key(key: int) -> Any:
    """What `TaskContext.random_key` gives the only task of a plan."""
    return np.array(derive_key(key, 0), UINT64)


def enter(entry: Binding, arguments: Sequence[Any], request: Mapping[str, Any]) -> dict[Symbol, int]:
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
