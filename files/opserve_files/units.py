"""This module knows units of length and time, by OME-Zarr's names for them."""

import unicodedata

# Each has OME-TIFF's symbol, its size in metres or seconds, and any other spellings.
_UNITS: dict[str, tuple[str, float, *tuple[str, ...]]] = {
    "angstrom": ("Å", 1e-10),
    "picometer": ("pm", 1e-12),
    "nanometer": ("nm", 1e-9),
    "micrometer": ("µm", 1e-6, "um", "micron", r"\u00b5m"),
    "millimeter": ("mm", 1e-3),
    "centimeter": ("cm", 1e-2),
    "decimeter": ("dm", 1e-1),
    "meter": ("m", 1.0),
    "kilometer": ("km", 1e3),
    "megameter": ("Mm", 1e6),
    "inch": ("in", 0.0254, "inches"),
    "foot": ("ft", 0.3048, "feet"),
    "picosecond": ("ps", 1e-12),
    "nanosecond": ("ns", 1e-9),
    "microsecond": ("µs", 1e-6, "us"),
    "millisecond": ("ms", 1e-3, "msec"),
    "second": ("s", 1.0, "sec"),
    "minute": ("min", 60.0),
    "hour": ("h", 3600.0, "hr"),
    "day": ("d", 86400.0),
}
SYMBOLS = {name: symbol for name, (symbol, *_) in _UNITS.items()}


def _plain(text: object) -> str:
    return unicodedata.normalize("NFKC", str(text)).strip()  # There are two signs for micro, and two for angstrom.


_BY_SYMBOL = {_plain(symbol): name for name, symbol in SYMBOLS.items()}
_BY_WORD = {_plain(word): name for name, (_, _, *words) in _UNITS.items() for word in (name, *words)}


def unit_named(text: str | None) -> str | None:
    """Return OME-Zarr's name for a unit, or the text itself if it is unknown. A symbol's case counts: Mm is no mm."""
    if not text or text in ("pixel", "pixels", "reference frame"):
        return None
    word = _plain(text).lower().replace("metre", "meter")
    return _BY_SYMBOL.get(_plain(text)) or _BY_WORD.get(word) or _BY_WORD.get(word.removesuffix("s"), text)


def converted(value: float, unit: str | None, wanted: str | None) -> float:
    """Return a value in another unit, or as it is if either unit is unknown."""
    return value * (_UNITS[unit][1] / _UNITS[wanted][1]) if unit in _UNITS and wanted in _UNITS else value
