"""This module defines `opserve verify OPERATOR`."""

import contextlib
import functools
from dataclasses import replace
from typing import Any

import numpy as np
import typer

from opserve_core.graph import Graph, Step
from opserve_core.images.image import Image
from opserve_core.images.lazy import cells_in, transposed, whole
from opserve_core.limits import flag
from opserve_core.operators import Operator
from opserve_files import formats, palettes
from opserve_files.products import plan_job
from opserve_kernels.testing import Question, report_on

from .flags import (
    FILES_HELP,
    build_command,
    example_flags,
    given_options,
    operator_help,
    operator_options,
    option,
    tensor_addresses,
)
from .usage import UsageError


def _tolerance(text: str | None) -> float | None:
    try:
        return None if text is None else float(text)
    except ValueError:
        raise UsageError(f"--tolerance {text}: give a number that is not negative, such as 1e-3") from None


def _as_stored(image: Image) -> Image:
    """Return the cells that somebody's own kernel would be given: still packed, and with alpha as one more band."""
    plain = replace(image, packing=None, alpha=None)
    return plain if plain.decoded.dtype == plain.dtype else replace(plain, mask=None)


def _in_memory(array: Any) -> Any:
    return np.asarray(cells_in(array, whole(array.shape)), order="C")


def _verify(operator: Operator, flags: dict[str, Any]) -> None:
    if not (to_check := tensor_addresses(operator.results, flags)):
        raise UsageError(f"give a result to check: {' or '.join(map(flag, operator.results))}")
    inputs = tensor_addresses(operator.tensors, flags)
    graph = Graph([Step("", operator, {role: role for role in inputs}, given_options(operator, flags))])
    with contextlib.ExitStack() as resources:
        opened = {name: palettes.for_graph(formats.read(each, resources), graph) for name, each in inputs.items()}
        sources = {name: source._replace(image=_as_stored(source.image)) for name, (source, _) in opened.items()}
        plan = plan_job(next(iter(opened.values()))[1], sources).plan
        if not plan.graph.is_call:
            raise UsageError("the result's type cannot hold the file's missing value; give --nodata none")
        tensors, results = {name: _in_memory(array) for name, array in plan.arrays.items()}, {}
        for name, address in to_check.items():
            cells, order = (
                palettes.for_graph(formats.read(address, resources), graph)[0].image.cells,
                plan.results[name].order,
            )
            results[name] = _in_memory(transposed(cells, order) if len(order) == len(cells.shape) else cells)
    options = {name: value for name, value in plan.graph.steps[0].options.items() if value is not None}
    question = Question(operator, tensors, options)
    report = report_on(question, results, _tolerance(flags["tolerance"]), flags.get("ties", "first"))
    typer.echo(report.text)
    raise typer.Exit(0 if report.passed else 1)


def command(operator: Operator) -> Any:
    results = operator.results
    about = (
        "For sums: the error allowed, as a share of the terms' total magnitude. The default grows with their number."
    )
    options = [
        *operator_options(operator, "FILE", without=("return_indices", "indices_dtype")),
        *(option(name, "FILE", f"Your {name}, to be checked.") for name in results),
        option("tolerance", "SHARE", about),
    ]
    if "indices" in results:
        options.append(option("ties", "first|any", "Which of a window's tied cells may win.", default="first"))
    example = [*example_flags(operator, lambda name, _: f"{name}.npy"), f"{flag(results[0])} mine.npy"]
    about = operator_help("verify", operator, FILES_HELP, example)
    return build_command(operator.name, about, options, functools.partial(_verify, operator))
