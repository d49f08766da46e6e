"""What "equal" means for results."""

import ml_dtypes
import numpy as np

EPSILON = {"float64": 2.0**-52, "float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}


def assert_identical(got, want):
    """Bit for bit, except that any NaN equals any NaN."""
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    bits = f"u{want.itemsize}"
    with np.errstate(invalid="ignore"):
        differs = (got.view(bits) != want.view(bits)) & ~((got != got) & (want != want))
    assert not differs.any(), f"at {np.argwhere(differs)[0]}: got {got[differs][0]}, want {want[differs][0]}"


def assert_sums_close(got, exact, magnitude):
    """Within one rounding to the result's type, plus the error of float32 (or float64) sums.

    `exact` is the float64 answer, and `magnitude` the same sum over absolute values.
    """
    assert got.shape == exact.shape
    summing = EPSILON["float64" if got.dtype == np.float64 else "float32"]
    with np.errstate(invalid="ignore"):
        allowed = 0.51 * EPSILON[got.dtype.name] * np.abs(exact) + 16 * summing * magnitude
        allowed += 0.51 * float(ml_dtypes.finfo(got.dtype).smallest_subnormal)  # the same rounding, near zero
        wide = got.astype(np.float64)
        close = np.isfinite(exact) & (np.abs(wide - exact) <= allowed)
        differs = ~(close | (wide == exact) | (np.isnan(wide) & np.isnan(exact)))
    assert not differs.any(), f"at {np.argwhere(differs)[0]}: got {wide[differs][0]}, want {exact[differs][0]}"
