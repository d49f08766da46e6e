"""This package has TIFF. tifffile reads and writes stacks, OME-TIFF and ImageJ's files, and GDAL does GeoTIFF."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from opserve_core.arrays.dtypes import BFLOAT16, BOOL
from opserve_core.arrays.specs import TensorSpec
from opserve_core.images.image import Encoding, Image, held_values
from opserve_core.images.lazy import Cells, Slices, cells_in, derived

from ...description import Colours, Description, Product, Source, sample_axis
from ...overviews import shrunk
from ...palettes import painted
from ...raw_arrays import RawArray, Scratch
from ..base import Opening, PictureFormat, Target, side_files
from ..pictures import ORIENTATION_TAG, ORIENTATIONS, RESOLUTION_UNITS
from . import geo, imagej, ome, pages
from .writing import Layout

_NEED_OTHER_TAGS = ("cfa", "mask", "logl", "logluv", "linear_raw", "depth_map", "semantic_mask")
_COPIED_TAGS = ("ImageDescription", "DocumentName", "PageName", "Make", "Model", "DateTime", "Artist", "HostComputer")
_COPIED_TAGS += ("Copyright", "XMP", "WhitePoint", "PrimaryChromaticities", "InkSet", "InkNames", "NumberOfInks")  # type: ignore[assignment]
_READ_OR_OF_STORAGE = set(
    """NewSubfileType SubfileType ImageWidth ImageLength ImageDepth BitsPerSample SamplesPerPixel SampleFormat DataType
    Compression Predictor FillOrder PlanarConfiguration T4Options T6Options JPEGTables LercParameters SubIFDs PageNumber
    StripOffsets StripByteCounts RowsPerStrip TileWidth TileLength TileDepth TileOffsets TileByteCounts Software
    MinSampleValue MaxSampleValue SMinSampleValue SMaxSampleValue YCbCrSubSampling YCbCrPositioning ReferenceBlackWhite
    PhotometricInterpretation ExtraSamples ColorMap InterColorProfile Orientation XResolution YResolution ResolutionUnit
    IJMetadata IJMetadataByteCounts""".split()  # noqa: SIM905
)


class _Tags(NamedTuple):
    copied: list[tuple[Any, ...]]  # They are in the form of tifffile's `extratags`.


def _is_geotiff(series: Any, opening: Opening) -> bool:
    tiff, tags = series.parent, series.keyframe.tags
    if tiff.is_ome:
        return False
    if any(code in tags for code in geo.TAGS if code != geo.NODATA_TAG):
        return True
    has_holes = geo.NODATA_TAG in tags or pages.mask_of(series) is not None
    return not tiff.is_imagej and (has_holes or (not opening.is_pipe and bool(side_files(opening.address.given_path))))


def _image_by_tifffile(series: Any, opening: Opening) -> Image:
    image, axes = Image(pages.cells_of(series, opening), series.axes), series.axes
    with contextlib.suppress(ValueError):
        image = replace(
            image, missing=held_values([float(series.keyframe.tags.valueof(geo.NODATA_TAG, ""))], image.dtype)
        )
    if (mask := pages.mask_of(series)) is None:
        return image
    shown = pages.cells_of(mask, opening)

    def read(box: Slices) -> Cells:
        valid = cells_in(shown, tuple(along for along, letter in zip(box, axes, strict=True) if letter != "S")) != 0
        valid = np.expand_dims(valid, axes.index("S")) if "S" in axes else valid
        return np.broadcast_to(valid, [along.stop - along.start for along in box])

    return replace(image, mask=derived(image.cells, bool, read))


def _described_by_tifffile(series: Any, description: Description) -> Description:
    page, tiff = series.keyframe, series.parent
    try:
        if tiff.is_ome:
            return ome.described(series, description)
        if tiff.is_imagej:
            return imagej.described(series, description)
        description = description.with_resolution(
            series.axes, page.resolution, RESOLUTION_UNITS.get(page.resolutionunit)
        )
    except (ArithmeticError, LookupError, SyntaxError, TypeError, ValueError):  # The cells can be read all the same.
        return description.dropping("damaged metadata, with any cell sizes")
    tags = [tag for tag in page.tags if tag.name not in _READ_OR_OF_STORAGE and tag.code not in geo.TAGS]
    # A description in JSON is tifffile's, which says what the shape is.
    tags = [tag for tag in tags if tag.name != "ImageDescription" or tag.value[:1] not in ("{", "")]
    copied = [tag for tag in tags if tag.name in _COPIED_TAGS and not tiff.is_svs]
    attributes = {key: value for said in (tiff.shaped_metadata or ())[:1] for key, value in said.items()}
    description = replace(
        description,
        attributes={key: value for key, value in attributes.items() if key not in ("shape", "axes", "truncated")},
        native=_Tags([(*tag.astuple()[:4], True) for tag in copied]),
        native_parts=(f"tags {', '.join(dict.fromkeys(tag.name for tag in copied))}",) if copied else (),
    )
    others = dict.fromkeys(tag.name for tag in tags if tag not in copied)
    return description.dropping(f"tags {', '.join(others)}" if others else None)


class Tiff(PictureFormat):
    suffixes, magics = (".tif", ".tiff", ".btf"), geo.MAGICS

    @classmethod
    def read(cls, opening: Opening) -> Source:
        series = pages.open_series(opening)
        page, colours = series.keyframe, pages.colours_of(series.keyframe)
        orientation = page.tags.valueof(ORIENTATION_TAG)
        description = Description(
            "picture",
            colours=colours,
            orientation=int(orientation) if orientation in ORIENTATIONS else 1,
            profile=page.iccprofile or b"",
            storage=pages.storage_of(series),
        )
        if colours.photometric in _NEED_OTHER_TAGS:
            description = replace(description, colours=None).dropping(colours.special_meaning)
        elif colours.samples > 1 and sample_axis(series.axes, series.shape, colours) is None:
            description = replace(description, colours=None)  # tifffile took a short last axis for colours.
        if _is_geotiff(series, opening):
            stack = None if geo.is_one_dataset(series, description) else _image_by_tifffile(series, opening)
            image, description = geo.read(series, opening, description, stack)
        else:
            image, description = _image_by_tifffile(series, opening), _described_by_tifffile(series, description)
            description = description.dropping(
                "lookup table" if "ColorMap" in page.tags and colours.palette is None else None
            )
        image = replace(image, alpha=colours.alpha(sample_axis(series.axes, image.shape, colours)))
        if colours.palette is not None and image.dtype == BOOL:
            bits = image.cells
            image = replace(image, cells=derived(bits, np.uint8, lambda box: cells_in(bits, box).astype(np.uint8)))
        source = Source(image, description, opening.address.path)
        return painted(source) if colours.palette is not None and colours.extra_samples else source

    def create(self, products: Mapping[str, Product], new: Path, scratch: Scratch) -> dict[str, Target]:
        pages.tifffile()
        ((name, product),) = products.items()
        if product.result.dtype == BFLOAT16 or "Y" not in product.axes or len(product.shape) < 2 or 0 in product.shape:
            raise ValueError(f"an image cannot hold {product.result.dtype}{list(product.shape)}; write a .npy")
        self._scratch, self._product = scratch, (product := _with_colours(product))
        is_map = geo.is_map(product) and "X" in product.axes and not self.address.is_named_ome
        self._encoding = geo.encoding_for(product) if is_map else product.result.unpacked
        kept = ["nodata", "colours", "orientation", "profile"]
        if is_map:
            kept += [
                "spacings",
                "crs",
                "attributes",
                *(["native"] if product.description.convention == "geotiff" else []),
            ]
            self._layout = (
                None if geo.can_write(product, self._encoding.dtype) else _stack_of_maps(product, self._encoding)
            )
            kept += ["channel_names", "channel_attributes"] if self._layout is None or "C" not in product.axes else []
            self.lost = product.lost_without(*kept)
        else:
            self._layout, self.lost = _layout(product, self._encoding, kept, self.address.is_named_ome)
        if product.description.colours and product.description.colours.opacities:
            self.lost.append("transparency")
        spec = TensorSpec(product.shape, self._encoding.dtype)
        if self._layout and self._layout.is_raw(spec):
            return {name: Target(RawArray(new, spec, self.address.errors, self._layout.start_raw), self._encoding)}
        return {}

    def finish(self, results: Mapping[str, Image], new: Path) -> None:
        product = vars(self).pop("_product")  # It holds the input open, and Windows replaces no open file.
        for image in results.values():
            if self._layout is None:
                geo.write(new, product, image)
                continue
            colours, levels = product.description.colours, [image]
            is_labels = product.description.is_labels or colours.palette is not None
            for _ in self._layout.storage.overviews:
                steps = [2 if letter in "YX" else 1 for letter in product.axes]
                levels.append(shrunk(levels[-1], steps, is_labels, self._scratch))
            arrays = [level.cells_as(self._encoding) for level in levels]
            if self._encoding.dtype == BOOL and colours.samples > 1:  # One bit a sample is for grey pictures alone.
                arrays = [_as_bytes(array) for array in arrays]
            self._layout.write(new, arrays)


def _as_bytes(array: Any) -> Any:
    return derived(array, np.uint8, lambda box: cells_in(array, box) * np.uint8(255))


def _with_colours(product: Product) -> Product:
    """Return a result with colours of its own, or else the usual ones for its samples."""
    if product.description.colours:
        return product
    at = sample_axis(product.axes, product.shape, None)
    samples = 1 if at is None else product.shape[at]
    is_rgb = samples in (3, 4) and not geo.is_map(product)
    colours = Colours.usual(samples) if is_rgb else Colours("minisblack", samples, ("unspecified",) * (samples - 1))
    return product._replace(description=replace(product.description, colours=colours))


def _layout_with(product: Product, own: Mapping[str, Any]) -> Layout:
    description, colours, storage = product.description, product.description.colours, product.description.storage
    assert colours is not None
    has_samples_last = (
        colours.samples > 1 and sample_axis(product.axes, product.shape, colours) == len(product.axes) - 1
    )
    turning = [(ORIENTATION_TAG, "H", 1, description.orientation, False)] if description.orientation != 1 else []
    options = {
        "photometric": colours.photometric,
        "planarconfig": None if colours.samples == 1 else "contig" if has_samples_last else "separate",
        "extrasamples": colours.extra_samples or None,
        "colormap": colours.palette,
        "iccprofile": description.profile or None,
        "metadata": {"axes": product.axes},
        **own,
        "extratags": [*turning, *own.get("extratags", ())],
    }
    side = max(length for letter, length in zip(product.axes, product.shape, strict=True) if letter in "YX")
    storage = storage._replace(
        tile=None if not storage.tile or any(length % 16 for length in storage.tile) else storage.tile,
        overviews=() if "imagej" in own else storage.overviews[: (side - 1).bit_length()],
    )
    return Layout(has_samples_last, storage, colours.bits, options)


def _stack_of_maps(product: Product, encoding: Encoding) -> Layout:
    assert product.description.colours is not None
    return _layout_with(
        product, {"extratags": geo.tags_for_stack(product, encoding, product.description.colours.samples)}
    )


def _layout(product: Product, encoding: Encoding, kept: list[str], is_named_ome: bool) -> tuple[Layout, list[str]]:
    """Return a layout by the input's own convention if that holds the result, and else by the one that keeps most."""
    description = product.description
    is_picture = description.convention in ("png", "picture")
    is_measured = (description.spacings and not is_picture) or any(channel.name for channel in description.channels)
    measures = ["spacings", "channel_names", "channel_attributes", "attributes", "native"]
    if isinstance(description.native, imagej.Metadata) and not is_named_ome and imagej.holds(product, encoding.dtype):
        own, lost = imagej.options(product)
    elif (is_named_ome or is_measured or description.convention in ("ome", "imagej")) and ome.holds(
        product, encoding.dtype
    ):
        own, lost = ome.options(product, encoding.dtype)
    else:
        unit = next((spacing.unit for spacing in description.spacings.values() if spacing.unit), "inch")
        dots, is_own = description.resolution(product.axes, unit), isinstance(description.native, _Tags)
        own, lost = {"resolution": dots, "resolutionunit": unit} if dots else {}, []
        measures = [*(["spacings"] if dots else []), *(["native", "attributes"] if is_own else [])]
        if is_own:
            own["extratags"] = [tag for tag in description.native.copied if tag[0] != 270]
            own["description"] = next(
                (tag[3].rstrip(b"\0") for tag in description.native.copied if tag[0] == 270), None
            )
            is_one_page = product.axes in ("YX", "YXS", "SYX") and not description.attributes
            own["metadata"] = (
                None if own["description"] and is_one_page else {**description.attributes, "axes": product.axes}
            )
        own["ome"] = False
    if encoding.nodata is not None:
        own["extratags"] = [*own.get("extratags", ()), (geo.NODATA_TAG, "s", 0, str(encoding.nodata), False)]
    return _layout_with(product, own), product.lost_without(*kept, *measures) + lost
