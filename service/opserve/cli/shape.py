"""`opserve shape OPERATOR`."""

from collections.abc import Iterator
from typing import Any

import typer

from opserve_core.dtypes import DTYPES
from opserve_core.operators import Operator
from opserve_core.problem import Problem
from opserve_core.tables import table
from opserve_core.windows import AXIS_NAMES, Axis
from opserve_kernels import TensorSpec

from ..requests.validation import suggestion
from ..settings import flag
from .files import format_of, path_and_member
from .flags import build_command, example_flags, operator_options, option, parse_value, plan
from .local import specs_of
from .tensors import load_tensors, say_if_misread
from .usage import Mistake, size_text

_COLUMNS = "axis", "input", "padding", "kernel", "dilation", "span", "stride", "output"


def _spec(field: str, text: str, dtype: str) -> TensorSpec:
    value = parse_value(text)
    shape = value if isinstance(value, list) else [value]
    if not all(type(length) is int and 0 <= length < 2**63 for length in shape):
        raise Mistake(f"{flag(field)} {text}: give a shape, such as 8,64,112,112, or a file")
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
    return ["", *table([_COLUMNS, *rows]), *(remark for item in axes.items() for remark in _remarks(*item))]


def _shape(operator: Operator, flags: dict[str, Any]) -> None:
    if (dtype := flags["dtype"]) not in DTYPES:
        raise Mistake(f"--dtype {dtype} is unknown; {suggestion(dtype, DTYPES)}")
    given = [field for field in operator.tensors if flags[field] is not None]
    files = [field for field in given if format_of(path_and_member(flags[field])[0])]
    specs = {field: _spec(field, flags[field], dtype) for field in given if field not in files}
    if files:
        arrays, arrangement = load_tensors(operator, files, flags)
        specs, flags = specs | specs_of(arrays), flags | {"data_format": arrangement.data_format}
    elif flags["data_format"] is None:
        say_if_misread(given[0], specs[given[0]].shape, operator.rank)
    problem = plan(operator, specs, flags)
    tensors = [*problem.inputs.items(), *problem.outputs.items()]
    lines = table([(name, spec.dtype, list(spec.shape), size_text(spec.nbytes)) for name, spec in tensors])
    typer.echo("\n".join(lines + _geometry(problem) if problem.has_window else lines))


def command(operator: Operator) -> Any:
    options = [
        *operator_options(operator, "SHAPE"),
        option("dtype", "NAME", "The dtype of tensors that are given as shapes.", default="float32"),
    ]
    example = example_flags(operator, lambda _, tensor: ",".join(map(str, tensor["shape"])))
    return build_command("shape", operator, _shape, options, "A SHAPE is 8,3,32,32, 8x3x32x32 or a file.", example)
