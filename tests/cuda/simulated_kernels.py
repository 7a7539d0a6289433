"""Runs the IR of a GPU program on the CPU, one block at a time. It is a test double, and says nothing of speed.

The threads of a block are coroutines that take turns at each barrier, forward in one launch and backward in
the next, so that a missing barrier gives a wrong value. PTX goes to NVIDIA's assembler, which must accept it.
"""

import ctypes
import re
import subprocess
import tempfile
from functools import cache
from importlib.metadata import files
from types import SimpleNamespace

import numpy as np

from executors.cuda.code import assemble
from executors.cuda.program import MAX_THREADS
from executors.native.llvm.function import Function, Module
from executors.native.llvm.jit import compile_module, link
from executors.native.llvm.values import I32, I64, PTR
from executors.native.target import host

MARK = b"\n// IR: "
REGISTERS = ("tid.x", "tid.y", "ntid.x", "ntid.y", "ctaid.x")
TID_X, TID_Y, WIDTH, HEIGHT, BLOCK, CURRENT, ARRIVED, ENTRY, ARGUMENTS, BACKWARD = range(10)
CONTEXT, STACK = 8192, 1 << 16  # bytes for each thread
LINK, STACK_START, STACK_SIZE = 8, 16, 32  # offsets in glibc's ucontext_t

state = np.zeros(10, np.int64)
_contexts, _stacks = (np.empty((MAX_THREADS + 1) * size // 16, "c16") for size in (CONTEXT, STACK))


def assemble_with_ir(module):
    """The real PTX, with its IR in a comment, which then survives the compile cache."""
    return assemble(module) + MARK + module.text().encode().hex().encode() + b"\n"


@cache
def _assembler():
    return next(file.locate() for file in files("nvidia-cuda-nvcc-cu12") if file.name == "ptxas")


def run_assembler(ptx, architecture="sm_90"):
    with tempfile.NamedTemporaryFile(suffix=".ptx") as source:
        source.write(ptx.partition(MARK)[0])
        source.flush()
        command = [_assembler(), f"-arch={architecture}", "--warning-as-error", "-v", "-o", "/dev/null"]
        done = subprocess.run([*command, source.name], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stderr


def _word(f, index):
    return f.const(state.ctypes.data + 8 * index, PTR)


def _context(f, thread):
    return f.const(_contexts.ctypes.data, PTR).at(f.lift(thread) * CONTEXT)


@cache
def _scheduler():
    """`launch(blocks, has_barriers)` gives 1 if some threads of a block ended while others waited."""
    module = Module(host())

    f = Function(module, [I32])
    f.store(_word(f, ARRIVED), f.load(_word(f, ARRIVED)) + 1)
    f.call("swapcontext", _context(f, f.load(_word(f, CURRENT))), _context(f, MAX_THREADS), result=I32)
    module.add(f, "barrier")

    f = Function(module, [])
    f.call(f.load(_word(f, ENTRY), PTR), f.load(_word(f, ARGUMENTS), PTR))
    start = f.symbol(module.add(f, "start"))

    f = Function(module, [I64, I64], "i64")
    width = f.load(_word(f, WIDTH))
    count = width * f.load(_word(f, HEIGHT))

    def each_thread(body):
        with f.range(0, count) as turn:
            thread = f.load(_word(f, BACKWARD)).ne(0).select(count - 1 - turn, turn)
            for index, value in ((CURRENT, thread), (TID_X, thread % width), (TID_Y, thread // width)):
                f.store(_word(f, index), value)
            body(thread)

    def prepare(thread):
        context = _context(f, thread)
        f.call("getcontext", context, result=I32)
        f.store(context.at(LINK), _context(f, MAX_THREADS))
        f.store(context.at(STACK_START), f.const(_stacks.ctypes.data, PTR).at(thread * STACK))
        f.store(context.at(STACK_SIZE), STACK)
        f.call("makecontext", context, start, f.const(0, I32))

    def in_turns():
        each_thread(prepare)
        with f.forever() as proceed:
            f.store(_word(f, ARRIVED), 0)
            each_thread(lambda k: f.call("swapcontext", _context(f, MAX_THREADS), _context(f, k), result=I32))
            arrived = f.load(_word(f, ARRIVED))
            proceed(arrived.ne(0))
            with f.when(arrived.ne(count)):
                f.ret(1)

    with f.range(0, f.args[0]) as turn:
        f.store(_word(f, BLOCK), f.load(_word(f, BACKWARD)).ne(0).select(f.args[0] - 1 - turn, turn))
        f.either(f.args[1].ne(0), in_turns, lambda: each_thread(lambda _: f.call(start)))
    f.ret(0)
    module.add(f, "launch")
    library = link([compile_module(module)], ["launch", "barrier"])
    return library, ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3)(library["launch"])


class Kernels:
    def __init__(self, ptx):
        text = bytes.fromhex(ptx.partition(MARK)[2].decode()).decode()
        self.pointers, self.counts, self.barriers, wrappers = {}, {}, {}, []
        for name, listed, body in re.findall(
            r"define ptx_kernel void @(\w+)\((.*?)\)(.*?)\n}", text, re.DOTALL
        ):
            kinds = [parameter.split()[0] for parameter in listed.split(", ") if parameter]
            self.pointers[name], self.counts[name] = kinds.count("ptr"), len(kinds)
            self.barriers[name] = "nvvm.barrier" in body
            loads = "".join(
                f"%p{k} = getelementptr i64, ptr %all, i64 {k}\n%a{k} = load {kind}, ptr %p{k}\n"
                for k, kind in enumerate(kinds)
            )
            given = ", ".join(f"{kind} %a{k}" for k, kind in enumerate(kinds))
            wrappers.append(
                f"define void @run_{name}(ptr %all) {{\n{loads}call void @{name}({given})\nret void\n}}"
            )
        for index, register in enumerate(REGISTERS):
            place = f"inttoptr (i64 {state.ctypes.data + 8 * index} to ptr)"
            text = text.replace(f"call i32 @llvm.nvvm.read.ptx.sreg.{register}()", f"load i32, ptr {place}")
        for old, new in (
            ("ptx_kernel ", ""),
            ("llvm.nvvm.barrier.cta.sync.all", "barrier"),
            ("addrspacecast (ptr addrspace(3) @shared to ptr)", "@shared"),
            ("addrspace(3) ", ""),
        ):
            text = text.replace(old, new)
        module = SimpleNamespace(target=host(), text=lambda: "\n".join([text, *wrappers]))
        code = compile_module(module, optimize=True)  # as for the GPU, so that undefined behaviour shows
        exports = [f"run_{name}" for name in self.counts]
        self._library = link([code], exports, {"barrier": _scheduler()[0]["barrier"]})

    def run(self, name, blocks, block, arguments):
        packed = np.array(arguments, np.int64)
        state[[WIDTH, HEIGHT, ENTRY, ARGUMENTS]] = *block, self._library[f"run_{name}"], packed.ctypes.data
        state[BACKWARD] ^= 1
        assert not _scheduler()[1](blocks, self.barriers[name]), "some threads missed a barrier"
