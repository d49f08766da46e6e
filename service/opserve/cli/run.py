"""`opserve run OPERATOR`."""

import functools
from collections.abc import Mapping
from typing import Annotated, Any

import typer

from opserve_client import Client, OpserveError
from opserve_core.operators import Operator
from opserve_core.operators.functions import as_tuple
from opserve_core.problem import Problem
from opserve_core.tables import table
from opserve_core.targets import target_arguments
from opserve_core.tensors import TensorSpec

from . import images
from .files import FILES_HELP, ZARR
from .flags import build_command, example_flags, operator_options, option, plan, window_fields
from .local import compute_in_pieces, specs_of
from .outputs import Output
from .progress import progress_bars
from .tensors import Arrangement, Tensors, load_tensors
from .usage import ApiKey, Mistake, Url, parameter


def _ask_service(problem: Problem, sources: Tensors, targets: Tensors, flags: Mapping[str, Any]) -> Tensors:
    operator = Operator(problem.definition, problem.rank)
    arguments = {**sources, **window_fields(operator, flags), "device": flags["device"]}
    try:
        with (
            progress_bars("sent", "received") as report,
            Client(flags["url"], api_key=flags["api_key"], progress=report) as client,
        ):
            results = getattr(client, operator.function_name)(**arguments, **target_arguments(targets))
    except OpserveError as error:
        raise Mistake(str(error)) from None
    return dict(zip(problem.outputs, as_tuple(results), strict=True))


def _compute_here(problem: Problem, sources: Tensors, targets: Tensors, flags: Mapping[str, Any]) -> Tensors:
    options = window_fields(Operator(problem.definition, problem.rank), flags)
    with progress_bars("written") as report:
        written = functools.partial(report, "written")
        return compute_in_pieces(problem, options, sources, targets, flags["device"], written)


def _image_axes(output: Output, problem: Problem, arrangement: Arrangement) -> str:
    """Check that the file can hold the results, and say what an image's axes would be."""
    first, *others = problem.outputs.values()
    shape = arrangement.file_shape(first.shape)
    axes = arrangement.axes_to_write(problem.data_format, shape)
    with output.blamed():
        if others and not output.holds_several:
            raise ValueError(f"{problem.name} gives {', '.join(problem.outputs)}; write a .npz or a .zarr")
        if output.suffix in images.SUFFIXES:
            images.check_holds(output.suffix, shape, first.dtype, axes)
    return axes


def _run(operator: Operator, flags: dict[str, Any]) -> None:
    output = Output(flags["output"], [flags[name] for name in operator.tensors if flags[name]], flags["overwrite"])
    with output.drafting():
        sources, arrangement = load_tensors(operator, operator.tensors, flags)
        flags = flags | {"data_format": arrangement.data_format}
        if not output.holds_several:
            flags["return_indices"] = False
        problem = plan(operator, specs_of(sources), flags)  # for a service too: a mistake should not cost an upload
        if problem.output_bytes >= 2**63:
            raise MemoryError(f"the results would take {problem.output_bytes} bytes")
        image_axes = _image_axes(output, problem, arrangement)
        in_files = {
            name: TensorSpec(arrangement.file_shape(spec.shape, name), spec.dtype)
            for name, spec in problem.outputs.items()
        }
        targets = output.open_arrays(in_files, next(iter(sources.values())))
        compute = _ask_service if flags["url"] else _compute_here
        if arrangement.order:  # an image is in memory anyway
            results = arrangement.for_files(compute(problem, sources, {}, flags))
            for name, target in targets.items():
                target[()] = results[name]
        else:
            results = compute(problem, sources, targets, flags)
        output.finish(results, image_axes)
    is_group = output.holds_several and (output.suffix != ZARR or len(in_files) > 1)
    rows = [
        (f"{output.text}:{name}" if is_group else output.text, spec.dtype, list(spec.shape))
        for name, spec in in_files.items()
    ]
    typer.echo("\n".join(table(rows)))


def command(operator: Operator) -> Any:
    about = (
        f"A .npz, .zarr or GROUP.zarr/NAME for {', '.join(operator.results)}; "
        "or a .npy, .png or .tif for one result, without indices."
    )
    overwrite = typer.Option("--overwrite", help="Replace a Zarr group or an archive even if other data is lost.")
    options = [
        *operator_options(operator, "FILE"),
        option("output", "FILE", about, "-o", required=True),
        parameter("overwrite", Annotated[bool, overwrite], False),
        option("device", "NAME", "cpu, cuda, cuda:N, or auto, which in process is the CPU.", default="auto"),
        parameter("url", Url),
        parameter("api_key", ApiKey),
    ]
    example = [*example_flags(operator, lambda name, _: f"{name}.npy"), "-o results.npz"]
    return build_command("run", operator, _run, options, FILES_HELP, example)
