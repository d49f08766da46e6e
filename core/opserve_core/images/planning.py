"""This module plans a graph over images: it chooses each step's axes, rewrites the steps, and describes the results."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from opserve_core.arrays.dtypes import FLOAT_DTYPES, Dtype, limits
from opserve_core.arrays.specs import TensorSpec
from opserve_core.arrays.stored import chunk_shape, spec_of, write_box
from opserve_core.errors import ArgumentError, error_context, shown, suggestion
from opserve_core.graph import CheckedGraph, Graph, Step, check, step_label
from opserve_core.operators.problem import is_parameter

from .axes import arranged, names_its_axes, roles_in, with_axes_by_place
from .grids import Grid, grid_after
from .image import Band, Encoding, Image
from .lazy import Cells, LazyArray, Slices, cells_in, derived, transposed
from .rewriting import HOLE_FIELDS, Alpha, Rewriter, Tensor, keeps_range


@dataclass(frozen=True)
class Result:
    """A result is one output of a graph over images. Its axes are in the order of the image that it comes from."""

    source: str  # This is the name of that image.
    shape: tuple[int, ...]
    dtype: Dtype  # This is the type that the same steps would give for a plain array.
    encoding: Encoding  # This is how the planned graph gives it.
    grid: Grid
    keeps_range: bool  # No cell lies outside the range of the image's, so the image's packing can hold it.
    alpha: Band | None
    tensors: tuple[str, ...]  # These are the planned graph's outputs for it: its cells, and any opacities.
    order: Sequence[int]  # The planned graph has the axes in this order.

    def cells(self, outputs: Mapping[str, Any]) -> Any:
        """Return its cells from the planned graph's outputs, which are read only where the cells are sliced."""
        inverse = np.argsort(self.order).tolist()
        cells, *others = (transposed(outputs[name], inverse) for name in self.tensors)
        if (band := self.alpha) is None:
            return cells

        def read(box: Slices) -> Cells:
            pixels, opacities = np.array(cells_in(cells, box)), cells_in(others[0], box)
            if self.encoding.nodata is not None:
                pixels[opacities == 0] = self.encoding.nodata
            if 0 <= (position := band.position - box[band.axis].start) < pixels.shape[band.axis]:
                np.moveaxis(pixels, band.axis, 0)[position] = np.moveaxis(opacities, band.axis, 0)[position]
            return pixels

        return derived(cells, self.encoding.dtype, read)

    def image(self, outputs: Mapping[str, Any]) -> Image:
        """Return its cells with what they mean."""
        missing = () if self.encoding.nodata is None else (self.encoding.nodata,)
        return Image(self.cells(outputs), missing=missing, packing=self.encoding.packing, alpha=self.alpha)

    def target(self, array: Any, wanted: Encoding) -> Any:
        """Return a target for the planned graph's one output, which writes it into an array in another encoding."""

        def write(box: Slices, cells: Cells) -> None:
            write_box(array, box, self.encoding.convert(cells, box, wanted))

        return transposed(LazyArray(self.shape, self.encoding.dtype, chunk_shape(array), write=write), self.order)

    def encoding_like(self, image: Image) -> Encoding:
        """Return the encoding of the image that it comes from if that can hold it, and otherwise an unpacked one."""
        has_unmarked_holes = self.encoding.nodata is not None and not image.missing
        return image.stored if image.packing and self.keeps_range and not has_unmarked_holes else self.unpacked

    @property
    def unpacked(self) -> Encoding:
        if not (packing := self.encoding.packing):
            return self.encoding
        return Encoding(packing.dtype, None if self.encoding.nodata is None else np.nan)


class ImagePlan(NamedTuple):
    graph: Graph  # It is over plain tensors.
    arrays: Mapping[str, Any]  # These are its inputs. Nothing has been read from them.
    checked: CheckedGraph
    meant: CheckedGraph  # These are the caller's own steps, on the types that the images mean.
    results: Mapping[str, Result]  # They have the names of the caller's outputs.
    images: Mapping[str, Image]  # These are the caller's images, with any holes that a call's `nodata` adds.


