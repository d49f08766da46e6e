"""`opserve shape OPERATOR`."""

from collections.abc import Iterator
from typing import Any

import typer

from opserve_core.arrays.dtypes import DTYPES, FLOAT_DTYPES
from opserve_core.arrays.stored import spec_of
from opserve_core.errors import suggestion
from opserve_core.geometry.windows import AXIS_NAMES, Axis
from opserve_core.operators import Operator
from opserve_core.operators.problem import Problem, is_parameter
from opserve_core.tables import table
from opserve_kernels import TensorSpec

from ..settings import flag
from .flags import build_command, example_flags, operator_options, option, plan
from .tensors import load_tensors, say_if_misread
from .usage import Mistake, size_text
from .values import names_a_file, parse_value

_COLUMNS = "axis", "input", "padding", "kernel", "dilation", "span", "stride", "output"


def _spec(field: str, text: str, dtype: str) -> TensorSpec:
    value = parse_value(text)
    shape = value if isinstance(value, list) else [value]
    if not all(type(length) is int and 0 <= length < 2**63 for length in shape):
        raise Mistake(f"{flag(field)} {text}: give a shape, such as 8,64,112,112, or a file")
    if is_parameter(field) and DTYPES[dtype] not in FLOAT_DTYPES:
        dtype = "float32"
    return TensorSpec(shape, "int64" if field == "indices" else DTYPES[dtype])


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
        raise Mistake(f"--dtype {dtype} is unknown; {suggestion(dtype, DTYPES)}")
    given = [field for field in operator.tensors if flags[field] is not None]
    files = [field for field in given if names_a_file(flags[field])]
    specs = {field: _spec(field, flags[field], dtype) for field in given if field not in files}
    if files:
        arrays, arrangement = load_tensors(operator, files, flags)
        specs, flags = specs | {name: spec_of(array) for name, array in arrays.items()}, flags | arrangement.fields
    elif flags["data_format"] is None and flags.get("axes") is None:
        say_if_misread(given[0], specs[given[0]].shape, operator.rank)
    problem = plan(operator, specs, flags)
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
    return build_command("shape", operator, _shape, options, "A SHAPE is 8,3,32,32, 8x3x32x32 or a file.", example)
