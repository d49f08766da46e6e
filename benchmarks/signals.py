"""This benchmark races rolling means and medians of long signals on one thread, beside Bottleneck, Polars and SciPy.

python -m benchmarks.signals [--only TEXT]

Each window ends at its own cell. The libraries differ over the first windows, which are not whole, so the ends are not
compared. Bottleneck and SciPy keep one running sum, so a spike changes all of their later means.
"""

import argparse
import itertools
import os
from typing import NamedTuple

import bottleneck
import numpy as np
from scipy import ndimage

import opserve_kernels as ok
from benchmarks.array_races import Race, print_summary, start, table

CELLS = 1_000_000
SIDES = (5, 51, 1001, 20001)


class Rolling(NamedTuple):
    statistic: str
    dtype: str
    side: int

    @property
    def label(self) -> str:
        return f"{self.dtype}, rolling {self.statistic} k{self.side}"

    def race(self) -> Race:
        import polars  # It reads its number of threads when it is imported.

        side, is_mean = self.side, self.statistic == "mean"
        pool, by_scipy = (
            (ok.avg_pool1d, ndimage.uniform_filter1d) if is_mean else (ok.median_pool1d, ndimage.median_filter)
        )
        peers = {
            "Bottleneck": lambda x: getattr(bottleneck, f"move_{self.statistic}")(x, side, min_count=1),
            "Polars": lambda x: getattr(polars.Series(x), f"rolling_{self.statistic}")(side, min_samples=1).to_numpy(),
            "SciPy": lambda x: by_scipy(x, side, origin=side // 2),
        }
        fields = {"count_include_pad": False} if is_mean else {}
        return Race(
            np.random.default_rng(0).standard_normal(CELLS).astype(self.dtype),
            lambda x: pool(x, side, 1, [(side - 1, 0)], **fields),
            peers,
            tolerance=is_mean * (1e-3 if self.dtype == "float32" else 1e-10),  # Running sums drift.
            rims=(side,),
        )


def main() -> None:
    os.environ["POLARS_MAX_THREADS"] = "1"
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    only = start(parser, peers_not_held="Bottleneck, SciPy").only
    workloads = itertools.starmap(Rolling, itertools.product(("mean", "median"), ("float64", "float32"), SIDES))
    found = table("Rolling means and medians of a million cells", workloads, only)
    print_summary("Rolling means", found, lambda work: work.statistic == "mean")
    print_summary("Rolling medians", found, lambda work: work.statistic == "median")
    print_summary("Rolling means and medians of long signals", found, lambda work: True)


if __name__ == "__main__":
    main()
