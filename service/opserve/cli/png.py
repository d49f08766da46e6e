"""PNG files. The decoder turns a palette into RGB, a transparent colour into alpha, and fewer than 8 bits into 8."""

import logging
import struct
import zlib
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from opserve_core.arrays.specs import TensorSpec
from opserve_core.geometry.data_formats import MOST_COLOURS

from . import exif, resolutions
from .description import Colours, Description, Image
from .extras import library
from .palettes import painted

_SIGNATURE_BYTES, _HEADER_END = 8, 33
_COLOUR_TYPE_AT, _INDEXED = 9, 3  # in the header
_NOT_CARRIED = {
    b"acTL": "later frames",
    **dict.fromkeys((b"tEXt", b"zTXt", b"iTXt"), "text"),
    **dict.fromkeys((b"oFFs", b"sCAL", b"pCAL"), "calibration"),
}
_RESOLUTION = struct.Struct(">II?")
_GAMMA = (b"gAMA", b"cHRM", b"sRGB", b"cICP", b"mDCV", b"cLLI")


def _imagecodecs() -> Any:
    logging.getLogger("imagecodecs").setLevel(logging.ERROR)  # libpng remarks on harmless things
    return library("imagecodecs", extra="images")


def _chunks(png: bytes) -> dict[bytes, memoryview]:
    """The decoder gives only pixels. A chunk is its length, its kind, its content and a checksum."""
    chunks: dict[bytes, memoryview] = {}
    start = _SIGNATURE_BYTES
    while start + 8 <= len(png) and b"IEND" not in chunks:
        length, kind = struct.unpack_from(">I4s", png, start)
        chunks[kind] = memoryview(png)[start + 8 : start + 8 + length]
        start += length + 12
    return chunks


def _chunk(kind: bytes, content: bytes) -> bytes:
    return len(content).to_bytes(4) + kind + content + zlib.crc32(kind + content).to_bytes(4)


