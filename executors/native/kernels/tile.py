"""The register tile at the heart of every contraction, and the layout of the weights that it reads.

A tile multiplies a few rows by one *panel*: `columns` neighbouring columns, stored step after step.
It finds the rows through a table with an address for each row and tap, which is all that it knows of
convolution.
"""

from __future__ import annotations

import numpy as np
from attrs import evolve, frozen

from executors.native.kernels.arithmetic import KINDS
from executors.native.llvm.values import F16, F32, I8, I16, I32, U16, U32, Kind, Reg
from executors.native.scalars import typical
from executors.native.target import Target
from graph.dims import Dim
from graph.types import FLOAT32, Array, DType

LINE = 64
MIN_NARROWED = 1 << 15  # elements; smaller weights stay in cache as they are


def _has_vnni(target: Target) -> bool:
    return target.has("avx512vnni") or (target.has("avxvnni") and target.lanes == 8)


def integer_group(target: Target, weights: Array) -> int:
    """How many products of bytes with these int8 weights one step can add into each 32-bit lane, exactly."""
    if _has_vnni(target):
        return 4
    if target.has("avx2"):
        # The byte multiply saturates the sum of each pair at 16 bits, which these weights may never reach.
        pairs = (
            np.pad(weights, [(0, len(weights) % 2), (0, 0)]).astype(np.int16).reshape(-1, 2, weights.shape[1])
        )
        if max(np.maximum(sign * pairs, 0).sum(1, np.int16).max() for sign in (1, -1)) <= 128:
            return 4
    return 2 if target.is_x86 else 1


