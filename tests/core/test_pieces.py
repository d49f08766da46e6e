"""However a call is cut, its pieces together are the whole call."""

import math

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from opserve_core.arrays.specs import TensorSpec
from opserve_core.arrays.stored import spec_of
from opserve_core.errors import ArgumentError
from opserve_core.graph import Graph, Step, check
from opserve_core.operators import OPERATORS
from opserve_core.pieces.sizing import PIECE_BYTES, choose, halvings
from opserve_core.pieces.splitters import splitter_for
from opserve_core.pieces.storage import Storage
from tests.drawn_calls import FAMILIES, Call, assert_same_results, calls, run_whole

MOST_PIECES = 40


def splitter_of(call):
    graph = Graph([Step("", call.operator, {role: role for role in call.tensors}, call.options)])
    return splitter_for(graph, check(graph, {name: spec_of(array) for name, array in call.tensors.items()}))


def run_in_pieces(call, splitter, lengths):
    storage, size = Storage(call.tensors, splitter.checked.outputs, {}), splitter.size(lengths)
    for piece in splitter.pieces(lengths, storage.read):
        arrays = piece.inputs(storage.read)
        results = run_whole(call._replace(tensors=arrays, options=piece.graph.steps[0].options))
        assert sum(array.nbytes for array in arrays.values()) <= size.input_bytes
        assert sum(array.nbytes for array in results.values()) <= size.output_bytes
        storage.write(piece, results)
    return storage.finish()


@pytest.mark.parametrize("family", FAMILIES)
@given(data=st.data())
def test_pieces_equal_the_whole(family, data):
    call = data.draw(calls(family))
    splitter = splitter_of(call)
    lengths = list(splitter.shape)
    for _ in range(data.draw(st.integers(1, 6))):
        if axes := splitter.cuttable_axes(lengths):
            axis = data.draw(st.sampled_from(axes))
            lengths[axis] = data.draw(st.integers(1, lengths[axis] - 1))
    assume(
        math.prod(math.ceil(whole / part) for whole, part in zip(splitter.shape, lengths, strict=True)) <= MOST_PIECES
    )
    assert_same_results(call, run_in_pieces(call, splitter, lengths))


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=10)
@given(data=st.data())
def test_every_halving_is_a_valid_cut(family, data):
    call = data.draw(calls(family))
    splitter = splitter_of(call)
    for cut in list(halvings(splitter, next(iter(call.tensors.values()))))[:5]:
        assert_same_results(call, run_in_pieces(call, splitter, cut.lengths))


def chosen(name, shape, dtype="float32", **options):
    spec = TensorSpec(shape, dtype)
    source = np.lib.stride_tricks.as_strided(np.zeros(1, dtype), spec.shape, spec.byte_strides)  # never read
    splitter = splitter_of(Call(OPERATORS[name], {"input": source}, options))
    cuts = list(halvings(splitter, source))
    return splitter, cuts[choose(cuts)]


def test_the_batch_and_channels_are_cut_before_planes():
    assert chosen("maxpool2d", (64, 3, 1024, 1024), kernel_size=2)[1].lengths[1:] == (3, 512, 512)
    assert chosen("maxpool2d", (4, 64, 1024, 1024), kernel_size=3)[1].lengths[::2] == (1, 341)


@pytest.mark.parametrize(
    ("shape", "output_size"),
    [((70_000_001,), 10**6), ((20_000_001,), 15 * 10**6), ((9001, 9001), 1000), ((401,) * 3, 100)],
)
def test_adaptive_windows_that_never_repeat_go_in_few_pieces(shape, output_size):
    splitter, cut = chosen(f"adaptive_avgpool{len(shape)}d", shape, output_size=output_size)
    assert cut.size.nbytes <= PIECE_BYTES
    assert math.prod(splitter.shape) / math.prod(cut.lengths) <= 32


def test_interleaved_colours_stay_together():
    _, cut = chosen("avgpool2d", (40000, 40000, 3), "uint8", kernel_size=5, stride=1, data_format="HWC")
    assert cut.lengths[2] == 3
    assert cut.size.nbytes <= PIECE_BYTES


@pytest.mark.parametrize("shape", [(1300, 1300, 1300), (40, 9000, 9000), (90000, 200, 200)])
def test_a_volumes_pieces_overlap_little(shape):
    _, cut = chosen("maxpool3d", shape, "uint16", kernel_size=9, stride=1, padding=4, return_indices=False)
    assert cut.size.nbytes <= PIECE_BYTES
    assert cut.size.input_bytes < 1.4 * cut.size.output_bytes


def test_a_bad_index_in_a_cut_plane_is_named_by_its_own_place():
    indices = np.arange(24).reshape(2, 3, 4)
    indices[1, 2, 1] = 48
    tensors = {"input": np.ones(indices.shape), "indices": indices}
    splitter = splitter_of(Call(OPERATORS["maxunpool2d"], tensors, {"kernel_size": 2}))
    pieces = splitter.pieces((1, 2, 8), Storage(tensors, {}, {}).read)
    with pytest.raises(ArgumentError, match=r"48 at indices\[1, 2, 1\] is outside its plane; use 0 to 47"):
        list(pieces)


def test_a_medians_work_follows_its_side_and_only_its_memory_is_sure():
    def size(side):
        return chosen("medianpool2d", (2000, 2000), "uint8", kernel_size=side, stride=1, padding="same")[0].whole_size

    assert size(201).work == 3 * size(67).work < 2000 * 2000 * 201**2
    assert size(201).least_work == 2 * 2000 * 2000 // 8
