"""This module computes every operator as plain loops over Python numbers. It shares no code with the product.

Tensors are batched. A window is a list with one `(kernel, stride, dilation, before, after)` per spatial axis.
"""

import functools
import itertools
import math
import operator
from collections import Counter
from fractions import Fraction

import ml_dtypes
import numpy as np


class Refused(Exception):
    pass


def out_length(size, kernel, stride, dilation, before, after, ceil_mode=False):
    room = size + before + after - (dilation * (kernel - 1) + 1)
    out = room // stride + 1
    # There is one more, unless it starts past the input.
    if ceil_mode and room % stride and out * stride < size + before:
        out += 1
    if out < 1:
        raise Refused("no window fits")
    return out


def out_shape(sizes, window, ceil_mode=False):
    return tuple(out_length(size, *axis, ceil_mode) for size, axis in zip(sizes, window, strict=True))


def taps_of(cell, sizes, window):
    """Yield each tap of one window in scan order, with its flat position in the plane, or None over padding."""
    for tap in itertools.product(*(range(axis[0]) for axis in window)):
        flat = 0
        for size, out, step, (_, stride, dilation, before, _) in zip(sizes, cell, tap, window, strict=True):
            at = out * stride - before + step * dilation
            flat = flat * size + at if flat is not None and 0 <= at < size else None
        yield tap, flat


def numbers(plane):
    return (plane if plane.dtype.kind in "iub" else plane.astype(np.float64)).ravel().tolist()


def as_result(x):
    """Return the array with 1 for true, whatever byte that was in the input."""
    return x.view(np.uint8) != 0 if x.dtype == bool else x


