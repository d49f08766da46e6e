"""This module reads and writes GeoTIFF through rasterio, so that a file means what it means to GDAL.

Only GDAL's GTiff driver opens anything, because its other formats can name further files and addresses.
"""

import base64
import contextlib
import math
import threading
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from opserve_core.arrays.dtypes import BOOL, Dtype
from opserve_core.images.grids import Resampling, moved_transform
from opserve_core.images.image import Encoding, Image, Packing, held_values
from opserve_core.images.labelled import ENCODING_ATTRIBUTES, without_statistics
from opserve_core.images.lazy import Cells, LazyArray, Slices
from opserve_kernels import get_num_threads

from ...chunked_arrays import ChunkedArray
from ...description import Channel, Colours, Description, Product, Spacing, channel_axis
from ...errors import library
from ...raw_arrays import copy_array
from ..base import Opening, side_files
from .pages import check_cells_are_there, overview_factors, tifffile

MAGICS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")  # The last two are BigTIFF's.
NODATA_TAG = 42113
TAGS = (33550, 33922, 34264, 34735, 34736, 34737, 42112, NODATA_TAG, 50844)
CACHE_BYTES = 64 << 20  # GDAL's own default is a share of all memory.
_OUTDATED_DOMAINS = ("IMAGE_STRUCTURE", "DERIVED_SUBDATASETS", "SUBDATASETS", "RPC", "COLOR_PROFILE", "GEOLOCATION")
_OUTDATED_TAGS = ("NODATA_VALUES", "TIFFTAG_MINSAMPLEVALUE", "TIFFTAG_MAXSAMPLEVALUE", "OVR_RESAMPLING_ALG")


class Metadata(NamedTuple):
    transform: Any  # It is None if the file has none.
    control_points: tuple[list[Any], Any]  # These come with their own reference system.
    camera: Any  # This is a model of rational polynomial coefficients.
    domains: Mapping[str, Mapping[str, str]]
    band_kinds: tuple[Any, ...]
    units: tuple[str | None, ...]
    has_mask: bool  # A pixel is a hole in every band or in none, though no value in its colours says so.
    is_cloud_optimised: bool


def _rasterio() -> Any:
    return library("rasterio", extra="images")


@contextlib.contextmanager
def _gdal() -> Iterator[None]:
    with _rasterio().Env(GDAL_CACHEMAX=CACHE_BYTES, GDAL_TIFF_INTERNAL_MASK=True):
        yield


def _open(opening: Opening, page: Any) -> Any:
    if opening.is_pipe:
        assert opening.file is not None
        opening.file.seek(0)
        name = opening.resources.enter_context(_rasterio().MemoryFile(opening.file.read())).name
    else:
        name = opening.address.given_path
        for file in side_files(name):
            if file.suffix.lower() in (".ovr", ".msk"):
                with file.open("rb") as opened:
                    if not opened.read(4).startswith(MAGICS):
                        raise ValueError(f"its side file {file.name} is no TIFF; remove that file")
    directory = f"GTIFF_DIR:off:{page.offset}:" if page.offset != page.parent.pages.first.offset else ""
    dataset = opening.resources.enter_context(_rasterio().open(f"{directory}{name}", driver="GTiff"))
    if dataset.get_tag_item("OVERVIEW_FILE", "OVERVIEWS"):
        raise ValueError("its metadata names another file for its overviews, which is not opened; remove that name")
    return dataset


def _in_file_order(bands: Cells, axes: str) -> Cells:
    return np.moveaxis(bands, 0, -1) if axes == "YXS" else bands[0] if axes == "YX" else bands


def _bands_and_window(box: Slices, axes: str) -> tuple[list[int], tuple[tuple[int, int], ...]]:
    bands = next((along for along, letter in zip(box, axes, strict=True) if letter not in "YX"), slice(0, 1))
    window = tuple((box[axes.index(letter)].start, box[axes.index(letter)].stop) for letter in "YX")
    return list(range(bands.start + 1, bands.stop + 1)), window


