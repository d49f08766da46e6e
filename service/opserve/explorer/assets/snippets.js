// This module writes the requests that have succeeded as code to paste elsewhere.

import { apiKey, base } from "./api.js";
import { byId } from "./dom.js";

const PYTHON_WORDS = { true: "True", false: "False", NaN: "np.nan", Infinity: "np.inf", "-Infinity": "-np.inf" };

const shellQuoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

function curlCommand({ route, request }) {
  const fields = Object.entries(request).map(([name, value]) => `"${name}": ${JSON.stringify(value)}`);
  return [
    `curl -w '\\n' ${shellQuoted(`${base}/${route}`)}`,
    ...(apiKey() ? ['-H "Authorization: Bearer $OPSERVE_API_KEY"'] : []),
    "-H 'Content-Type: application/json'",
    `-d ${shellQuoted(`{${fields.join(",\n       ")}}`)}`,
  ].join(" \\\n  ");
}

const curl = (steps) => steps.map(curlCommand).join("\n\n");

function pythonValue(value) {
  return Array.isArray(value)
    ? `[${value.map(pythonValue).join(", ")}]`
    : (PYTHON_WORDS[value] ?? JSON.stringify(value));
}

const tensorsOf = (request) => Object.entries(request).filter(([, value]) => value.dtype);

function pythonCall({ route, request, reply }, tensorNames) {
  const fields = Object.entries(request).filter(([, value]) => !value.dtype);
  const options = fields.map(([name, value]) => `${name}=${pythonValue(value)}`);
  const parameters = [...tensorNames, ...options, ...(reply.indices ? ["return_indices=True"] : [])];
  const results = reply.indices ? "output, indices" : "output";
  return `    ${results} = ops.${route.replace(/(un)?pool/, "_$&")}(${parameters.join(", ")})`;
}

function python([first, unpooling]) {
  const tensors = tensorsOf(first.request);
  const names = tensors.map(([name]) => name);
  return [
    "import numpy as np",
    "from opserve_client import Client",
    "",
    ...tensors.map(
      ([name, { data, dtype, shape }]) =>
        `${name} = np.array(${pythonValue(data)}, np.${dtype}).reshape(${shape.join(", ")})`,
    ),
    `with Client(${JSON.stringify(base)}) as ops:${apiKey() ? "  # the key comes from OPSERVE_API_KEY" : ""}`,
    pythonCall(first, names),
    ...(unpooling ? [pythonCall(unpooling, ["output", "indices"])] : []),
    "print(output)",
  ].join("\n");
}

let shownSteps = [];

function writeCode() {
  const write = { curl, python }[byId("languages").querySelector(":checked").value];
  byId("code").textContent = shownSteps.length ? write(shownSteps) : "";
  byId("copied").textContent = "";
}

export function showSnippet(steps) {
  shownSteps = steps;
  byId("copy").disabled = !steps.length;
  writeCode();
}

export function setUpSnippets() {
  byId("languages").addEventListener("input", writeCode);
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
