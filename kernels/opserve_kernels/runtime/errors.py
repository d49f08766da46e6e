"""This module defines the errors that the kernels raise about devices."""

from opserve_core.errors import ArgumentError


class NoSuchDeviceError(ArgumentError):
    """The named device is missing or unusable."""


class DeviceLostError(RuntimeError):
    """A CUDA error has left this process in a state in which no later GPU call can succeed."""
