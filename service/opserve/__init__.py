"""This package is the opserve service and its command line. `create_app` returns the service as a FastAPI app."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .http.app import create_app

__all__ = ["create_app"]


def __getattr__(name: str) -> object:
    # The import waits until now, because the command line imports this package and mostly needs no FastAPI.
    if name == "create_app":
        from .http.app import create_app

        return create_app
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
