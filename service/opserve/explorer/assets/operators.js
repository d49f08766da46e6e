// This module makes the requests for the chosen operator, for the grid and the picture alike.

import { call, Refusal } from "./api.js";
import { checkFootprint } from "./footprint.js";
import { cells, count, flatten, lengths } from "./geometry.js";

const MOST_TAPS = 1000;

// Each gives a filter's weight at one tap. `side` is -1 left of the window's middle column, 0 in it, and 1 right of it.
const FILTERS = {
  edges: ({ isCentre, taps }) => (isCentre ? taps - 1 : -1),
  blur: ({ taps }) => Number((1 / taps).toPrecision(4)),
  sharpen: ({ isCentre, taps }) => (isCentre ? taps : -1),
  slope: ({ side }) => side,
};

/** Return whether the results' sign says only which way the brightness changes. */
export const givesDifferences = ({ family, filter }) =>
  family === "depthwise_conv" && ["edges", "slope"].includes(filter);

function weightFor({ filter, options, rank }, channels) {
  const kernel = lengths(options.kernel_size, rank) ?? Array(rank).fill(1); // The service says what is wrong.
  const taps = count(kernel);
  if (taps > MOST_TAPS) throw new Refusal(`this page makes filters of at most ${MOST_TAPS} taps`, "kernel_size");
  const centre = flatten(
    kernel.map((length) => length >> 1),
    kernel,
  );
  const weights = cells(kernel).map((tap, flat) =>
    FILTERS[filter]({ taps, isCentre: flat === centre, side: Math.sign(2 * tap.at(-1) + 1 - kernel.at(-1)) }),
  );
  return { dtype: "float32", shape: [channels, 1, ...kernel], data: Array(channels).fill(weights).flat() };
}

/** Return the calls that were made, as `{route, request, reply}`. Unpooling takes two: it needs a pooling to undo. */
export async function runOperator(choice, input, signal) {
  const { family, rank, options } = choice;
  checkFootprint(options.footprint, lengths(options.kernel_size, rank));
  const step = async (name, request) => {
    const route = `${name}${rank}d`;
    const reply = await call(route, request, signal);
    signal.throwIfAborted();
    return { route, request, reply };
  };
  if (family === "depthwise_conv") {
    return [await step(family, { ...options, input, weight: weightFor(choice, input.shape[1]) })];
  }
  if (family !== "maxunpool") return [await step(family, { ...options, input })];
  const pooled = await step("maxpool", { ...options, input });
  const { output, indices } = pooled.reply;
  return [pooled, await step(family, { output_size: input.shape.slice(2), input: output, indices })];
}
