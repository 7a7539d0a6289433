"""Calls into the C library, one lane at a time: for float64, and for the rare hard cases of float32."""

from executors.native.llvm.function import Function
from executors.native.llvm.values import F32, Reg


def call(name: str, *operands: Reg) -> Reg:
    """`name` is that of the float64 function. The loop over lanes is written once for each module."""
    f, kind, lanes = operands[0].f, operands[0].kind, operands[0].lanes
    symbol = name + "f" * (kind == F32)
    if lanes == 1:
        return f.call(symbol, *operands, result=kind, pure=True)

    def write() -> Function:
        g = Function(f.module, [(kind, lanes)] * len(operands), operands[0].type)
        buffers = [g.reserve(lanes * kind.size) for _ in operands]
        for buffer, argument in zip(buffers, g.args, strict=True):
            g.store(buffer, argument)
        with g.range(0, lanes) as lane:
            scalars = [g.load(buffer.at(lane, kind), kind) for buffer in buffers]
            g.store(buffers[0].at(lane, kind), g.call(symbol, *scalars, result=kind))
        g.ret(g.load(buffers[0], kind, lanes))
        return g

    return f.call(f.module.shared((symbol, lanes), write), *operands, result=kind, lanes=lanes, pure=True)
