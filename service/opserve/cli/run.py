"""This module defines `opserve run OPERATOR` and `opserve run pipeline`."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import typer

from opserve_core.graph import Graph, Step
from opserve_core.operators import Operator
from opserve_files.addresses import Address
from opserve_files.description import Source
from opserve_files.errors import FileError
from opserve_files.fields import parse_nodata, parse_value
from opserve_files.folders import Folder, is_folder_of_files
from opserve_files.formats.base import Format
from opserve_files.formats.numpy_files import Npz
from opserve_files.graphs import note_on_reading, with_nodata, with_shared_axes
from opserve_files.running import GraphMaker, Written, run_on_files
from opserve_files.steps import INPUT, read_steps

from .executors import operators_for
from .flags import (
    FILES_HELP,
    build_command,
    example_flags,
    footprint_file,
    given_options,
    operator_help,
    operator_options,
    option,
    tensor_addresses,
)
from .progress import progress_bars
from .usage import ApiKey, Url, UsageError, complain, note, parameter, print_written

_FOLDERS = " With a folder as --input and another as -o, each file is done under its own name."
_PIPELINE = f"""Run several steps on a file, of any size, and write the last one's output.

The steps are those of a /pipeline request, in which the file is the tensor "input". {FILES_HELP}{_FOLDERS}

\b
Example:
  opserve run pipeline --steps top_hat.json --input stack.ome.tif -o flat.ome.tif"""


def _run_files(
    make_graph: GraphMaker, inputs: Mapping[str, Address], flags: Mapping[str, Any], others: Sequence[Address | None]
) -> None:
    """Run on the files that the flags name, or on each file of a folder."""
    output, (main, first) = Address("output", flags["output"], may_pick=False), next(iter(inputs.items()))
    other_inputs = [address.path for address in others if address]
    run = functools.partial(run_on_files, make_graph, overwrite=flags["overwrite"], other_inputs=other_inputs)
    if not is_folder_of_files(first):
        with progress_bars("sent", "received", "written") as report, operators_for(flags, report) as ops:
            written = run(inputs, output, ops=ops, progress=functools.partial(report, "written"))
        print_written(written)
        return
    folder, failures = Folder.of(first, output), 0
    with progress_bars("files", counts_bytes=False) as report, operators_for(flags) as ops:

        def run_one(input: Address, target: Address) -> Written:
            return run({**inputs, main: input}, target, ops=ops)

        for done, outcome in enumerate(folder.run(run_one), 1):
            if isinstance(outcome, FileError):
                complain(str(outcome))
                failures += 1
            else:
                print_written(outcome)
            report("files", done, len(folder.pairs))
    if folder.others:
        note(f"these are not arrays or images, and were left out: {', '.join(folder.others)}.")
    if failures:
        raise UsageError(f"{failures} of {len(folder.pairs)} files failed, and the others were written")


def _run_operator(operator: Operator, flags: dict[str, Any]) -> None:
    options, inputs = given_options(operator, flags), tensor_addresses(operator.tensors, flags)

    def make_graph(sources: Mapping[str, Source], output: Format) -> tuple[Graph, Mapping[str, Source]]:
        field, first = next(iter(sources.items()))
        are_plain = all(source.image.is_plain for source in sources.values())
        if are_plain and (reading := note_on_reading(field, first.image, operator.rank, options)):
            note(reading)
        own = dict(options)
        if "indices" in operator.results:
            if own.get("return_indices") and not output.holds_several:
                note(f"{output.address.text} holds one array, and so no indices; write a .npz or a .zarr for them.")
            is_wanted = own.get("return_indices", are_plain or isinstance(output, Npz))
            own["return_indices"] = is_wanted and output.holds_several
        step = Step("", operator, {role: role for role in sources}, own)
        return Graph([step], device=flags["device"]), sources

    _run_files(make_graph, inputs, flags, [footprint_file(flags)])


def _run_pipeline(flags: dict[str, Any]) -> None:
    steps = Address("steps", flags["steps"])
    axes = None if flags["axes"] is None else parse_value(flags["axes"])
    graph = with_shared_axes(read_steps(steps), flags["data_format"], axes)._replace(device=flags["device"])
    nodata = None if flags["nodata"] is None else "none" if (value := parse_nodata(flags["nodata"])) is None else value

    def make_graph(sources: Mapping[str, Source], output: Format) -> tuple[Graph, Mapping[str, Source]]:
        return graph, {INPUT: with_nodata(sources[INPUT], nodata)}

    _run_files(make_graph, tensor_addresses([INPUT], flags), flags, [steps])


def _common_options(about_output: str) -> list[inspect.Parameter]:
    overwrite = typer.Option("--overwrite", help="Replace the output even if an input, or other data, is lost.")
    return [
        option("output", "FILE", about_output, "-o", required=True),
        parameter("overwrite", Annotated[bool, overwrite], False),
        option("device", "NAME", "cpu, cuda, cuda:N, or auto, which in process is the CPU.", default="auto"),
        parameter("url", Url),
        parameter("api_key", ApiKey),
    ]


def command(operator: Operator) -> Any:
    about = (
        f"A .npz, .zarr or GROUP.zarr/NAME for {', '.join(operator.results)}; "
        "or a .npy, .png or .tif for one result, without indices."
    )
    example = [*example_flags(operator, lambda name, _: f"{name}.npy"), "-o results.npz"]
    options = [*operator_options(operator, "FILE"), *_common_options(about)]
    about = operator_help("run", operator, FILES_HELP + _FOLDERS, example)
    return build_command(operator.name, about, options, functools.partial(_run_operator, operator))


def pipeline_command() -> Any:
    options = [
        option("steps", "FILE.json", "A list of steps, each with a name, an op and its fields.", required=True),
        option("input", "FILE", 'The tensor "input".', required=True),
        option("nodata", "NUMBER", "Cells with this value are holes, beside the file's own. none turns those off."),
        option("data_format", "NAME", "What the axes are, such as HWC, for the steps that do not say."),
        option("axes", "INTS", "The axes that windows move along, for the steps that do not say."),
        *_common_options("A .npy, .npz, .png, .tif, .zarr or GROUP.zarr/NAME."),
    ]
    return build_command("pipeline", _PIPELINE, options, _run_pipeline)
