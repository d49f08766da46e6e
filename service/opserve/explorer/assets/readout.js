// This module says where one output comes from: which cells count, which one is picked, and the same in words.

import { copiedCell, countsPaddingByDefault, flatten, inside, sum, tapsOf, unflatten } from "./geometry.js";
import { numberText } from "./grid.js";

const MOST_TERMS = 27;

export const planeOf = (tensor) => tensor.shape.slice(2);
export const valueAt = (tensor, cell) => tensor.data[flatten(cell, planeOf(tensor))];
export const named = (name, cell) => `${name}[${cell.join(", ")}]`;
export const isOverhang = (cell, axes) => axes.some(({ size, after }, axis) => cell[axis] >= size + after);
export const needsCeilMode = (output, axes) => axes.some(({ fitting }, axis) => output[axis] >= fitting);

// Adding 0 makes -0 into 0.
const asStored = (value, { dtype }) => (dtype === "float32" ? Math.fround(value) : Number(value)) + 0;

export const isNodata = ({ input, nodata }, value) =>
  nodata !== undefined && value !== undefined && Object.is(asStored(value, input), asStored(nodata, input));

/** Return a note on the first value that float32 rounds, or nothing if it keeps every digit that was typed. */
export function roundingText({ dtype, data }) {
  const storedText = (value) => numberText(Math.fround(value));
  const isRounded = (value) => Number.isFinite(value) && Number(storedText(value)) !== value;
  const typed = dtype === "float32" && data.find(isRounded);
  return typed ? `float32 keeps about 7 digits, so it holds ${typed} as ${storedText(typed)}.` : "";
}

/** Return the input cell that an output's index names, or null if there is none. */
export function winnerOf({ request, reply }, cell) {
  const index = reply.indices ? valueAt(reply.indices, cell) : -1;
  return index < 0 ? null : unflatten(index, planeOf(request.input));
}

/** Return the value at a place in the padded input. It is undefined over padding that holds no cell. */
export function paddedValue({ input, padding_mode }, cell, axes) {
  if (isOverhang(cell, axes)) return undefined;
  const copied = copiedCell(cell, planeOf(input), padding_mode);
  return inside(copied, planeOf(input)) ? valueAt(input, copied) : padding_mode && 0;
}

const countsPadding = ({ route, request }) =>
  Boolean(request.weight) ||
  (route.startsWith("avg") && (request.count_include_pad ?? countsPaddingByDefault(request)));

/** Return the taps that a median, a quantile or a mode picks, among the `counted` ones. */
function pickedTaps({ route, request }, counted, result) {
  const holders = counted.filter(({ value }) =>
    Object.is(asStored(value, request.input), asStored(result, request.input)),
  );
  if (route.startsWith("mode")) return holders;
  if (!/^(median|quantile)/.test(route)) return [];
  // Of equal cells, the one at the wanted rank is picked, as if they were sorted in scan order.
  const smaller = counted.filter(({ value }) => asStored(value, request.input) < asStored(result, request.input));
  return holders.slice(result === "NaN" ? 0 : rankOf(request, counted) - smaller.length).slice(0, 1);
}

const rankOf = ({ q = 0.5 }, counted) => Math.floor(q * (counted.length - 1));

/** Return why an output is a hole, or nothing if it is not one. */
function holeCause(request, cell, taps, counted) {
  if (!("nodata" in request)) return "";
  if (request.holes === "keep" && isNodata(request, valueAt(request.input, cell))) {
    return `${named("input", cell)} is, and holes are kept`;
  }
  if (request.weight) return taps.some(({ value }) => isNodata(request, value)) ? "its window has a hole" : "";
  const { min_count = 1 } = request;
  return counted.length < min_count
    ? `its window has ${plural(counted.length, "counted cell")}, and needs ${min_count}`
    : "";
}

/**
 * Describe the window of one output.
 *
 * `taps` lie under its footprint, and `counted` are those that hold a value other than nodata. Both have entries
 * `{cell, value}`. `ignored` are the cells of its box that play no part, and `picked` those whose value is the result.
 */
