"""This module plans a graph over opened files, and describes each result for the format that will write it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from opserve_core.geometry.data_formats import MOST_COLOURS
from opserve_core.graph import Graph
from opserve_core.images.image import Image
from opserve_core.images.planning import ImagePlan, Result, plan_graph
from opserve_core.operators.problem import is_parameter
from opserve_core.statistics.ranks import Mode

from . import palettes
from .description import Description, Product, Source, channel_axis, sample_axis

_PICTURE_LETTERS = str.maketrans("NDHW", "QZYX")


class Job(NamedTuple):
    """A job is a planned graph, with a product for each of the caller's outputs."""

    plan: ImagePlan
    products: Mapping[str, Product]

    def image_of(self, name: str, outputs: Mapping[str, Any]) -> Image:
        """Return a product's cells, given the planned graph's outputs."""
        return replace(self.products[name].result.image(outputs), axes=self.products[name].axes)


def plan_job(graph: Graph, sources: Mapping[str, Source]) -> Job:
    """Check a graph against its sources, without reading their cells."""
    sources = dict(sources)
    for name, source in sources.items():
        sources[name], graph = palettes.for_graph(source, graph)
    plan, products = plan_graph(graph, {name: source.image for name, source in sources.items()}), {}
    for name, result in plan.results.items():
        source = sources[result.source]._replace(image=plan.images[result.source])
        if is_parameter(name):  # The gradient of a weight has nothing of the image.
            products[name] = Product(Source(Image(source.image.cells)), result, Description(), "Q" * len(result.shape))
        else:
            # A mode is taken of labels, which overviews must then not average.
            has_mode = any(isinstance(step.problem.statistic, Mode) for step in plan.checked.steps)
            is_labels = (has_mode or source.description.is_labels) and result.dtype.kind in "biu"
            source = source._replace(description=replace(source.description, is_labels=is_labels))
            products[name] = product_of(source, result, _axes(source, result, plan))
    return Job(plan, products)


def _axes(source: Source, result: Result, plan: ImagePlan) -> str:
    """Return a letter for each of a result's axes: the source's own, or else what the steps took them for."""
    axes, shape = source.image.axes or "", result.shape
    if "Y" not in axes or "X" not in axes:
        steps = zip(plan.graph.steps, plan.checked.steps, strict=True)
        windowed = [pair for pair in steps if "data_format" in pair[0].operator.definition.fields()]
        if windowed and windowed[0][0].options.get("axes") is None:
            letters = windowed[0][1].problem.data_format.letters.translate(_PICTURE_LETTERS)
            axes = "".join(letters[result.order.index(at)] for at in range(len(shape)))
        else:
            is_spatial = bool(windowed) and len(shape) - 1 in windowed[0][1].problem.data_format.spatial
            has_samples = len(shape) > 2 and not is_spatial and shape[-1] <= MOST_COLOURS
            axes = ("YXS" if has_samples else "YX").rjust(len(shape), "Q")[-len(shape) :]
    has_samples = not source.description.colours and axes.endswith("C") and 1 < shape[-1] <= MOST_COLOURS
    return axes[:-1] + "S" if has_samples else axes


def product_of(source: Source, result: Result, axes: str) -> Product:
    """Return a result with what still holds for it of its source's description."""
    description, before = source.description.on_grid(result.grid), source.image.shape
    if (at := channel_axis(axes)) is not None and (result.shape[at] != before[at] or at in (result.grid or ())):
        lost = description.parts_among("channel_names", "channel_attributes")
        description = replace(description, channels=()).dropping(*lost)
    if colours := description.colours:
        at = sample_axis(axes, before, colours)
        has_other_type = result.dtype != source.image.dtype
        if (at is not None and result.shape[at] != before[at]) or (colours.palette is not None and has_other_type):
            lost = description.parts_among("colours", "profile")
            description = replace(description, colours=None, profile=b"").dropping(*lost)
        elif source.image.alpha and not result.alpha and has_other_type:  # The spread of an alpha band is no opacity.
            plain = colours._replace(extra_samples=("unspecified",) * len(colours.extra_samples), bits=None)
            description = replace(description, colours=plain)
        elif colours.bits and not result.keeps_range:
            description = replace(description, colours=colours._replace(bits=None))
    return Product(source, result, description, axes)
