// This module keeps the box of input values and the input's size in step.

import { Refusal } from "./api.js";
import { byId } from "./dom.js";
import { chooseRank, chosenFamily, chosenRank, readField, setField } from "./fields.js";
import { count, lengths, range } from "./geometry.js";
import { recall, remember } from "./memory.js";
import { pastedValues, readTable, valuesOf } from "./values.js";

const MOST_CELLS = 1728;

const box = byId("input");
let seed = recall("seed") ?? 1;
let hasOwnValues = recall("has own values") ?? false; // Only Shuffle replaces the user's own values.

export const dtypeFor = (family) => (family === "modepool" ? "int32" : "float32");

const givenSizes = () => lengths(readField("size"), chosenRank());

function fillValues(sizes) {
  const distinct = chosenFamily() === "modepool" ? 4 : 100; // A mode needs values that repeat.
  let state = seed * 7919;
  const next = () => String((state = (state * 48271) % 2147483647) % distinct).padStart(2);
  const rows = range(count(sizes.slice(0, -1))).map(() => range(sizes.at(-1)).map(next).join(" "));
  box.value = rows.join("\n");
}

/** Return whether a block can fill these sizes without its rows being cut in other places. */
const keepsRows = ([rows, columns], sizes) =>
  rows * columns === count(sizes) && (sizes.length === 1 || rows === 1 || columns === 1 || columns === sizes.at(-1));

/** Return the input tensor. */
export function readInput() {
  const sizes = givenSizes();
  if (!sizes) throw new Refusal(`give one length, or one per axis, for at most ${MOST_CELLS} cells`, "size");
  if (count(sizes) > MOST_CELLS) {
    throw new Refusal(`this page draws at most ${MOST_CELLS} cells, and this input has ${count(sizes)}`, "size");
  }
  if (!hasOwnValues) fillValues(sizes);
  const table = readTable(box.value, count(sizes));
  const data = valuesOf(table);
  if (!keepsRows(table.shape ?? [1, data.length], sizes)) {
    const held = `there are ${data.length} values${table.shape ? `, as ${table.shape.join(" × ")}` : ""}`;
    const need = `an input of ${sizes.join(" × ")} needs ${count(sizes)}`;
    const layout = data.length === count(sizes) ? ` in rows of ${sizes.at(-1)}` : "";
    throw new Refusal(`${held}, but ${need}${layout}; change either, or press Shuffle`, "input");
  }
  return { dtype: dtypeFor(chosenFamily()), shape: [1, 1, ...sizes], data };
}

/** Set the size to the shape of the box's values, if they have one. */
function followValues() {
  const sizes = givenSizes() ?? [];
  let shape;
  try {
    ({ shape } = readTable(box.value, count(sizes)));
  } catch {
    return; // `readInput` shows what is wrong.
  }
  if (!shape) return;
  if (chosenRank() === 1 && !shape.includes(1)) chooseRank(2);
  const isSameVolume = sizes.length === 3 && sizes[2] === shape[1] && count(sizes) === count(shape);
  const wanted = [[count(shape)], shape, [1, ...shape]][chosenRank() - 1].join();
  if (!isSameVolume && wanted !== sizes.join()) setField("size", wanted);
}

function setOwnValues(areOwn) {
  hasOwnValues = areOwn;
  remember("has own values", areOwn);
}

/** Take values that are pasted anywhere on the page. `pasteElse` gets any other clipboard. */
function paste(event, pasteElse) {
  const { clipboardData: clipboard, target } = event;
  const text = pastedValues(clipboard);
  // In the box, a block replaces the page's own values. Anything else is pasted as in any text box.
  const isWholeBox = box.selectionEnd - box.selectionStart === box.value.length;
  const isBlock = /\t|\S\s*[\r\n]\s*\S/.test(text?.trim() ?? "");
  const replacesBox = target === box && text && (isWholeBox || (isBlock && !hasOwnValues));
  if (!replacesBox && clipboard.getData("text/plain") && target.matches("textarea, [type=text], [type=password]"))
    return;
  if (!text) return pasteElse(clipboard);
  event.preventDefault();
  box.value = text;
  box.dispatchEvent(new Event("input", { bubbles: true }));
}

export function setUpInput(onShuffle, pasteElse) {
  box.addEventListener("input", () => {
    setOwnValues(true);
    followValues();
  });
  document.addEventListener("paste", (event) => paste(event, pasteElse));
  byId("shuffle").addEventListener("click", () => {
    remember("seed", ++seed);
    setOwnValues(false);
    onShuffle();
  });
}
