"""Units of length and time, by OME-Zarr's names."""

import unicodedata

_UNITS: dict[
    str, tuple[str, float, *tuple[str, ...]]
] = {  # OME-TIFF's symbol, the size in metres or seconds, and other spellings
    "angstrom": ("Å", 1e-10),
    "picometer": ("pm", 1e-12),
    "nanometer": ("nm", 1e-9),
    "micrometer": ("µm", 1e-6, "um", "micron", r"\u00b5m"),
    "millimeter": ("mm", 1e-3),
    "centimeter": ("cm", 1e-2),
    "meter": ("m", 1.0),
    "kilometer": ("km", 1e3),
    "inch": ("in", 0.0254, "inches"),
    "foot": ("ft", 0.3048, "feet"),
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
    return unicodedata.normalize("NFKC", str(text)).lower().replace("metre", "meter")  # there are two signs for micro


_NAMES = {_plain(text): name for name, (symbol, _, *more) in _UNITS.items() for text in (name, symbol, *more)}


def unit_named(text: str | None) -> str | None:
    """One that is unknown stays as it is."""
    if not text or text in ("pixel", "pixels", "reference frame"):
        return None
    return _NAMES.get(_plain(text)) or _NAMES.get(_plain(text).removesuffix("s"), text)


def converted(value: float, unit: str | None, wanted: str | None) -> float:
    return value * (_UNITS[unit][1] / _UNITS[wanted][1]) if unit in _UNITS and wanted in _UNITS else value
