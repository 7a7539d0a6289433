"""Lets a NumPy kernel or an expansion ask for memory that the types of its operands and results do not foretell."""

from collections.abc import Callable
from contextvars import ContextVar

# Whoever runs kernels within a limit sets a function that raises MemoryError. A build's raises `TooMuch`.
ADMIT: ContextVar[Callable[[int], None]] = ContextVar("admit", default=lambda size: None)
ARRAY_OBJECT = 256  # bytes for an array in a list, with what handling it takes, however few its elements


def admit(size: int) -> None:
    ADMIT.get()(size)