def plan_graph(graph: Graph, images: Mapping[str, Image]) -> ImagePlan:
    """Return the graph that does to images' arrays what `graph` does to their meaning, or raise an `ArgumentError`."""
    graph, images = _with_nodata_in_image(graph, images)
    parameters = {name for step in graph.steps for role, name in step.inputs.items() if is_parameter(role)}
    sources = _sources(graph, images, parameters)
    graph, order = _with_axes(graph, images, sources)

    def order_for(name: str, count: int) -> Sequence[int]:
        return order if count == len(order) and name not in parameters and not is_parameter(name) else range(count)

    orders = {name: order_for(name, len(image.shape)) for name, image in images.items()}
    kept_packed = {name: image.packing for name, image in images.items() if image.packing and _needs_integers(graph)}
    rewriter, tensors = Rewriter(), {}
    for name, image in images.items():
        meant = replace(image, packing=None) if name in kept_packed else image
        tensors[name] = _input_tensor(rewriter, name, Image(image.cells) if name in parameters else meant, orders[name])
    specs = {name: TensorSpec([images[name].shape[at] for at in orders[name]], tensors[name].dtype) for name in images}
    on_images = [not images[sources[step.result(step.operator.results[0])]].is_plain for step in graph.steps]
    meant_graph = _check_without_holes(graph, specs, on_images)

    grids: dict[str, Grid] = {name: {} for name in images}
    in_range = dict.fromkeys(images, True)
    for step, checked_step, on_image in zip(graph.steps, meant_graph.steps, on_images, strict=True):
        problem, main = checked_step.problem, _main_input(step, sources, images)
        with error_context(checked_step.label or step.operator.name):
            inputs = {role: tensors[name] for role, name in step.inputs.items()}
            rewritten = rewriter.rewrite(step, problem, inputs, on_image)
        for role, tensor in rewritten.items():
            name = step.result(role)
            tensors[name], grids[name] = tensor, grid_after(grids[main], step, problem)
            in_range[name] = role == "output" and in_range[main] and keeps_range(step, problem)

    results, refs = {}, []
    for name, spec in meant_graph.outputs.items():
        tensor, image, own_order = tensors[name], images[sources[name]], order_for(name, len(spec.shape))
        # An input cannot be an output, and a picture's alpha may have come through every step unchanged.
        own_refs = [tensor.ref, *([tensor.alpha.ref.astype(tensor.dtype)] if tensor.alpha else [])]
        encoding = tensor.encoding._replace(packing=kept_packed.get(sources[name]))
        if tensor.alpha and in_range[name]:
            encoding = image.stored
        grid = grids[name]
        results[name] = Result(
            sources[name],
            tuple(spec.shape[at] for at in np.argsort(own_order)),
            image.dtype if encoding.packing else spec.dtype,
            encoding,
            grid and {own_order[at]: moved for at, moved in grid.items()},
            in_range[name],
            image.alpha if tensor.alpha else None,
            tuple(ref.name for ref in own_refs),
            own_order,
        )
        refs += own_refs
    planned = rewriter._graph_of(*refs)._replace(device=graph.device, output_layout=graph.output_layout)
    arrays = {
        name: rewriter._arrays[name]
        for step in planned.steps
        for name in step.inputs.values()
        if name in rewriter._arrays
    }
    rewriter._arrays.clear()  # A pipeline refers to itself, and would hold them until garbage is collected.
    if graph.is_call and len(planned.steps) == 1:
        planned, arrays, results = _as_call(planned, arrays, results)
    checked = check(planned, {name: spec_of(array) for name, array in arrays.items()})
    return ImagePlan(planned, arrays, checked, meant_graph, results, images)


def _with_nodata_in_image(graph: Graph, images: Mapping[str, Image]) -> tuple[Graph, Mapping[str, Image]]:
    """Move the `nodata` of a lone step into its image, where it names a stored value and costs no further step."""
    step, *others = graph.steps
    if others or (nodata := step.options.get("nodata")) is None:
        return graph, images
    name = step.inputs["input"]
    if name not in images or (images[name].is_plain and nodata != "none"):
        return graph, images
    with error_context(step.operator.name):
        images = {**images, name: images[name].with_nodata(nodata)}
    return graph.with_options([{**step.options, "nodata": None}]), images


def _main_input(step: Step, sources: Mapping[str, str], images: Mapping[str, Image]) -> str:
    """Return the first of a step's tensors that comes from an image, which speaks for the others."""
    names = [step.inputs[role] for role in step.operator.tensors if role in step.inputs and not is_parameter(role)]
    if not names:
        raise ArgumentError(f"{step.operator.name} needs a tensor, and has none", "input")
    return next((name for name in names if not images[sources[name]].is_plain), names[0])


