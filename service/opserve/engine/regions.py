"""This module keeps the regions of shared memory that clients on this machine have registered."""

import contextlib
import mmap
import os
import re
import stat
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from opserve_core.errors import ArgumentError, shown
from opserve_core.wire.shared_files import FOLDER, is_locked, is_sdk_name, remove_leftovers

from ..errors import Refusal, StartupError
from ..settings import Settings, flag
from . import lost_pages
from .limits import past_limit

_KEY = re.compile(r"/?(\w[\w.-]{0,250})", re.ASCII)


class Registration(NamedTuple):
    name: str
    key: str
    offset: int
    byte_size: int


@contextlib.contextmanager
def _opened(key: str) -> Iterator[int]:
    """Open the file that a key names. It stays open unless the block fails."""
    if not (plain := _KEY.fullmatch(key)):
        raise ArgumentError(f"key {shown(key)} must be one plain name in {FOLDER}, not a path", "key")
    try:
        file = os.open(FOLDER / plain[1], os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError as error:
        rule = f"it must be an ordinary file in this server's {FOLDER}, which user {os.getuid()} may write"
        raise ArgumentError(f"key {shown(key)} cannot be opened ({error.strerror}); {rule}", "key") from None
    try:
        yield file
    except BaseException:
        os.close(file)
        raise


class Region:
    """A region is a mapped part of a file. The mapping lasts while any view does, even once it is unregistered."""

    def __init__(self, registration: Registration) -> None:
        self.registration, self.last_used = registration, time.monotonic()
        self.loans: weakref.WeakSet[Loan] = weakref.WeakSet()
        _, key, offset, nbytes = registration
        with _opened(key) as file:
            found = os.fstat(file)
            if not stat.S_ISREG(found.st_mode) or found.st_nlink != 1:
                raise ArgumentError(f"key {shown(key)} must be an ordinary file, and no link", "key")
            if offset + nbytes > found.st_size:
                message = f"offset {offset} and byte_size {nbytes} pass the end of {shown(key)}, at {found.st_size}"
                raise ArgumentError(message, "byte_size")
            skipped = offset % mmap.ALLOCATIONGRANULARITY
            try:
                os.posix_fallocate(file, offset, nbytes)  # Otherwise a full folder would show only while a kernel ran.
                self.mapping = mmap.mmap(file, skipped + nbytes, offset=offset - skipped)
            except (OSError, ValueError) as error:
                message = f"{FOLDER} cannot hold the {nbytes} bytes of {shown(key)} ({error}); make it larger"
                raise Refusal("out_of_memory", message) from None
        self._file, self.file_id = file, (found.st_dev, found.st_ino)
        weakref.finalize(self, os.close, file)
        whole = np.frombuffer(self.mapping, np.uint8)
        self.bytes = whole[skipped:]
        self._watch = lost_pages.watch(whole.ctypes.data, whole.size)
        weakref.finalize(self.mapping, self._watch.end)

    def check_whole(self, field: str) -> None:
        name, _, offset, nbytes = self.registration
        if self._watch.is_lost or os.fstat(self._file).st_size < offset + nbytes:
            raise ArgumentError(f"the file behind region {shown(name)} has shrunk; register it again", field)

    @property
    def is_abandoned(self) -> bool:
        """Return whether the file has been removed, and no living owner holds its lock."""
        return os.fstat(self._file).st_nlink == 0 and not is_locked(self._file)


class Regions:
    """This is the table of regions. Any thread may use it, and the methods that map or free memory may take long."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._lock = settings, threading.Lock()
        self._by_name: dict[str, Region] = {}
        self._mappings: weakref.WeakSet[Any] = weakref.WeakSet()

    def start(self) -> None:
        if self._settings.allow_shared_memory:
            if sys.platform != "linux":
                raise StartupError(f"{flag('allow_shared_memory')} needs Linux")
            lost_pages.install_handler()

    def register(self, registration: Registration) -> None:
        self.drop_abandoned()
        with self._lock:
            if registration.name in self._by_name:
                raise ArgumentError(f"region {shown(registration.name)} is already registered", "name")
            self._make_room(registration.byte_size)
            region = self._by_name[registration.name] = Region(registration)
            self._mappings.add(region.mapping)

    def _make_room(self, nbytes: int) -> None:
        """Make room for a region by dropping the SDK's idle ones, the longest unused first. It registers them again."""
        settings, sizes = self._settings, [nbytes, *map(len, self._mappings)]
        idle = [region for name, region in self._by_name.items() if is_sdk_name(name) and not region.loans]
        idle.sort(key=lambda region: region.last_used, reverse=True)
        leaving = []
        while idle and (len(sizes) > settings.max_shared_regions or sum(sizes) > settings.max_shared_bytes):
            leaving.append(idle.pop())
            sizes.remove(len(leaving[-1].mapping))
        if len(sizes) > settings.max_shared_regions:
            raise past_limit(settings, "max_shared_regions", "there are too many regions")
        if sum(sizes) > settings.max_shared_bytes:
            raise past_limit(settings, "max_shared_bytes", f"the regions would total {sum(sizes)} bytes")
        for region in leaving:
            del self._by_name[region.registration.name]

    def unregister(self, name: str | None) -> None:
        """Forget the named region, or all of them if the name is None."""
        with self._lock:
            self._by_name = {other: region for other, region in self._by_name.items() if name not in (None, other)}

    def drop_abandoned(self) -> None:
        if self._settings.allow_shared_memory:
            remove_leftovers()
        with self._lock:
            self._by_name = {name: region for name, region in self._by_name.items() if not region.is_abandoned}

    def registrations(self) -> list[Registration]:
        self.drop_abandoned()
        return [region.registration for region in list(self._by_name.values())]

    def named(self, name: str, field: str | None) -> Region:
        if (region := self._by_name.get(name)) is None:
            raise Refusal("no_such_region", f"there is no region {shown(name)}; register it first", field)
        return region


class _Claim(NamedTuple):
    field: str
    file_id: tuple[int, int]
    cells: range  # These are offsets in the file.


class Loan:
    """A loan holds the ranges that one request uses. Borrow its inputs before its outputs."""

    def __init__(self, regions: Regions) -> None:
        self._regions = regions
        self._used: dict[str, tuple[Region, str]] = {}
        self._claims: list[_Claim] = []

    def borrow(self, name: str, offset: int, nbytes: int, field: str, *, to_write: bool = False) -> memoryview:
        if name not in self._used:
            self._used[name] = self._regions.named(name, field), field
            self._used[name][0].check_whole(field)
        region, _ = self._used[name]
        region.loans.add(self)
        region.last_used = time.monotonic()
        if offset + nbytes > len(region.bytes):
            place = f"{nbytes} bytes from offset {offset}"
            raise ArgumentError(f"{field}: {place} pass the end of region {shown(name)}, at {len(region.bytes)}", field)
        start = region.registration.offset + offset
        claim = _Claim(field, region.file_id, range(start, start + nbytes))
        for other in self._claims if to_write else ():
            shared_cells = range(max(start, other.cells.start), min(claim.cells.stop, other.cells.stop))
            if other.file_id == claim.file_id and shared_cells:
                raise ArgumentError(f"{field} overlaps {other.field} in shared memory", field)
        self._claims.append(claim)
        return region.bytes[offset : offset + nbytes].data

    def check_whole(self) -> None:
        for region, field in self._used.values():
            region.check_whole(field)
