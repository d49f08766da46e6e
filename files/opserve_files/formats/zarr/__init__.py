"""This package has Zarr: plain arrays, xarray's labelled ones, and OME-Zarr's images."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from opserve_core.arrays.dtypes import BFLOAT16
from opserve_core.geometry.windows import Axis
from opserve_core.images.axes import SPELLINGS
from opserve_core.images.grids import Resampling
from opserve_core.images.image import Encoding, Image
from opserve_core.images.lazy import transposed
from opserve_core.operators.problem import is_parameter
from opserve_core.pieces import sizing

from ...addresses import ZARR, Address, suffix_of
from ...chunked_arrays import ChunkedArray
from ...description import Description, Product, Source, Spacing, Storage, channel_axis, with_depth
from ...interrupts import uninterrupted
from ...overviews import shrunk
from ...raw_arrays import Scratch, copy_array
from ...replacing import Changes
from ..base import Format, Opening, Target
from ..numpy_files import picked_name
from . import arrays, labelled, ome
from .coordinates import join_group, link, write_coordinates
from .groups import (
    METADATA_FILES,
    SIGNATURE,
    arrays_beside,
    groups_around,
    is_signed,
    is_zarr,
    keeping_listings_true,
    members,
    open_group,
    open_node,
    zarr,
)
from .overwriting import lost_from


def _main_arrays(folder: Path) -> Iterator[Path]:
    """Yield a group's arrays, without coordinates, an image's lesser levels and labels, or an image's indices."""
    if pyramid := ome.pyramid_of(open_group(folder)):
        yield folder / pyramid["datasets"][0]["path"]
        return
    found = members(folder)
    own = {name: node for name, node in found.items() if isinstance(node, zarr().Array)}
    labels = {name for array in own.values() for name in labelled.names_of_coordinates(array)}
    yield from (folder / name for name in [name for name in own if name not in labels] or own)
    for name in found.keys() - own.keys():
        yield from _main_arrays(folder / name)


def _array_path(address: Address) -> Path:
    """Return the folder of the array that an input names."""
    path, asked = address.path, address.member
    if asked and is_zarr(path / asked):
        path, asked = (path / asked).resolve(), None
    if open_group(path) is None and not asked:
        return path
    if not asked and is_zarr(path / address.field) and open_group(path / address.field) is None:
        return path / address.field
    found = list(_main_arrays(path)) if open_group(path) is not None else []
    originals = [each for each in found if not is_signed(open_node(each))]  # Results may lie beside their input.
    names = [each.relative_to(path).as_posix() for each in (originals if len(originals) == 1 else found)]
    return path / picked_name(names, asked, address.field)


def spacings_by_level(first: Sequence[Spacing], steps_by_level: Sequence[Sequence[int]]) -> list[list[Spacing]]:
    levels = [list(first)]
    for steps in steps_by_level:
        windows = (Resampling.of_window(Axis(kernel=step, stride=step)) for step in steps)
        levels.append([spacing.resampled(window) for spacing, window in zip(levels[-1], windows, strict=True)])
    return levels


def ome_names(own: Sequence[str | None] | None, axes: str) -> list[str]:
    """Return an image's own names for its axes, or else the usual ones."""
    usual = ("c" if letter == "S" else SPELLINGS.get(letter, ("c",))[0] for letter in axes)
    return [name or other for name, other in zip(own or [None] * len(axes), usual, strict=True)]


