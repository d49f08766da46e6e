"""What the CPU that Numba compiles for can do. `NUMBA_CPU_NAME` and `NUMBA_CPU_FEATURES` change it."""

import functools
from dataclasses import dataclass

from numba.core.registry import cpu_target


@dataclass(frozen=True)
class Machine:
    vector_bytes: int
    registers: int
    masks_are_free: bool  # a masked store of any element size is one instruction
    converts_float16: bool


@functools.cache
def machine() -> Machine:
    triple, _, listed = cpu_target.target_context.codegen().magic_tuple()
    features = set(listed.split(","))
    if triple.startswith(("aarch64", "arm64")):
        return Machine(16, 32, masks_are_free=False, converts_float16=True)
    if "+avx512bw" in features:
        return Machine(64, 32, masks_are_free=True, converts_float16=True)
    return Machine(32 if "+avx2" in features else 16, 16, masks_are_free=False, converts_float16="+f16c" in features)
