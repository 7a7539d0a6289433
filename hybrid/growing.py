"""Runs the steps of a stream on a plan that appends to its caches in place.

Each cache is a view of the start of a store, which doubles when it is full. A step that this plan
cannot take goes the ordinary way, and the next one moves its results into new stores.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from attrs import define

from executors.budget import Blame, Budget
from executors.protocol import Run
from graph import dims
from graph.errors import GuardFailure
from graph.growth import Growth
from graph.types import Array, TensorType
from hybrid.executor import HybridModelExecutor, enter
from hybrid.handover import hand_over
from hybrid.model import HybridModel, Variant
from hybrid.scheduler import Scheduler

MIN_CAPACITY = 16


@define(eq=False)
class Grower:
    """Serves every stream of one network that carries these pairs. It compiles on the first step."""

    pairs: tuple[tuple[str, str], ...]
    built: tuple[HybridModel, Scheduler] | None = None

    @classmethod
    def of(cls, model: HybridModel, pairs: Sequence[tuple[str, str]]) -> Grower | None:
        """None unless some output is longer than its input along just one axis."""
        types = dict(zip(model.arguments, model.plan.entry.types, strict=False))

        def extends(output: str, name: str) -> bool:
            new, old = model.outputs[output], types.get(name)
            if not isinstance(new, TensorType) or not isinstance(old, TensorType):
                return False
            gains = [a - b for a, b in zip(new.shape, old.shape, strict=True) if a != b]
            return len(gains) == 1 and dims.proves(dims.at_least(gains[0], 0))

        growing = tuple(pair for pair in pairs if extends(*pair))
        return cls(growing) if growing and not model.variables and model.options.place.type == "cpu" else None

    def _build(self, network: HybridModelExecutor) -> tuple[HybridModel, Scheduler]:
        with network._building:
            if self.built is None:
                self.built = network._compile(Variant(grown=self.pairs))
            return self.built

    async def step(
        self, network: HybridModelExecutor, stores: dict[str, Array], feeds: dict[str, Any], run: Run
    ) -> dict[str, Any]:
        """Gives all the outputs, of which those that grew are views of `stores`."""
        if not run.blocking:
            await run.pause()
        run.key = network._next_key()
        caches = {name: feeds[name] for _, name in self.pairs}
        request = await network._convert(feeds, run, caches)
        if len(request) == len(network.model.arguments):
            try:
                return await self._grow(network, stores, request, run)
            except GuardFailure:
                pass
        return await network._run_checked(feeds, run, run.key, slice(None))

    async def _grow(
        self, network: HybridModelExecutor, stores: dict[str, Array], request: dict[str, Any], run: Run
    ) -> dict[str, Any]:
        sizes = enter(network.model.plan.entry, list(request.values()), request)
        model, scheduler = self.built or await run.offload(partial(self._build, network), abandon=True)
        lengths = {length: dims.evaluate(length, sizes) for length in {g.length for g in model.growths}}
        if not all(_has_room(stores.get(g.input), request[g.input], g, lengths) for g in model.growths):
            caches = [request[growth.input] for growth in model.growths]
            budget = Budget(scheduler.max_run_bytes)
            stores.update(
                await run.compute(partial(_new_stores, model.growths, caches, lengths, budget), caches)
            )
        for growth in model.growths:
            sizes[growth.capacity] = stores[growth.input].shape[growth.axis]
        arguments = [stores.get(name, value) for name, value in request.items()]
        results = await hand_over(scheduler, await scheduler.run(arguments, sizes, run), run)
        outputs = dict(zip(model.outputs, results, strict=True))
        for growth in model.growths:
            outputs[growth.output] = _start_of(stores[growth.input], growth.axis, lengths[growth.length])
        return outputs


def _start_of(store: Array, axis: int, length: int) -> Array:
    return store[*(slice(None),) * axis, :length]


def _has_room(store: Array | None, cache: Array, growth: Growth, lengths: Mapping[Any, int]) -> bool:
    return store is not None and cache.base is store and store.shape[growth.axis] >= lengths[growth.length]


def _new_stores(
    growths: Sequence[Growth], caches: Sequence[Array], lengths: Mapping[Any, int], budget: Budget
) -> dict[str, Array]:
    stores = {}
    for growth, cache in zip(growths, caches, strict=True):
        shape = list(cache.shape)
        shape[growth.axis] = max(2 * lengths[growth.length], MIN_CAPACITY)
        with Blame(f"the cache {growth.input!r}"):
            budget.admit(math.prod(shape) * cache.itemsize)
            stores[growth.input] = store = np.zeros(shape, cache.dtype)  # a view's `base` shows it all
        budget.watch([store])
        _start_of(store, growth.axis, cache.shape[growth.axis])[...] = cache
    return stores
