// This module sends the form's request after every change, and shows the replies.

import { addKeyField, apiKey } from "./api.js";
import { addOperators, hasOperators, readOperator, setUpControls, updateForm } from "./controls.js";
import { clearDiagram, drawDiagram } from "./diagram.js";
import { byId, clearRefusals, showRefusal } from "./dom.js";
import { chooseRank } from "./fields.js";
import { readInput, setUpInput } from "./input.js";
import { runOperator } from "./operators.js";
import { currentPicture, drawPicture, setUpPicture } from "./picture.js";
import { setUpSnippets, showSnippet } from "./snippets.js";

const results = document.querySelector(".results");

/** This is a part of the page that shows one reply. While a newer one is awaited, the old one is dimmed and inert. */
class Outcome {
  static #waiting = new Set();
  #latest = null;

  constructor(...ids) {
    this.nodes = ids.map(byId);
  }

  async update(draw, fail) {
    this.#latest?.abort(); // Otherwise a slow reply could be drawn over a newer one.
    this.#latest = new AbortController();
    const { signal } = this.#latest;
    this.#markWaiting(true);
    try {
      await draw(signal);
    } catch (error) {
      if (!signal.aborted) fail(error);
    }
    if (!signal.aborted) this.#markWaiting(false);
  }

  #markWaiting(isWaiting) {
    for (const node of this.nodes) node.inert = isWaiting;
    Outcome.#waiting[isWaiting ? "add" : "delete"](this);
    results.ariaBusy = Outcome.#waiting.size > 0;
  }
}

const grids = new Outcome("diagram", "code");
const pictures = new Outcome("pictures");

function showHeading(title, facts = "") {
  byId("route").textContent = title;
  byId("facts").textContent = facts;
}

function showFailure(error) {
  clearDiagram();
  showSnippet([]);
  showHeading("No result");
  clearRefusals();
  showRefusal(error);
}

function refreshGrids(operator) {
  showHeading("Waiting…");
  byId("copy").disabled = true;
  const draw = async (signal) => {
    const steps = await runOperator(operator, readInput(), signal);
    drawDiagram(steps);
    showSnippet(steps);
    showHeading(`POST /${steps.at(-1).route}`, `ran on ${steps.at(-1).reply.device}`);
    clearRefusals();
  };
  grids.update(draw, showFailure);
}

// This is the request that is shown or awaited. With it, a change to the grid alone sends no picture.
let pictureRequest = null;

function refreshPictures(operator) {
  const request = JSON.stringify([operator, apiKey(), currentPicture().number]);
  if (request === pictureRequest) return;
  pictureRequest = request;
  byId("picture-error").textContent = "";
  pictures.update(
    (signal) => drawPicture(operator, signal),
    (error) => {
      if (!error.field) pictureRequest = null; // The service may be back by the next change.
      byId("pictures").replaceChildren();
      byId("picture-error").textContent = error.field === "key" ? "" : error.message;
    },
  );
}

function refresh() {
  if (!hasOperators()) {
    // The list of operators needs the API key, so it is asked for again whenever the key changes.
    grids.update((signal) => addOperators(signal).then(refresh), showFailure);
    return;
  }
  updateForm();
  const operator = readOperator();
  refreshGrids(operator);
  refreshPictures(operator);
}

addKeyField(refresh);
setUpControls(refresh);
setUpSnippets();
const takePicture = setUpPicture(() => {
  chooseRank(2);
  refresh();
});
setUpInput(refresh, (clipboard) => takePicture(clipboard.files[0]));
refresh();
