"""What all commands share: mistakes, the flags that name a service, and tables."""

import inspect
from typing import Annotated, Any

import typer

Url = Annotated[
    str | None,
    typer.Option("--url", envvar="OPSERVE_URL", metavar="URL", help="Ask this service. By default, work in process."),
]
ApiKey = Annotated[
    str | None, typer.Option("--api-key", metavar="KEY", help="The service's key. By default, OPSERVE_API_KEY.")
]


class Mistake(Exception):
    """Ends the command with its sentence, as one line, and status 2."""


def note(sentence: str) -> None:
    typer.echo(f"note: {sentence}", err=True)


def parameter(name: str, annotation: Any, default: Any = None) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def size_text(nbytes: int) -> str:
    for unit, scale in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if nbytes >= scale:
            return f"{nbytes / scale:.1f} {unit}"
    return f"{nbytes} bytes"
