"""This module has OME-Zarr's labels: pyramids at IMAGE/labels/NAME, which lie exactly on their image."""

import itertools
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from opserve_core.arrays.stored import chunk_shape, spec_of
from opserve_core.images.image import Image
from opserve_core.images.lazy import Cells, LazyArray, Slices, cells_in

from ..formats.zarr import ome
from ..formats.zarr.groups import back_up_metadata, open_group, zarr
from ..replacing import Changes
from .levels import Level


class LabelledImage(NamedTuple):
    """This is the image that labels are being added to."""

    pyramid: Any  # This is its entry of `multiscales`.
    shapes: list[tuple[int, ...]]

    @classmethod
    def around(cls, path: Path) -> "LabelledImage | None":
        """Return the image for whose labels a path is a place, if it is such a place."""
        group = open_group(path.parent.parent) if path.parent.name == ome.LABELS else None
        if group is None or (pyramid := ome.pyramid_of(group)) is None:
            return None
        return cls(pyramid, ome.level_shapes(path.parent.parent, pyramid))

    def fit(self, labels: Image) -> Image:
        """Return labels with the image's axes. They may lack its channels or its times, and nothing else."""
        axes, shape = ome.letters_of(self.pyramid), self.shapes[0]
        if labels.dtype.kind not in "iu":
            raise ValueError(f"OME-Zarr's labels are integers, not {labels.dtype}; save the input as integers")
        own = [at for at, length in enumerate(labels.shape) if length > 1]
        for absent in ("", "C", "T", "CT"):
            wanted = [1 if letter in absent else length for letter, length in zip(axes, shape, strict=True)]
            places = [at for at, length in enumerate(wanted) if length > 1]
            if [wanted[at] for at in places] == [labels.shape[at] for at in own]:
                names = tuple(axis["name"] for axis in ome.axes_of(self.pyramid))
                cells = _with_unit_axes(labels.cells, dict(zip(own, places, strict=True)), wanted)
                return replace(labels, cells=cells, axes=axes, names=names, alpha=None)
        raise ValueError(
            f"the labels' shape is {list(labels.shape)}, and their image's is {list(shape)}, along "
            f"{', '.join(axes.lower())}; they must be the same, though labels need no channels or times"
        )

    def levels(self, shape: tuple[int, ...]) -> list[Level]:
        """Return the image's levels, for labels of this shape."""
        shapes = [tuple(map(min, shape, own)) for own in self.shapes]
        levels = [Level(shape, (1,) * len(shape))]
        for larger, smaller in itertools.pairwise(shapes):
            steps = ome.steps_between(larger, smaller)
            if any(
                new > -(-old // step) or new < old // step
                for old, new, step in zip(larger, smaller, steps, strict=True)
            ):
                raise ValueError(f"its image goes from {list(larger)} to {list(smaller)}, which is by no whole factor")
            levels.append(Level(smaller, steps))
        return levels

    def pyramid_for_labels(self) -> dict[str, Any]:
        datasets = [{**level, "path": str(number)} for number, level in enumerate(self.pyramid["datasets"])]
        kept = {key: self.pyramid[key] for key in ("axes", "coordinateTransformations") if key in self.pyramid}
        return kept | {"datasets": datasets[: len(self.shapes)]}


def _with_unit_axes(array: Any, places: dict[int, int], shape: list[int]) -> LazyArray:
    """Return an array in another shape, given the new place of each of its axes that is longer than 1."""

    def read(box: Slices) -> Cells:
        own_box = tuple(box[places[at]] if at in places else slice(0, 1) for at in range(len(array.shape)))
        return cells_in(array, own_box).reshape([along.stop - along.start for along in box])

    own_chunks, chunks = chunk_shape(array) or [1] * len(array.shape), [1] * len(shape)
    for at, place in places.items():
        chunks[place] = own_chunks[at]
    return LazyArray(shape, spec_of(array).dtype, chunks, read=read)


def add_to_list(path: Path, changes: Changes) -> None:
    """Name labels in their group, where viewers look for them."""
    group = zarr().open_group(path.parent, mode="r+", use_consolidated=False)
    said = group.attrs.get("ome", {})
    if path.name not in (names := said.get(ome.LABELS, [])):
        back_up_metadata(path.parent, changes)
        group.attrs["ome"] = {"version": "0.5", **said, ome.LABELS: [*names, path.name]}
