"""This times medians, discs, modes, means with gaps and integer convolution, beside the fastest peer of each.

python -m benchmarks.windows [--smallest] [--only TEXT]  ("first call" for those times alone)

Peers treat borders in their own ways, so a sliding window's results are compared only where it lies inside the input.
A peer that would take seconds is timed once on a crop, and its time is scaled by area.
"""

import argparse
import functools
import itertools
import math
import os
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import bottleneck
import cv2
import numpy as np
from scipy import ndimage
from skimage import morphology
from skimage.filters import rank as rank_filters

import opserve_kernels as ok
from benchmarks.array_races import (
    Filter,
    Input,
    OnCrop,
    Race,
    Seconds,
    by_tensorstore,
    convolution,
    noise,
    pooling,
    print_summary,
    start,
    table,
)
from benchmarks.images import EXTREMES, SMALL

GREY = Input("grey", (1024, 1024), "HW")
COLOUR = Input("colour", (768, 1024, 3), "HWC")
VOLUME = Input("volume", (48, 160, 160), "DHW")
BIG_VOLUME = Input("big volume", (128, 256, 256), "DHW")
SIGNAL = Input("signal", (1_000_000,), "W")
STACK = Input("stack", (365, 96, 96), "DHW")  # a year of pictures
DTYPES = ("uint8", "uint16", "float32")
CROP_TAPS = 5_000_000  # SciPy's median takes about a tenth of a second over these
MOST_CROP_CELLS = 2**16


def smooth(shape: tuple[int, ...], dtype: str) -> Any:
    """Return hills, with a little noise. Integers use at most 12 bits, as a camera's do."""
    hills = np.mean([np.sin(axis / 40) for axis in np.indices(shape, np.float32)], axis=0)
    values = 0.49 * (1 + hills) + 0.02 * noise(shape, "float32")
    return values if dtype == "float32" else (values * min(4095, np.iinfo(dtype).max)).astype(dtype)


def labels(shape: tuple[int, ...], dtype: str) -> Any:
    """Return regions with ragged edges."""
    return (smooth(shape, "float32") * 40).astype(dtype)


def gaps(shape: tuple[int, ...], dtype: str) -> Any:
    """A fifth of the cells are NaN."""
    return np.where(np.random.default_rng(1).random(shape, np.float32) < 0.2, np.nan, noise(shape, "float32")).astype(
        dtype
    )


@functools.lru_cache(1)
def made(content: Callable[..., Any], shape: tuple[int, ...], dtype: str) -> Any:
    return content(shape, dtype)


