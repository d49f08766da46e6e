// Where things are drawn. Values and indices are never worked out here: they come from the service.

export const count = (sizes) => sizes.reduce((product, size) => product * size, 1);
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

/** Each axis of a window that the service has accepted, and that gave `outputSizes`. */
export function windowAxes(window, sizes, outputSizes) {
  return sizes.map((size, axis) => {
    const [kernel, stride, padding, dilation] = ["kernel_size", "stride", "padding", "dilation"].map((field) =>
      onAxis(window[field], axis),
    );
    const span = dilation * (kernel - 1) + 1;
    const [before, after] = paddingPair(padding, size, stride, span);
    const out = outputSizes[axis];
    const drawn = Math.max(before + size + after, (out - 1) * stride + span); // ceil_mode may reach past the padding
    return { size, kernel, stride, dilation, before, after, span, out, drawn };
  });
}

/** The input cells under an output's window, in the weight's order. */
export const tapsOf = (output, axes) =>
  cells(axes.map(({ kernel }) => kernel)).map((tap) =>
    axes.map(({ stride, before, dilation }, axis) => output[axis] * stride - before + tap[axis] * dilation),
  );

/** The output whose window is centred nearest to an input cell. */
export const nearestWindow = (cell, axes) =>
  axes.map(({ before, span, stride, out }, axis) =>
    clamp(Math.round((cell[axis] + before - (span - 1) / 2) / stride), 0, out - 1),
  );
