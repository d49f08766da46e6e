"""Callers' arguments, turned into what the wire can carry. Whether they make sense is for the service to say."""

import contextlib
import functools
import math
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opserve_core.arrays.plain_values import reading, to_numpy
from opserve_core.errors import ArgumentError
from opserve_core.operators import Call, Operator
from opserve_core.operators.missing import as_number
from opserve_core.operators.problem import Problem
from opserve_core.pieces.storage import spec_of
from opserve_core.wire.lists import to_list

from ._arrays import refusing_for
from .errors import invalid


def _from_torch(value: object) -> bool:
    return type(value).__module__ == "torch"


def dtype_name(dtype: Any) -> str:
    """The wire's name for a dtype of NumPy's or PyTorch's."""
    if not isinstance(dtype, str) and not _from_torch(dtype):
        with contextlib.suppress(TypeError):
            return str(np.dtype(dtype).name)
    return str(dtype).removeprefix("torch.")


def _plain(value: Any, depth: int) -> Any:
    if value is None:  # an entry of output_size
        return None
    if isinstance(value, str):
        return str(value)
    if isinstance(value, np.dtype | type):
        return dtype_name(value)
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, int) and -(2**63) <= value < 2**63:
        return value
    if isinstance(value, float) and math.isfinite(value):  # JSON would write the others as null, which is the default
        return value
    if isinstance(value, Sequence) and depth:
        return [_plain(entry, depth - 1) for entry in value]
    if _from_torch(value):  # a device or a dtype
        return str(value).removeprefix("torch.")
    raise TypeError


def _plain_footprint(value: Any) -> Any:
    """As 0 and 1, which are shorter than false and true."""
    with reading("footprint", "is not an array of booleans"):
        cells = to_numpy(value, "footprint")
    is_valid = cells.dtype.kind in "biuf" and ((cells == 0) | (cells == 1)).all()
    return cells.astype(np.uint8).tolist() if is_valid else _plain(cells, depth=3)


def _plain_nodata(value: Any) -> Any:
    number = as_number(value)
    if isinstance(number, float):
        return to_list(np.array([number]))[0]
    if isinstance(number, int) and -(2**63) <= number < 2**64:
        return number
    raise TypeError


def _plain_field(name: str, value: Any) -> Any:
    try:
        if name == "footprint" and not isinstance(value, str):
            return _plain_footprint(value)
        return _plain_nodata(value) if name == "nodata" and not isinstance(value, str) else _plain(value, depth=2)
    except TypeError:
        raise ArgumentError(f"{name} cannot be {reprlib.repr(value)}", name) from None


def plain_fields(operator: str, fields: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that are set, with NumPy's and PyTorch's scalars and arrays as Python's own."""
    with refusing_for(operator):
        return {name: _plain_field(name, value) for name, value in fields.items() if value is not None}


@functools.cache
def _shared_defaults(operator: Operator) -> dict[str, Any]:
    """None where a request's default is not the function's, since Dask's tasks give the fields to a function."""
    return {
        name: field.default if field.default is getattr(operator.definition, name, None) else None
        for name, field in operator.definition.fields().items()
    }


def plain_options(operator: Operator, call: Call) -> dict[str, Any]:
    """All of a call but its arrays, as a request's fields. Defaults are left out, since both ends pay for a field."""
    defaults = _shared_defaults(operator)
    options = {name: value for name, value in call.options().items() if value is not defaults[name]}
    return plain_fields(operator.name, options | {"output_layout": call.output_layout, "device": call.device})


def refuse_targets(operator: Operator, call: Call, taker: str) -> None:
    if call.out is not None or call.indices_target() is not None:
        raise invalid(f"{operator.name}: {taker} takes no out= or indices=", "out")


def problem_of(operator: Operator, options: Mapping[str, Any], tensors: Mapping[str, Any]) -> Problem:
    """What the service would make of this request. A mistake is the core's `ArgumentError`."""
    layout = {} if "data_format" in options else {"output_layout": "row_major"}
    return operator.problem(**{name: spec_of(tensor) for name, tensor in tensors.items()}, **(layout | dict(options)))
