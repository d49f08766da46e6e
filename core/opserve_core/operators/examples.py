"""This module makes the tensors of the operators' examples, which have a window of 2 on sides of 4."""

import itertools
from typing import Any


def counting(rank: int, side: int) -> dict[str, Any]:
    return {"dtype": "float32", "shape": [1, 1] + [side] * rank, "data": list(range(1, side**rank + 1))}


def last_taps(rank: int) -> dict[str, Any]:
    """Return the indices that pooling `counting(rank, 4)` gives."""
    corners = itertools.product((1, 3), repeat=rank)
    flat = [sum(at * 4**axis for axis, at in enumerate(reversed(corner))) for corner in corners]
    return counting(rank, 2) | {"dtype": "int64", "data": flat}
