// This module calls the service that sent this page, with the API key.

import { element } from "./dom.js";
import { recall, remember } from "./memory.js";

/** This is the service's root, which a proxy may have put under a prefix. */
export const base = new URL("..", import.meta.url).href.replace(/\/$/, "");

/** This error says why there is no result. `field` is the id of the control that is wrong, if one is. */
export class Refusal extends Error {
  constructor(message, field = null) {
    super(message);
    this.field = field;
  }
}

const keyInput = element("input", {
  id: "key",
  type: "password",
  autocomplete: "off",
  "aria-describedby": "key-error",
});

export const apiKey = () => keyInput.value.trim();

export const keyRefusal = () =>
  new Refusal(apiKey() ? "this key is wrong" : "this service needs a key: type it into this box", "key");

/** Add the key's box to the header. The key lasts as long as the tab, and is never put in copied code. */
export function addKeyField(onInput) {
  keyInput.value = recall("key") ?? "";
  keyInput.addEventListener("input", () => remember("key", keyInput.value));
  keyInput.addEventListener("input", onInput);
  // Going back, the browser may show this page as it was before the key was typed on the other.
  addEventListener("pageshow", () => {
    const key = recall("key") ?? keyInput.value;
    if (key === keyInput.value) return;
    keyInput.value = key;
    onInput();
  });
  const error = element("p", { id: "key-error", class: "error", role: "alert" });
  document.querySelector("header").append(element("div", {}, element("label", {}, "API key ", keyInput), error));
}

export async function send(method, path, body, signal) {
  if (/[^ -~]/.test(apiKey())) throw new Refusal("an API key has only printable ASCII characters", "key");
  const headers = { "Content-Type": "application/json" };
  if (apiKey()) headers.Authorization = `Bearer ${apiKey()}`;
  try {
    return await fetch(base + path, { method, headers, body, signal });
  } catch (error) {
    throw signal?.aborted ? error : new Refusal(`there is no reply from ${base}; is the service running?`);
  }
}

/** Return a route's reply. With no `request`, it is a GET. */
export async function call(route, request, signal) {
  const response = await send(request ? "POST" : "GET", `/${route}`, JSON.stringify(request), signal);
  if (response.ok) return response.json();
  if (response.status === 401) throw keyRefusal();
  const envelope = await response.json().catch(() => ({})); // A proxy's refusal is not JSON.
  const message = envelope.error ?? `${route}: the reply has status ${response.status}`;
  throw new Refusal(message, envelope.field);
}
