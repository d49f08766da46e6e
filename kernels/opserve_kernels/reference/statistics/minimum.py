"""This module computes the first of a window's least cells, or its last NaN."""

from functools import partial

import numpy as np

from .maximum import pick

solve = partial(pick, np.argmin)
