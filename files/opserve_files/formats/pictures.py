"""This module has PNG and JPEG. Pillow reads their headers, and their cells are decoded only when they are asked for.

A PNG's cells go through libpng, because Pillow reads 16-bit colours as 8-bit, and makes up rows that are missing.
"""

import contextlib
import functools
import io
import logging
import struct
import warnings
import zlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from opserve_core.geometry.data_formats import MOST_COLOURS
from opserve_core.images.image import Encoding, Image
from opserve_core.images.lazy import Cells, LazyArray, cells_in, whole

from ..description import Colours, Description, Product, Source, Storage
from ..errors import ErrorContext
from ..palettes import painted
from ..raw_arrays import Scratch
from .base import Opening, PictureFormat, Target, side_files

MOST_PIXELS = 1 << 30  # A picture is decoded whole.
ORIENTATION_TAG, ORIENTATIONS = 274, range(1, 9)
RESOLUTION_UNITS = {2: "inch", 3: "centimeter"}  # These are the codes of TIFF and Exif.
_DOTS_TAGS, _UNIT_TAG = (282, 283), 296
_MOST_DEFLATE_RATIO = 1032
_MOST_JPEG_PIXELS_PER_BYTE = 512  # Each block of 64 pixels takes a bit at the least.
_START_OF_SCAN, _END_OF_JPEG = b"\xff\xda", b"\xff\xd9"

_HEADER_END = 33
_SAMPLES = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}  # The keys are a PNG's colour types.
_COPIED_CHUNKS = dict.fromkeys((b"gAMA", b"cHRM", b"sRGB", b"cICP", b"mDCV", b"cLLI"), "gamma")
_COPIED_CHUNKS |= dict.fromkeys((b"tEXt", b"zTXt", b"iTXt"), "text")
_DROPPED_CHUNKS = {b"acTL": "later frames"} | dict.fromkeys((b"oFFs", b"sCAL", b"pCAL"), "calibration")
_DROPPED_FROM_JPEG = {"comment": "comment", "xmp": "XMP", "photoshop": "IPTC", "mp": "later frames"}


class _PngParts(NamedTuple):
    chunks: list[tuple[bytes, bytes]]  # Each has its kind and its content.
    exif: bytes


def _lazily(shape: tuple[int, ...], dtype: Any, decode: Callable[[], Cells], errors: ErrorContext) -> LazyArray:
    if shape[0] * shape[1] > MOST_PIXELS:
        raise ValueError(f"it has {shape[1]} x {shape[0]} pixels, and the most is {MOST_PIXELS}; save it as a TIFF")

    @functools.cache
    def pixels() -> Cells:
        with errors():
            return decode().reshape(shape)

    return LazyArray(shape, dtype, read=lambda box: pixels()[box])


def _check_claim(picture: Any, claimed: int, most: int) -> None:
    if claimed > most:
        raise ValueError("it claims {} x {} pixels, which a file of its size cannot hold".format(*picture.size))


def _exif(content: bytes) -> Any:
    from PIL.Image import Exif

    exif = Exif()
    with warnings.catch_warnings(action="error"):  # Pillow only warns of some damage.
        exif.load(content)
        dict(exif)
    return exif


def _with_exif(description: Description, content: bytes) -> Description:
    try:
        tags = dict(_exif(content))
        orientation, unit = tags.pop(ORIENTATION_TAG, 1), RESOLUTION_UNITS.get(tags.pop(_UNIT_TAG, 2))
        across, down = (tags.pop(tag, 0) for tag in _DOTS_TAGS)
        description = description.with_resolution("YX", (across, down), unit)
    except (SyntaxError, TypeError, UserWarning, ValueError, struct.error):  # Viewers show the picture all the same.
        return description.dropping("damaged Exif")
    parts = (*description.native_parts, *(["Exif"] if tags else []))
    return replace(description, orientation=orientation if orientation in ORIENTATIONS else 1, native_parts=parts)


def _source(cells: LazyArray, description: Description) -> Source:
    assert description.colours is not None
    axes = "YXS"[: len(cells.shape)]
    image = Image(cells, axes, alpha=description.colours.alpha(2 if "S" in axes else None))
    return Source(image, replace(description, storage=Storage("deflate")))


