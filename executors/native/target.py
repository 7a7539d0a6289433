"""The processor that code is generated for. Generators see only the numbers here."""

import os
from functools import cache

import llvmlite.binding as llvm
from attrs import frozen

from graph.errors import OptionError

_AVX2 = "+avx,+avx2,+fma,+f16c,+bmi,+bmi2,+popcnt"
_AVX512 = f"{_AVX2},+avx512f,+avx512bw,+avx512dq,+avx512vl"


@frozen
class Target:
    triple: str
    cpu: str
    features: str
    lanes: int  # float32 elements in a vector register
    registers: int

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def spare_adders(self) -> bool:
        """Whether it adds vectors beside its multiply-adds at no cost, and has the registers to use that."""
        return self.cpu in ("znver4", "znver5") and self.lanes == 16

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")


def describe(triple: str, cpu: str, features: str) -> Target:
    present = features.split(",")
    if not triple.startswith("x86_64"):
        return Target(triple, cpu, features, 4, 32)
    if "+avx512bw" in present:
        return Target(triple, cpu, features, 16, 32)
    return Target(triple, cpu, features, 8 if "+avx2" in present else 4, 16)


# What HYBRID_CPU may ask for on x86-64, in place of everything that the processor has.
LEVELS = {
    "sse2": ("x86-64", "+sse2"),
    "avx2": ("x86-64-v3", _AVX2),
    "avx512": ("x86-64-v4", _AVX512),
    "avx512-vnni": ("x86-64-v4", f"{_AVX512},+avx512vnni"),
}


@cache
def host() -> Target:
    native = describe(
        llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    )
    level = os.environ.get("HYBRID_CPU", "").strip().lower()
    if not level:
        return native
    usable = [name for name, (_, needs) in LEVELS.items() if all(native.has(f[1:]) for f in needs.split(","))]
    if level not in usable:
        raise OptionError(
            f"HYBRID_CPU is {level!r}, but this processor can run only: {', '.join(usable) or 'none'}"
        )
    return describe(native.triple, *LEVELS[level])


def fingerprint() -> str:
    """Differs wherever generated code might."""
    return f"{host()} LLVM {llvm.llvm_version_info}"
