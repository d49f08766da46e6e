// A request that has succeeded, as code to paste elsewhere.

import { apiKey, base } from "./api.js";
import { byId } from "./dom.js";

const PYTHON_WORDS = { true: "True", false: "False", NaN: "np.nan", Infinity: "np.inf", "-Infinity": "-np.inf" };

const shellQuoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

function curl({ route, request }) {
  const fields = Object.entries(request).map(([name, value]) => `"${name}": ${JSON.stringify(value)}`);
  return [
    `curl ${shellQuoted(`${base}/${route}`)}`,
    ...(apiKey() ? ['-H "Authorization: Bearer $OPSERVE_API_KEY"'] : []),
    "-H 'Content-Type: application/json'",
    `-d ${shellQuoted(`{${fields.join(",\n       ")}}`)}`,
  ].join(" \\\n  ");
}

function pythonValue(value) {
  return Array.isArray(value)
    ? `[${value.map(pythonValue).join(", ")}]`
    : (PYTHON_WORDS[value] ?? JSON.stringify(value));
}

function python({ route, request, reply }) {
  const fields = Object.entries(request);
  const tensors = fields.filter(([, value]) => value.dtype);
  const options = fields.filter(([, value]) => !value.dtype).map(([name, value]) => `${name}=${pythonValue(value)}`);
  const parameters = [...tensors.map(([name]) => name), ...options, ...(reply.indices ? ["return_indices=True"] : [])];
  const results = reply.indices ? "output, indices" : "output";
  return [
    "import numpy as np",
    "from opserve_client import Client",
    "",
    ...tensors.map(
      ([name, { data, dtype, shape }]) =>
        `${name} = np.array(${pythonValue(data)}, np.${dtype}).reshape(${shape.join(", ")})`,
    ),
    `with Client(${JSON.stringify(base)}) as ops:${apiKey() ? "  # the key comes from OPSERVE_API_KEY" : ""}`,
    `    ${results} = ops.${route.replace(/max|min|avg/, "$&_")}(${parameters.join(", ")})`,
    "print(output)",
  ].join("\n");
}

let step = null;

export function showSnippet(latest = step) {
  step = latest;
  const write = { curl, python }[byId("languages").querySelector(":checked").value];
  byId("code").textContent = step ? write(step) : "";
  byId("copied").textContent = "";
}

export function setUpSnippets() {
  byId("languages").addEventListener("input", () => showSnippet());
  byId("copy").addEventListener("click", async () => {
    try {
      await navigator.clipboard.writeText(byId("code").textContent);
      byId("copied").textContent = "Copied.";
    } catch {
      // A page that came over plain HTTP from another machine has no clipboard object.
      getSelection().selectAllChildren(byId("code"));
      byId("copied").textContent = document.execCommand("copy") ? "Copied." : "Selected: now copy it.";
    }
  });
}