export function windowOf(step, cell, axes) {
  const { request, reply } = step;
  const withValue = (tap) => ({ cell: tap, value: paddedValue(request, tap, axes) });
  const taps = tapsOf(cell, axes, request.footprint).map(withValue);
  const counted = taps.filter(({ value }) => value !== undefined && !isNodata(request, value));
  const padding = taps.filter((tap) => tap.value === undefined && !isOverhang(tap.cell, axes) && countsPadding(step));
  const used = new Set([...counted, ...padding].map((tap) => String(tap.cell)));
  const ignored = tapsOf(cell, axes).filter((tap) => !used.has(String(tap)));
  const hole = holeCause(request, cell, taps, counted);
  const winner = winnerOf(step, cell);
  const picked = winner ? [winner] : pickedTaps(step, counted, valueAt(reply.output, cell)).map((tap) => tap.cell);
  return { taps, counted, ignored, hole, picked: hole ? [] : picked, divisor: counted.length + padding.length };
}

const listed = (terms, between) =>
  [...terms.slice(0, MOST_TERMS), ...(terms.length > MOST_TERMS ? ["…"] : [])].join(between);
const texts = (values) => values.map((value) => numberText(value));
const plural = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;

function productsText({ weight }, values) {
  const products = values.map((value, at) => `${numberText(value ?? 0)} × ${numberText(weight.data[at])}`);
  return ` = ${listed(products, " + ")}`;
}

function meanText(request, counted, divisor) {
  const isMoved = isNodata(request, sum(counted.map(Number)) / divisor) && request.nodata !== "NaN";
  const remark = isMoved ? ", moved to the next float32 so that it is not nodata" : "";
  return ` = (${listed(texts(counted), " + ")}) / ${divisor}${remark}`;
}

function quantileText(request, counted) {
  if (counted.includes("NaN")) return ", as its window has a NaN";
  const sorted = listed(texts([...counted].sort((first, second) => first - second)), ", ");
  if ("q" in request)
    return `, at rank floor(${request.q} × ${counted.length - 1}) = ${rankOf(request, counted)} of ${sorted}`;
  return `, the ${counted.length % 2 ? "" : "lower "}middle of ${sorted}`;
}

function deviationText({ ddof }, counted) {
  if (counted.length <= ddof)
    return `, as its window has ${plural(counted.length, "counted cell")} and ddof is ${ddof}`;
  return `, the standard deviation of ${listed(texts(counted), ", ")}, dividing by ${counted.length - ddof}`;
}

const gaussianText = (cell, counted) =>
  `, a mean of ${plural(counted.length, "cell")}, weighted by their nearness to ${named("input", cell)}`;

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

function originText(steps, cell, { taps, counted, hole, divisor }) {
  const [{ route, request, reply }] = steps;
  const values = counted.map(({ value }) => value);
  if (hole) return `, which is nodata: ${hole}`;
  if (request.weight)
    return productsText(
      request,
      taps.map(({ value }) => value),
    );
  if (reply.indices) return winnerText(steps, cell);
  if (/^(median|quantile)/.test(route)) return quantileText(request, values);
  if (route.startsWith("mode")) return modeText(values, valueAt(reply.output, cell));
  if (route.startsWith("std")) return deviationText(request, values);
  if (route.startsWith("gaussian")) return gaussianText(cell, values);
  return route.includes("avg") ? meanText(request, values, divisor) : "";
}

/** Return one output's value and where it comes from, in words. `window` is what `windowOf` gives for it. */
export function readout(steps, name, cell, axes, window) {
  const value = numberText(valueAt(steps[0].reply.output, cell));
  const remark = needsCeilMode(cell, axes) ? ". Only ceil_mode gives this output: its window hangs over the end" : "";
  return `${named(name, cell)} = ${value}${originText(steps, cell, window)}${remark}`;
}
