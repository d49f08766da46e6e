"""This module has the progress bars, which appear only on a terminal, and only once a run has taken long."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import TypeAlias

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, MofNCompleteColumn, Progress, TextColumn, TransferSpeedColumn

from opserve_files.interrupts import cleaned_up_by, uninterrupted

LONG_RUN_SECONDS = 0.5

Report: TypeAlias = Callable[[str, int, int | None], None]  # It is given a bar's label, what is done, and the total.


@contextlib.contextmanager
def progress_bars(*labels: str, counts_bytes: bool = True) -> Iterator[Report]:
    """Give the function that moves the bars. What is printed meanwhile appears above them."""
    console, started = Console(stderr=True), time.monotonic()
    amounts = (DownloadColumn(binary_units=True), TransferSpeedColumn()) if counts_bytes else (MofNCompleteColumn(),)
    columns = TextColumn("{task.description}"), BarColumn(), *amounts
    bars = Progress(*columns, console=console, transient=True, redirect_stdout=sys.stdout.isatty())
    tasks = {label: bars.add_task(label, total=None, visible=False) for label in labels}

    def report(label: str, done: int, total: int | None) -> None:
        with uninterrupted():  # Stopping the bars takes the same locks.
            bars.update(tasks[label], completed=done, total=total, visible=True)
            if console.is_terminal and time.monotonic() - started > LONG_RUN_SECONDS:
                bars.start()

    with cleaned_up_by(bars.live.stop):
        yield report
