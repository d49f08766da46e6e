// The OpenAPI document as a page, with a way to try each route.

import { addKeyField, base, send } from "./api.js";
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

/** One line for each top-level field, so that a tensor's numbers do not run down the page. */
function compact(value) {
  const lines = Object.entries(value).map(([name, field]) => `  ${JSON.stringify(name)}: ${JSON.stringify(field)}`);
  return `{\n${lines.join(",\n")}\n}`;
}

function trial(method, path, example) {
  const body =
    example && element("textarea", { rows: 7, spellcheck: false, "aria-label": `Body for ${path}` }, compact(example));
  const button = element("button", { type: "button" }, "Send");
  const reply = element("pre", { role: "status" });
  button.addEventListener("click", async () => {
    clearRefusals();
    try {
      const response = await send(method, path, body?.value);
      const text = await response.text();
      const isJson = response.headers.get("Content-Type") === JSON_TYPE;
      reply.textContent = `${response.status}\n${isJson ? compact(JSON.parse(text)) : text}`;
      if (response.status === 401) showRefusal({ message: "this service needs a valid key", field: "key" });
    } catch (error) {
      reply.textContent = error.message;
    }
  });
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
    reply?.properties ? [element("h3", {}, "Reply"), fieldList(reply)] : [],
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
  api = await (await send("GET", "/openapi.json")).json();
  draw();
} catch (error) {
  showRefusal({ message: `the API's description could not be read from ${base}: ${error.message}` });
}
