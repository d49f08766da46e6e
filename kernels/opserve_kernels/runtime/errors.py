"""What the kernels raise about devices."""

from opserve_core.errors import ArgumentError


class NoSuchDeviceError(ArgumentError):
    """The named device is missing or unusable."""


class DeviceLostError(RuntimeError):
    """A CUDA error has poisoned this process: no later GPU call can succeed."""
