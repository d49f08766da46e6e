"""The driver runs a graph of any size through an executor, in pieces, and assembles the results.

It takes the largest pieces that are within the executor's limits and `sizing.PIECE_BYTES`, and smaller ones whenever
the executor refuses those. A pipeline whose steps cannot be cut well together is run one step after another.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from opserve_core.arrays.stored import is_in_a_file, spec_of, temporary_map
from opserve_core.errors import ArgumentError, error_context
from opserve_core.geometry.boxes import shape_of
from opserve_core.graph import CheckedGraph, Graph, Step, check

from . import sizing
from .executor import Executor, TooLarge
from .pieces import Arrays, Piece
from .progress import Direction, Progress, SharedProgress, ignore_progress
from .sizing import Cut
from .splitters import splitter_for
from .splitters.base import Splitter, explicit_options
from .storage import Storage
from .threads import run_in_order

# A pipeline is run step by step if its pieces would be this many times their usual size, or together this many times
# the whole's.
MOST_GROWTH = 4


class Driver:
    """A driver is made for one executor. Sources and targets may be any arrays that can be sliced."""

    def __init__(self, executor: Executor, progress: Progress | None = None) -> None:
        self._executor, self._progress = executor, progress or ignore_progress

    def run(
        self,
        splitter: Splitter,
        sources: Mapping[str, Any],
        targets: Mapping[str, Any],
        refusal: TooLarge | None = None,
    ) -> dict[str, Any]:
        """Return the outputs of a splitter's graph by name. Those that have a target are written into it.

        `refusal` is given if the executor has already refused the whole graph.
        """
        graph = splitter.graph
        if graph.is_call:
            return self._run_together(splitter, sources, targets, refusal)
        if len(graph.steps) > 1:  # A lone step is cut more tightly as a call.
            try:
                return self._run_together(splitter, sources, targets, refusal)
            except TooLarge:
                pass
        return self._run_step_by_step(graph, splitter.checked, sources, targets)

    def _run_together(
        self, splitter: Splitter, sources: Mapping[str, Any], targets: Mapping[str, Any], refusal: TooLarge | None
    ) -> dict[str, Any]:
        halvings = sizing.halvings(splitter, sources[splitter.main_input], targets.get(splitter.main_output))
        cuts, first = [next(halvings)], 1 if refusal else 0
        while True:
            # Working out the smaller cuts takes longer than a small call does.
            if refusal or cuts[0].size.nbytes > sizing.PIECE_BYTES or self._executor.exceeded_limit(cuts[0].size):
                cuts += halvings
            at = first + self._choose(splitter, cuts[first:], refusal)
            try:
                return self._run_cut(splitter, cuts[at], Storage(sources, splitter.checked.outputs, targets))
            except TooLarge as error:  # Only the executor knows a kernel's true work and scratch memory.
                refusal, first = error, at + 1
            self._executor.refresh_limits()

    def _choose(self, splitter: Splitter, cuts: Sequence[Cut], refusal: TooLarge | None) -> int:
        """Return the place of the cut to try next, or raise `TooLarge` if none can work."""
        exceeded_limit = self._executor.exceeded_limit
        if refusal and not cuts:
            message = f"{refusal}; it cannot go in smaller pieces: {splitter.why_no_smaller}"
            raise TooLarge(message) from refusal.__cause__
        if limit := exceeded_limit(cuts[-1].size, surely=True):
            raise TooLarge(f"{splitter.graph.name}: even its smallest piece {limit}; {splitter.why_no_smaller}")
        # If no piece is safely within the limits, one that may be is worth a try.
        surely = bool(exceeded_limit(cuts[-1].size))
        at = sizing.choose(cuts, lambda size: not exceeded_limit(size, surely))
        if not splitter.graph.is_call and _is_poor(splitter, cuts[at]):
            raise TooLarge("its steps cannot be cut well together")
        return at

    def _run_cut(self, splitter: Splitter, cut: Cut, storage: Storage) -> dict[str, Any]:
        checked = splitter.checked
        totals: dict[Direction, int] = {
            "sent": sum(spec.nbytes for spec in checked.inputs.values()),
            "received": checked.output_bytes,
        }
        progress = SharedProgress(self._progress, totals, math.prod(splitter.shape))

        def compute(piece: Piece) -> Arrays:
            with error_context(splitter.graph.name):
                arrays = piece.inputs(storage.read)
            try:
                return self._executor.run(piece.graph, arrays, progress.of_piece(math.prod(shape_of(piece.box))))
            except ArgumentError as error:
                error.args = (piece.locate(str(error), error.field),)
                raise

        run_in_order(splitter.pieces(cut.lengths, storage.read), compute, storage.write)
        return storage.finish()

    def _run_step_by_step(
        self, graph: Graph, checked: CheckedGraph, sources: Mapping[str, Any], targets: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Run each step as a call. If the caller's arrays are in files, large intermediate results are too."""
        uses_files = any(map(is_in_a_file, (*sources.values(), *targets.values())))
        tensors = dict(sources)
        for step, checked_step, freed in zip(graph.steps, checked.steps, checked.freed_after, strict=True):
            names, problem = checked_step.names, checked_step.problem
            step_sources = {role: tensors[names[role]] for role in problem.inputs}
            step_targets = {}
            for role, spec in problem.outputs.items():
                if names[role] in targets:
                    step_targets[role] = targets[names[role]]
                elif uses_files and names[role] not in checked.outputs and spec.nbytes > sizing.PIECE_BYTES:
                    step_targets[role] = temporary_map(spec)
            lone_step = Step("", step.operator, {role: role for role in step_sources}, explicit_options(step, problem))
            call = Graph([lone_step], list(problem.outputs), graph.device)
            specs = {role: spec_of(source) for role, source in step_sources.items()}
            splitter = splitter_for(call, check(call, specs).with_layouts(problem.outputs))
            with error_context(checked_step.label, (ArgumentError, TooLarge)):
                results = self.run(splitter, step_sources, step_targets)
            tensors |= {names[role]: result for role, result in results.items()}
            for name in freed:
                del tensors[name]
        return {name: tensors[name] for name in checked.outputs}


def _is_poor(splitter: Splitter, cut: Cut) -> bool:
    """Return whether the pieces are far larger than usual, or together repeat most of their work."""
    pieces = math.prod(
        math.ceil(whole / (length or 1)) for whole, length in zip(splitter.shape, cut.lengths, strict=True)
    )
    is_too_large = cut.size.nbytes > MOST_GROWTH * sizing.PIECE_BYTES
    return is_too_large or pieces * cut.size.nbytes > MOST_GROWTH * splitter.whole_size.nbytes
