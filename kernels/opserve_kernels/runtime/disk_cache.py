"""This module keeps machine code in OPSERVE_CACHE_DIR for later processes. A failure here only costs a compile.

An entry is a file that is named after its key. It holds a checksum of that name and the code, and then the code.
"""

import contextlib
import os
import sys
import tempfile
from collections.abc import Callable
from hashlib import sha256
from pathlib import Path

import platformdirs

MOST_BYTES = 128 << 20
SUFFIX = ".opserve-kernel"  # No other file in the folder is ever touched.
_CHECKSUM_BYTES = sha256().digest_size


def stored_or_compiled(key: object, compile_code: Callable[[], bytes]) -> bytes:
    """Return the stored code, or compile and store it. The key's `repr` must hold all that the code depends on."""
    if not (folder := _trusted_folder()):
        return compile_code()
    entry = folder / (sha256(repr(key).encode()).hexdigest() + SUFFIX)
    if not (code := _read(entry)):
        code = compile_code()
        with contextlib.suppress(OSError):
            _write(entry, code)
    return code


def _is_trusted(status: os.stat_result) -> bool:
    """Return whether only this user can write here, since whoever writes an entry can run code in this process.

    Windows has no such permission bits, but its folder is private to the user.
    """
    return sys.platform == "win32" or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)


def _trusted_folder() -> Path | None:
    with contextlib.suppress(OSError, RuntimeError):  # A missing home folder raises `RuntimeError`.
        name = os.environ.get("OPSERVE_CACHE_DIR") or platformdirs.user_cache_dir("opserve", appauthor=False)
        if name != "off":
            folder = Path(name).expanduser()
            folder.mkdir(0o700, parents=True, exist_ok=True)
            return folder if _is_trusted(folder.stat()) else None
    return None


def _checksum(entry: Path, code: bytes) -> bytes:
    return sha256(entry.name.encode() + code).digest()


def _read(entry: Path) -> bytes | None:
    with contextlib.suppress(OSError), entry.open("rb") as file:
        checksum, code = file.read(_CHECKSUM_BYTES), file.read(MOST_BYTES)
        if _is_trusted(os.fstat(file.fileno())) and checksum == _checksum(entry, code):
            with contextlib.suppress(OSError):  # A read-only folder can still be used.
                os.utime(entry)
            return code
    return None


def _write(entry: Path, code: bytes) -> None:
    # Entries with the same first hex digit share a sixteenth of the room, so a write looks at few files.
    share = [(path.stat(), path) for path in entry.parent.glob(f"{entry.name[0]}*{SUFFIX}")]
    room = MOST_BYTES // 16 - _CHECKSUM_BYTES - len(code)
    if room < 0:
        return
    for status, path in sorted(share, key=lambda found: -found[0].st_mtime):
        if (room := room - status.st_size) < 0:
            path.unlink(missing_ok=True)
    # The file is renamed once it is complete. One that a killed writer leaves is named like an entry, and evicted too.
    descriptor, temporary = tempfile.mkstemp(SUFFIX, entry.stem, entry.parent)
    with open(descriptor, "wb") as file:
        file.write(_checksum(entry, code) + code)
    os.replace(temporary, entry)
