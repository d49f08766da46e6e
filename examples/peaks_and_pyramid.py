"""Find the bright spots of a picture and build its pyramid, a chunk at a time, as if it did not fit in memory.

    pip install ".[dask,zarr]" scikit-image
    python examples/peaks_and_pyramid.py

The picture is NASA's public-domain Hubble eXtreme Deep Field, which scikit-image ships.
"""

import argparse
from pathlib import Path

import dask.array
import numpy as np
from scipy import ndimage
from skimage import data, morphology

import opserve_kernels
from opserve_client import Client
from opserve_client.dask import lazy

CHUNK_SIDE = 256
PEAK_RADIUS = 7
LEAST_BRIGHTNESS = 128


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--url", help="a service to compute on; default: in process")
    parser.add_argument("--out", type=Path, default=Path("out/pyramid.zarr"), help="default: %(default)s")
    options = parser.parse_args()
    ops = lazy(Client(options.url) if options.url else opserve_kernels)
    sky = dask.array.from_array(data.hubble_deep_field(), (CHUNK_SIDE, CHUNK_SIDE, 3))

    # A median removes hot pixels. A peak is then a cell that wins the disc around it: indices settle the ties.
    grey = sky.max(axis=2)
    brightness = ops.median_pool2d(grey, 3, stride=1, padding="same", padding_mode="symmetric")
    brightest, winners = ops.max_pool2d(
        brightness, 2 * PEAK_RADIUS + 1, stride=1, padding="same", footprint="disc", return_indices=True
    )
    own_indices = dask.array.arange(brightness.size).reshape(brightness.shape)
    peaks = dask.array.argwhere((winners == own_indices) & (brightness >= LEAST_BRIGHTNESS)).compute()
    print(f"{len(peaks)} peaks, the first at row {peaks[0, 0]} and column {peaks[0, 1]}")
    by_scipy = ndimage.maximum_filter(ndimage.median_filter(grey.compute(), 3), footprint=morphology.disk(PEAK_RADIUS))
    np.testing.assert_array_equal(brightest, by_scipy, strict=True)
    print("the median's maximum over a disc equals SciPy's")

    level, number = sky, 0
    while min(level.shape[:2]) > 64:
        path = options.out / str(number)
        level.rechunk(sky.chunksize).to_zarr(path, overwrite=True)
        print(f"saved {path}: {level.dtype}{list(level.shape)}")
        level, number = ops.avg_pool2d(dask.array.from_zarr(path), 2, ceil_mode=True, data_format="HWC"), number + 1


if __name__ == "__main__":
    main()
