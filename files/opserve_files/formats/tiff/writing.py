"""This module writes a TIFF through tifffile, one strip or tile at a time, so that it may be of any size."""

import itertools
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from opserve_core.arrays.dtypes import BOOL
from opserve_core.arrays.specs import TensorSpec
from opserve_core.images.lazy import Cells, cells_in

from ...description import Storage
from .pages import tifffile

STRIP_BYTES = 1 << 20  # Some readers take a strip whole.
MOST_CLASSIC_BYTES = 3 << 30  # More may not fit in a TIFF with offsets of 32 bits.
_CODES = {None: 1, "lzw": 5, "deflate": 8, "lzma": 34925, "zstd": 50000}
_OF_THE_FILE = ("imagej", "ome")


class Layout(NamedTuple):
    """A layout says how a result's cells lie in a TIFF's pages."""

    has_samples_last: bool
    storage: Storage
    bits: int | None
    options: Mapping[str, Any]  # These are tifffile's arguments for all that the file says.

    def is_raw(self, spec: TensorSpec) -> bool:
        """Return whether the cells lie in the file as they do in memory."""
        storage = self.storage
        return not (storage.compression or storage.tile or storage.overviews or self.bits) and spec.dtype != BOOL

    def _rows_axis(self, shape: Sequence[int]) -> int:
        """Return the axis that tifffile takes for a page's rows. With its own metadata, it skips last axes of 1."""
        count, options = len(shape), self.options
        if options["metadata"] is not None and not options["planarconfig"] and not any(map(options.get, _OF_THE_FILE)):
            while count > 2 and shape[count - 1] == 1:
                count -= 1
        return count - 2 - self.has_samples_last

    def rows_per_strip(self, spec: TensorSpec) -> int:
        rows, *others = spec.shape[self._rows_axis(spec.shape) :]
        return max(1, min(STRIP_BYTES // (math.prod(others) * spec.dtype.itemsize), rows))

    def start_raw(self, path: Path, spec: TensorSpec) -> int:
        """Write all but the cells, and return where they begin."""
        with warnings.catch_warnings(action="ignore"):  # It warns that ImageJ's files above 4 GiB have only one page.
            options = {**self.options, "rowsperstrip": self.rows_per_strip(spec)}
            offset, _ = tifffile().imwrite(path, shape=spec.shape, dtype=spec.dtype, returnoffset=True, **options)
        return int(offset)

    def write(self, path: Path, levels: Sequence[Any]) -> None:
        """Write an array that can be sliced, and then any overviews of it."""
        options, storage = dict(self.options), self.storage
        of_the_file = {key: options.pop(key) for key in _OF_THE_FILE if key in options}
        is_big = sum(math.prod(level.shape) * level.dtype.itemsize for level in levels) > MOST_CLASSIC_BYTES
        with (
            warnings.catch_warnings(action="ignore"),
            tifffile().TiffWriter(path, bigtiff=is_big, **of_the_file) as tiff,
        ):
            for number, level in enumerate(levels):
                spec = TensorSpec(level.shape, level.dtype)
                is_predicted = storage.compression and storage.has_predictor and not self.bits and spec.dtype != BOOL
                predictor = (3 if spec.dtype.kind == "f" else 2) if is_predicted and spec.dtype.itemsize < 8 else None
                own = options | {"subifds": len(levels) - 1 or None}
                if number:
                    own = options | {"subfiletype": 1, "description": None, "resolution": None}
                tiff.write(
                    self._segments(level, predictor),
                    shape=spec.shape,
                    dtype=spec.dtype,
                    compression=_CODES[storage.compression],
                    predictor=predictor,
                    tile=storage.tile,
                    rowsperstrip=None if storage.tile else self.rows_per_strip(spec),
                    bitspersample=None if storage.compression else self.bits,
                    **own,
                )
        if self.bits and storage.compression:  # tifffile takes one or the other, though the segments have both.
            with tifffile().TiffFile(path, mode="r+b") as written:
                for page in list(written.pages):
                    for each in (page, *(page.pages or ())):
                        each.tags["BitsPerSample"].overwrite((self.bits,) * each.samplesperpixel)

    def _segments(self, array: Any, predictor: int | None) -> Iterator[bytes]:
        """Yield the encoded strips or tiles, in the order in which the file has them."""
        rows_axis = self._rows_axis(array.shape)
        height, width = array.shape[rows_axis : rows_axis + 2]
        rows, columns = self.storage.tile or (self.rows_per_strip(TensorSpec(array.shape, array.dtype)), width)
        for plane, top in itertools.product(np.ndindex(array.shape[:rows_axis]), range(0, height, rows)):
            box = (*(slice(at, at + 1) for at in plane), slice(top, min(top + rows, height)))
            band = cells_in(array, (*box, *(slice(0, length) for length in array.shape[rows_axis + 1 :])))
            band = band.reshape(band.shape[rows_axis], width, -1)
            for left in range(0, width, columns):
                segment = band[:, left : left + columns]
                if self.storage.tile:
                    segment = np.pad(segment, [(0, rows - len(segment)), (0, columns - segment.shape[1]), (0, 0)])
                yield self._encoded(np.ascontiguousarray(segment), predictor)

    def _encoded(self, segment: Cells, predictor: int | None) -> bytes:
        codecs = tifffile().TIFF
        if segment.dtype == BOOL:
            segment = np.packbits(segment.reshape(len(segment), -1), axis=-1)
        elif self.bits:
            binary = (segment.reshape(len(segment), -1, 1) >> np.arange(self.bits, dtype=np.uint8)[::-1]) & 1
            segment = np.packbits(binary.reshape(len(segment), -1), axis=-1)
        elif predictor:
            segment = codecs.PREDICTORS[predictor](segment, axis=-2)
        code = _CODES[self.storage.compression]
        return segment.tobytes() if code == 1 else bytes(codecs.COMPRESSORS[code](segment.tobytes()))
