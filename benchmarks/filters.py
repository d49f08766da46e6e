"""This benchmark races Gaussians, standard deviations and quantiles on one thread, each beside its usual library.

python -m benchmarks.filters [--only TEXT]

OpenCV's Gaussian is given the same radius and border as ours. Its standard deviation is the usual recipe: two box
filters in float64, then the root of their difference. SciPy's quantile is timed on a crop, and scaled by area.
"""

import argparse
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import bottleneck
import cv2
import numpy as np
from scipy import ndimage

import opserve_kernels as ok
from benchmarks.array_races import Input, OnCrop, Race, noise, print_summary, start, table

PHOTOGRAPH = Input("photograph", (2100, 2700), "HW")
GREY = Input("grey", (1024, 1024), "HW")
SMALL = Input("small", (300, 451), "HW")
COLOUR = Input("colour", (1080, 1920, 3), "HWC")
VOLUME = Input("volume", (48, 160, 160), "DHW")
SIGNAL = Input("signal", (1_000_000,), "W")
STACK = Input("stack", (365, 96, 96), "DHW")  # This is a year of pictures.
STATIONS = Input("stations", (200, 8760), "HW")  # Each row is a year of hours.
CROP_TAPS = 5_000_000  # SciPy's quantile takes about a tenth of a second over these.


def cells_of(input: Input, dtype: str) -> Any:
    return noise(input.shape, "float32").astype(dtype) if dtype == "float64" else noise(input.shape, dtype)


def highest(dtype: str) -> float:
    return 1 if dtype.startswith("float") else np.iinfo(dtype).max


class Gaussian(NamedTuple):
    input: Input
    dtype: str
    sigma: float

    @property
    def label(self) -> str:
        return f"{self.input.name} {self.dtype}, Gaussian of sigma {self.sigma}"

    def race(self) -> Race:
        sigma, side = self.sigma, 2 * int(4 * self.sigma + 0.5) + 1
        smooth = getattr(ok, f"gaussian{self.input.rank}d")
        if self.input.rank == 2:
            peers = {"OpenCV": lambda x: cv2.GaussianBlur(x, (side, side), sigma, borderType=cv2.BORDER_REFLECT)}
        else:
            peers = {"SciPy": lambda x: ndimage.gaussian_filter(x, sigma)}
        # For integers, OpenCV's weights have 8 bits, and SciPy rounds down after each axis.
        tolerance = 1e-5 if self.dtype.startswith("float") else 3
        x = cells_of(self.input, self.dtype)
        return Race(x, lambda x: smooth(x, sigma, data_format=self.input.data_format), peers, tolerance)


class Deviation(NamedTuple):
    input: Input
    dtype: str
    side: int

    @property
    def label(self) -> str:
        return f"{self.input.name} {self.dtype}, standard deviation k{self.side}"

    def by_opencv(self, x: Any) -> Any:
        window = {"ddepth": cv2.CV_64F, "ksize": (self.side, self.side), "borderType": cv2.BORDER_REFLECT}
        means, squares = cv2.boxFilter(x, **window), cv2.sqrBoxFilter(x, **window)
        squares -= np.square(means, out=means)
        return np.sqrt(np.maximum(squares, 0, out=squares), out=squares)

    def race(self) -> Race:
        fields = {"padding": "same", "padding_mode": "symmetric", "data_format": self.input.data_format}
        return Race(
            cells_of(self.input, self.dtype),
            lambda x: ok.std_pool2d(x, self.side, 1, **fields),
            {"OpenCV": self.by_opencv},
            tolerance=1e-5 * highest(self.dtype),
        )


class Rolling(NamedTuple):
    input: Input
    dtype: str
    side: int
    axis: int = 0

    @property
    def label(self) -> str:
        return f"{self.input.name} {self.dtype}, rolling standard deviation k{self.side}"

    def race(self) -> Race:
        side, axis = self.side, self.axis
        return Race(
            cells_of(self.input, self.dtype),
            lambda x: ok.std_pool1d(x, side, 1, [(side - 1, 0)], axes=axis),
            {"Bottleneck": lambda x: bottleneck.move_std(x, side, min_count=1, axis=axis)},
            tolerance=2e-2 if self.dtype == "float32" else 1e-6,  # Its running sums drift.
        )


class Quantile(NamedTuple):
    input: Input
    dtype: str
    side: int
    q: float

    @property
    def label(self) -> str:
        return f"{self.input.name} {self.dtype}, quantile {self.q} k{self.side}"

    def race(self) -> Race:
        side, rank, taps = self.side, self.input.rank, self.side**self.input.rank
        pool, crop = (
            getattr(ok, f"quantile_pool{rank}d"),
            max(2 * side, round(min(CROP_TAPS / taps, 2**16) ** (1 / rank))),
        )
        return Race(
            cells_of(self.input, self.dtype),
            lambda x: pool(x, side, 1, "same", padding_mode="symmetric", q=self.q),
            {"SciPy": OnCrop(lambda x: ndimage.rank_filter(x, math.floor(self.q * (taps - 1)), side), (crop,) * rank)},
            rims=(side // 2,) * rank,
        )


def gaussians() -> Iterator[Gaussian]:
    for input, dtype in itertools.product((PHOTOGRAPH, COLOUR, SMALL), ("float32", "uint8")):
        yield from (Gaussian(input, dtype, sigma) for sigma in (1, 2, 3, 5, 10))
    yield from (Gaussian(GREY, dtype, 3) for dtype in ("uint16", "float64"))
    yield from (Gaussian(VOLUME, "uint16", 2), Gaussian(VOLUME, "float32", 1), Gaussian(SIGNAL, "float64", 20))


def deviations() -> Iterator[Deviation | Rolling]:
    for dtype in ("uint8", "uint16", "float32"):
        yield from (Deviation(GREY, dtype, side) for side in (3, 7, 15, 51))
    yield from (Deviation(COLOUR, "uint8", 5), Deviation(GREY, "float64", 7))
    for dtype in ("float32", "float64"):
        yield from (Rolling(STACK, dtype, side) for side in (7, 31))
        yield from (Rolling(SIGNAL, dtype, side) for side in (5, 51, 1001))
    yield Rolling(STATIONS, "float64", 24, axis=1)


def quantiles() -> Iterator[Quantile]:
    for dtype in ("uint8", "uint16", "float32"):
        yield from (Quantile(GREY, dtype, side, q) for side, q in ((3, 0.25), (7, 0.9), (15, 0.1), (31, 0.75)))
    yield Quantile(VOLUME, "uint16", 3, 0.25)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    only = start(parser, peers_not_held="SciPy, Bottleneck").only
    workloads = itertools.chain(gaussians(), deviations(), quantiles())
    found = table("Gaussians, standard deviations and quantiles", workloads, only)

    def is_usual_gaussian(work: Any) -> bool:
        return isinstance(work, Gaussian) and work.input.rank == 2 and work.dtype in ("float32", "uint8")

    print_summary("Gaussians of float32 and uint8 pictures", found, is_usual_gaussian, "OpenCV")
    print_summary("Standard deviations of pictures", found, lambda work: isinstance(work, Deviation), "OpenCV")
    print_summary("Rolling standard deviations", found, lambda work: isinstance(work, Rolling), "Bottleneck")
    print_summary("Quantiles", found, lambda work: isinstance(work, Quantile), "SciPy")


if __name__ == "__main__":
    main()
