"""This benchmark finds the first calls that take longest to compile: python -m benchmarks.compiles [--calls 2000]

It draws calls of every family and emits their kernels' IR, which is quick. It then compiles the calls with the most IR,
and some of the others, since the size of the IR does not tell everything. The disk cache is off, and times are the
process's CPU time. It fails if a call takes longer than the limit.
"""

import argparse
import os
import sys
import time
from collections.abc import Sequence

from harness.drawn_calls import drawn_calls, emitted_lines
from harness.timing import print_header, processor, table_row
from opserve_kernels.cpu.backend import CpuBackend
from opserve_kernels.cpu.jit.compiler import CpuVariant, compile_kernel
from opserve_kernels.lowering.axes import prepare

MOST_SECONDS = 1.5


def compile_seconds(variants: Sequence[CpuVariant]) -> float:
    start = time.process_time()
    for variant in variants:
        compile_kernel(variant).free()
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--calls", type=int, default=2000, help="how many calls to draw")
    parser.add_argument("--compiled", type=int, default=100, help="how many of the largest, and of the others")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    os.environ["OPSERVE_CACHE_DIR"] = "off"

    backend, calls = CpuBackend(), []
    for description, problem in drawn_calls(options.calls, options.seed):
        variants = list(dict.fromkeys(prepare(problem, backend).variants))
        calls.append((sum(map(emitted_lines, variants)), description, variants))
    calls.sort(key=lambda call: -call[0])
    largest, others = calls[: options.compiled], calls[options.compiled :]
    chosen = largest + others[:: max(1, len(others) // options.compiled)]
    timed = [(compile_seconds(variants), lines, len(variants), description) for lines, description, variants in chosen]
    timed.sort(reverse=True)

    title = f"The slowest first calls, of {len(timed)} compiled and {len(calls)} drawn, on {processor()}"
    print_header(title, ["seconds", "lines of IR", "kernels", "call"])
    for seconds, *rest in timed[:15]:
        print(table_row([f"{seconds:.2f}", *rest]))
    too_slow = sum(seconds > MOST_SECONDS for seconds, *_ in timed)
    print(f"\nThe median is {timed[len(timed) // 2][0]:.2f} s, and {too_slow} took more than {MOST_SECONDS} s.")
    sys.exit(bool(too_slow))


if __name__ == "__main__":
    main()
