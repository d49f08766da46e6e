"""This times two pipelines, a top-hat and finding peaks: in process, over HTTP, and from one file to another.

python -m benchmarks.jobs [--part process|http|files] [--only TEXT] [--gigabytes 4]

In process everything has one thread, and each call builds its pipeline anew. The files need Linux, and room for two
images of that size.
"""

import argparse
import functools
import itertools
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

import opserve_kernels as ok
from benchmarks.array_races import Input, Race, noise, print_summary, start, table
from harness.server import running_server
from harness.timing import interleaved, print_header, table_row
from opserve_client import Client

INPUTS = [
    Input("512 grey", (512, 512), "HW"),
    Input("1080p grey", (1080, 1920), "HW"),
    Input("1080p colour", (1080, 1920, 3), "HWC"),
    Input("12 MP grey", (3000, 4000), "HW"),
]
DTYPES = ("uint8", "uint16", "float32")
WINDOWS = (3, 7, 15, 51)
SIDE = 15  # This is the window over HTTP, and on files.
# It prints its own peak memory, mapped pages included. What `wait4` reports would start from this process's.
ON_FILES = f"""
import sys
import numpy as np
import opserve_kernels

source = np.load(sys.argv[1], mmap_mode="r")
target = np.lib.format.open_memmap(sys.argv[2], "w+", source.dtype, source.shape)
steps = opserve_kernels.pipeline()
x = steps.input(source)
steps.run(x - steps.max_pool2d(steps.min_pool2d(x, {SIDE}, 1, "same"), {SIDE}, 1, "same"), out=target)
target.flush()
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def opening(ops: Any, x: Any, side: int) -> Any:
    return ops.max_pool2d(ops.min_pool2d(x, side, 1, "same"), side, 1, "same")


def top_hat(ops: Any, image: Any, side: int, data_format: str = "HW") -> Any:
    steps = ops.pipeline(data_format=data_format)
    x = steps.input(image)
    return steps.run(x - opening(steps, x, side))


def peaks(image: Any, side: int, threshold: float, data_format: str) -> Any:
    steps = ok.pipeline(data_format=data_format)
    x = steps.input(image)
    return steps.run((x == steps.max_pool2d(x, side, 1, "same")) & (x > threshold))


class Work(NamedTuple):
    input: Input
    dtype: str
    job: str
    side: int

    @property
    def label(self) -> str:
        return f"{self.input.name} {self.dtype}, {self.job} k{self.side}"

    def race(self) -> Race:
        image, box = noise(self.input.shape, self.dtype), np.ones((self.side, self.side), np.uint8)
        if self.job == "top-hat":
            peers = {
                "OpenCV with NumPy": lambda x: x - cv2.dilate(cv2.erode(x, box), box),
                "OpenCV's top-hat": lambda x: cv2.morphologyEx(x, cv2.MORPH_TOPHAT, box),
            }
            return Race(image, lambda x: top_hat(ok, x, self.side, self.input.data_format), peers)
        threshold = 0.9 if self.dtype == "float32" else np.iinfo(self.dtype).max * 9 // 10
        peers = {"OpenCV with NumPy": lambda x: (x == cv2.dilate(x, box)) & (x > threshold)}
        return Race(image, lambda x: peaks(x, self.side, threshold, self.input.data_format), peers)


def workloads() -> Iterator[Work]:
    return itertools.starmap(Work, itertools.product(INPUTS, DTYPES, ("top-hat", "peaks"), WINDOWS))


def in_process(only: str) -> None:
    found = table("Jobs in process", workloads(), only)
    for job in ("top-hat", "peaks"):
        for peer in ("OpenCV with NumPy", ""):
            print_summary(job, found, lambda work, job=job: work.job == job, peer)


def over_http() -> None:
    print_header(f"A k{SIDE} top-hat of 50 MB over HTTP", ["type", "one pipeline, ms", "two calls and NumPy, ms", "x"])
    with running_server("--threads", 1) as server, Client(server.url) as client:
        for dtype in DTYPES:
            image = noise((5000, 10_000 // np.dtype(dtype).itemsize), dtype)
            calls = {
                "pipeline": functools.partial(top_hat, client, image, SIDE),
                "calls": lambda image=image: image - opening(client, image, SIDE),
            }
            np.testing.assert_array_equal(*(call() for call in calls.values()))
            ours, theirs = interleaved(calls, rounds=7).values()
            print(table_row([dtype, f"{1e3 * ours:.0f}", f"{1e3 * theirs:.0f}", f"{theirs / ours:.2f}"]), flush=True)


def write_image(path: Path, gigabytes: float) -> None:
    side, rng = round((gigabytes * 1e9 / 2) ** 0.5), np.random.default_rng(0)
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<u2", "fortran_order": False, "shape": (side, side)})
        for _ in range(side):
            file.write(rng.bytes(2 * side))


def check_top_hat(source: Path, target: Path) -> None:
    """Check a band along each of two edges, which together cross every seam between pieces."""
    image, result, width = np.load(source, mmap_mode="r"), np.load(target, mmap_mode="r"), 8 * SIDE
    for band, inner in [(np.s_[:width], np.s_[: width // 2]), (np.s_[:, :width], np.s_[:, : width // 2])]:
        want = cv2.morphologyEx(np.ascontiguousarray(image[band]), cv2.MORPH_TOPHAT, np.ones((SIDE, SIDE), np.uint8))
        np.testing.assert_array_equal(result[inner], want[inner])


def on_files(gigabytes: float) -> None:
    print_header(f"A k{SIDE} top-hat of uint16, from one memory map to another", ["GB", "seconds", "peak MB"])
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "image.npy"), Path(folder, "top_hat.npy")
        for size in (gigabytes / 10, gigabytes):
            write_image(source, size)
            started = time.perf_counter()
            peak_kib = int(subprocess.check_output([sys.executable, "-c", ON_FILES, source, target]))
            seconds = time.perf_counter() - started
            check_top_hat(source, target)
            print(table_row([f"{size:.2f}", f"{seconds:.1f}", f"{peak_kib * 1024 / 1e6:.0f}"]), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--part", choices=["process", "http", "files"], help="default: all three")
    parser.add_argument("--gigabytes", type=float, default=4, help="of the larger file; the smaller has a tenth")
    options = start(parser, peers_not_held="none")
    if options.part in (None, "process"):
        in_process(options.only)
    if options.part in (None, "http"):
        over_http()
    if options.part in (None, "files"):
        on_files(options.gigabytes)


if __name__ == "__main__":
    main()
