"""`opserve verify OPERATOR`."""

from typing import Any

import typer

from opserve_core.operators import Operator
from opserve_kernels.testing import Question, report_on

from ..settings import flag
from .arrangement import in_memory
from .files import FILES_HELP
from .flags import build_command, example_flags, operator_options, option, window_fields
from .tensors import load_tensors
from .usage import Mistake


def _tolerance(text: str | None) -> float | None:
    try:
        return None if text is None else float(text)
    except ValueError:
        raise Mistake(f"--tolerance {text}: give a number that is not negative, such as 1e-3") from None


def _verify(operator: Operator, flags: dict[str, Any]) -> None:
    given, arrangement = load_tensors(operator, (*operator.tensors, *operator.results), flags)
    tensors = {name: in_memory(array) for name, array in given.items() if name in operator.tensors}
    results = {name: in_memory(array) for name, array in given.items() if name in operator.results}
    if not results:
        raise Mistake(f"give a result to check: {' or '.join(map(flag, operator.results))}")
    options = window_fields(operator, flags | arrangement.fields)
    question = Question(operator, tensors, options)
    report = report_on(question, results, _tolerance(flags["tolerance"]), flags.get("ties", "first"))
    typer.echo(report.text)
    raise typer.Exit(0 if report.passed else 1)


def command(operator: Operator) -> Any:
    results = operator.results
    about = (
        "For sums: the error allowed, as a share of the terms' total magnitude. The default grows with their number."
    )
    options = [
        *operator_options(operator, "FILE", without=("return_indices", "indices_dtype")),
        *(option(name, "FILE", f"Your {name}, to be checked.") for name in results),
        option("tolerance", "SHARE", about),
    ]
    if "indices" in results:
        options.append(option("ties", "first|any", "Which of a window's tied cells may win.", default="first"))
    example = [*example_flags(operator, lambda name, _: f"{name}.npy"), f"{flag(results[0])} mine.npy"]
    return build_command("verify", operator, _verify, options, FILES_HELP, example)