def _read_file(parse: Callable[[bytes, ErrorContext], Source], opening: Opening) -> Source:
    assert opening.file is not None
    source = parse(opening.file.read(), opening.address.errors)
    beside = (f"side file {file.name}" for file in side_files(opening.address.given_path))
    return Source(source.image, source.description.dropping(*beside), opening.address.path)


def _chunks(png: bytes) -> list[tuple[bytes, bytes]]:
    """Return a PNG's chunks, without its pixels. Each is its length, its kind, its content and a checksum."""
    chunks, start = list[tuple[bytes, bytes]](), 8
    while start + 12 <= len(png):
        length, kind = struct.unpack_from(">I4s", png, start)
        if kind == b"IEND":
            return chunks
        if kind in _COPIED_CHUNKS or kind in _DROPPED_CHUNKS or kind in (b"eXIf", b"tRNS", b"pHYs"):
            chunks.append((kind, png[start + 8 : start + 8 + length]))
        start += length + 12
    raise ValueError("it is cut short")


def _libpng() -> Any:
    import imagecodecs

    logging.getLogger("imagecodecs").setLevel(logging.ERROR)  # libpng remarks on harmless things.
    return imagecodecs


class Png(PictureFormat):
    suffixes, magics = (".png",), (b"\x89PNG",)

    @classmethod
    def read(cls, opening: Opening) -> Source:
        return _read_file(cls.parse, opening)

    @staticmethod
    def parse(data: bytes, errors: ErrorContext) -> Source:
        """Return a PNG's picture. A transparent colour becomes alpha, and greys of fewer than 8 bits become bytes."""
        from PIL.PngImagePlugin import PngImageFile

        chunks = _chunks(data)
        picture, (bits, colour_type), said = PngImageFile(io.BytesIO(data)), data[24:26], dict(chunks)
        width, height = picture.size
        _check_claim(picture, width * height * _SAMPLES[colour_type] * bits // 8, _MOST_DEFLATE_RATIO * len(data))
        if picture.mode == "P":
            table = np.frombuffer(bytes(picture.palette.palette).ljust(768, b"\0")[:768], np.uint8).reshape(256, 3)
            colours = Colours("palette", palette=table.T.astype(np.uint16) * 257, opacities=said.get(b"tRNS", b""))
        else:
            colours = Colours.usual(_SAMPLES[colour_type] + (b"tRNS" in said and colour_type < 4))

        def decode() -> Cells:
            pixels: Cells = _libpng().png_decode(data)  # It also checks the file whose indices Pillow then gives.
            return np.asarray(picture) if picture.mode == "P" else pixels

        copied = [(kind, content) for kind, content in chunks if kind in _COPIED_CHUNKS]
        description = Description(
            "png",
            colours=colours,
            profile=picture.info.get("icc_profile") or b"",
            native=_PngParts(copied, said.get(b"eXIf", b"")),
            native_parts=tuple(_COPIED_CHUNKS[kind] for kind, _ in copied),
        ).dropping(*map(_DROPPED_CHUNKS.get, said))
        description = _with_exif(description, said.get(b"eXIf", b""))
        dots = picture.info.get("dpi") or picture.info.get("aspect", (0, 0))
        description = description.with_resolution("YX", dots, "inch" if "dpi" in picture.info else None)
        shape = (height, width, colours.samples)[: 2 + (colours.samples > 1)]
        return _source(_lazily(shape, np.uint16 if bits == 16 else np.uint8, decode, errors), description)

    def create(self, products: Mapping[str, Product], new: Path, scratch: Scratch) -> dict[str, Target]:
        (product,) = products.values()
        self._writer = PngWriter(product)
        self.lost = self._writer.lost
        return {}

    def finish(self, results: Mapping[str, Image], new: Path) -> None:
        (image,) = results.values()
        new.write_bytes(self._writer.encode(image))


class Jpeg(PictureFormat):
    """JPEG is only read, since writing it would lose some of the result."""

    suffixes, magics = (".jpg", ".jpeg"), (b"\xff\xd8\xff",)

    @classmethod
    def read(cls, opening: Opening) -> Source:
        return _read_file(cls.parse, opening)

    @staticmethod
    def parse(data: bytes, errors: ErrorContext) -> Source:
        from PIL.JpegImagePlugin import JpegImageFile

        picture = JpegImageFile(file := io.BytesIO(data))
        (width, height), said = picture.size, picture.info
        _check_claim(picture, width * height, _MOST_JPEG_PIXELS_PER_BYTE * len(data))
        if (end := data.find(_END_OF_JPEG, start := file.tell())) < 0:
            raise ValueError("it is cut short")

        def decode() -> Cells:
            # At the end's marker, libjpeg makes up any rows that are missing. One scan can be read without the marker.
            is_one_scan = not said.get("progressive") and data.find(_START_OF_SCAN, start, end) < 0
            return np.asarray(JpegImageFile(io.BytesIO(data[:end] + bytes(16))) if is_one_scan else picture)

        colours = Colours("separated", 4) if picture.mode == "CMYK" else Colours.usual(len(picture.getbands()))
        description = Description("picture", colours=colours, profile=said.get("icc_profile") or b"")
        description = _with_exif(description, said.get("exif", b"")).dropping(*map(_DROPPED_FROM_JPEG.get, said))
        unit = {1: "inch", 2: "centimeter"}.get(said.get("jfif_unit"))
        description = description.with_resolution("YX", said.get("jfif_density", (0, 0)), unit)
        shape = (height, width, colours.samples)[: 2 + (colours.samples > 1)]
        return _source(_lazily(shape, np.uint8, decode, errors), description)

    def check_place(self) -> None:
        raise ValueError("JPEG is only read, since it would change the result; write a .png or a .tif")

    def create(self, products: Mapping[str, Product], new: Path, scratch: Scratch) -> dict[str, Target]:
        raise NotImplementedError("`check_place` refuses every place")

    def finish(self, results: Mapping[str, Image], new: Path) -> None:
        raise NotImplementedError("`check_place` refuses every place")


class PngWriter:
    """A PNG writer refuses a result that no PNG can hold before it is computed, and encodes it afterwards."""

    def __init__(self, product: Product) -> None:
        self._product, result, axes = product, product.result, product.axes
        # A mean of black and white is grey, and a sample of 12 bits is as bright as it was.
        self._is_share_of_white = product.source.image.dtype == bool and result.dtype.kind == "f"
        self._dtype = np.dtype("uint8") if self._is_share_of_white else result.dtype
        if self._dtype not in ("bool", "uint8", "uint16"):
            raise ValueError(
                f"a PNG holds uint8, uint16 or bool, and the result is {result.dtype}; write a .tif or a .npy"
            )
        lengths = zip(axes, product.shape, strict=True)
        others = [(letter, length) for letter, length in lengths if letter not in "YX" and length > 1]
        is_picture = "Y" in axes and "X" in axes and 0 not in product.shape and len(others) < 2
        if not is_picture or any(letter not in "SC" or length > MOST_COLOURS for letter, length in others):
            rule = f"a PNG holds one picture of up to {MOST_COLOURS} colours"
            raise ValueError(f"{rule}, and the result is {list(product.shape)}; write a .tif or a .npy")
        self._usual = usual = Colours.usual(others[0][1] if others else 1)
        self._colours = colours = product.description.colours or usual
        # Holes that have no value of their own in the result's type become transparent.
        self._adds_alpha = result.encoding.dtype != result.dtype and not usual.extra_samples
        is_from_png = product.description.convention == "png"
        self._keeps_palette = is_from_png and colours.palette is not None and not self._adds_alpha
        self._dots = product.description.resolution(axes, "meter")
        if not all(1 <= dots < 2**31 for dots in self._dots):
            self._dots = ()
        kept = {"spacings": self._dots, "native": is_from_png, "nodata": self._adds_alpha}
        self.lost = product.lost_without("colours", "orientation", "profile", *(key for key in kept if kept[key]))
        if colours.photometric in ("miniswhite", "palette") and usual.samples == 1:
            self.lost += [] if self._keeps_palette else [f"{colours.special_meaning}, but looks the same"]
        elif colours.special_meaning:
            raise ValueError(f"a PNG cannot hold {colours.special_meaning}; write a .tif")
        elif usual.extra_samples and colours.extra_samples != usual.extra_samples:
            raise ValueError(f"a PNG would take the last of the {usual.samples} bands for transparency; write a .tif")
        elif colours.photometric != usual.photometric:
            self.lost.append("bands, which become RGB")

    def _pixels(self, image: Image) -> Cells:
        """Return the result as rows, columns and samples, in the form in which a PNG shows it."""
        colours, axes, result, box = self._colours, self._product.axes, self._product.result, whole(image.shape)

        def as_picture(cells: Cells) -> Cells:
            cells = np.moveaxis(cells, (axes.index("Y"), axes.index("X")), (0, 1))
            return cells.reshape(*cells.shape[:2], -1)

        encoding = result.unpacked if result.unpacked.dtype == result.dtype else Encoding(result.dtype)
        pixels = as_picture(cells_in(image.cells_as(encoding), box))
        if self._is_share_of_white or pixels.dtype == bool:
            pixels = np.rint(np.nan_to_num(pixels * np.float32(255)).clip(0, 255)).astype(np.uint8)
        elif colours.bits and colours.palette is None:
            pixels = np.rint(pixels * (np.iinfo(pixels.dtype).max / (2**colours.bits - 1))).astype(pixels.dtype)
        if colours.photometric == "miniswhite":
            pixels = ~pixels
        if colours.palette is not None and not self._keeps_palette:
            pixels = np.asarray(painted(Source(Image(pixels[..., 0], "YX"), Description(colours=colours))).image.cells)
        if self._adds_alpha:
            is_shown = ~as_picture(image.holes(cells_in(image.cells, box), box)).any(-1)
            pixels = np.dstack([pixels, is_shown.astype(pixels.dtype) * np.iinfo(pixels.dtype).max])
        return np.ascontiguousarray(pixels)

    def _exif(self) -> bytes:
        """Return a PNG's own Exif without its thumbnail and its resolution, or else only an orientation."""
        description, exif = self._product.description, _exif(b"")
        if isinstance(description.native, _PngParts) and "Exif" in description.native_parts:
            exif = _exif(description.native.exif)
        for tag in (*_DOTS_TAGS, _UNIT_TAG):
            exif.pop(tag, None)
        if description.orientation != 1:
            exif[ORIENTATION_TAG] = description.orientation
        with contextlib.suppress(struct.error, TypeError, ValueError):  # Pillow reads some tags that it cannot write.
            return bytes(exif.tobytes()).removeprefix(b"Exif\0\0") if len(exif) else b""
        return description.native.exif  # type: ignore[no-any-return]

    def encode(self, image: Image) -> bytes:
        from PIL import Image as Pillow
        from PIL.PngImagePlugin import putchunk

        pixels, description, file = self._pixels(image), self._product.description, io.BytesIO()
        if self._keeps_palette:
            assert self._colours.palette is not None
            picture = Pillow.fromarray(pixels[..., 0])
            picture.putpalette((self._colours.palette.T >> 8).astype(np.uint8).tobytes())
            picture.save(indexed := io.BytesIO(), "PNG", transparency=self._colours.opacities or None)
            png = indexed.getvalue()
        else:
            png = bytes(_libpng().png_encode(pixels))
        chunks = list(description.native.chunks) if isinstance(description.native, _PngParts) else []
        chunks += [(b"iCCP", b"ICC profile\0\0" + zlib.compress(description.profile))] if description.profile else []
        chunks += [(b"eXIf", exif)] if (exif := self._exif()) else []
        chunks += [(b"pHYs", struct.pack(">II?", *map(round, self._dots), True))] if self._dots else []
        file.write(png[:_HEADER_END])
        for kind, content in chunks:
            putchunk(file, kind, content)
        file.write(png[_HEADER_END:])
        return file.getvalue()
