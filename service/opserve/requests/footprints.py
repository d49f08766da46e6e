"""This module checks a request's footprint before it is made, since a few bytes can ask for millions of cells."""

import contextlib
import itertools
import math
from typing import Any

from pydantic import BaseModel

from opserve_core.arguments import per_axis
from opserve_core.errors import ArgumentError
from opserve_core.geometry.footprints import MOST_FOOTPRINT_CELLS
from opserve_core.wire import kind_of


def check_footprint_form(footprint: object) -> None:
    """Refuse a footprint whose cells are not all numbers or booleans.

    NumPy would widen every cell to the longest string among them, and the cache of jobs cannot tell bins apart.
    """
    level: list[Any] = [] if footprint is None or type(footprint) is str else [footprint]
    while (types := set(map(type, level))) == {list}:
        level = list(itertools.chain.from_iterable(level))
    if wrong_types := types - {bool, int, float}:
        found = kind_of(next(cell for cell in level if type(cell) in wrong_types))
        rule = 'give "disc", or evenly nested lists of booleans, or of 0 and 1'
        raise ArgumentError(f"footprint has {found} in place of a cell; {rule}", "footprint")


def footprint_cells(request: BaseModel, rank: int) -> int:
    """Return how many cells of a footprint the operator will make. It makes none for a window that it refuses."""
    fields, cells = dict(request), 0
    if fields.get("footprint") is not None:
        with contextlib.suppress(ArgumentError):
            cells = math.prod(per_axis(fields["kernel_size"], "kernel_size", rank))
    return cells if cells <= MOST_FOOTPRINT_CELLS else 0
