"""This module writes whole chunks of new Zarr 3 arrays, without the copies and comparisons of Zarr's own pipeline."""

import collections
import contextlib
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from opserve_core.geometry.boxes import Box, grid, slices_of
from opserve_kernels import get_num_threads

from ..errors import ErrorContext, library

# Every viewer opens Blosc. Shuffled bytes compress better and sooner, as the high ones are much alike.
COMPRESSOR, COMPRESSION_LEVEL = "zstd", 1
BLOCK_BYTES = 256 << 10  # In Blosc's own smaller blocks, a quarter of the time goes into building tables.
WAITING_CHUNKS_PER_THREAD = 2


def array_options(chunk: Sequence[int]) -> dict[str, Any]:
    """Return the arguments of `zarr.create_array` for an array that a `ChunkWriter` can fill."""
    codecs = library("zarr.codecs", extra="zarr")
    return {
        "chunks": chunk,
        "serializer": codecs.BytesCodec(endian="little"),
        "compressors": codecs.BloscCodec(
            cname=COMPRESSOR, clevel=COMPRESSION_LEVEL, shuffle="shuffle", blocksize=BLOCK_BYTES
        ),
    }


def _write_file(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(content)
        if hasattr(os, "posix_fadvise"):  # It starts the disk's work, so that little is left to flush at the end.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class ChunkWriter:
    """A chunk writer compresses on every core. Only the caller's thread writes, so that a signal stops all writing."""

    def __init__(self, chunk: tuple[int, ...], errors: ErrorContext) -> None:
        blosc = library("numcodecs", extra="zarr").Blosc
        self._chunk, self._codec = chunk, blosc(COMPRESSOR, COMPRESSION_LEVEL, blosc.SHUFFLE, BLOCK_BYTES)
        self._errors = errors
        self._threads = ThreadPoolExecutor(get_num_threads())
        self._waiting: collections.deque[tuple[Path, Future[bytes]]] = collections.deque()

    def _encode(self, cells: NDArray[Any]) -> bytes:
        if cells.shape != self._chunk:  # It lies at the array's edge.
            cells = np.pad(cells, [(0, whole - part) for whole, part in zip(self._chunk, cells.shape, strict=True)])
        return bytes(self._codec.encode(np.ascontiguousarray(cells, cells.dtype.newbyteorder("<"))))

    def _write_oldest(self) -> None:
        path, encoded = self._waiting.popleft()
        with self._errors():
            _write_file(path, encoded.result())

    def write(self, array_path: Path, box: Box, cells: NDArray[Any]) -> None:
        """Write a box of whole chunks. Its cells must not change afterwards."""
        for part in grid(cells.shape, self._chunk):
            place = (along[at.start] // length for along, at, length in zip(box, part, self._chunk, strict=True))
            encoded = self._threads.submit(self._encode, cells[slices_of(part)])
            self._waiting.append((array_path.joinpath("c", *map(str, place)), encoded))
            if len(self._waiting) > WAITING_CHUNKS_PER_THREAD * get_num_threads():
                self._write_oldest()

    @contextlib.contextmanager
    def writing(self) -> Iterator[Self]:
        """Give the writer, and wait at the end until every chunk is in its file."""
        with self._threads:
            yield self
            while self._waiting:
                self._write_oldest()