def _lazy_bands(dataset: Any, series: Any, opening: Opening) -> tuple[ChunkedArray, ChunkedArray]:
    """Return a dataset's cells, and where GDAL takes them for valid."""
    lock, axes, page = threading.Lock(), series.axes, series.keyframe  # A dataset is not safe to share between threads.

    def reader(read_bands: Any) -> Any:
        def read(box: Slices) -> Cells:
            bands, window = _bands_and_window(box, axes)
            with lock, _gdal():
                return _in_file_order(read_bands(bands, window=window), axes)

        return read

    # GDAL shows one huge strip as rows, but can reach each only from the strip's start.
    sides = {"Y": page.tilelength or page.rowsperstrip, "X": page.tilewidth or page.imagewidth}
    sides = sides if page.compression != 1 or page.is_tiled else sides | {"Y": 1}
    chunk = [sides.get(letter, dataset.count if axes == "YXS" else 1) for letter in axes]
    errors, scratch = opening.address.errors, opening.scratch
    return (
        ChunkedArray(series.shape, dataset.dtypes[0], chunk, reader(dataset.read), errors, scratch),
        ChunkedArray(series.shape, bool, chunk, reader(dataset.read_masks), errors, scratch),
    )


def _packing(dataset: Any, axes: str) -> Packing | None:
    scales, offsets = np.array(dataset.scales), np.array(dataset.offsets)
    if (scales == 1).all() and not offsets.any():
        return None
    if not (np.isfinite(scales).all() and scales.all() and np.isfinite(offsets).all()):
        raise ValueError(f"its bands have the scales {scales.tolist()}, which cannot be undone; correct them")
    is_shared = len(set(zip(scales, offsets, strict=True))) == 1
    return Packing(scales[0], offsets[0]) if is_shared else Packing(scales, offsets, axes.index("S"))


def _described(dataset: Any, axes: str, description: Description, has_mask: bool) -> Description:
    transform, crs, spacings = None if dataset.transform.is_identity else dataset.transform, dataset.crs, {}
    if transform and not (transform.b or transform.d):
        unit = "meter" if crs and crs.is_projected and crs.linear_units in ("metre", "meter") else None
        sides = {"X": (transform.a, transform.c), "Y": (transform.e, transform.f)}
        spacings = {axes.index(each): Spacing(size, edge + size / 2, unit) for each, (size, edge) in sides.items()}
    domains = [name for name in dataset.tag_namespaces() if name not in _OUTDATED_DOMAINS and ":" not in name]
    native = Metadata(
        transform,
        dataset.gcps,
        dataset.rpcs,
        {name: dataset.tags(ns=name) for name in domains},
        dataset.colorinterp,
        dataset.units,
        has_mask or (description.colours is not None and description.colours.palette is not None),
        dataset.tags(ns="IMAGE_STRUCTURE").get("LAYOUT") == "COG",
    )
    parts = {
        "georeferencing": transform and not spacings,
        "ground control points": native.control_points[0],
        "camera model": native.camera,
    }
    names = [name or "" for name in dataset.descriptions]
    return replace(
        description,
        convention="geotiff",
        spacings=spacings,
        crs=crs.to_wkt() if crs else None,
        channels=tuple(map(Channel, names, map(_still_true, map(dataset.tags, dataset.indexes)))),
        attributes=dict(pair for pair in _still_true(dataset.tags()).items() if pair != ("AREA_OR_POINT", "Area")),
        native=native,
        native_parts=tuple(part for part, is_there in parts.items() if is_there),
    )


def _still_true(tags: Mapping[str, str]) -> dict[str, str]:
    outdated = (*_OUTDATED_TAGS, *ENCODING_ATTRIBUTES)
    return {key: value for key, value in without_statistics(tags).items() if key not in outdated}


