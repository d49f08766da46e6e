// This module works out where things are drawn. Values and indices always come from the service.

export const count = (sizes) => sizes.reduce((product, size) => product * size, 1);
export const sum = (terms) => terms.reduce((total, term) => total + term, 0);
export const range = (length, start = 0) => Array.from({ length }, (_, at) => start + at);
export const flatten = (cell, sizes) => cell.reduce((flat, at, axis) => flat * sizes[axis] + at, 0);
export const unflatten = (flat, sizes) =>
  sizes.map((size, axis) => Math.floor(flat / count(sizes.slice(axis + 1))) % size);
export const cells = (sizes) => range(count(sizes)).map((flat) => unflatten(flat, sizes));
export const inside = (cell, sizes) => cell.every((at, axis) => at >= 0 && at < sizes[axis]);
export const clamp = (value, least, most) => Math.min(Math.max(value, least), most);

const onAxis = (value, axis) => (Array.isArray(value) ? value[axis % value.length] : value);

/** Return one length per axis, or null if `value` is not that. */
export function lengths(value, rank) {
  const given = [value].flat();
  const areLengths = given.every((length) => Number.isInteger(length) && length > 0);
  return areLengths && [1, rank].includes(given.length) ? range(rank).map((axis) => onAxis(given, axis)) : null;
}

/** Return whether an average divides by its padding too, if its request does not say. */
export const countsPaddingByDefault = ({ padding, nodata }) => padding !== "same" && nodata === undefined;

/** Return a request with its window spelled out. A Gaussian's follows from `sigma`. */
export function withWindow(request) {
  if (!("sigma" in request)) return request;
  const radii = [request.sigma].flat().map((sigma) => Math.floor(request.truncate * sigma + 0.5));
  return { padding_mode: "symmetric", ...request, kernel_size: radii.map((radius) => 2 * radius + 1), padding: radii };
}

function paddingPair(padding, size, stride, span) {
  if (padding === "same") {
    const total = Math.max(0, (Math.ceil(size / stride) - 1) * stride + span - size);
    return [Math.floor(total / 2), Math.ceil(total / 2)];
  }
  return Array.isArray(padding) ? padding : Array(2).fill(padding === "valid" ? 0 : padding);
}

/** Return one axis of a window. `positionsOf(output)` gives a window's cells. `fitting` outputs need no ceil_mode. */
function fixedAxis(window, axis, size, out) {
  const [kernel, stride, padding, dilation] = ["kernel_size", "stride", "padding", "dilation"].map((field) =>
    onAxis(window[field] ?? 1, axis),
  );
  const span = dilation * (kernel - 1) + 1;
  const [before, after] = paddingPair(padding, size, stride, span);
  const drawn = Math.max(before + size + after, (out - 1) * stride + span); // ceil_mode may overhang.
  const positionsOf = (output) => range(kernel).map((tap) => output * stride - before + tap * dilation);
  const fitting = Math.floor((before + size + after - span) / stride) + 1;
  return { size, before, after, out, fitting, drawn, positionsOf };
}

function adaptiveAxis(size, out) {
  const positionsOf = (output) => {
    const start = Math.floor((output * size) / out);
    return range(Math.ceil(((output + 1) * size) / out) - start, start);
  };
  return { size, before: 0, after: 0, out, fitting: out, drawn: size, positionsOf };
}

/** Return each axis of a window that the service has accepted, and that gave `outputSizes`. */
export const windowAxes = (window, sizes, outputSizes) =>
  sizes.map((size, axis) =>
    "output_size" in window ? adaptiveAxis(size, outputSizes[axis]) : fixedAxis(window, axis, size, outputSizes[axis]),
  );

/** Return whether a tap is under a request's footprint. */
export function isUnder(footprint, tap, kernel) {
  if (footprint !== "disc") return !footprint || Boolean(tap.reduce((part, at) => part[at], footprint));
  const radii = kernel.map((length) => length >> 1);
  const unit = count(radii.filter(Boolean)); // Every radius divides this, so the test is exact.
  const squares = radii.map((radius, axis) => (((tap[axis] - radius) * unit) / (radius || 1)) ** 2);
  return sum(squares) <= unit ** 2;
}

/** Return every choice of one entry from each list, in scan order. */
const product = (lists) =>
  cells(lists.map(({ length }) => length)).map((choice) => choice.map((at, axis) => lists[axis][at]));

/** Return the input cells under an output's window, in the weight's order. */
export function tapsOf(output, axes, footprint) {
  const along = axes.map(({ positionsOf }, axis) => positionsOf(output[axis]));
  const kernel = along.map(({ length }) => length);
  const taps = cells(kernel);
  return product(along).filter((_, at) => isUnder(footprint, taps[at], kernel));
}

function outputsHolding(position, { out, positionsOf }) {
  const offCentre = (output) => Math.abs(positionsOf(output)[0] + positionsOf(output).at(-1) - 2 * position);
  const holding = range(out).filter((output) => positionsOf(output).includes(position));
  return holding.sort((first, second) => offCentre(first) - offCentre(second));
}

/** Return the outputs whose windows hold an input cell. The one that is centred nearest to it comes first. */
export function windowsHolding(cell, axes, footprint) {
  const holds = (output) => tapsOf(output, axes, footprint).some((tap) => tap.join() === cell.join());
  return product(axes.map((axis, at) => outputsHolding(cell[at], axis))).filter(holds);
}

const wrapped = (at, period) => ((at % period) + period) % period;

const COPIED = {
  reflect: (at, size) => size - 1 - Math.abs(size - 1 - wrapped(at, 2 * size - 2 || 1)),
  symmetric: (at, size) => Math.min(wrapped(at, 2 * size), wrapped(-1 - at, 2 * size)),
  replicate: (at, size) => clamp(at, 0, size - 1),
  circular: wrapped,
};

/** Return the cell that a place in the padding copies. With zeros, it stays where it is. */
export const copiedCell = (cell, sizes, mode) => cell.map((at, axis) => COPIED[mode]?.(at, sizes[axis]) ?? at);
