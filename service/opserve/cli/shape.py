"""This module defines `opserve shape OPERATOR`."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import typer

from opserve_core.arrays.dtypes import DTYPES, FLOAT_DTYPES
from opserve_core.errors import suggestion
from opserve_core.geometry.windows import AXIS_NAMES, Axis
from opserve_core.graph import Graph, Step
from opserve_core.images.image import Image
from opserve_core.images.lazy import LazyArray
from opserve_core.operators import Operator
from opserve_core.operators.problem import Problem, is_parameter
from opserve_core.tables import table
from opserve_files import formats
from opserve_files.addresses import Address
from opserve_files.description import Source
from opserve_files.fields import parse_value
from opserve_files.graphs import note_on_reading
from opserve_files.products import plan_job

from .flags import (
    build_command,
    example_flags,
    given_options,
    operator_help,
    operator_options,
    option,
    tensor_addresses,
)
from .usage import UsageError, note, size_text

_COLUMNS = "axis", "input", "padding", "kernel", "dilation", "span", "stride", "output"


def _source(address: Address, dtype: str, resources: contextlib.ExitStack) -> Source:
    """Return the file that a flag names, or an array of the shape that it gives, which has no cells."""
    if formats.format_named_by(address):
        return formats.read(address, resources)
    value = parse_value(address.text)
    shape = value if isinstance(value, list) else [value]
    if not all(type(length) is int and 0 <= length < 2**63 for length in shape):
        raise UsageError(f"{address}: give a shape, such as 8,64,112,112, or a file")
    if is_parameter(address.field) and DTYPES[dtype] not in FLOAT_DTYPES:
        dtype = "float32"
    return Source(Image(LazyArray(shape, "int64" if address.field == "indices" else DTYPES[dtype])))


def _remarks(name: str, axis: Axis) -> Iterator[str]:
    _, end = axis.bounds(axis.out - 1)
    if end < axis.size:
        yield f"{name}: no window reaches the input's last {axis.size - max(end, 0)} of {axis.size} cells"
    if end - axis.size > axis.after:
        yield f"{name}: by ceil_mode, the last window ends {end - axis.size - axis.after} past the padding"


def _row(name: str, axis: Axis) -> tuple[object, ...]:
    if axis.parts > 1:
        cells = f"up to {axis.most_taps}"
        return name, axis.size, "0:0", cells, 1, cells, f"{axis.stride}/{axis.parts}", axis.out
    return (
        name,
        axis.size,
        f"{axis.before}:{axis.after}",
        axis.kernel,
        axis.dilation,
        axis.extent,
        axis.stride,
        axis.out,
    )


def _geometry(problem: Problem) -> list[str]:
    axes = dict(zip(AXIS_NAMES[problem.rank], problem.axes[-problem.rank :], strict=True))
    rows = [_row(name, axis) for name, axis in axes.items()]
    remarks = [remark for item in axes.items() for remark in _remarks(*item)]
    if problem.footprint is not None:
        remarks.append(f"footprint: {problem.taps_per_window} of {problem.footprint.size} cells")
    return ["", *table([_COLUMNS, *rows]), *remarks]


def _shape(operator: Operator, flags: dict[str, Any]) -> None:
    if (dtype := flags["dtype"]) not in DTYPES:
        raise UsageError(f"--dtype {dtype} is unknown; {suggestion(dtype, DTYPES)}")
    options, addresses = given_options(operator, flags), tensor_addresses(operator.tensors, flags)
    with contextlib.ExitStack() as resources:
        sources = {name: _source(address, dtype, resources) for name, address in addresses.items()}
        plan = plan_job(Graph([Step("", operator, {role: role for role in sources}, options)]), sources).plan
    field, first = next(iter(sources.items()))
    if reading := note_on_reading(field, first.image, operator.rank, options):
        note(reading)
    problem = plan.meant.steps[0].problem
    tensors = [*problem.inputs.items(), *problem.outputs.items()]
    lines = table([(name, spec.dtype, list(spec.shape), size_text(spec.nbytes)) for name, spec in tensors])
    typer.echo("\n".join(lines + _geometry(problem) if problem.family.has_window else lines))


def command(operator: Operator) -> Any:
    usual_dtype = operator.example.get("input", {}).get("dtype", "float32")
    options = [
        *operator_options(operator, "SHAPE"),
        option("dtype", "NAME", "The dtype of tensors that are given as shapes.", default=usual_dtype),
    ]
    example = example_flags(operator, lambda _, tensor: ",".join(map(str, tensor["shape"])))
    about = operator_help("shape", operator, "A SHAPE is 8,3,32,32, 8x3x32x32 or a file.", example)
    return build_command(operator.name, about, options, functools.partial(_shape, operator))
