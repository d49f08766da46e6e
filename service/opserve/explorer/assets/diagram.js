// This module draws the input, the output, and the window that joins one output cell to its inputs.

import { Refusal } from "./api.js";
import { byId } from "./dom.js";
import { clamp, count, inside, windowAxes, windowsHolding, withWindow } from "./geometry.js";
import { Grid, numberText } from "./grid.js";
import { isNodata, isOverhang, named, needsCeilMode, paddedValue } from "./readout.js";
import { planeOf, readout, roundingText, valueAt, windowOf, winnerOf } from "./readout.js";

const MOST_DRAWN_CELLS = 4096;
// Each key has an axis, counted from the last, and a step along it.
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

const titled = (name, tensor) => `${name} ${planeOf(tensor).join(" × ")}`;

function tensorGrid(name, tensor, onPoint, overrides = () => ({})) {
  const describe = (cell) => ({
    text: numberText(valueAt(tensor, cell)),
    kind: valueAt(tensor, cell) === 0 ? "zero" : "",
    ...overrides(cell),
  });
  return new Grid({ title: titled(name, tensor), sizes: planeOf(tensor), describe, onPoint });
}

function paddedGrid(request, axes, onPoint) {
  const { input } = request;
  const describe = (cell) => {
    const value = paddedValue(request, cell, axes);
    const text = value === undefined ? "" : numberText(value);
    const place = inside(cell, planeOf(input)) ? "" : isOverhang(cell, axes) ? "overhang" : "padding";
    return { text, kind: isNodata(request, value) ? `${place} missing` : place };
  };
  const [sizes, starts] = [axes.map(({ drawn }) => drawn), axes.map(({ before }) => -before)];
  return new Grid({ title: titled("input", input), sizes, starts, describe, onPoint });
}

function checkSize(output, axes) {
  if (count(planeOf(output)) > MOST_DRAWN_CELLS) {
    throw new Refusal(`the output has over ${MOST_DRAWN_CELLS} cells, too many to draw`);
  }
  if (count(axes.map(({ drawn }) => drawn)) > MOST_DRAWN_CELLS) {
    throw new Refusal(`with its padding the input has over ${MOST_DRAWN_CELLS} cells, too many to draw`);
  }
}

let selected = []; // This outlasts a diagram, so that a slider does not move the window.

class Diagram {
  #steps;
  #axes;
  #grids;
  #outputName;
  #pointedAt = null;

