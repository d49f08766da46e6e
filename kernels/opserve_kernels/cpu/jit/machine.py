"""This module describes the processor that kernels are compiled for.

It is this one, unless OPSERVE_CPU_TARGET names an older one.
"""

import functools
import os
from dataclasses import dataclass

import llvmlite.binding as llvm

from opserve_kernels.runtime.forks import compiling

# These are levels of x86-64, as LLVM names them, with the features that decide a kernel's shape.
_OLDER_TARGETS = {"x86-64-v2": "+sse4.2", "x86-64-v3": "+avx2,+fma,+f16c"}


@dataclass(frozen=True)
class Machine:
    name: str
    features: str
    vector_bytes: int
    registers: int
    masks_are_free: bool  # A masked store of any element size is one instruction.
    converts_float16: bool
    compares_float16: bool = False  # It does so without converting it.
    shuffles_slowly: bool = False  # AMD's processors before Zen 4 shuffle slowly between a vector's halves.
    needs_long_runs: bool = False  # Its own prefetcher is slow to take up a new run of memory, as AMD's are.
    # Even the rows of one window are prefetched. Zen 4 and 5 gain by that, and Zen 3 and Intel's lose.
    needs_rows_prefetched: bool = False

    def registers_for(self, nbytes: int) -> int:
        return -(-nbytes // self.vector_bytes)


def _target() -> tuple[str, str]:
    if not (name := os.environ.get("OPSERVE_CPU_TARGET")):
        return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    if name not in _OLDER_TARGETS:
        raise ValueError(f"OPSERVE_CPU_TARGET is {name!r}; use {' or '.join(_OLDER_TARGETS)}, or leave it unset")
    return name, _OLDER_TARGETS[name]


@functools.cache
def machine() -> Machine:
    with compiling:  # The lock is held because llvmlite takes one of its own, which a fork must not find taken.
        (name, features), triple, host = _target(), llvm.get_process_triple(), llvm.get_host_cpu_name()
    if triple.startswith(("aarch64", "arm64")):
        return Machine(name, features, vector_bytes=16, registers=32, masks_are_free=False, converts_float16=True)
    present = set(features.split(","))
    has_avx512 = "+avx512bw" in present
    is_zen = host.startswith("znver")
    return Machine(
        name,
        features,
        vector_bytes=64 if has_avx512 else 32 if "+avx2" in present else 16,
        registers=32 if has_avx512 else 16,
        masks_are_free=has_avx512,
        converts_float16="+f16c" in present,
        compares_float16="+avx512fp16" in present,
        shuffles_slowly=is_zen and not has_avx512,
        needs_long_runs=is_zen,
        needs_rows_prefetched=is_zen and has_avx512,
    )
