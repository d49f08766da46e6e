"""This module finds the tensors of the native routes that lie in shared memory."""

from collections.abc import Mapping
from typing import Any

from opserve_core.errors import ArgumentError
from opserve_core.wire.shared_files import offsets_of

from ..engine.jobs import Job
from ..engine.regions import Loan
from .schemas import Fields, Length, Name
from .validation import validate

RESULTS_IN = "results_in"


class Range(Fields):
    """A range is a part of a registered region."""

    region: Name
    offset: Length = 0
    nbytes: Length


def _range(value: object, field: str) -> Range:
    try:
        return validate(Range, value if isinstance(value, dict) else {})
    except ArgumentError as error:
        raise ArgumentError(f"{field}, as a range of shared memory: {error}", field) from None


def shared_inputs(job: Job, tensors: Mapping[str, Any]) -> list[str]:
    return [name for name in job.inputs if type(data := tensors[name].get("data")) is dict and "region" in data]


def borrow_input(tensor: dict[str, Any], field: str, loan: Loan) -> dict[str, Any]:
    """Return the tensor, with its bytes in place of its range."""
    found = _range(tensor["data"], field)
    return tensor | {"data": loan.borrow(found.region, found.offset, found.nbytes, field)}


def borrow_results(job: Job, results_in: object, loan: Loan) -> tuple[dict[str, memoryview], dict[str, Any]]:
    """Return the bytes that each result is written to, and each one's range."""
    found = _range(results_in, RESULTS_IN)
    *offsets, needed = offsets_of(spec.nbytes for spec in job.outputs.values())
    if needed > found.nbytes:
        raise ArgumentError(f"{RESULTS_IN} has {found.nbytes} bytes, and the results need {needed}", RESULTS_IN)
    room = loan.borrow(found.region, found.offset, found.nbytes, RESULTS_IN, to_write=True)
    targets, ranges = {}, {}
    for (name, spec), offset in zip(job.outputs.items(), offsets, strict=True):
        targets[name] = room[offset : offset + spec.nbytes]
        ranges[name] = {"region": found.region, "offset": found.offset + offset, "nbytes": spec.nbytes}
    return targets, ranges
