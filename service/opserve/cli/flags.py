"""An operator's fields as flags."""

import inspect
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Annotated, Any

import typer

from opserve_core.operators import Operator
from opserve_core.operators.fields import PAIRS, POSITIVE
from opserve_core.operators.problem import Problem
from opserve_kernels import ArgumentError, DeviceLostError, TensorSpec

from ..settings import flag
from .usage import Mistake, parameter
from .values import parse_footprint, parse_number, parse_value

_SHORT = {"kernel_size": ["-k"], "stride": ["-s"], "padding": ["-p"], "dilation": ["-d"]}
_PARSERS: dict[str, Callable[[str], Any]] = {"nodata": parse_number, "footprint": parse_footprint}
_METAVARS = {"nodata": "NUMBER", "footprint": "CELLS", "min_count": "INT"}
_FOOTPRINTS = " --footprint takes disc, rows such as '0,1,0; 1,1,1; 0,1,0', a nested list, or a file."
_VALUES = "A window flag takes 3, or one value per axis: 3,5 or 3x5 or '[3, 5]'."
_PADDINGS = " --padding also takes same, valid, or before:after for each axis: 0:1,0:1."


def option(
    name: str, metavar: str, about: str | None, *aliases: str, default: Any = None, required: bool = False
) -> inspect.Parameter:
    declared = typer.Option(flag(name), *aliases, metavar=metavar, help=about)
    return parameter(name, Annotated[str | None, declared], inspect.Parameter.empty if required else default)


def operator_options(operator: Operator, tensor_metavar: str, without: Collection[str] = ()) -> list[inspect.Parameter]:
    tensors, others = [], []
    for name, field in operator.definition.fields().items():
        about, required = field.about, field.is_required
        if name in operator.tensors:
            tensors.append(option(name, tensor_metavar, about, required=required))
        elif name in without:
            continue
        elif isinstance(field.default, bool):
            switch = typer.Option(f"{flag(name)}/{flag('no_' + name)}", help=about)
            others.append(parameter(name, Annotated[bool, switch], field.default))
        else:
            metavar = _METAVARS.get(name, "NAME" if field.forms[0]["type"] == "string" else "INTS")
            default = None if required or field.default is None else str(field.default)
            others.append(option(name, metavar, about, *_SHORT.get(name, ()), default=default, required=required))
    return tensors + others


def plan(operator: Operator, specs: Mapping[str, TensorSpec], flags: Mapping[str, Any]) -> Problem:
    return operator.problem(**specs, **window_fields(operator, flags))


def window_fields(operator: Operator, flags: Mapping[str, Any]) -> dict[str, Any]:
    """The operator's fields that are not tensors."""
    return {
        name: _PARSERS.get(name, parse_value)(flags[name]) if isinstance(flags[name], str) else flags[name]
        for name in operator.definition.option_names()
        if flags.get(name) is not None
    }


def example_flags(operator: Operator, tensor_text: Callable[[str, Mapping[str, Any]], str]) -> list[str]:
    """The table's example request, as flags."""
    flags = []
    for name, value in operator.example.items():
        text = tensor_text(name, value) if name in operator.tensors else re.sub(r"[\[\] ]", "", str(value))
        flags.append(f"{_SHORT.get(name, [flag(name)])[0]} {text}")
    return flags


def build_command(
    verb: str,
    operator: Operator,
    act: Callable[[Operator, dict[str, Any]], None],
    options: Sequence[inspect.Parameter],
    notes: str,
    example: Sequence[str],
) -> Any:
    def callback(**flags: Any) -> None:
        try:
            act(operator, flags)
        except (ArgumentError, DeviceLostError) as error:
            raise Mistake(str(error)) from None

    callback.__signature__ = inspect.Signature(options)  # type: ignore[attr-defined]
    callback.__annotations__ = {option.name: option.annotation for option in options}
    forms = [form for field in operator.definition.fields().values() for form in field.forms]
    values = (_VALUES if POSITIVE in forms else "") + (_PADDINGS if PAIRS in forms else "")
    values += _FOOTPRINTS if "footprint" in operator.definition.fields() else ""
    invocation = " ".join(["opserve", verb, operator.name, *example])
    single = typer.Typer(add_completion=False, rich_markup_mode=None)
    single.command(
        operator.name,
        help=f"{operator.summary}.\n\n{notes} {values}\n\n\b\nExample:\n  {invocation}",
        context_settings={"token_normalize_func": lambda token: token.replace("_", "-")},
    )(callback)
    return typer.main.get_command(single)
