// This module draws a tensor as tables, one for each depth.

import { element, figure } from "./dom.js";
import { range } from "./geometry.js";

const FLOAT32_DIGITS = 9;
const SHORT = { Infinity: "inf", "-Infinity": "-inf" };

/** Return the fewest digits that mean this float32, so that a typed value reads as it was typed. */
export function numberText(value) {
  if (typeof value === "string") return SHORT[value] ?? value;
  if (Number.isSafeInteger(value)) return String(value);
  const roundings = range(FLOAT32_DIGITS, 1).map((digits) => Number(value.toPrecision(digits)));
  return String(roundings.find((rounded) => Math.fround(rounded) === Math.fround(value)) ?? roundings.at(-1));
}

export class Grid {
  #nodes = new Map();

  /** `describe(cell)` gives a cell's `{text, kind}`. `onPoint(cell, isTap)` is called when one is pointed at. */
  constructor({ title, sizes, starts = sizes.map(() => 0), describe, onPoint = () => {} }) {
    const positions = sizes.map((size, axis) => range(size, starts[axis]));
    const [depths, rows, columns] = [[null], [null], ...positions].slice(-3);
    const cellNode = (...place) => {
      const cell = place.filter((at) => at !== null);
      const { text, kind = "" } = describe(cell);
      const node = element("td", { class: kind, "data-cell": cell.join() }, text);
      // A finger that moves is scrolling, so it points only by a tap.
      node.addEventListener("pointermove", ({ pointerType }) => pointerType === "mouse" && onPoint(cell, false));
      node.addEventListener("pointerup", ({ pointerType }) => onPoint(cell, pointerType !== "mouse"));
      this.#nodes.set(cell.join(), node);
      return node;
    };
    const heading = (scope, at) => element("th", { scope }, String(at ?? ""));
    const slice = (depth) =>
      element(
        "table",
        { "aria-label": depth === null ? title : `${title}, depth ${depth}`, "data-depth": depth },
        depth === null ? [] : element("caption", {}, `depth ${depth}`),
        element(
          "tr",
          {},
          heading("col", null),
          columns.map((column) => heading("col", column)),
        ),
        rows.map((row) =>
          element(
            "tr",
            {},
            heading("row", row),
            columns.map((column) => cellNode(depth, row, column)),
          ),
        ),
      );
    this.node = figure(title, element("div", { class: "slices" }, depths.map(slice)));
  }

  at(cell) {
    return this.#nodes.get(cell.join());
  }

  /** Give `cells`, and no others, the class `kind`. */
  mark(kind, cells) {
    for (const node of this.node.querySelectorAll(`.${kind}`)) node.classList.remove(kind);
    for (const cell of cells) this.at(cell)?.classList.add(kind);
  }

  /** Show only the slices of a 3d grid that hold these cells. */
  showSlicesOf(cells) {
    const depths = cells.map(([depth]) => String(depth));
    for (const table of this.node.querySelectorAll("table")) table.hidden = !depths.includes(table.dataset.depth);
  }

  /** Scroll the grid sideways, but not the page, until the marked cells are in view. The winner comes first. */
  scrollToMarks() {
    const scroller = this.node.querySelector(".slices");
    const taps = [...scroller.querySelectorAll(".tap")];
    for (const node of [taps.at(-1), taps[0], scroller.querySelector(".winner")].filter(Boolean)) {
      const [box, view] = [node.getBoundingClientRect(), scroller.getBoundingClientRect()];
      scroller.scrollLeft += Math.min(0, box.left - view.left) + Math.max(0, box.right - view.right);
    }
  }

  /** Make `cell` the grid's one stop for the Tab key. */
  moveTabStop(cell, hadFocus) {
    const previous = this.node.querySelector("[tabindex]");
    const node = this.at(cell);
    if (node === previous) return;
    node.tabIndex = 0;
    if (hadFocus) node.focus();
    previous?.removeAttribute("tabindex");
  }
}
