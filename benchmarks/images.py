"""This times images, volumes and signals on one thread, beside the fastest of OpenCV, SciPy, NumPy and TensorStore.

python -m benchmarks.images [--part small|large|extremes|plan] [--only TEXT]
"""

import argparse
import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import cv2
import numpy as np
from scipy import ndimage

import opserve_kernels as ok
from benchmarks.array_races import (
    Filter,
    Input,
    Race,
    as_picture,
    by_tensorstore,
    convolution,
    noise,
    pooling,
    print_summary,
    start,
    table,
)

SMALL = [
    Input("512 grey", (512, 512), "HW"),
    Input("512 colour", (512, 512, 3), "HWC"),
    Input("1080p grey", (1080, 1920), "HW"),
    Input("1080p colour", (1080, 1920, 3), "HWC"),
]
LARGE = [
    Input("grey", (3000, 4000), "HW"),
    Input("RGB", (1440, 2560, 3), "HWC"),
    Input("RGBA", (1080, 1920, 4), "HWC"),
    Input("volume", (160, 224, 256), "DHW"),
    Input("signal", (10_000_000,), "W"),
]
SLIDING = {
    "grey": (3, 7, 15, 51, 201),
    "RGB": (3, 15, 201),
    "RGBA": (5, 31),
    "volume": (3, 15, 201),
    "signal": (15, 201),
}
BLOCKS = {"grey": (2, 5, 16, 100, 1000), "RGB": (2, 8, 40), "RGBA": (3,), "volume": (2, 16), "signal": (2, 10, 1000)}
FILTERS = {"grey": (3, 5, 7, 11, 21), "RGB": (3, 5, 7, 11), "RGBA": (3,), "volume": (3,), "signal": (9,)}
EXTREMES = {"uint8": "max", "uint16": "min", "float32": "max"}


