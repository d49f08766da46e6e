"""This module has what all commands share: errors, notes, and the flags that name a service."""

import inspect
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from opserve_core.tables import table

if TYPE_CHECKING:
    from opserve_files.running import Written

Url = Annotated[
    str | None,
    typer.Option("--url", envvar="OPSERVE_URL", metavar="URL", help="Ask this service. By default, work in process."),
]
ApiKey = Annotated[
    str | None, typer.Option("--api-key", metavar="KEY", help="The service's key. By default, OPSERVE_API_KEY.")
]


class UsageError(Exception):
    """This error ends the command with its message, as one line, and with status 2."""


def _printable(text: str) -> str:
    """Return text as one plain line. File names and servers' messages may hold line breaks or terminal escapes."""
    return "".join(sign if sign.isprintable() else repr(sign)[1:-1] for sign in text)


def complain(message: str) -> None:
    print(f"opserve: {_printable(message)}", file=sys.stderr)


def note(message: str) -> None:
    print(f"note: {_printable(message)}", file=sys.stderr)


def print_written(written: "Written") -> None:
    for message in written.notes:
        note(message)
    print("\n".join(table([(_printable(name), dtype, list(shape)) for name, dtype, shape in written.arrays])))


def parameter(name: str, annotation: Any, default: Any = None) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def size_text(nbytes: int) -> str:
    for unit, scale in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if nbytes >= scale:
            return f"{nbytes / scale:.1f} {unit}"
    return f"{nbytes} bytes"
