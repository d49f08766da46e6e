import { addKeyField } from "./api.js";
import { chooseRank, readControls, setUpControls } from "./controls.js";
import { drawDiagram } from "./diagram.js";
import { byId, clearRefusals, showRefusal } from "./dom.js";
import { runOperator } from "./operators.js";
import { drawPicture, setUpPicture } from "./picture.js";
import { setUpSnippets, showSnippet } from "./snippets.js";

const results = document.querySelector(".results");
let latest = null;

/** After a refusal the last good results stay, dimmed, so that the page does not jump under the pointer. */
function markStale(stale) {
  results.classList.toggle("stale", stale);
  byId("copy").disabled = stale;
}

async function refresh() {
  latest?.abort(); // or a slow reply could be drawn over a newer one
  latest = new AbortController();
  const { signal } = latest;
  results.ariaBusy = true;
  try {
    const choice = readControls();
    const input = { dtype: "float32", shape: [1, 1, ...choice.sizes], data: choice.values };
    const steps = await runOperator(choice, input, signal);
    const last = steps.at(-1);
    drawDiagram(steps);
    showSnippet(last);
    byId("route").textContent = `POST /${last.route}`;
    byId("facts").textContent = `ran on ${last.reply.device}`;
    clearRefusals();
    markStale(false);
    await drawPicture(choice, signal).catch((error) => {
      if (signal.aborted) return;
      byId("pictures").replaceChildren();
      showRefusal({ message: error.message, field: "picture" });
    });
  } catch (error) {
    if (signal.aborted) return;
    clearRefusals();
    showRefusal(error);
    markStale(true);
  } finally {
    if (!signal.aborted) results.ariaBusy = false;
  }
}

addKeyField(refresh);
setUpControls(refresh);
setUpSnippets();
setUpPicture(() => {
  chooseRank(2);
  refresh();
});
refresh();
