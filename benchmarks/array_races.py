"""This module has the inputs of the tables of images and of windows, and a checked race against their peers."""

import argparse
import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import cv2
import numpy as np
import scipy
import tensorstore
from scipy import ndimage

import opserve_kernels as ok
from harness.timing import (
    in_repeats,
    interleaved,
    print_header,
    print_peers_not_held,
    processor,
    summary,
    table_row,
    wall_seconds,
)

FUNCTIONS = {"max": "max_pool", "min": "min_pool", "mean": "avg_pool", "median": "median_pool", "mode": "mode_pool"}
HOPELESS = 3  # a peer this many times slower than another is timed only once
RACE_SECONDS = 0.2  # the slowest rival's share of a race, which sets the number of rounds

Filter = Callable[[Any], Any]
Seconds = dict[str, float]  # of "ours", and of each peer


class Input(NamedTuple):
    name: str
    shape: tuple[int, ...]
    data_format: str

    @property
    def rank(self) -> int:
        return len(self.data_format.removesuffix("C"))


class OnCrop(NamedTuple):
    """This peer is too slow to wait for. It is timed once on a corner of the input, and its time is scaled by area."""

    filter: Filter
    sides: tuple[int, ...]


class Race(NamedTuple):
    x: Any
    ours: Filter
    peers: Mapping[str, Filter | OnCrop]
    tolerance: float = 0
    rims: tuple[int, ...] = ()  # cells at both ends of each axis that are not compared, where borders differ


@functools.lru_cache(1)
def noise(shape: tuple[int, ...], dtype: str) -> Any:
    values = np.random.default_rng(0).random(shape, np.float32)
    return values if dtype == "float32" else (values * np.iinfo(dtype).max).astype(dtype)


def pooling(statistic: str, input: Input, *window: Any, **fields: Any) -> Filter:
    pool = getattr(ok, f"{FUNCTIONS[statistic]}{input.rank}d")
    return lambda x: pool(x, *window, data_format=input.data_format, **fields)


def as_picture(x: Any) -> Any:
    return x[None] if x.ndim == 1 else x


def by_tensorstore(statistic: str, input: Input, side: int) -> Filter:
    factors = [1 if letter == "C" else side for letter in input.data_format]
    one_thread = tensorstore.Context({"data_copy_concurrency": {"limit": 1}})

    def downsampled(x: Any) -> Any:
        stored = tensorstore.array(x, context=one_thread, copy=False)
        return tensorstore.downsample(stored, factors, statistic).read().result()

    return downsampled


def convolution(input: Input, dtype: str, side: int) -> Race:
    """Return the call, with the border that OpenCV has by default."""
    weight = np.random.default_rng(1).random([side] * input.rank, np.float32)
    weight /= weight.sum()
    filters = np.tile(weight, (math.prod(input.shape[input.rank :]), 1, *[1] * input.rank))
    convolve = getattr(ok, f"depthwise_conv{input.rank}d")
    peers: dict[str, Filter] = {}
    if input.rank != 2:  # on a picture SciPy takes ten to a hundred times as long as OpenCV
        peers["SciPy"] = lambda x: ndimage.correlate(x, weight, mode="mirror")
    if input.rank < 3:
        peers["OpenCV"] = lambda x: cv2.filter2D(as_picture(x), -1, as_picture(weight)).reshape(x.shape)
    return Race(
        noise(input.shape, dtype),
        lambda x: convolve(x, filters, padding="same", padding_mode="reflect", data_format=input.data_format),
        peers,
        tolerance=1e-5 if dtype == "float32" else 1,
    )


def _corner(x: Any, sides: Iterable[int]) -> Any:
    return np.ascontiguousarray(x[*map(slice, sides)])


def _checked_seconds(race: Race, peer: Filter | OnCrop, ours: Any) -> float:
    """Time one call of a peer, whose result must be ours."""
    filter, sides = peer if isinstance(peer, OnCrop) else (peer, ())
    x, results = _corner(race.x, sides), []
    seconds = wall_seconds(lambda: results.append(filter(x)))
    inner = tuple(slice(rim, size - rim) for rim, size in zip(race.rims, results[0].shape, strict=False))
    got, want = ours[inner][::7], results[0][inner][::7]
    assert want.size, "the rims leave nothing to compare"
    if not np.array_equal(got, want):
        np.testing.assert_allclose(got.astype(float), want, rtol=0, atol=race.tolerance)
    if not sides:
        return seconds
    # SciPy first builds a table, whatever the area. A smaller crop tells that time apart, so that it is not scaled.
    smaller = _corner(x, (side // 2 for side in x.shape[: len(sides)]))
    per_cell = (seconds - min(wall_seconds(lambda: filter(smaller)) for _ in range(2))) / (x.size - smaller.size)
    return seconds + per_cell * (race.x.size - x.size)


def _timed(race: Race) -> Seconds:
    ours = race.ours(race.x)
    once = {name: _checked_seconds(race, peer, ours) for name, peer in race.peers.items()}
    rivals = {"ours": race.ours} | {
        name: peer
        for name, peer in race.peers.items()
        if not isinstance(peer, OnCrop) and once[name] <= HOPELESS * min(once.values())
    }
    calls = {name: functools.partial(filter, race.x) for name, filter in rivals.items()}
    once["ours"] = wall_seconds(calls["ours"])
    rounds = min(7, math.ceil(RACE_SECONDS / max(once[name] for name in calls)))
    return once | interleaved(calls, rounds, in_repeats(once["ours"]))


def fastest_peer(seconds: Seconds) -> str:
    return min(seconds.keys() - {"ours"}, key=seconds.__getitem__)


def table(title: str, workloads: Iterable[Any], only: str) -> dict[Any, Seconds]:
    """Check, time and print each work whose `label` holds `only`, by its `race()`."""
    print_header(title, ["work", "ms", "the fastest peer", "x that peer"])
    found = {}
    for work in workloads:
        if only in work.label:
            race = work.race()
            seconds = found[work] = _timed(race)
            peer = fastest_peer(seconds)
            note = ", scaled from a crop" * isinstance(race.peers[peer], OnCrop)
            cells = [work.label, f"{1e3 * seconds['ours']:.3f}", peer + note, f"{seconds[peer] / seconds['ours']:.2f}"]
            print(table_row(cells), flush=True)
    print()
    return found


def print_summary(title: str, found: Mapping[Any, Seconds], belongs: Callable[[Any], object], peer: str = "") -> None:
    """Sum up the ratios of the work that belongs, beside one peer or else the fastest."""
    ratios = {
        work.label: seconds[peer or fastest_peer(seconds)] / seconds["ours"]
        for work, seconds in found.items()
        if belongs(work)
    }
    if ratios:
        lowest = min(ratios, key=ratios.__getitem__)
        print(f"{title}, beside {peer or 'the fastest peer'}: {summary(list(ratios.values()))} (lowest: {lowest})")


def start(parser: argparse.ArgumentParser, peers_not_held: str) -> argparse.Namespace:
    """Read the command line, take one thread, and say what runs."""
    parser.add_argument("--only", default="", help="work whose label holds this text")
    options = parser.parse_args()
    ok.set_num_threads(1)
    cv2.setNumThreads(1)
    print(f"{processor()}; OpenCV {cv2.__version__}, SciPy {scipy.__version__}, NumPy {np.__version__}")
    print_peers_not_held(peers_not_held)
    return options
