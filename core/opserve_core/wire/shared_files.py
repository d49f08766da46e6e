"""This module holds what the service and the SDK agree on about shared memory.

A region is a file. Its owner holds a lock on it, which the system lifts when the owner dies.
"""

import contextlib
import os
import secrets
from collections.abc import Iterable
from itertools import accumulate
from pathlib import Path

FOLDER = Path("/dev/shm")
_ALIGNMENT = 64
_SDK_PREFIX, _RANDOM_DIGITS = "opserve-sdk-", 32


def new_name() -> str:
    """Return a new name for one of the SDK's regions."""
    return _SDK_PREFIX + secrets.token_hex(_RANDOM_DIGITS // 2)


def is_sdk_name(name: str) -> bool:
    return name.startswith(_SDK_PREFIX)


def offsets_of(sizes: Iterable[int]) -> list[int]:
    """Return where tensors of these sizes start when they are laid one after another, and where they all end."""
    return [0, *accumulate(-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes)]


def is_locked(file: int) -> bool:
    """Return whether another process has locked this file."""
    import fcntl  # Windows has no such module.

    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    fcntl.flock(file, fcntl.LOCK_UN)
    return False


def remove_leftovers() -> None:
    """Remove the files of any SDK that was killed in the moment when its region had a name."""
    for path in FOLDER.glob(_SDK_PREFIX + "[0-9a-f]" * _RANDOM_DIGITS):
        with contextlib.suppress(OSError):
            file = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            try:
                if not is_locked(file):
                    path.unlink()
            finally:
                os.close(file)
