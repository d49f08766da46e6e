// The input, the output, and the window that joins one output cell to its inputs.

import { Refusal } from "./api.js";
import { byId } from "./dom.js";
import { clamp, count, flatten, inside, nearestWindow, tapsOf, unflatten, windowAxes } from "./geometry.js";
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

function paddedGrid(input, axes, onPoint) {
  const describe = (cell) => {
    if (inside(cell, planeOf(input))) return { text: numberText(valueAt(input, cell)) };
    const padding = axes.every(({ size, after }, axis) => cell[axis] < size + after);
    return { text: "", kind: padding ? "padding" : "overhang" };
  };
  const [sizes, starts] = [axes.map(({ drawn }) => drawn), axes.map(({ before }) => -before)];
  return new Grid({ title: titled("input", input), sizes, starts, describe, onPoint });
}

function sumText(input, weight, taps) {
  const terms = taps.map((tap, at) => {
    const value = inside(tap, planeOf(input)) ? valueAt(input, tap) : 0;
    return `${numberText(value)} × ${numberText(weight.data[at])}`;
  });
  return [...terms.slice(0, MOST_TERMS), ...(terms.length > MOST_TERMS ? ["…"] : [])].join(" + ");
}

let selected = [];

/** `steps` are the calls that `runOperator` made. */
export function drawDiagram([{ request, reply }, unpooling]) {
  const { input, weight } = request;
  const { output, indices } = reply;
  const axes = windowAxes(request, planeOf(input), planeOf(output));
  if (count(axes.map(({ drawn }) => drawn)) > MOST_DRAWN_CELLS) {
    throw new Refusal(`with its padding the input has over ${MOST_DRAWN_CELLS} cells, too many to draw`);
  }
  const selectNear = (cell) => select(nearestWindow(cell, axes));
  const outputName = unpooling ? "pooled" : "output";
  const grids = {
    input: paddedGrid(input, axes, selectNear),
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
      text += ` = ${sumText(input, weight, taps)}`;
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
