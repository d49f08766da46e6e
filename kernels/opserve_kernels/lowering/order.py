"""This module solves a problem in the order in which its input lies in memory, such as Fortran's.

Back ends are fast where the spatial axes lie in row-major order, and the batch is not the innermost axis. Most problems
stay the same if their spatial axes are permuted, together with their windows, footprints and weights. Two kinds do not:

    indices, given or asked for    they count cells in row-major order, and ties go to the first
    an extreme of floats           -0.0 ties with +0.0 and NaNs differ, so the order of the scan shows in the bits

If no permutation puts every tensor in order, the cheapest of these is taken:

    the problem, permuted or not, on the tensors where they lie
    the same, on ordered copies of those that are out of order
    for an extreme of floats, one permuted pass for each axis
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import numpy as np

from opserve_core.arrays.dtypes import FLOAT_DTYPES, bits_dtype
from opserve_core.arrays.specs import Array, TensorSpec, as_volume, dense_strides, is_channels_last
from opserve_core.geometry.data_formats import channels_first
from opserve_core.geometry.padding_modes import PaddingMode
from opserve_core.geometry.windows import Axis, kept_axis, taps_per_window
from opserve_core.operators.operands import Arithmetic, Operation
from opserve_core.operators.problem import Family, Problem, is_parameter
from opserve_kernels.runtime.backend import Backend, Program

from .options import prepare_with_options
from .steps import Steps

COST_OF_A_CALL = 10_000  # It takes this many nanoseconds to take the views and enter a program.
# Temporary tensors may take this much memory, or twice that of the results. Past that, a slower way is taken.
ORDINARY_SCRATCH_BYTES = 256 << 20

_Order: TypeAlias = tuple[int, ...]  # An order lists depth, height and width as 0, 1 and 2, from the outermost.
_Prepare: TypeAlias = Callable[[Problem, Backend], Program]
_ROW_MAJOR: _Order = (0, 1, 2)


def _order_of(volume: TensorSpec) -> _Order:
    """Return the order of a volume's spatial axes. One that is never stepped along keeps its place."""
    strides = [abs(stride) for stride in volume.strides[2:]]
    stepped = iter(sorted((at for at in range(3) if strides[at]), key=lambda at: -strides[at]))
    return tuple(next(stepped) if strides[at] else at for at in range(3))


def has_batch_innermost(volume: TensorSpec) -> bool:
    batch, *others = map(abs, volume.strides)
    return 0 < batch < min(filter(None, others), default=0)


def _data_names(problem: Problem) -> list[str]:
    """Name the tensors that have the problem's data format. The first is the main input."""
    return [name for name in (*problem.inputs, *problem.outputs) if not is_parameter(name)]


def _out_of_order(problem: Problem) -> list[str]:
    volumes = {name: problem.volume(name) for name in _data_names(problem)}
    return [name for name, volume in volumes.items() if _order_of(volume) != _ROW_MAJOR or has_batch_innermost(volume)]


def _with_specs(problem: Problem, specs: Mapping[str, TensorSpec]) -> Problem:
    inputs, outputs = (
        {name: specs.get(name, spec) for name, spec in tensors.items()} for tensors in (problem.inputs, problem.outputs)
    )
    return replace(problem, inputs=inputs, outputs=outputs)


def _transposed(spec: TensorSpec, axes: Sequence[int]) -> TensorSpec:
    return TensorSpec([spec.shape[at] for at in axes], spec.dtype, [spec.strides[at] for at in axes])


def _permuted(problem: Problem, order: _Order) -> tuple[Problem, dict[str, tuple[int, ...]]]:
    """Return the problem with its spatial axes in this order, and the transposition of each tensor that has them."""
    specs, transpositions = {**problem.inputs, **problem.outputs}, {}
    for name in (name for name in specs if not name.endswith("bias")):
        data_format = problem.format_of(name)
        spatial = [data_format.spatial[at - 3] for at in order[-problem.rank :]]
        transpositions[name] = data_format.with_spatial(range(len(data_format.letters)), spatial)
    permuted = replace(
        _with_specs(problem, {name: _transposed(specs[name], axes) for name, axes in transpositions.items()}),
        axes=tuple(problem.axes[at] for at in order),
        footprint=None if problem.footprint is None else np.ascontiguousarray(problem.footprint.transpose(order)),
        sigmas=problem.sigmas and tuple(problem.sigmas[at] for at in order),
    )
    return permuted, transpositions


def _prepare_permuted(problem: Problem, order: _Order, prepare: _Prepare, backend: Backend) -> Program:
    permuted, transpositions = _permuted(problem, order)
    program = prepare(permuted, backend)

    def run(tensors: Mapping[str, Array]) -> None:
        program.run({**tensors, **{name: tensors[name].transpose(axes) for name, axes in transpositions.items()}})

    return program._replace(run=run)


def _has_indices(problem: Problem) -> bool:
    return "indices" in problem.inputs or "indices" in problem.outputs


def _may_permute(problem: Problem, order: _Order) -> bool:
    """Return whether the permuted problem has the same results: bit for bit, unless they are sums of floats."""
    statistic = problem.pooled_statistic
    if _has_indices(problem):
        return False
    if not (statistic and statistic.has_indices and problem.inputs["input"].dtype in FLOAT_DTYPES):
        return True
    scanned = [at for at in order if problem.axes[at].most_taps > 1]
    return scanned == sorted(scanned)


