// The form, and what it asks for.

import { Refusal } from "./api.js";
import { byId, element } from "./dom.js";
import { readFootprint, showFootprint } from "./footprint.js";
import { count, range } from "./geometry.js";
import { recall, remember } from "./memory.js";

const MOST_INPUT_CELLS = 1728;
const SLIDERS = {
  size: { label: "input size", min: 1, max: 12, value: 6 },
  kernel_size: { min: 1, max: 7, value: 3 },
  stride: { min: 1, max: 5, value: 2 },
  padding: { min: 0, max: 4, value: 1 },
  dilation: { min: 1, max: 4, value: 1 },
  output_size: { min: 1, max: 12, value: 4 },
};
const WINDOW_FIELDS = ["kernel_size", "stride", "padding", "dilation", "ceil_mode"];
const COUNTING_FIELDS = ["footprint", "pool_padding_mode", "nodata", "min_count"];
const POOLING_FIELDS = [...WINDOW_FIELDS, ...COUNTING_FIELDS];
const FIELDS_OF = {
  maxpool: POOLING_FIELDS,
  minpool: POOLING_FIELDS,
  medianpool: POOLING_FIELDS,
  modepool: POOLING_FIELDS,
  avgpool: ["kernel_size", "stride", "padding", "ceil_mode", "count_include_pad", ...COUNTING_FIELDS],
  adaptive_maxpool: ["output_size"],
  adaptive_avgpool: ["output_size"],
  maxunpool: WINDOW_FIELDS,
  depthwise_conv: ["kernel_size", "stride", "padding", "dilation", "padding_mode"],
};
// A request leaves these out.
const DEFAULTS = { ceil_mode: false, count_include_pad: true, padding_mode: "zeros", min_count: 1 };

const form = byId("controls");
const chosen = (name) => form.elements[name].value;
const withPlainMinus = (text) => text.replace(/[−–]/g, "-");
let seed = 1;
let hasTypedValues = false; // those are never replaced, but by Shuffle

function addSlider(name, { label = name, min, max, value }) {
  const slider = element("input", { type: "range", min, max, value, "aria-label": `${label} slider` });
  const text = element("input", { type: "text", id: name, value, "aria-describedby": `${name}-error` });
  slider.addEventListener("input", () => (text.value = slider.value));
  text.addEventListener("input", () => (slider.value = parseInt(text.value) || min));
  const error = element("p", { id: `${name}-error`, class: "error", role: "alert" });
  byId("sliders").append(
    element("div", { class: "slider", "data-field": name }, element("label", { for: name }, label), slider, text, error),
  );
}

/** 3, 3,5, 3x5, [3, 5], 0:1,0:1 or [[0, 1], [0, 1]]. Other text goes to the service as it is. */
function readField(name) {
  const text = withPlainMinus(byId(name).value).trim().toLowerCase();
  const paired = text.replace(/(?<=.)[[(]\s*(\d+)\s*,\s*(\d+)\s*[\])]/g, "$1:$2");
  const words = paired.split(/[\s,x×[\]()]+/).filter(Boolean);
  if (!words.length || !words.every((word) => /^-?\d+(:\d+)?$/.test(word))) return text;
  const entries = words.map((word) => (word.includes(":") ? word.split(":").map(Number) : Number(word)));
  return entries.length === 1 && !Array.isArray(entries[0]) ? entries[0] : entries;
}

/** A number as a tensor's list spells it. Other text goes to the service as it is. */
function readNumber(word) {
  const text = withPlainMinus(word);
  if (/^[+-]?nan$/i.test(text)) return "NaN";
  if (/^[+-]?(inf|infinity|∞)$/i.test(text)) return text.startsWith("-") ? "-Infinity" : "Infinity";
  return Number.isFinite(Number(text)) ? Number(text) : word;
}

const readKernel = () => lengths(readField("kernel_size"), Number(chosen("rank")));

function readOption(name) {
  if (name === "footprint") return readFootprint(readKernel());
  if (COUNTING_FIELDS.includes(name)) return chosen(name).trim() ? readNumber(chosen(name).trim()) : DEFAULTS[name];
  if (name in SLIDERS) return readField(name);
  return form.elements[name].type === "checkbox" ? form.elements[name].checked : chosen(name);
}

