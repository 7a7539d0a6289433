"""Streams: runs of one model in which some outputs of each step are inputs of the next."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from copy import copy, deepcopy
from functools import partial
from typing import Any, Self

from attrs import frozen

from executors.protocol import Run, read_only
from graph.errors import HybridError, InputError, OptionError
from graph.types import Array, TensorType
from hybrid.executor import HybridModelExecutor
from hybrid.growing import Grower
from hybrid.model import HybridModel
from hybrid.options import suggestion
from hybrid.turns import Turns


@frozen(eq=False)
class Carry:
    """What a stream and its forks have in common. It holds its own copy of each value."""

    pairs: tuple[tuple[str, str], ...]  # of an output and the input that it feeds
    initial: dict[str, Any]
    fixed: dict[str, Any]

    @classmethod
    def of(
        cls,
        model: HybridModel,
        carry: Mapping[str, str],
        initial: Mapping[str, Any],
        fixed: Mapping[str, Any] | None,
    ) -> Carry:
        fixed = {} if fixed is None else fixed
        if not all(isinstance(given, Mapping) for given in (carry, initial, fixed)):
            raise OptionError("carry, initial and fixed must be dicts")
        for label, names, known in (
            ("output", carry, model.outputs),
            ("input", [*carry.values(), *initial, *fixed], model.inputs),
        ):
            for name in names:
                if name not in known:
                    raise OptionError(f"there is no {label} {name!r}{suggestion(name, known)}")
        if sorted(carry.values()) != sorted(initial) or not initial.keys().isdisjoint(fixed):
            raise OptionError(
                f"each of the carried inputs {list(carry.values())} needs one output, one initial value and "
                f"no fixed value, but initial has {list(initial)} and fixed has {list(fixed)}"
            )
        for output, name in carry.items():
            given, wanted = model.outputs[output], model.inputs[name].type
            kinds = {(t.dtype, len(t.shape)) for t in (given, wanted) if isinstance(t, TensorType)}
            if len(kinds) > 1:
                raise OptionError(f"output {output!r} is {given}, but input {name!r} is {wanted}")

        def kept(values: Mapping[str, Any]) -> dict[str, Any]:
            return {name: deepcopy(model.inputs[name].convert(value)) for name, value in values.items()}

        return cls(tuple(carry.items()), kept(initial), kept(fixed))

    def request(self, feeds: Mapping[str, Any], state: dict[str, Any]) -> dict[str, Any]:
        if type(feeds) is not dict and not isinstance(feeds, Mapping):
            raise InputError(f"a request is a dict, not {type(feeds).__name__}")
        request = {**feeds, **self.fixed, **state}
        if len(request) < len(feeds) + len(self.fixed) + len(state):
            taken = [name for name in feeds if name in state or name in self.fixed]
            raise InputError(f"the stream supplies {taken} itself")
        return request


class Stream:
    """Steps run in the order of their calls. One that fails or is cancelled leaves the state as it was."""

    def __init__(self, carry: Carry, run: Callable[[dict[str, Any]], Awaitable[dict[str, Any]]]) -> None:
        self._carry, self._run = carry, run
        self._restart(carry.initial)

    def _restart(self, state: dict[str, Any]) -> None:
        """No element of a state is ever written again, so streams can share one."""
        self._state, self._turns = state, Turns()
        self._stores: dict[str, Array] = {}

    @property
    def state(self) -> dict[str, Any]:
        """The carried inputs after the last step. Later steps do not change these read-only arrays."""
        return {name: read_only(value) for name, value in self._state.items()}

    def reset(self) -> None:
        """Goes back to the initial state."""
        if self._turns.is_busy:
            raise HybridError("cannot reset a stream while a step is in flight")
        self._restart(self._carry.initial)

    def fork(self) -> Self:
        """An independent stream, which goes on from the last step that has finished."""
        other = copy(self)
        other._restart(self._state)
        return other

    async def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """Runs one step, and gives the outputs that are not carried."""
        turns = self._turns
        turn = turns.join(blocking=False)
        try:
            await turn.wait()
            return self._commit(await self._step(self._carry.request(feeds, self._state)))
        finally:
            turns.leave(turn)

    def _step(self, request: dict[str, Any]) -> Awaitable[dict[str, Any]]:
        return self._run(request)

    def _commit(self, outputs: dict[str, Any]) -> dict[str, Any]:
        self._state = {name: outputs.pop(output) for output, name in self._carry.pairs}
        return outputs


class NetworkStream(Stream):
    """A stream that has the network to itself for each step, so that its caches can grow in place."""

    def __init__(self, carry: Carry, network: HybridModelExecutor, grower: Grower | None) -> None:
        super().__init__(carry, network.run)
        self._network, self._grower = network, grower

    def _step(self, request: dict[str, Any]) -> Awaitable[dict[str, Any]]:
        if self._grower is None:
            return self._run(request)
        step = partial(self._grower.step, self._network, self._stores, request)
        if (team := self._network._team) is not None:
            step = partial(team.span, work=step)
        return self._network._flights.fly(step, Run(blocking=False))

    def run_sync(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """As `run`, but blocks until the step is done."""
        network, turns = self._network, self._turns
        turn = turns.join(blocking=True)
        try:
            turn.block()
            request = self._carry.request(feeds, self._state)
            if self._grower is None:
                return self._commit(network.run_sync(request))
            with network._flights.blocking() as flight:
                return self._commit(
                    network._block(partial(self._grower.step, network, self._stores, request), flight)
                )
        finally:
            turns.leave(turn)
