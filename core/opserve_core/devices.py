"""This module reads the names that callers give to devices."""

import numbers
import re
from typing import TypeAlias

from opserve_core.errors import ArgumentError, shown

Device: TypeAlias = int | str | None


def device_name(device: object) -> str:
    """Return a device's name as "auto", "cpu", "cuda" or "cuda:N", whether or not there is such a device."""
    if isinstance(device, float) and device.is_integer():
        device = int(device)
    text = "auto" if device is None else ""
    if isinstance(device, str | numbers.Integral):
        text = str(device).strip().lower()
    if text in ("auto", "cpu", "cuda"):
        return text
    if text == "-1":
        return "cpu"
    if index := re.fullmatch(r"(?:cuda:)?([0-9]{1,18})", text):
        return f"cuda:{int(index[1])}"
    rule = 'use a GPU\'s index, -1, "cpu", "cuda", "cuda:N" or "auto"'
    raise ArgumentError(f"device {shown(device)} is not a device name; {rule}", "device")
