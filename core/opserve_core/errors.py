"""This module holds the error for a bad argument, and the helpers that word its message."""

import contextlib
import difflib
import reprlib
from collections.abc import Collection, Iterator

_short = reprlib.Repr()
_short.maxlist = _short.maxtuple = 8


class ArgumentError(ValueError):
    """An argument, tensor or index breaks one of the operator's rules. `field` names it."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


@contextlib.contextmanager
def error_context(subject: str, kinds: tuple[type[Exception], ...] = (ArgumentError,)) -> Iterator[None]:
    """Start the message of an error of these kinds with what it is about, such as an operator's name or a step's."""
    try:
        yield
    except kinds as error:
        if subject:
            error.args = (f"{subject}: {error}",)
        raise


def shown(value: object) -> str:
    """Return a caller's value as text that is short enough for a message."""
    return _short.repr(value)


def suggestion(name: str, known: Collection[str]) -> str:
    """Return the end of a message about an unknown name: the nearest known one, or else the first few."""
    nearest = [other for other in known if other.startswith((f"{name}_", f"{name}."))]
    if nearest := nearest or difflib.get_close_matches(name[:80].lower(), list(known)[:500], 1):
        return f"did you mean {shown(nearest[0])}?"
    if not known:
        return "there are none"
    return f"use {', '.join(shown(other)[1:-1] for other in list(known)[:20])}{', ...' if len(known) > 20 else ''}"
