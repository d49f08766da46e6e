"""The limits on a planned job. Those on a body are checked as it is read and decoded."""

from collections.abc import Sequence

from opserve_core.errors import shown

from ..errors import Refusal
from ..settings import Settings
from .cost import Cost
from .jobs import Job

# Any call takes a few megabytes of scratch, so a small limit on outputs does not apply to that much.
ORDINARY_SCRATCH_BYTES = 64 << 20


def past_limit(settings: Settings, limit: str, claim: str) -> Refusal:
    return Refusal("too_large", f"{claim} ({settings.cite(limit)})")


def _largest(job: Job, of_steps: Sequence[int]) -> str:
    label = job.steps[of_steps.index(max(of_steps))].label
    return f"; {label} has the most" if label else ""


def _check_work(job: Job, work: int, of_steps: Sequence[int], settings: Settings) -> None:
    if work > settings.max_work:
        raise past_limit(settings, "max_work", f"the work, {work}, is too much{_largest(job, of_steps)}")


def check_job(job: Job, settings: Settings) -> None:
    """What can be told before a device has planned it."""
    widest = "max_output_bytes" if settings.max_output_bytes > settings.max_body_bytes else "max_body_bytes"
    for name, spec in job.inputs.items():
        if spec.nbytes > max(settings.max_output_bytes, settings.max_body_bytes):  # strides can outgrow the data
            claim = f"{shown(name)} of shape {list(spec.shape)} is too large: {spec.nbytes} bytes"
            raise past_limit(settings, widest, claim)
    if job.peak_bytes > settings.max_output_bytes:
        where = _largest(job, [problem.output_bytes for problem in job.problems])
        raise past_limit(settings, "max_output_bytes", f"the output of {job.peak_bytes} bytes is too large{where}")
    _check_work(job, sum(job.least_work), job.least_work, settings)


def check_cost(job: Job, cost: Cost, settings: Settings) -> None:
    if cost.scratch_bytes > max(settings.max_output_bytes, ORDINARY_SCRATCH_BYTES):
        raise past_limit(settings, "max_output_bytes", f"the scratch memory of {cost.scratch_bytes} bytes is too large")
    _check_work(job, cost.work, cost.work_of_steps, settings)
