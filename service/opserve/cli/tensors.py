"""The tensors that a command's flags name, and which axis of theirs is which."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import typer
from numpy.typing import NDArray

from opserve_core.data_formats import MOST_COLOURS, VOLUME_LETTERS, DataFormat, data_format_of, likelier_format
from opserve_core.operators import Operator
from opserve_core.problem import is_parameter
from opserve_core.splitting.storage import spec_of

from ..settings import flag
from .files import load
from .usage import Mistake

_IMAGE_LETTERS = str.maketrans("NDHW", "QZYX")

Tensors: TypeAlias = Mapping[str, Any]  # in memory, or still in their files


def in_memory(tensor: Any) -> NDArray[Any]:
    """Row-major, and in this machine's byte order."""
    return np.asarray(tensor, spec_of(tensor).dtype, order="C")


class Arrangement(NamedTuple):
    """How the files' axes are handed to an operator."""

    data_format: str | None
    order: Sequence[int] = ()  # of the files' axes, where an image's own order is no data format
    image_axes: str | None = None

    def _applies_to(self, name: str, shape: Sequence[int]) -> bool:
        return bool(self.order) and len(shape) == len(self.order) and not is_parameter(name)

    def _transposed(self, tensors: Tensors, order: Sequence[int]) -> Tensors:
        return {
            name: in_memory(np.transpose(array, order)) if self._applies_to(name, array.shape) else array
            for name, array in tensors.items()
        }

    def for_operator(self, tensors: Tensors) -> Tensors:
        return self._transposed(tensors, self.order)

    def for_files(self, tensors: Tensors) -> Tensors:
        return self._transposed(tensors, np.argsort(self.order).tolist())

    def file_shape(self, shape: tuple[int, ...], name: str = "output") -> tuple[int, ...]:
        return tuple(shape[at] for at in np.argsort(self.order)) if self._applies_to(name, shape) else shape

    def axes_to_write(self, data_format: DataFormat, shape: tuple[int, ...]) -> str:
        """For an image of a result."""
        axes = self.image_axes or data_format.letters.translate(_IMAGE_LETTERS)
        has_samples = axes.endswith("C") and 1 < shape[-1] <= MOST_COLOURS
        return axes[:-1] + "S" if has_samples else axes


def _arrange_image(axes: str, shape: tuple[int, ...], rank: int) -> Arrangement:
    """Windows slide along X, then Y, then Z or else the stack's pages. What is left is a batch, or channels."""
    stacked = [at for at, letter in enumerate(axes) if letter not in "YXSC"]
    depth = [axes.index("Z")] if "Z" in axes else stacked[-1:]
    spatial = [*depth, *(axes.index(letter) for letter in "YX" if letter in axes)][-rank:]
    others = sorted(set(range(len(axes))) - set(spatial), key=lambda at: (axes[at] in "SC", at))
    if len(spatial) < rank or len(others) > 2:
        fitting = min(3, len(depth) + 2)
        advice = f"use a {fitting}d operator" if fitting != rank else "save fewer of them"
        raise ValueError(f"its axes {axes}, of {list(shape)}, do not fit a {rank}d operator; {advice}")
    has_channels = len(others) == 2 or any(axes[at] in "SC" for at in others)
    batch, channel = (others[:-1], others[-1:]) if has_channels else (others, [])
    order = [*batch, *(spatial + channel if channel == [len(axes) - 1] else channel + spatial)]
    letters = dict(zip(spatial, VOLUME_LETTERS[-rank:], strict=True)) | dict.fromkeys(batch, "N")
    return Arrangement("".join(letters.get(at, "C") for at in order), order, axes)


def say_if_misread(field: str, shape: tuple[int, ...], rank: int) -> None:
    """For a tensor that was given no data format."""
    if (likelier := likelier_format(shape, rank)) and 0 not in shape:
        read_as = data_format_of(shape, field, rank, None)
        sizes = " x ".join(map(str, shape[read_as.spatial]))
        typer.echo(
            f"note: {flag(field)} {list(shape)} is read as {read_as.letters}: {read_as.channels(shape)} channels of "
            f"{sizes}. If its channels are last, give --data-format {likelier}.",
            err=True,
        )


def load_tensors(operator: Operator, fields: Iterable[str], flags: Mapping[str, Any]) -> tuple[Tensors, Arrangement]:
    """The tensors of the fields that have a flag. The first image among them says what the axes are."""
    loaded = {field: load(flags[field], field) for field in fields if flags[field] is not None}
    arrangement = Arrangement(flags["data_format"])
    if arrangement.data_format is None:
        field = next((field for field, file in loaded.items() if file.image_axes), next(iter(loaded)))
        array, image_axes = loaded[field]
        if image_axes is None:
            say_if_misread(field, array.shape, operator.rank)
        else:
            try:
                arrangement = _arrange_image(image_axes, array.shape, operator.rank)
            except ValueError as error:
                raise Mistake(f"{flag(field)} {flags[field]}: {error}") from None
    return arrangement.for_operator({field: file.array for field, file in loaded.items()}), arrangement