def _indices_in(png: bytes, chunks: dict[bytes, memoryview]) -> Image:
    """The decoder gives them as the red of a palette in which every colour is its own index."""
    given, opacities = bytes(chunks[b"PLTE"]), bytes(chunks.get(b"tRNS", b""))
    greys = np.arange(len(given) // 3, dtype=np.uint8).repeat(3).tobytes()
    indices = _imagecodecs().png_decode(png.replace(_chunk(b"PLTE", given), _chunk(b"PLTE", greys), 1))[..., 0]
    palette = np.frombuffer(given.ljust(3 * 256, b"\0"), np.uint8).reshape(256, 3).T.astype(np.uint16) * 257
    return Image(indices, Description("YX", colours=Colours("palette", palette=palette), opacities=opacities))


def _with_palette(grey_png: bytes, palette: NDArray[np.uint16], opacities: bytes) -> bytes:
    header = bytearray(_chunks(grey_png)[b"IHDR"])
    header[_COLOUR_TYPE_AT] = _INDEXED
    tables = _chunk(b"PLTE", (palette.T >> 8).astype(np.uint8).tobytes())
    tables += _chunk(b"tRNS", opacities) if opacities else b""
    return grey_png[:_SIGNATURE_BYTES] + _chunk(b"IHDR", bytes(header)) + tables + grey_png[_HEADER_END:]


def _stays_indexed(description: Description, dtype: np.dtype[Any]) -> bool:
    colours = description.colours or Colours()
    return description.keeps_indices and colours.palette is not None and colours.samples == 1 and dtype == np.uint8


def read(file: BinaryIO, keeps_indices: bool) -> Image:
    png = file.read()
    pixels, chunks = _imagecodecs().png_decode(png), _chunks(png)
    description = Description("YXS"[: pixels.ndim], colours=Colours.usual(pixels.shape[2] if pixels.ndim == 3 else 1))
    if keeps_indices and chunks[b"IHDR"][_COLOUR_TYPE_AT] == _INDEXED:
        pixels, description = _indices_in(png, chunks)
    description = description._replace(gamma={kind: bytes(chunks[kind]) for kind in _GAMMA if kind in chunks})
    try:
        if b"iCCP" in chunks:  # a name, a zero, a method, and the compressed profile
            description = description._replace(profile=zlib.decompress(bytes(chunks[b"iCCP"]).partition(b"\0")[2][1:]))
    except zlib.error:
        description = description.dropping("damaged colour profile")
    if b"eXIf" in chunks:
        description = exif.described(bytes(chunks[b"eXIf"]), description)
    if len(chunks.get(b"pHYs", b"")) == _RESOLUTION.size:
        across, down, is_per_metre = _RESOLUTION.unpack(chunks[b"pHYs"])
        description = resolutions.described(
            (across / 100, down / 100), "centimeter" if is_per_metre else None, description
        )
    return Image(pixels, description.dropping(*map(_NOT_CARRIED.get, chunks)))


def fit(spec: TensorSpec, description: Description) -> Description:
    _imagecodecs()
    description = resolutions.fit(description.keeping("spacings", "profile", "gamma"))
    if not all(1 <= dots < 2**31 for dots in resolutions.dots_per("meter", description)):
        description = description.without("spacings")
    if spec.dtype not in ("bool", "uint8", "uint16"):
        raise ValueError(f"a PNG holds uint8, uint16 or bool, and the result is {spec.dtype}; write a .tif or a .npy")
    axes = zip(description.axes or "", spec.shape, strict=True)
    others = [(letter, length) for letter, length in axes if letter not in "YX" and length > 1]
    if len(others) > 1 or any(letter not in "SC" or length > MOST_COLOURS for letter, length in others):
        rule = f"a PNG holds one picture of up to {MOST_COLOURS} colours"
        raise ValueError(f"{rule}, and the result is {list(spec.shape)}; write a .tif or a .npy")
    usual = Colours.usual(others[0][1] if others else 1)
    if (colours := description.colours) is None or (usual.samples == 1 and _stays_indexed(description, spec.dtype)):
        return description
    if colours.photometric in ("miniswhite", "palette") and usual.samples == 1:  # `write` converts these
        return description.dropping(f"{colours.special_meaning}, but looks the same")
    if colours.special_meaning:
        raise ValueError(f"a PNG cannot hold {colours.special_meaning}; write a .tif")
    if usual.extra_samples and colours.extra_samples != usual.extra_samples:
        raise ValueError(f"a PNG would take the last of the {usual.samples} bands for transparency; write a .tif")
    return description.dropping("bands, which become RGB" if colours.photometric != usual.photometric else None)


def write(file: BinaryIO, image: Image) -> None:
    colours = image.description.colours or Colours()
    palette = colours.palette if _stays_indexed(image.description, image.array.dtype) else None
    pixels, description = image if colours.palette is palette else painted(image)
    axes = description.axes or ""
    picture = np.moveaxis(pixels, (axes.index("Y"), axes.index("X")), (0, 1))
    picture = np.ascontiguousarray(picture.reshape(*picture.shape[:2], -1))
    if colours.photometric == "miniswhite":
        picture = ~picture
    png = _imagecodecs().png_encode(picture * np.uint8(255) if picture.dtype == bool else picture)
    if palette is not None:
        png = _with_palette(png, palette, description.opacities)
    chunks = dict(description.gamma)
    if description.profile:
        chunks[b"iCCP"] = b"ICC profile\0\0" + zlib.compress(description.profile)
    if description.orientation != 1:
        chunks[b"eXIf"] = exif.content_for(description.orientation)
    if dots := resolutions.dots_per("meter", image.description):
        chunks[b"pHYs"] = _RESOLUTION.pack(*map(round, dots), True)
    file.writelines([png[:_HEADER_END], *(_chunk(*chunk) for chunk in chunks.items()), png[_HEADER_END:]])
