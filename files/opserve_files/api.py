"""This module has the package's two public functions."""

import logging
import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

import opserve_kernels
from opserve_core.arrays.plain_values import to_numpy
from opserve_core.arrays.stored import is_stored
from opserve_core.devices import Device
from opserve_core.graph import Graph
from opserve_core.graph.pipelines import Ref
from opserve_core.images.image import Image
from opserve_core.images.labelled import image_in_memory, is_data_array
from opserve_core.images.lazy import LazyArray

from .addresses import Address, PathText
from .description import Source
from .errors import FileError
from .folders import Folder, is_folder_of_files
from .formats.base import Format
from .graphs import with_nodata, with_shared_axes
from .pyramids import make_pyramid
from .running import Written, run_on_files

_log = logging.getLogger(__package__)


def _addresses(input: PathText, output: PathText) -> tuple[Address, Address]:
    return Address("input", os.fspath(input)), Address("output", os.fspath(output), may_pick=False)


def _report(written: Written) -> None:
    for note in written.notes:
        _log.warning("%s", note)


def _source_of(name: str, array: Any) -> Source:
    if is_data_array(array):
        return Source(image_in_memory(array, name))
    return Source(Image(array if isinstance(array, np.ndarray) or is_stored(array) else to_numpy(array, name)))


def apply(
    function: Callable[[Any, Ref], Ref],
    input: PathText,
    output: PathText,
    *,
    ops: Any = opserve_kernels,
    overwrite: bool = False,
    nodata: Any = None,
    data_format: str | None = None,
    axes: Any = None,
    device: Device = None,
) -> None:
    """Run a pipeline on a file of any size, or on each file of a folder, and write its result.

    Args:
        function: It is given a pipeline and the file's `Ref`, and returns the `Ref` to write.
        input: A file, FILE:NAME, GROUP.zarr/NAME or a folder.
        output: A file, GROUP.zarr/NAME or a folder. An old one is replaced only by a complete new one.
        ops: A `Client`, to have a service do the work.
        overwrite: Replace the output even if an input, or other data, is lost.
        nodata: Cells that store this value are holes, beside the file's own. With "none", there are no holes.
        data_format: What the axes are, for the steps that do not say. By default, the file's names decide.
        axes: The axes that windows move along, by place or by name, for the steps that do not say.
        device: Where the steps run.

    Raises:
        ArgumentError: A file cannot be read or written, or a step is wrong. A folder's other files are done first.
    """
    steps = ops.pipeline(device=device)
    file = steps.input(LazyArray((), "float32"))  # It stands for whichever file is being read.
    graph = with_shared_axes(steps._graph_of(function(steps, file)), data_format, axes)
    read = {name for step in graph.steps for name in step.inputs.values()}
    others = {name: _source_of(name, array) for name, array in steps._arrays.items() if name in read - {file.name}}

    def make_graph(opened: Mapping[str, Source], _: Format) -> tuple[Graph, Mapping[str, Source]]:
        return graph, {file.name: with_nodata(opened[file.name], nodata), **others}

    def run(source: Address, target: Address) -> Written:
        return run_on_files(make_graph, {file.name: source}, target, ops=ops, overwrite=overwrite)

    source, target = _addresses(input, output)
    if not is_folder_of_files(source):
        _report(run(source, target))
        return
    failures = []
    for outcome in Folder.of(source, target).run(run):
        if isinstance(outcome, FileError):
            failures.append(str(outcome))
        else:
            _report(outcome)
    if failures:
        raise FileError(f"{len(failures)} of the folder's files failed:\n" + "\n".join(failures), "input")


def pyramid(
    input: PathText,
    output: PathText,
    *,
    method: str | None = None,
    levels: int | None = None,
    ops: Any = opserve_kernels,
    overwrite: bool = False,
    nodata: Any = None,
    data_format: str | None = None,
    device: Device = None,
) -> None:
    """Make an OME-Zarr pyramid of an image of any size, or add labels to one as IMAGE.zarr/labels/NAME.

    Args:
        method: "mean", "mode", "median", "max" or "min". By default it is the mode for labels, and else the mean.
        levels: How many there are, with the input itself. By default they go on until one chunk holds a level.

    The other arguments are as for `apply`.
    """
    options = {"nodata": nodata, "data_format": data_format, "device": device}
    _report(
        make_pyramid(*_addresses(input, output), method=method, count=levels, ops=ops, overwrite=overwrite, **options)
    )