/** One length per axis, or null if `value` is not that. */
export function lengths(value, rank) {
  const given = [value].flat();
  if (![1, rank].includes(given.length) || !given.every((length) => Number.isInteger(length) && length > 0))
    return null;
  return range(rank).map((axis) => given[axis % given.length]);
}

function readSizes() {
  const sizes = lengths(readField("size"), Number(chosen("rank")));
  if (sizes && count(sizes) <= MOST_INPUT_CELLS) return sizes;
  throw new Refusal(`give one length, or one per axis, for at most ${MOST_INPUT_CELLS} cells`, "size");
}

function fillValues(sizes) {
  const distinct = chosen("family") === "modepool" ? 4 : 100; // a mode needs values that repeat
  let state = seed * 7919;
  const next = () => String((state = (state * 48271) % 2147483647) % distinct).padStart(2);
  const rows = range(count(sizes.slice(0, -1))).map(() => range(sizes.at(-1)).map(next).join(" "));
  byId("input").value = rows.join("\n");
}

function readValues() {
  const words = byId("input")
    .value.split(/[\s,;[\]]+/)
    .filter(Boolean);
  return words.map(readNumber);
}

export const dtypeFor = (family) => (family === "modepool" ? "int32" : "float32");

/** The operator and its window, which the grid and the picture share. */
export function readOperator() {
  const options = FIELDS_OF[chosen("family")].map((name) => [name, readOption(name)]);
  const given = options.filter(([name, value]) => value !== DEFAULTS[name]);
  const window = Object.fromEntries(given.map(([name, value]) => [name.replace("pool_", ""), value]));
  return { family: chosen("family"), rank: Number(chosen("rank")), filter: chosen("filter"), window };
}

export function readInput() {
  const sizes = readSizes();
  if (!hasTypedValues) fillValues(sizes);
  const data = readValues();
  if (data.length !== count(sizes)) {
    const need = `an input of ${sizes.join(" × ")} needs ${count(sizes)}`;
    throw new Refusal(`there are ${data.length} values, but ${need}; change either, or press Shuffle`, "input");
  }
  return { dtype: dtypeFor(chosen("family")), shape: [1, 1, ...sizes], data };
}

export function setValues(text) {
  byId("input").value = text;
  byId("input").dispatchEvent(new Event("input", { bubbles: true }));
}

export function chooseRank(rank) {
  form.elements.rank.value = rank;
}

function showOwnFields() {
  const shown = ["size", ...FIELDS_OF[chosen("family")], ...(chosen("family") === "depthwise_conv" ? ["filter"] : [])];
  for (const row of form.querySelectorAll("[data-field]")) row.hidden = !shown.includes(row.dataset.field);
  showFootprint(readKernel());
}

const controls = () => [...form.querySelectorAll("input, select, textarea")];
const stateName = (control) => (["radio", "checkbox"].includes(control.type) ? "checked" : "value");

function rememberForm() {
  remember("form", { seed, hasTypedValues, states: controls().map((control) => control[stateName(control)]) });
}

function recallForm() {
  const kept = recall("form");
  if (kept?.states.length !== controls().length) return;
  ({ seed, hasTypedValues } = kept);
  controls().forEach((control, at) => (control[stateName(control)] = kept.states[at]));
}

export function setUpControls(onChange) {
  for (const [name, slider] of Object.entries(SLIDERS)) addSlider(name, slider);
  recallForm();
  byId("counted").open = COUNTING_FIELDS.some((name) => readOption(name) !== DEFAULTS[name]);
  showOwnFields();
  const changed = () => {
    showOwnFields();
    rememberForm();
    onChange();
  };
  byId("input").addEventListener("input", () => (hasTypedValues = true));
  form.addEventListener("input", changed);
  form.addEventListener("submit", (event) => event.preventDefault());
  byId("shuffle").addEventListener("click", () => {
    seed += 1;
    hasTypedValues = false;
    changed();
  });
}
