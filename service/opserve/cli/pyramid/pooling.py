"""Making a box of one level from a box of the level before, in this process or in a service."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from opserve_core.arrays.specs import TensorSpec
from opserve_core.operators import OPERATORS, Operator

from ..executors import operators_for
from ..usage import Mistake
from .cascade import Cells, Pool

_ROUTES = {"mean": "avgpool", "mode": "modepool", "median": "medianpool", "max": "maxpool", "min": "minpool"}


def operator_for(method: str, rank: int) -> Operator:
    return OPERATORS[f"{_ROUTES[method]}{rank}d"]


def _call_for(axes: list[int], method: str, nodata: Any) -> tuple[Operator, dict[str, Any]]:
    operator = operator_for(method, len(axes))
    fields = {"kernel_size": 2, "ceil_mode": True, "axes": axes, "nodata": nodata}
    return operator, fields | ({"return_indices": False} if "indices" in operator.results else {})


@contextlib.contextmanager
def pooling(input: TensorSpec, spatial_axes: list[int], nodata: Any, flags: Mapping[str, Any]) -> Iterator[Pool]:
    """The whole input is planned at once, so that a mistake shows before the work."""
    if flags["method"] == "mean" and input.dtype.name in ("bool", "int64", "uint64"):
        raise Mistake(f"there is no mean of {input.dtype}; for masks and labels give --method mode, or save as floats")
    operator, fields = _call_for(spatial_axes, flags["method"], nodata)
    operator.problem(input=input, **fields)
    with operators_for(flags) as ops:

        def pool(cells: Cells, axes: list[int]) -> Any:
            operator, fields = _call_for(axes, flags["method"], nodata)
            return getattr(ops, operator.function_name)(cells, **fields, device=flags["device"])

        yield pool