class Work(NamedTuple):
    input: Input
    dtype: str
    operation: str
    kernel: int
    slides: bool = True

    @property
    def label(self) -> str:
        return f"{self.input.name} {self.dtype}, {self.operation} {'k' if self.slides else 'blocks of '}{self.kernel}"

    def race(self) -> Race:
        input, dtype, operation, side, slides = self
        if operation == "conv":
            return convolution(input, dtype, side)
        x = noise(input.shape, dtype)
        # Peers round a mean of integers in their own ways, SciPy once for each axis.
        tolerance = 0 if operation != "mean" else 1e-4 if dtype == "float32" else 3
        if slides:
            centred = [(side // 2, (side - 1) // 2)] * input.rank
            return Race(x, pooling(operation, input, side, 1, centred), sliding_peers(self), tolerance)
        whole_blocks = np.ascontiguousarray(x[*(slice(size - size % side) for size in x.shape[: input.rank])])
        return Race(whole_blocks, pooling(operation, input, side), block_peers(self), tolerance)


class PlannedWork(NamedTuple):
    """This is a k3 extreme so small that the call itself is much of the time. Both sides reuse their output."""

    operation: str

    @property
    def label(self) -> str:
        return f"100 x 300 uint8, {self.operation} k3, by a plan with out="

    def race(self) -> Race:
        x, element = noise((100, 300), "uint8"), np.ones((3, 3), np.uint8)
        pool, morphology = (ok.max_pool2d, cv2.dilate) if self.operation == "max" else (ok.min_pool2d, cv2.erode)
        plan, ours, theirs = pool.plan(x, 3, 1, 1, data_format="HW"), np.empty_like(x), np.empty_like(x)
        return Race(x, lambda x: plan(x, out=ours), {"OpenCV": lambda x: morphology(x, element, dst=theirs)})


def small_workloads() -> Iterator[Work]:
    for input, (dtype, extreme) in itertools.product(SMALL, EXTREMES.items()):
        for operation in (extreme, "mean"):
            yield from (Work(input, dtype, operation, kernel) for kernel in range(2, 16))


def large_workloads() -> Iterator[Work]:
    for input in LARGE:
        for dtype, extreme in EXTREMES.items():
            for operation in (extreme, "mean"):
                yield from (Work(input, dtype, operation, kernel) for kernel in SLIDING[input.name])
                yield from (Work(input, dtype, operation, kernel, slides=False) for kernel in BLOCKS[input.name])
        yield from (Work(input, "float32", "conv", kernel) for kernel in FILTERS[input.name])


def sliding_peers(work: Work) -> dict[str, Filter]:
    rank, peers = work.input.rank, {}
    if rank != 2:  # on a picture SciPy takes ten to a hundred times as long as OpenCV
        filter = {"max": ndimage.maximum_filter, "min": ndimage.minimum_filter, "mean": ndimage.uniform_filter}
        mode = "constant" if work.operation == "mean" else "nearest"
        peers["SciPy"] = lambda x: filter[work.operation](x, work.kernel, mode=mode)
    size = (work.kernel, 1 if rank == 1 else work.kernel)  # width first
    if rank < 3 and work.operation == "mean":
        peers["OpenCV"] = lambda x: cv2.blur(as_picture(x), size, borderType=cv2.BORDER_CONSTANT).reshape(x.shape)
    elif rank < 3:
        morphology, element = cv2.dilate if work.operation == "max" else cv2.erode, np.ones(size[::-1], np.uint8)
        peers["OpenCV"] = lambda x: morphology(as_picture(x), element).reshape(x.shape)
    return peers


def block_peers(work: Work) -> dict[str, Filter]:
    rank, side, is_mean = work.input.rank, work.kernel, work.operation == "mean"

    def by_numpy(x: Any) -> Any:
        """Reduce one axis at a time, which is much faster than all at once."""
        result = x
        for axis in range(rank):
            result = result.reshape(*result.shape[:axis], -1, side, *result.shape[axis + 1 :])
            if side < 16 and axis == rank - 1:  # NumPy is slow along a short axis
                merge = {"max": np.maximum, "min": np.minimum, "mean": functools.partial(np.add, dtype=np.float32)}
                result = functools.reduce(merge[work.operation], np.moveaxis(result, axis + 1, 0))
            else:
                result = result.sum(axis + 1, np.float32) if is_mean else getattr(result, work.operation)(axis + 1)
        return (result / side**rank).astype(x.dtype) if is_mean else result

    def by_opencv(x: Any) -> Any:
        return cv2.resize(x, (x.shape[1] // side, x.shape[0] // side), interpolation=cv2.INTER_AREA)

    peers = {"NumPy": by_numpy, "TensorStore": by_tensorstore(work.operation, work.input, side)}
    return peers | ({"OpenCV": by_opencv} if is_mean and rank == 2 else {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--part", choices=["small", "large", "extremes", "plan"], help="default: everything")
    options = start(parser, peers_not_held="SciPy, TensorStore")
    small, large = {}, {}
    if options.part in (None, "plan"):
        planned = table("A small call", map(PlannedWork, ("max", "min")), options.only)
        print_summary("A plan with out=", planned, lambda work: True, "OpenCV")
    if options.part == "extremes":  # These are among the small windows.
        chosen = (work for work in small_workloads() if work.operation != "mean" and 3 <= work.kernel <= 11)
        extremes = table("Maxima and minima on pictures of ordinary size", chosen, options.only)
        print_summary("k3 to k11, extremes", extremes, lambda work: True, "OpenCV")
    if options.part in (None, "small"):
        small = table("Small windows on pictures of ordinary size", small_workloads(), options.only)
        common = {work: seconds for work, seconds in small.items() if 3 <= work.kernel <= 11}
        print_summary("k3 to k11", common, lambda work: True, "OpenCV")
        print_summary("k3 to k11, extremes", common, lambda work: work.operation != "mean", "OpenCV")
        print_summary("k3 to k11, means", common, lambda work: work.operation == "mean", "OpenCV")
        print_summary("k2 to k15", small, lambda work: True, "OpenCV")
    if options.part in (None, "large"):
        large = table("Large images, volumes and signals", large_workloads(), options.only)
        print_summary("All large inputs", large, lambda work: True)
        for input in LARGE:
            print_summary(input.name, large, lambda work, input=input: work.input == input)
        ours = {work: seconds["ours"] for work, seconds in large.items()}
        largest = [work for work in ours if work.kernel == 201 and work._replace(kernel=15) in ours]
        if growth := {work.label: ours[work] / ours[work._replace(kernel=15)] for work in largest}:
            worst = max(growth, key=growth.__getitem__)
            print(f"The time of k201 over that of k15: at most {growth[worst]:.2f} ({worst})")
    if small and large:
        print_summary("All", small | large, lambda work: True)


if __name__ == "__main__":
    main()
