"""This module turns Pydantic's findings into one message, which never echoes tensor data."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from opserve_core.arrays.dtypes import COMPLEX_ADVICE
from opserve_core.errors import shown, suggestion
from opserve_core.wire import kind_of
from opserve_kernels import ArgumentError

from .schemas import TensorHeader

Model = TypeVar("Model", bound=BaseModel)


def _place(path: tuple[int | str, ...]) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{shown(part)[1:-1]}" for part in path)[1:]


def _message(model: type[BaseModel], finding: Mapping[str, Any]) -> str:
    path, value = finding["loc"], finding["input"]
    if finding["type"] == "extra_forbidden":
        known = (TensorHeader if len(path) > 1 else model).model_fields
        return f"{_place(path)} is not a field; {suggestion(str(path[-1]), known)}"
    if finding["type"] == "missing":
        return f"{_place(path)} is required"
    kind = kind_of(value)
    if finding["type"] == "model_type" and finding["ctx"]["class_name"] == TensorHeader.__name__:
        return f"{_place(path)} must be a tensor, a map of dtype, shape and data, not {kind}"
    received = shown(value) if isinstance(value, str | int | float) or value == [] else kind
    if path[-1] == "dtype" and isinstance(value, str) and value.startswith("complex"):
        return f"{_place(path)} is {received}; {COMPLEX_ADVICE}"
    rule = re.sub(" (after validation|or instance of).*", "", finding["msg"])
    rule = rule.replace("Input should", "it must").replace("valid dictionary", "map")
    return f"{_place(path)} is {received}; {rule[0].lower()}{rule[1:]}"


def validate(model: type[Model], message: Mapping[str, Any]) -> Model:
    try:
        return model.model_validate(message)
    except ValidationError as error:
        findings = error.errors(include_url=False)
    # A misspelt field also makes the right one missing, and the misspelling is the cause.
    finding = min(findings, key=lambda finding: finding["type"] != "extra_forbidden")
    if not finding["loc"]:
        raise ArgumentError("a field's name is not valid Unicode")
    raise ArgumentError(_message(model, finding), str(finding["loc"][0]))