class Zarr(Format):
    suffixes, holds_several = (ZARR,), True

    @classmethod
    def read(cls, opening: Opening) -> Source:
        path = _array_path(opening.address)
        array, errors = open_node(path), opening.address.errors
        cells = ChunkedArray(array.shape, array.dtype, array.chunks, arrays.reader_of(array), errors, opening.scratch)
        description = Description(storage=Storage("deflate" if array.compressors else None))
        if found := ome.read(array, path, cells, description, opening.address):
            return Source(*found, path)
        if labelled.says_something(array):
            return Source(*labelled.read(array, path, cells, description), path)
        attributes = {key: value for key, value in array.attrs.items() if key not in SIGNATURE}
        return Source(Image(cells), Description(attributes=attributes, storage=description.storage), path)

    def __init__(self, address: Address) -> None:
        super().__init__(address)
        # It is the NAME of GROUP.zarr/NAME, or a link to that.
        is_linked = suffix_of(self.path.name) != ZARR and bool(groups_around(self.path))
        self.is_member = address.suffix != ZARR or is_linked
        self._order: Sequence[int] = ()
        self._lesser_levels: list[tuple[Sequence[int], Target]] = []
        self._joining: tuple[list[str], Mapping[str, Any]] | None = None

    @property
    def _new_part(self) -> Path:
        """Return the output, or the outermost of the groups that have to be made for it."""
        path = self.path
        while self.is_member and not path.parent.exists():
            path = path.parent
        return path

    @property
    def folder(self) -> Path:
        return self._new_part.parent

    @property
    def locked_folder(self) -> Path:
        part = self._new_part
        return [part, *groups_around(part)][-1].parent

    @property
    def zarr_format(self) -> int:
        return int(next((group.metadata.zarr_format for group in groups_around(self._new_part).values()), 3))

    def check_place(self) -> None:
        path, part = self.path, self._new_part
        zarr()
        if path.exists() and not is_zarr(path) and any(path.iterdir()):
            raise OSError("it is a folder of other files")
        if path.name in METADATA_FILES:
            raise OSError("Zarr keeps that name for itself")
        if self.is_member and suffix_of(part.name) != ZARR and not groups_around(part):
            raise OSError(f"{part.parent} is not a Zarr group")

    def check_nothing_else_is_lost(self) -> None:
        if not is_zarr(self.path):
            return
        users = (labelled.names_of_coordinates(array) for array in arrays_beside(self.path).values())
        is_needed = ome.level_at(self.path) is not None or any(self.path.name in names for names in users)
        paths = lost_from(self.path, is_member=self.is_member, may_lose_signed=not is_needed)
        if lost := [path.relative_to(self.path.parent).as_posix() for path in paths]:
            names = ", ".join(lost[:10]) + (f" and {len(lost) - 10} more" if len(lost) > 10 else "")
            instead = "another name" if open_group(self.path) is None else f"-o {self.address.text.rstrip('/')}/NAME"
            raise OSError(f"replacing it would lose {names}; give {instead}, or --overwrite")

    def _is_an_image(self, product: Product) -> bool:
        """Return whether to write OME-Zarr, which is a group. From a file, programs expect OUT.zarr to be an array."""
        description = product.description
        is_from_group = isinstance(description.native, ome.Metadata) and not description.native.was_named_as_array
        follows_input = description.convention in ("ome", "imagej") and (self.is_member or is_from_group)
        return self.address.is_named_ome or follows_input

    def create(self, products: Mapping[str, Product], new: Path, scratch: Scratch) -> dict[str, Target]:
        main = next(iter(products.values()))
        if any(product.result.dtype == BFLOAT16 for product in products.values()):
            raise ValueError("Zarr has no bfloat16; write a .npy or a .npz")
        axes = main.axes if main.source.image.axes else main.axes.replace("Q", "T")
        self._scratch, self._is_labels = scratch, main.description.is_labels
        with uninterrupted():
            if self._is_an_image(main) and (order := ome.order_of(axes)):
                self._targets = self._create_image(products, new, with_depth(axes), order)
            else:
                self._targets = self._create_arrays(products, new)
        # A piece that covered only a part of a chunk would have it read and written again, and so would the next.
        shrinking = max(1, math.prod(main.source.image.shape) / max(1, math.prod(main.shape)))
        largest = max(math.prod(array.chunks) * array.dtype.itemsize for array, _ in self._targets.values())
        is_streamed = largest * (1 + shrinking) <= sizing.PIECE_BYTES and not self._lesser_levels
        return self._targets if is_streamed else {}

    def _new_array(
        self,
        path: Path,
        product: Product,
        encoding: Encoding,
        order: Sequence[int],
        shape: Sequence[int],
        **options: Any,
    ) -> Target:
        """Return a new array that has the product's axes in this order, and is stored as the product's source is."""
        model = open_node(product.source.path) if product.source.path else None
        stored_shape = [shape[at] for at in order]
        if model is not None and model.ndim == len(order):
            options |= arrays.storage_like(model, order, stored_shape, encoding.dtype, self.zarr_format)
        array = zarr().create_array(
            path, shape=stored_shape, dtype=encoding.dtype, zarr_format=self.zarr_format, **options
        )
        return Target(transposed(arrays.target_in(array, self.address.errors), np.argsort(order).tolist()), encoding)

    def _create_image(
        self, products: Mapping[str, Product], new: Path, axes: str, order: list[int]
    ) -> dict[str, Target]:
        main, self._order = next(iter(products.values())), order
        description, encoding = main.description, main.result.unpacked
        if isinstance(description.native, ome.Metadata):
            steps_by_level = description.native.lesser_levels
        else:
            steps_by_level = [tuple(1 + (letter in "YX") for letter in axes)] * len(description.storage.overviews)
        steps_by_level = steps_by_level[: 0 if len(products) > 1 else (max(main.shape) - 1).bit_length()]
        paths = list(products) if len(products) > 1 else [str(number) for number in range(1 + len(steps_by_level))]
        names = [ome_names(main.source.image.names, axes)[at] for at in order]
        spacings = spacings_by_level([description.spacing(at) for at in range(len(axes))], steps_by_level)
        in_order = [[level[at] for at in order] for level in spacings]
        levels = ome.Levels("".join(axes[at] for at in order), names, in_order, paths[: len(spacings)])
        count = 1 if (at := channel_axis(axes)) is None else main.shape[at]
        attributes = ome.group_attributes(
            levels.pyramid(), description, encoding.dtype, encoding.nodata, count, zarr_format=self.zarr_format
        )
        zarr().create_group(new, zarr_format=self.zarr_format, attributes=attributes)
        self.lost, shape = ome.lost_in_image(description), main.shape
        naming = labelled.naming_options(tuple(names), SIGNATURE, self.zarr_format)
        for path, steps in zip(paths[1:], steps_by_level, strict=False):
            shape = tuple(-(-length // step) for length, step in zip(shape, steps, strict=True))
            self._lesser_levels.append((steps, self._new_array(new / path, main, encoding, order, shape, **naming)))
        return {
            name: self._new_array(new / path, each, each.result.unpacked, order, each.shape, **naming)
            for (name, each), path in zip(products.items(), paths, strict=False)
        }

    def _create_arrays(self, products: Mapping[str, Product], new: Path) -> dict[str, Target]:
        main, is_group, zarr_format = next(iter(products.values())), len(products) > 1, self.zarr_format
        coordinates, targets = dict[str, Any](), {}
        self.lost = main.lost_without("attributes", "nodata")
        if isinstance(main.description.native, labelled.Labels) and main.description.native.array.coords:
            self.lost = ["coordinates, which -o GROUP.zarr/NAME does", *main.description.dropped]
        if is_group or self.is_member:
            coordinates, lost = labelled.coordinates_for(main)
            self.lost = [*main.lost_without("attributes", "nodata", "spacings", "crs", "channel_names"), *lost]
            is_beside_input = main.source.path is not None and main.source.path.parent in self.path.parents
            self.lost = [
                part for part in self.lost if part not in ("coordinates", is_beside_input and "group attributes")
            ]
        if is_group:
            zarr().create_group(new, zarr_format=zarr_format)
            if coordinates:
                write_coordinates(coordinates, new, zarr_format)
        for name, product in products.items():
            encoding = product.result.encoding_like(product.source.image)
            if encoding.packing and encoding.packing.band_axis is not None:  # xarray has one scale for all bands.
                encoding = product.result.unpacked
            options = (
                {} if is_parameter(name) else labelled.array_options(product, encoding, zarr_format, product is main)
            )
            options["attributes"] = options.get("attributes", {}) | (SIGNATURE if self.is_member or coordinates else {})
            path, order = new / name if is_group else new, range(len(product.shape))
            targets[name] = self._new_array(path, product, encoding, order, product.shape, **options)
            if all(dimensions := list(labelled.axis_names(open_node(path)))) and dimensions:
                if is_group:
                    link(path, list(map(str, dimensions)), coordinates)
                elif self.is_member:
                    self._joining = list(map(str, dimensions)), coordinates
        return targets

    def finish(self, results: Mapping[str, Image], new: Path) -> None:
        for name, image in results.items():
            array, encoding = self._targets[name]
            copy_array(image.cells_as(encoding), array)
            for steps, (array, encoding) in self._lesser_levels:
                image = shrunk(image, steps, self._is_labels, self._scratch)
                copy_array(image.cells_as(encoding), array)

    def commit(self, new: Path, changes: Changes) -> None:
        zarr_format = self.zarr_format
        while (part := self._new_part) != self.path:
            zarr().create_group(group := changes.new_path(), zarr_format=zarr_format)
            changes.put(group, part)
        with keeping_listings_true(self.path, changes):
            if self._joining:
                join_group(new, self.path, *self._joining, zarr_format, changes)
            changes.put(new, self.path)
            self.list_in_group(changes)

    def list_in_group(self, changes: Changes) -> None:
        """Name the output in its group's attributes, if it is of a kind that readers find by those."""

    def name_of(self, result: str, count: int) -> str:
        text = self.address.text
        return (
            text
            if count == 1
            else f"{text}:{result}"
            if self.address.suffix == ZARR
            else f"{text.rstrip('/')}/{result}"
        )

    def stored_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(shape[at] for at in self._order) if len(self._order) == len(shape) else shape
