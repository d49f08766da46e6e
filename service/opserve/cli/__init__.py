"""This package is the `opserve` command: its flags and its printing. `opserve_files` does the work on files."""

import atexit
import contextlib
import gc
import os
import sys

from opserve_files.interrupts import ending_on_signals


def main() -> None:
    arguments = sys.argv[1:]
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy would start threads that spin, and are never used.
    atexit.register(gc.freeze)  # This spares a last search for garbage.
    # The service answers signals itself, by finishing its requests.
    with contextlib.nullcontext() if arguments[:1] == ["serve"] else ending_on_signals():
        from .commands import run_command  # It is imported late, so that Ctrl-C prints no traceback.

        run_command(arguments)
