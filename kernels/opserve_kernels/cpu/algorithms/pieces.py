"""This module cuts an axis into units."""

import math


def even_piece(length: int, most: float) -> int:
    """Return the length of the fewest equal pieces, none longer than `most`, that cover `length`."""
    return math.ceil(length / math.ceil(length / max(1, most)))
