// Where one output comes from, in words.

import { copiedCell, flatten, inside, tapsOf, unflatten } from "./geometry.js";
import { numberText } from "./grid.js";

const MOST_TERMS = 27;
const DIGITS_OF_A_SUM = 6; // the rest is rounding

export const planeOf = (tensor) => tensor.shape.slice(2);
export const valueAt = (tensor, cell) => tensor.data[flatten(cell, planeOf(tensor))];
export const named = (name, cell) => `${name}[${cell.join(", ")}]`;
export const isOverhang = (cell, axes) => axes.some(({ size, after }, axis) => cell[axis] >= size + after);
export const needsCeilMode = (output, axes) => axes.some(({ fitting }, axis) => output[axis] >= fitting);

export const outputText = ({ output, indices }, cell) =>
  numberText(valueAt(output, cell), indices ? undefined : DIGITS_OF_A_SUM);

export const winnerOf = ({ request, reply }, cell) => unflatten(valueAt(reply.indices, cell), planeOf(request.input));

/** Undefined over padding that holds no copy. */
export function paddedValue({ input, padding_mode }, cell) {
  const copied = copiedCell(cell, planeOf(input), padding_mode);
  return inside(copied, planeOf(input)) ? valueAt(input, copied) : undefined;
}

const sumText = (terms) => [...terms.slice(0, MOST_TERMS), ...(terms.length > MOST_TERMS ? ["…"] : [])].join(" + ");

function productsText(request, taps) {
  const product = (tap, at) => `${numberText(paddedValue(request, tap) ?? 0)} × ${numberText(request.weight.data[at])}`;
  return sumText(taps.map(product));
}

function meanText({ input, count_include_pad = true }, taps, axes) {
  const real = taps.filter((tap) => inside(tap, planeOf(input)));
  const counted = count_include_pad ? taps.filter((tap) => !isOverhang(tap, axes)) : real;
  return `(${sumText(real.map((tap) => numberText(valueAt(input, tap))))}) / ${counted.length}`;
}

function originText([step, unpooling], cell, axes) {
  const { request, reply } = step;
  if (request.weight) return ` = ${productsText(request, tapsOf(cell, axes))}`;
  if (!reply.indices) return ` = ${meanText(request, tapsOf(cell, axes), axes)}`;
  const winner = winnerOf(step, cell);
  const destination = unpooling ? `; it goes back to ${named("unpooled", winner)}` : "";
  return `, from ${named("input", winner)}, whose index is ${valueAt(reply.indices, cell)}${destination}`;
}

export function readout(steps, name, cell, axes) {
  const remark = needsCeilMode(cell, axes) ? ". Only ceil_mode gives this output: its window hangs over the end" : "";
  return `${named(name, cell)} = ${outputText(steps[0].reply, cell)}${originText(steps, cell, axes)}${remark}`;
}
