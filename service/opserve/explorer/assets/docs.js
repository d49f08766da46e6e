// This module shows the OpenAPI document as a page, with a way to try each route.

import { addKeyField, base, keyRefusal, send } from "./api.js";
import { clearRefusals, element, showRefusal } from "./dom.js";

const JSON_TYPE = "application/json";
const main = document.querySelector("main");
let api;

const resolve = (node) =>
  node.$ref
    ? node.$ref
        .split("/")
        .slice(1)
        .reduce((parent, key) => parent[key], api)
    : node;

function typeText(schema) {
  if (schema.$ref) return schema.$ref.split("/").at(-1);
  if (schema.anyOf)
    return schema.anyOf
      .filter(({ type }) => type !== "null")
      .map(typeText)
      .join(" | ");
  if (schema.enum) return schema.enum.map((value) => JSON.stringify(value)).join(" | ");
  if (schema.type === "array") return `[${typeText(schema.items ?? {})}]`;
  if (schema.additionalProperties?.$ref) return `{name: ${typeText(schema.additionalProperties)}}`;
  return [schema.type ?? "any"].flat().join(" | ");
}

const definitions = (rows) =>
  element(
    "dl",
    { class: "fields" },
    rows.flatMap(([term, ...meaning]) => [element("dt", {}, element("code", {}, term)), element("dd", {}, meaning)]),
  );

function fieldList(schema) {
  const { properties = {}, required = [] } = resolve(schema);
  const requiredFirst = Object.entries(properties).sort(([a], [b]) => required.includes(b) - required.includes(a));
  return definitions(
    requiredFirst.map(([name, field]) => {
      const fallback = field.default == null ? "optional" : `default ${JSON.stringify(field.default)}`;
      const type = element("code", {}, `${typeText(field)}, ${required.includes(name) ? "required" : fallback}`);
      return [name, type, field.description ?? ""];
    }),
  );
}

/** Put each top-level field on a line. This works on the text, since JavaScript's numbers would alter some values. */
function compact(json) {
  let depth = 0;
  return json.replace(/"(?:[^"\\]|\\.)*"|[[\]{},]/g, (token) => {
    if ("[{".includes(token)) return ++depth === 1 ? `${token}\n  ` : token;
    if ("]}".includes(token)) return --depth === 0 ? `\n${token}` : token;
    return token === "," && depth === 1 ? ",\n  " : token;
  });
}

function trial(method, path, example) {
  const attributes = { rows: 7, spellcheck: false, "aria-label": `Body for ${path}` };
  const body = example && element("textarea", attributes, compact(JSON.stringify(example)));
  const button = element("button", { type: "button" }, "Send");
  const reply = element("pre", { role: "status" });
  let latest = null;

  function forgetReply() {
    latest?.abort();
    reply.textContent = "";
  }

  async function sendBody() {
    forgetReply();
    clearRefusals();
    latest = new AbortController();
    const { signal } = latest;
    reply.textContent = "Waiting…";
    try {
      const response = await send(method, path, body?.value, signal);
      const text = await response.text();
      const isJson = response.headers.get("Content-Type") === JSON_TYPE;
      if (response.status === 401) showRefusal(keyRefusal());
      const shown = response.status === 401 ? "Give the API key in the box at the top of this page." : text;
      reply.textContent = `${response.status}\n${isJson ? compact(shown) : shown}`;
    } catch (error) {
      if (!signal.aborted) reply.textContent = error.message;
    }
  }

  body?.addEventListener("input", forgetReply);
  button.addEventListener("click", sendBody);
  return [element("h3", {}, "Try it"), ...(body ? [body] : []), button, reply];
}

function route(method, path, { summary, description, requestBody, responses }) {
  const request = requestBody?.content[JSON_TYPE];
  const reply = responses[200].content?.[JSON_TYPE]?.schema;
  const statuses = Object.entries(responses).map(([status, response]) => [status, resolve(response).description]);
  return element(
    "details",
    { class: "card" },
    element("summary", {}, element("code", {}, `${method} ${path}`), " ", element("span", {}, description ?? summary)),
    request ? [element("h3", {}, "Request"), fieldList(request.schema)] : [],
    reply && resolve(reply).properties ? [element("h3", {}, "Reply"), fieldList(reply)] : [],
    trial(method, path, request?.example),
    element("h3", {}, "Statuses"),
    definitions(statuses),
  );
}

function draw() {
  const groups = new Map();
  for (const [path, operations] of Object.entries(api.paths)) {
    for (const [method, operation] of Object.entries(operations)) {
      const tag = operation.tags?.[0] ?? "Other routes";
      groups.set(tag, [...(groups.get(tag) ?? []), route(method.toUpperCase(), path, operation)]);
    }
  }
  const types = Object.entries(api.components.schemas).filter(([name]) => !name.endsWith("Request"));
  const typeCard = ([name, schema]) =>
    element("details", { class: "card" }, element("summary", {}, element("code", {}, name)), fieldList(schema));
  groups.set("Types", types.map(typeCard));
  for (const [title, cards] of groups) main.append(element("h2", {}, title), ...cards);
}

addKeyField(clearRefusals);
try {
  api = await (await fetch(`${base}/openapi.json`)).json();
  draw();
} catch (error) {
  showRefusal({ message: `the API's description could not be read from ${base}: ${error.message}` });
}
