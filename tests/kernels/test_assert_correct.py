"""The oracle for kernel authors, and arrays that come through DLPack."""

import re
import subprocess
import sys

import numpy as np
import pytest

import opserve_kernels as ok
from opserve_kernels.testing import assert_correct, hard_inputs

RNG = np.random.default_rng(0)
TIED = RNG.integers(-3, 0, (2, 3, 4, 4)).astype(np.float32)
X, WEIGHT = RNG.standard_normal((2, 3, 6, 6), np.float32), RNG.standard_normal((3, 1, 3, 3), np.float32)
PLANE_STARTS = 16 * np.arange(6).reshape(2, 3, 1, 1)


def complaint(*call, **arguments):
    with pytest.raises(AssertionError) as failure:
        assert_correct(*call, **arguments)
    return str(failure.value)


@pytest.mark.parametrize("name", ["max_pool2d", "min_pool2d"])
def test_other_indices_are_recognised(name):
    pool, call = getattr(ok, name), {"input": TIED, "kernel_size": 2}
    output, first = pool(TIED, 2, return_indices=True)
    last = 15 - pool(TIED[..., ::-1, ::-1], 2, return_indices=True)[1][..., ::-1, ::-1]
    assert_correct(name, {"output": output, "indices": first}, **call)
    for indices, says_last, says_onnx in (
        (last, True, False),
        (first + PLANE_STARTS, False, True),
        (last + PLANE_STARTS, True, True),
        (first + 1, False, False),
    ):
        text = complaint(name, {"indices": indices}, **call)
        assert ("the last cell" in text, "ONNX" in text) == (says_last, says_onnx)


def test_zero_padding_is_recognised():
    mine = ok.max_pool2d(np.pad(TIED, [(0, 0), (0, 0), (1, 1), (1, 1)]), 3, 1)
    call = {"kernel_size": 3, "stride": 1, "padding": 1}
    assert "padding that holds zeros" in complaint("maxpool2d", {"output": mine}, input=TIED, **call)
    last = {"input": TIED.transpose(0, 2, 3, 1), "data_format": "NHWC"}
    assert "padding that holds zeros" in complaint("maxpool2d", {"output": mine.transpose(0, 2, 3, 1)}, **last, **call)
    mine = ok.avg_pool2d(X, **call)
    assert "counted as zeros" in complaint("avgpool2d", {"output": mine}, input=X, count_include_pad=False, **call)
    mine, call = ok.depthwise_conv2d(X, WEIGHT, padding=1), {"padding": 1, "padding_mode": "reflect"}
    assert "holds zeros" in complaint("depthwise_conv2d", {"output": mine}, input=X, weight=WEIGHT, **call)


def test_a_flipped_kernel_is_recognised():
    flipped, call = WEIGHT[..., ::-1, ::-1], {"input": X, "weight": WEIGHT}
    mine = ok.depthwise_conv2d(X, flipped)
    assert "flipped" in complaint("depthwise_conv2d", {"output": mine}, **call)
    grad_input, grad_weight, _ = ok.depthwise_conv2d_backward(mine, X, flipped)
    results = {"grad_input": grad_input, "grad_weight": grad_weight[..., ::-1, ::-1]}
    assert complaint("depthwise_conv2d_backward", results, grad_output=mine, **call).count("a flipped kernel") == 2


def test_scipys_median_padding_and_footprint_are_recognised():
    x = np.float32([5, 1, 4, 2, 9]).reshape(1, 5, 1).repeat(2, 0).repeat(3, 2)
    text = complaint("medianpool1d", {"output": x[:, [2, 2]]}, input=x, kernel_size=4, stride=1, axes=1)
    assert "the upper of two middles" in text and "it is number 2, the lower of the two middles" in text
    call = {"input": X, "kernel_size": 3, "stride": 1, "padding": 1}
    mine = ok.median_pool2d(**call, padding_mode="symmetric")
    assert 'SciPy calls "reflect"' in complaint("medianpool2d", {"output": mine}, **call, padding_mode="reflect")
    mine = ok.max_pool2d(**call, footprint=np.tri(3))
    assert "mirrored footprint" in complaint("maxpool2d", {"output": mine}, **call, footprint=np.tri(3).T)


