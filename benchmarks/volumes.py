"""This times a maximum filter on disk, beside Dask with SciPy: python -m benchmarks.volumes [--gigabytes 4.2]

Each way is a process of its own, on every core. It reads a .npy that is in the page cache and writes another, and its
time runs from its start until the result is on the disk. Needs Linux, and room for three such volumes.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from scipy import ndimage

from harness.server import OPSERVE, running_server
from harness.timing import print_header, processor, table_row

SIDE = 9
SCRIPT = """
import sys
import numpy as np
source = np.load(sys.argv[1], mmap_mode="r")
target = np.lib.format.open_memmap(sys.argv[2], "w+", source.dtype, source.shape)
{}
target.flush()
"""
# Without a name, Dask would hash the whole volume first.
CHUNKED = "import dask.array as da; volume = da.from_array(source, 256, name=False)\n"
WITH_SCIPY = f"""{CHUNKED}from scipy import ndimage
da.store(volume.map_overlap(ndimage.maximum_filter, {SIDE // 2}, "none", size={SIDE}), target, lock=False)"""
WITH_LAZY = f"""{CHUNKED}import opserve_kernels; from opserve_client.dask import lazy
da.store(lazy(opserve_kernels).max_pool3d(volume, {SIDE}, 1, {SIDE // 2}), target, lock=False)"""
WITH_THE_SDK = f"""from opserve_client import Client
Client(sys.argv[3]).max_pool3d(source, {SIDE}, 1, {SIDE // 2}, out=target)"""
PEER = "Dask with SciPy"


def write_volume(path, gigabytes):
    side = round((gigabytes * 1e9 / 2) ** (1 / 3))
    rng = np.random.default_rng(0)
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<u2", "fortran_order": False, "shape": (side,) * 3})
        for _ in range(side):
            file.write(rng.bytes(2 * side * side))
        os.fsync(file.fileno())


def commands(source, target, url):
    def script(body):
        return [sys.executable, "-c", SCRIPT.format(body), source, target, url]

    run = [*OPSERVE, "run", "maxpool3d", "--input", source, "-k", SIDE, "-s", 1, "-p", SIDE // 2, "-o", target]
    return {
        PEER: script(WITH_SCIPY),
        "`opserve run`": [*run, "--url", ""],
        "the SDK on memory maps": script(WITH_THE_SDK),
        "`lazy`, in process": script(WITH_LAZY),
        "`dd`, copying the file": ["dd", f"if={source}", f"of={target}", "bs=8M", "conv=fsync", "status=none"],
    }


def measure(command):
    """Return the seconds, and the peak resident megabytes, mapped pages included."""
    started = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return time.perf_counter() - started, usage.ru_maxrss / 1000


def check(source, target):
    """Rods through the whole volume along each axis cross every seam."""
    for axis in range(3):
        volume, result = (np.moveaxis(np.load(path, mmap_mode="r"), axis, 0) for path in (source, target))
        want = ndimage.maximum_filter(volume[:, :20, -20:], SIDE)
        np.testing.assert_array_equal(result[:, :16, -16:], want[:, :16, -16:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=4.2)
    parser.add_argument("--without-peer", action="store_true")
    options = parser.parse_args()
    print(processor())
    with tempfile.TemporaryDirectory() as folder, running_server() as server, ProcessPoolExecutor(1) as checker:
        source, target = Path(folder, "volume.npy"), Path(folder, "peaks.npy")
        for gigabytes in (options.gigabytes / 10, options.gigabytes):
            write_volume(source, gigabytes)
            measured = {}
            for name, command in commands(source, target, server.url).items():
                if name == PEER and options.without_peer:
                    continue
                measured[name] = measure(command)
                if command[0] != "dd":
                    # In another process, since a child's peak memory starts from its parent's.
                    checker.submit(check, source, target).result()
                target.unlink()
            peer_seconds = measured.get(PEER, [np.nan])[0]
            rows = [
                [name, f"{seconds:.1f}", f"{seconds / gigabytes:.1f}", f"{peer_seconds / seconds:.1f}", f"{peak:.0f}"]
                for name, (seconds, peak) in measured.items()
            ]
            title = f"A k{SIDE} maximum filter over {gigabytes:.2f} GB of uint16"
            print_header(title, ["way", "seconds", "a GB", f"x {PEER}", "peak MB"])
            print("\n".join(map(table_row, rows)), flush=True)


if __name__ == "__main__":
    main()
