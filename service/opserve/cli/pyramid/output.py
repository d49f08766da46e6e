"""A pyramid's group and arrays, in the draft of an output."""

from collections.abc import Sequence
from pathlib import Path

from opserve_core.dtypes import BFLOAT16, Dtype
from opserve_core.windows import Axis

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
from .levels import Level

_HALVING = Axis(kernel=2, stride=2)


class PyramidOutput(Output):
    def __init__(self, text: str, input: str, overwrite: bool) -> None:
        if format_of(text) != ZARR:
            raise Mistake(f"--output {text}: a pyramid is OME-Zarr, so end the name with .ome.zarr")
        super().__init__(text, {"input": input}, overwrite)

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
                self._draft, path="/".join(place.parts), attributes=group_attributes(descriptions, dtype)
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
