"""Which of a tensor's axes are the batch, the channels and the spatial ones."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from .errors import ArgumentError, shown
from .tensors import Array, TensorSpec, as_volume

VOLUME_LETTERS = "NCDHW"
MOST_COLOURS = 4

_Entry = TypeVar("_Entry")


class DataFormat(NamedTuple):
    letters: str  # one for each axis, such as "NHWC"

    @property
    def spatial(self) -> slice:
        places = [at for at, letter in enumerate(self.letters) if letter not in "NC"]
        return slice(places[0], places[-1] + 1)

    def channels(self, shape: Sequence[int]) -> int:
        return self.volume_order(shape, 1)[1]

    def resized(self, shape: Sequence[int], sizes: Sequence[int], channels: int | None = None) -> tuple[int, ...]:
        """The shape with other spatial sizes, and perhaps another number of channels."""
        lengths = list(shape)
        lengths[self.spatial] = sizes
        if channels is not None and "C" in self.letters:
            lengths[self.letters.index("C")] = channels
        return tuple(lengths)

    def volume_order(self, per_axis: Sequence[int], absent: int) -> tuple[int, ...]:
        """A shape, strides or coordinates, over `(N, C, D, H, W)`."""
        named = dict(zip(self.letters, per_axis, strict=True))
        return tuple(named.get(letter, absent) for letter in VOLUME_LETTERS)

    def own_order(self, per_volume_axis: Sequence[_Entry]) -> tuple[_Entry, ...]:
        """The reverse of `volume_order`."""
        return tuple(per_volume_axis[VOLUME_LETTERS.index(letter)] for letter in self.letters)

    def volume(self, spec: TensorSpec) -> TensorSpec:
        return as_volume(self.volume_order(spec.shape, 1), spec.dtype, self.volume_order(spec.strides, 0))

    def view(self, array: Array) -> Array:
        """The same memory, over `(N, C, D, H, W)`."""
        order = [self.letters.index(letter) for letter in VOLUME_LETTERS if letter in self.letters]
        return array.transpose(order).reshape(self.volume_order(array.shape, 1))


def channels_first(rank: int) -> DataFormat:
    return DataFormat("NC" + VOLUME_LETTERS[-rank:])


def format_names(rank: int) -> list[str]:
    """Where several have the same number of axes, the first is the default."""
    spatial = VOLUME_LETTERS[-rank:]
    return [batch + name for batch in ("", "N") for name in (f"C{spatial}", f"{spatial}C", spatial)]


def data_format_of(shape: Sequence[int], field: str, rank: int, name: object) -> DataFormat:
    """The format called `name`, or with None the default one, checked against a tensor's shape."""
    known = format_names(rank)
    fitting = [letters for letters in known if len(letters) == len(shape)]
    subject = f"{field} has shape {shown(list(shape))}"
    if name is not None and not (isinstance(name, str) and name.strip().upper() in known):
        raise ArgumentError(f"data_format {shown(name)} is unknown; use {', '.join(known)}", "data_format")
    if name is None and not fitting:
        spatial = ", ".join(VOLUME_LETTERS[-rank:])
        raise ArgumentError(f"{subject}; use (N, C, {spatial}), (C, {spatial}) or ({spatial})", field)
    letters = fitting[0] if name is None else name.strip().upper()
    if letters not in fitting:
        advice = f"use {' or '.join(fitting)}" if fitting else f"this operator takes {rank} to {rank + 2} axes"
        raise ArgumentError(f"data_format {letters} has {len(letters)} axes, but {subject}; {advice}", "data_format")
    if any(length == 0 and letter != "N" for length, letter in zip(shape, letters, strict=True)):
        raise ArgumentError(f"{subject}; only the batch axis may be empty", field)
    return DataFormat(letters)


def likelier_format(shape: Sequence[int], rank: int) -> str | None:
    """For a shape that looks like a colour image's, which the default would misread: the format to give."""
    if len(shape) in (rank + 1, rank + 2) and shape[-1] <= MOST_COLOURS < shape[-rank - 1]:
        return f"N{VOLUME_LETTERS[-rank:]}C"[-len(shape) :]
    return None