def is_one_dataset(series: Any, description: Description) -> bool:
    """Return whether GDAL gives all of a series' cells, and as they are stored."""
    is_one_page = series.shape == series.keyframe.shape and series.axes in ("YX", "YXS", "SYX")
    return is_one_page and _has_gdal_colours(description) and series.dtype not in ("float16", None)


def _has_gdal_colours(description: Description) -> bool:
    colours = description.colours or Colours()
    return colours.photometric in ("minisblack", "rgb", "palette") and description.orientation == 1


def read(series: Any, opening: Opening, description: Description, other: Image | None) -> tuple[Image, Description]:
    """Return a GeoTIFF's image. `other` is given for a stack, of which GDAL sees only the first page."""
    axes = series.axes
    with _gdal():
        dataset = _open(opening, series.keyframe)
        flags = {flag.name for band in dataset.mask_flag_enums for flag in band}
        has_mask = "per_dataset" in flags and "alpha" not in flags
        if other is None:
            cells, valid = _lazy_bands(dataset, series, opening)
            image = Image(cells, axes)
        else:
            image = other
        missing = held_values([dataset.nodata], image.dtype) if len(set(map(str, dataset.nodatavals))) == 1 else ()
        # GDAL takes a float that is very near the missing value for missing too.
        is_by_value = missing and (image.dtype.kind != "f" or math.isnan(missing[0]))
        if other is None and (has_mask or ("nodata" in flags and not is_by_value)):
            image = replace(image, mask=valid)
        image = replace(image, missing=missing, packing=_packing(dataset, axes))
        description = _described(dataset, axes, description, has_mask)
    for file in [] if opening.is_pipe else side_files(opening.address.given_path):
        if file.name.lower() == f"{opening.address.given_path.name}.ovr".lower():
            with tifffile().TiffFile(file) as overviews:
                factors = overview_factors(series.keyframe, overviews.pages)
            description = replace(description, storage=description.storage._replace(overviews=factors))
    if other is not None and ("C" in axes or "S" not in axes):  # Pages are no bands.
        description = replace(description, channels=())
    return image, description


def is_map(product: Product) -> bool:
    """Return whether a result has something to say that only a GeoTIFF can."""
    description = product.description
    if description.convention not in ("geotiff", None):
        return False
    falls = any(spacing.size < 0 and product.axes[at] in "XY" for at, spacing in description.spacings.items())
    has_encoding = product.source.image.has_holes or product.source.image.packing or product.result.encoding.nodata
    return bool(description.convention == "geotiff" or description.crs or falls or has_encoding)


def can_write(product: Product, dtype: Dtype) -> bool:
    is_one_page = product.axes in ("YX", "YXS", "YXC", "SYX", "CYX")
    return is_one_page and _has_gdal_colours(product.description) and dtype != "float16"


def writes_a_mask(product: Product) -> bool:
    """Return whether a result's holes go into a mask: if its input's did, or if its type has no value to spare."""
    result, native = product.result, product.description.native
    had_only_a_mask = isinstance(native, Metadata) and native.has_mask and not product.source.image.missing
    is_widened = result.encoding.dtype != result.dtype and not result.encoding.packing
    return result.encoding.nodata is not None and (had_only_a_mask or (is_widened and product.axes == "YX"))


def encoding_for(product: Product) -> Encoding:
    result, image = product.result, product.source.image
    if can_write(product, result.dtype) and writes_a_mask(product):
        return image.stored._replace(nodata=None) if image.packing and result.keeps_range else Encoding(result.dtype)
    return result.encoding_like(image)


