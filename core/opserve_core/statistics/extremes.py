"""This module defines the maximum and the minimum of a window."""

from .base import Statistic


class Maximum(Statistic):
    """The maximum is the first of a window's greatest cells, or its last NaN."""

    name, is_separable, has_indices = "maximum", True, True


class Minimum(Statistic):
    """The minimum is the first of a window's least cells, or its last NaN."""

    name, is_separable, has_indices = "minimum", True, True
