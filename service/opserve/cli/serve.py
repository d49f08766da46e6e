"""This module defines `opserve serve`, whose flags are made from the settings."""

import inspect
from typing import Annotated, Any, NoReturn

import typer
from pydantic import ByteSize, ValidationError
from pydantic.fields import FieldInfo

from ..settings import Settings, flag, variable
from .usage import parameter


def _option(setting: str, field: FieldInfo) -> inspect.Parameter:
    """Return a setting's flag. It is taken as text, so that flags and variables are read by the same rules."""
    default = field.default
    if isinstance(default, bool):
        return parameter(setting, Annotated[bool | None, typer.Option(flag(setting), help=field.description)])
    kinds: dict[object, str] = {ByteSize: "SIZE", int: "N", float: "SECONDS"}
    option = typer.Option(
        flag(setting),
        help=field.description,
        metavar=kinds.get(field.annotation, setting.rpartition("_")[2].upper()),
        show_default=default not in (None, ())
        and (default.human_readable() if isinstance(default, ByteSize) else str(default)),
    )
    kind: Any = list[str] if default == () else str
    return parameter(setting, Annotated[kind | None, option])


def _fail(message: str, status: int) -> NoReturn:
    typer.echo(f"opserve serve: {message}", err=True)
    raise typer.Exit(status)


def serve(**flags: Any) -> None:
    """Start the service.

    Each flag is also a variable: --api-key is OPSERVE_API_KEY. A size is in bytes, or has a unit: 64MiB, 2GB.

    Example: opserve serve --host 0.0.0.0 --api-key "$KEY" --max-body-bytes 64MiB
    """
    given = {setting: value for setting, value in flags.items() if value not in (None, [])}
    try:
        settings = Settings(**given)
    except ValidationError as error:
        finding = error.errors()[0]
        rule = finding["msg"].removeprefix("Value error, ")
        if not finding["loc"]:
            _fail(rule, 2)
        setting = str(finding["loc"][0])
        value = "" if setting == "api_key" else f" is {finding['input']!r}"
        _fail(f"{flag(setting) if setting in given else variable(setting)}{value}: {rule}", 2)

    # These are imported late, to keep --help quick.
    from ..errors import StartupError
    from ..hosts.uvicorn import server

    try:
        server.serve(settings)
    except StartupError as error:
        _fail(str(error), 1)


_options = [_option(setting, field) for setting, field in Settings.model_fields.items()]
serve.__signature__ = inspect.Signature(_options)  # type: ignore[attr-defined]
serve.__annotations__ = {option.name: option.annotation for option in _options}