def _placement(product: Product) -> dict[str, Any]:
    """Return rasterio's arguments for where a result lies."""
    rasterio, description, native, grid = (
        _rasterio(),
        product.description,
        product.description.native,
        product.result.grid,
    )
    places = [product.axes.index(letter) for letter in "XY"]
    if grid is None:
        return {}
    if not isinstance(native, Metadata):
        if not set(places) <= set(description.spacings):
            return {}
        (across, left, _), (down, top, _) = map(description.spacing, places)
        transform = rasterio.Affine(across, 0, left - across / 2, 0, down, top - down / 2)
        return {"crs": description.crs, "transform": transform}
    x, y = (grid.get(at, Resampling()) for at in places)
    placement: dict[str, Any] = {"crs": description.crs}
    points, points_crs = native.control_points
    if native.transform:
        placement["transform"] = rasterio.Affine.from_gdal(*moved_transform(native.transform.to_gdal(), x, y))
    elif points:
        moved = ({"col": (each.col - x.corner) / x.step, "row": (each.row - y.corner) / y.step} for each in points)
        made = [type(each)(**each.asdict() | place) for each, place in zip(points, moved, strict=True)]
        placement = {"gcps": made, "crs": points_crs or rasterio.CRS()}
    if camera := native.camera:
        said = camera.to_dict()
        for name, resampling in (("samp", x), ("line", y)):
            said[f"{name}_off"] = (said[f"{name}_off"] - resampling.first) / resampling.step
            said[f"{name}_scale"] /= resampling.step
        placement["rpcs"] = type(camera)(**said)
    return placement


def _describe(dataset: Any, product: Product, encoding: Encoding) -> None:
    description, native, grid = product.description, product.description.native, product.result.grid or {}
    tags = {str(key): value for key, value in description.attributes.items() if key not in ("bidx", "ns")}
    for letter in "XY":
        if (key := f"TIFFTAG_{letter}RESOLUTION") in tags:
            tags[key] = float(tags[key]) / grid.get(product.axes.index(letter), Resampling()).step
    dataset.update_tags(**tags)
    if len(description.channels) == dataset.count:
        for band, channel in enumerate(description.channels, 1):
            dataset.update_tags(
                band, **{key: value for key, value in channel.attributes.items() if key not in ("bidx", "ns")}
            )
            dataset.set_band_description(band, channel.name)
    if packing := encoding.packing:
        dataset.scales, dataset.offsets = (np.broadcast_to(part, dataset.count).tolist() for part in packing[:2])
    if isinstance(native, Metadata):
        for name, domain in native.domains.items():
            dataset.update_tags(ns=name, **domain)
        if len(native.units) == dataset.count and any(native.units):
            dataset.units = [unit or "" for unit in native.units]


def tags_for_stack(product: Product, encoding: Encoding, samples: int) -> list[tuple[Any, ...]]:
    """Return the tags that GDAL would write, for a file that it cannot write itself."""
    dtype = encoding.dtype if encoding.dtype not in ("float16", BOOL) else np.dtype("float32")
    with _gdal(), warnings.catch_warnings(action="ignore"), _rasterio().MemoryFile() as memory:
        with memory.open("GTiff", 1, 1, samples, dtype=dtype, nodata=encoding.nodata, **_placement(product)) as dataset:
            _describe(dataset, product, encoding)
        with tifffile().TiffFile(memory, name="tags.tif") as tiff:
            found = [tag.astuple() for tag in tiff.pages.first.tags if tag.code in TAGS]
    return [(*tag[:4], False) for tag in found]


def _storage_options(product: Product, dtype: Dtype) -> dict[str, Any]:
    storage, colours = product.description.storage, product.description.colours or Colours()
    options: dict[str, Any] = {"bigtiff": "IF_SAFER", "interleave": "pixel" if product.axes[0] == "Y" else "band"}
    options |= {"compress": storage.compression, "num_threads": get_num_threads()} if storage.compression else {}
    if storage.tile and not any(side % 16 for side in storage.tile):
        options |= {"tiled": True, "blockysize": storage.tile[0], "blockxsize": storage.tile[1]}
    if bits := 1 if dtype == BOOL else colours.bits:
        options["nbits"] = bits
    elif storage.compression and storage.has_predictor:
        options["predictor"] = 3 if dtype.kind == "f" else 2
    options["photometric"] = colours.photometric
    if colours.extra_samples[:1] in (("unassalpha",), ("assocalpha",)):
        options["alpha"] = "PREMULTIPLIED" if colours.extra_samples[0] == "assocalpha" else "YES"
    if product.description.profile:
        options["source_icc_profile"] = base64.b64encode(product.description.profile).decode()
    return options


