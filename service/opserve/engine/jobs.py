"""A job is a request that has been checked and measured, without its data. A single call is a job of one step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from numpy.typing import NDArray

from opserve_core.arrays.specs import Array
from opserve_core.operators.problem import Problem
from opserve_kernels import ArgumentError, TensorSpec
from opserve_kernels.api import BYTES_PER_TENSOR, Backend, Program, current_stop_flag

from .cost import least_work

Arrays: TypeAlias = dict[str, NDArray[Any]]

# Hundreds of calls. No more, since every request waits while a full garbage collection walks them.
CACHED_JOBS_BYTES = 4 << 20
BYTES_PER_FOOTPRINT_CELL = 16  # with what a back end derives from it, such as its offset


@dataclass(frozen=True)
class Step:
    problem: Problem
    names: Mapping[str, str]  # the job's name for each of the problem's inputs and outputs
    label: str = ""  # what a refusal calls this step, in a pipeline


def blame(label: str, error: ArgumentError) -> ArgumentError:
    return ArgumentError(f"{label}: {error}" if label else str(error), error.field)


class Job:
    is_checked = False  # against the server's devices and limits

    def __init__(
        self, inputs: Mapping[str, TensorSpec], steps: Sequence[Step], outputs: Sequence[str], device: str, layout: str
    ) -> None:
        made = {step.names[role]: spec for step in steps for role, spec in step.problem.outputs.items()}
        self.inputs, self.steps, self.device = inputs, steps, device
        self.tensors = {**inputs, **made}
        self.outputs = {name: made[name] for name in outputs}
        self.with_strides = layout != "row_major"
        self.problems = [step.problem for step in steps]
        self.least_work = list(map(least_work, self.problems))  # of each step; a device says what it really takes
        self.output_size = sum(spec.size for spec in self.outputs.values())
        self.footprint_cells = sum(problem.footprint.size for problem in self.problems if problem.footprint is not None)
        self.moved_bytes = sum(spec.nbytes for spec in (*inputs.values(), *self.outputs.values()))

        last_use = {name: step for step in steps for name in step.names.values() if name not in self.outputs}
        self._freed = [[name for name, last in last_use.items() if last is step] for step in steps]
        self.peak_bytes = live = 0  # of results, intermediate ones included
        for step, freed in zip(steps, self._freed, strict=True):
            live += step.problem.output_bytes
            self.peak_bytes = max(self.peak_bytes, live)
            live -= sum(made[name].nbytes for name in freed if name in made)

    @property
    def cached_bytes(self) -> int:
        """What a cache holds by keeping it."""
        footprint_bytes = BYTES_PER_FOOTPRINT_CELL * self.footprint_cells
        return BYTES_PER_TENSOR * (len(self.tensors) + 2 * len(self.steps)) + footprint_bytes

    def run(self, backend: Backend, programs: Sequence[Program], given: Arrays) -> Arrays:
        """Host arrays in and out. Everything between stays on the device, until its last use.

        `given` has the inputs, and an array for any output that is to be written in place.
        """
        writes_in_place = backend.device == "cpu"
        with backend.activate():
            live: dict[str, Array] = {}
            for step, program, freed in zip(self.steps, programs, self._freed, strict=True):
                current_stop_flag().check()
                for name in step.names.values():
                    if name not in live:
                        is_given = name in self.inputs or (writes_in_place and name in given)
                        live[name] = backend.upload(given[name]) if is_given else backend.empty(self.tensors[name])
                try:
                    program.run({role: live[name] for role, name in step.names.items()})
                except ArgumentError as error:
                    raise blame(step.label, error) from None
                for name in freed:
                    del live[name]
            results = {name: backend.download(live[name]) for name in self.outputs}
        for name in () if writes_in_place else results.keys() & given.keys():
            given[name][...] = results[name]
        return results
