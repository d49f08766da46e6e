// Where things are drawn. Values and indices are never worked out here: they come from the service.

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

function paddingPair(padding, size, stride, span) {
  if (padding === "same") {
    const total = Math.max(0, (Math.ceil(size / stride) - 1) * stride + span - size);
    return [Math.floor(total / 2), Math.ceil(total / 2)];
  }
  return Array.isArray(padding) ? padding : Array(2).fill(padding === "valid" ? 0 : padding);
}

/** `positionsOf(output)` gives a window's cells. Without ceil_mode, an axis would have `fitting` outputs. */
function fixedAxis(window, axis, size, out) {
  const [kernel, stride, padding, dilation] = ["kernel_size", "stride", "padding", "dilation"].map((field) =>
    onAxis(window[field] ?? 1, axis),
  );
  const span = dilation * (kernel - 1) + 1;
  const [before, after] = paddingPair(padding, size, stride, span);
  const drawn = Math.max(before + size + after, (out - 1) * stride + span); // ceil_mode may reach past the padding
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

/** Each axis of a window that the service has accepted, and that gave `outputSizes`. */
export const windowAxes = (window, sizes, outputSizes) =>
  sizes.map((size, axis) =>
    "output_size" in window ? adaptiveAxis(size, outputSizes[axis]) : fixedAxis(window, axis, size, outputSizes[axis]),
  );

/** Whether a tap is under a request's footprint. */
export function isUnder(footprint, tap, kernel) {
  if (footprint !== "disc") return !footprint || Boolean(tap.reduce((part, at) => part[at], footprint));
  const radii = kernel.map((length) => length >> 1);
  const unit = count(radii.filter(Boolean)); // every radius divides it, so the test is exact
  const squares = radii.map((radius, axis) => (((tap[axis] - radius) * unit) / (radius || 1)) ** 2);
  return sum(squares) <= unit ** 2;
}

/** Every choice of one entry from each list, in scan order. */
const product = (lists) =>
  cells(lists.map(({ length }) => length)).map((choice) => choice.map((at, axis) => lists[axis][at]));

/** The input cells under an output's window, in the weight's order. */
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

/** The outputs whose windows hold an input cell, from the one that is centred nearest to it. */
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

/** The cell that a place in the padding copies. With zeros, it stays where it is. */
export const copiedCell = (cell, sizes, mode) => cell.map((at, axis) => COPIED[mode]?.(at, sizes[axis]) ?? at);