  constructor(steps) {
    const [{ request, reply }, unpooling] = steps;
    const axes = windowAxes(request, planeOf(request.input), planeOf(reply.output));
    checkSize(reply.output, axes);
    [this.#steps, this.#axes, this.#outputName] = [steps, axes, unpooling ? "pooled" : "output"];
    const pointAt = (name) => (cell, isTap) => this.#point(name, cell, isTap);
    const ceilMark = (cell) => (needsCeilMode(cell, axes) ? { kind: "overhang" } : {});
    const outputCell = (cell) => ({
      ...(isNodata(request, valueAt(reply.output, cell)) ? { kind: "missing" } : {}),
      ...ceilMark(cell),
    });
    this.#grids = {
      input: paddedGrid(request, axes, pointAt("input")),
      weight: request.weight && tensorGrid("weight", request.weight),
      output: tensorGrid(this.#outputName, reply.output, pointAt("output"), outputCell),
      indices: reply.indices && tensorGrid("indices", reply.indices, pointAt("indices"), ceilMark),
      unpooled: unpooling && tensorGrid("unpooled", unpooling.reply.output, pointAt("unpooled")),
    };
  }

  show() {
    const { output } = this.#grids;
    for (const table of output.node.querySelectorAll("table")) table.setAttribute("role", "grid");
    output.node.addEventListener("keydown", (event) => this.#press(event));
    byId("grids").replaceChildren(...Object.values(this.#grids).flatMap((grid) => grid?.node ?? []));
    byId("grids").classList.toggle("volumes", this.#isVolume);
    const [{ request }] = this.#steps;
    const hasOverhang = this.#axes.some(({ out, fitting }) => out > fitting);
    byId("ceil-hint").hidden = !hasOverhang;
    byId("idle-ceil-hint").hidden = hasOverhang || !request.ceil_mode;
    byId("nodata-hint").hidden = !("nodata" in request);
    byId("rounding-hint").textContent = roundingText(request.input);
    byId("depth-row").hidden = !this.#isVolume;
    byId("depth").max = this.#axes[0].out - 1;
    byId("depth").oninput = ({ target }) => this.#select([target.valueAsNumber, ...selected.slice(1)]);
    this.#select(selected);
  }

  get #isVolume() {
    return this.#axes.length === 3;
  }

  #press(event) {
    if (!KEYS[event.key] || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    const [fromLast, step] = KEYS[event.key];
    this.#select(selected.map((at, axis) => (axis === this.#axes.length - fromLast ? at + step : at)));
  }

  #outputFor(gridName, cell) {
    if (gridName === "output" || gridName === "indices") return cell;
    const [pooling] = this.#steps;
    const holding = windowsHolding(cell, this.#axes, pooling.request.footprint);
    const sources = gridName === "unpooled" ? holding.filter((output) => this.#wins(cell, output)) : [];
    const outputs = sources.length ? sources : holding;
    const isAtThisDepth = ([depth]) => this.#isVolume && depth === selected[0];
    return outputs.find(isAtThisDepth) ?? outputs[0];
  }

  #wins(cell, output) {
    return winnerOf(this.#steps[0], output).join() === cell.join();
  }

  #point(gridName, cell, isTap) {
    if (!isTap && this.#pointedAt === named(gridName, cell)) return;
    this.#pointedAt = named(gridName, cell);
    const output = this.#outputFor(gridName, cell);
    if (!output) {
      this.#mark([], [], [], []);
      byId("readout").textContent = `${named(gridName, cell)} is in no window`;
      return;
    }
    this.#select(output, this.#grids[gridName]);
    if (gridName === "unpooled" && !this.#wins(cell, output)) {
      byId("readout").textContent = `${named(gridName, cell)} = 0, as ${named("input", cell)} won no window`;
    }
    if (isTap && gridName !== "input") {
      const marks = this.#grids.input.node;
      (marks.querySelector(".winner") ?? marks.querySelector(".tap")).scrollIntoView({ block: "nearest" });
    }
  }

  #mark(outputs, taps, winners, ignored) {
    const { input, output, indices, unpooled } = this.#grids;
    for (const grid of [output, indices]) grid?.mark("winner", outputs);
    for (const grid of [input, unpooled]) {
      grid?.mark("tap", taps);
      grid?.mark("winner", winners);
    }
    input.mark("ignored", ignored);
  }

  /** Mark an output and its window, and bring them into view. `pointedGrid` does not move under the pointer. */
  #select(wanted, pointedGrid = null) {
    const cell = this.#axes.map(({ out }, axis) => clamp(wanted[axis] ?? 1, 0, out - 1));
    selected = cell;
    if (!pointedGrid) this.#pointedAt = null;
    const { input, output, indices, unpooled } = this.#grids;
    const movable = (...grids) => grids.filter((grid) => grid && grid !== pointedGrid);
    const hadFocus = output.node.contains(document.activeElement);
    const window = windowOf(this.#steps[0], cell, this.#axes);
    const taps = window.taps.map((tap) => tap.cell);
    this.#mark([cell], taps, window.picked, window.ignored);
    if (this.#isVolume) {
      for (const grid of movable(input, unpooled)) grid.showSlicesOf([...taps, ...window.picked]);
      for (const grid of movable(output, indices)) grid.showSlicesOf([cell]);
      byId("depth").value = cell[0];
    }
    output.moveTabStop(cell, hadFocus);
    for (const grid of movable(input, output, indices, unpooled)) grid.scrollToMarks();
    byId("readout").textContent = readout(this.#steps, this.#outputName, cell, this.#axes, window);
  }
}

/** Draw the calls that `runOperator` made. */
export function drawDiagram(steps) {
  const diagram = new Diagram(steps.map((step) => ({ ...step, request: withWindow(step.request) })));
  byId("diagram").hidden = false;
  diagram.show();
}

export function clearDiagram() {
  byId("diagram").hidden = true;
  byId("grids").replaceChildren();
  byId("readout").textContent = "";
}
