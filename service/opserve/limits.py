"""The limits on a planned job. Those on a body are checked as it is read and decoded."""

from opserve_kernels.backend import Backend
from opserve_kernels.errors import shown

from .errors import Refusal
from .jobs import Job
from .settings import Settings

BYTES_PER_LIST_ITEM = 64  # a Python number, and its text
# Any call takes a few megabytes of scratch, so a small limit on outputs does not apply to that much.
ORDINARY_SCRATCH_BYTES = 64 << 20


def _past(settings: Settings, limit: str, claim: str) -> Refusal:
    return Refusal("too_large", f"{claim} ({settings.cite(limit)})")


def _largest(job: Job, measure: str) -> str:
    label = max(job.steps, key=lambda step: getattr(step.problem, measure)).label
    return f"; {label} has the most" if label else ""


def check_limits(job: Job, backend: Backend, list_items: int, settings: Settings) -> tuple[int, int]:
    """The bytes of its results, with `list_items` values in the reply's lists, and of its scratch memory."""
    widest = "max_output_bytes" if settings.max_output_bytes > settings.max_body_bytes else "max_body_bytes"
    for name, spec in job.inputs.items():
        if spec.nbytes > getattr(settings, widest):  # strides can make a view far larger than its data
            raise _past(
                settings, widest, f"{shown(name)} of shape {list(spec.shape)} is too large: {spec.nbytes} bytes"
            )
    if job.peak_bytes > settings.max_output_bytes:
        claim = f"the output of {job.peak_bytes} bytes is too large{_largest(job, 'output_bytes')}"
        raise _past(settings, "max_output_bytes", claim)
    if job.work > settings.max_work:
        raise _past(settings, "max_work", f"the work of {job.work} outputs x taps is too much{_largest(job, 'work')}")
    if list_items > settings.max_list_items:
        raise _past(settings, "max_list_items", f"the reply would list {list_items} values; use base64 or binary data")
    scratch = job.scratch_bytes(backend)
    if scratch > max(settings.max_output_bytes, ORDINARY_SCRATCH_BYTES):
        raise _past(settings, "max_output_bytes", f"the scratch memory of {scratch} bytes is too large")
    return job.peak_bytes + BYTES_PER_LIST_ITEM * list_items, scratch
