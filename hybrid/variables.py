"""The values that a network keeps between runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graph.errors import InputError, NodeError
from hybrid.model import State
from hybrid.turns import Turns


class Variables:
    def __init__(self, states: Sequence[State]) -> None:
        self.states = states
        self.values = [state.initial for state in states]
        self.turns = Turns()

    def commit(self, values: Sequence[Any]) -> None:
        """Stores all the values or, if one does not fit its variable, none."""
        try:
            self.values = [state.input.convert(v) for state, v in zip(self.states, values, strict=True)]
        except InputError as error:
            raise NodeError(f"cannot assign to a variable: {str(error).removeprefix('input ')}") from None
