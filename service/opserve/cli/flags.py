"""This module makes a command from an operator's definition: its fields are the flags."""

import inspect
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Annotated, Any

import typer

from opserve_core.limits import flag
from opserve_core.operators import Operator
from opserve_core.operators.call import Field
from opserve_core.operators.fields import PAIRS, POSITIVE
from opserve_files.addresses import Address
from opserve_files.fields import parse_fields
from opserve_files.footprints import names_a_file, read_footprint

from .usage import parameter

FILES_HELP = (
    "A FILE is a .npy, .zarr, .png, .jpg or .tif. Of a .npz or a Zarr group, it is the only array or "
    "image, the one named like the flag, or FILE:NAME, which also picks one of a TIFF's series."
)
_SHORT = {"kernel_size": ["-k"], "stride": ["-s"], "padding": ["-p"], "dilation": ["-d"]}
_METAVARS = {"string": "NAME", "number": "NUMBER"}  # The keys are the types of a field's first form.
_FOOTPRINTS = " --footprint takes disc, rows such as '0,1,0; 1,1,1; 0,1,0', a nested list, or a file."
_VALUES = "A window flag takes 3, or one value per axis: 3,5 or 3x5 or '[3, 5]'."
_PADDINGS = " --padding also takes same, valid, or before:after for each axis: 0:1,0:1."
_ON_IMAGES = {
    "nodata": " It adds to a file's own holes, and none turns those off.",
    "holes": " An image's are kept by default.",
    "count_include_pad": " On an image it is false.",
    "return_indices": " By default a .npz has them, and so has the .zarr of an array that is no image.",
    "axes": " An image's may be given by name.",
}


def option(
    name: str, metavar: str, about: str | None, *aliases: str, default: Any = None, required: bool = False
) -> inspect.Parameter:
    """Return a flag that takes text."""
    declared = typer.Option(flag(name), *aliases, metavar=metavar, help=about)
    return parameter(name, Annotated[str | None, declared], inspect.Parameter.empty if required else default)


def _field_option(name: str, field: Field) -> inspect.Parameter:
    """Return a field's flag. It is None unless it is given, since a default may depend on the file."""
    about, kind = field.about + _ON_IMAGES.get(name, ""), field.forms[0]["type"]
    if kind == "boolean":
        return parameter(name, Annotated[bool | None, typer.Option(f"{flag(name)}/{flag('no_' + name)}", help=about)])
    about += "" if field.is_required or field.default is None else f"  [default: {field.default}]"
    metavar = "CELLS" if name == "footprint" else _METAVARS.get(kind, "INT" if len(field.forms) == 1 else "INTS")
    return option(name, metavar, about, *_SHORT.get(name, ()), required=field.is_required)


def operator_options(operator: Operator, tensor_metavar: str, without: Collection[str] = ()) -> list[inspect.Parameter]:
    """Return a flag for each of an operator's tensors, and then for each of its other fields."""
    fields = operator.definition.fields()
    tensors = [
        option(name, tensor_metavar, fields[name].about, required=fields[name].is_required)
        for name in operator.definition.tensor_names()
    ]
    return tensors + [
        _field_option(name, fields[name]) for name in operator.definition.option_names() if name not in without
    ]


def footprint_file(flags: Mapping[str, Any]) -> Address | None:
    address = Address("footprint", flags.get("footprint") or "")
    return address if names_a_file(address) else None


def given_options(operator: Operator, flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields that were given, other than tensors. `--nodata none` gives "none"."""
    texts = {name: str(flags[name]) for name in operator.definition.option_names() if flags.get(name) is not None}
    if file := footprint_file(flags):
        del texts["footprint"]
    options = parse_fields(operator, texts) | ({"footprint": read_footprint(file)} if file else {})
    return options | ({"nodata": "none"} if "nodata" in options and options["nodata"] is None else {})


def tensor_addresses(names: Collection[str], flags: Mapping[str, Any]) -> dict[str, Address]:
    return {name: Address(name, flags[name]) for name in names if flags[name] is not None}


def example_flags(operator: Operator, tensor_text: Callable[[str, Mapping[str, Any]], str]) -> list[str]:
    """Return the operator's example request as flags."""
    flags = []
    for name, value in operator.example.items():
        text = tensor_text(name, value) if name in operator.tensors else re.sub(r"[\[\] ]", "", str(value))
        flags.append(f"{_SHORT.get(name, [flag(name)])[0]} {text}")
    return flags


def operator_help(verb: str, operator: Operator, notes: str, example: Sequence[str]) -> str:
    forms = [form for field in operator.definition.fields().values() for form in field.forms]
    values = (_VALUES if POSITIVE in forms else "") + (_PADDINGS if PAIRS in forms else "")
    values += _FOOTPRINTS if "footprint" in operator.definition.fields() else ""
    invocation = " ".join(["opserve", verb, operator.name, *example])
    return f"{operator.summary}.\n\n{notes} {values}\n\n\b\nExample:\n  {invocation}"


def build_command(
    name: str, about: str, options: Sequence[inspect.Parameter], act: Callable[[dict[str, Any]], None]
) -> Any:
    """Return a command that calls `act` with its flags."""

    def callback(**flags: Any) -> None:
        act(flags)

    callback.__signature__ = inspect.Signature(options)  # type: ignore[attr-defined]
    callback.__annotations__ = {option.name: option.annotation for option in options}
    single = typer.Typer(add_completion=False, rich_markup_mode=None)
    settings = {"token_normalize_func": lambda token: token.replace("_", "-")}
    single.command(name, help=about, context_settings=settings)(callback)
    return typer.main.get_command(single)
