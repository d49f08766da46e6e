"""`opserve verify OPERATOR`."""

import math
from typing import Any

import ml_dtypes
import numpy as np
import typer
from numpy.typing import NDArray

from opserve_core.dtypes import FLOAT_DTYPES, INDEX_DTYPES, sum_dtype
from opserve_core.operators import Operator
from opserve_core.problem import Problem
from opserve_core.splitting.pieces import Arrays

from ..settings import flag
from .explain import element, explain
from .files import FILES_HELP
from .flags import build_command, example_flags, operator_options, option, plan
from .local import compute, specs_of
from .tensors import in_memory, load_tensors
from .usage import Mistake

SUM_EPSILONS = 16  # by default a sum may be off by this many epsilons of its terms' total magnitude


def _tolerance(text: str | None, dtype: np.dtype[Any]) -> float:
    if text is None:
        return SUM_EPSILONS * float(np.finfo(sum_dtype(dtype)).eps)
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise Mistake(f"--tolerance {text}: give a number that is not negative, such as 1e-3")


def _sums(operator: Operator, arrays: Arrays, flags: dict[str, Any], dtype: np.dtype[Any]) -> tuple[Arrays, Arrays]:
    """The results in float64, and how far from each element a right one may be, whatever the order of its sum."""
    tolerance, limits = _tolerance(flags["tolerance"], dtype), ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    wide = {name: array if name == "indices" else array.astype(np.float64) for name, array in arrays.items()}
    problem = plan(operator, specs_of(wide), flags)
    exact = compute(problem, wide)
    magnitudes = compute(problem, {name: np.abs(array) for name, array in wide.items()})
    rounding, floor = float(limits.eps) / 2, float(limits.smallest_subnormal)
    return exact, {
        name: rounding * np.abs(exact[name]) + tolerance * np.abs(magnitudes[name]) + floor for name in exact
    }


def _wrong(yours: NDArray[Any], right: NDArray[Any], allowed: NDArray[Any] | None) -> NDArray[np.bool_]:
    if right.dtype == bool:
        same = (yours.view(np.uint8) != 0) == right
    elif allowed is None:
        bits = f"u{right.itemsize}"
        same = yours.astype(right.dtype, copy=False).view(bits) == right.view(bits)
    else:
        close = np.isfinite(right) & (np.abs(yours.astype(np.float64) - right) <= allowed)
        same = close | (yours == right.astype(yours.dtype))  # a sum may round to infinity
    return np.asarray(~(same | ((yours != yours) & (right != right))))


def _misfit(problem: Problem, name: str, yours: NDArray[Any]) -> str | None:
    spec = problem.outputs[name]
    if yours.shape != spec.shape:
        return f"{name}: wrong shape {list(yours.shape)}; it must be {list(spec.shape)} (see `opserve shape`)"
    if yours.dtype not in (INDEX_DTYPES if name == "indices" else [spec.dtype]):
        return f"{name}: wrong dtype {yours.dtype}; it must be {spec.dtype}"
    return None


def _verify(operator: Operator, flags: dict[str, Any]) -> None:
    given, arrangement = load_tensors(operator, (*operator.tensors, *operator.results), flags)
    arrays = {name: in_memory(array) for name, array in given.items() if name in operator.tensors}
    results = {name: in_memory(array) for name, array in given.items() if name in operator.results}
    flags = flags | {"data_format": arrangement.data_format}
    if not results:
        raise Mistake(f"give a result to check: {' or '.join(map(flag, operator.results))}")
    problem = plan(operator, specs_of(arrays), flags)
    dtype = next(iter(problem.outputs.values())).dtype
    allowances: Arrays = {}
    if not operator.definition.is_exact and dtype in FLOAT_DTYPES:
        answers, allowances = _sums(operator, arrays, flags, dtype)
    elif flags["tolerance"] is not None:
        raise Mistake(f"{operator.name} of {dtype} is exact, and is compared bit for bit; drop --tolerance")
    else:
        answers = compute(problem, arrays)

    passed = True
    for name, yours in results.items():
        right, allowed = answers[name], allowances.get(name)
        if misfit := _misfit(problem, name, yours):
            lines, passed = [misfit], False
        elif (wrong := _wrong(yours, right, allowed)).any():
            at = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
            margin = "" if allowed is None else f" give or take {allowed[at]:.2g}"
            first = f"{element(name, at)} is {yours[at]!s}; it must be {right[at]!s}{margin}"
            lines = [f"{name}: {wrong.sum()} of {wrong.size} elements are wrong. The first:", f"  {first}"]
            lines += [f"  {line}" for line in explain(problem, {**arrays, **answers}, name, at)]
            passed = False
        else:
            lines = [f"{name}: all {yours.size} elements are right, {'within rounding' if allowances else 'exactly'}"]
        typer.echo("\n".join(lines))
    raise typer.Exit(0 if passed else 1)


def command(operator: Operator) -> Any:
    results = operator.results
    about = "For sums: the error allowed, as a share of the terms' total magnitude. By default 2e-6, in float64 4e-15."
    options = [
        *operator_options(operator, "FILE", without=("return_indices", "indices_dtype")),
        *(option(name, "FILE", f"Your {name}, to be checked.") for name in results),
        option("tolerance", "SHARE", about),
    ]
    example = [*example_flags(operator, lambda name, _: f"{name}.npy"), f"{flag(results[0])} mine.npy"]
    return build_command("verify", operator, np.errstate(all="ignore")(_verify), options, FILES_HELP, example)
