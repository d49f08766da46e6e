"""Pictures whose cells are indices into a table of colours."""

import numpy as np

from .description import Colours, Image

WHITE = 65535  # in a palette


def has_labels(colours: Colours | None) -> bool:
    """Whether a mean of indices is meaningless. It is not in a gradual palette, such as a microscope's lookup table."""
    if colours is None or colours.palette is None:
        return False
    bends = np.diff(colours.palette.astype(int), n=2)
    return bool(np.abs(bends).max(initial=0) > WHITE // 8)


def painted(image: Image) -> Image:
    """In RGB. Any extra samples follow the colours."""
    indices, description = np.asarray(image.array), image.description.without("nodata")
    colours, axis, axes = description.colours, description.sample_axis(indices.shape), description.axes
    assert colours is not None and colours.palette is not None and axes is not None
    if axis is None:
        indices, axis, axes = indices[..., None], -1, axes + "S"
    samples = np.moveaxis(indices, axis, -1)
    table = (colours.palette.T >> 8).astype(np.uint8) if indices.dtype == np.uint8 else colours.palette.T
    pixels = np.moveaxis(np.concatenate([table[samples[..., 0]], samples[..., 1:]], -1), -1, axis)
    rgb = Colours("rgb", colours.samples + 2, colours.extra_samples)
    return Image(pixels, description._replace(axes=axes, colours=rgb))
