"""This module decides whether a picture's cells stay indices into its palette, or become its colours."""

from dataclasses import replace

import numpy as np

from opserve_core.arguments import as_list
from opserve_core.errors import ArgumentError
from opserve_core.graph import Graph, Step
from opserve_core.images.image import Image
from opserve_core.images.lazy import Cells, LazyArray, Slices, cells_in
from opserve_core.operators.ranks import MedianPool

from .description import WHITE, Colours, Source, sample_axis


def _is_gradual(palette: Cells) -> bool:
    """Return whether a mean of indices has a meaning, as it does in a microscope's lookup table."""
    return bool(np.abs(np.diff(palette.astype(int), n=2)).max(initial=0) <= WHITE // 8)


def _only_picks(step: Step) -> bool:
    return step.operator.is_exact and "data_format" in step.operator.definition.fields()


def painted(source: Source) -> Source:
    """Return a picture with a palette as RGB. Any extra samples, or the palette's opacities, follow the colours."""
    image, colours = source.image, source.description.colours
    assert colours is not None and colours.palette is not None and image.axes is not None
    table: Cells = (colours.palette.T >> 8).astype(np.uint8) if image.dtype.itemsize == 1 else colours.palette.T
    extra_samples = colours.extra_samples
    if colours.opacities:
        opacities = np.frombuffer(colours.opacities.ljust(len(table), b"\xff")[: len(table)], np.uint8)
        table, extra_samples = np.column_stack([table, opacities]), ("unassalpha",)
    own_axis = sample_axis(image.axes, image.shape, colours)
    axis, rgb = (
        len(image.shape) if own_axis is None else own_axis,
        Colours("rgb", 3 + len(extra_samples), extra_samples),
    )
    shape = (*image.shape[:axis], rgb.samples, *image.shape[axis + 1 :])

    def indices_box(box: Slices) -> Slices:
        return box[:-1] if own_axis is None else (*box[:axis], slice(0, colours.samples), *box[axis + 1 :])

    def read(box: Slices) -> Cells:
        indices = cells_in(image.cells, indices_box(box)).astype(table.dtype, copy=False)
        samples = indices[..., None] if own_axis is None else np.moveaxis(indices, axis, -1)
        return np.moveaxis(np.concatenate([table[samples[..., 0]], samples[..., 1:]], -1)[..., box[axis]], -1, axis)

    def read_mask(box: Slices) -> Cells:
        holes = image.holes(cells_in(image.cells, indices_box(box)), indices_box(box))
        holes = holes[..., None] if own_axis is None else holes.take([0], axis)
        return np.repeat(~holes, box[axis].stop - box[axis].start, axis)

    pixels = Image(
        LazyArray(shape, table.dtype, read=read),
        image.axes + "S" * (own_axis is None),
        mask=LazyArray(shape, bool, read=read_mask) if image.has_holes else None,
        alpha=rgb.alpha(axis),
    )
    return source._replace(image=pixels, description=replace(source.description, colours=rgb, channels=()))


def _with_axis_of_colours(step: Step, count: int, counts_indices: bool) -> Step:
    """Return a step that was given the axes of `count` indices, for the colours that take their place."""
    options = dict(step.options)
    if isinstance(name := options.get("data_format"), str) and len(name) == count:
        options["data_format"] = name.upper().replace("C", "N") + "C"
    if counts_indices and (axes := options.get("axes")) is not None:
        options["axes"] = [at + count if type(at) is int and at < 0 else at for at in as_list(axes) or [axes]]
    return step._replace(options=options)


def for_graph(source: Source, graph: Graph) -> tuple[Source, Graph]:
    """Return a source in the form in which a graph is to work on it, and the graph for that form."""
    colours, steps = source.description.colours, graph.steps
    only_picks = all(map(_only_picks, steps))
    if colours and colours.photometric == "cielab" and not only_picks:
        raise ArgumentError("CIELAB mixes signed and unsigned samples, which cannot be summed; save it as RGB", "input")
    if colours is None or colours.palette is None:
        return source, graph
    is_png = source.description.convention == "png"
    only_ranks = all(issubclass(step.operator.definition, MedianPool) and step.operator.is_exact for step in steps)
    if only_ranks if is_png else only_picks or _is_gradual(colours.palette):
        return source, graph
    if not is_png and any(step.options.get("nodata") not in (None, "none") for step in steps):
        rule = "names an index, but a palette's mean is of its colours; use a mode or a median"
        raise ArgumentError(f"nodata {rule}", "nodata")
    count = len(source.image.shape)
    return painted(source), graph._replace(steps=[_with_axis_of_colours(step, count, not is_png) for step in steps])
