"""This module puts new files in the place of old ones, all or nothing.

Everything is first written into a hidden temporary folder beside the output. It then takes its place by renames, which
need no room on the disk, and are undone if any step fails.
"""

import contextlib
import ctypes
import functools
import os
import secrets
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from .interrupts import cleaned_up_by, uninterrupted

TEMPORARY_PREFIX = ".opserve-"
_CURRENT_FOLDER, _EXCHANGE = -100, 2  # These are AT_FDCWD and RENAME_EXCHANGE, for Linux's renameat2.


@contextlib.contextmanager
def temporary_folder(parent: Path) -> Iterator[Path]:
    """Give a new hidden folder, which is removed at the end, and on a signal.

    It never has Zarr's metadata itself, so a group in which it lies does not list it.
    """
    folder = parent / f"{TEMPORARY_PREFIX}{secrets.token_hex(8)}"
    with cleaned_up_by(lambda: shutil.rmtree(folder, ignore_errors=True)):
        folder.mkdir()
        yield folder


def flush(path: Path) -> None:
    """Wait until a file, or every file in a folder, is on the disk."""
    for file in filter(Path.is_file, [path, *path.rglob("*")]):
        with file.open("r+b") as opened:
            os.fsync(opened.fileno())


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Wait for other runs that are changing this folder. The system frees the lock of a process that dies."""
    if sys.platform == "win32":
        while True:
            try:
                handle = os.open(folder / f"{TEMPORARY_PREFIX}lock", os.O_CREAT | os.O_EXCL | os.O_TEMPORARY)
                break
            except FileExistsError:
                time.sleep(0.05)
    else:
        import fcntl

        handle = os.open(folder, os.O_RDONLY)
        fcntl.flock(handle, fcntl.LOCK_EX)
    try:
        yield
    finally:
        os.close(handle)


def _exchange(one: Path, other: Path) -> bool:
    """Swap two folders in one step, and return whether this system could."""
    swap = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    return swap is not None and swap(_CURRENT_FOLDER, bytes(one), _CURRENT_FOLDER, bytes(other), _EXCHANGE) == 0


class Changes:
    """These are the changes of one commit, each of which can be undone."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._undoings: list[Callable[[], object]] = []

    def new_path(self) -> Path:
        """Return an unused path in the temporary folder."""
        return self._folder / secrets.token_hex(8)

    def remove(self, path: Path) -> None:
        if os.path.lexists(path):
            path.rename(old := self._folder / f"old-{secrets.token_hex(4)}-{path.name[:100]}")
            self._undoings.append(functools.partial(old.rename, path))

    def put(self, new: Path, path: Path) -> None:
        """Give a file or a folder its place, with the permissions of what was there."""
        if path.exists():
            shutil.copymode(path, new)
        if path.is_dir() and _exchange(new, path):
            self._undoings.append(functools.partial(_exchange, new, path))
        elif path.is_file():
            new.replace(path)  # It is the last change of its commit, and so is never undone.
        else:
            self.remove(path)
            new.rename(path)
            self._undoings.append(functools.partial(path.rename, new))

    def back_up(self, path: Path) -> None:
        """Keep a copy of a small file that a library is about to rewrite."""
        if path.is_file():
            shutil.copy2(path, copy := self.new_path())
            self._undoings.append(functools.partial(copy.replace, path))

    def undo(self) -> None:
        while self._undoings:
            self._undoings.pop()()


@contextlib.contextmanager
def committing(folder: Path, locked_folder: Path) -> Iterator[Changes]:
    """Give the changes to make, with no other run's in between. A signal waits for them, and an error undoes them."""
    changes = Changes(folder)
    with _locked(locked_folder), uninterrupted():
        try:
            yield changes
        except BaseException:
            changes.undo()
            raise
