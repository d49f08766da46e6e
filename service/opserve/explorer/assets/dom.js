export const byId = (id) => document.getElementById(id);

/** Strings among the children become text, never markup. */
export function element(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat());
  return node;
}

export const figure = (caption, content) => element("figure", {}, element("figcaption", {}, caption), content);

/** Beside the field that it names, if the page has that field. */
export function showRefusal({ message, field }) {
  (byId(`${field}-error`) ?? byId("request-error")).textContent = message;
  byId(field)?.setAttribute("aria-invalid", "true");
  byId(field)?.closest("details")?.setAttribute("open", "");
}

export function clearRefusals() {
  for (const note of document.querySelectorAll(".error:not(#picture-error)")) note.textContent = "";
  for (const input of document.querySelectorAll("[aria-invalid]")) input.removeAttribute("aria-invalid");
}
