"""This package is the SDK for an opserve service. Layer objects are in `nn`, `adept` and `torch`.

Only the names in `__all__` are public here.
"""

from opserve_core.errors import ArgumentError

from ._requests import TensorInfo
from .client import AsyncClient, Client
from .errors import (
    InvalidArgumentError,
    OpserveError,
    TooLargeError,
    TransportError,
    UnauthorizedError,
    UnavailableError,
)
from .pipeline import Pipeline, Ref

__all__ = [
    "ArgumentError",
    "AsyncClient",
    "Client",
    "InvalidArgumentError",
    "OpserveError",
    "Pipeline",
    "Ref",
    "TensorInfo",
    "TooLargeError",
    "TransportError",
    "UnauthorizedError",
    "UnavailableError",
]
