"""This module checks the limits on a planned job. Those on a body are checked as it is read and decoded."""

from collections.abc import Sequence

from opserve_core.errors import shown

from ..errors import Refusal
from ..settings import Settings, flag
from .cost import MOST_GPU_STEP_WORK
from .devices import PlannedJob
from .jobs import Job

# Any call takes a few megabytes of scratch, so a small limit on outputs does not apply to that much.
ORDINARY_SCRATCH_BYTES = 64 << 20


def past_limit(settings: Settings, limit: str, claim: str) -> Refusal:
    return Refusal("too_large", f"{claim} ({settings.cite(limit)})", limit=limit)


def _largest(job: Job, of_steps: Sequence[int]) -> str:
    label = job.steps[of_steps.index(max(of_steps))].label
    return f"; {label} has the most" if label else ""


def _too_much_work(job: Job, work: int, of_steps: Sequence[int], settings: Settings) -> Refusal:
    return past_limit(settings, "max_work", f"the work, {work}, is too much{_largest(job, of_steps)}")


def check_job(job: Job, settings: Settings) -> None:
    """Check the limits that apply before any device has planned the job."""
    widest = "max_output_bytes" if settings.max_output_bytes > settings.max_body_bytes else "max_body_bytes"
    for name, spec in job.inputs.items():
        # With strides, a tensor can be larger than its data.
        if spec.nbytes > max(settings.max_output_bytes, settings.max_body_bytes):
            claim = f"{shown(name)} of shape {list(spec.shape)} is too large: {spec.nbytes} bytes"
            raise past_limit(settings, widest, claim)
    if job.peak_bytes > settings.max_output_bytes:
        where = _largest(job, [problem.output_bytes for problem in job.problems])
        raise past_limit(settings, "max_output_bytes", f"the output of {job.peak_bytes} bytes is too large{where}")
    if (work := sum(job.least_work)) > settings.max_work:
        raise _too_much_work(job, work, job.least_work, settings)


def cost_refusal(job: Job, planned: PlannedJob, settings: Settings, *, is_gpu: bool) -> Refusal | None:
    """Return the reason why a device may not run a job as it has planned it, if there is one."""
    cost = planned.cost
    if cost.scratch_bytes > max(settings.max_output_bytes, ORDINARY_SCRATCH_BYTES):
        return past_limit(
            settings, "max_output_bytes", f"the scratch memory of {cost.scratch_bytes} bytes is too large"
        )
    if is_gpu:
        of_steps = [program.cost if program.variants else 0 for program in planned.programs]
        if max(of_steps) > MOST_GPU_STEP_WORK:
            # The SDK cuts a call into pieces when a refusal names this setting. Older SDKs look for its flag.
            return Refusal(
                "too_large",
                f"the work, {max(of_steps)}, is too much for one step on a GPU{_largest(job, of_steps)}. Its kernels "
                f"cannot be stopped, so the limit is {MOST_GPU_STEP_WORK} whatever {flag('max_work')} is; "
                'send smaller pieces, or use the device "cpu"',
                limit="max_work",
            )
    return _too_much_work(job, cost.work, cost.work_of_steps, settings) if cost.work > settings.max_work else None
