"""This module puts a kernel's CUDA C++ together from its files and macros."""

from importlib.resources import files
from typing import NamedTuple


class CudaVariant(NamedTuple):
    """A variant is one kernel: its file in `kernels/`, the macros that specialise it, and its statistic."""

    file: str
    macros: tuple[tuple[str, int | str], ...]
    statistic: str | None = None

    @property
    def is_general(self) -> bool:
        return ("TILED", 1) not in self.macros


def has_statistic(name: str) -> bool:
    return (files(__package__) / "statistics" / f"{name}.cuh").is_file()


def source_of(variant: CudaVariant) -> str:
    paths = ["kernels/common.cuh"] if variant.is_general else ["kernels/common.cuh", "kernels/tiles.cuh"]
    if variant.statistic:
        paths += ["kernels/window.cuh", f"statistics/{variant.statistic}.cuh"]
        paths += [] if variant.file == "selection.cu" else ["kernels/pooling.cuh"]
    paths += [f"kernels/{variant.file}", "kernels/entry.cu"]
    macros = [f"#define {name} {value}" for name, value in variant.macros]
    texts = [f'#line 1 "{path}"\n{(files(__package__) / path).read_text("utf-8")}' for path in paths]
    return "\n".join(macros + texts)
