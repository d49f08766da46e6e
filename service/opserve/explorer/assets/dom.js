// This module makes elements, and shows refusals.

export const byId = (id) => document.getElementById(id);

/** Return a new element. Strings among the children become text, never markup. */
export function element(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat());
  return node;
}

export const figure = (caption, content) => element("figure", {}, element("figcaption", {}, caption), content);

/** Show a refusal where the result would be, and under the field that it names. Either may be off the screen. */
export function showRefusal({ message, field }) {
  const note = byId(`${field}-error`);
  if (note) note.textContent = message;
  const label = note && byId(field).labels[0]?.firstChild.textContent.trim();
  byId("request-error").textContent = label && !message.includes(label) ? `${label}: ${message}` : message;
  byId(field)?.setAttribute("aria-invalid", "true");
  byId(field)?.closest("details")?.setAttribute("open", "");
}

export function clearRefusals() {
  for (const note of document.querySelectorAll(".error:not(#picture-error)")) note.textContent = "";
  for (const input of document.querySelectorAll("[aria-invalid]")) input.removeAttribute("aria-invalid");
}
