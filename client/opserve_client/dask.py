"""The forward operators on Dask arrays. Needs the extra "dask"."""

import bisect
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from operator import getitem
from typing import Any, NamedTuple, TypeAlias

import dask.array
import numpy as np
from dask.array.chunk import getitem as copy_if_small
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from numpy.typing import NDArray

from opserve_core.arrays.plain_values import check_is_plain, to_numpy
from opserve_core.errors import ArgumentError
from opserve_core.geometry.boxes import Box, shape_of, slices_of
from opserve_core.operators import Call, Operator, Operators
from opserve_core.operators.functions import as_tuple
from opserve_core.pieces import splitter_for
from opserve_core.pieces.pieces import Assembler, Piece
from opserve_core.pieces.planes import PlaneSplitter
from opserve_core.pieces.sizing import halvings
from opserve_core.pieces.storage import spec_of
from opserve_core.pieces.windows import WindowSplitter

from ._arguments import plain_options, problem_of, refuse_targets
from ._arrays import as_source, refusing_for
from ._providers import Provider
from ._requests import one_or_tuple
from .client import AsyncClient
from .errors import invalid

__all__ = ["lazy"]

Lazy: TypeAlias = Any  # a Dask array
_Edges: TypeAlias = Sequence[Sequence[int]]  # for each axis: 0, where each further chunk starts, and the length


class _Part(NamedTuple):
    """The share of one of the input's chunks in a box."""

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


class _ChunkTask(NamedTuple):
    provider: Provider
    operator: Operator
    pieces: Sequence[Piece]
    reads: Sequence[tuple[str, Box, Any, Sequence[Box]]]  # an input's name, a box, its dtype, and its parts' places

    def run(self, parts_of_reads: Sequence[Sequence[Any]]) -> dict[str, NDArray[Any]]:
        with refusing_for(self.operator.name):
            boxes = {
                (name, box): _joined(name, box, dtype, places, parts)
                for (name, box, dtype, places), parts in zip(self.reads, parts_of_reads, strict=True)
            }
        assembler = Assembler()
        for piece in self.pieces:
            arrays = piece.inputs(lambda name, box: boxes[name, box])
            results = self.provider.function(self.operator)(**arrays, **piece.options)
            chunk = assembler.add(piece, dict(zip(piece.writes, as_tuple(results), strict=True)))
        return chunk


def _output_edges(splitter: PlaneSplitter, input: Lazy) -> _Edges:
    cuts: list[Sequence[int]] = [edges[1:-1] for edges in _edges_of(input)]
    if isinstance(splitter, WindowSplitter):
        cuts = [splitter.cuts_over(axis, along) for axis, along in enumerate(cuts)]
    elif splitter.options.get("kernel_size") is None:  # an index may then point anywhere in its plane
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


def _lazy_results(provider: Provider, operator: Operator, splitter: PlaneSplitter, inputs: Mapping[str, Lazy]) -> Any:
    prefix = f"{operator.function_name}-{tokenize(provider, operator.name, splitter.options, inputs)}"
    input_edges = {name: _edges_of(array) for name, array in inputs.items()}
    ranges = [list(itertools.starmap(range, itertools.pairwise(at))) for at in _output_edges(splitter, inputs["input"])]
    tasks: dict[Any, Any] = {}

    def key_of(name: str, part: _Part) -> tuple[Any, ...]:
        """Cut where the chunk lies, so that only the part travels to another worker."""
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
        tasks[prefix, *place] = functools.partial(_ChunkTask.run, _ChunkTask(provider, operator, pieces, reads)), keys
    graph = HighLevelGraph.from_collections(prefix, tasks, dependencies=list(inputs.values()))

    def result(name: str) -> Lazy:
        spec, layer = splitter.outputs[name], f"{name}-{prefix}"
        picks = {(layer, *place): (getitem, (prefix, *place), name) for place in places}
        layers = HighLevelGraph({**graph.layers, layer: picks}, {**graph.dependencies, layer: {prefix}})
        # A convolution may have several outputs for each channel.
        chunks = [
            tuple(len(cells) * length // max(1, whole) for cells in along)
            for along, length, whole in zip(ranges, spec.shape, splitter.shape, strict=True)
        ]
        return dask.array.Array(layers, layer, chunks, meta=np.empty((0,) * len(chunks), spec.dtype))

    return one_or_tuple(list(map(result, splitter.outputs)))


def _as_lazy(value: Any, operator: str, field: str) -> Lazy:
    """What has a dtype stays unread, and its chunks are checked as they are computed."""
    if isinstance(value, list | tuple) and any(isinstance(entry, dask.array.Array) for entry in value):
        return dask.array.stack([_as_lazy(entry, operator, field) for entry in value])
    if not isinstance(getattr(value, "dtype", None), np.dtype):
        value = as_source(value, operator, field)
    with refusing_for(operator):
        check_is_plain(value, field)
    return dask.array.asarray(value)


def lazy(ops: Any) -> Operators[Lazy, tuple[Lazy, Lazy], tuple[Lazy, Lazy, Lazy]]:
    """Operators that take arrays of any chunking, and give Dask arrays.

    Each chunk is computed by `ops`: the `opserve_kernels` module, on the worker itself, or a `Client`.
    """
    if isinstance(ops, AsyncClient):
        raise invalid("lazy takes a Client or the opserve_kernels module; Dask's tasks cannot await", "ops")
    provider = Provider(ops)

    def submit(operator: Operator, call: Call) -> Any:
        if operator.family.is_gradient:
            raise invalid(f"{operator.name}: gradients are not lazy; call it on ops itself", None)
        refuse_targets(operator, call, "a lazy call")
        options = plain_options(operator, call)
        inputs = {name: _as_lazy(value, operator.name, name) for name, value in call.tensors().items()}
        for name, array in inputs.items():
            if math.isnan(array.size):
                raise invalid(f"{operator.name}: {name} has chunks of unknown size; call compute_chunk_sizes()", name)
        try:
            problem = problem_of(operator, options, inputs)
        except ArgumentError as error:
            raise invalid(str(error), error.field) from None
        return _lazy_results(provider, operator, splitter_for(problem, options), inputs)

    return Operators(submit)
