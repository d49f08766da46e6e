"""The `opserve` command."""

import contextlib
import sys

from .interrupts import ending_on_signals


def main() -> None:
    arguments = sys.argv[1:]
    # The service answers signals itself, by finishing its requests.
    with contextlib.nullcontext() if arguments[:1] == ["serve"] else ending_on_signals():
        from .commands import run_command  # late, so that Ctrl-C prints no traceback of the imports

        run_command(arguments)
