"""Calls into the C library, one lane at a time: for float64, and for the rare hard cases of float32."""

from executors.native.llvm.function import Function
from executors.native.llvm.values import F64, Reg


def call(name: str, *operands: Reg) -> Reg:
    """Computes in float64 whatever the kind, since the float32 functions of libraries vary in accuracy."""
    f, kind, lanes = operands[0].f, operands[0].kind, operands[0].lanes

    def scalar(*arguments: Reg) -> Reg:
        return arguments[0].f.call(name, *(x.to(F64) for x in arguments), result=F64, pure=True).to(kind)

    def write() -> Function:
        g = Function(f.module, [(kind, lanes)] * len(operands), operands[0].type)
        buffers = [g.reserve(lanes * kind.size) for _ in operands]
        for buffer, argument in zip(buffers, g.args, strict=True):
            g.store(buffer, argument)
        with g.range(0, lanes) as lane:
            places = [buffer.at(lane, kind) for buffer in buffers]
            g.store(places[0], scalar(*(g.load(place, kind) for place in places)))
        g.ret(g.load(buffers[0], kind, lanes))
        return g

    if lanes == 1:
        return scalar(*operands)
    return f.call(f.module.shared((name, kind, lanes), write), *operands, result=kind, lanes=lanes, pure=True)


def patch(name: str, hard: Reg, result: Reg, *operands: Reg) -> Reg:
    """Replaces only the `hard` lanes, on a cold path, so that no lane depends on its neighbours."""
    cell = result.f.cell(result)
    with result.f.when(hard.any(), rare=True):
        cell.set(hard.select(call(name, *operands), result))
    return cell.get()


def sigmoid(x: Reg) -> Reg:
    wide = x.to(F64)
    small = call("exp", -abs(wide))
    return ((wide < 0).select(small, 1) / (small + 1)).to(x.kind)
