"""This module has the forward operators on Dask arrays. Each chunk is one piece. It needs the extra "dask"."""

import bisect
import functools
import importlib
import itertools
import math
import os
import pickle
from collections.abc import Mapping, Sequence
from operator import getitem
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

import dask.array
import numpy as np
from dask.array.chunk import getitem as copy_if_small
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from numpy.typing import NDArray

from opserve_core.arrays.plain_values import check_is_plain, to_numpy
from opserve_core.arrays.stored import spec_of
from opserve_core.errors import error_context
from opserve_core.geometry.boxes import Box, shape_of, slices_of
from opserve_core.graph import Graph
from opserve_core.images.data_arrays import LabelledGraph, has_data_array
from opserve_core.images.labelled import is_data_array
from opserve_core.operators import Call, Operator, Operators
from opserve_core.operators.functions import as_tuple, one_or_tuple
from opserve_core.pieces.pieces import Arrays, Assembler, Piece
from opserve_core.pieces.sizing import halvings
from opserve_core.pieces.splitters.base import Splitter
from opserve_core.pieces.splitters.unpooling import UnpoolSplitter

from ._arguments import plain_graph, refuse_targets
from ._arrays import as_source
from ._executor import splitter_of
from .client import AsyncClient, Client
from .errors import as_sdk_errors, invalid

__all__ = ["lazy"]

Lazy: TypeAlias = Any  # This is a Dask array.
_Edges: TypeAlias = Sequence[Sequence[int]]  # Each axis has 0, the start of each further chunk, and its length.


class _Part(NamedTuple):
    """A part is the share that one of the input's chunks has in a box."""

    chunk: tuple[int, ...]
    within_chunk: Box
    within_box: Box


def _edges_of(array: Lazy) -> _Edges:
    return [[0, *itertools.accumulate(chunks)] for chunks in array.chunks]


def _parts_of(box: Box, edges: _Edges) -> list[_Part]:
    def along(cells: range, starts: Sequence[int]) -> list[tuple[int, range, range]]:
        shares = []
        for chunk in range(bisect.bisect_right(starts, cells.start) - 1, bisect.bisect_left(starts, cells.stop)):
            start, stop = max(cells.start, starts[chunk]), min(cells.stop, starts[chunk + 1])
            within_chunk = range(start - starts[chunk], stop - starts[chunk])
            shares.append((chunk, within_chunk, range(start - cells.start, stop - cells.start)))
        return shares

    return [_Part(*zip(*shares, strict=True)) for shares in itertools.product(*map(along, box, edges))]


def _joined(name: str, box: Box, dtype: Any, places: Sequence[Box], parts: Sequence[Any]) -> NDArray[Any]:
    parts = [to_numpy(part, name) for part in parts]
    if len(parts) == 1:
        return np.asarray(parts[0], dtype)
    joined = np.empty(shape_of(box), dtype)
    for place, part in zip(places, parts, strict=True):
        joined[slices_of(place)] = part
    return joined


@functools.cache
def _unpickled_ops(pickled: bytes, *environment: str | None) -> "_Ops":
    """Return one for each process, so that its tasks share connections. `environment` is only part of the key."""
    ops = pickle.loads(pickled)
    return _Ops(importlib.import_module(ops) if isinstance(ops, str) else ops)


def _ops_from(pickled: bytes) -> "_Ops":
    return _unpickled_ops(pickled, os.environ.get("OPSERVE_URL"), os.environ.get("OPSERVE_API_KEY"))


class _Ops:
    """This holds what the tasks call, and takes it to other workers: a client by its options, a module by its name."""

    def __init__(self, ops: Any) -> None:
        self._ops = ops

    def __reduce__(self) -> tuple[Any, ...]:
        if isinstance(self._ops, ModuleType | Client):
            return _ops_from, (pickle.dumps(getattr(self._ops, "__name__", self._ops)),)
        return _Ops, (self._ops,)

    def run(self, call: Graph, arrays: Arrays) -> Arrays:
        [step] = call.steps
        results = getattr(self._ops, step.operator.function_name)(**arrays, **step.options, device=call.device)
        return dict(zip(call.outputs, as_tuple(results), strict=True))


class _ChunkTask(NamedTuple):
    """This task computes one chunk of each result."""

    ops: _Ops
    pieces: Sequence[Piece]
    reads: Sequence[tuple[str, Box, Any, Sequence[Box]]]  # Each has a name, a box, a dtype and its parts' places.

    def run(self, parts_of_reads: Sequence[Sequence[Any]]) -> dict[str, NDArray[Any]]:
        with as_sdk_errors(), error_context(self.pieces[0].graph.name):
            boxes = {
                (name, box): _joined(name, box, dtype, places, parts)
                for (name, box, dtype, places), parts in zip(self.reads, parts_of_reads, strict=True)
            }
        assembler = Assembler()
        for piece in self.pieces:
            arrays = piece.inputs(lambda name, box: boxes[name, box])
            chunk = assembler.add(piece, self.ops.run(piece.graph, arrays))
        return chunk


def _output_edges(splitter: Splitter, input: Lazy) -> _Edges:
    cuts: list[Sequence[int]] = [edges[1:-1] for edges in _edges_of(input)]
    if not isinstance(splitter, UnpoolSplitter):
        cuts = [splitter.cuts_over(axis, along) for axis, along in enumerate(cuts)]
    elif splitter.options.get("kernel_size") is None:  # An index may then point anywhere in its plane.
        cuts = list(splitter.data_format.with_spatial(cuts, [[]] * splitter.problem.rank))
    else:
        # Unpooling's chunks are runs of the output, as many of them as the input has chunks.
        most_cells = math.prod(splitter.shape) / input.npartitions
        shapes = [cut.lengths for cut in halvings(splitter, input)]
        lengths = next((shape for shape in shapes if math.prod(shape) <= most_cells), shapes[-1])
        cuts = [range(0, whole, max(1, length)) for whole, length in zip(splitter.shape, lengths, strict=True)]
    return [
        [0, *sorted({cut for cut in along if 0 < cut < length}), length]
        for along, length in zip(cuts, splitter.shape, strict=True)
    ]