@pytest.mark.parametrize(
    ("name", "fields", "explained"),
    [
        ("avgpool1d", {}, ["pad -1 (-7) . pad", "divided by 3, and rounded"]),
        ("avgpool1d", {"count_include_pad": False}, ["divided by 1,"]),
        ("avgpool1d", {"footprint": None}, ["pad -1 (-7) -3 pad", "divided by 4,"]),
        ("avgpool1d", {"footprint": None, "padding_mode": "circular"}, ["-3 -1 (-7) -3 -1", "divided by 4,"]),
        ("maxpool1d", {"padding_mode": "zeros"}, ["0 -1 (-7) . 0", "a zero of the padding, whose index is -1"]),
        ("minpool1d", {"min_count": 2}, ["Counted cells: 1. That is below min_count, 2", "the index -1"]),
        ("modepool1d", {"padding_mode": "replicate"}, ["Counted cells: 3. The commonest value fills 2."]),
    ],
)
def test_cells_that_do_not_count_are_shown_as_such(name, fields, explained):
    call = {"input": np.int8([-1, -7, -3]), "kernel_size": 5, "padding": 1, "nodata": -7, "footprint": [1, 1, 1, 0, 1]}
    call |= {"count_include_pad": True} if name == "avgpool1d" else {}
    text = " ".join(complaint(name, {"output": np.int8([99])}, **call | fields).split())
    assert all(words in text for words in explained), text


@pytest.mark.parametrize("nodata", [-9999, 0.1, 0, 2, np.nan, -np.inf])
def test_a_mean_with_gaps_is_judged_by_its_counted_cells(nodata):
    x = np.float32([nodata, nodata, nodata, 5, 1, 3, -1, 1, 9999, -9998, -2, -2])
    call = {"input": x, "kernel_size": 2, "nodata": nodata}
    right = ok.avg_pool1d(**call)
    assert_correct("avgpool1d", {"output": right}, **call)
    wrong = [(0, np.nextafter(np.float32(nodata), np.float32(7)) if nodata == nodata else 0), (1, 5.0001), (5, -1.9999)]
    for at, value in wrong + [(at, nodata) for at in range(1, 6)]:
        mine = right.copy()
        mine[at] = value
        assert f"output[{at}] is" in complaint("avgpool1d", {"output": mine}, **call)


def test_integer_convolution_may_round_either_way_only_where_float32_can():
    def passes(cells, weight, result):
        call = {"input": np.uint8([[cells]]), "weight": np.float32([[weight]])}
        try:
            assert_correct("depthwise_conv1d", {"output": np.uint8([[[result]]])}, **call)
        except AssertionError as failure:
            assert "saturated to uint8" in str(failure)
            return False
        return True

    for cells, weight, right in [
        ([2, 3], [0.5, 0.5], [2]),
        ([10, 15], [0.1, 0.1], [2, 3]),
        ([10, 16], [0.1, 0.1], [3]),
        ([9, 1], [-0.3, 0.1], [0]),
    ]:
        assert [result for result in range(5) if passes(cells, weight, result)] == right


def test_the_tolerance_that_is_offered_is_just_enough():
    mine, call = ok.depthwise_conv2d(X, WEIGHT), {"input": X, "weight": WEIGHT}
    mine[0, 0, 0, 0] += 0.01
    mine[1, 2, 3, 0] += 0.25
    text = complaint("depthwise_conv2d", {"output": mine}, **call)
    assert "The worst error is 0.25, at output[1, 2, 3, 0]" in text
    offered = float(re.search(r"A tolerance of (\S+) would pass", text)[1])
    assert_correct("depthwise_conv2d", {"output": mine}, tolerance=offered, **call)
    complaint("depthwise_conv2d", {"output": mine}, tolerance=offered * 0.85, **call)
    mine[0, 0, 0, 0] = np.nan
    assert "No tolerance would pass" in complaint("depthwise_conv2d", {"output": mine}, **call)


@pytest.mark.parametrize("draw", ["random", "standard_normal"])
def test_a_long_sum_passes_one_term_at_a_time_but_not_without_a_term(draw):
    gradient = getattr(np.random.default_rng(0), draw)((8, 16, 56, 56), np.float32)
    gradient[0, 5, 0, 0] = 0.25
    call = {"grad_output": gradient, "input": gradient, "weight": np.ones((16, 1, 1, 1), np.float32)}
    sums = gradient.transpose(1, 0, 2, 3).reshape(16, -1).cumsum(1)[:, -1]
    assert_correct("depthwise_conv2d_backward", {"grad_bias": sums}, **call)
    sums[5] -= 0.25
    assert "grad_bias[5]" in complaint("depthwise_conv2d_backward", {"grad_bias": sums}, **call)


