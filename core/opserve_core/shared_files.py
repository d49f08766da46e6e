"""What the service and the SDK agree on about shared memory.

A region is a file. Its owner holds a lock on it, which the system lifts when the owner dies.
"""

from collections.abc import Iterable
from itertools import accumulate
from pathlib import Path

FOLDER = Path("/dev/shm")
_ALIGNMENT = 64


def offsets_of(sizes: Iterable[int]) -> list[int]:
    """Where tensors of so many bytes start when they are laid one after another, and where they all end."""
    return [0, *accumulate(-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes)]


def is_locked(file: int) -> bool:
    """By somebody else."""
    import fcntl  # not on Windows

    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    fcntl.flock(file, fcntl.LOCK_UN)
    return False
