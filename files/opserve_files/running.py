"""This module runs a graph from files to a file."""

import contextlib
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from opserve_core.arrays.dtypes import Dtype
from opserve_core.arrays.specs import TensorSpec
from opserve_core.arrays.stored import chunk_shape, write_box
from opserve_core.graph import Graph
from opserve_core.images.image import Image
from opserve_core.images.lazy import Cells, LazyArray, Slices

from . import formats
from .addresses import Address
from .computing import compute
from .description import Source
from .formats.base import Format, Target
from .products import Job, plan_job
from .raw_arrays import Scratch, copy_array
from .replacing import committing, flush, temporary_folder

Progress: TypeAlias = Callable[[int, int], object]  # It is given the bytes of results so far, and their total.
# It is given the opened inputs and the output's format. It returns the graph, and the sources that the graph reads.
GraphMaker: TypeAlias = Callable[[Mapping[str, Source], Format], tuple[Graph, Mapping[str, Source]]]


class Written(NamedTuple):
    """This is what a run wrote."""

    arrays: Sequence[tuple[str, Dtype, tuple[int, ...]]]  # Each has the name by which a later run would read it.
    notes: Sequence[str]


def _check_no_input_is_replaced(output: Format, inputs: Iterable[Path | None]) -> None:
    for path in filter(None, inputs) if output.path.exists() else ():
        if path.is_relative_to(output.path) or (path.exists() and os.path.samefile(path, output.path)):
            raise OSError("replacing it would lose an input; give another name, or --overwrite")


class Writing:
    """This is an output on its way into its place. A bad path fails as it is made, before the work."""

    def __init__(self, output: Format, folder: Path, overwrite: bool) -> None:
        self.output, self._folder, self._overwrite = output, folder, overwrite
        self.scratch = Scratch(folder, output.address.errors)
        self.new = folder / "new" / output.path.name
        self.new.parent.mkdir()

    def check_nothing_is_lost(self, inputs: Iterable[Path | None] = ()) -> None:
        if not self._overwrite:
            with self.output.address.errors():
                self.output.check_nothing_else_is_lost()
                _check_no_input_is_replaced(self.output, inputs)

    def commit(self) -> None:
        with self.output.address.errors():
            flush(self.new.parent)
            with committing(self._folder, self.output.locked_folder) as changes:
                self.output.check_place()
                self.check_nothing_is_lost()  # It is checked again, as the work may have taken hours.
                self.output.commit(self.new, changes)

    @property
    def notes(self) -> list[str]:
        lost = "; ".join(dict.fromkeys(self.output.lost))
        return [f"{self.output.address.text} does not keep the input's {lost}."] if lost else []


@contextlib.contextmanager
def writing(output: Format, overwrite: bool) -> Iterator[Writing]:
    """Give an output to fill. Unless it is committed, nothing of it is left."""
    with contextlib.ExitStack() as stack:
        with output.address.errors():
            output.check_place()
            started = Writing(output, stack.enter_context(temporary_folder(output.folder)), overwrite)
        yield started


def run_on_files(
    make_graph: GraphMaker,
    inputs: Mapping[str, Address],
    output: Address,
    *,
    ops: Any,
    overwrite: bool,
    other_inputs: Iterable[Path] = (),
    progress: Progress | None = None,
) -> Written:
    """Run a graph on files, and replace the output only by a complete new one."""
    with writing(formats.output_for(output), overwrite) as started:
        # The inputs are closed before the output takes its place, which may be theirs.
        arrays = _fill(started, make_graph, inputs, other_inputs, ops, progress)
        started.commit()
    return Written(arrays, started.notes)


def _fill(
    started: Writing,
    make_graph: GraphMaker,
    inputs: Mapping[str, Address],
    other_inputs: Iterable[Path],
    ops: Any,
    progress: Progress | None,
) -> list[tuple[str, Dtype, tuple[int, ...]]]:
    output = started.output
    with contextlib.ExitStack() as resources:
        opened = {name: formats.read(address, resources, started.scratch) for name, address in inputs.items()}
        started.check_nothing_is_lost([*(source.path for source in opened.values()), *other_inputs])
        job = plan_job(*make_graph(opened, output))
        if job.plan.checked.output_bytes >= 2**63:
            raise MemoryError(f"the results would take {job.plan.checked.output_bytes} bytes")
        with output.address.errors():
            if len(job.products) > 1 and not output.holds_several:
                raise ValueError(f"{job.plan.graph.name} gives {', '.join(job.products)}; write a .npz or a .zarr")
            targets = output.create(job.products, started.new, started.scratch)
        unwritten = _compute(job, targets, started.scratch, ops, progress)
        with output.address.errors():
            for name in targets.keys() & unwritten.keys():
                copy_array(unwritten.pop(name).cells_as(targets[name].encoding), targets[name].array)
            output.finish(unwritten, started.new)
    return [
        (output.name_of(name, len(job.products)), product.result.dtype, output.stored_shape(product.shape))
        for name, product in job.products.items()
    ]


def _compute(
    job: Job, targets: Mapping[str, Target], scratch: Scratch, ops: Any, progress: Progress | None
) -> dict[str, Image]:
    """Run a job, and return the results that did not go straight into their targets."""
    specs, arrays, streamed, done = job.plan.checked.outputs, {}, set(), 0
    for name, (array, encoding) in targets.items():
        result = job.products[name].result
        if len(result.tensors) == 1:
            arrays[result.tensors[0]] = result.target(array, encoding)
            streamed.add(name)
    arrays |= {
        name: scratch.array(TensorSpec(spec.shape, spec.dtype)) for name, spec in specs.items() if name not in arrays
    }

    def counting(array: Any) -> LazyArray:
        def write(box: Slices, cells: Cells) -> None:
            nonlocal done
            write_box(array, box, cells)
            done += math.prod(cells.shape) * cells.dtype.itemsize
            if progress:
                progress(done, job.plan.checked.output_bytes)

        return LazyArray(array.shape, array.dtype, chunk_shape(array), write=write)

    compute(job.plan, ops, {name: counting(array) for name, array in arrays.items()})
    return {name: job.image_of(name, arrays) for name in job.products if name not in streamed}
