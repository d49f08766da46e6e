"""This module plans one operator on a picture that is a request's body. It means what the same bytes mean in a file."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opserve_core.arrays.specs import TensorSpec
from opserve_core.errors import ArgumentError
from opserve_core.graph import Graph, Step
from opserve_core.images.lazy import cells_in, whole
from opserve_core.operators import Operator

from .errors import about_file
from .formats.pictures import Jpeg, Png, PngWriter
from .products import Job, plan_job

MEDIA_TYPES = ("image/png", "image/jpeg")

_input_errors = functools.partial(about_file, "the picture cannot be read", "input")


class PicturePlan:
    """A picture's plan has the graph to run and its inputs' shapes. Making it decodes nothing."""

    def __init__(self, job: Job) -> None:
        self._job = job
        with about_file("the reply is a PNG", "input"):
            self._writer = PngWriter(job.products["output"])
        self.graph: Graph = job.plan.graph
        self.inputs: Mapping[str, TensorSpec] = job.plan.checked.inputs

    def decode(self) -> dict[str, NDArray[Any]]:
        """Return the graph's inputs, row-major, or raise an `ArgumentError` if the pixels are damaged."""
        arrays = self._job.plan.arrays
        return {name: np.ascontiguousarray(cells_in(array, whole(array.shape))) for name, array in arrays.items()}

    def encode(self, outputs: Mapping[str, NDArray[Any]]) -> bytes:
        """Return a PNG, given every one of the graph's outputs by name."""
        return self._writer.encode(self._job.image_of("output", outputs))


def plan_picture(data: bytes, media_type: str, operator: Operator, options: Mapping[str, Any]) -> PicturePlan:
    """Read a picture's header and plan an operator on it, or raise an `ArgumentError`.

    `options` are the fields that the caller gave, as `fields.parse_fields` returns them. As with a file, the first
    bytes say whether it is a PNG or a JPEG.
    """
    data = bytes(data)
    picture_format = next((each for each in (Png, Jpeg) if data.startswith(each.magics)), None)
    if picture_format is None or media_type not in MEDIA_TYPES:
        raise ArgumentError(f"the body is no PNG and no JPEG, though its Content-Type is {media_type}", "input")
    with _input_errors():
        source = picture_format.parse(data, _input_errors)
    options = {name: "none" if name == "nodata" and value is None else value for name, value in options.items()}
    graph = Graph([Step("", operator, {"input": "input"}, options)], ["output"])
    return PicturePlan(plan_job(graph, {"input": source}))
