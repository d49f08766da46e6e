"""This module has NumPy's two formats."""

import math
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from opserve_core.arrays.dtypes import BFLOAT16
from opserve_core.arrays.specs import TensorSpec
from opserve_core.images.image import Image

from ..description import Product, Source
from ..raw_arrays import RawArray, Scratch
from .base import Format, Opening, Target


def picked_name(names: Collection[str], asked: str | None, field: str) -> str:
    """Return the name of the array to read from several: the one asked for, the only one, or the field's own."""
    name = asked or (next(iter(names)) if len(names) == 1 else field)
    if name not in names:
        raise ValueError(f"it has no array {name!r}; add :NAME to pick one of {', '.join(sorted(names)[:20])}")
    return name


def _check_header(file: IO[bytes], size: int) -> None:
    """Refuse an array that is pickled, or that claims more than its file holds, and rewind the file."""
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(file)
    if dtype.hasobject:
        raise ValueError("it holds pickled objects, which are refused")
    if file.tell() + math.prod(shape) * dtype.itemsize > size:
        raise ValueError("it is cut short")
    file.seek(0)


def _source(array: Any, path: Path) -> Source:
    # The format has no name for bfloat16, so numpy.save writes it as two raw bytes.
    return Source(Image(array.view(BFLOAT16) if array.dtype == "V2" else array), path=path)


def _start_npy(path: Path, spec: TensorSpec) -> int:
    return npy.open_memmap(path, "w+", spec.dtype, spec.shape).offset


class Npy(Format):
    suffixes, magics = (".npy",), (npy.MAGIC_PREFIX,)

    @classmethod
    def read(cls, opening: Opening) -> Source:
        file, path = opening.file, opening.address.path
        assert file is not None
        size = file.seek(0, 2)
        file.seek(0)
        _check_header(file, size)
        return _source(np.load(file) if opening.is_pipe else np.load(path, mmap_mode="r"), path)

    def create(self, products: Mapping[str, Product], new: Path, scratch: Scratch) -> dict[str, Target]:
        ((name, product),) = products.items()
        self.lost, encoding = product.lost_without(), product.result.unpacked
        array = RawArray(new, TensorSpec(product.shape, encoding.dtype), self.address.errors, _start_npy)
        return {name: Target(array, encoding)}

    def finish(self, results: Mapping[str, Image], new: Path) -> None:
        pass  # Its only result had a target.


class Npz(Format):
    suffixes, magics, holds_several = (".npz",), (b"PK",), True

    @classmethod
    def read(cls, opening: Opening) -> Source:
        assert opening.file is not None
        with zipfile.ZipFile(opening.file) as archive:
            entries = {entry.filename.removesuffix(".npy"): entry for entry in archive.infolist()}
            entry = entries[picked_name(entries, opening.address.member, opening.address.field)]
            with archive.open(entry) as file:
                _check_header(file, entry.file_size)
                return _source(npy.read_array(file), opening.address.path)

    def create(self, products: Mapping[str, Product], new: Path, scratch: Scratch) -> dict[str, Target]:
        self.lost = next(iter(products.values())).lost_without()
        encodings = {name: product.result.unpacked for name, product in products.items()}
        self._arrays: dict[str, Any] = {
            name: np.empty(products[name].shape, encodings[name].dtype) for name in products
        }
        return {name: Target(array, encodings[name]) for name, array in self._arrays.items()}

    def finish(self, results: Mapping[str, Image], new: Path) -> None:
        with new.open("wb") as file:
            np.savez(file, allow_pickle=False, **self._arrays)

    def name_of(self, result: str, count: int) -> str:
        return f"{self.address.text}:{result}"
