"""This module rewrites steps on images as steps on plain tensors, which know only one value for a hole.

Most steps stay one step, and are given that value as `nodata`. Where no value is safe, because any may be a real
result, cells are carried in a wider type. A picture with alpha is carried as two tensors: its cells and their opacity.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np

from opserve_core.arrays.dtypes import FLOAT_DTYPES, Dtype, limits, sum_dtype
from opserve_core.errors import ArgumentError
from opserve_core.geometry.padding_modes import PaddingMode
from opserve_core.graph import Step
from opserve_core.graph.pipelines import BasePipeline, Ref
from opserve_core.operators.missing import checked_missing
from opserve_core.operators.problem import Family, Problem, is_parameter
from opserve_core.statistics.mean import Mean

from .grids import keeps_grid
from .image import Band, Encoding, held_values, turns_holes_off, with_room_for_holes

HOLE_FIELDS = ("nodata", "holes", "min_count")
_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
_FLOAT32, _FLOAT64 = np.dtype("float32"), np.dtype("float64")


@dataclass(frozen=True)
class Alpha:
    """This is the opacity of a picture's cells, as a tensor of their shape."""

    ref: Any
    band: Band
    opaque: int


@dataclass(frozen=True)
class Tensor:
    """This is how one of the caller's tensors is carried in the rewritten graph."""

    ref: Any
    dtype: Dtype  # This is the type that the caller sees. The encoding's may be wider.
    encoding: Encoding
    alpha: Alpha | None = None
    nan_is_missing: bool = False

    @property
    def has_holes(self) -> bool:
        return self.encoding.nodata is not None

    @property
    def marks_holes_with_nan(self) -> bool:
        return self.has_holes and math.isnan(self.encoding.nodata)


def is_weighted_sum(problem: Problem) -> bool:
    """Return whether a step is linear in its cells, as means, convolutions and Gaussians are."""
    if problem.family is Family.POOLING:
        return isinstance(problem.statistic, Mean)
    return problem.family.has_window and not problem.family.is_gradient


def keeps_range(step: Step, problem: Problem) -> bool:
    """Return whether each of a step's results lies between the least and the greatest of its cells."""
    if not problem.family.has_window or problem.padding_mode is PaddingMode.ZEROS:
        return False
    if problem.converts_to is not None or step.options.get("output_dtype") is not None:
        return False
    if is_weighted_sum(problem):
        is_scaled = "weight" in step.inputs or step.options.get("divisor_override") is not None
        return not is_scaled and not step.options.get("count_include_pad")
    return problem.family is Family.POOLING and problem.is_exact


