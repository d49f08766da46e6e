"""A pyramid's group and arrays, in the draft of an output."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from opserve_core.arrays.dtypes import BFLOAT16, Dtype
from opserve_core.geometry.windows import Axis

from ..description import Description
from ..extras import library
from ..files import ZARR, format_of
from ..interrupts import uninterrupted
from ..ome_zarr import group_attributes
from ..outputs import Output
from ..overwriting import SIGNATURE
from ..usage import Mistake
from ..zarr_groups import groups_around
from .chunk_writer import array_options
from .labels import add_to_list, levels_of_labelled_image
from .levels import Level

_HALVING = Axis(kernel=2, stride=2)


class PyramidOutput(Output):
    def __init__(self, text: str, input: str, overwrite: bool) -> None:
        if format_of(text) != ZARR:
            raise Mistake(f"--output {text}: a pyramid is OME-Zarr, so end the name with .ome.zarr")
        super().__init__(text, {"input": input}, overwrite)
        with self.blamed():
            self.label_levels = levels_of_labelled_image(self._path)  # labels must have as many as their image

    def _attributes(self, levels: Sequence[Description], dtype: Dtype) -> dict[str, Any]:
        attributes = group_attributes(levels, dtype)
        if self.label_levels:
            if dtype.kind not in "iu":
                raise ValueError(f"OME-Zarr's labels are integers, not {dtype}; save the input as integers")
            if len(levels) != self.label_levels:
                raise ValueError(f"labels need as many levels as their image, {self.label_levels}; leave out --levels")
            attributes["ome"]["image-label"] = {"source": {"image": "../../"}}
        return attributes

    def _take_name(self) -> None:
        super()._take_name()
        if self.label_levels:
            add_to_list(self._path)

    def create_levels(
        self, levels: Sequence[Level], dtype: Dtype, chunk: Sequence[int], description: Description
    ) -> list[Path]:
        """Empty arrays. `description` is of the first."""
        descriptions = [description]
        for level in levels[1:]:
            descriptions.append(descriptions[-1].pooled(dict.fromkeys(level.halved_axes, _HALVING)))
        place = self._path.relative_to(self._root)
        with self.blamed(), uninterrupted():
            if dtype == BFLOAT16:
                raise ValueError("Zarr has no bfloat16; save the input as float32")
            if any(group.metadata.zarr_format != 3 for group in groups_around(self._root).values()):
                raise ValueError("OME-Zarr 0.5 is Zarr 3, which a Zarr 2 group cannot hold")
            group = library("zarr", extra="zarr").create_group(
                self._draft, path="/".join(place.parts), attributes=self._attributes(descriptions, dtype)
            )
            for number, level in enumerate(levels):
                group.create_array(
                    str(number),
                    shape=level.shape,
                    dtype=dtype,
                    dimension_names=description.names,
                    attributes=SIGNATURE,
                    **array_options(chunk),
                )
        return [self._draft / place / str(number) for number in range(len(levels))]
