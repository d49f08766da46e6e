"""This module gives the right answers for a kernel that may pick any of a window's tied maxima or minima."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opserve_core.errors import ArgumentError, shown
from opserve_core.operators import extremes
from opserve_kernels.reference.patches import boxes
from opserve_kernels.reference.windows import window_patches

from .answers import Exact, Question


class AnyWinner(NamedTuple):
    """This is the answer for either result of a pooling. The output has a choice too, where zeros of both signs tie."""

    values: NDArray[Any]  # These are the results if the first wins.
    question: Question
    output: NDArray[Any]
    is_indices: bool

    def wrong(self, yours: NDArray[Any]) -> NDArray[np.bool_]:
        problem, wrong = self.question.problem(), Exact(self.values).wrong(yours)
        tensors = self.question.tensors["input"], self.output, yours, wrong
        input, output, given, still_wrong = map(problem.data_format.view, tensors)
        for box in boxes(output.shape):
            best, picked = output[box][:, :, None], given[box][:, :, None]
            for cells, positions, counted, _ in window_patches(problem, input, box):
                ties = counted & ((cells == best) | ((cells != cells) & (best != best)))
                is_picked = positions == picked if self.is_indices else ~Exact(cells).wrong(picked)
                still_wrong[box] &= ~(ties & is_picked).any(2)
        return wrong


def takes_any_tie(question: Question, ties: object) -> bool:
    if not isinstance(ties, str) or ties not in ("first", "any"):
        raise ArgumentError(f"ties {shown(ties)}: give first or any", "ties")
    if ties == "any" and not issubclass(question.operator.definition, extremes.Extreme):
        raise ArgumentError(f"{question.operator.name} picks no maximum or minimum; drop ties", "ties")
    return ties == "any"


def with_any_winner(question: Question, right: Mapping[str, NDArray[Any]]) -> dict[str, AnyWinner]:
    return {name: AnyWinner(values, question, right["output"], name == "indices") for name, values in right.items()}
