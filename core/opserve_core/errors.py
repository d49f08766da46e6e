"""How a bad argument is refused."""

import reprlib

_short = reprlib.Repr()
_short.maxlist = _short.maxtuple = 8


def shown(value: object) -> str:
    """A caller's value, cut to fit in a sentence."""
    return _short.repr(value)


class ArgumentError(ValueError):
    """An argument, tensor or index breaks one of the operator's rules. `field` names it."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field
