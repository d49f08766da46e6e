"""This module turns callers' arguments into what the wire can carry. It does not check that they make sense."""

import contextlib
import functools
import math
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opserve_core.errors import ArgumentError
from opserve_core.geometry.footprints import footprint_on_host
from opserve_core.graph import Graph, Step
from opserve_core.operators import Call, Operator
from opserve_core.operators.missing import as_number
from opserve_core.wire.lists import to_list

from .errors import invalid


def _from_torch(value: object) -> bool:
    return type(value).__module__ == "torch"


def dtype_name(dtype: Any) -> str:
    """Return the wire's name for a dtype of NumPy's or PyTorch's."""
    if not isinstance(dtype, str) and not _from_torch(dtype):
        with contextlib.suppress(TypeError):
            return str(np.dtype(dtype).name)
    return str(dtype).removeprefix("torch.")


def _plain(value: Any, depth: int) -> Any:
    if value is None:  # It is an entry of output_size.
        return None
    if isinstance(value, str):
        return str(value)
    if isinstance(value, np.dtype | type):
        return dtype_name(value)
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, int) and -(2**63) <= value < 2**63:
        return value
    if isinstance(value, float) and math.isfinite(value):  # JSON would write the others as null, which is the default.
        return value
    if isinstance(value, Sequence) and depth:
        return [_plain(entry, depth - 1) for entry in value]
    if _from_torch(value):  # It is a device or a dtype.
        return str(value).removeprefix("torch.")
    raise TypeError


def _plain_footprint(value: Any) -> Any:
    """Return its cells as 0 and 1, which are shorter than false and true."""
    cells = footprint_on_host(value)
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


def plain_fields(subject: str, fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields that are set, with NumPy's and PyTorch's scalars and arrays as Python's own."""
    try:
        return {name: _plain_field(name, value) for name, value in fields.items() if value is not None}
    except ArgumentError as error:
        raise invalid(f"{subject}: {error}", error.field) from None


@functools.cache
def _shared_defaults(operator: Operator) -> dict[str, Any]:
    """Return each field's default, or None where that of a request is not that of the Python function."""
    return {
        name: field.default if field.default is getattr(operator.definition, name, None) else None
        for name, field in operator.definition.fields().items()
    }


def _plain_step(step: Step) -> Step:
    if not step.operator.has_route:  # A pipeline spells the numbers of its arithmetic as a request does.
        return step
    defaults = _shared_defaults(step.operator)
    options = {name: value for name, value in step.options.items() if value is not defaults[name]}
    return Step(step.name, step.operator, step.inputs, plain_fields(step.operator.name, options))


def plain_graph(graph: Graph) -> Graph:
    """Return a graph with options that a request can carry. Defaults are left out, as both ends pay for a field."""
    placement = plain_fields(graph.name, {"device": graph.device, "output_layout": graph.output_layout})
    return Graph(list(map(_plain_step, graph.steps)), graph.outputs, **placement)


def refuse_targets(operator: Operator, call: Call, taker: str) -> None:
    if call.out is not None or call.indices_target() is not None:
        raise invalid(f"{operator.name}: {taker} takes no out= or indices=", "out")
