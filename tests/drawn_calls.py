"""Valid calls of every operator, over every window field, padding mode, rank and data format."""

from typing import NamedTuple

import numpy as np
from hypothesis import assume
from hypothesis import strategies as st

from opserve_core.arrays.dtypes import FLOAT_DTYPES
from opserve_core.errors import ArgumentError
from opserve_core.geometry.data_formats import DataFormat, format_along, format_names
from opserve_core.geometry.padding_modes import MODE_NAMES
from opserve_core.operators import OPERATORS, Operator
from opserve_core.statistics.deviation import Deviation
from opserve_kernels import Plan, TensorSpec
from opserve_kernels.reference.backend import NumpyBackend
from tests.compare import assert_identical, assert_sums_close
from tests.kernels import strategies as kernel_strategies
from tests.kernels.strategies import awkward_values, ordinary_values

FAMILIES = list(dict.fromkeys(operator.definition.route for operator in OPERATORS.values()))
FORWARD_FAMILIES = [family for family in FAMILIES if not family.endswith("backward")]


class Call(NamedTuple):
    operator: Operator
    tensors: dict
    options: dict

    def on(self, ops, **others):
        """The results by name."""
        defaults = {"return_indices": True} if "indices" in self.operator.results else {}
        results = getattr(ops, self.operator.function_name)(**(self.tensors | defaults | self.options | others))
        return dict(zip(self.operator.results, results if isinstance(results, tuple) else [results], strict=False))


def problem_of(call):
    return call.operator.problem(**{name: TensorSpec.of(a) for name, a in call.tensors.items()}, **call.options)


def run_whole(call):
    problem = problem_of(call)
    results = Plan(problem, NumpyBackend())(*(call.tensors[name] for name in problem.inputs))
    return dict(zip(problem.outputs, results if isinstance(results, tuple) else [results], strict=True))


def assert_same_results(call, got):
    want = run_whole(call)
    assert got.keys() == want.keys()
    if call.operator.is_exact or next(iter(want.values())).dtype not in FLOAT_DTYPES:
        for name in want:
            assert_identical(got[name], want[name])
        return
    wide = {name: a.astype("float64") if a.dtype in FLOAT_DTYPES else a for name, a in call.tensors.items()}
    exact = run_whole(call._replace(tensors=wide))
    absolute = {"nodata": abs(call.options["nodata"])} if "nodata" in call.options else {}
    magnitudes = run_whole(Call(call.operator, {name: np.abs(a) for name, a in wide.items()}, call.options | absolute))
    if isinstance(problem_of(call).statistic, Deviation):  # Its error is a share of the result itself.
        magnitudes = exact
    for name in want:
        assert got[name].dtype == want[name].dtype
        assert_sums_close(got[name], exact[name], np.abs(magnitudes[name]))