def write(path: Path, product: Product, result: Image) -> None:
    """Write a result that `can_write` takes."""
    rasterio, axes, description, encoding = _rasterio(), product.axes, product.description, encoding_for(product)
    native = description.native if isinstance(description.native, Metadata) else None
    lengths, band_axis = dict(zip(axes, product.shape, strict=True)), channel_axis(axes)
    options, has_mask = _storage_options(product, encoding.dtype), writes_a_mask(product)
    dtype = np.dtype("uint8") if encoding.dtype == BOOL else encoding.dtype
    is_copied = native is not None and native.is_cloud_optimised  # GDAL makes that layout only from a finished file.
    first = path.with_name(f"unordered-{path.name}") if is_copied else path
    size = lengths["X"], lengths["Y"], 1 if band_axis is None else product.shape[band_axis]
    factors = [factor for factor in description.storage.overviews if factor < 2 * max(size[:2])]

    def write_box(box: Slices, cells: Cells) -> None:
        bands, window = _bands_and_window(box, axes)
        if has_mask:
            holes = np.broadcast_to(result.holes(cells, box), cells.shape)
            dataset.write_mask(~(holes if band_axis is None else holes.any(band_axis)), window=window)
        cells = result.stored.convert(cells, box, encoding).astype(dtype, copy=False)
        dataset.write(cells[None] if band_axis is None else np.moveaxis(cells, band_axis, 0), bands, window=window)

    with _gdal(), warnings.catch_warnings(action="ignore"):  # rasterio warns of a file with no georeferencing.
        with rasterio.open(
            first, "w", "GTiff", *size, dtype=dtype, nodata=encoding.nodata, **_placement(product), **options
        ) as dataset:
            colours = description.colours
            if colours and colours.palette is not None:
                dataset.write_colormap(1, dict(enumerate(map(tuple, (colours.palette.T >> 8).tolist()))))
            elif (
                native
                and colours
                and len(native.band_kinds) == dataset.count
                and native.band_kinds[0].name != "palette"
            ):
                dataset.colorinterp = native.band_kinds
            _describe(dataset, product, encoding)
            block = dict(zip("YX", dataset.block_shapes[0], strict=True))
            chunks = [block.get(letter, length) for letter, length in lengths.items()]
            copy_array(result.cells, LazyArray(product.shape, result.stored.dtype, chunks, write=write_box))
            if factors:
                is_labels = description.is_labels or encoding.dtype == BOOL or options["photometric"] == "palette"
                dataset.build_overviews(factors, rasterio.enums.Resampling["mode" if is_labels else "average"])
        _check_is_whole(first, (1 + len(factors)) * (1 + has_mask))
        if is_copied:
            kept = {"compress": "NONE"} | {
                key: options[key] for key in ("compress", "num_threads", "bigtiff", "nbits") if key in options
            }
            kept |= {
                "predictor": "YES" if "predictor" in options else "NO",
                "blocksize": options.get("blockxsize", 512),
            }
            overviews = "FORCE_USE_EXISTING" if factors else "NONE"
            library("rasterio.shutil", extra="images").copy(first, path, driver="COG", overviews=overviews, **kept)
            _check_is_whole(path, (1 + len(factors)) * (1 + has_mask))


def _check_is_whole(path: Path, page_count: int) -> None:
    """Refuse a file that GDAL could not finish. rasterio raises nothing for a write that fails as the file closes."""
    try:
        with tifffile().TiffFile(path, is_shaped=False) as tiff:
            for level in (level for series in tiff.series for level in series.levels):
                check_cells_are_there(level)
            is_whole = len(tiff.pages) >= page_count and all(all(page.databytecounts) for page in tiff.pages)
    except Exception:
        is_whole = False
    if not is_whole:
        raise OSError("it could not be written to its end; is the disk full?")
