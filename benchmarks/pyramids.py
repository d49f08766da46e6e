"""This times a Zarr volume's pyramid, beside ngff-zarr and TensorStore: python -m benchmarks.pyramids

Each way is a process of its own, on every core, and is timed once, from its start to its end. All write chunks of 128
with zstd, and only opserve waits until they are on the disk. Needs Linux.
"""

import argparse
import os
import shutil
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import tensorstore
import zarr

from harness.server import OPSERVE
from harness.timing import print_header, processor, table_row

from .volumes import measure

LEVELS, SIDE, CHUNK = 4, 1024, 128
WITH_NGFF_ZARR = f"""
import sys
import dask.array, ngff_zarr
image = ngff_zarr.to_ngff_image(dask.array.from_zarr(sys.argv[1]), dims=["z", "y", "x"])
factors = [dict.fromkeys("zyx", 2**level) for level in range(1, {LEVELS})]
pyramid = ngff_zarr.to_multiscales(image, factors, ngff_zarr.Methods.ITKWASM_BIN_SHRINK, chunks={CHUNK}, cache=False)
ngff_zarr.to_ngff_zarr(sys.argv[2], pyramid, version="0.5")
"""
# It has opserve's codec, and keeps what it has read in a cache, so that no chunk is decoded twice.
WITH_TENSORSTORE = f"""
import sys
import tensorstore as ts
context = ts.Context({{"cache_pool": {{"total_bytes_limit": 2**30}}, "file_io_sync": False}})
settings = {{"cname": "zstd", "clevel": 1, "shuffle": "shuffle", "blocksize": 2**18}}
blosc = {{"name": "blosc", "configuration": settings}}
def open_array(path, metadata={{}}, **options):
    spec = {{"driver": "zarr3", "kvstore": f"file://{{path}}/", "metadata": metadata, "recheck_cached_data": False}}
    return ts.open(spec, context=context, **options).result()
source = open_array(sys.argv[1])
for level in range({LEVELS}):
    layout = ts.ChunkLayout(chunk_shape=[min({CHUNK}, length) for length in source.shape])
    options = {{"dtype": source.dtype, "shape": source.shape, "chunk_layout": layout}}
    target = open_array(f"{{sys.argv[2]}}/{{level}}", {{"codecs": ["bytes", blosc]}}, create=True, **options)
    target.write(source).result()
    source = ts.downsample(target, [2, 2, 2], "mean")
"""
OURS = "`opserve pyramid`"


def write_volume(path, slices):
    """Return bright blobs on a dark offset, with a camera's noise. zstd about halves it."""
    volume = zarr.create_array(path, shape=(slices, SIDE, SIDE), dtype="uint16", chunks=(CHUNK,) * 3, overwrite=True)
    rng = np.random.default_rng(0)
    noise = rng.standard_normal(2 * CHUNK * CHUNK * SIDE, np.float32)
    z, y, x = (np.sin(np.arange(length, dtype=np.float32) / 23) ** 4 for length in volume.shape)
    for top in range(0, slices, CHUNK):
        for row in range(0, SIDE, CHUNK):
            light = 20 + 2000 * z[top : top + CHUNK, None, None] * y[row : row + CHUNK, None] * x
            grain = noise[rng.integers(noise.size // 2) :][: light.size].reshape(light.shape)
            volume[top : top + CHUNK, row : row + CHUNK] = (100 + light + np.sqrt(light) * grain).astype("uint16")
    os.sync()  # or the first to run would share the disk with this


def check(source, target, tolerance):
    """Check a rod through every level against TensorStore's repeated means."""
    arrays = [node for _, node in sorted(zarr.open_group(target).members(None)) if isinstance(node, zarr.Array)]
    assert len(arrays) == LEVELS, arrays
    want = zarr.open_array(source)[:, :16]
    for array in arrays:
        found = array[:, : want.shape[1]]
        # ngff-zarr drops an odd last slice.
        np.testing.assert_allclose(found, want[: len(found) if tolerance else None], rtol=0, atol=tolerance)
        want = tensorstore.downsample(tensorstore.array(want), [2, 2, 2], "mean").read().result()


def megabytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slices", type=int, default=256, help="of 1024 x 1024; at least 8")
    slices = parser.parse_args().slices
    print(processor())
    # Arrays stay in another process, since a child's peak memory starts from its parent's.
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1) as aside:
        source, target = Path(folder, "volume.zarr"), Path(folder, "pyramid.ome.zarr")
        commands = {
            "ngff-zarr": [sys.executable, "-c", WITH_NGFF_ZARR, source, target],
            "a TensorStore script": [sys.executable, "-c", WITH_TENSORSTORE, source, target],
            OURS: [*OPSERVE, "pyramid", "--input", source, "-o", target, "--levels", LEVELS, "--url", ""],
        }

        def run(name):
            seconds, peak = measure(commands[name])
            # ngff-zarr rounds otherwise, by up to 1 at each level.
            aside.submit(check, source, target, LEVELS - 1 if name == "ngff-zarr" else 0).result()
            size = megabytes(target)
            shutil.rmtree(target)
            return seconds, peak, size

        few_slices = -(-slices // 10)
        aside.submit(write_volume, source, few_slices).result()
        _, small_peak, _ = run(OURS)
        aside.submit(write_volume, source, slices).result()
        measured = {name: run(name) for name in commands}

        title = f"{LEVELS} levels of {slices} x {SIDE} x {SIDE} uint16, from {megabytes(source):.0f} MB of Zarr"
        print_header(title, ["way", "seconds", "x opserve's time", "peak MB", "MB written"])
        for name, (seconds, peak, size) in measured.items():
            print(table_row([name, f"{seconds:.1f}", f"{seconds / measured[OURS][0]:.1f}", round(peak), round(size)]))
        print(f"\nWith {few_slices} slices, opserve's peak is {small_peak:.0f} MB.")


if __name__ == "__main__":
    main()
