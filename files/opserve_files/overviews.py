"""This module makes a smaller copy of an image: the next of a file's overviews, or of a pyramid's levels."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import opserve_kernels
from opserve_core.arrays.dtypes import BOOL, FLOAT_DTYPES
from opserve_core.arrays.specs import TensorSpec
from opserve_core.devices import Device
from opserve_core.graph import Graph, Step
from opserve_core.images.image import Image
from opserve_core.images.planning import ImagePlan, plan_graph
from opserve_core.operators import OPERATORS

from .computing import compute
from .raw_arrays import Scratch

METHODS = {"mean": "avgpool", "mode": "modepool", "median": "medianpool", "max": "maxpool", "min": "minpool"}


def plan_shrinking(image: Image, steps: Sequence[int], method: str, device: Device = None) -> ImagePlan:
    """Plan to merge so many cells along each axis into one. The result has the image's type."""
    axes = [at for at, step in enumerate(steps) if step > 1] or [len(steps) - 1]
    operator = OPERATORS[f"{METHODS[method]}{len(axes)}d"]
    options: dict[str, Any] = {"kernel_size": [steps[at] for at in axes], "ceil_mode": True, "axes": axes}
    if method == "mean" and image.dtype.kind in "iu" and image.dtype.itemsize == 8:
        options["output_dtype"] = image.dtype.name
    graph = Graph([Step("", operator, {"input": "input"}, options)], ["output"], device)
    return plan_graph(graph, {"input": image})


def shrunk_by(plan: ImagePlan, ops: Any, scratch: Scratch | None) -> Image:
    """Run such a plan. Without scratch space, the result is in memory."""
    specs = {name: TensorSpec(spec.shape, spec.dtype) for name, spec in plan.checked.outputs.items()}
    outputs = compute(plan, ops, {name: scratch.array(spec) for name, spec in specs.items()} if scratch else {})
    return replace(plan.results["output"].image(outputs), axes=plan.images["input"].axes)


def shrunk(image: Image, steps: Sequence[int], is_labels: bool, scratch: Scratch) -> Image:
    """Return an image's next overview, made in this process."""
    has_mode = image.dtype == BOOL or (is_labels and image.dtype not in FLOAT_DTYPES)
    return shrunk_by(plan_shrinking(image, steps, "mode" if has_mode else "mean"), opserve_kernels, scratch)
