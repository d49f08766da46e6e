"""This module chooses where a command's work runs: in this process, or on the service that `--url` names."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import opserve_kernels
from opserve_core.pieces.progress import Progress

from .usage import UsageError


@contextlib.contextmanager
def operators_for(flags: Mapping[str, Any], progress: Progress | None = None) -> Iterator[Any]:
    """Give an object that has a function for each operator: the kernels' module, or a client."""
    if not flags["url"]:
        try:
            yield opserve_kernels
        except opserve_kernels.DeviceLostError as error:
            raise UsageError(str(error)) from None
        return

    from opserve_client import Client, OpserveError  # It is slow to import.

    try:
        with Client(flags["url"], api_key=flags["api_key"], progress=progress) as client:
            yield client
    except OpserveError as error:
        raise UsageError(str(error)) from None
