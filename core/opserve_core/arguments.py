"""This module checks callers' numbers, lists and flags, and puts each kind in one form."""

import numbers
from collections.abc import Sequence

import numpy as np

from opserve_core.errors import ArgumentError, shown

WINDOW_MAX = 2**31 - 1


def flag(value: object, field: str) -> bool:
    if not isinstance(value, int | np.bool_ | None) or value not in (None, 0, 1):
        raise ArgumentError(f"{field} is true or false, not {shown(value)}", field)
    return bool(value)


def as_list(value: object) -> list[object] | None:
    if isinstance(value, np.ndarray):
        value = value.tolist()
    return list(value) if isinstance(value, list | tuple) else None


def integer(value: object, field: str, least: int, most: int) -> int:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise ArgumentError(f"{field} takes integers, not {shown(value)}", field)
    if not least <= int(value) <= most:
        raise ArgumentError(f"{field} {shown(int(value))} is out of range; use {least} to {most}", field)
    return int(value)


def real(value: object, field: str, least: float, most: float) -> float:
    """Return a number as a float, if it lies from `least` to `most`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise ArgumentError(f"{field} takes a number, not {shown(value)}", field)
    if not (least <= value and value <= most):  # type: ignore[operator]
        raise ArgumentError(f"{field} {shown(value)} is out of range; use {least} to {most}", field)
    return float(value)


def lengths(value: object, field: str, counts: Sequence[int]) -> tuple[int, ...]:
    """Check a shape-like argument, which must have one of `counts` entries, and return its lengths."""
    entries = as_list(value)
    if entries is None or len(entries) not in counts:
        allowed = " or ".join(map(str, counts))
        raise ArgumentError(f"{field} {shown(value)} must be a list of {allowed} integers", field)
    return tuple(integer(entry, field, 0, 2**63 - 1) for entry in entries)


def entries_per_axis(value: object, field: str, rank: int) -> list[object]:
    """Return an entry for each axis, from a value that is one entry, or a list of one or of `rank`."""
    entries = as_list(value)
    if entries is None:
        entries = [value]
    if len(entries) not in (1, rank):
        rule = f"give one, or one for each of the {rank} axes" if rank > 1 else "there is one axis"
        raise ArgumentError(f"{field} {shown(value)} has {len(entries)} entries; {rule}", field)
    return entries * (rank // len(entries))


def per_axis(value: object, field: str, rank: int, least: int = 1) -> tuple[int, ...]:
    """Check a window's field, and return an integer for each axis."""
    return tuple(integer(entry, field, least, WINDOW_MAX) for entry in entries_per_axis(value, field, rank))
