// This module builds the form, shows the chosen operator's fields, and reads them.

import { loadOperators } from "./catalogue.js";
import { byId, element } from "./dom.js";
import { chosenFamily, chosenRank, form, readField, setField } from "./fields.js";
import { readFootprint, showFootprint } from "./footprint.js";
import { countsPaddingByDefault, lengths } from "./geometry.js";
import { recall, remember } from "./memory.js";
import { readNumber } from "./values.js";

const SLIDERS = {
  size: { label: "input size", min: 1, max: 12, value: 6 },
  kernel_size: { min: 1, max: 7, value: 3 },
  stride: { min: 1, max: 5, value: 2 },
  padding: { min: 0, max: 4, value: 1 },
  dilation: { min: 1, max: 4, value: 1 },
  output_size: { min: 1, max: 12, value: 4 },
  q: { min: 0, max: 1, step: 0.05, value: 0.25 },
  ddof: { min: 0, max: 2, value: 0 },
  sigma: { min: 0, max: 2, step: 0.1, value: 0.6 },
  truncate: { min: 1, max: 4, step: 0.5, value: 4 },
};
const SINGLE_NUMBERS = ["q", "truncate", "nodata", "min_count"]; // These take no list, so a comma is a decimal mark.
const COUNTING_FIELDS = ["footprint", "pool_padding_mode", "nodata", "min_count", "holes"];
// A request leaves these values out.
const DEFAULTS = { ceil_mode: false, min_count: 1 };
// Unpooling shows the window of the pooling that it undoes.
const UNPOOLING_FIELDS = ["kernel_size", "stride", "padding", "dilation", "ceil_mode"];

const operators = new Map();
let hasChosenDivisor = recall("has chosen divisor") ?? false;

export const hasOperators = () => operators.size > 0;

function addSlider(name, { label = name, ...limits }) {
  const slider = element("input", { type: "range", id: `${name}-slider`, "aria-label": `${label} slider`, ...limits });
  const text = element("input", { type: "text", id: name, value: limits.value, "aria-describedby": `${name}-error` });
  slider.addEventListener("input", () => (text.value = slider.value));
  text.addEventListener("input", () => setField(name, text.value));
  const error = element("p", { id: `${name}-error`, class: "error", role: "alert" });
  byId("sliders").append(
    element(
      "div",
      { class: "slider", "data-field": name },
      element("label", { for: name }, label),
      slider,
      text,
      error,
    ),
  );
}

const rows = () => [...form.querySelectorAll("[data-field]")];
const controlNames = () => [...new Set(rows().map(({ dataset }) => dataset.field))];
const readKernel = () => lengths(readField("kernel_size"), chosenRank());

/** Return the names of the chosen operator's controls. */
function ownControls() {
  if (chosenFamily() === "maxunpool") return UNPOOLING_FIELDS;
  const { fields } = operators.get(chosenFamily());
  // A pooling's padding may hold no cells, so its mode has a control of its own, among those for the cells that count.
  const names = Object.keys(fields).map((name) =>
    name === "padding_mode" && fields.footprint ? `pool_${name}` : name,
  );
  return controlNames().filter((name) => names.includes(name));
}

/** Return a control's value as a request has it, or undefined if it is blank. */
function readOption(name) {
  if (name === "footprint") return readFootprint(readKernel());
  const { type, checked, value } = form.elements[name];
  if (type === "checkbox") return checked;
  const text = value.trim();
  // The service refuses text that is no number, and says why.
  if (SINGLE_NUMBERS.includes(name) && text) return readNumber(text.replace(/,(?!\d{3}$)|(?<=^0),/, ".")) ?? text;
  return name in SLIDERS ? readField(name) : text || undefined;
}

/** Return the operator and its options, which the grid and the picture share. */
export function readOperator() {
  const entries = ownControls().map((name) => [name.replace("pool_", ""), readOption(name)]);
  const options = Object.fromEntries(entries.filter(([name, value]) => ![undefined, DEFAULTS[name]].includes(value)));
  if (options.count_include_pad === countsPaddingByDefault(options)) delete options.count_include_pad;
  return { family: chosenFamily(), rank: chosenRank(), filter: form.elements.filter.value, options };
}

const controls = () => [...form.querySelectorAll("input, select, textarea")];
const keyOf = ({ id, name, type, value }) => (type === "radio" ? `${name} ${value}` : id || name);
const stateName = (control) => (["radio", "checkbox"].includes(control.type) ? "checked" : "value");

function recallForm() {
  const kept = recall("form") ?? {};
  for (const control of controls()) control[stateName(control)] = kept[keyOf(control)] ?? control[stateName(control)];
}

/** Show only the chosen operator's controls, and remember the form. */
export function updateForm() {
  const { fields } = operators.get(chosenFamily());
  const shown = ["size", ...ownControls(), ...(fields.weight ? ["filter"] : [])];
  for (const row of rows()) row.hidden = !shown.includes(row.dataset.field);
  byId("counted").hidden = !COUNTING_FIELDS.some((name) => shown.includes(name));
  // The first choice stands for the operator's own default, so that mode is not listed again.
  const [byDefault, ...modes] = form.elements.padding_mode.options;
  byDefault.text = fields.padding_mode?.default ?? "default";
  for (const mode of modes) mode.hidden = mode.text === byDefault.text;
  if (!hasChosenDivisor) {
    const window = { padding: readOption("padding"), nodata: readOption("nodata") };
    form.elements.count_include_pad.checked = countsPaddingByDefault(window);
  }
  showFootprint(readKernel());
  remember("form", Object.fromEntries(controls().map((control) => [keyOf(control), control[stateName(control)]])));
}

/** Add a button for each of the service's operators, and show the form as the user left it. */
export async function addOperators(signal) {
  const offered = await loadOperators(controlNames(), signal);
  signal.throwIfAborted();
  for (const operator of offered) {
    operators.set(operator.family, operator);
    const button = element("input", { type: "radio", name: "family", value: operator.family });
    byId("operators").append(element("label", {}, button, operator.label));
  }
  form.elements.family.value = offered[0].family;
  recallForm();
  byId("counted").open = COUNTING_FIELDS.some((name) => ![undefined, DEFAULTS[name]].includes(readOption(name)));
  form.hidden = false;
}

export function setUpControls(onChange) {
  for (const [name, slider] of Object.entries(SLIDERS)) addSlider(name, slider);
  form.elements.count_include_pad.addEventListener("input", () =>
    remember("has chosen divisor", (hasChosenDivisor = true)),
  );
  form.addEventListener("input", onChange);
  form.addEventListener("submit", (event) => event.preventDefault());
}
