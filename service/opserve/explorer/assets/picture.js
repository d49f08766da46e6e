// This module sends a picture through the chosen operator as a (1, 3, H, W) tensor, and draws the result.

import { byId, element, figure } from "./dom.js";
import { dtypeFor } from "./input.js";
import { recall, remember } from "./memory.js";
import { givesDifferences, runOperator } from "./operators.js";

const LONGEST_SIDE = 1024;
const SHOWN = { width: 272, height: 384 }; // The style sheet shows a picture at most this large.
const ARRAYS = { uint8: Uint8Array, int32: Int32Array, float32: Float32Array };

const newCanvas = (width, height) => element("canvas", { width, height });

function sample() {
  const context = newCanvas(144, 90).getContext("2d");
  const sky = context.createLinearGradient(0, 0, 0, 70);
  sky.addColorStop(0, "#1b2a6b");
  sky.addColorStop(1, "#f08a5d");
  const shapes = [
    [sky, "M0 0h144v90H0z"],
    ["#fff", "M14 9h1v1h-1zM40 19h1v1h-1zM63 7h1v1h-1zM85 15h1v1h-1zM129 10h1v1h-1zM24 27h1v1h-1z"],
    ["#ffe08a", "M90 46a15 15 0 1 1 0 .1z"],
    ["#453a78", "M0 66l30-30 20 20 14-12 30 26 26-14 24 12v22H0z"],
    ["#14182e", "M0 78q40-16 76-2t68-4v18H0zM116 78l6-24 6 24zM128 78l4-16 4 16z"],
  ];
  for (const [fill, path] of shapes) {
    context.fillStyle = fill;
    context.fill(new Path2D(path));
  }
  return { name: "sample", pixels: context.getImageData(0, 0, 144, 90) };
}

async function read(file) {
  const bitmap = await createImageBitmap(file);
  const scale = Math.min(1, LONGEST_SIDE / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.max(1, Math.round(side * scale)));
  const context = newCanvas(width, height).getContext("2d");
  context.fillStyle = "#fff"; // This shows through a transparent picture.
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  return { name: scale < 1 ? `${file.name}, shrunk to` : file.name, pixels: context.getImageData(0, 0, width, height) };
}

function toTensor({ width, height, data }, dtype) {
  const plane = width * height;
  const values = new ARRAYS[dtype](3 * plane).map((_, at) => data[4 * (at % plane) + Math.floor(at / plane)]);
  const bytes = new Uint8Array(values.buffer);
  let text = "";
  for (let at = 0; at < bytes.length; at += 8192) text += String.fromCharCode(...bytes.subarray(at, at + 8192));
  return { dtype, shape: [1, 3, height, width], data: btoa(text) };
}

/** Return a tensor as pixels. Each value goes through `brightness`, and is then clipped to between 0 and 255. */
function toPixels({ dtype, shape: [, , height, width], data }, brightness = (value) => value) {
  const text = atob(data);
  const values = new ARRAYS[dtype](new Uint8Array(text.length).map((_, at) => text.charCodeAt(at)).buffer);
  const plane = width * height;
  const pixels = new ImageData(width, height);
  pixels.data.fill(255);
  values.forEach((value, at) => (pixels.data[4 * (at % plane) + Math.floor(at / plane)] = brightness(value)));
  return pixels;
}

function smooth(context, radius) {
  context.filter = `blur(${radius}px)`;
  context.globalCompositeOperation = "copy";
  // The browser's blur is rough, and one pass leaves some of the lattice.
  for (let pass = 0; pass < 2; pass++) context.drawImage(context.canvas, 0, 0);
}

/** Return a picture with its caption. A sparse one is smoothed before it shrinks, or it would show a moiré. */
function framed(name, pixels, isSparse = false) {
  const { width, height } = pixels;
  const shrinkage = Math.max(width / SHOWN.width, height / SHOWN.height);
  const look = shrinkage < 1 ? "coarse" : "";
  const canvas = element("canvas", { width, height, role: "img", "aria-label": name, class: look });
  const context = canvas.getContext("2d");
  context.putImageData(pixels, 0, 0);
  const isSmoothed = isSparse && shrinkage > 1;
  if (isSmoothed) smooth(context, (1 + shrinkage) * 0.55); // A radius under a pixel does nothing.
  return figure(`${name} ${height} × ${width}${isSmoothed ? ", smoothed to fit" : ""}`, canvas);
}

function recallPicture() {
  const kept = recall("picture");
  return kept && { name: kept.name, pixels: toPixels(kept.tensor) };
}

let picture = { ...(recallPicture() ?? sample()), number: 0 };

export const currentPicture = () => picture;

export async function drawPicture(choice, signal) {
  if (choice.rank !== 2) {
    byId("pictures").replaceChildren(element("p", { class: "hint" }, "A picture has two spatial axes: choose 2d."));
    return;
  }
  const { name, pixels } = picture;
  const { nodata = 0 } = choice.options;
  const fitsBytes = choice.family !== "depthwise_conv" && Uint8Array.of(nodata)[0] === nodata;
  const input = toTensor(pixels, fitsBytes ? "uint8" : dtypeFor(choice.family));
  const steps = await runOperator(choice, input, signal);
  const brightness = givesDifferences(choice) ? Math.abs : undefined;
  const results = steps.map(({ route, reply }) =>
    framed(route, toPixels(reply.output, brightness), route === "maxunpool2d"),
  );
  byId("pictures").replaceChildren(framed(name, pixels), ...results);
}

/** Take chosen and dropped pictures, and return the function that takes a pasted one. */
export function setUpPicture(onChange) {
  const take = async (file) => {
    if (!file) return;
    try {
      picture = { ...(await read(file)), number: picture.number + 1 };
      remember("picture", { name: picture.name, tensor: toTensor(picture.pixels, "uint8") });
      onChange();
    } catch {
      byId("picture-error").textContent = `${file.name} is not a picture that this browser can read`;
    }
  };
  byId("file").addEventListener("change", ({ target }) => take(target.files[0]));
  // The whole page takes a drop: one that missed the card would make the browser leave for the file.
  for (const type of ["dragover", "dragleave", "drop"]) {
    document.addEventListener(type, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      byId("picture").classList.toggle("dropping", type === "dragover");
      if (type === "drop") take(event.dataTransfer.files[0]);
    });
  }
  return take;
}
