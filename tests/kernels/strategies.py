"""Windows, tensors and memory layouts, biased towards ties, special values and tile edges."""

import dataclasses
from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st

from opserve_core.arrays.dtypes import ALL_DTYPES, FLOAT_DTYPES
from opserve_core.arrays.specs import reach
from opserve_kernels import TensorSpec

LAYOUTS = ["row_major", "channels_last", "gaps", "crop", "reversed", "fortran"]
EDGES = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 35, 64, 67]
# A mean of any other type gives floats by default, and `test_output_dtypes.py` checks those.
DTYPES_THAT_MEANS_KEEP = [
    dtype for dtype in ALL_DTYPES if dtype in FLOAT_DTYPES or (dtype.kind in "iu" and dtype.itemsize < 8)
]

dtypes = st.sampled_from([np.dtype("float32"), *ALL_DTYPES])
float_dtypes = st.sampled_from([np.dtype("float32"), *FLOAT_DTYPES])
index_dtypes = st.sampled_from(["int64", "int32"])
generators = st.integers(0, 2**32).map(np.random.default_rng)


class Strides(NamedTuple):
    """A layout for a tensor of up to five axes."""

    order: str  # "row_major", "channels_last" or "fortran"
    steps: tuple  # how each axis is stepped along, the innermost first

    def of(self, shape, may_repeat):
        """Strides in elements. Only the axes in `may_repeat` can give two cells one address."""
        axes = list(range(len(shape)))
        if self.order == "channels_last" and len(axes) > 1:
            axes.append(axes.pop(1))
        strides, span = [0] * len(shape), 1
        for axis, step in zip(axes if self.order == "fortran" else axes[::-1], self.steps, strict=False):
            shared = {"zero": 0, "overlapping": max(1, span // 2)} if axis in may_repeat else {}
            strides[axis] = ({"gaps": 2 * span, "odd gaps": span + 2, "negative": -span} | shared).get(step, span)
            span += (shape[axis] - 1) * abs(strides[axis])
        return strides


def _strides(*odd_steps):
    """Dense as often as not, since those have the most kernels; else odd on all axes, the innermost, or any."""
    odd, any_step = st.sampled_from(odd_steps), st.sampled_from(["dense", "dense", *odd_steps])
    dense = st.just(("dense",) * 5)
    everywhere, innermost = odd.map(lambda step: (step,) * 5), odd.map(lambda step: (step, *["dense"] * 4))
    steps = st.sampled_from([dense, dense, dense, everywhere, innermost, st.tuples(*[any_step] * 5)])
    orders = st.sampled_from(["row_major", "row_major", "channels_last", "channels_last", "fortran"])
    return st.builds(Strides, orders, steps.flatmap(lambda chosen: chosen))


def input_layouts(*names):
    """A layout for each input, drawn on its own."""
    return st.fixed_dictionaries(dict.fromkeys(names, _strides("zero", "overlapping", "gaps", "odd gaps", "negative")))


# One for each output, in order. None is the layout that the operator itself would give it.
output_layouts = st.tuples(*[st.none() | _strides("gaps", "odd gaps", "negative")] * 3)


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
def cases(draw, pooling, dilations=(1, 1, 1, 2, 3)):
    rank = draw(st.sampled_from([2, 2, 1, 3]))
    long_axis = draw(st.sampled_from([rank + 1, rank + 1, rank, 1]))  # one axis crosses tile edges
    shape, window = [draw(st.sampled_from([1, 2])), draw(st.integers(1, 3))], []
    if long_axis == 1:
        shape[1] = draw(st.sampled_from(EDGES[:14]))
    for axis in range(2, rank + 2):
        kernel = draw(st.sampled_from([3, 2, 1] if rank == 3 else [3, 2, 3, 1, 4, 5]))
        stride, dilation = draw(st.sampled_from([1, 2, 1, 2, 3, 5])), draw(st.sampled_from(dilations))
        extent = dilation * (kernel - 1) + 1
        before, after = (draw(st.integers(0, extent - 1 if pooling else extent + 1)) for _ in range(2))
        out = draw(st.sampled_from(EDGES) if axis == long_axis else st.integers(1, 6 - rank))
        size = (out - 1) * stride + extent - before - after + draw(st.integers(0, stride - 1))
        shape.append(max(dilation if pooling else 1, size))
        window.append((kernel, stride, dilation, before, after))
    return Case(tuple(shape), window)


@st.composite
def adaptive_cases(draw):
    """An input's shape, and an output's spatial sizes."""
    shape = draw(cases(pooling=True, dilations=[1])).shape
    return shape, [
        draw(st.sampled_from([1, 2, 3, 7, size, max(1, size // 2), size - size // 3, size + 2])) for size in shape[2:]
    ]


def awkward_values(rng, shape, dtype):
    """Few distinct values, so that ties are common, with the type's extremes mixed in."""
    if dtype.kind == "b":
        palette = np.uint8([0, 0, 0, 1, 2, 255]).view(bool)
    elif dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        palette = np.array([low, low, low + 1, 0, 1, high - 1, high], dtype)
    else:
        subnormals = np.array([1, 2], f"u{dtype.itemsize}").view(dtype)
        palette = np.array([-np.inf, -0.0, 0.0, *subnormals, -1.5, 2.0, np.inf, np.nan, -np.nan], dtype)
    return rng.choice(rng.choice(palette, rng.choice([1, 2, 4, 20])), shape)


def ordinary_values(rng, shape, dtype):
    values = rng.standard_normal(shape)
    if np.dtype(dtype).kind == "b":
        return values > rng.choice([-1, 1])
    return (np.abs(values) * 20 if np.dtype(dtype).kind in "iu" else values).astype(dtype)


def laid_out(array, layout, may_repeat=range(5)):
    """The array in other memory: `Strides`, or one of `LAYOUTS`. Cells that share an address keep one of their values.

    Gaps hold the largest value, which wins if it is ever read.
    """
    filler = np.iinfo(array.dtype).max if array.dtype.kind in "iu" else np.nan
    if layout == "channels_last" and array.ndim > 1:
        return np.moveaxis(np.ascontiguousarray(np.moveaxis(array, 1, -1)), -1, 1)
    if layout == "fortran":
        return np.asfortranarray(array)
    if layout == "reversed":
        return np.flip(np.flip(array).copy())
    if isinstance(layout, Strides):
        spec = TensorSpec(array.shape, array.dtype, layout.of(array.shape, may_repeat))
        low, high = reach(spec)
        storage = np.full(high - low + 1, filler, array.dtype)
        view = np.ndarray(array.shape, array.dtype, storage, -low * array.itemsize, spec.byte_strides)
    elif layout == "gaps":
        view = np.full((*array.shape[:-1], array.shape[-1] * 2), filler, array.dtype)[..., ::2]
    elif layout == "crop":
        view = np.full([length + 1 for length in array.shape], filler, array.dtype)[(slice(1, None),) * array.ndim]
    else:
        return np.ascontiguousarray(array)
    view[...] = array
    return view


def with_outputs(problem, layouts):
    """The problem, writing into arrays of these layouts that start out dirty, and those arrays."""
    arrays = {
        name: laid_out(np.full(spec.shape, 77, spec.dtype), layout)
        for (name, spec), layout in zip(problem.outputs.items(), layouts, strict=False)
        if layout
    }
    outputs = {**problem.outputs, **{name: TensorSpec.of(array) for name, array in arrays.items()}}
    return dataclasses.replace(problem, outputs=outputs), arrays