@pytest.mark.parametrize(
    ("name", "results", "arguments", "cause"),
    [
        ("maxpol2d", {"output": X}, {"kernel_size": 1}, "such as maxpool2d"),
        ("maxpool2d", {}, {"kernel_size": 1}, "any of output, indices"),
        ("maxpool2d", X, {"kernel_size": 1}, "results is a dict"),
        ("maxpool2d", {"output": X}, {"kernel": 1}, "no field 'kernel'"),
        ("maxpool2d", {"output": X}, {}, "kernel_size is required"),
        ("maxpool2d", {"output": X}, {"kernel_size": 1, "tolerance": 0.1}, "bit for bit"),
        ("avgpool2d", {"output": X}, {"kernel_size": 1, "tolerance": -1}, "not negative"),
    ],
)
def test_a_mistake_in_the_call_is_no_verdict(name, results, arguments, cause):
    with pytest.raises(ok.ArgumentError, match=cause):
        assert_correct(name, results, input=X, **arguments)


def test_the_oracle_compiles_nothing_even_for_a_large_call(tmp_path):
    """Its 70 million taps are more than `opserve run` leaves to NumPy."""
    script = """
import sys
sys.modules["llvmlite"] = None  # importing it now fails

import numpy as np
from opserve.cli import main
from opserve_kernels.testing import assert_correct, hard_inputs

np.save("x.npy", x := np.ones((300, 300), "uint8"))
np.save("y.npy", y := x[30:, 30:])
assert_correct("maxpool2d", {"output": y}, input=x, kernel_size=31, stride=1)
sys.argv[1:] = "verify maxpool2d --input x.npy -k 31 --stride 1 --output y.npy".split()
main()
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "output" in done.stdout


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_any_dlpack_array_is_read_and_written_where_it_lies():
    x, out = OnlyDlpack(X[:, :, ::-1]), np.zeros((2, 3, 4, 4), np.float32)
    ok.depthwise_conv2d(x, OnlyDlpack(WEIGHT), out=OnlyDlpack(out))
    assert_correct("depthwise_conv2d", {"output": OnlyDlpack(out)}, input=X[:, :, ::-1], weight=WEIGHT)
    assert_correct("maxpool2d", {"output": ok.max_pool2d.plan(x, 2)(x)}, input=x, kernel_size=2)


@pytest.mark.parametrize("name", ["max_pool2d", "min_pool2d"])
def test_any_tie_may_win_if_asked_but_only_a_tie_in_the_window(name):
    pool, call = getattr(ok, name), {"kernel_size": 2, "data_format": "HWC"}
    cases = hard_inputs(name, (4, 4, 3), **call)
    for x in cases.values():
        output, indices = (each[::-1, ::-1] for each in pool(x[::-1, ::-1], **call, return_indices=True))
        assert_correct(name, {"output": output, "indices": 15 - indices}, input=x, ties="any", **call)
        assert "12 of 12" in complaint(name, {"indices": indices}, input=x, ties="any", **call)  # of another window
    loser = {"indices": np.array([[name == "min_pool2d"]], np.int64)}
    assert "ties with it" in complaint(name, loser, input=np.float32([[1, 2], [1, 2]]), kernel_size=2, ties="any")
    with pytest.raises(ok.ArgumentError, match="first or any"):
        assert_correct(name, {"output": output}, input=x, ties="last", **call)


def test_hard_inputs_catch_the_usual_mistakes():
    def caught(pad, maximum):
        for name, x in hard_inputs("maxpool1d", (2, 32), kernel_size=2, padding=1).items():
            padded = np.pad(x, [(0, 0), (1, 1)], constant_values=pad)
            mine = maximum(padded[:, ::2], padded[:, 1::2])
            try:
                assert_correct("maxpool1d", {"output": mine}, input=x, kernel_size=2, padding=1)
            except AssertionError:
                yield name

    def first_wins(a, b):
        return np.where((b > a) | (b != b), b, a)

    assert not list(caught(-np.inf, first_wins))
    assert "negative" in caught(0, first_wins)
    assert list(caught(-3e38, first_wins)) == ["infinities", "all -inf"]
    assert {"NaN", "signed zeros"} <= set(caught(-np.inf, lambda a, b: np.where(a > b, a, b)))
    assert hard_inputs("adaptive_avgpool2d", (5, 7), "uint8", output_size=3)["limits"].max() == 255


def test_a_quantile_is_explained_by_its_rank():
    text = complaint("quantilepool1d", {"output": np.int8([9])}, input=np.int8([9, 1, 5, 3, 7]), kernel_size=5, q=0.9)
    assert "it must be 7" in text
    assert "it is number 4, which is 1 + floor(0.9 * 4)" in text
