"""This module says what an image is, and converts between its cells as they are stored and as they are meant."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from opserve_core.arrays.dtypes import ALL_DTYPES, DTYPES, FLOAT_DTYPES, Dtype, limits
from opserve_core.arrays.plain_values import to_numpy
from opserve_core.arrays.stored import spec_of
from opserve_core.errors import ArgumentError
from opserve_core.operators.missing import Missing, checked_missing

from .lazy import Cells, Slices, cells_in, derived, is_dask


class Band(NamedTuple):
    """A band is one place along an axis of channels."""

    axis: int
    position: int

    def within(self, box: Slices) -> Slices:
        """Return the part of the band that lies beside a box."""
        return (*box[: self.axis], slice(self.position, self.position + 1), *box[self.axis + 1 :])


class Packing(NamedTuple):
    """A packed cell means `stored * scale + offset`. Each is one number, or an array of one for each band."""

    scale: Any
    offset: Any
    band_axis: int | None = None

    @property
    def dtype(self) -> Dtype:
        """Return the type of the unpacked cells."""
        return np.result_type(np.asarray(self.scale), np.asarray(self.offset), np.float32)

    def within(self, box: Slices) -> tuple[Any, Any]:
        """Return the scale and the offset, in shapes that broadcast over a box."""
        if (axis := self.band_axis) is None:
            return self.scale, self.offset
        shape = (-1,) + (1,) * (len(box) - axis - 1)
        return np.reshape(self.scale[box[axis]], shape), np.reshape(self.offset[box[axis]], shape)


class Encoding(NamedTuple):
    """An encoding says how cells are held in an array: their type, the value of a hole, and any packing."""

    dtype: Dtype
    nodata: Any = None
    packing: Packing | None = None

    def holes(self, cells: Cells) -> Any:
        """Return which of these cells are holes."""
        return np.False_ if self.nodata is None else Missing(self.nodata, 1).matches(cells)

    def equals(self, other: "Encoding") -> bool:
        return (self.dtype, str(self.nodata)) == (other.dtype, str(other.nodata)) and self.packing is other.packing

    def convert(self, cells: Cells, box: Slices, wanted: "Encoding") -> Cells:
        """Return a box of cells in another encoding. If that has no value for a hole, holes become 0."""
        if self.equals(wanted):
            return cells
        holes = self.holes(cells)
        with np.errstate(all="ignore"):
            if self.packing is not wanted.packing:
                if self.packing:
                    scale, offset = self.packing.within(box)
                    cells = cells.astype(self.packing.dtype) * scale + offset
                if wanted.packing:
                    scale, offset = wanted.packing.within(box)
                    cells = (cells - offset) / scale
            cells = _rounded(np.where(holes, np.zeros((), cells.dtype), cells), wanted.dtype)
        if wanted.nodata is not None:
            if not math.isnan(wanted.nodata):  # A real cell must not become a hole.
                cells[wanted.holes(cells)] = Missing(wanted.nodata, 1).neighbour(wanted.dtype)
            np.copyto(cells, np.array(wanted.nodata, wanted.dtype), where=holes)
        return cells


def _rounded(cells: Cells, dtype: Dtype) -> Cells:
    if dtype.kind in "iu" and cells.dtype != dtype:
        cells = np.clip(np.rint(cells) if cells.dtype.kind == "f" else cells, *limits(dtype))
    return cells.astype(dtype, copy=False)


def with_room_for_holes(dtype: Dtype) -> Encoding:
    """Return an encoding in which holes have a value that no cell of this type can have.

    Integers get a wider type. Those of 64 bits have none, and give up the end of their range that is farthest from 0.
    """
    if dtype in FLOAT_DTYPES:
        return Encoding(dtype, math.nan)
    wider = dtype if dtype.itemsize == 8 else np.dtype(f"i{2 * dtype.itemsize}")
    return Encoding(wider, max(limits(wider), key=abs))


def held_values(values: Iterable[Any], dtype: Dtype) -> tuple[Any, ...]:
    """Return those of a file's missing values that a cell of this type can have, as that type rounds them."""
    held = {}
    for value in values if dtype in ALL_DTYPES else ():
        try:
            missing = checked_missing(value, None, dtype)
        except ArgumentError:
            continue
        if missing:
            held[str(missing.nodata)] = missing.nodata
    return tuple(held.values())


