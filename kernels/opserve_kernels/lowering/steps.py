"""This module runs several simple problems, one after another, as the program of a harder one."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from opserve_core.arrays.dtypes import Dtype
from opserve_core.arrays.specs import Array, TensorSpec, dense_volume, is_channels_last
from opserve_core.geometry.data_formats import channels_first
from opserve_core.geometry.padding_modes import PaddingMode
from opserve_core.geometry.windows import Axis, kept_axis
from opserve_core.operators.problem import Family, Problem
from opserve_core.statistics.mean import Divisor, Mean
from opserve_kernels.runtime.backend import Backend, Program


class _Step(NamedTuple):
    problem: Problem
    tensors: Mapping[str, str]  # For each of the step's tensors, this is its name in the whole.


class Steps:
    """Steps are the simple problems that a problem is lowered to, with the temporary tensors between them.

    Every tensor is held as a volume, `(N, C, D, H, W)`. A bias is a volume of one row.
    """

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._steps: list[_Step] = []
        self._temporaries: dict[str, TensorSpec] = {}
        self._constants: dict[str, Callable[[], Array]] = {}
        self._specs = {name: problem.volume(name) for name in (*problem.inputs, *problem.outputs) if name != "bias"}
        if bias := problem.inputs.get("bias"):
            self._specs["bias"] = TensorSpec((1, 1, 1, 1, *bias.shape), bias.dtype, (0, 0, 0, 0, *bias.strides))

    def temporary(self, like: str, dtype: Dtype, channels: int | None = None, sizes: Sequence[int] = ()) -> str:
        """Add a tensor that is like another, perhaps but for its `channels` or spatial `sizes`. Return its name."""
        model, name = self._specs[like], f"temporary {len(self._temporaries)}"
        shape = (model.shape[0], channels or model.shape[1], *(sizes or model.shape[2:]))
        self._specs[name] = self._temporaries[name] = dense_volume(shape, dtype, is_channels_last(model))
        return name

    def constant(self, spec: TensorSpec, make: Callable[[], Array]) -> str:
        """Add a small volume that each run makes on the host, so that no cached program holds it. Return its name."""
        name = f"constant {len(self._constants)}"
        self._specs[name], self._constants[name] = spec, make
        return name

    def spec(self, name: str) -> TensorSpec:
        """Describe one of the problem's tensors, or a temporary one, as a volume."""
        return self._specs[name]

    def add(self, family: Family, inputs: Mapping[str, str], outputs: Mapping[str, str], **fields: Any) -> None:
        """Add a step, whose `inputs` and `outputs` give the names that its tensors have here.

        `fields` are the rest of its `Problem`. By default it has no window, and works on each cell alone.
        """
        input_specs, output_specs = (
            {field: self._spec_as(field, name) for field, name in names.items()} for names in (inputs, outputs)
        )
        defaults: dict[str, Any] = {"statistic": None, "footprint": None, "missing": None}
        defaults |= {"axes": (Axis(),) * 3, "padding_mode": PaddingMode.NONE, "taps": output_specs["output"].size}
        problem = Problem(
            self._problem.name,
            family,
            rank=3,
            data_format=channels_first(3),
            inputs=input_specs,
            outputs=output_specs,
            **defaults | fields,
        )
        self._steps.append(_Step(problem, {**inputs, **outputs}))

    def add_conversion(self, source: str, target: str) -> None:
        """Add a step that rounds a tensor to the type of another, which a mean of one cell does."""
        axes = tuple(map(kept_axis, self._specs[source].shape[2:]))
        self.add(Family.POOLING, {"input": source}, {"output": target}, statistic=Mean(Divisor(1)), axes=axes)

    def _spec_as(self, field: str, name: str) -> TensorSpec:
        spec = self._specs[name]
        return TensorSpec(spec.shape[-1:], spec.dtype, spec.strides[-1:]) if field == "bias" else spec

    def prepare(self, backend: Backend) -> Program:
        """Return the program that runs the steps in order. Its temporary tensors stay on the back end's device."""
        problem, temporaries, constants = self._problem, self._temporaries, self._constants
        programs = [(backend.prepare(step.problem), step.tensors) for step in self._steps]

        def run(tensors: Mapping[str, Array]) -> None:
            held = problem.volumes(tensors) | {name: backend.empty(spec) for name, spec in temporaries.items()}
            held |= {name: backend.upload(make()) for name, make in constants.items()}
            if "bias" in held:
                held["bias"] = held["bias"][None, None, None, None]
            for program, names in programs:
                program.run(
                    {field: held[name][0, 0, 0, 0] if field == "bias" else held[name] for field, name in names.items()}
                )

        return Program(
            run,
            cost=sum(program.cost for program, _ in programs),
            scratch_bytes=sum(spec.nbytes for spec in temporaries.values())
            + max(program.scratch_bytes for program, _ in programs),
            variants=[variant for program, _ in programs for variant in program.variants],
        )
