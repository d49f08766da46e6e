"""This module compares someone's results with the right ones, in words."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opserve_core.arrays.dtypes import INDEX_DTYPES
from opserve_core.operators.problem import Problem

from .answers import Answer, Question, Rounded, Summed, answers_to
from .conventions import conventions
from .explain import Place, element, explain
from .ties import AnyWinner, takes_any_tie, with_any_winner


class Report(NamedTuple):
    passed: bool
    text: str


def _place_of_largest(array: NDArray[Any]) -> Place:
    return tuple(map(int, np.unravel_index(array.argmax(), array.shape)))


def _misfit(problem: Problem, name: str, yours: NDArray[Any]) -> str | None:
    spec = problem.outputs[name]
    if yours.shape != spec.shape:
        return f"{name}: wrong shape {list(yours.shape)}; it must be {list(spec.shape)} (see `opserve shape`)"
    if yours.dtype not in (INDEX_DTYPES if name == "indices" else [spec.dtype]):
        return f"{name}: wrong dtype {yours.dtype}; it must be {spec.dtype}"
    return None


def _rounded_up(number: float) -> str:
    """Round a number up to two digits."""
    step = 10.0 ** (math.floor(math.log10(number)) - 1)
    return f"{(math.floor(number / step) + 1) * step:.2g}"


def _right_value(answer: Answer | AnyWinner, at: Place) -> str:
    if isinstance(answer, Rounded) and answer.least[at] < answer.most[at]:
        return f"from {answer.least[at]} to {answer.most[at]}"
    if isinstance(answer, AnyWinner):
        return f"{answer.values[at]!s}, or that of a cell that ties with it"
    margin = f" give or take {answer.allowed[at]:.2g}" if isinstance(answer, Summed) and answer.allowed[at] else ""
    return f"{answer.values[at]!s}{margin}"


def _worst_error(name: str, yours: NDArray[Any], answer: Answer | AnyWinner, wrong: NDArray[np.bool_]) -> Iterator[str]:
    if name == "indices":
        return
    if isinstance(answer, Summed):
        errors, needed = answer.errors(yours), float(answer.tolerances_needed(yours).max())
        remedy = (
            f"A tolerance of {_rounded_up(needed)} would pass." if 0 < needed < math.inf else "No tolerance would pass."
        )
    else:
        errors = np.abs(yours.astype(np.float64) - answer.values.astype(np.float64))
        remedy = "That is more than rounding explains." if isinstance(answer, Rounded) else "It must be exact."
    at = _place_of_largest(np.where(wrong, errors, -1))
    yield f"The worst error is {errors[at]:.3g}, at {element(name, at)}. {remedy}"


@np.errstate(all="ignore")
def report_on(
    question: Question, results: Mapping[str, NDArray[Any]], tolerance: float | None, ties: str = "first"
) -> Report:
    problem, answers = question.problem(), answers_to(question, tolerance)
    right = {name: answer.values for name, answer in answers.items()}
    known = {**question.tensors, **right}
    accepted: Mapping[str, Answer | AnyWinner]
    accepted = with_any_winner(question, right) if takes_any_tie(question, ties) else answers
    lines, passed = [], True
    for name, yours in results.items():
        answer = accepted[name]
        if misfit := _misfit(problem, name, yours):
            lines.append(misfit)
            passed = False
        elif (wrong := answer.wrong(yours)).any():
            at = _place_of_largest(wrong)
            first = f"{element(name, at)} is {yours[at]!s}; it must be {_right_value(answer, at)}"
            details = [first, *explain(problem, known, name, at), *_worst_error(name, yours, answer, wrong)]
            for words, others in conventions(question, answers, tolerance):
                if name in others and not others[name].wrong(yours).any():
                    details.append(f"Yours would be right with {words}.")
                    break
            lines.append(f"{name}: {wrong.sum()} of {wrong.size} elements are wrong. The first:")
            lines += [f"  {line}" for line in details]
            passed = False
        else:
            how = "within rounding" if isinstance(answer, Summed | Rounded) else "exactly"
            lines.append(f"{name}: all {yours.size} elements are right, {how}")
    return Report(passed, "\n".join(lines))
