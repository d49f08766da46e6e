"""A job is a request that has been checked and measured, without its data. A single call is a job of one step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from opserve_kernels import ArgumentError, TensorSpec
from opserve_kernels.backend import Backend, Launch, prepare
from opserve_kernels.problems import Problem
from opserve_kernels.tensors import Array


@dataclass(frozen=True)
class Step:
    problem: Problem
    names: Mapping[str, str]  # the job's name for each of the problem's inputs and outputs
    label: str = ""  # what a refusal calls this step, in a pipeline


def blame(label: str, error: ArgumentError) -> ArgumentError:
    return ArgumentError(f"{label}: {error}" if label else str(error), error.field)


class Job:
    def __init__(
        self, inputs: Mapping[str, TensorSpec], steps: Sequence[Step], outputs: Sequence[str], device: str, layout: str
    ) -> None:
        made = {step.names[role]: spec for step in steps for role, spec in step.problem.outputs.items()}
        self.inputs, self.steps, self.device = inputs, steps, device
        self.tensors = {**inputs, **made}
        self.outputs = {name: made[name] for name in outputs}
        self.with_strides = layout != "row_major"
        self.work = sum(step.problem.work for step in steps)
        self.output_size = sum(spec.size for spec in self.outputs.values())
        self.moved_bytes = sum(spec.nbytes for spec in (*inputs.values(), *self.outputs.values()))

        last_use = {name: step for step in steps for name in step.names.values() if name not in self.outputs}
        self._freed = [[name for name, last in last_use.items() if last is step] for step in steps]
        self.peak_bytes = live = 0  # of results, intermediate ones included
        for step, freed in zip(steps, self._freed, strict=True):
            live += step.problem.output_bytes
            self.peak_bytes = max(self.peak_bytes, live)
            live -= sum(made[name].nbytes for name in freed if name in made)

        self._scratch: dict[str, int] = {}
        self._launches: dict[str, list[Launch]] = {}

    def scratch_bytes(self, backend: Backend) -> int:
        if backend.device not in self._scratch:
            sizes = [backend.scratch_bytes(step.problem) for step in self.steps if step.problem.work]
            self._scratch[backend.device] = max(sizes, default=0)
        return self._scratch[backend.device]

    def run(self, backend: Backend, inputs: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        """Host arrays in and out. Everything between stays on the device, until its last use."""
        with backend.activate():
            if backend.device not in self._launches:
                self._launches[backend.device] = [prepare(step.problem, backend) for step in self.steps]
            live: dict[str, Array] = {}
            for step, launch, freed in zip(self.steps, self._launches[backend.device], self._freed, strict=True):
                for name in step.names.values():
                    if name not in live:
                        given = inputs.get(name)
                        live[name] = backend.empty(self.tensors[name]) if given is None else backend.upload(given)
                try:
                    launch({role: live[name] for role, name in step.names.items()})
                except ArgumentError as error:
                    raise blame(step.label, error) from None
                for name in freed:
                    del live[name]
            return {name: backend.download(live[name]) for name in self.outputs}
