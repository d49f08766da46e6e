"""This module has the error for a file that cannot be read or written, and words the causes that libraries give."""

import contextlib
import importlib
import os
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from opserve_core.errors import ArgumentError

# It makes a context in which any error is about one file. A damaged chunk, or a full disk, shows only in mid-run.
ErrorContext: TypeAlias = Callable[[], contextlib.AbstractContextManager[None]]


class FileError(ArgumentError):
    """A file cannot be read or written. The message names the file, and then the cause."""


@contextlib.contextmanager
def about_file(subject: str, field: str | None = None) -> Iterator[None]:
    """Turn whatever a format's library raises, which is a dozen kinds of error, into a `FileError`."""
    try:
        yield
    except FileError:
        raise
    except Exception as error:
        raise FileError(f"{subject}: {_cause(error)}", field) from error


def _cause(error: BaseException) -> str:
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno)
    if isinstance(error, OSError) and error.__cause__:  # rasterio's own message only points to GDAL's.
        return _cause(error.__cause__)
    if isinstance(error, MemoryError):
        return "there is not enough memory for it"
    if type(error) is KeyError:
        return f"it is damaged, as it lacks {error}"
    return str(error) or f"it is damaged ({type(error).__name__})"


def library(name: str, extra: str) -> Any:
    """Import a library that only some files need, or say which extra brings it."""
    try:
        return importlib.import_module(name)
    except ImportError:
        raise ValueError(f'it needs the extra "{extra}"; in the checkout, run pip install ".[{extra}]"') from None
