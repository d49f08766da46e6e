// The input, the output, and the window that joins one output cell to its inputs.

import { Refusal } from "./api.js";
import { byId } from "./dom.js";
import { clamp, copiedCell, count, flatten, inside, nearestWindow, tapsOf, unflatten, windowAxes } from "./geometry.js";
import { Grid, numberText } from "./grid.js";

const MOST_DRAWN_CELLS = 4096;
const MOST_TERMS = 27;
// Each key's axis, counted from the last, and its step.
const KEYS = {
  ArrowLeft: [1, -1],
  ArrowRight: [1, 1],
  ArrowUp: [2, -1],
  ArrowDown: [2, 1],
  PageUp: [3, -1],
  PageDown: [3, 1],
  Home: [1, -Infinity],
  End: [1, Infinity],
};

const planeOf = (tensor) => tensor.shape.slice(2);
const valueAt = (tensor, cell) => tensor.data[flatten(cell, planeOf(tensor))];
const named = (name, cell) => `${name}[${cell.join(", ")}]`;
const titled = (name, tensor) => `${name} ${planeOf(tensor).join(" × ")}`;

function tensorGrid(name, tensor, onPoint) {
  const describe = (cell) => ({
    text: numberText(valueAt(tensor, cell)),
    kind: valueAt(tensor, cell) === 0 ? "zero" : "",
  });
  return new Grid({ title: titled(name, tensor), sizes: planeOf(tensor), describe, onPoint });
}

const isOverhang = (cell, axes) => axes.some(({ size, after }, axis) => cell[axis] >= size + after);

/** Undefined over padding that holds no copy. */
function paddedValue({ input, padding_mode }, cell) {
  const copied = copiedCell(cell, planeOf(input), padding_mode);
  return inside(copied, planeOf(input)) ? valueAt(input, copied) : undefined;
}

function paddedGrid(request, axes, onPoint) {
  const { input } = request;
  const describe = (cell) => {
    const value = paddedValue(request, cell);
    const text = value === undefined ? "" : numberText(value);
    return inside(cell, planeOf(input)) ? { text } : { text, kind: isOverhang(cell, axes) ? "overhang" : "padding" };
  };
  const [sizes, starts] = [axes.map(({ drawn }) => drawn), axes.map(({ before }) => -before)];
  return new Grid({ title: titled("input", input), sizes, starts, describe, onPoint });
}

const sumText = (terms) => [...terms.slice(0, MOST_TERMS), ...(terms.length > MOST_TERMS ? ["…"] : [])].join(" + ");

const productsText = (request, taps) =>
  sumText(taps.map((tap, at) => `${numberText(paddedValue(request, tap) ?? 0)} × ${numberText(request.weight.data[at])}`));

function meanText({ input, count_include_pad = true }, taps, axes) {
  const real = taps.filter((tap) => inside(tap, planeOf(input)));
  const counted = count_include_pad ? taps.filter((tap) => !isOverhang(tap, axes)) : real;
  return `(${sumText(real.map((tap) => numberText(valueAt(input, tap))))}) / ${counted.length}`;
}

let selected = [];

/** `steps` are the calls that `runOperator` made. */
export function drawDiagram([{ request, reply }, unpooling]) {
  const { input, weight } = request;
  const { output, indices } = reply;
  const axes = windowAxes(request, planeOf(input), planeOf(output));
  if (count(planeOf(output)) > MOST_DRAWN_CELLS) {
    throw new Refusal(`the output has over ${MOST_DRAWN_CELLS} cells, too many to draw`);
  }
  if (count(axes.map(({ drawn }) => drawn)) > MOST_DRAWN_CELLS) {
    throw new Refusal(`with its padding the input has over ${MOST_DRAWN_CELLS} cells, too many to draw`);
  }
  const selectNear = (cell) => select(nearestWindow(cell, axes));
  const outputName = unpooling ? "pooled" : "output";
  const grids = {
    input: paddedGrid(request, axes, selectNear),
    weight: weight && tensorGrid("weight", weight),
    output: tensorGrid(outputName, output, select),
    indices: indices && tensorGrid("indices", indices, select),
    unpooled: unpooling && tensorGrid("unpooled", unpooling.reply.output, selectNear),
  };

  let shown = null;
  function select(cell) {
    if (shown === cell.join()) return;
    [selected, shown] = [cell, cell.join()];
    const taps = tapsOf(cell, axes);
    grids.input.mark("tap", taps);
    grids.output.mark("winner", [cell]);
    grids.output.moveTabStop(cell);
    let text = `${named(outputName, cell)} = ${numberText(valueAt(output, cell))}`;
    if (weight) {
      text += ` = ${productsText(request, taps)}`;
    } else if (!indices) {
      text += ` = ${meanText(request, taps, axes)}`;
    } else {
      const winner = unflatten(valueAt(indices, cell), planeOf(input));
      grids.indices.mark("winner", [cell]);
      for (const grid of [grids.input, grids.unpooled]) grid?.mark("winner", [winner]);
      text += `, from ${named("input", winner)}, whose index is ${valueAt(indices, cell)}`;
      if (unpooling) text += `; it goes back to ${named("unpooled", winner)}`;
    }
    byId("readout").textContent = text;
  }

  const within = (cell) => axes.map(({ out }, axis) => clamp(cell[axis] ?? 1, 0, out - 1));
  for (const table of grids.output.node.querySelectorAll("table")) table.setAttribute("role", "grid");
  grids.output.node.addEventListener("keydown", (event) => {
    if (!KEYS[event.key] || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    const [fromLast, step] = KEYS[event.key];
    select(within(selected.map((at, axis) => (axis === axes.length - fromLast ? at + step : at))));
  });
  byId("grids").replaceChildren(...Object.values(grids).flatMap((grid) => grid?.node ?? []));
  select(within(selected));
}
