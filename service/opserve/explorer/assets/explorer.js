import { addKeyField, apiKey } from "./api.js";
import { chooseRank, readInput, readOperator, setUpControls } from "./controls.js";
import { clearDiagram, drawDiagram } from "./diagram.js";
import { byId, clearRefusals, showRefusal } from "./dom.js";
import { runOperator } from "./operators.js";
import { currentPicture, drawPicture, setUpPicture } from "./picture.js";
import { setUpSnippets, showSnippet } from "./snippets.js";

const results = document.querySelector(".results");

/** Part of the page that shows one reply. While it waits for a newer one, the old one is dimmed and out of reach. */
class Outcome {
  static #waiting = new Set();
  #latest = null;

  constructor(...ids) {
    this.nodes = ids.map(byId);
  }

  async update(draw, fail) {
    this.#latest?.abort(); // or a slow reply could be drawn over a newer one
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
  grids.update(draw, (error) => {
    clearDiagram();
    showSnippet([]);
    showHeading("No result");
    clearRefusals();
    showRefusal(error);
  });
}

let pictureRequest = null; // what is shown or awaited, so that a change to the grid alone sends no picture

function refreshPictures(operator) {
  const request = JSON.stringify([operator, apiKey(), currentPicture().number]);
  if (request === pictureRequest) return;
  pictureRequest = request;
  byId("picture-error").textContent = "";
  pictures.update(
    (signal) => drawPicture(operator, signal),
    (error) => {
      if (!error.field) pictureRequest = null; // the service may be back by the next change
      byId("pictures").replaceChildren();
      byId("picture-error").textContent = error.field === "key" ? "" : error.message;
    },
  );
}

function refresh() {
  const operator = readOperator();
  refreshGrids(operator);
  refreshPictures(operator);
}

addKeyField(refresh);
setUpControls(refresh);
setUpSnippets();
setUpPicture(() => {
  chooseRank(2);
  refresh();
});
refresh();
