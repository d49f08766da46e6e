// This module reads and sets single fields of the form.

import { byId } from "./dom.js";
import { withPlainMinus } from "./values.js";

export const form = byId("controls");

export const chosenFamily = () => form.elements.family?.value;
export const chosenRank = () => Number(form.elements.rank.value);

export function chooseRank(rank) {
  form.elements.rank.value = rank;
}

/** Read 3, 0.5, 3,5, 3x5, [3, 5], 0:1,0:1 or [[0, 1], [0, 1]]. Other text goes to the service as it is. */
export function readField(name) {
  const text = withPlainMinus(byId(name).value).trim().toLowerCase();
  const paired = text.replace(/(?<=.)[[(]\s*(\d+)\s*,\s*(\d+)\s*[\])]/g, "$1:$2");
  const words = paired.split(/[\s,x×[\]()]+/).filter(Boolean);
  if (!words.length || !words.every((word) => /^-?(\d+:\d+|\d+\.?\d*|\.\d+)$/.test(word))) return text;
  const entries = words.map((word) => (word.includes(":") ? word.split(":").map(Number) : Number(word)));
  return entries.length === 1 && !Array.isArray(entries[0]) ? entries[0] : entries;
}

/** Set a slider's box, and move the slider to its first number. */
export function setField(name, text) {
  const slider = byId(`${name}-slider`);
  if (byId(name).value !== text) byId(name).value = text;
  slider.value = parseFloat(text) || slider.min;
}
