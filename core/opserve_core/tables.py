"""This module lays out text in aligned columns."""

from collections.abc import Sequence


def table(rows: Sequence[Sequence[object]], align: str = "<") -> list[str]:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    return [
        "  ".join(f"{cell!s:{align}{width}}" for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows
    ]