def _sources(graph: Graph, images: Mapping[str, Image], parameters: set[str]) -> dict[str, str]:
    """Return the name of the image that each tensor comes from."""
    sources = {name: name for name in images}
    for position, step in enumerate(graph.steps):
        label = step.name and step_label(position, step.name)
        with error_context(label):
            for role, name in step.inputs.items():
                if name not in sources:
                    rule = f"is not a tensor or an earlier step's result; {suggestion(name, sources)}"
                    raise ArgumentError(f"{role} {shown(name)} {rule}", role)
        source = sources[_main_input(step, sources, images)]
        own = images[source].names
        for name in set(step.inputs.values()) - parameters:
            other = images[sources[name]].names
            if own and other and other != own and set(other) == set(own):
                with error_context(label):
                    raise ArgumentError(f"its tensors have the axes {own} and {other}; transpose one of them", "input")
        sources |= dict.fromkeys(map(step.result, step.operator.results), source)
    return sources


def _with_axes(graph: Graph, images: Mapping[str, Image], sources: Mapping[str, str]) -> tuple[Graph, Sequence[int]]:
    """Return the graph with each step's axes chosen, and the order in which the images' axes then have to be."""
    steps, roles, order = list(graph.steps), {}, list[int]()
    labels = [step_label(at, step.name) if step.name else step.operator.name for at, step in enumerate(steps)]
    step_images = [images[sources[step.result(step.operator.results[0])]] for step in steps]
    for at, image in enumerate(step_images):
        fields = steps[at].operator.definition.fields()
        if image.is_plain or "data_format" not in fields:
            continue
        with error_context(labels[at]):
            step = steps[at] = with_axes_by_place(steps[at], image)
            if "count_include_pad" in fields and step.options.get("count_include_pad") is None:
                step = steps[at] = step._replace(options={**step.options, "count_include_pad": False})
            if image.axes:
                roles[at] = roles_in(step, image)
                if not order and roles[at].fields(step, range(len(image.shape))) is None:
                    order = roles[at].order
    for at, own_roles in roles.items():
        count = len(step_images[at].shape)
        if len(order) == count or not names_its_axes(steps[at]):
            with error_context(labels[at]):
                steps[at] = arranged(steps[at], own_roles, order if len(order) == count else range(count))
    return graph._replace(steps=steps), order


def _needs_integers(graph: Graph) -> bool:
    """Return whether every step only picks among labels, which it can do while they are packed."""
    statistics = [step.operator.definition.statistic_type for step in graph.steps]
    return all(each is not None and not set(each.dtypes) & set(FLOAT_DTYPES) for each in statistics)


def _input_tensor(rewriter: Rewriter, name: str, image: Image, order: Sequence[int]) -> Tensor:
    if image.alpha is None or image.packing or image.dtype.kind != "u":
        ref = rewriter.named_input(name, transposed(image.cells_as(image.decoded), order))
        return Tensor(ref, image.dtype, image.decoded, nan_is_missing=image.nan_is_missing)
    opacities = rewriter.named_input(f"{name}_alpha", transposed(image.opacities(), order))
    band = image.alpha._replace(axis=order.index(image.alpha.axis))
    ref = rewriter.named_input(name, transposed(image.cells, order))
    return Tensor(ref, image.dtype, Encoding(image.dtype), Alpha(opacities, band, int(limits(image.dtype)[1])))


def _check_without_holes(graph: Graph, specs: Mapping[str, TensorSpec], on_images: Sequence[bool]) -> CheckedGraph:
    """Check the caller's steps on the types that the images mean. Weights are taken in whatever type suits those."""
    options, specs = [], dict(specs)
    for step, on_image in zip(graph.steps, on_images, strict=True):
        options.append({name: value for name, value in step.options.items() if not on_image or name not in HOLE_FIELDS})
    graph = graph.with_options(options)
    for count, (step, on_image) in enumerate(zip(graph.steps, on_images, strict=True)):
        weights = [name for role, name in step.inputs.items() if is_parameter(role) and name in specs]
        if on_image and weights and "nodata" in step.operator.definition.fields():
            earlier = check(Graph(graph.steps[:count]), specs).tensors if count else specs
            dtype = earlier[step.inputs["input"]].dtype
            wanted = dtype if dtype in FLOAT_DTYPES else np.dtype("float32")
            specs |= {name: TensorSpec(specs[name].shape, wanted) for name in weights}
    return check(graph, specs)


def _as_call(
    graph: Graph, arrays: Mapping[str, Any], results: Mapping[str, Result]
) -> tuple[Graph, dict[str, Any], dict[str, Result]]:
    """Return a graph of one step as the single call that the caller made."""
    (step,) = graph.steps
    call = Step("", step.operator, {role: role for role in step.inputs}, step.options)
    return (
        graph._replace(steps=[call], outputs=list(results)),
        {role: arrays[name] for role, name in step.inputs.items()},
        {name: replace(result, tensors=(name,)) for name, result in results.items()},
    )
