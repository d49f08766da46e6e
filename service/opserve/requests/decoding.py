"""This module decodes a body into a map of fields, and that map's tensors into arrays."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

from opserve_core import wire
from opserve_core.errors import shown
from opserve_kernels import ArgumentError

from ..engine.cost import WORK_PER_LIST_ITEM, WORK_PER_TEXT_BYTE, Allowance, TooExpensive
from ..engine.jobs import Arrays, Job
from ..engine.limits import past_limit
from ..errors import Refusal
from ..settings import Settings

Message: TypeAlias = dict[str, Any]

WORK_TO_VIEW_A_TENSOR = 1 << 12
BYTES_PER_LIST_ITEM = 64  # This covers a Python number and its text.
ADVICE_ON_LISTS = "send large tensors as base64 or msgpack bin data"
ADVICE_ON_BODIES = f'{ADVICE_ON_LISTS}. A footprint is always a list, so use a smaller one, or "disc"'


class InputReader(NamedTuple):
    """A reader makes a job's input arrays. Its costs are known first, so that the engine can admit them."""

    read: Callable[[], Arrays]
    work: int
    nbytes: int  # It needs this much memory beside the body.


@functools.cache
def _limits(list_bytes: int, list_items: int, nesting: int, most_work: int) -> wire.DecodingLimits:
    return wire.DecodingLimits(
        min(list_bytes, most_work // WORK_PER_TEXT_BYTE), min(list_items, most_work // WORK_PER_LIST_ITEM), nesting
    )


def decode(
    body: memoryview, media_type: str, settings: Settings, allowance: Allowance, advice: str = ADVICE_ON_BODIES
) -> Message:
    if media_type == wire.JSON:
        allowance.require(len(body))  # This is the work of finding where its base64 ends.
    limits = _limits(settings.max_list_bytes, settings.max_list_items, settings.max_nesting, allowance.most_work)
    try:
        return wire.decode(body, media_type, limits)
    except wire.LimitError as error:
        setting = f"max_{error.limit}"
        if getattr(limits, error.limit) < getattr(settings, setting):
            raise TooExpensive(allowance.most_work + 1) from None
        claim = str(error) if error.limit == "nesting" or ";" in str(error) else f"{error}; {advice}"
        raise past_limit(settings, setting, claim) from None
    except wire.WireError as error:
        raise Refusal("malformed_body", str(error), error.field) from None


def reader_of_tensors(job: Job, tensors: Mapping[str, Any], field: str | None = None) -> InputReader:
    """Return the reader of a decoded request's tensors. `field` is the one that holds them all, if one does."""
    work = listed_values = 0
    for name in job.inputs:
        data = tensors[name].get("data")
        work += WORK_TO_VIEW_A_TENSOR
        if isinstance(data, (str, wire.Base64Text)):
            work += len(data)
        elif isinstance(data, list):
            listed_values += wire.count_values(data)
    read = functools.partial(_input_arrays, job, tensors, field)
    return InputReader(read, work + WORK_PER_LIST_ITEM * listed_values, BYTES_PER_LIST_ITEM * listed_values)


def _input_arrays(job: Job, tensors: Mapping[str, Any], field: str | None) -> Arrays:
    arrays = {}
    for name, spec in job.inputs.items():
        tensor = tensors[name]
        # The numbers are the job's, because the sender may have written 2.0 for 2.
        checked = {"shape": spec.shape, "strides": tensor.get("strides") and spec.strides, "data": tensor.get("data")}
        try:
            arrays[name] = wire.to_array(tensor | checked)
        except wire.WireError as error:
            subject = f"tensor {shown(name)}" if field else name
            raise ArgumentError(f"{subject}: {error}", field or name) from None
    return arrays