def _lazy_results(ops: _Ops, splitter: Splitter, inputs: Mapping[str, Lazy]) -> Any:
    call, outputs = splitter.graph, splitter.checked.outputs
    prefix = f"{call.steps[0].operator.function_name}-{tokenize(ops, repr(call), inputs)}"
    input_edges = {name: _edges_of(array) for name, array in inputs.items()}
    ranges = [list(itertools.starmap(range, itertools.pairwise(at))) for at in _output_edges(splitter, inputs["input"])]
    tasks: dict[Any, Any] = {}

    def key_of(name: str, part: _Part) -> tuple[Any, ...]:
        """Return the key of a part. It is cut where its chunk lies, so that only the part travels to other workers."""
        chunk = inputs[name].name, *part.chunk
        if shape_of(part.within_chunk) == tuple(inputs[name].chunks[axis][at] for axis, at in enumerate(part.chunk)):
            return chunk
        tasks[key := (f"part-{prefix}", len(tasks))] = copy_if_small, chunk, slices_of(part.within_chunk)
        return key

    places = list(np.ndindex(*map(len, ranges)))
    for place, box in zip(places, itertools.product(*ranges), strict=True):
        pieces, reads, keys = splitter.pieces_of(box), [], []
        for name, boxes in pieces[0].reads.items():
            for read in boxes:
                parts = _parts_of(read, input_edges[name])
                reads.append((name, read, spec_of(inputs[name]).dtype, [part.within_box for part in parts]))
                keys.append([key_of(name, part) for part in parts])
        tasks[prefix, *place] = functools.partial(_ChunkTask.run, _ChunkTask(ops, pieces, reads)), keys
    graph = HighLevelGraph.from_collections(prefix, tasks, dependencies=list(inputs.values()))

    def result(name: str) -> Lazy:
        spec, layer = outputs[name], f"{name}-{prefix}"
        picks = {(layer, *place): (getitem, (prefix, *place), name) for place in places}
        layers = HighLevelGraph({**graph.layers, layer: picks}, {**graph.dependencies, layer: {prefix}})
        # A convolution may have several outputs for each channel.
        chunks = [
            tuple(len(cells) * length // max(1, whole) for cells in along)
            for along, length, whole in zip(ranges, spec.shape, splitter.shape, strict=True)
        ]
        return dask.array.Array(layers, layer, chunks, meta=np.empty((0,) * len(chunks), spec.dtype))

    return one_or_tuple(list(map(result, outputs)))


def _as_lazy(value: Any, operator: str, field: str) -> Lazy:
    """Return a Dask array. What has a dtype stays unread, and its chunks are checked as they are computed."""
    if isinstance(value, list | tuple) and any(isinstance(entry, dask.array.Array) for entry in value):
        return dask.array.stack([_as_lazy(entry, operator, field) for entry in value])
    if not isinstance(getattr(value, "dtype", None), np.dtype):
        value = as_source(value, operator, field)
    with as_sdk_errors(), error_context(operator):
        check_is_plain(value, field)
    return dask.array.asarray(value)


def lazy(ops: Any) -> Operators[Lazy, tuple[Lazy, Lazy], tuple[Lazy, Lazy, Lazy]]:
    """Return operators that take arrays of any chunking, and give Dask arrays.

    Each chunk is computed by `ops`: the `opserve_kernels` module, on the worker itself, or a `Client`.
    """
    if isinstance(ops, AsyncClient):
        raise invalid("lazy takes a Client or the opserve_kernels module; Dask's tasks cannot await", "ops")

    def submit(operator: Operator, call: Call) -> Any:
        if operator.family.is_gradient:
            raise invalid(f"{operator.name}: gradients are not lazy; call it on ops itself", None)
        refuse_targets(operator, call, "a lazy call")
        graph, given = Graph.of_call(operator, call), call.tensors()
        if not has_data_array(given):
            return run(operator, graph, given)
        # An array of xarray's that is not yet chunked stays unread too.
        given = {
            name: each.chunk("auto") if is_data_array(each) and not each.chunks else each
            for name, each in given.items()
        }
        with as_sdk_errors():
            labelled = LabelledGraph(graph, given, {}, lambda value, name: _as_lazy(value, operator.name, name))
        if not labelled.graph.is_call:
            rule = "the result's type has no value for the input's holes; give a float output_dtype"
            raise invalid(f"{operator.name}: {rule}", "output_dtype")
        outputs = as_tuple(run(operator, labelled.graph, labelled.arrays))
        return one_or_tuple(list(labelled.results(dict(zip(graph.outputs, outputs, strict=True))).values()))

    def run(operator: Operator, graph: Graph, given: Mapping[str, Any]) -> Any:
        graph = plain_graph(graph)
        inputs = {name: _as_lazy(value, operator.name, name) for name, value in given.items()}
        for name, array in inputs.items():
            if math.isnan(array.size):
                raise invalid(f"{operator.name}: {name} has chunks of unknown size; call compute_chunk_sizes()", name)
        with as_sdk_errors():
            splitter = splitter_of(graph, inputs)
        return _lazy_results(_Ops(ops), splitter, inputs)

    return Operators(submit)
