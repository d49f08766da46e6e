"""This module reads and writes the cells of Zarr arrays, and chooses the chunks of a new one.

After an error, Zarr's own event loop would go on with the other chunks. `asyncio.run` leaves nothing running.
"""

import asyncio
import math
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from opserve_core.arrays.dtypes import Dtype
from opserve_core.images.lazy import Cells, LazyArray, Slices
from opserve_core.pieces.threads import start_thread

from ...errors import ErrorContext
from ...interrupts import uninterrupted
from .groups import zarr

LEAST_CHUNK_BYTES = 256 << 10  # Smaller chunks are kept only if there are few of them.
MOST_SMALL_CHUNKS = 256
MOST_CHUNK_BYTES = 128 << 20  # A larger chunk or shard is halved until it has at most a quarter of this.
_LOSSLESS = ("blosc", "zstd", "gzip", "zlib", "lz4", "lzma", "bz2", "crc32c")


def _run(work: Coroutine[Any, Any, Any]) -> Any:
    """Run it on a thread of its own, since the caller's may have an event loop, as a notebook's does."""
    return start_thread(lambda: asyncio.run(work)).result()


def reader_of(array: Any) -> Callable[[Slices], Cells]:
    unsynchronised = zarr().AsyncArray(array.metadata, array.store_path)
    return lambda box: _run(unsynchronised.getitem(box))


def target_in(array: Any, errors: ErrorContext) -> LazyArray:
    """Return a new Zarr array as one to write boxes into."""
    # Zarr leaves out a chunk that equals its fill value, and takes -0.0 for 0.
    config = {"write_empty_chunks": array.dtype.kind == "f" and not array.fill_value}
    unsynchronised = zarr().AsyncArray(array.metadata, array.store_path, config)

    def write(box: Slices, cells: Cells) -> None:
        with errors(), uninterrupted():  # Zarr's threads would write on, into a folder that a signal has removed.
            _run(unsynchronised.setitem(box, cells))

    return LazyArray(array.shape, array.dtype, array.shards or array.chunks, write=write)


def _fitted(lengths: Sequence[int], unit: Sequence[int], shape: Sequence[int], dtype: Dtype) -> tuple[int, ...]:
    """Return chunks or shards, each a whole number of units, that are neither tiny nor huge for an array."""
    most = [max(1, -(-length // step)) for length, step in zip(shape, unit, strict=True)]
    counts = [max(1, min(length // step, whole)) for length, step, whole in zip(lengths, unit, most, strict=True)]
    unit_bytes, axes = math.prod(unit) * dtype.itemsize, range(len(shape))
    if math.prod(counts) * unit_bytes > MOST_CHUNK_BYTES:
        while math.prod(counts) * unit_bytes > MOST_CHUNK_BYTES // 4 and max(counts) > 1:
            at = max(axes, key=counts.__getitem__)
            counts[at] = -(-counts[at] // 2)
    while math.prod(counts) * unit_bytes < LEAST_CHUNK_BYTES and math.prod(most) > MOST_SMALL_CHUNKS * math.prod(
        counts
    ):
        at = max(axes, key=lambda at: most[at] / counts[at])
        counts[at] = min(2 * counts[at], most[at])
    return tuple(count * step for count, step in zip(counts, unit, strict=True))


def storage_like(
    model: Any, order: Sequence[int], shape: Sequence[int], dtype: Dtype, zarr_format: int
) -> dict[str, Any]:
    """Return `create_array`'s arguments for an array that is stored as the model is, with its axes in this order."""
    chunk, ones = [model.chunks[at] for at in order], [1] * len(shape)
    if model.shards and zarr_format == 3:
        small = tuple(max(1, min(pair)) for pair in zip(chunk, shape, strict=True))
        chunk = list(
            small if math.prod(small) * dtype.itemsize <= MOST_CHUNK_BYTES else _fitted(chunk, ones, shape, dtype)
        )
        options = {"chunks": tuple(chunk), "shards": _fitted([model.shards[at] for at in order], chunk, shape, dtype)}
    else:
        options = {"chunks": _fitted(chunk, ones, shape, dtype)}
    if model.metadata.zarr_format == zarr_format:
        names = [getattr(codec, "codec_id", None) or codec.to_dict()["name"] for codec in model.compressors]
        is_plain = zarr_format == 2 or isinstance(model.serializer, zarr().codecs.BytesCodec)
        if is_plain and all(name.removeprefix("numcodecs.") in _LOSSLESS for name in names):
            options["compressors"] = model.compressors or None  # type: ignore[assignment]
    return options