class Rewriter(BasePipeline[NoReturn, NoReturn]):
    """A rewriter collects the steps on plain tensors, and the arrays that they read."""

    def __init__(self) -> None:
        super().__init__(None, None, None)

    def _check_array(self, value: object, field: str) -> None:
        pass  # The executor checks them.

    def _run_graph(self, graph: Any, arrays: Any, targets: Any) -> NoReturn:
        raise NotImplementedError("its graph is run by an executor")

    def named_input(self, name: str, array: Any) -> Ref:
        self._arrays[name] = array
        return Ref(name, self)

    def rewrite(self, step: Step, problem: Problem, inputs: Mapping[str, Tensor], on_image: bool) -> dict[str, Tensor]:
        """Add what stands for a step, and return its results by role. `problem` is the step's, without any holes."""
        fields = step.operator.definition.fields()
        if on_image and "nodata" in fields:
            results = self._windowed(step, problem, inputs)
        elif on_image and "data_format" not in fields:
            results = {"output": self._cell_by_cell(step, problem.outputs["output"].dtype, inputs)}
        else:
            results = self._tensors(problem, self._add(step, {role: each.ref for role, each in inputs.items()}))
            if problem.family is Family.UNPOOLING:  # It moves values, and so holes too.
                results["output"] = replace(inputs["input"], ref=results["output"].ref, alpha=None)
        if any(each.nan_is_missing for each in inputs.values()):
            for role, result in results.items():
                is_new_float = result.dtype in FLOAT_DTYPES and not result.has_holes and not keeps_range(step, problem)
                encoding = with_room_for_holes(result.dtype) if is_new_float else result.encoding
                results[role] = replace(result, encoding=encoding, nan_is_missing=True)
        return results

    def _add(self, step: Step, refs: Mapping[str, Any], **options: Any) -> dict[str, Any]:
        """Add a step like the given one, with other tensors and options, and return its results by role."""
        names = {role: ref.name for role, ref in refs.items()}
        added = Step(f"step_{len(self._steps)}", step.operator, names, {**step.options, **options})
        self._steps.append(added)
        return {role: Ref(added.result(role), self) for role in step.operator.results}

    @staticmethod
    def _tensors(problem: Problem, refs: Mapping[str, Any]) -> dict[str, Tensor]:
        return {role: Tensor(refs[role], spec.dtype, Encoding(spec.dtype)) for role, spec in problem.outputs.items()}

    # These take holes out of a tensor, and put them back.

    def _valid(self, tensor: Tensor) -> Any:
        """Return where a tensor has no hole, or None if it can have none."""
        if tensor.alpha:
            return tensor.alpha.ref != 0
        if not tensor.has_holes:
            return None
        return tensor.ref == tensor.ref if tensor.marks_holes_with_nan else tensor.ref != tensor.encoding.nodata

    def _values(self, tensor: Tensor) -> Any:
        """Return a tensor in the type that its caller sees, with any value in its holes."""
        return tensor.ref if tensor.encoding.dtype == tensor.dtype else tensor.ref.astype(tensor.dtype)

    def _with_holes(self, values: Any, dtype: Dtype, valid: Any) -> Tensor:
        if valid is None:
            return Tensor(values, dtype, Encoding(dtype))
        encoding = with_room_for_holes(dtype)
        values = values if encoding.dtype == dtype else values.astype(encoding.dtype)
        return Tensor(self.where(valid, values, encoding.nodata), dtype, encoding)

    # Steps that work cell by cell.

    def _cell_by_cell(self, step: Step, dtype: Dtype, inputs: Mapping[str, Tensor]) -> Tensor:
        holed = [each for each in inputs.values() if each.has_holes]
        alphas = [each.alpha for each in inputs.values() if each.alpha]
        if holed and dtype in FLOAT_DTYPES and all(each.marks_holes_with_nan for each in holed) and not alphas:
            refs = {role: each.ref for role, each in inputs.items()}  # NaN spreads by itself.
            return Tensor(self._add(step, refs)["output"], dtype, with_room_for_holes(dtype))
        is_comparison = step.operator.name in _COMPARISONS
        valid = {role: self._valid(each) for role, each in inputs.items() if is_comparison or not each.alpha}
        values = {role: self._values(each) for role, each in inputs.items()}
        for role, each in inputs.items():
            if each.marks_holes_with_nan and dtype.kind in "iu":  # No integer can be made from NaN.
                values[role] = self.where(valid[role], values[role], 0)
        result = self._add(step, values)["output"]
        if (condition := values.get("condition")) is not None:  # Only the chosen side counts.
            for role, passes_it_by in (("input", False), ("other", True)):
                if valid.get(role) is not None:
                    valid[role] = valid[role] | (condition == passes_it_by)
        all_valid = None
        for each_valid in valid.values():
            all_valid = all_valid if each_valid is None else each_valid if all_valid is None else all_valid & each_valid
        if is_comparison and all_valid is not None:
            result, all_valid = result & all_valid, None
        if not alphas:
            return self._with_holes(result, dtype, all_valid)
        opacity = alphas[0].ref
        for other in alphas[1:]:
            opacity = opacity if other.ref is opacity else self.where(other.ref < opacity, other.ref, opacity)
        opacity = opacity if all_valid is None else self.where(all_valid, opacity, 0)
        return Tensor(result, dtype, Encoding(dtype), replace(alphas[0], ref=opacity))

    # Steps with a window.

    def _windowed(self, step: Step, problem: Problem, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        input = self._with_nodata_of(step, inputs["input"])
        parameters = {role: each for role, each in inputs.items() if is_parameter(role)}
        holes = step.options.get("holes") or ("keep" if keeps_grid(step, problem) else None)
        # A wrong `holes` is refused even if there are none.
        checked_missing(0, None, _FLOAT32, holes, problem.axes[-problem.rank :])
        if alpha := input.alpha:
            axis = alpha.band.axis
            is_same_length = problem.outputs["output"].shape[axis] == problem.inputs["input"].shape[axis]
            if axis not in problem.data_format.spatial and is_same_length:
                return self._with_alpha(step, problem, input, parameters, holes)
            input = replace(input, alpha=None)  # The result's bands are no longer colours and their alpha.
        return self._around_holes(step, problem, input, parameters, holes)

    def _with_nodata_of(self, step: Step, input: Tensor) -> Tensor:
        """Return a step's input with the holes that the step's own `nodata` adds, or turns off."""
        nodata = step.options.get("nodata")
        if turns_holes_off(nodata):
            return Tensor(self._values(input), input.dtype, Encoding(input.dtype))
        if nodata is None and step.options.get("min_count", 1) != 1 and input.nan_is_missing and not input.has_holes:
            nodata = math.nan if input.dtype in FLOAT_DTYPES else None
        if (missing := checked_missing(nodata, None, input.dtype)) is None:
            return input
        marked = replace(input, alpha=None, encoding=Encoding(input.encoding.dtype, missing.nodata))
        if input.alpha:
            return replace(input, alpha=replace(input.alpha, ref=self.where(self._valid(marked), input.alpha.ref, 0)))
        if not input.has_holes or marked.encoding.equals(input.encoding):
            return marked
        return replace(input, ref=self.where(self._valid(marked), input.ref, input.encoding.nodata))

    def _parameters(self, parameters: Mapping[str, Tensor], dtype: Dtype) -> dict[str, Any]:
        """Return a weight and a bias in the type that an input of `dtype` takes, which its file need not have had."""
        wanted = dtype if dtype in FLOAT_DTYPES else sum_dtype(dtype)
        return {role: self._parameter(each, wanted) for role, each in parameters.items()}

    def _parameter(self, tensor: Tensor, dtype: Dtype, row: int | None = None) -> Any:
        """Return a weight or a bias in a type. With `row`, every channel gets that channel's filter."""
        if (array := self._arrays.get(tensor.ref.name)) is None:
            return tensor.ref.astype(dtype)
        if row is not None:
            return self.input(np.repeat(np.asarray(array, dtype)[row : row + 1], array.shape[0], 0))
        return tensor.ref if tensor.dtype == dtype else self.input(np.asarray(array, dtype))

    def _around_holes(
        self, step: Step, problem: Problem, input: Tensor, parameters: Mapping[str, Tensor], holes: str | None
    ) -> dict[str, Tensor]:
        dtype, encoding = problem.outputs["output"].dtype, input.encoding
        if not input.has_holes:
            refs = {"input": input.ref, **self._parameters(parameters, input.dtype)}
            return self._tensors(problem, self._add(step, refs, nodata=None, holes=None))
        nodata = encoding.nodata
        result_nodata = problem.statistic.result_nodata(nodata, dtype) if problem.statistic else nodata
        if encoding.dtype == input.dtype:
            held = held_values([result_nodata], dtype)
            is_safe = bool(held) and (held[0] == result_nodata or math.isnan(result_nodata))
            # The input's missing value lies in the midst of the values that a sum of integers can have.
            is_safe = is_safe and (dtype in FLOAT_DTYPES or step.options.get("divisor_override") is None)
            result_encoding = Encoding(dtype, held[0] if held else None)
        else:
            is_safe, result_encoding = problem.is_exact or keeps_range(step, problem), encoding
        if is_safe:
            refs = {"input": input.ref, **self._parameters(parameters, input.dtype)}
            options = {"output_dtype": None} if encoding.dtype != input.dtype and not problem.is_exact else {}
            results = self._tensors(problem, self._add(step, refs, nodata=nodata, holes=holes, **options))
            return results | {"output": replace(results["output"], encoding=result_encoding)}
        # The result's type has no value to spare, so it is summed in floats, whose holes are NaN.
        floats = self._with_holes(input.ref.astype(_FLOAT64), _FLOAT64, self._valid(input))
        refs = {"input": floats.ref, **self._parameters(parameters, _FLOAT64)}
        options = {"output_dtype": None} if "output_dtype" in step.operator.definition.fields() else {}
        sums = self._add(step, refs, nodata=math.nan, holes=holes, **options)["output"]
        if dtype in FLOAT_DTYPES:
            return {"output": Tensor(sums.astype(dtype), dtype, with_room_for_holes(dtype))}
        valid = sums == sums
        return {"output": self._with_holes(self.where(valid, sums, 0).astype(dtype), dtype, valid)}

    def _with_alpha(
        self, step: Step, problem: Problem, input: Tensor, parameters: Mapping[str, Tensor], holes: str | None
    ) -> dict[str, Tensor]:
        alpha, dtype = input.alpha, problem.outputs["output"].dtype
        assert alpha is not None
        is_shown, plain = self._valid(input), {"nodata": None, "holes": None, "min_count": 1}
        plain = {name: value for name, value in plain.items() if name in step.operator.definition.fields()}
        if is_weighted_sum(problem):
            if step.options.get("min_count", 1) != 1:
                raise ArgumentError(
                    "min_count counts whole cells, but this picture's are weighed by alpha", "min_count"
                )
            floats = _FLOAT32 if input.dtype.itemsize == 1 else _FLOAT64
            weights, plain = alpha.ref.astype(floats), plain | {"output_dtype": None}
            refs = {role: self._parameter(each, floats, alpha.band.position) for role, each in parameters.items()}
            coverage = self._add(step, {"input": weights, **refs}, **plain)["output"]
            # Colours are weighed by a share of 1, so that an opaque picture gives what it would without its alpha.
            weighed = input.ref.astype(floats) * (weights / alpha.opaque)
            sums = self._add(step, {"input": weighed, **self._parameters(parameters, floats)}, **plain)["output"]
            share = self.where(coverage < alpha.opaque, coverage / alpha.opaque, 1)
            colours = self.where(coverage > 0, sums / share, 0).astype(dtype)
            results, opacity = {"output": Tensor(colours, dtype, Encoding(dtype))}, coverage.astype(dtype)
        else:
            holed = self._with_holes(input.ref, input.dtype, is_shown)
            results = self._around_holes(step, problem, holed, parameters, holes)
            if not problem.is_exact:  # The spread of an alpha band is no opacity.
                return results
            valid = self._valid(results["output"])
            colours = self.where(valid, self._values(results["output"]), 0).astype(dtype)
            opacity = self.where(valid, self._add(step, {"input": alpha.ref}, **plain)["output"], 0)
        if isinstance(holes, str) and holes.lower() == "keep":
            colours = self.where(is_shown, colours, input.ref.astype(dtype))
            opacity = self.where(is_shown, opacity, 0)
        opaque = min(alpha.opaque, int(limits(dtype)[1])) if dtype.kind in "iu" else alpha.opaque
        return results | {"output": Tensor(colours, dtype, Encoding(dtype), Alpha(opacity, alpha.band, opaque))}
