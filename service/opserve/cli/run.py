"""`opserve run OPERATOR`."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import typer
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TransferSpeedColumn

from opserve_client import Client, OpserveError
from opserve_core.operators import Operator
from opserve_core.problem import Problem

from . import images
from .files import ARCHIVE, FILES_HELP, Arrays, saving, suffix_of
from .flags import build_command, example_flags, operator_options, option, parameter, plan, window_fields
from .local import compute, specs_of
from .tensors import Arrangement, load_tensors
from .usage import ApiKey, Mistake, Url, table

LONG_TRANSFER_SECONDS = 0.5


@contextlib.contextmanager
def _progress_bar() -> Iterator[Callable[[str, int, int | None], None]]:
    """A bar for each direction, which appears only on a terminal, and only once a call has taken long."""
    console, started = Console(stderr=True), time.monotonic()
    columns = TextColumn("{task.description}"), BarColumn(), DownloadColumn(binary_units=True), TransferSpeedColumn()
    bars = Progress(*columns, console=console, transient=True)
    tasks = {direction: bars.add_task(direction, total=None, visible=False) for direction in ("sent", "received")}

    def report(direction: str, done: int, total: int | None) -> None:
        bars.update(tasks[direction], completed=done, total=total, visible=True)
        if console.is_terminal and time.monotonic() - started > LONG_TRANSFER_SECONDS:
            bars.start()

    try:
        yield report
    finally:
        if bars.live.is_started:
            bars.stop()


def _ask_service(operator: Operator, problem: Problem, arrays: Arrays, flags: dict[str, Any]) -> Arrays:
    try:
        with _progress_bar() as report, Client(flags["url"], api_key=flags["api_key"], progress=report) as client:
            method = getattr(client, operator.function_name)
            results = method(**arrays, **window_fields(operator, flags), device=flags["device"])
    except OpserveError as error:
        raise Mistake(str(error)) from None
    return dict(zip(problem.outputs, results if isinstance(results, tuple) else [results], strict=True))


def _image_axes(path: str, problem: Problem, arrangement: Arrangement) -> str:
    """Check that the file can hold the results, and say what an image's axes would be."""
    first, *others = problem.outputs.values()
    if others and suffix_of(path) != ARCHIVE:
        raise Mistake(f"--output {path}: {problem.name} gives {', '.join(problem.outputs)}; write a .npz")
    shape = arrangement.file_shape(first.shape)
    axes = arrangement.axes_to_write(problem.data_format, shape)
    if suffix_of(path) in images.SUFFIXES:
        try:
            images.check_holds(suffix_of(path), shape, first.dtype, axes)
        except ValueError as error:
            raise Mistake(f"--output {path}: {error}") from None
    return axes


def _run(operator: Operator, flags: dict[str, Any]) -> None:
    path = flags["output"]
    is_archive = suffix_of(path) == ARCHIVE
    with saving(path) as save:
        arrays, arrangement = load_tensors(operator, operator.tensors, flags)
        flags = flags | {"data_format": arrangement.data_format} | ({} if is_archive else {"return_indices": False})
        problem = plan(operator, specs_of(arrays), flags)  # for a service too: a mistake should not cost an upload
        image_axes = _image_axes(path, problem, arrangement)
        if flags["url"]:
            results = _ask_service(operator, problem, arrays, flags)
        else:
            results = compute(problem, arrays, flags["device"])
        results = arrangement.for_files(results)
        save(results, image_axes)
    rows = [
        (f"{path}:{name}" if is_archive else path, array.dtype, list(array.shape)) for name, array in results.items()
    ]
    typer.echo("\n".join(table(rows)))


def command(operator: Operator) -> Any:
    about = f"A .npz for {', '.join(operator.results)}; or a .npy, .png or .tif for one result, without indices."
    options = [
        *operator_options(operator, "FILE"),
        option("output", "FILE", about, "-o", required=True),
        option("device", "NAME", "cpu, cuda, cuda:N, or auto, which in process is the CPU.", default="auto"),
        parameter("url", Url),
        parameter("api_key", ApiKey),
    ]
    example = [*example_flags(operator, lambda name, _: f"{name}.npy"), "-o results.npz"]
    return build_command("run", operator, _run, options, FILES_HELP, example)