def adaptive_windows(sizes, outs):
    """Return the flat positions of each output's cells."""
    found = {}
    for cell in np.ndindex(tuple(outs)):
        spans = [
            range(i * n // m, math.ceil(Fraction((i + 1) * n, m))) for i, n, m in zip(cell, sizes, outs, strict=True)
        ]
        found[cell] = [int(np.ravel_multi_index(at, sizes)) for at in itertools.product(*spans)]
    return found


def max_pool(x, window, ceil_mode=False, beats=operator.gt):
    sizes = x.shape[2:]
    outs = out_shape(sizes, window, ceil_mode)
    real = {cell: [at for _, at in taps_of(cell, sizes, window) if at is not None] for cell in np.ndindex(outs)}
    if not all(real.values()):
        raise Refused("a window holds only padding")
    return picks(x, real, beats)


def picks(x, real, beats=operator.gt):
    """Return the best of each output's `real` positions, and which that is."""
    windows = {cell: (positions, 0) for cell, positions in real.items()}
    return counted_picks(x, windows, "max" if beats is operator.gt else "min")


def max_pool_backward(grad_output, indices, input_shape):
    sums = np.zeros((*input_shape[:2], math.prod(input_shape[2:])))
    for at in np.ndindex(indices.shape):
        sums[*at[:2], indices[at]] += float(grad_output[at])
    return sums.reshape(input_shape)


def mean_windows(sizes, window, ceil_mode=False, count_include_pad=True, divisor_override=None):
    """Return the flat positions of each output's real cells, and its divisor."""
    padded = [size + axis[3] + axis[4] for size, axis in zip(sizes, window, strict=True)]
    unpadded = [(*axis[:3], 0, 0) for axis in window]
    found = {}
    for cell in np.ndindex(out_shape(sizes, window, ceil_mode)):
        real = [at for _, at in taps_of(cell, sizes, window) if at is not None]
        within_padding = sum(at is not None for _, at in taps_of(cell, padded, unpadded))
        found[cell] = real, divisor_override or (within_padding if count_include_pad else len(real))
    return found


def rounded(number, dtype):
    """Return the value of a type that is nearest to a float or a Fraction, with ties to even. Integers saturate."""
    if dtype.kind in "iu":
        lowest, highest = np.iinfo(dtype).min, np.iinfo(dtype).max
        return 0 if number != number else round(min(max(number, lowest), highest))
    if not number or (isinstance(number, float) and not math.isfinite(number)):
        return float(number)
    precision, exact = ml_dtypes.finfo(dtype), Fraction(number)
    exponent = exact.numerator.bit_length() - exact.denominator.bit_length()
    exponent -= abs(exact) < Fraction(2) ** exponent
    step = Fraction(2) ** (max(exponent, precision.minexp) - precision.nmant)
    nearest = round(exact / step) * step
    return math.copysign(math.inf if abs(nearest) > float(precision.max) else nearest, number)


def mean_dtype(dtype, cells=None, divisor_override=None, nodata=None):
    """Return the type of an average that is given no `output_dtype`, for windows of up to so many cells."""
    if dtype.kind not in "iu":
        return np.dtype("float32") if dtype.kind == "b" else dtype
    if divisor_override is None:
        return dtype if dtype.itemsize < 8 else np.dtype("float64")
    ends = [round(Fraction(cells * end, divisor_override)) for end in (np.iinfo(dtype).min, np.iinfo(dtype).max)]
    for size, kind in itertools.product((1, 2, 4, 8), (dtype.kind, "i", "u")):
        held = np.iinfo(f"{kind}{size}")
        if size >= dtype.itemsize and all(held.min <= value <= held.max for value in [*ends, nodata or 0]):
            return held.dtype
    return np.dtype("float64")


def _quotient(total, divisor, dtype):
    return rounded(Fraction(total, divisor), dtype) if dtype.kind in "iu" else total / divisor


def means(x, windows):
    """Return the means: those of floats in float64, not rounded, and those of integers in their own type."""
    output = np.empty(_output_shape(x, windows), x.dtype if x.dtype.kind in "iu" else np.float64)
    for plane in np.ndindex(x.shape[:2]):
        values = numbers(x[plane])
        for cell, (positions, divisor) in windows.items():
            output[plane + cell] = _quotient(sum(values[at] for at in positions), divisor, x.dtype)
    return output


def means_backward(grad_output, windows, input_shape):
    sums = np.zeros((*input_shape[:2], math.prod(input_shape[2:])))
    with np.errstate(invalid="ignore"):
        for cell, (positions, divisor) in windows.items():
            sums[:, :, positions] += grad_output[:, :, *cell, None].astype(np.float64) / divisor
    return sums.reshape(input_shape)


def max_unpool(x, indices, sizes):
    x = as_result(x)
    output = np.zeros((*x.shape[:2], math.prod(sizes)), x.dtype)
    for at in np.ndindex(x.shape):
        output[*at[:2], indices[at]] = x[at]
    return output.reshape(x.shape[:2] + tuple(sizes))


def max_unpool_backward(grad_output, indices):
    result, grad_output = np.empty(indices.shape, grad_output.dtype), as_result(grad_output)
    for at in np.ndindex(indices.shape):
        result[at] = grad_output[at[:2]].flat[indices[at]]
    return result


def _padded_positions(sizes, window, mode):
    """Return the flat position that each cell of the padded plane copies, or None for a zero."""
    positions = np.arange(math.prod(sizes)).reshape(sizes)
    pads = [axis[3:] for axis in window]
    if mode == "zeros":
        return np.pad(positions.astype(object), pads, constant_values=None)
    return np.pad(positions, pads, {"replicate": "edge", "circular": "wrap"}.get(mode, mode))


def disc(kernel):
    def is_inside(tap):
        return sum(Fraction(2 * at - (k - 1), k - 1) ** 2 for at, k in zip(tap, kernel, strict=True) if k > 1) <= 1

    return np.reshape([is_inside(tap) for tap in np.ndindex(*kernel)], kernel)


def footprint_windows(sizes, window, ceil_mode=False, footprint=None, padding_mode=None):
    """Return the flat positions of each output's cells, with -1 for a padded zero, and how many taps lie over padding
    that holds no cells.
    """
    padded = _padded_positions(sizes, window, padding_mode or "zeros")
    unpadded, sources = [(*axis[:3], 0, 0) for axis in window], padded.ravel().tolist()
    footprint = disc([axis[0] for axis in window]) if isinstance(footprint, str) else footprint
    found = {}
    for cell in np.ndindex(out_shape(sizes, window, ceil_mode)):
        taps = taps_of(cell, padded.shape, unpadded)
        under = [sources[at] for tap, at in taps if at is not None and (footprint is None or footprint[tap])]
        positions = [-1 if at is None else at for at in under if padding_mode or at is not None]
        if not positions:
            raise Refused("a window holds only padding")
        found[cell] = positions, len(under) - len(positions)
    return found


def counted_cells(x, windows, nodata):
    """Yield each place in the output, its counted cells as (value, position), and its taps over padding that holds
    none.
    """
    for plane in np.ndindex(x.shape[:2]):
        values = [*numbers(as_result(x[plane])), 0]  # Position -1 is the padded zero.
        is_missing = [value == nodata or (nodata != nodata and value != value) for value in values]
        for cell, (positions, empty_padding) in windows.items():
            yield plane + cell, [(values[at], at) for at in positions if not is_missing[at]], empty_padding


def _extreme(beats):
    def pick(cells):
        best = cells[0]
        for cell in cells:
            if beats(cell[0], best[0]) or math.isnan(cell[0]):
                best = cell
        return best

    return pick


def _quantile(cells, q=0.5):
    nans = [cell for cell in cells if math.isnan(cell[0])]
    in_order = sorted(cells, key=lambda cell: (cell[0], math.copysign(1, cell[0])))
    return nans[0] if nans else in_order[math.floor(q * (len(cells) - 1))]


def _mode(cells):
    counts = Counter(value for value, _ in cells)
    return min(cells, key=lambda cell: (-counts[cell[0]], cell[0]))


PICKS = {"max": _extreme(operator.gt), "min": _extreme(operator.lt), "median": _quantile, "mode": _mode}


def _output_shape(x, windows):
    return (*x.shape[:2], *(last + 1 for last in max(windows)))


def counted_picks(x, windows, statistic, nodata=None, min_count=1):
    """Return the cell that each of the `footprint_windows` gives, and its position.

    The statistic is one of `PICKS`, or a number, which is a quantile.
    """
    pick = PICKS[statistic] if isinstance(statistic, str) else functools.partial(_quantile, q=statistic)
    output, indices = np.empty(_output_shape(x, windows), x.dtype), np.empty(_output_shape(x, windows), np.int64)
    for place, cells, _ in counted_cells(x, windows, nodata):
        output[place], indices[place] = pick(cells) if len(cells) >= min_count else (nodata, -1)
    return output, indices


def next_value(value, dtype):
    """Return the type's next value up or, where no finite one is, down."""
    if dtype.kind in "iu":
        return value + 1 if value < np.iinfo(dtype).max else value - 1
    with np.errstate(all="ignore"):
        up, down = (float(np.nextafter(dtype.type(value), dtype.type(end))) for end in (math.inf, -math.inf))
    return down if up == math.inf else up


def counted_means(x, windows, nodata=None, min_count=1, count_include_pad=None, divisor_override=None):
    """Return the means of the `footprint_windows`: of floats in float64, not rounded, and of integers in their own
    type.
    """
    output = np.empty(_output_shape(x, windows), x.dtype if x.dtype.kind in "iu" else np.float64)
    count_include_pad = nodata is None if count_include_pad is None else count_include_pad
    for place, cells, empty_padding in counted_cells(x, windows, nodata):
        if len(cells) < min_count:
            output[place] = nodata
            continue
        divisor = divisor_override or len(cells) + (empty_padding if count_include_pad else 0)
        mean = _quotient(sum(value for value, _ in cells), divisor, x.dtype)
        output[place] = next_value(nodata, output.dtype) if mean == nodata else mean
    return output


def rounded_means(x, windows, dtype, nodata=None, min_count=1, count_include_pad=None, divisor_override=None):
    """Return the exact means of the `footprint_windows`, each rounded once to `dtype`. Floats must be finite."""
    output = np.empty(_output_shape(x, windows), dtype)
    count_include_pad = nodata is None if count_include_pad is None else count_include_pad
    for place, cells, empty_padding in counted_cells(x, windows, nodata):
        if len(cells) < min_count:
            output[place] = nodata
            continue
        divisor = divisor_override or len(cells) + (empty_padding if count_include_pad else 0)
        mean = rounded(sum(Fraction(value) for value, _ in cells) / divisor, dtype)
        output[place] = next_value(nodata, dtype) if mean == nodata else mean
    return output


def deviation_dtype(dtype):
    """Return the type of a standard deviation that is given no `output_dtype`."""
    return np.dtype("float64" if dtype.name in ("float64", "int32", "uint32", "int64", "uint64") else "float32")


def _deviation(values, ddof):
    if len(values) <= ddof or not all(map(math.isfinite, values)):
        return math.nan
    exact = list(map(Fraction, values))
    mean = sum(exact) / len(exact)
    return math.sqrt(sum((value - mean) ** 2 for value in exact) / (len(exact) - ddof))


def deviations(x, windows, ddof=0, nodata=None, min_count=1):
    """Return the standard deviations of the `footprint_windows` in float64, from exact variances. A hole is NaN."""
    output = np.empty(_output_shape(x, windows))
    for place, cells, _ in counted_cells(x, windows, nodata):
        output[place] = _deviation([value for value, _ in cells], ddof) if len(cells) >= min_count else math.nan
    return output


def gaussian(x, sigmas, truncate=4, mode="symmetric", nodata=None):
    """Return a Gaussian filter's result in float64, not rounded, from its whole window at once. A hole is NaN."""
    radii = [int(truncate * sigma + 0.5) for sigma in sigmas]
    weight = np.ones((x.shape[1], 1, *(2 * radius + 1 for radius in radii)))
    for tap in np.ndindex(weight.shape[2:]):
        distances = [(at - radius) / sigma for at, radius, sigma in zip(tap, radii, sigmas, strict=True) if radius]
        weight[:, 0, *tap] = math.exp(-sum(distance**2 for distance in distances) / 2)
    weight /= weight[0].sum()
    window = [(2 * radius + 1, 1, 1, radius, radius) for radius in radii]
    if nodata is None:
        return depthwise_conv(as_result(x), weight, None, window, mode)
    counts = ~holes_of(x, nodata)
    cells = np.where(counts, as_result(x).astype(np.float64), 0)
    with np.errstate(invalid="ignore"):
        return depthwise_conv(cells, weight, None, window, mode) / depthwise_conv(counts, weight, None, window, mode)


def holes_of(x, nodata):
    """Return which cells are holes."""
    is_hole = [value == nodata or (nodata != nodata and value != value) for value in numbers(as_result(x))]
    return np.reshape(is_hole, x.shape)


def with_holes_kept(x, result, nodata, mark):
    """Return a result on the input's grid, with `mark` wherever the input has a hole."""
    kept = result.copy()
    kept[holes_of(x, nodata).repeat(result.shape[1] // x.shape[1], 1)] = mark
    return kept


def _conv_terms(x, weight, window, mode):
    """Yield (output position, weight position, input plane, flat input position or None) for every product."""
    multiplier = len(weight) // x.shape[1]
    padded = _padded_positions(x.shape[2:], window, mode)
    for cell in np.ndindex(out_shape(x.shape[2:], window)):
        for tap, in_padded in taps_of(cell, padded.shape, [(*axis[:3], 0, 0) for axis in window]):
            at = padded.flat[in_padded]
            for n, channel in np.ndindex(len(x), len(weight)):
                yield (n, channel, *cell), (channel, 0, *tap), (n, channel // multiplier), at


def _flat_planes(x):
    return x.astype(np.float64).reshape(*x.shape[:2], math.prod(x.shape[2:]))


def depthwise_conv(x, weight, bias, window, mode="zeros"):
    """Return the convolution in float64, not rounded."""
    planes, weight = _flat_planes(x), weight.astype(np.float64)
    output = np.zeros((len(x), len(weight), *out_shape(x.shape[2:], window)))
    if bias is not None:
        output += bias.astype(np.float64).reshape(-1, *[1] * len(window))
    with np.errstate(invalid="ignore"):
        for cell, tap, plane, at in _conv_terms(x, weight, window, mode):
            output[cell] += weight[tap] * (0.0 if at is None else planes[*plane, at])
    return output


def rounded_conv(x, weight, bias, window, mode, dtype, nodata=None):
    """Return a convolution in `dtype`, with a hole for each window that reads one. Its float64 sums must be exact."""
    sums = depthwise_conv(x, weight, bias, window, mode)
    output = np.empty(sums.shape, dtype)
    for place in np.ndindex(sums.shape):
        value = rounded(float(sums[place]), dtype)
        output[place] = next_value(nodata, dtype) if value == nodata else value
    holes = holes_of(x, nodata).reshape(*x.shape[:2], -1)
    for cell, _, plane, at in _conv_terms(x, weight, window, mode):
        if at is not None and holes[*plane, at]:
            output[cell] = nodata
    return output


def depthwise_conv_backward(grad_output, x, weight, window, mode="zeros"):
    """Return the three gradients in float64, not rounded."""
    planes, weight, grad_output = _flat_planes(x), weight.astype(np.float64), grad_output.astype(np.float64)
    grad_input, grad_weight = np.zeros(planes.shape), np.zeros(weight.shape)
    with np.errstate(invalid="ignore"):
        for cell, tap, plane, at in _conv_terms(x, weight, window, mode):
            grad_weight[tap] += grad_output[cell] * (0.0 if at is None else planes[*plane, at])
            if at is not None:
                grad_input[*plane, at] += grad_output[cell] * weight[tap]
        return grad_input.reshape(x.shape), grad_weight, grad_output.sum((0, *range(2, x.ndim)))
