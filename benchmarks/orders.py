"""This benchmark races arrays in Fortran's order on one thread: beside tinybrain, and beside our own row-major calls.

python -m benchmarks.orders [--only TEXT]

tinybrain rounds a mean down, and has another rule for tied modes. So means may differ by 1, and in every block of the
labels one value has the majority.
"""

import argparse
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import tinybrain

import opserve_kernels as ok
from benchmarks.array_races import Race, noise, print_summary, start, table

VOLUMES = ((256, 256, 128), (300, 200, 90))
BLOCKS = ((2, 2, 2), (2, 2, 1))
SEGMENT_SIDE = 6
FILTERS = {
    "mean k2": lambda x, **fields: ok.avg_pool3d(x, 2, **fields),
    "max k2": lambda x, **fields: ok.max_pool3d(x, 2, **fields),
    "max k2 with indices": lambda x, **fields: ok.max_pool3d(x, 2, return_indices=True, **fields)[1],
    "max k3 s1": lambda x, **fields: ok.max_pool3d(x, 3, 1, 1, **fields),
    "median 1 x 3 x 3": lambda x, **fields: ok.median_pool3d(x, (1, 3, 3), 1, "same", **fields),
    "Gaussian of sigma 1": lambda x, **fields: ok.gaussian3d(x, 1, **fields),
}


def labels(shape: tuple[int, ...], dtype: str) -> Any:
    """Return a segmentation of small cubes. In half of the blocks, one cell has a stray label."""
    rng = np.random.default_rng(0)
    segments = rng.integers(1, 250, [size // SEGMENT_SIDE + 1 for size in shape]).astype(dtype)
    cells = segments[np.ix_(*(np.arange(size) // SEGMENT_SIDE for size in shape))]
    corners = cells[::2, ::2, ::2]
    corners += rng.integers(0, 2, corners.shape).astype(dtype)
    return cells


class Blocks(NamedTuple):
    statistic: str
    dtype: str
    shape: tuple[int, ...]
    block: tuple[int, ...]

    @property
    def label(self) -> str:
        shape, block = (" x ".join(map(str, sides)) for sides in (self.shape, self.block))
        return f"{shape} {self.dtype}, {self.statistic} of {block}"

    def race(self) -> Race:
        if self.statistic == "mean":
            x, ours, theirs = noise(self.shape, self.dtype), ok.avg_pool3d, tinybrain.downsample_with_averaging
            tolerance = 1e-6 if self.dtype == "float32" else 1
        else:
            x, ours, theirs = labels(self.shape, self.dtype), ok.mode_pool3d, tinybrain.downsample_segmentation
            tolerance = 0
        x = np.asfortranarray(x)
        peers = {"tinybrain": lambda _: theirs(x, self.block)[0]}  # A race would check it on a row-major copy.
        return Race(x, lambda x: ours(x, self.block), peers, tolerance)


class Filter(NamedTuple):
    name: str
    dtype: str
    output_layout: str | None

    @property
    def label(self) -> str:
        return f"{self.dtype}, {self.name}" + ", to row-major" * bool(self.output_layout)

    def race(self) -> Race:
        filter, row_major = FILTERS[self.name], noise((160, 150, 140), self.dtype)
        tolerance = 0 if self.name.startswith(("max", "median")) else 1e-5 if self.dtype == "float32" else 1
        return Race(
            np.asfortranarray(row_major),
            lambda x: filter(x, output_layout=self.output_layout),
            {"row-major": lambda _: filter(row_major)},
            tolerance,
        )


def blocks() -> Iterator[Blocks]:
    for shape, block in itertools.product(VOLUMES, BLOCKS):
        yield from (Blocks("mean", dtype, shape, block) for dtype in ("uint8", "uint16", "float32"))
        yield from (Blocks("mode", dtype, shape, block) for dtype in ("uint8", "uint32", "uint64"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    only = start(parser, peers_not_held="tinybrain").only
    filters = itertools.starmap(Filter, itertools.product(FILTERS, ("uint8", "float32"), (None, "row_major")))
    beside_ours = table("Fortran's order, beside the same cells in row-major order", filters, only)
    found = table("Blocks in Fortran's order", blocks(), only)
    print_summary("Results in Fortran's order", beside_ours, lambda work: not work.output_layout, "row-major")
    print_summary("Row-major results", beside_ours, lambda work: work.output_layout, "row-major")
    print_summary("Block means and modes in Fortran's order", found, lambda work: True, "tinybrain")


if __name__ == "__main__":
    main()
