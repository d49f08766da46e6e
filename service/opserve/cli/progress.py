"""Progress bars, which appear only on a terminal, and only once a run has taken long."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import TypeAlias

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TransferSpeedColumn

from .interrupts import tidied_by, uninterrupted

LONG_RUN_SECONDS = 0.5

Report: TypeAlias = Callable[[str, int, int | None], None]  # a bar's label, the bytes so far, and their total


@contextlib.contextmanager
def progress_bars(*labels: str) -> Iterator[Report]:
    console, started = Console(stderr=True), time.monotonic()
    columns = TextColumn("{task.description}"), BarColumn(), DownloadColumn(binary_units=True), TransferSpeedColumn()
    bars = Progress(*columns, console=console, transient=True)
    tasks = {label: bars.add_task(label, total=None, visible=False) for label in labels}

    def report(label: str, done: int, total: int | None) -> None:
        with uninterrupted():  # stopping the bars takes the same locks
            bars.update(tasks[label], completed=done, total=total, visible=True)
            if console.is_terminal and time.monotonic() - started > LONG_RUN_SECONDS:
                bars.start()

    with tidied_by(bars.live.stop):
        yield report
