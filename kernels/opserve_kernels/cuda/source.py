"""Turning a variant into CUDA C++, and that into machine code."""

from importlib.resources import files
from typing import Any, NamedTuple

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
    """Code for the current device. It touches no file.

    `RawKernel` would append -ftz=true, under which float32 subnormals compare and multiply as zero.
    """
    code, _ = cupy.cuda.compiler.compile_using_nvrtc(source_of(variant), OPTIONS, cache_in_memory=True)
    return bytes(code)
