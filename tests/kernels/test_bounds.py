"""No valid call has a kernel of unbounded size, or work that its cost leaves out. Nothing here is compiled or timed."""

import re

import pytest

from harness.drawn_calls import drawn_calls, emitted_lines
from opserve_kernels import TensorSpec
from opserve_kernels.cpu.backend import CpuBackend
from opserve_kernels.cpu.jit.compiler import kernel_text
from opserve_kernels.lowering.axes import prepare
from tests import problems

MOST_LINES = 17_000  # Such a kernel takes a little over a second to compile.
RULES = pytest.mark.parametrize("rule", [problems.median_pool, problems.mode_pool], ids=["median", "mode"])


def program_of(rule, dtype, shape, *window, **options):
    return CpuBackend().prepare(rule(len(shape), TensorSpec((1, 1, *shape), dtype), *window, **options))


def test_drawn_calls_emit_little_code():
    for description, problem in drawn_calls(25, seed=0):
        assert sum(map(emitted_lines, set(prepare(problem, CpuBackend()).variants))) <= MOST_LINES, description


@RULES
@pytest.mark.parametrize("options", [{"padding": 5}, {"nodata": 0}], ids=["padding", "nodata"])
def test_the_largest_networks_emit_little_code(rule, options):
    (variant,) = program_of(rule, "int16", (512, 512), 11, 1, **options).variants
    assert emitted_lines(variant) <= MOST_LINES


@RULES
@pytest.mark.parametrize(("dtype", "kernel"), [("uint16", 11), ("uint8", 8)])
def test_large_blocks_do_not_unroll_their_strided_reads(rule, dtype, kernel):
    """LLVM takes tens of seconds for a hundred loads that each span several vectors."""
    (variant,) = program_of(rule, dtype, (512, 512), kernel).variants
    loaded_bits = [int(lanes) * int(bits) for lanes, bits in re.findall(r"load <(\d+) x i(\d+)>", kernel_text(variant))]
    assert 0 < sum(bits > 512 for bits in loaded_bits) <= 4


@pytest.mark.parametrize("side", [6, 7, 8])
def test_blocks_with_gaps_do_not_unroll_a_read_for_every_cell(side):
    """A sweep has more branches than a network, and takes a second to compile half as many lines."""
    (variant,) = program_of(problems.max_pool, "float32", (1024, 1024), side, nodata=0).variants
    assert emitted_lines(variant) <= MOST_LINES // 3


@pytest.mark.parametrize(("rule", "dtype"), [(problems.median_pool, "float32"), (problems.mode_pool, "uint16")])
@pytest.mark.parametrize("shape", [(6000, 6000), (10**9,), (10**7, 1), (600, 600, 600)])
def test_a_whole_plane_is_neither_copied_nor_sorted(rule, dtype, shape):
    program = program_of(rule, dtype, shape, shape)
    assert program.variants and program.scratch_bytes <= 1 << 20


def test_the_mode_of_a_whole_picture_of_wide_labels_is_compiled():
    program = program_of(problems.mode_pool, "int32", (6000, 6000), 6000)
    assert program.variants and program.scratch_bytes <= 32 * 6000**2


@RULES
def test_a_long_window_of_bytes_takes_memory_in_proportion(rule):
    assert program_of(rule, "uint8", (2 * 10**6,), 10**6, 1).scratch_bytes <= 32 * 2 * 10**6


@RULES
@pytest.mark.parametrize(("shape", "kernel"), [((200_000,), 100_001), ((2048, 2048), 301)])
def test_a_search_that_could_be_long_has_an_index(rule, shape, kernel):
    (blueprint,) = program_of(rule, "int32", shape, kernel, 1).variants
    assert blueprint.variant.index_levels
