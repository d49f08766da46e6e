"""Writing results. They go into a hidden draft, which takes the output's name only once it is whole."""

import contextlib
import os
import secrets
import shutil
import signal
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from opserve_core.dtypes import BFLOAT16
from opserve_core.tensors import TensorSpec

from . import images
from .extras import library
from .files import ARCHIVE, ARRAY, SUFFIXES, ZARR, blaming, is_zarr, suffix_of
from .stored_arrays import NewNpyArray, ZarrArray
from .usage import Mistake


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _flush(path: Path) -> None:
    for file in filter(Path.is_file, [path, *path.rglob("*")]):
        with file.open("r+b") as opened:
            os.fsync(opened.fileno())


class Output:
    def __init__(self, text: str) -> None:
        if suffix_of(text) not in SUFFIXES:
            rule = "end the name with .npz or .zarr for all results, or with .npy, .png or .tif for one"
            raise Mistake(f"--output {text}: {rule}")
        self.text, self.suffix = text, suffix_of(text)
        self.holds_several = self.suffix in (ARCHIVE, ZARR)
        self._path = Path(os.path.realpath(os.path.expanduser(text)))
        self._draft = self._path.with_name(f".opserve-{secrets.token_hex(8)}")

    def blamed(self) -> contextlib.AbstractContextManager[None]:
        return blaming(f"--output {self.text}")

    @contextlib.contextmanager
    def drafting(self) -> Iterator[None]:
        """A bad path fails here, before the work."""
        with self.blamed():
            if self.suffix == ZARR:
                if self._path.exists() and not is_zarr(self._path) and any(self._path.iterdir()):
                    raise OSError("it is a folder of other files")
                self._draft.mkdir()
            elif self._path.exists() and not self._path.is_file():
                raise OSError("it is not an ordinary file")
            else:
                self._draft.touch(exist_ok=False)
        # By default this signal would end the process at once, and leave the draft behind.
        earlier_handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        try:
            with self.blamed():
                if self._path.exists():
                    shutil.copymode(self._path, self._draft)
            yield
        finally:
            signal.signal(signal.SIGTERM, earlier_handler)
            _remove(self._draft)

    def open_arrays(self, specs: Mapping[str, TensorSpec], input: Any) -> dict[str, Any]:
        """Arrays in the draft, to be filled. There are none for a format that is written all at once."""
        with self.blamed():
            if self.suffix == ZARR:
                return self._open_zarr(specs, input)
            return {name: NewNpyArray(self._draft, spec) for name, spec in specs.items() if self.suffix == ARRAY}

    def _open_zarr(self, specs: Mapping[str, TensorSpec], input: Any) -> dict[str, Any]:
        zarr = library("zarr", extra="zarr")
        if len(specs) > 1:
            zarr.create_group(self._draft)
        arrays: dict[str, ZarrArray] = {}
        for name, spec in specs.items():
            if spec.dtype == BFLOAT16:
                raise ValueError("Zarr has no bfloat16; write a .npy or a .npz")
            # Results of one shape get the same chunks, so that a piece is whole chunks of each.
            model = next(iter(arrays.values()), input)
            chunks = model.chunks if isinstance(model, ZarrArray) and len(model.shape) == len(spec.shape) else None
            array = zarr.create_array(
                self._draft / name if len(specs) > 1 else self._draft,
                shape=spec.shape,
                dtype=spec.dtype,
                chunks=tuple(map(min, chunks, np.maximum(spec.shape, 1).tolist())) if chunks else "auto",
            )
            arrays[name] = ZarrArray(array, self.blamed)
        return arrays

    def finish(self, results: Mapping[str, Any], image_axes: str) -> None:
        """Those that `open_arrays` gave are in the draft already."""
        with self.blamed():
            if self.suffix not in (ARRAY, ZARR):
                with self._draft.open("wb") as file:
                    if self.suffix == ARCHIVE:
                        np.savez(file, allow_pickle=False, **results)
                    else:
                        images.write(file, self.suffix, next(iter(results.values())), image_axes)
            _flush(self._draft)
            self._take_name()

    def _take_name(self) -> None:
        if not self._path.is_dir():
            self._draft.replace(self._path)
            return
        # A folder cannot replace another in one step. The old one is removed only once the new one is in its place.
        old = self._path.with_name(f"{self._path.name}.old-{secrets.token_hex(4)}")
        try:
            self._path.rename(old)
            self._draft.rename(self._path)
        finally:
            if self._path.exists():
                _remove(old)
            else:
                old.rename(self._path)
