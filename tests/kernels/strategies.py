"""Windows, tensors and memory layouts, biased towards ties, special values and tile edges."""

import dataclasses
from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st

from opserve_kernels import TensorSpec
from opserve_kernels.tensors import ALL_DTYPES, FLOAT_DTYPES

LAYOUTS = ["row_major", "channels_last", "gaps", "crop", "reversed", "fortran"]
EDGES = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 35, 64, 67]

dtypes = st.sampled_from([np.dtype("float32"), *ALL_DTYPES])
float_dtypes = st.sampled_from([np.dtype("float32"), *FLOAT_DTYPES])
index_dtypes = st.sampled_from(["int64", "int32"])
layouts = st.sampled_from(["row_major", "channels_last", *LAYOUTS])
output_layouts = st.sampled_from([None, None, None, "row_major", "channels_last", "gaps", "reversed"])
generators = st.integers(0, 2**32).map(np.random.default_rng)


class Case(NamedTuple):
    shape: tuple
    window: list  # as the oracle takes it

    @property
    def rank(self):
        return len(self.window)

    @property
    def kernel(self):
        return [axis[0] for axis in self.window]

    @property
    def arguments(self):
        _, stride, dilation, before, after = zip(*self.window, strict=True)
        return {"stride": stride, "padding": list(zip(before, after, strict=True)), "dilation": dilation}


@st.composite
def cases(draw, pooling):
    rank = draw(st.sampled_from([2, 2, 1, 3]))
    long_axis = draw(st.sampled_from([rank + 1, rank + 1, rank, 1]))  # one axis crosses tile edges
    shape, window = [draw(st.sampled_from([1, 2])), draw(st.integers(1, 3))], []
    if long_axis == 1:
        shape[1] = draw(st.sampled_from(EDGES[:14]))
    for axis in range(2, rank + 2):
        kernel = draw(st.sampled_from([3, 2, 1] if rank == 3 else [3, 2, 3, 1, 4, 5]))
        stride, dilation = draw(st.sampled_from([1, 2, 1, 2, 3, 5])), draw(st.sampled_from([1, 1, 1, 2, 3]))
        extent = dilation * (kernel - 1) + 1
        before, after = (draw(st.integers(0, extent - 1 if pooling else extent + 1)) for _ in range(2))
        out = draw(st.sampled_from(EDGES) if axis == long_axis else st.integers(1, 6 - rank))
        size = (out - 1) * stride + extent - before - after + draw(st.integers(0, stride - 1))
        shape.append(max(dilation if pooling else 1, size))
        window.append((kernel, stride, dilation, before, after))
    return Case(tuple(shape), window)


def awkward_values(rng, shape, dtype):
    """Few distinct values, so that ties are common, with the type's extremes mixed in."""
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        palette = np.array([low, low, low + 1, 0, 1, high - 1, high], dtype)
    else:
        subnormals = np.array([1, 2], f"u{dtype.itemsize}").view(dtype)
        palette = np.array([-np.inf, -0.0, 0.0, *subnormals, -1.5, 2.0, np.inf, np.nan, -np.nan], dtype)
    return rng.choice(rng.choice(palette, rng.choice([1, 2, 4, 20])), shape)


def ordinary_values(rng, shape, dtype):
    values = rng.standard_normal(shape)
    return (np.abs(values) * 20 if np.dtype(dtype).kind in "iu" else values).astype(dtype)


def laid_out(array, layout):
    """The same values in other memory. Gaps hold the largest value, which wins if it is ever read."""
    filler = np.iinfo(array.dtype).max if array.dtype.kind in "iu" else np.nan
    if layout == "channels_last" and array.ndim > 1:
        return np.moveaxis(np.ascontiguousarray(np.moveaxis(array, 1, -1)), -1, 1)
    if layout == "fortran":
        return np.asfortranarray(array)
    if layout == "reversed":
        return np.flip(np.flip(array).copy())
    if layout == "gaps":
        view = np.full((*array.shape[:-1], array.shape[-1] * 2), filler, array.dtype)[..., ::2]
    elif layout == "crop":
        view = np.full([length + 1 for length in array.shape], filler, array.dtype)[(slice(1, None),) * array.ndim]
    else:
        return np.ascontiguousarray(array)
    view[...] = array
    return view


def with_outputs(problem, layout):
    """The problem, writing into arrays of `layout` that start out dirty, and those arrays."""
    if layout is None:
        return problem, None
    arrays = {name: laid_out(np.full(s.shape, 77, s.dtype), layout) for name, s in problem.outputs.items()}
    return dataclasses.replace(problem, outputs={name: TensorSpec.of(a) for name, a in arrays.items()}), arrays
