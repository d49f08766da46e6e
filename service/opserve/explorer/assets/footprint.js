// This module shows the footprint as buttons, which switch its cells on and off.

import { Refusal } from "./api.js";
import { byId, element } from "./dom.js";
import { cells, count, isUnder, range } from "./geometry.js";
import { recall, remember } from "./memory.js";

const MOST_CELLS = 729;

// These cells of a drawn footprint are off. They are kept by position, so that they outlast a change of size.
let leftOut = new Set(recall("left out") ?? []);
let shownKernel = null;

function nested(kernel, tap = []) {
  if (tap.length === kernel.length) return leftOut.has(tap.join()) ? 0 : 1;
  return range(kernel[tap.length]).map((at) => nested(kernel, [...tap, at]));
}

const isDrawable = (kernel) => kernel !== null && count(kernel) <= MOST_CELLS;

/** Return the footprint as a request has it. */
export function readFootprint(kernel) {
  const choice = byId("footprint").value;
  if (choice === "box") return undefined;
  return choice === "disc" ? choice : isDrawable(kernel) ? nested(kernel) : [];
}

/** Refuse a drawn footprint that is too large. If `kernel` is null, the service says what is wrong with it. */
export function checkFootprint(footprint, kernel) {
  if (!Array.isArray(footprint) || kernel === null || isDrawable(kernel)) return;
  const cause = `this page draws footprints of at most ${MOST_CELLS} cells, and the window has ${count(kernel)}`;
  throw new Refusal(`${cause}; choose box or disc, or a smaller kernel_size`, "footprint");
}

function toggle(tap, kernel) {
  const footprint = readFootprint(kernel);
  const stateChanges = (other) => other.join() === tap.join();
  const off = cells(kernel).filter((other) => isUnder(footprint, other, kernel) === stateChanges(other));
  leftOut = new Set(off.map(String));
  remember("left out", [...leftOut]);
  byId("footprint").value = "drawn";
  byId("footprint").dispatchEvent(new Event("input", { bubbles: true }));
}

function buttons(kernel, tap = []) {
  if (tap.length === kernel.length) {
    const button = element("button", { type: "button", "aria-label": `footprint[${tap.join(", ")}]` });
    button.addEventListener("click", () => toggle(tap, kernel));
    return button;
  }
  const parts = range(kernel[tap.length]).map((at) => buttons(kernel, [...tap, at]));
  if (tap.length === kernel.length - 1) return element("div", { class: "cells" }, parts);
  return tap.length === kernel.length - 2 ? element("div", {}, parts) : parts;
}

/** Show a button for each cell of the window. `kernel` is null while `kernel_size` cannot be read. */
export function showFootprint(kernel) {
  const holder = byId("footprint-cells");
  if (!isDrawable(kernel)) {
    shownKernel = null;
    holder.replaceChildren(element("p", { class: "hint" }, `Cells can be drawn in a window of up to ${MOST_CELLS}.`));
    return;
  }
  // The buttons are kept while the size is the same, so that the focus stays on one.
  if (shownKernel !== kernel.join()) holder.replaceChildren(...[buttons(kernel)].flat());
  shownKernel = kernel.join();
  const [footprint, taps] = [readFootprint(kernel), cells(kernel)];
  holder.querySelectorAll("button").forEach((button, at) => {
    button.setAttribute("aria-pressed", isUnder(footprint, taps[at], kernel));
  });
}
