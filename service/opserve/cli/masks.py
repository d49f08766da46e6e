"""A TIFF's mask, whose hidden cells become missing ones."""

from typing import Any

import numpy as np

from opserve_core.arrays.stored import chunk_shape, spec_of
from opserve_core.operators.missing import checked_missing
from opserve_core.pieces import sizing

from .description import Image

UNUSED_MASK = "mask, whose hidden cells count as data unless --nodata marks them"


class _Masked:
    """An image's array, with `nodata` in its hidden cells. It is read only when it is sliced."""

    def __init__(self, image: Image) -> None:
        self._cells, self._mask, self._axes = image.array, image.description.mask, image.description.axes or ""
        self.shape, self.dtype, self.size = image.array.shape, spec_of(image.array).dtype, image.array.size
        self.chunks = chunk_shape(image.array)
        self.nodata: Any = None

    def _shown(self, box: tuple[slice, ...]) -> Any:
        shown = self._mask[tuple(along for along, letter in zip(box, self._axes, strict=True) if letter != "S")] != 0
        return np.expand_dims(shown, self._axes.index("S")) if "S" in self._axes else shown

    def _bands(self) -> list[tuple[slice, ...]]:
        """Boxes of whole rows, which fit in memory."""
        height = self.shape[self._axes.index("Y")]
        step = max(1, sizing.PIECE_BYTES * height // (self.size * self.dtype.itemsize))
        rows = (slice(start, start + step) for start in range(0, height, step))
        return [tuple(band if letter == "Y" else slice(None) for letter in self._axes) for band in rows]

    def hides_nothing(self) -> bool:
        return all(self._shown(box).all() for box in self._bands())

    def spare_value(self) -> int | float | None:
        """One that no shown cell has. It is at an end of the type's range, so that no mean is equal to it."""
        if self.dtype.kind == "f":
            return float("nan")
        for value in (np.iinfo(self.dtype).min, np.iinfo(self.dtype).max) if self.dtype.kind in "iu" else ():
            if not any((self._shown(box) & (self._cells[box] == value)).any() for box in self._bands()):
                return value
        return None

    def __getitem__(self, box: tuple[slice, ...]) -> Any:
        return np.where(self._shown(box), self._cells[box], np.array(self.nodata, self.dtype))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.asarray(self[(slice(None),) * len(self.shape)], dtype)


def with_hidden_cells_missing(image: Image, asked: Any) -> Image:
    """They get the value that was `asked` for, or else the file's missing value, or else a spare one, if any is."""
    masked = _Masked(image)
    if masked.hides_nothing():
        return image
    missing = checked_missing(image.description.nodata if asked is None else asked, None, masked.dtype)
    masked.nodata = missing.nodata if missing else masked.spare_value()
    if masked.nodata is None:
        return Image(image.array, image.description.dropping(UNUSED_MASK))
    return Image(masked, image.description._replace(nodata=masked.nodata))
