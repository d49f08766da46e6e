"""This module says what a service limits, in terms that a caller can work out too."""

from typing import NamedTuple

BYTES_PER_WORK = 8  # A kernel reads or writes this many bytes in the time of one tap.


def flag(name: str) -> str:
    """Return the command-line flag for a setting or a field, which is also how a refusal cites a limit."""
    return "--" + name.replace("_", "-")


class Limits(NamedTuple):
    """These are the limits that `GET /limits` gives, under the names of their settings."""

    max_body_bytes: int
    max_output_bytes: int
    max_work: int
