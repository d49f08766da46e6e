"""`opserve shape OPERATOR`."""

from collections.abc import Iterator
from typing import Any

import typer

from opserve_core.dtypes import DTYPES
from opserve_core.operators import Operator
from opserve_core.problem import Problem
from opserve_core.windows import AXIS_NAMES, Axis
from opserve_kernels import TensorSpec

from ..requests.validation import suggestion
from ..settings import flag
from .files import load
from .flags import build_command, example_flags, operator_options, option, parse_value, plan
from .usage import Mistake, size_text, table

_COLUMNS = "axis", "input", "padding", "kernel", "dilation", "span", "stride", "output"


def _spec(field: str, text: str, dtype: str) -> TensorSpec:
    if ".np" in text:
        array = load(text, field)
        return TensorSpec(array.shape, array.dtype)
    value = parse_value(text)
    shape = value if isinstance(value, list) else [value]
    if not all(type(length) is int and 0 <= length < 2**63 for length in shape):
        raise Mistake(f"{flag(field)} {text}: give a shape, such as 8,64,112,112, or a .npy file")
    return TensorSpec(shape, "int64" if field == "indices" else DTYPES[dtype])


def _remarks(name: str, axis: Axis) -> Iterator[str]:
    end = (axis.out - 1) * axis.stride - axis.before + axis.extent
    if end < axis.size:
        yield f"{name}: no window reaches the input's last {axis.size - max(end, 0)} of {axis.size} cells"
    if axis.overhang > axis.after:
        yield f"{name}: by ceil_mode, the last window ends {axis.overhang - axis.after} past the padding"


def _geometry(problem: Problem) -> list[str]:
    axes = dict(zip(AXIS_NAMES[problem.rank], problem.axes[-problem.rank :], strict=True))
    rows = [
        (name, a.size, f"{a.before}:{a.after}", a.kernel, a.dilation, a.extent, a.stride, a.out)
        for name, a in axes.items()
    ]
    return ["", *table([_COLUMNS, *rows]), *(remark for item in axes.items() for remark in _remarks(*item))]


def _shape(operator: Operator, flags: dict[str, Any]) -> None:
    if (dtype := flags["dtype"]) not in DTYPES:
        raise Mistake(f"--dtype {dtype} is unknown; {suggestion(dtype, DTYPES)}")
    specs = {field: _spec(field, flags[field], dtype) for field in operator.tensors if flags[field] is not None}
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
    return build_command("shape", operator, _shape, options, "A SHAPE is 8,3,32,32, 8x3x32x32 or a .npy file.", example)
