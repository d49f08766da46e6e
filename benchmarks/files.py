"""This measures the time and memory of jobs on files, however they are stored, at two sizes.

python -m benchmarks.files [--megabytes 60]

Each job is a process of its own, and is timed once. The larger size is ten times the smaller, so a job that follows its
size takes at most ten times as long, in the same memory. A file of one strip or one chunk also holds that once.
Needs Linux.
"""

import argparse
import shutil
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import rasterio
import tifffile
import zarr

from harness.server import OPSERVE, REPOSITORY
from harness.timing import print_header, processor, table_row

from .volumes import measure

WIDTH = 4096
FILTER = ["run", "maxpool2d", "-k", 5, "-s", 1, "-p", 2]
TOP_HAT = ["run", "pipeline", "--steps", REPOSITORY / "examples/top_hat.json"]


def save_map(path, plane, **options):
    height, width = plane.shape
    place = {"crs": "EPSG:32633", "transform": rasterio.Affine(30, 0, 5e5, 0, -30, 4e6), "nodata": 0}
    with rasterio.open(path, "w", "GTiff", width, height, 1, dtype=plane.dtype, **place, **options) as file:
        file.write(plane, 1)


def save_shard(path, plane):
    volume = plane.reshape(-1, 512, 512)
    shard = (-(-len(volume) // 64) * 64, 512, 512)
    zarr.create_array(path, data=volume, chunks=(64, 64, 64), shards=shard)


# Each has the input's name, how it is saved, the command, and the output's name.
JOBS = {
    "a top-hat of a plain TIFF": ("in.tif", tifffile.imwrite, TOP_HAT, "out.tif"),
    "a top-hat of a tiled, deflated GeoTIFF with holes": (
        "in.tif",
        lambda path, plane: save_map(path, plane, tiled=True, compress="deflate", zlevel=1),
        TOP_HAT,
        "out.tif",
    ),
    "a maximum of a TIFF in one strip": (
        "in.tif",
        lambda path, plane: tifffile.imwrite(path, plane, compression="zstd", rowsperstrip=len(plane)),
        FILTER,
        "out.npy",
    ),
    "a maximum of a GeoTIFF in one strip": (
        "in.tif",
        lambda path, plane: save_map(path, plane, compress="zstd", zstd_level=1, blockysize=len(plane)),
        FILTER,
        "out.npy",
    ),
    "a maximum of a TIFF in strips of one row, to Zarr": (
        "in.tif",
        lambda path, plane: tifffile.imwrite(path, plane, compression="zstd", rowsperstrip=1),
        FILTER,
        "out.zarr",
    ),
    "a maximum of Zarr in one chunk": (
        "in.zarr",
        lambda path, plane: zarr.create_array(path, data=plane, chunks=plane.shape),
        FILTER,
        "out.npy",
    ),
    "a pyramid of a volume in one shard": ("in.zarr", save_shard, ["pyramid"], "out.ome.zarr"),
}


def write_input(job, path, megabytes):
    rows = max(1, round(megabytes * 1e6 / (2 * WIDTH) / 64)) * 64
    JOBS[job][1](path, np.resize(np.random.default_rng(0).integers(0, 16, 1_000_003, "uint16"), (rows, WIDTH)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=60, help="the smaller size")
    parser.add_argument("--only", default="", help="words in the names of the jobs to run")
    arguments = parser.parse_args()
    sizes = arguments.megabytes, 10 * arguments.megabytes
    print(processor())
    print_header("uint16", ["job", *(f"{what} at {size} MB" for what in ("seconds", "peak MB") for size in sizes)])
    # Arrays stay in another process, since a child's peak memory starts from its parent's.
    with ProcessPoolExecutor(1) as aside, tempfile.TemporaryDirectory() as parent:
        for job in (job for job in JOBS if arguments.only in job):
            (source, _, command, target), measured = JOBS[job], []
            for size in sizes:
                (folder := Path(parent, "job")).mkdir()
                aside.submit(write_input, job, folder / source, size).result()
                measured.append(
                    measure([*OPSERVE, *command, "--input", folder / source, "-o", folder / target, "--url", ""])
                )
                shutil.rmtree(folder)
            seconds, peaks = zip(*measured, strict=True)
            print(table_row([job, *(f"{each:.1f}" for each in seconds), *map(round, peaks)]), flush=True)


if __name__ == "__main__":
    main()