def _prepare_axis_by_axis(problem: Problem, backend: Backend, order: _Order) -> Program:
    """Return the program for an extreme over a box, whose axes have been put in this order.

    The first of a box's best cells is the first best of its rows' first bests, and so is its last NaN. So the passes
    go from the caller's last axis to the first.
    """
    steps, source = Steps(problem), "input"
    places = [place for place in map(order.index, (2, 1, 0)) if not _is_kept(problem.axes[place])]
    for place in places:
        spec = steps.spec(source)
        axes = tuple(problem.axes[at] if at == place else kept_axis(size) for at, size in enumerate(spec.shape[2:]))
        sizes = [axis.out for axis in axes]
        target = "output" if place == places[-1] else steps.temporary("input", spec.dtype, sizes=sizes)
        steps.add(
            Family.POOLING,
            {"input": source},
            {"output": target},
            statistic=problem.statistic,
            axes=axes,
            padding_mode=problem.padding_mode.if_padded(axes),
            taps=steps.spec(target).size * taps_per_window(axes),
        )
        source = target
    program = steps.prepare(backend)
    return program._replace(cost=program.cost + (len(places) - 1) * COST_OF_A_CALL)


def _is_kept(axis: Axis) -> bool:
    return axis == kept_axis(axis.size)


def _prepare_copy(problem: Problem, source: TensorSpec, target: TensorSpec, backend: Backend) -> Program:
    """Return a program that copies the bits of `input` to `output`. Both have the problem's data format."""
    bits, data_format = bits_dtype(source.dtype), problem.data_format
    volumes = [data_format.volume(spec) for spec in (source, target)]
    # Arithmetic takes its axes in the order of the output's memory.
    axes = sorted(range(5), key=lambda at: -(abs(volumes[1].strides[at]) or math.inf))
    input, output = (_transposed(as_volume(volume.shape, bits, volume.strides), axes) for volume in volumes)
    copy = Problem(
        problem.name,
        Family.ELEMENTWISE,
        statistic=None,
        rank=3,
        data_format=channels_first(3),
        inputs={"input": input},
        outputs={"output": output},
        axes=(Axis(),) * 3,
        taps=output.size,
        padding_mode=PaddingMode.NONE,
        footprint=None,
        missing=None,
        arithmetic=Arithmetic(Operation.ASTYPE, {}, None),
    )
    program = backend.prepare(copy)

    def run(tensors: Mapping[str, Array]) -> None:
        program.run({role: data_format.view(array).transpose(axes).view(bits) for role, array in tensors.items()})

    return program._replace(run=run, cost=program.cost + COST_OF_A_CALL)


def _prepare_on_copies(problem: Problem, backend: Backend, prepare: _Prepare = prepare_with_options) -> Program:
    """Return a program that solves the problem on ordered copies of the tensors that are out of order."""
    specs, copied, letters = {**problem.inputs, **problem.outputs}, _out_of_order(problem), problem.data_format.letters
    model = min(_data_names(problem), key=lambda name: name in copied)
    fastest = letters.index("C") if is_channels_last(problem.volume(model)) else len(letters) - 1
    copies = {name: replace(specs[name], strides=dense_strides(specs[name].shape, fastest)) for name in copied}
    reads = {
        name: _prepare_copy(problem, specs[name], copies[name], backend) for name in copied if name in problem.inputs
    }
    writes = {name: _prepare_copy(problem, copies[name], specs[name], backend) for name in copied if name not in reads}
    inner = prepare(_with_specs(problem, copies), backend)

    def run(tensors: Mapping[str, Array]) -> None:
        held = {name: backend.empty(spec) for name, spec in copies.items()}
        for name, copy in reads.items():
            copy.run({"input": tensors[name], "output": held[name]})
        inner.run({**tensors, **held})
        for name, copy in writes.items():
            copy.run({"input": held[name], "output": tensors[name]})

    programs = [*reads.values(), inner, *writes.values()]
    return Program(
        run,
        cost=sum(program.cost for program in programs),
        scratch_bytes=sum(spec.nbytes for spec in copies.values()) + max(program.scratch_bytes for program in programs),
        variants=[variant for program in programs for variant in program.variants],
    )


def other_ways(problem: Problem, backend: Backend) -> Iterator[Program]:
    """Yield the programs that may be faster than solving a problem on its tensors as they lie."""
    yield _prepare_on_copies(problem, backend)
    order = _order_of(problem.volume(_data_names(problem)[0]))
    if order == _ROW_MAJOR:
        return
    prepare: _Prepare = prepare_with_options
    if not _may_permute(problem, order):
        if _has_indices(problem) or problem.missing or problem.footprint is not None:
            return
        prepare = partial(_prepare_axis_by_axis, order=order)
    yield _prepare_permuted(problem, order, prepare, backend)
    yield _prepare_permuted(problem, order, partial(_prepare_on_copies, prepare=prepare), backend)


def prepare_in_memory_order(problem: Problem, backend: Backend) -> Program:
    """Return the program for a problem whose tensors have at most one batch axis."""
    if problem.arithmetic or not _out_of_order(problem):
        return prepare_with_options(problem, backend)
    order = _order_of(problem.volume(_data_names(problem)[0]))
    if _may_permute(problem, order) and not _out_of_order(_permuted(problem, order)[0]):
        return _prepare_permuted(problem, order, prepare_with_options, backend)
    plain = prepare_with_options(problem, backend)
    if plain.cost <= COST_OF_A_CALL:
        return plain
    most_scratch = plain.scratch_bytes + max(ORDINARY_SCRATCH_BYTES, 2 * problem.output_bytes)
    affordable = [program for program in other_ways(problem, backend) if program.scratch_bytes <= most_scratch]
    return min([plain, *affordable], key=lambda program: program.cost)
