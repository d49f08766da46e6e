"""This package checks the results of your own kernels. Only `assert_correct` and `hard_inputs` are public."""

import difflib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opserve_core.errors import ArgumentError, shown
from opserve_core.operators import OPERATORS, Operator
from opserve_kernels.api.arrays import as_array
from opserve_kernels.api.devices import backend_for, home_of

from .answers import Question
from .inputs import hard_inputs_for
from .report import report_on

__all__ = ["assert_correct", "hard_inputs"]

_BY_ANY_NAME = OPERATORS | {operator.function_name: operator for operator in OPERATORS.values()}


def _operator_named(name: str) -> Operator:
    if name not in _BY_ANY_NAME:
        nearest = difflib.get_close_matches(str(name), OPERATORS, n=1) or ["maxpool2d"]
        raise ArgumentError(f"operator {shown(name)} is unknown; use a route's name, such as {nearest[0]}", "operator")
    return _BY_ANY_NAME[name]


def _on_host(value: Any, field: str) -> NDArray[Any]:
    array = as_array(value.detach() if getattr(value, "requires_grad", False) else value, field)
    if not isinstance(array, np.ndarray):
        backend = backend_for(home_of(array))
        with backend.activate():
            array = backend.download(array)
    return np.asarray(array, order="C")


def _question(operator: Operator, arguments: Mapping[str, Any]) -> Question:
    fields = operator.definition.fields()
    for name in sorted(arguments.keys() - fields.keys()):
        raise ArgumentError(f"{operator.name} has no field {shown(name)}; it has {', '.join(fields)}", name)
    for name, field in fields.items():
        if field.is_required and arguments.get(name) is None:
            raise ArgumentError(f"{operator.name}: {name} is required", name)
    given = {name: value for name, value in arguments.items() if value is not None and name != "return_indices"}
    tensors = {name: _on_host(given.pop(name), name) for name in operator.tensors if name in given}
    return Question(operator, tensors, given)


def assert_correct(
    operator: str, results: Mapping[str, Any], *, tolerance: float | None = None, ties: str = "first", **arguments: Any
) -> None:
    """Raise an `AssertionError` that explains what is wrong, unless `results` are right for this call.

    Args:
        operator: Such as "maxpool2d" or "depthwise_conv2d_backward".
        results: Any of yours, by name: "output", "indices", "grad_input", "grad_weight" or "grad_bias".
        tolerance: For sums: the error allowed, as a share of the terms' total magnitude.
        ties: For maxima and minima: "first" if the first of tied cells must win, or "any".
        arguments: The call's tensors and other fields. Tensors may be of any library, on any device.
    """
    __tracebackhide__ = True  # This makes pytest show the caller's line.
    found = _operator_named(operator)
    if not isinstance(results, Mapping) or not results or not results.keys() <= set(found.results):
        raise ArgumentError(f"{found.name}: results is a dict with any of {', '.join(found.results)}", "results")
    question = _question(found, arguments)
    yours = {name: _on_host(result, name) for name, result in results.items()}
    report = report_on(question, yours, tolerance, ties)
    if not report.passed:
        raise AssertionError(f"{found.name}\n{report.text}")


def hard_inputs(
    operator: str, shape: Sequence[int], dtype: Any = "float32", **arguments: Any
) -> dict[str, NDArray[Any]]:
    """Return arrays for a call's `input`, by what makes them hard: ties, NaN, infinities, signed zeros and edges.

    They are the same every time. `arguments` are the call's other fields, as in `assert_correct`.
    """
    found = _operator_named(operator)
    if "input" not in found.tensors or "input" in arguments:
        raise ArgumentError(f"{found.name}: hard_inputs needs a call that takes an input and is given none", "input")
    try:
        blank = np.zeros(shape, dtype)
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"shape {shown(shape)} and dtype {shown(dtype)} make no array: {error}") from None
    return hard_inputs_for(_question(found, arguments | {"input": blank}).problem())