@frozen
class Tile:
    target: Target
    dtype: DType  # of the sums
    rows: int
    vectors: int
    group: int  # elements of the depth in one step
    stored: Kind  # U16 stands for bfloat16
    # With a `block`, weights are codes of `bits` bits. A block of steps is stored as a row of scales, a row of
    # offsets, and rows of words that each hold the codes of several steps.
    block: int = 0
    bits: int = 0
    paired: bool = False  # multiplies as a `PairedContraction` needs

    @property
    def lanes(self) -> int:
        return self.target.lanes * 4 // self.dtype.itemsize

    @property
    def columns(self) -> int:
        return self.lanes * self.vectors

    @property
    def step_bytes(self) -> int:
        return self.columns * self.group * self.stored.size

    def bytes_for(self, steps: Dim) -> Dim:
        if self.block:
            return steps // self.block * (2 + self.block * self.bits // 32) * self.columns * 4
        return steps * self.step_bytes

    @property
    def widened(self) -> Tile:
        """The tile for the same weights as float32, where they are stored narrower."""
        return evolve(self, stored=F32, block=0, bits=0) if self.dtype == FLOAT32 else self

    @property
    def direct(self) -> Tile:
        """The tile for as many rows as pay for widening narrow weights in registers."""
        return evolve(self, rows=min(self.rows, 3)) if self.block else self

    @property
    def direct_rows(self) -> int:
        """The most rows for which that is faster than widening a whole panel first."""
        return self.direct.rows if self.block else 6 * self.rows

    def pack_codes(self, codes: Array, scales: Array, points: Array) -> Array:
        """From [blocks, block, columns], and two of [blocks, 1, columns]."""
        each = 32 // self.bits
        words = sum(codes[:, k::each].astype(np.uint32) << k * self.bits for k in range(each))
        rows = np.concatenate([scales, -points * scales, np.asarray(words).view(FLOAT32)], 1)
        return self.pack(rows.reshape(1, -1, rows.shape[-1]))

    def storing(self, weights: Array) -> Tile:
        """The tile for the narrowest type that holds these weights exactly."""
        if self.dtype != FLOAT32 or weights.size < MIN_NARROWED:
            return self
        halves = self.target.has("f16c") or not self.target.is_x86
        if halves and weights.dtype == np.float16:
            return evolve(self, stored=F16)
        for sample in (weights[:, :8], weights):
            brain = not np.any(sample.astype(FLOAT32, copy=False).view(np.uint32) & 0xFFFF)
            with np.errstate(over="ignore"):
                if not brain and not (halves and np.array_equal(sample.astype(np.float16), sample)):
                    return self
        return evolve(self, stored=U16 if brain else F16)

    def pack(self, weights: Array) -> Array:
        """From [count, depth, columns] to [count, panels, steps, columns of a panel, group], padded with zeros."""
        if self.stored == U16 and self.dtype == FLOAT32:
            weights = (weights.astype(FLOAT32, copy=False).view(np.uint32) >> 16).astype(np.uint16)
        count, depth, width = weights.shape
        panels, steps = -(-width // self.columns), -(-depth // self.group)
        if depth % self.group or width % self.columns:
            weights = np.pad(weights, [(0, 0), (0, -depth % self.group), (0, -width % self.columns)])
        dtype = next(dtype for dtype, kind in KINDS.items() if kind == self.stored)
        raw = np.empty(weights.size * dtype.itemsize + LINE, np.uint8)
        packed = raw[-raw.ctypes.data % LINE :][: weights.size * dtype.itemsize].view(dtype)
        packed = packed.reshape(count, panels, steps, self.columns, self.group)
        packed[...] = weights.reshape(count, steps, self.group, panels, self.columns).transpose(0, 3, 1, 4, 2)
        return packed

    def read(self, step: Reg, vector: int) -> Reg:
        """One register of weights, widened."""
        lanes = self.lanes * self.group
        raw = step.f.load(step.at(vector * lanes, self.stored), self.stored, lanes)
        if self.group > 1:
            return raw.to(I16 if self.group == 2 else I8)
        return (
            (raw.to(U32) << 16).bits(F32)
            if self.stored == U16 and self.dtype == FLOAT32
            else raw.to(KINDS[self.dtype])
        )

    def multiply_add(self, total: Reg, left: Reg, right: Reg) -> Reg:
        f, bits = total.f, self.lanes * 32
        if self.group == 4 and _has_vnni(self.target):
            name = f"llvm.x86.avx512.vpdpbusd.{bits}"
            return f.call(name, total, left.bits(I8), right, result=I32, lanes=self.lanes)
        if self.group == 4:
            name = {256: "avx2.pmadd.ub.sw", 512: "avx512.pmaddubs.w.512"}[bits]
            left = f.call(f"llvm.x86.{name}", left.bits(I8), right, result=I16, lanes=2 * self.lanes)
            right = left.like(1)
        if self.group > 1:
            name = {128: "sse2.pmadd.wd", 256: "avx2.pmadd.wd", 512: "avx512.pmaddw.d.512"}[bits]
            total += f.call(f"llvm.x86.{name}", left.bits(I16), right, result=I32, lanes=self.lanes)
            # Hidden from LLVM, which would otherwise regroup the integer sums and run out of registers.
            return f.effect(f'call {total.type} asm sideeffect "", "=v,0"({total})', I32, self.lanes)
        return left.intrinsic("fmuladd", right, total) if total.kind.is_float else total + left * right


def choose_tile(target: Target, dtype: DType, columns: Dim, operand: DType) -> Tile:
    """The shape that wastes least, counting both padded columns and the loads for each multiply-add."""
    group = 4 // operand.itemsize if operand != dtype else 1
    lanes, width = target.lanes * 4 // dtype.itemsize, max(typical(columns), 1)

    def rows(vectors: int) -> int:
        return min(8, (target.registers - vectors - 1 - (0 if _has_vnni(target) else group // 2)) // vectors)

    def cost(vectors: int) -> float:
        padded = -(-width // (lanes * vectors)) * vectors
        pace = max(
            1, 1.15 * (rows(vectors) + vectors) / (rows(vectors) * vectors), 9 / (rows(vectors) * vectors)
        )
        return padded * pace * (1 + 0.02 * (vectors != target.registers // 8))

    vectors = min(range(1, target.registers // 16 + 3), key=cost)
    return Tile(target, dtype, rows(vectors), vectors, group, I8 if group > 1 else KINDS[dtype])
