"""This module rewrites a problem with `axes` as ordinary ones over `(N, C, spatial axes)`. Nothing is copied.

Carried axes are joined into groups, wherever every tensor's strides allow. The innermost group becomes the channels,
and the largest other one the batch. If more are left, the back end is called for each of their places:

    shape   (a, b, H, c, W, d, e)
    groups   ab       c     de        for i in range(c): solve N = a * b, C = d * e

Unless there are weights, the channels are carried like the batch. So a batch that lies innermost, as in Fortran's
order, is regrouped too.

Arithmetic carries every axis. Its groups are in the order of the output's memory, and five of them make a volume.
"""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from opserve_core.arrays.specs import Array, TensorSpec
from opserve_core.errors import ArgumentError
from opserve_core.geometry.data_formats import DataFormat, channels_first, format_names
from opserve_core.operators.problem import Problem
from opserve_kernels.runtime.backend import Backend, Program
from opserve_kernels.runtime.stopping import current_stop_flag

from .options import prepare_with_options
from .order import COST_OF_A_CALL, has_batch_innermost, prepare_in_memory_order

_Group: TypeAlias = list[int]  # A group is axes that can be walked as one, outermost first.


class BadIndex(ArgumentError):
    """This error keeps the parts of its message, so that the position can be given again in the caller's axes."""

    def __init__(self, operator: str, value: int, position: Sequence[int], rule: str) -> None:
        super().__init__(f"{operator}: the value {value} at indices{list(position)} {rule}", "indices")
        self.value, self.position, self.rule = value, position, rule

    def __reduce__(self) -> tuple[Any, ...]:
        return ArgumentError, (str(self), self.field)


def _groups(carried: Sequence[int], specs: Sequence[TensorSpec]) -> list[_Group]:
    """Return the groups, from the first tensor's outermost to its innermost. Axes of length 1 are in none."""
    shape, strides = specs[0].shape, specs[0].strides
    groups: list[_Group] = []
    for axis in sorted((at for at in carried if shape[at] > 1), key=lambda at: -(abs(strides[at]) or math.inf)):
        if groups and all(spec.strides[groups[-1][-1]] == spec.strides[axis] * shape[axis] for spec in specs):
            groups[-1].append(axis)
        else:
            groups.append([axis])
    return groups


class _Regrouping:
    """A regrouping sees each of a problem's tensors as `(looped groups, N, C, spatial axes)`."""

    def __init__(self, problem: Problem) -> None:
        specs = [*problem.inputs.values(), *problem.outputs.values()]
        self._format, self._shape = DataFormat(problem.data_format.letters.replace("C", "N")), specs[0].shape
        self._kept = 5 if problem.arithmetic else 2  # The back end walks this many groups.
        groups = _groups(self._format.batch, specs[::-1] if problem.arithmetic else specs)
        looped = sorted(groups[:-1], key=self._length)[: max(0, len(groups) - self._kept)]
        kept = [group for group in groups if group not in looped]
        self._groups = [*looped, *[[]] * (self._kept - len(kept)), *kept]
        self._lengths = tuple(map(self._length, self._groups))
        self.loops = self._lengths[: -self._kept]
        self._grouped = [axis for group in self._groups for axis in group]
        units = [axis for axis in self._format.batch if axis not in self._grouped]
        self._order = [*units, *self._grouped, *self._format.spatial]

    def _length(self, group: _Group) -> int:
        return math.prod(self._shape[axis] for axis in group)

    def inner_specs(self, specs: Mapping[str, TensorSpec]) -> dict[str, TensorSpec]:
        return {name: self._inner_spec(spec) for name, spec in specs.items()}

    def _inner_spec(self, spec: TensorSpec) -> TensorSpec:
        steps = [spec.strides[group[-1]] if group else 0 for group in self._groups[-self._kept :]]
        sizes, strides = map(self._format.spatial_part, (spec.shape, spec.strides))
        return TensorSpec((*self._lengths[-self._kept :], *sizes), spec.dtype, (*steps, *strides))

    def view(self, array: Array) -> Array:
        return array.transpose(self._order).reshape(self._lengths + self._format.spatial_part(array.shape))

    def own_place(self, place_in_view: Sequence[int]) -> list[int]:
        count = len(self._groups)
        plane = np.ravel_multi_index(place_in_view[:count], self._lengths)
        carried = map(int, np.unravel_index(plane, [self._shape[axis] for axis in self._grouped]))
        found = dict(zip((*self._grouped, *self._format.spatial), (*carried, *place_in_view[count:]), strict=True))
        return [found.get(axis, 0) for axis in range(len(self._shape))]


def _needs_regrouping(problem: Problem) -> bool:
    if problem.arithmetic or problem.data_format.letters not in format_names(problem.rank):
        return True
    return "weight" not in problem.inputs and has_batch_innermost(problem.volume(next(iter(problem.inputs))))


def prepare(problem: Problem, backend: Backend) -> Program:
    """Return the program for any problem, to be run inside `backend.activate()`."""
    if not next(iter(problem.inputs.values())).size:
        return prepare_with_options(problem, backend)
    if not _needs_regrouping(problem):
        return prepare_in_memory_order(problem, backend)
    regrouping = _Regrouping(problem)
    calls, rank = math.prod(regrouping.loops), 3 if problem.arithmetic else problem.rank
    inner = dataclasses.replace(
        problem,
        rank=rank,
        data_format=channels_first(rank),
        inputs=regrouping.inner_specs(problem.inputs),
        outputs=regrouping.inner_specs(problem.outputs),
        taps=problem.taps // calls,
    )
    program = prepare_in_memory_order(inner, backend)

    def run(tensors: Mapping[str, Array]) -> None:
        views, stop_flag = {name: regrouping.view(array) for name, array in tensors.items()}, current_stop_flag()
        for place in itertools.product(*map(range, regrouping.loops)):
            stop_flag.check()
            try:
                program.run({name: view[place] for name, view in views.items()})
            except BadIndex as bad:
                position = regrouping.own_place((*place, *bad.position))
                raise BadIndex(problem.name, bad.value, position, bad.rule) from None

    return program._replace(run=run, cost=calls * program.cost + (calls - 1) * COST_OF_A_CALL)
