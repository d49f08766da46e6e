"""This package runs operators on arrays and images in files. Only `apply` and `pyramid` are public."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api import apply, pyramid

__all__ = ["apply", "pyramid"]


def __getattr__(name: str) -> Any:
    """Import the two functions only when they are asked for, so that the command starts without NumPy."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import api

    return getattr(api, name)