@dataclass(frozen=True)
class Image:
    """An image is an array with what its owner says about it. One that says nothing is a plain array."""

    cells: Any  # These are the stored values, in any array that can be sliced.
    axes: str | None = None  # This has one of `axes.SPELLINGS`' letters for each axis, or Q where it is unknown.
    names: tuple[str | None, ...] | None = None  # These are the owner's own names for the axes.
    missing: tuple[Any, ...] = ()  # A cell that stores one of these values is a hole.
    mask: Any = None  # This array has the cells' shape, and is false at other holes.
    packing: Packing | None = None
    alpha: Band | None = None
    nan_is_missing: bool = False  # A NaN that a step makes is a hole too, as it is in xarray.

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.cells.shape)

    @property
    def is_plain(self) -> bool:
        return not (self.axes or self.names or self.has_holes or self.packing)

    @property
    def has_holes(self) -> bool:
        return bool(self.missing) or self.mask is not None

    @property
    def stored(self) -> Encoding:
        """Return the encoding of `cells`, with the first of the missing values."""
        dtype = spec_of(self.cells).dtype  # NumPy has two equal types for int64, of which Zarr knows one.
        return Encoding(DTYPES.get(dtype.name, dtype), self.missing[0] if self.missing else None, self.packing)

    @property
    def dtype(self) -> Dtype:
        """Return the type of what the cells mean."""
        return self.packing.dtype if self.packing else self.stored.dtype

    @property
    def decoded(self) -> Encoding:
        """Return the encoding that steps work on: unpacked, with one value for every hole."""
        if not self.has_holes or self.dtype not in ALL_DTYPES:  # Every step refuses the other types.
            return Encoding(self.dtype)
        return with_room_for_holes(self.dtype) if self.packing or not self.missing else self.stored

    def with_nodata(self, nodata: Any) -> Self:
        """Return the image with the cells that store this value as holes too. With "none", it has no holes."""
        if turns_holes_off(nodata):
            return replace(self, missing=(), mask=None, alpha=None, nan_is_missing=False)
        missing = checked_missing(nodata, None, self.stored.dtype)
        return (
            replace(self, missing=held_values([*self.missing, missing.nodata], self.stored.dtype)) if missing else self
        )

    def holes(self, cells: Cells, box: Slices) -> Any:
        """Return which cells of a box are holes, given what they store."""
        holes: Any = np.False_ if self.mask is None else ~cells_in(self.mask, box)
        for value in self.missing:
            holes = holes | Missing(value, 1).matches(cells)
        return holes

    def cells_as(self, wanted: Encoding) -> Any:
        """Return the cells in an encoding, as an array that is read only where it is sliced."""
        if self.mask is None and len(self.missing) < 2 and self.stored.equals(wanted):
            return self.cells
        if is_dask(self.cells):  # It stays one, so that its chunks can be worked on wherever they lie.
            convert = functools.partial(_block_as, replace(self, cells=None), wanted)
            return self.cells.map_blocks(
                convert, dtype=wanted.dtype, meta=np.empty((0,) * len(self.shape), wanted.dtype)
            )

        def read(box: Slices) -> Cells:
            stored = cells_in(self.cells, box)
            cells = self.stored.convert(stored, box, wanted)
            if wanted.nodata is None:
                return cells
            return np.where(self.holes(stored, box), np.array(wanted.nodata, wanted.dtype), cells)

        return derived(self.cells, wanted.dtype, read)

    def opacities(self) -> Any:
        """Return an array of the cells' shape that has each cell's alpha, or 0 for a hole."""
        band = self.alpha
        assert band is not None

        def read(box: Slices) -> Cells:
            cells = cells_in(self.cells, box)
            holes = np.broadcast_to(self.holes(cells, box), cells.shape).copy()
            if self.mask is None and box[band.axis].start <= band.position < box[band.axis].stop:
                np.moveaxis(holes, band.axis, 0)[band.position - box[band.axis].start] = False  # Alpha is no colour.
            return np.where(holes, 0, cells_in(self.cells, band.within(box)))

        return derived(self.cells, self.dtype, read)


def _block_as(image: Image, wanted: Encoding, block: Any) -> Cells:
    return np.asarray(replace(image, cells=to_numpy(block, "input")).cells_as(wanted))


def turns_holes_off(nodata: object) -> bool:
    """Return whether a caller's `nodata` says that an image's missing cells count as data."""
    return isinstance(nodata, str) and nodata.strip().lower() == "none"
