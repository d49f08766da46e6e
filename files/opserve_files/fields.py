"""This module reads an operator's fields from text, as people type them on a command line or in a query string.

It opens no file. Text that it cannot read stays text, so that the operator refuses it in its own words.
"""

import contextlib
import csv
import io
import json
import re
from collections.abc import Mapping
from typing import Any

from opserve_core.errors import ArgumentError, shown, suggestion
from opserve_core.operators import Operator
from opserve_core.operators.call import Field

_BOOLEANS = dict.fromkeys(("true", "1", "yes", "on", ""), True) | dict.fromkeys(("false", "0", "no", "off"), False)
_NON_FINITE = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}
_LIST_SIGNS = str.maketrans("()x\N{MULTIPLICATION SIGN}", "[],,")


def parse_fields(operator: Operator, texts: Mapping[str, str]) -> dict[str, Any]:
    """Return fields as a JSON request would have them, or raise an `ArgumentError` that names the field.

    Names may have dashes for underscores. `nodata=none` gives None, which turns an image's own holes off.
    """
    known = {name: operator.definition.fields()[name] for name in operator.definition.option_names()}
    values: dict[str, Any] = {}
    for spelling, text in texts.items():
        name = spelling.replace("-", "_")
        if name not in known:
            raise ArgumentError(f"{operator.name} has no field {shown(spelling)}; {suggestion(name, known)}", name)
        if name in values:
            raise ArgumentError(f"{name} is given twice", name)
        values[name] = _parse_field(name, known[name], text)
    return values


def _parse_field(name: str, field: Field, text: str) -> Any:
    types = {form.get("type") for form in field.forms}
    if name == "footprint":
        return parse_footprint(text)
    if name == "nodata":
        return parse_nodata(text)
    if types == {"boolean"}:
        if (value := _BOOLEANS.get(text.strip().lower())) is None:
            raise ArgumentError(f"{name} is true or false, not {shown(text)}", name)
        return value
    return text.strip() if types == {"string"} else parse_value(text)


def parse_value(text: str) -> Any:
    """Return a number or a list of them, such as `3`, `3x5`, `(3, 5)` or `0:1,0:1`."""
    listed = text.strip().lower().translate(_LIST_SIGNS).replace("none", "null")
    listed = re.sub(r"(?<!\d)(\d+):(\d+)", r"[\1,\2]", listed)
    listed = re.sub(r"(?<!\d)\.(?=\d)", "0.", listed)
    listed = re.sub(r"(?<=[\d\]])\s+(?=[\d\[])", ",", listed)
    try:
        entries = json.loads(re.sub(r",\s*]", "]", f"[{listed}]"))
    except (ValueError, RecursionError):
        return text.strip()
    is_lone_pair = re.fullmatch(r"\d+:\d+", text.strip())
    return entries[0] if len(entries) == 1 and not is_lone_pair else entries


def parse_nodata(text: str) -> int | float | str | None:
    """Return a number, or JSON's name for one that is not finite, or None for `none`."""
    with contextlib.suppress(ValueError):
        return int(text)
    with contextlib.suppress(ValueError):
        return _NON_FINITE.get(str(number := float(text)), number)
    return None if text.strip().lower() == "none" else text


def parse_footprint(text: str) -> Any:
    """Return a footprint from a name, a nested list, or rows that end at semicolons or at line breaks."""
    text = text.strip()
    if "[" in text or "(" in text:
        rows = [parse_value(row) for row in text.strip(";").split(";")]
        if len(rows) == 1:
            return rows[0]
    elif "\n" in text or "\r" in text:
        rows = _table(text)
    else:
        rows = [parse_value(row.replace('"', "")) for row in text.strip(";").split(";")]
        if ";" not in text:
            return rows[0] if isinstance(rows[0], list | str) else rows
    for number, row in enumerate(rows, 1):
        if isinstance(row, str):
            raise ArgumentError(f"footprint has {shown(row)} as its row {number}; use only 0 and 1", "footprint")
    rows = [row if isinstance(row, list) else [row] for row in rows]
    if len(lengths := sorted({len(row) for row in rows})) > 1:
        raise ArgumentError(f"footprint has rows of different lengths: {lengths[0]} and {lengths[-1]}", "footprint")
    return rows


def _table(text: str) -> list[Any]:
    """Return the rows of a table as a spreadsheet or `numpy.savetxt` saves it, without the empty ones."""
    text = re.sub(r"\Asep=.\s", "", text)  # Excel may name the separator in a first line.
    separator = next((sign for sign in ";\t," if sign in text), " ")
    try:
        table = list(csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True))
    except csv.Error as error:
        raise ArgumentError(f"footprint is not a table: {error}", "footprint") from None
    rows = [",".join(cell.strip() for cell in row).rstrip(",") for row in table]
    return [parse_value(row) for row in rows if row]
