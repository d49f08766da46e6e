"""A job is a request's checked graph, with the measures that the service needs to admit it. It holds no data."""

from opserve_core.graph import CheckedGraph
from opserve_core.pieces.pieces import Arrays as Arrays
from opserve_kernels.api import BYTES_PER_TENSOR

from .cost import least_work

# This holds hundreds of calls. It is no larger, because every request waits while a full garbage collection walks them.
CACHED_JOBS_BYTES = 4 << 20
BYTES_PER_FOOTPRINT_CELL = 16  # This includes what a back end derives from the cell, such as its offset.


class Job:
    is_checked = False  # The engine sets it once the job has passed the server's devices and limits.

    def __init__(self, graph: CheckedGraph, device: str, with_strides: bool) -> None:
        self.graph, self.device = graph, device
        self.with_strides = with_strides  # The reply gives its tensors' strides, since they may not be row-major.
        self.inputs, self.steps, self.outputs, self.peak_bytes = (
            graph.inputs,
            graph.steps,
            graph.outputs,
            graph.peak_bytes,
        )
        self.problems = [step.problem for step in graph.steps]
        self.least_work = list(map(least_work, self.problems))  # A device says what each step really takes.
        self.output_size = sum(spec.size for spec in graph.outputs.values())
        self.footprint_cells = sum(problem.footprint.size for problem in self.problems if problem.footprint is not None)
        self.moved_bytes = sum(spec.nbytes for spec in graph.inputs.values()) + graph.output_bytes

    @property
    def cached_bytes(self) -> int:
        """Return about how much memory a cache holds by keeping this job."""
        footprint_bytes = BYTES_PER_FOOTPRINT_CELL * self.footprint_cells
        return BYTES_PER_TENSOR * (len(self.graph.tensors) + 2 * len(self.steps)) + footprint_bytes
