"""What a TIFF says that no description holds."""

from collections.abc import Iterator
from typing import Any

from . import geotiff, plain_tiff
from .description import Description

_READ_OR_OF_STORAGE = set(
    """NewSubfileType SubfileType ImageWidth ImageLength ImageDepth BitsPerSample SamplesPerPixel SampleFormat DataType
    Compression Predictor FillOrder PlanarConfiguration T4Options T6Options JPEGTables LercParameters SubIFDs PageNumber
    StripOffsets StripByteCounts RowsPerStrip TileWidth TileLength TileDepth TileOffsets TileByteCounts Software
    MinSampleValue MaxSampleValue SMinSampleValue SMaxSampleValue YCbCrSubSampling YCbCrPositioning ReferenceBlackWhite
    PhotometricInterpretation ExtraSamples ColorMap InterColorProfile Orientation XResolution YResolution ResolutionUnit
    IJMetadata IJMetadataByteCounts""".split()  # noqa: SIM905
)


def unread_tags(series: Any, description: Description) -> Iterator[str]:
    """`description` has what was read."""
    page, tiff = series.keyframe, series.parent
    names = [tag.name for tag in page.tags if tag.name not in _READ_OR_OF_STORAGE and tag.code not in geotiff.TAGS]
    says_only_the_shape = page.is_shaped and all(set(said) <= {"shape", "axes"} for said in tiff.shaped_metadata or ())
    if "ImageDescription" in names and (tiff.is_ome or tiff.is_imagej or says_only_the_shape or not page.description):
        names.remove("ImageDescription")
    if names:
        yield f"tags {', '.join(dict.fromkeys(names))}"
    if not description.spacings and plain_tiff.described(page, description).spacings:
        yield "resolution"
