// One tensor's plane as tables: one table for each depth.

import { element, figure } from "./dom.js";
import { range } from "./geometry.js";

const SHORT = { Infinity: "inf", "-Infinity": "-inf" };

export const numberText = (value) =>
  typeof value === "string"
    ? (SHORT[value] ?? value)
    : String(Number(value.toPrecision(Math.abs(value) < 100 ? 3 : 7)));

export class Grid {
  #nodes = new Map();

  /** `describe(cell)` gives a cell's `{text, kind}`. `onPoint(cell)` hears of the pointer. */
  constructor({ title, sizes, starts = sizes.map(() => 0), describe, onPoint = () => {} }) {
    const positions = sizes.map((size, axis) => range(size, starts[axis]));
    const [depths, rows, columns] = [[null], [null], ...positions].slice(-3);
    const cellNode = (...place) => {
      const cell = place.filter((at) => at !== null);
      const { text, kind = "" } = describe(cell);
      const node = element("td", { class: kind, "data-cell": cell.join() }, text);
      for (const event of ["pointermove", "pointerdown", "focus"]) node.addEventListener(event, () => onPoint(cell));
      this.#nodes.set(cell.join(), node);
      return node;
    };
    const heading = (scope, at) => element("th", { scope }, String(at ?? ""));
    const slice = (depth) =>
      element(
        "table",
        { "aria-label": depth === null ? title : `${title}, depth ${depth}` },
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

  /** Gives `cells`, and no others, the class `kind`. */
  mark(kind, cells) {
    for (const node of this.node.querySelectorAll(`.${kind}`)) node.classList.remove(kind);
    for (const cell of cells) this.at(cell).classList.add(kind);
  }

  /** Makes `cell` the grid's one stop for the Tab key. */
  moveTabStop(cell) {
    const previous = this.node.querySelector("[tabindex]");
    const node = this.at(cell);
    if (node === previous) return;
    node.tabIndex = 0;
    if (previous === document.activeElement) node.focus();
    previous?.removeAttribute("tabindex");
  }
}
