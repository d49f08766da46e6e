"""The `opserve` command."""

import atexit
import contextlib
import gc
import os
import sys

from .interrupts import ending_on_signals


def main() -> None:
    arguments = sys.argv[1:]
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy would start threads that spin, and are never used
    atexit.register(gc.freeze)  # which spares a last search for garbage
    # The service answers signals itself, by finishing its requests.
    with contextlib.nullcontext() if arguments[:1] == ["serve"] else ending_on_signals():
        from .commands import run_command  # late, so that Ctrl-C prints no traceback of the imports

        run_command(arguments)
