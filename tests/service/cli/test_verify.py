import ml_dtypes
import numpy as np
import pytest

POOL = "verify maxpool2d --input x.npy -k 2 -p 1"
CONV = "verify depthwise_conv1d --input x.npy --weight w.npy --output y.npy"


def test_the_first_wrong_element_is_shown_with_its_window(opserve):
    np.save("x", np.array([[[1, 7, 7], [4, 5, 6], [3, 2, 0]]], np.int8))
    np.save("i", np.array([[[0, 2], [3, 4]]], np.int32))
    assert opserve(f"{POOL} --indices i.npy")[:2] == (
        1,
        """\
indices: 2 of 4 elements are wrong. The first:
  indices[0, 0, 1] is 2; it must be 1
  Its window in input[0]:
           1     2
    -1:  pad   pad
     0:   [7]    7
  The winner is input[0, 0, 1] = 7, at index 1 of its plane.
""",
    )


@pytest.mark.parametrize(
    ("line", "shape", "explained"),
    [
        ("avgpool1d --input x.npy -k 3 -p 1 --output", 2, ["pad   1.0   2.0", "sum is divided by 3."]),
        ("adaptive_avgpool1d --input x.npy --output-size 3 --output", 3, ["1.0   2.0", "divided by 2."]),
        ("minpool1d --input x.npy -k 2 --output", 2, ["The winner is input[0] = 1.0"]),
        (
            "avgpool1d_backward --grad-output x.npy --input-shape [5] -k 2 -s 1 --grad-input",
            5,
            ["(grad_output[0] = 1.0) / 2"],
        ),
        ("depthwise_conv1d --input x.npy --weight w.npy -p 1 --padding-mode circular --output", 4, ["8.0 * 1.0"]),
        (
            "adaptive_maxpool2d --input hwc.npy --data-format HWC --output-size 1 --output",
            (1, 1, 2),
            ["input[:, :, 0]", "input[1, 0, 0] = 4.0"],
        ),
    ],
)
def test_each_family_is_explained(opserve, line, shape, explained):
    np.save("x", np.float32([1, 2, 4, 8]))
    np.save("hwc", np.float32([1, 2, 4, 8]).reshape(2, 1, 2))
    np.save("w", np.ones((1, 1, 3), np.float32))
    np.save("y", np.zeros(shape, np.float32))
    status, out, _ = opserve(f"verify {line} y.npy")
    assert status == 1
    assert all(text in out for text in explained), out


@pytest.mark.parametrize(("right", "yours", "status"), [(np.nan, -np.nan, 0), (-0.0, 0.0, 1), (1e-45, 0, 1)])
def test_pooling_is_compared_bit_for_bit_but_for_nan(opserve, right, yours, status):
    np.save("x", np.float32([[[right]]]))
    np.save("y", np.float32([[[yours]]]))
    assert opserve(f"{POOL} --output y.npy").status == status


def test_a_wrong_shape_or_dtype_is_a_wrong_answer(opserve):
    np.save("x", np.zeros((1, 1, 1), np.float32))
    np.save("y", np.zeros((1, 1, 1)))
    np.save("i", np.zeros(1, int))
    status, out, _ = opserve(f"{POOL} --output y.npy --indices i.npy")
    assert status == 1
    assert "output: wrong dtype float64; it must be float32" in out
    assert "indices: wrong shape [1]; it must be [1, 1, 1]" in out


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, ml_dtypes.bfloat16])
def test_any_order_of_summing_passes_and_a_dropped_tap_does_not(opserve, dtype):
    random = np.random.default_rng(0)
    x, weight = random.normal(size=(1, 500)).astype(dtype), random.normal(size=(1, 1, 49)).astype(dtype)
    np.save("x", x)
    np.save("w", weight)

    def save_sum(taps, kind):
        total = np.zeros((1, 452), kind)
        for tap in taps:
            total += x[:, tap : tap + 452].astype(kind) * weight[0, 0, tap].astype(kind)
        np.save("y", total.astype(dtype))

    wide = np.float64 if dtype is np.float64 else np.float32
    for taps, status in ((range(49), 0), (range(48, -1, -1), 0), (range(48), 1)):
        save_sum(taps, wide)
        assert opserve(CONV).status == status
    save_sum(range(49), np.float16)
    assert opserve(CONV).status == 1
    assert opserve(f"{CONV} --tolerance 1e-2").status == 0


@pytest.mark.parametrize(("yours", "status"), [([np.inf, np.inf, np.nan], 0), ([np.inf, 1, np.nan], 1), ([1, 1, 1], 1)])
def test_sums_that_overflow_or_are_not_finite(opserve, yours, status):
    np.save("x", np.float16([[60000, np.inf, np.nan]]))
    np.save("w", np.float16([[[2]]]))
    np.save("y", np.float16([yours]))
    assert opserve(CONV).status == status


def test_an_input_gradient_is_shown_as_its_terms(opserve):
    np.save("x", np.zeros((1, 5)))
    np.save("w", np.float64([[[1, 2, 3]]]))
    np.save("g", np.float64([[10, 20]]))
    np.save("mine", np.float64([[10, 20, 30, 40, 60]]))
    flags = "--input x.npy --weight w.npy --grad-output g.npy -s 2 --grad-input mine.npy"
    out = opserve(f"verify depthwise_conv1d_backward {flags}").out
    assert "grad_input[0, 2] is 30.0; it must be 50.0" in out
    assert "(grad_output[0, 1] = 20.0) * (weight[0, 0, 0] = 1.0)" in out
    assert "(grad_output[0, 0] = 10.0) * (weight[0, 0, 2] = 3.0)" in out


def test_any_tie_may_win_if_asked(opserve):
    np.save("x", np.float32([7, 7, 1, 2]))
    np.save("i", np.array([1, 3]))
    line = "verify maxpool1d --input x.npy -k 2 --indices i.npy"
    assert [opserve(f"{line} --ties {ties}")[0] for ties in ("first", "any", "last")] == [1, 0, 2]
