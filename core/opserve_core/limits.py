"""What a service limits, in the terms in which a caller can work it out too."""

from typing import NamedTuple

BYTES_PER_WORK = 8  # that a kernel reads or writes in the time of one tap


def flag(name: str) -> str:
    """As a command spells a setting or a field, and so as a refusal cites a limit."""
    return "--" + name.replace("_", "-")


class Limits(NamedTuple):
    """As `GET /limits` gives them, under the names of their settings."""

    max_body_bytes: int
    max_output_bytes: int
    max_work: int
