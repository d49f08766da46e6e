"""`opserve run OPERATOR`."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any

import typer

from opserve_core.arrays.specs import TensorSpec
from opserve_core.arrays.stored import chunk_shape, spec_of
from opserve_core.arrays.targets import target_arguments
from opserve_core.operators import OPERATORS, Operator
from opserve_core.operators.functions import as_tuple
from opserve_core.operators.problem import Problem
from opserve_core.tables import table

from . import images
from .arrangement import Arrangement, Tensors
from .description import Description, Image
from .executors import operators_for
from .files import FILES_HELP
from .flags import build_command, example_flags, operator_options, option, plan, window_fields
from .outputs import Output
from .progress import progress_bars
from .results import result_description
from .stored_arrays import Transposed
from .tensors import load_tensors
from .usage import ApiKey, Url, parameter
from .values import names_a_file


class _Counted:
    """This array passes on what is written to it, and reports how many bytes that was."""

    def __init__(self, target: Any, report: Callable[[int], None]) -> None:
        self._target, self._report = target, report
        self.shape, self.dtype, self.chunks = target.shape, target.dtype, chunk_shape(target)

    def __setitem__(self, box: tuple[slice, ...], values: Any) -> None:
        self._target[box] = values
        self._report(values.nbytes)


def _compute(problem: Problem, sources: Tensors, targets: Tensors, flags: Mapping[str, Any]) -> Tensors:
    operator, written = OPERATORS[problem.name], 0
    arguments = {**sources, **window_fields(operator, flags), "device": flags["device"]}
    with progress_bars("sent", "received", "written") as report, operators_for(flags, report) as ops:

        def count(nbytes: int) -> None:
            nonlocal written
            written += nbytes
            report("written", written, problem.output_bytes)

        counted = {name: _Counted(target, count) for name, target in targets.items()}
        results = getattr(ops, operator.function_name)(**arguments, **target_arguments(counted))
    return dict(zip(problem.outputs, as_tuple(results), strict=True))


def _describe_result(
    output: Output,
    problem: Problem,
    specs: Mapping[str, TensorSpec],
    arrangement: Arrangement,
    flags: Mapping[str, Any],
) -> Description:
    """Check that the file can hold the results, and say what it keeps of the input's description."""
    name, *others = problem.outputs
    if others and not output.holds_several:
        raise ValueError(f"{problem.name} gives {', '.join(problem.outputs)}; write a .npz or a .zarr")
    description, shape = result_description(problem, arrangement, flags), specs[name].shape
    if output.suffix in images.FORMATS:
        description = description._replace(axes=arrangement.picture_axes(problem.data_format, shape))
        if description.colours and description.colours.samples != description.samples(shape):
            description = description.without_colours()
    elif output.is_named_ome and not description.axes:
        description = description._replace(axes=arrangement.picture_axes(problem.data_format, shape).replace("Q", "T"))
    if len(description.channels) != (1 if (at := description.channel_axis) is None else shape[at]):
        description = description.without("channel_names", "channel_attributes")
    return output.fit(specs, description)


def _run(operator: Operator, flags: dict[str, Any]) -> None:
    inputs = {name: flags[name] for name in operator.tensors if flags[name]}
    if names_a_file(flags.get("footprint") or ""):
        inputs["footprint"] = flags["footprint"]
    output = Output(flags["output"], inputs, flags["overwrite"])
    with output.drafting():
        sources, arrangement = load_tensors(operator, operator.tensors, flags)
        flags = flags | arrangement.fields
        if not output.holds_several:
            flags["return_indices"] = False
        problem = plan(operator, {name: spec_of(source) for name, source in sources.items()}, flags)
        if problem.output_bytes >= 2**63:
            raise MemoryError(f"the results would take {problem.output_bytes} bytes")
        with output.blamed():
            in_files = {name: arrangement.file_spec(name, spec) for name, spec in problem.outputs.items()}
            description = _describe_result(output, problem, in_files, arrangement, flags)
        input = next(iter(sources.values()))
        targets = output.open_arrays(
            in_files, Image(input.in_file if isinstance(input, Transposed) else input, description)
        )
        results = _compute(problem, sources, arrangement.for_operator(targets), flags)
        del sources, input  # the output may replace an input, which Windows refuses while that is mapped
        output.finish({} if targets else arrangement.for_files(results), description)
    output.say_what_is_dropped(description)
    stored = in_files | {name: target.in_file for name, target in targets.items() if isinstance(target, Transposed)}
    rows = [(output.address_of(name, len(stored)), spec.dtype, list(spec.shape)) for name, spec in stored.items()]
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
