"""The text of a flag as a field's value."""

import contextlib
import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from .files import blaming, format_of, load, path_and_member, suffix_of
from .usage import Mistake

_TEXT_SUFFIXES = (".txt", ".csv", ".json")


def parse_value(text: str) -> Any:
    """A number or list, however it was typed. Anything else stays text, for the operator to take or refuse."""
    listed = text.strip().lower().translate(str.maketrans("()x\N{MULTIPLICATION SIGN}", "[],,"))
    listed = listed.replace("none", "null")
    listed = re.sub(r"(\d+):(\d+)", r"[\1,\2]", listed)
    listed = re.sub(r"(?<=[\d\]])\s+(?=[\d\[])", ",", listed)
    try:
        entries = json.loads(re.sub(r",\s*]", "]", f"[{listed}]"))
    except (ValueError, RecursionError):
        return text.strip()
    lone_pair = re.fullmatch(r"\d+:\d+", text.strip())
    return entries[0] if len(entries) == 1 and not lone_pair else entries


def parse_number(text: str) -> int | float | str | None:
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(text)
    return None if text.strip().lower() == "none" else text


def names_a_file(text: str) -> bool:
    return format_of(path_and_member(text)[0]) is not None


def parse_footprint(text: str) -> Any:
    """A file, a list, or rows with semicolons or line breaks between them. A name stays text."""
    if names_a_file(text):
        array, description = load(text, "footprint")
        cells = np.asarray(array)
        is_black_and_white = description.colours and np.isin(cells, (0, 255)).all()
        return cells != 0 if is_black_and_white else cells
    if suffix_of(text) in _TEXT_SUFFIXES:
        with blaming(f"--footprint {text}"):
            text = Path(text).expanduser().read_text("utf-8-sig").strip()
    if "\n" in text and "[" not in text:  # a line for each row
        text = ";".join(line.replace(";", " ") for line in text.splitlines() if line.strip())
    rows = [parse_value(row) for row in text.strip().strip(";").split(";")]
    if any(isinstance(row, str) for row in rows):
        return text
    rows = [row if isinstance(row, list) else [row] for row in rows]
    if len(lengths := sorted({len(row) for row in rows})) > 1:
        raise Mistake(f"--footprint has rows of different lengths: {lengths[0]} and {lengths[-1]}")
    return rows if ";" in text else rows[0]
