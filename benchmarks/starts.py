"""This benchmark measures what the kernels on disk save a new process: python -m benchmarks.starts [--rounds 5]

A cold process has an empty cache folder, and a warm one has the folder that the cold one left.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

from harness.timing import print_header, processor, table_row

# LLVM is loaded before the clock starts. A repeat of the calls is taken off, which leaves what their kernels took.
KERNELS = """
import numpy as np, opserve_kernels as ops, opserve_kernels.cpu.backend
from harness.timing import wall_seconds
x, weight = np.ones((1, 16, 64, 64), np.float32), np.ones((16, 1, 3, 3), np.float32)

def calls():
    for image in (x, x.astype(np.uint8)):
        ops.max_unpool2d(*ops.max_pool2d(image, 2, return_indices=True), 2)
        ops.max_pool2d(image, 3, 2, 1), ops.avg_pool2d(image, 2), ops.avg_pool2d(image, 15, 1)
    ops.depthwise_conv2d_backward(ops.depthwise_conv2d(x, weight), x, weight)

print(wall_seconds(calls) - wall_seconds(calls))
"""
SERVE = (sys.executable, "-c", "from opserve.cli import main; main()", "serve", "--port", "0")


def kernel_seconds(env: dict[str, str]) -> float:
    return float(subprocess.check_output([sys.executable, "-c", KERNELS], env=env))


def seconds_to_ready(env: dict[str, str]) -> float:
    start = time.perf_counter()
    with subprocess.Popen(SERVE, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as service:
        try:
            next(line for line in service.stdout if "url" in json.loads(line))
            return time.perf_counter() - start
        finally:
            service.kill()


def cold_and_warm(measure: Callable[[dict[str, str]], float]) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        env = os.environ | {"OPSERVE_CACHE_DIR": folder}
        return measure(env), measure(env)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    print_header(f"A new process, on {processor()}", ["", "cold, ms", "warm, ms", "warm / cold"])
    for name, measure in {"kernels of 12 calls": kernel_seconds, "service, start to ready": seconds_to_ready}.items():
        cold, warm = map(statistics.median, zip(*(cold_and_warm(measure) for _ in range(rounds)), strict=True))
        print(table_row([name, f"{cold * 1e3:.0f}", f"{warm * 1e3:.0f}", f"{warm / cold:.3f}"]), flush=True)


if __name__ == "__main__":
    main()
