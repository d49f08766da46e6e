// Where one output comes from, in words.

import { copiedCell, flatten, inside, sum, tapsOf, unflatten } from "./geometry.js";
import { numberText } from "./grid.js";

const MOST_TERMS = 27;
const DIGITS_OF_A_SUM = 6; // the rest is rounding

export const planeOf = (tensor) => tensor.shape.slice(2);
export const valueAt = (tensor, cell) => tensor.data[flatten(cell, planeOf(tensor))];
export const named = (name, cell) => `${name}[${cell.join(", ")}]`;
export const isOverhang = (cell, axes) => axes.some(({ size, after }, axis) => cell[axis] >= size + after);
export const needsCeilMode = (output, axes) => axes.some(({ fitting }, axis) => output[axis] >= fitting);

const asStored = (value, { dtype }) => (dtype === "float32" ? Math.fround(value) : value) + 0; // -0 becomes 0

export const isNodata = ({ input, nodata }, value) =>
  nodata !== undefined && value !== undefined && Object.is(asStored(value, input), asStored(nodata, input));

export function outputText({ route, request, reply }, cell) {
  const value = valueAt(reply.output, cell);
  const rounded = numberText(value, /avg|conv/.test(route) ? DIGITS_OF_A_SUM : undefined);
  return isNodata(request, Number(rounded)) ? numberText(value) : rounded; // data must not look like a gap
}

/** Empty if float32 keeps every digit that was typed. */
export function roundingText({ dtype, data }) {
  const storedText = (value) => numberText(Math.fround(value));
  const isRounded = (value) => Number.isFinite(value) && Number(storedText(value)) !== value;
  const typed = dtype === "float32" && data.find(isRounded);
  return typed ? `float32 keeps about 7 digits, so it holds ${typed} as ${storedText(typed)}.` : "";
}

/** Null if no cell of the input won. */
export function winnerOf({ request, reply }, cell) {
  const index = reply.indices ? valueAt(reply.indices, cell) : -1;
  return index < 0 ? null : unflatten(index, planeOf(request.input));
}

/** Undefined over padding that holds no cell. */
export function paddedValue({ input, padding_mode }, cell, axes) {
  if (isOverhang(cell, axes)) return undefined;
  const copied = copiedCell(cell, planeOf(input), padding_mode);
  return inside(copied, planeOf(input)) ? valueAt(input, copied) : padding_mode && 0;
}

const listed = (terms, between) =>
  [...terms.slice(0, MOST_TERMS), ...(terms.length > MOST_TERMS ? ["…"] : [])].join(between);
const texts = (values) => values.map((value) => numberText(value));
const plural = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;

function productsText({ weight }, values) {
  const products = values.map((value, at) => `${numberText(value ?? 0)} × ${numberText(weight.data[at])}`);
  return ` = ${listed(products, " + ")}`;
}

function meanText(request, counted, paddingCells) {
  const { count_include_pad = !("output_size" in request) } = request;
  const divisor = counted.length + (count_include_pad ? paddingCells : 0);
  const isMoved = isNodata(request, sum(counted.map(Number)) / divisor) && request.nodata !== "NaN";
  const remark = isMoved ? ", moved to the next float32 so that it is not nodata" : "";
  return ` = (${listed(texts(counted), " + ")}) / ${divisor}${remark}`;
}

function medianText(counted) {
  if (counted.includes("NaN")) return ", as its window has a NaN";
  const sorted = [...counted].sort((first, second) => first - second);
  return `, the ${counted.length % 2 ? "" : "lower "}middle of ${listed(texts(sorted), ", ")}`;
}

function modeText(counted, mode) {
  const timesOf = (value) => counted.filter((other) => other === value).length;
  const times = timesOf(mode);
  const isTied = counted.some((value) => value !== mode && timesOf(value) === times);
  const tie = isTied ? "; of equally common values it is the smallest" : "";
  return `, which fills ${times} of ${plural(counted.length, "counted cell")}${tie}`;
}

function winnerText([step, unpooling], cell) {
  const winner = winnerOf(step, cell);
  if (!winner) return ", from the padding, whose index is -1";
  const destination = unpooling ? `; it goes back to ${named("unpooled", winner)}` : "";
  return `, from ${named("input", winner)}, whose index is ${valueAt(step.reply.indices, cell)}${destination}`;
}

function originText(steps, cell, axes) {
  const [{ route, request, reply }] = steps;
  const taps = tapsOf(cell, axes, request.footprint).filter((tap) => !isOverhang(tap, axes));
  const values = taps.map((tap) => paddedValue(request, tap, axes));
  if (request.weight) return productsText(request, values);
  const held = values.filter((value) => value !== undefined);
  const counted = held.filter((value) => !isNodata(request, value));
  const { min_count = 1 } = request;
  if (counted.length < min_count) {
    return `, which is nodata: its window has ${plural(counted.length, "counted cell")}, and needs ${min_count}`;
  }
  if (reply.indices) return winnerText(steps, cell);
  if (route.startsWith("median")) return medianText(counted);
  if (route.startsWith("mode")) return modeText(counted, valueAt(reply.output, cell));
  return meanText(request, counted, values.length - held.length);
}

export function readout(steps, name, cell, axes) {
  const remark = needsCeilMode(cell, axes) ? ". Only ceil_mode gives this output: its window hangs over the end" : "";
  return `${named(name, cell)} = ${outputText(steps[0], cell)}${originText(steps, cell, axes)}${remark}`;
}
