"""This module compiles a variant to machine code."""

from typing import Any

from opserve_kernels.runtime.disk_cache import stored_or_compiled

from .variants import CudaVariant, source_of

OPTIONS = ("--std=c++17", "--ftz=false")


def compile_variant(cupy: Any, variant: CudaVariant) -> bytes:
    """Return the code for the current device, from the disk if it was ever compiled."""
    source, compiler = source_of(variant), cupy.cuda.compiler

    def compile_source() -> bytes:
        # `RawKernel` would append -ftz=true, under which float32 subnormals compare and multiply as zero.
        return bytes(compiler.compile_using_nvrtc(source, OPTIONS, cache_in_memory=True)[0])

    # Only this private function knows what CuPy compiles for. Without it nothing can be stored.
    if not (architecture := getattr(compiler, "_get_arch_for_options_for_nvrtc", None)):
        return compile_source()
    key = source, OPTIONS, cupy.__version__, cupy.cuda.nvrtc.getVersion(), architecture(None)
    return stored_or_compiled(key, compile_source)