class Work(NamedTuple):
    input: Input
    dtype: str
    statistic: str
    window: str  # "box", "disc", "blocks", or "rolling" along the first axis
    side: int
    content: Callable[..., Any] = noise
    padding_mode: str | None = None

    @property
    def label(self) -> str:
        window = {
            "box": f"k{self.side}",
            "disc": f"disc of radius {self.side // 2}",
            "blocks": f"blocks of {self.side}",
            "rolling": f"rolling k{self.side}",
        }[self.window]
        label = f"{self.input.name} {self.dtype} {self.content.__name__}, {self.statistic} {window}"
        return f"{label}, {self.padding_mode}" if self.padding_mode else label

    @property
    def footprint(self) -> Any:
        if self.window == "disc":
            return (morphology.ball if self.input.rank == 3 else morphology.disk)(self.side // 2)
        return np.ones([self.side] * self.input.rank, np.uint8)

    @property
    def opencv_has_median(self) -> bool:
        return self.input.rank == 2 and self.window == "box" and (self.dtype == "uint8" or self.side <= 5)

    def on_crop(self, filter: Filter) -> OnCrop:
        cells = min(CROP_TAPS / self.footprint.sum(), MOST_CROP_CELLS) / math.prod(self.input.shape[self.input.rank :])
        return OnCrop(filter, (max(2 * self.side, round(cells ** (1 / self.input.rank))),) * self.input.rank)

    def race(self) -> Race:
        if self.statistic == "conv":
            return convolution(self.input, self.dtype, self.side)
        x = made(self.content, self.input.shape, self.dtype)
        if self.statistic == "mean":
            return mean_with_gaps(self, x)
        if self.window == "blocks":
            peers = {"TensorStore": by_tensorstore(self.statistic, self.input, self.side)}
            return Race(x, pooling(self.statistic, self.input, self.side), peers)
        fields = {"footprint": "disc" if self.window == "disc" else None, "padding_mode": self.padding_mode}
        ours = pooling(self.statistic, self.input, self.side, 1, "same", **fields)
        peers = {"median": median_peers, "mode": mode_peers}.get(self.statistic, extreme_peers)(self)
        return Race(x, ours, peers, rims=(self.side // 2,) * self.input.rank)


def median_peers(work: Work) -> Mapping[str, Filter | OnCrop]:
    side, footprint = work.side, work.footprint
    if work.opencv_has_median:  # the others take several times as long
        return {"OpenCV": lambda x: cv2.medianBlur(x, side)}
    if work.input.rank == 1:
        return {
            "SciPy": lambda x: ndimage.median_filter(x, side),
            "Bottleneck": lambda x: bottleneck.move_median(x, side)[side // 2 :],
        }
    axes = tuple(range(work.input.rank))
    peers = {"SciPy": work.on_crop(lambda x: ndimage.median_filter(x, footprint=footprint, axes=axes))}
    # Its histogram has a bin for every value up to the highest, so on 16-bit noise it wins only on large windows.
    if work.dtype == "uint8" or (work.dtype == "uint16" and (work.content is smooth or side > 15)):
        peers["scikit-image"] = work.on_crop(lambda x: rank_filters.median(x, footprint))
    return peers


def mode_peers(work: Work) -> Mapping[str, Filter | OnCrop]:
    footprint = work.footprint
    return {"scikit-image": work.on_crop(lambda x: rank_filters.modal(x, footprint))}


def extreme_peers(work: Work) -> Mapping[str, Filter | OnCrop]:
    footprint, is_max = work.footprint, work.statistic == "max"
    if work.input.rank == 2:
        return {"OpenCV": lambda x: (cv2.dilate if is_max else cv2.erode)(x, footprint)}
    filter = ndimage.maximum_filter if is_max else ndimage.minimum_filter
    return {"SciPy": work.on_crop(lambda x: filter(x, footprint=footprint))}


def mean_with_gaps(work: Work, x: Any) -> Race:
    side, fields = work.side, {"nodata": np.nan, "count_include_pad": False}
    if work.window == "rolling":
        return Race(
            x,
            lambda x: ok.avg_pool1d(x, side, 1, [(side - 1, 0)], axes=0, **fields),
            {"Bottleneck": lambda x: bottleneck.move_mean(x, side, min_count=1, axis=0)},
            tolerance=1e-3,  # its running sum drifts
        )

    def by_opencv(x: Any) -> Any:
        """Return the mean with the gaps as zeros, over the share of cells that are present."""
        is_present = x == x
        planes = cv2.copyTo(x, is_present.view(np.uint8)), is_present.astype(x.dtype)
        if work.window == "blocks":
            means = (
                cv2.resize(plane, None, fx=1 / side, fy=1 / side, interpolation=cv2.INTER_AREA) for plane in planes
            )
        else:
            means = (cv2.blur(plane, (side, side), borderType=cv2.BORDER_CONSTANT) for plane in planes)
        return np.divide(*means)

    window = (side,) if work.window == "blocks" else (side, 1, "same")
    return Race(x, pooling("mean", work.input, *window, **fields), {"OpenCV": by_opencv}, tolerance=1e-4)


def medians() -> Iterator[Work]:
    for dtype in DTYPES:
        for input, window, sides, content, padding_mode in [
            (GREY, "box", (3, 5, 7, 9, 15, 25, 51), noise, "replicate"),
            (GREY, "box", (3, 7), noise, None),
            (GREY, "disc", (5, 15), noise, "symmetric"),
            (GREY, "blocks", (2, 8), noise, None),
            (GREY, "box", (7, 15, 51), smooth, "symmetric"),
            (COLOUR, "box", (3, 5, 9), noise, "replicate"),
            (VOLUME, "box", (3, 5), noise, "symmetric"),
            (VOLUME, "blocks", (2,), noise, None),
            (SIGNAL, "box", (5, 101), noise, "symmetric"),
        ]:
            if (input, dtype) != (COLOUR, "uint16"):  # which few have
                yield from (Work(input, dtype, "median", window, side, content, padding_mode) for side in sides)


def smallest_windows() -> Iterator[Work]:
    for input, (dtype, extreme) in itertools.product([*SMALL, GREY], EXTREMES.items()):
        yield Work(input, dtype, "median", "box", 3, noise, "replicate")
        yield Work(input, dtype, "median", "box", 3)
        yield from (Work(input, dtype, extreme, "disc", 2 * radius + 1) for radius in (1, 2, 3))


def discs() -> Iterator[Work]:
    for dtype, extreme in zip(DTYPES, ("max", "min", "max"), strict=True):
        yield from (Work(GREY, dtype, extreme, "disc", 2 * radius + 1) for radius in (1, 2, 3, 7, 15, 50))
    yield from (Work(COLOUR, "uint8", "min", "disc", 2 * radius + 1) for radius in (3, 15))
    yield from (Work(VOLUME, "uint16", "max", "disc", 2 * radius + 1, noise, "symmetric") for radius in (1, 5))


def modes() -> Iterator[Work]:
    yield from (Work(BIG_VOLUME, dtype, "mode", "blocks", 2, labels) for dtype in ("uint8", "uint32", "uint64"))
    yield Work(BIG_VOLUME, "uint32", "mode", "blocks", 2)
    yield Work(VOLUME, "uint32", "mode", "blocks", 4, labels)
    yield Work(VOLUME, "uint8", "mode", "box", 3, labels)
    for dtype in ("uint8", "uint16"):
        yield from (Work(GREY, dtype, "mode", "blocks", side, labels) for side in (2, 8))
        yield from (Work(GREY, dtype, "mode", "box", side, labels) for side in (3, 7, 15))


def means_with_gaps() -> Iterator[Work]:
    for dtype in ("float32", "float64"):
        yield from (Work(STACK, dtype, "mean", "rolling", side, gaps) for side in (7, 31))
    yield Work(SIGNAL, "float64", "mean", "rolling", 101, gaps)
    yield from (Work(GREY, "float32", "mean", "box", side, gaps) for side in (3, 15))
    yield from (Work(GREY, "float32", "mean", "blocks", side, gaps) for side in (2, 8))


def integer_convolutions() -> Iterator[Work]:
    for input, dtype in ((GREY, "uint8"), (GREY, "uint16"), (COLOUR, "uint8")):
        yield from (Work(input, dtype, "conv", "box", side) for side in (3, 5, 7))


def print_growth(title: str, found: Mapping[Work, Seconds], belongs: Callable[[Work], bool]) -> None:
    """Find how much faster than the side the time grows, from each window to the next. 1 or less is linear."""
    series: dict[str, dict[int, float]] = {}
    for work in filter(belongs, found):
        series.setdefault(f"{work.input.name} {work.dtype} {work.content.__name__}", {})[work.side] = found[work][
            "ours"
        ]
    for name, seconds in series.items():
        if steps := [f"k{b} {seconds[b] / seconds[a] * a / b:.2f}" for a, b in itertools.pairwise(seconds)]:
            a, b = min(seconds), max(seconds)
            whole = f"k{a} to k{b} takes {seconds[b] / seconds[a]:.1f}x the time for {b / a:.1f}x the side"
            print(f"{title}, {name}: {whole}; time over side, beside the window before: {', '.join(steps)}")


FIRST_CALLS = """
import time
import numpy as np
import opserve_kernels as ok

ok.set_num_threads(1)
rng = np.random.default_rng(0)
x = rng.integers(0, 256, (512, 512), np.uint8)
for pool, side, footprint in [
    (ok.max_pool2d, 31, "disc"),
    (ok.min_pool2d, 101, "disc"),
    (ok.max_pool2d, 15, rng.random((15, 15)) < 0.5),
    (ok.avg_pool2d, 15, "disc"),
    (ok.median_pool2d, 7, "disc"),
    (ok.median_pool2d, 15, "disc"),
    (ok.mode_pool2d, 5, "disc"),
]:
    start = time.perf_counter()
    pool(x, side, 1, "same", footprint=footprint, padding_mode="symmetric")
    shape = footprint if isinstance(footprint, str) else "random"
    print(f"The first call, cache off, {pool.__name__} {shape} k{side}: {time.perf_counter() - start:.2f} s")
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--smallest", action="store_true", help="only k3 medians and discs of radius 1 to 3")
    options = start(parser, peers_not_held="SciPy, scikit-image, TensorStore, Bottleneck")
    only = options.only
    smallest = table("k3 medians, and discs of radius 1 to 3", smallest_windows(), only)
    print_summary("k3 medians", smallest, lambda work: work.statistic == "median", "OpenCV")
    print_summary("Discs of radius 1 to 3", smallest, lambda work: work.window == "disc", "OpenCV")
    print_summary("k3 medians and discs of radius 1 to 3", smallest, lambda work: True, "OpenCV")
    if options.smallest:
        return
    warnings.filterwarnings("ignore", "Bad rank filter performance")  # scikit-image's, of 16 bits
    np.seterr(invalid="ignore")  # a window of nothing but gaps is 0 / 0
    workloads = itertools.chain(medians(), discs(), modes(), means_with_gaps(), integer_convolutions())
    found = table("Medians, discs, modes, gaps and integer convolution", workloads, only)

    def is_sliding_median(work: Work) -> bool:
        return work.statistic == "median" and work.window == "box" and work.input.rank > 1

    def is_disc(work: Work) -> bool:
        return work.statistic in ("max", "min")

    for title, peer, belongs in [
        ("Medians, discs, modes and means with gaps", "", lambda work: work.statistic != "conv"),
        ("Medians that OpenCV refuses", "SciPy", lambda work: is_sliding_median(work) and not work.opencv_has_median),
        ("A disc of radius 15", "OpenCV", lambda work: is_disc(work) and work.side == 31),
        ("The mode of 2 x 2 x 2 blocks", "TensorStore", lambda work: work.input == BIG_VOLUME),
        ("A rolling mean with gaps, along the first axis", "Bottleneck", lambda work: work.input == STACK),
        ("Convolution of 8 and 16-bit images", "OpenCV", lambda work: work.statistic == "conv"),
    ]:
        print_summary(title, found, belongs, peer)
    print_growth("A median", found, lambda work: is_sliding_median(work) and work.input == GREY and work.padding_mode)
    print_growth("A disc", found, lambda work: is_disc(work) and work.input == GREY)
    if only in "first call":
        sys.stdout.flush()
        subprocess.run([sys.executable, "-c", FIRST_CALLS], env=os.environ | {"OPSERVE_CACHE_DIR": "off"}, check=True)


if __name__ == "__main__":
    main()
