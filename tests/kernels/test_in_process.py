"""The public functions and plans."""

import subprocess
import sys

import numpy as np
import pytest

import opserve_kernels as ok
from harness import oracle
from tests.compare import assert_identical
from tests.kernels.strategies import LAYOUTS, laid_out

X = np.random.default_rng(0).standard_normal((2, 3, 8, 10), np.float32)
OUTPUT, INDICES = oracle.max_pool(X, [(2, 2, 1, 0, 0)] * 2)
WEIGHT = np.ones((3, 1, 3, 3), np.float32)


def unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


def as_field(array):
    records = np.zeros(array.shape, [("flag", "u1"), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


@pytest.mark.parametrize("form", [np.copy, unaligned, as_field, lambda x: x.astype(">f4"), np.asfortranarray])
def test_arrays_in_any_form(form):
    output, indices = ok.max_pool2d(form(X), 2, return_indices=True)
    assert_identical(output, OUTPUT)
    assert_identical(indices, INDICES)


def test_defaults_follow_pytorch():
    assert_identical(ok.max_pool2d(X, 2), OUTPUT)
    assert_identical(ok.max_pool2d(X[0], 2), OUTPUT[0])
    assert ok.max_pool1d([[1.0, 3.0, 2.0, 0.0]], 2).tolist() == [[3, 2]]
    assert ok.depthwise_conv2d(X, WEIGHT).shape == (2, 3, 6, 8)
    assert_identical(ok.max_unpool2d(OUTPUT, INDICES, 2), oracle.max_unpool(OUTPUT, INDICES, (8, 10)))


def test_outputs_keep_a_channels_last_layout():
    last = laid_out(X, "channels_last")
    results = [*ok.max_pool2d(last, 2, return_indices=True), ok.depthwise_conv2d(last, WEIGHT)]
    results.append(ok.max_unpool2d(*results[:2], 2))
    assert all(result.transpose(0, 2, 3, 1).flags.c_contiguous for result in results)
    assert ok.max_pool2d(last, 2, output_layout="row_major").flags.c_contiguous


@pytest.mark.parametrize("layout", LAYOUTS)
def test_writes_into_the_callers_arrays(layout):
    out, indices = laid_out(np.zeros_like(OUTPUT), layout), np.zeros(INDICES.shape, np.int32)
    results = ok.max_pool2d(X, 2, return_indices=True, out=out, indices=indices)
    assert results[0] is out and results[1] is indices
    assert_identical(out, OUTPUT)
    assert (indices == INDICES).all()


def test_backward_writes_into_a_tuple():
    want = ok.depthwise_conv2d_backward(X, X, WEIGHT, padding=1)
    out = tuple(laid_out(np.zeros_like(array), "gaps") for array in want)
    ok.depthwise_conv2d_backward(X, X, WEIGHT, padding=1, out=out)
    for got, expected in zip(out, want, strict=True):
        assert_identical(got, expected)
    with pytest.raises(ok.ArgumentError, match="one array for each"):
        ok.depthwise_conv2d_backward(X, X, WEIGHT, padding=1, out=out[0])


@pytest.mark.parametrize(
    ("out", "cause"),
    [
        (np.zeros((2, 3, 4, 4), np.float32), "shape"),
        (np.zeros(OUTPUT.shape), "dtype"),
        (OUTPUT.tolist(), "must be a NumPy, CuPy or DLPack array"),
        (unaligned(OUTPUT), "read-only"),
        (np.lib.stride_tricks.as_strided(np.zeros(200, np.float32), OUTPUT.shape, (0, 80, 20, 4)), "overlap"),
        (as_field(OUTPUT), "split elements"),
        (X[:, :, :4, :5], "overlaps input"),
    ],
)
def test_bad_outputs_are_refused_before_anything_is_written(out, cause):
    before = np.array(out)
    with pytest.raises(ValueError, match=f"maxpool2d: out .*{cause}"):
        ok.max_pool2d(X, 2, out=out)
    assert (np.array(out) == before).all()


def test_outputs_may_interleave_with_an_input_but_not_overlap_each_other():
    both = np.zeros((*X.shape, 2), np.float32)
    both[..., 0] = X
    assert_identical(ok.max_pool2d(both[..., 0], 1, out=both[..., 1]), X)
    out = np.zeros_like(OUTPUT)
    with pytest.raises(ValueError, match="indices overlaps output"):
        ok.max_pool2d(X, 2, return_indices=True, out=out, indices=out.view(np.int32))
    with pytest.raises(ValueError, match="return_indices"):
        ok.max_pool2d(X, 2, indices=np.zeros_like(INDICES))


def test_a_cached_call_does_not_let_true_pass_for_one():
    ok.max_pool2d(X, 1)
    with pytest.raises(ValueError, match="kernel_size"):
        ok.max_pool2d(X, True)


@pytest.mark.parametrize("device", [-1, "cpu", "CPU", "auto", None])
def test_names_of_the_cpu(device):
    assert_identical(ok.max_pool2d(X, 2, device=device), OUTPUT)


def test_a_missing_device_is_never_replaced_by_the_cpu():
    with pytest.raises(ok.NoSuchDeviceError, match="cpu"):
        ok.max_pool2d(X, 2, device=63)
    for name in ("gpu", -2, True, 1.5, "cuda:", "cuda:-1"):
        with pytest.raises(ok.ArgumentError, match="not a device name"):
            ok.max_pool2d(X, 2, device=name)


def test_a_plan_gives_shapes_and_runs_many_times_without_geometry(monkeypatch):
    plan = ok.max_pool2d.plan(ok.TensorSpec(X.shape, "float32"), 2, return_indices=True, device="cpu")
    assert {name: (spec.shape, spec.dtype) for name, spec in plan.outputs.items()} == {
        "output": (OUTPUT.shape, np.float32),
        "indices": (OUTPUT.shape, np.int64),
    }
    plan(X)
    monkeypatch.setattr("opserve_core.geometry.windows.Axis.__init__", None)
    out = np.empty_like(OUTPUT)
    for scale in (1, 2):
        assert_identical(plan(X * scale)[0], OUTPUT * scale)
        assert_identical(plan(X * scale, out=out)[0], OUTPUT * scale)


def test_a_plan_takes_example_arrays_and_strides():
    last = laid_out(X, "channels_last")
    assert ok.depthwise_conv2d.plan(last, weight=WEIGHT).inputs["input"].strides == (240, 1, 30, 3)
    assert_identical(ok.max_pool2d.plan(ok.TensorSpec(X.shape, X.dtype, (240, 1, 30, 3)), 2)(last), OUTPUT)


@pytest.mark.parametrize("others", [[X[:1]], [X.astype(float)], [laid_out(X, "gaps")], [X.tolist()], [X, X], []])
def test_a_plan_refuses_other_tensors(others):
    with pytest.raises(ValueError, match=r"maxpool2d: .*input"):
        ok.max_pool2d.plan(X, 2)(*others)


def test_importing_loads_no_compiler():
    script = "import sys, opserve_kernels; assert not {'llvmlite', 'cupy', 'torch', 'fastapi'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_repeated_call_sees_a_weight_that_was_changed_in_place(dtype):
    x, weight, bias = np.ones((1, 8, 30, 30), dtype), np.ones((8, 1, 5, 5), dtype), np.zeros(8, dtype)
    for value in (1, 2, np.inf, 3):
        weight[3, 0, 0, 0] = bias[3] = value
        output = ok.depthwise_conv2d(x, weight, bias, padding=2)
        assert output[0, 3, 9, 9] == 24 + 2 * value
        assert np.isnan(output[0, 3, 0, 0]) == (value == np.inf)


def test_a_repeated_call_is_still_checked():
    x = np.ones((1, 4, 4), np.float32)
    for _ in range(2):
        ok.max_pool2d(x, 1)
    for wrong in ({"kernel_size": True}, {"kernel_size": 1, "out": x}, {"kernel_size": 1, "device": "tpu"}):
        with pytest.raises(ok.ArgumentError):
            ok.max_pool2d(x, **wrong)


class Stored:
    """Like an array in a file: its values can change while its repr and its pickle do not."""

    def __init__(self, cells):
        self.cells = cells

    def __array__(self, dtype=None, copy=None):
        return self.cells

    def __reduce__(self):
        return Stored, (None,)


@pytest.mark.parametrize("form", [np.asarray, list, Stored])
def test_footprints_that_print_alike_share_no_plan(form):
    x = np.arange(1200, dtype="int16")[None]
    for place in (500, 600):
        assert ok.max_pool2d(x, x.shape, footprint=form(x == place)).item() == place


def test_nodata_that_prints_alike_shares_no_plan():
    x = np.array([0.1, 0.1 + 1e-12])
    assert [ok.max_pool1d(x, 2, nodata=np.array(value)).item() for value in x] == [x[1], x[0]]
