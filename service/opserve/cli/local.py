"""Running a problem in this process."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from opserve_core.geometry.boxes import shape_of
from opserve_core.operators import OPERATORS
from opserve_core.operators.problem import Problem
from opserve_core.pieces import splitter_for
from opserve_core.pieces.pieces import Arrays, Piece
from opserve_core.pieces.sizing import choose, halvings
from opserve_core.pieces.storage import Storage, spec_of
from opserve_core.pieces.threads import run_in_order
from opserve_kernels import ArgumentError, TensorSpec
from opserve_kernels.api import compute, quickest_backend


def specs_of(arrays: Mapping[str, Any]) -> dict[str, TensorSpec]:
    return {name: spec_of(array) for name, array in arrays.items()}


def compute_in_pieces(
    problem: Problem,
    options: Mapping[str, Any],
    sources: Mapping[str, Any],
    targets: Mapping[str, Any],
    device: str,
    report: Callable[[int, int], None],
) -> dict[str, Any]:
    """`report` is given the results' bytes so far, and their total."""
    operator, backend = OPERATORS[problem.name], quickest_backend(problem, device)
    splitter, storage = splitter_for(problem, options), Storage(sources, problem.outputs, targets)
    cuts = list(halvings(splitter, next(iter(sources.values())), next(iter(targets.values()), None)))
    cells_done = 0

    def work(piece: Piece) -> Arrays:
        arrays = piece.inputs(storage.read)
        specs = {name: TensorSpec.of(array) for name, array in arrays.items()}
        try:
            return compute(operator.problem(**specs, **piece.options), arrays, backend)
        except ArgumentError as error:
            raise ArgumentError(piece.locate(str(error), error.field), error.field) from None

    def take(piece: Piece, results: Arrays) -> None:
        nonlocal cells_done
        storage.write(piece, results)
        cells_done += math.prod(shape_of(piece.box))
        report(problem.output_bytes * cells_done // math.prod(splitter.shape), problem.output_bytes)

    run_in_order(splitter.pieces(cuts[choose(cuts)].lengths, storage.read), work, take)
    return storage.finish()
