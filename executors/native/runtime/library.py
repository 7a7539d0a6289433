"""Compiles the runtime library."""

from functools import cache

from executors.native.llvm.function import Module
from executors.native.llvm.jit import compile_module
from executors.native.runtime import entry, outputs
from executors.native.runtime.words import ROUTINES
from executors.native.target import Target

__all__ = ["entry", "outputs", "runtime_library"]


@cache
def runtime_library(target: Target) -> tuple[bytes, tuple[str, ...]]:
    """The object code, and the names that it exports."""
    module = Module(target)
    for define in ROUTINES:
        define(module)
    return compile_module(module), tuple(define.__name__ for define in ROUTINES)
