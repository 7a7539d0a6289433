"""From IR to object code, and from object code to addresses in this process."""

import ctypes.util
import mmap
import os
import re
import sys
import threading
from collections.abc import Iterable, Mapping
from functools import cache, lru_cache
from itertools import count
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from executors.native.llvm.function import Module
from executors.native.target import Target, host

LIBRARIES_PER_LINKER = 32

_serial = count()
_lock = threading.RLock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@cache
def _machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    family = llvm.Target.from_triple(target.triple)
    return family.create_target_machine(target.cpu, target.features, opt=2, reloc="pic", codemodel="small")


def compile_module(module: Module, *, assembly: bool = False, optimize: bool = False) -> bytes:
    """Code that is explicit about vectors and loops needs only its variables put in registers.

    `optimize` is for code that is not, and runs LLVM's whole pipeline.
    """
    with _lock, llvm.create_context() as context, llvm.parse_assembly(module.text(), context) as parsed:
        machine = _machine(module.target)
        parsed.triple, parsed.data_layout = module.target.triple, str(machine.target_data)
        parsed.verify()
        with (
            llvm.create_pipeline_tuning_options() as tuning,
            llvm.create_pass_builder(machine, tuning) as builder,
        ):
            with llvm.create_new_module_pass_manager() as passes:
                passes.add_sroa_pass()
                passes.add_simplify_cfg_pass()
                passes.add_aggressive_dce_pass()
                passes.run(parsed, builder)
            if optimize:
                with builder.getModulePassManager() as passes:
                    passes.run(parsed, builder)
        return bytes(machine.emit_assembly(parsed).encode() if assembly else machine.emit_object(parsed))


@lru_cache(maxsize=1)
def _linker(generation: int) -> Any:
    """A linker keeps some memory for every library that it has had. It ends with the last of them."""
    ctypes.CDLL(
        "libm.so.6" if "linux" in host().triple else ctypes.util.find_library("m"), ctypes.RTLD_GLOBAL
    )
    llvm.initialize_native_target()  # and no other, which would cost a cached load 10 MB
    llvm.initialize_native_asmprinter()
    # JITLink keeps a library in one piece. The default maps each section apart, and aborts if two lie 2 GiB apart.
    return llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)


def link(objects: Iterable[bytes], exports: Iterable[str], imports: Mapping[str, int] | None = None) -> Any:
    """A mapping from each export to its address. The code is freed with it."""
    builder = llvm.JITLibraryBuilder().add_current_process()
    for code in objects:
        builder.add_object_img(code)
    for name in exports:
        builder.export_symbol(name)
    for name, address in (imports or {}).items():
        builder.import_symbol(name, address)
    with _lock:
        number = next(_serial)
        linker = _linker(number // LIBRARIES_PER_LINKER)
        library = builder.link(linker, f"hybrid{number}")
        library.linker = linker
        if not _machine.cache_info().currsize and sys.platform == "linux":
            _unmap_compiler()
        return library


@cache
def _compiler_pages() -> list[tuple[int, int]]:
    found = re.findall(rb"(?m)^(\w+)-(\w+) r-xp .*/libllvmlite\.so$", Path("/proc/self/maps").read_bytes())
    return [(int(start, 16), int(end, 16)) for start, end in found]


def _unmap_compiler() -> None:
    """Linking maps 24 MB of LLVM's code, which a process that compiles nothing would count as its own for good."""
    for start, end in _compiler_pages():
        ctypes.pythonapi.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