def _window(draw, fields, sizes):
    def per_axis(*choices):
        return [draw(st.sampled_from(choices)) for _ in sizes]

    kernel = per_axis(3, 2, 1, 4, 5)
    options = {"kernel_size": kernel, "stride": per_axis(1, 2, 1, 3, 5)}
    if "dilation" in fields:
        options["dilation"] = per_axis(1, 1, 2, 3)
    extents = [(side - 1) * step + 1 for side, step in zip(kernel, options.get("dilation", [1] * 3), strict=False)]
    modes = (
        MODE_NAMES if "weight" in fields else [None, None, None, *MODE_NAMES] if "padding_mode" in fields else [None]
    )
    if mode := draw(st.sampled_from(modes)):
        options["padding_mode"] = mode
    pairs = [[draw(st.integers(0, extent + 3 if mode else extent - 1)) for _ in "ab"] for extent in extents]
    if "footprint" in fields and draw(st.booleans()):
        cells = draw(kernel_strategies.generators).random(kernel) < 0.7
        options["footprint"] = "disc" if all(side % 2 for side in kernel) and draw(st.booleans()) else cells
    options["padding"] = draw(st.sampled_from([pairs, pairs, pairs, "same", "valid", [side // 2 for side in kernel]]))
    choices = {
        "ceil_mode": [False, True],
        "count_include_pad": [True, False],
        "divisor_override": [None, None, 3],
        "q": [0.3, 0, 0.9, 1],
        "ddof": [0, 0, 1, 3],
    }
    return options | {field: draw(st.sampled_from(values)) for field, values in choices.items() if field in fields}


def _missing(draw, rng, input):
    """It makes holes in the input."""
    nodata = draw(st.sampled_from([np.nan, -np.inf, 0] if input.dtype in FLOAT_DTYPES else [0, 1]))
    input[rng.random(input.shape) < 0.4] = nodata
    return {"nodata": nodata, "min_count": draw(st.sampled_from([1, 1, 2, 4]))}


def _gaussian(draw, rng, shape, rank, options):
    """Return a Gaussian's tensors and options. Integers give float64, since a sum near a tie may round either way."""
    input = np.array(ordinary_values(rng, shape, draw(kernel_strategies.dtypes)))
    options = options | {
        "sigma": [draw(st.sampled_from([0.5, 0, 1, 1.3, 6])) for _ in range(rank)],
        "truncate": draw(st.sampled_from([4, 1.5])),
        "padding_mode": draw(st.sampled_from(MODE_NAMES)),
    }
    if draw(st.booleans()):
        options |= {"nodata": _missing(draw, rng, input)["nodata"], "holes": draw(st.sampled_from(["fill", "keep"]))}
    return {"input": input}, options | ({} if input.dtype in FLOAT_DTYPES else {"output_dtype": "float64"})


@st.composite
def _forward_calls(draw, family, has_gradient=False):
    rank, rng = draw(st.sampled_from([2, 1, 3])), draw(kernel_strategies.generators)
    operator = OPERATORS[family.format(rank)]
    fields, sizes = set(operator.definition.fields()), [draw(st.integers(1, 28 // rank + 2)) for _ in range(rank)]
    if has_gradient:
        fields -= {"footprint", "padding_mode", "nodata"}
    if "axes" in fields and draw(st.booleans()):
        count = rank + draw(st.integers(0, 3))
        options = {"axes": sorted(rng.choice(count, rank, replace=False).tolist())}
        data_format = format_along([1] * count, "input", rank, options["axes"])
    else:
        data_format = DataFormat(draw(st.sampled_from(format_names(rank))))
        options = {"data_format": data_format.letters}
    shape = data_format.resized([draw(st.integers(1, 3)) for _ in data_format.letters], sizes)
    if "weight" in fields:
        dtype = draw(kernel_strategies.float_dtypes)
        options |= _window(draw, fields, sizes)
        filters = data_format.channels(shape) * (draw(st.integers(1, 2)) if "C" in data_format.letters else 1)
        shapes = {"input": shape, "weight": (filters, 1, *options["kernel_size"]), "bias": (filters,)}
        tensors = {name: ordinary_values(rng, shape, dtype) for name, shape in shapes.items()}
        if not has_gradient and draw(st.booleans()):  # in eighths, every sum is exact
            tensors = {name: rng.integers(-4, 5, shape).astype("float32") / 8 for name, shape in shapes.items()}
            tensors["input"] = rng.integers(0, 128, shape).astype(draw(st.sampled_from(["u1", "i1", "u2", "i2"])))
        return Call(operator, tensors, options)
    if "sigma" in fields:
        return Call(operator, *_gaussian(draw, rng, shape, rank, options))
    if "kernel_size" in fields:
        options |= _window(draw, fields, sizes)
    else:
        options["output_size"] = [draw(st.sampled_from([None, 1, 2, 3, 4, 6, size + 2, 2 * size])) for size in sizes]
    values = awkward_values if operator.is_exact else ordinary_values
    input = np.array(values(rng, shape, draw(st.sampled_from(operator.definition.statistic_type.dtypes))))
    if "nodata" in fields and draw(st.booleans()):
        options |= _missing(draw, rng, input)
        if "stride" in fields and draw(st.booleans()):
            options |= {"holes": "keep", "stride": 1, "padding": "same"}
    if "return_indices" in fields:
        options |= {"return_indices": draw(st.sampled_from([True, True, False]))}
        options |= {"indices_dtype": draw(kernel_strategies.index_dtypes)}
    return Call(operator, {"input": input}, options)


def _results_if_valid(call):
    try:
        return run_whole(call)
    except ArgumentError:
        assume(False)


def _unpooling(draw, in_windows):
    pool, rng = draw(_forward_calls("maxpool{}d", has_gradient=True)), draw(kernel_strategies.generators)
    options = pool.options | {"return_indices": True}
    window = {}
    if in_windows or draw(st.booleans()):
        window = {"kernel_size": options["kernel_size"], "stride": options["stride"]}
        window["padding"] = [side // 2 for side in options["kernel_size"]]
        options |= window | {"dilation": 1, "ceil_mode": False}
    pool = pool._replace(options=options)
    indices = _results_if_valid(pool)["indices"]
    input, data_format = pool.tensors["input"], problem_of(pool).data_format
    window |= {field: options[field] for field in ("data_format", "axes") if field in options}
    sizes = data_format.spatial_part(input.shape)
    if not in_windows and draw(st.booleans()):
        indices = rng.integers(0, draw(st.sampled_from([np.prod(sizes), 1])), indices.shape, indices.dtype)
    options = window | {"output_size": draw(st.sampled_from([sizes, input.shape]))}
    tensors = {"input": ordinary_values(rng, indices.shape, input.dtype), "indices": indices}
    return Call(OPERATORS[f"maxunpool{pool.operator.rank}d"], tensors, options)


def _gradient(draw, family):
    forward, rng = draw(calls(family.removesuffix("_backward"), has_gradient=True)), draw(kernel_strategies.generators)
    # Each piece's share of a weight's gradient is rounded to its type, which is too rough in a half type.
    dtype = draw(st.sampled_from(["float32", "float64"]))
    tensors = {n: a if n == "indices" else ordinary_values(rng, a.shape, dtype) for n, a in forward.tensors.items()}
    options = forward.options | ({"return_indices": True} if "indices" in forward.operator.results else {})
    results = run_whole(forward._replace(tensors=tensors, options=options))
    known = tensors | results | options | {"input_shape": tensors["input"].shape}
    known["grad_output"] = ordinary_values(rng, results["output"].shape, dtype)
    operator = OPERATORS[family.format(forward.operator.rank)]
    options = {name: known[name] for name in operator.definition.option_names() if name in known}
    return Call(operator, {name: known[name] for name in operator.definition.tensor_names()}, options)


@st.composite
def calls(draw, family, in_windows=False, has_gradient=False):
    """`in_windows` keeps each of unpooling's indices inside its own window."""
    if family.endswith("backward"):
        return _gradient(draw, family)
    call = _unpooling(draw, in_windows) if "unpool" in family else draw(_forward_calls(family, has_gradient))
    _results_if_valid(call)
    return call
