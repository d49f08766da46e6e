"""Turning a variant into CUDA C++, and that into machine code."""

from importlib.resources import files
from typing import Any, NamedTuple

from opserve_kernels.runtime.disk_cache import stored_or_compiled

OPTIONS = ("--std=c++17", "--ftz=false")


class Variant(NamedTuple):
    """One kernel: its own source files, and the macros that specialise it."""

    files: tuple[str, ...]
    macros: tuple[tuple[str, int | str], ...]

    @property
    def is_general(self) -> bool:
        return ("TILED", 1) not in self.macros


def source_of(variant: Variant) -> str:
    parts = [f"#define {name} {value}" for name, value in variant.macros]
    for name in ("common.cuh", "tiles.cuh", *variant.files):
        parts += [f'#line 1 "{name}"', files(__package__).joinpath("kernels", *name.split("/")).read_text("utf-8")]
    return "\n".join(parts)


def compile_variant(cupy: Any, variant: Variant) -> bytes:
    """Code for the current device, from the disk if it was ever compiled."""
    source, compiler = source_of(variant), cupy.cuda.compiler

    def compile_source() -> bytes:
        # `RawKernel` would append -ftz=true, under which float32 subnormals compare and multiply as zero.
        return bytes(compiler.compile_using_nvrtc(source, OPTIONS, cache_in_memory=True)[0])

    # Only this private function knows what CuPy compiles for. Without it nothing can be stored.
    if not (architecture := getattr(compiler, "_get_arch_for_options_for_nvrtc", None)):
        return compile_source()
    key = source, OPTIONS, cupy.__version__, cupy.cuda.nvrtc.getVersion(), architecture(None)
    return stored_or_compiled(key, compile_source)
