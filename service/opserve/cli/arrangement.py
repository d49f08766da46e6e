"""Which of a file's axes are the batch, the channels, and those that windows slide along."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from opserve_core.arrays.specs import TensorSpec
from opserve_core.arrays.stored import spec_of
from opserve_core.geometry.data_formats import MOST_COLOURS, VOLUME_LETTERS, DataFormat
from opserve_core.operators.problem import is_parameter

from .description import Description
from .stored_arrays import Transposed

_IMAGE_LETTERS = str.maketrans("NDHW", "QZYX")
_UNNAMED = "QI"  # I is for a TIFF's pages

Tensors: TypeAlias = Mapping[str, Any]  # in memory, or still in their files


def in_memory(tensor: Any) -> NDArray[Any]:
    """Row-major, and in this machine's byte order."""
    return np.asarray(tensor, spec_of(tensor).dtype, order="C")


class Arrangement(NamedTuple):
    """How the files' axes are handed to an operator."""

    data_format: str | None
    description: Description
    order: Sequence[int] = ()  # of the files' axes, if their names decided it
    axes: Any = None  # the value of --axes
    nodata: Any = None  # the text of --nodata, or else the file's missing value

    @property
    def fields(self) -> dict[str, Any]:
        return {"data_format": self.data_format, "axes": self.axes, "nodata": self.nodata}

    def _reorders(self, name: str, shape: Sequence[int]) -> bool:
        return list(self.order) != sorted(self.order) and len(shape) == len(self.order) and not is_parameter(name)

    def for_operator(self, tensors: Tensors) -> Tensors:
        return {
            name: Transposed(array, self.order) if self._reorders(name, array.shape) else array
            for name, array in tensors.items()
        }

    def for_files(self, tensors: Tensors) -> Tensors:
        return {
            name: in_memory(array.transpose(np.argsort(self.order))) if self._reorders(name, array.shape) else array
            for name, array in tensors.items()
        }

    def file_spec(self, name: str, spec: TensorSpec) -> TensorSpec:
        order = np.argsort(self.order) if self._reorders(name, spec.shape) else range(len(spec.shape))
        return TensorSpec([spec.shape[at] for at in order], spec.dtype)

    def picture_axes(self, data_format: DataFormat, shape: tuple[int, ...]) -> str:
        """For a PNG or a TIFF of a result. Where the input's names will not do, the data format's are used."""
        if self.axes is not None:  # which moves no axis, and gives none a name
            has_samples = len(shape) > 2 and data_format.letters[-1] == "N" and shape[-1] <= MOST_COLOURS
            return self.description.axes or ("YXS" if has_samples else "YX").rjust(len(shape), "Q")[-len(shape) :]
        parts = data_format.letters.translate(_IMAGE_LETTERS)
        axes = self.description.axes or ""
        if not (self.order and "Y" in axes and "X" in axes):
            axes = "".join(parts[at] for at in np.argsort(self.order)) or parts
        elif self.description.colours:
            return axes
        has_samples = axes.endswith("C") and 1 < shape[-1] <= MOST_COLOURS
        return axes[:-1] + "S" if has_samples else axes


def _spatial_axes(axes: str, rank: int) -> list[int]:
    """Those that may be depth, height and width. Unnamed axes stand in, from the last, where a name is absent."""
    is_signal = rank < 3 and "X" not in axes and "Y" not in axes  # or a spectrogram: it extends in time
    spare = [at for at, letter in enumerate(axes) if letter in _UNNAMED or (is_signal and letter == "T")]
    found = [axes.index(letter) if letter in axes else spare.pop() if spare else None for letter in "XYZ"]
    return [at for at in reversed(found) if at is not None]


def arrange(description: Description, shape: tuple[int, ...], rank: int, takes_axes: bool) -> Arrangement:
    """For a file that names its axes. What windows do not slide along is a batch, or channels."""
    axes, names = description.axes or "", description.axis_names
    candidates = _spatial_axes(axes, rank)
    spatial = sorted(candidates[-rank:]) if names else candidates[-rank:]  # an array's own order, or a picture's ZYX
    others = sorted(set(range(len(axes))) - set(spatial), key=lambda at: (axes[at] in "SC", at))
    if takes_axes and len(others) > 2 and len(spatial) == rank and spatial == sorted(spatial):
        return Arrangement(None, description, axes=spatial)  # a data format has letters for only two others
    if len(spatial) < rank or len(others) > 2:
        fits = candidates and len(axes) - len(candidates) <= 2
        advice = f"use a {len(candidates)}d operator" if fits else "save fewer of them"
        overruling = ", or say what they are with --data-format" if rank <= len(axes) <= rank + 2 else ""
        overruling = ", or choose among them with --axes" if takes_axes and len(axes) > rank + 2 else overruling
        named = ", ".join(map(str, names)) if names else axes
        raise ValueError(f"its axes {named}, of {list(shape)}, do not fit a {rank}d operator; {advice}{overruling}")
    has_channels = len(others) == 2 or any(axes[at] in ("SCQ" if names else "SC") for at in others)
    batch, channel = (others[:-1], others[-1:]) if has_channels else (others, [])
    order = [*batch, *(spatial + channel if channel == [len(axes) - 1] else channel + spatial)]
    letters = dict(zip(spatial, VOLUME_LETTERS[-rank:], strict=True)) | dict.fromkeys(batch, "N")
    return Arrangement("".join(letters.get(at, "C") for at in order), description, order)
